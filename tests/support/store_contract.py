"""What the file layer promises on every kind of store."""

import os

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.stores import fill, listed
from tfx_balance.storage import files

NOISE = np.random.default_rng(0).bytes(20_000_000)
SMALL = NOISE[:300]


class Contract:
    """A subclass gives the fixture `folder`, which does not exist yet."""

    @pytest.mark.parametrize(
        "data", [b"", b"x", memoryview(b"abc"), np.arange(6).reshape(2, 3)], ids=range(4)
    )
    def test_any_buffer_comes_back(self, folder, data):
        expected = bytes(memoryview(data))
        files.write(f"{folder}/a/written", b"an older and longer content")
        files.write(f"{folder}/a/written", data)
        files.publish(f"{folder}/a/published", data, f"{folder}/staging")
        for path in (f"{folder}/a/written", f"{folder}/a/published"):
            assert (files.read(path), files.size(path), files.exists(path)) == (expected, len(expected), True)
            with files.open_read(path) as stream:
                assert stream.read(1000) == expected
        assert listed(f"{folder}/a") == ["published", "written"]

    def test_what_is_missing(self, folder):
        fill(folder, ["file", "missing-not/file"])
        path = f"{folder}/missing"
        assert (files.size(path), files.exists(path), files.is_folder(path)) == (None, False, False)
        for function in (
            files.read,
            files.open_read,
            files.entries,
            lambda _: files.read_ranges([(path, 0, 1)]),
        ):
            with pytest.raises(FileNotFoundError, match="missing"):
                function(path)
        with pytest.raises(FileNotFoundError):
            files.entries(f"{folder}/file")
        files.remove_tree(path)
        assert listed(folder) == ["file", "missing-not/"]

    def test_listings(self, folder):
        fill(folder, ["b", "a/x", "a/deep/er/y", ".git/config"])
        files.write(f"{folder}/a/empty", b"")
        assert listed(folder) == listed(f"{folder}/") == [".git/", "a/", "b"]
        assert listed(folder, True) == [
            ".git/",
            "a/",
            "a/deep/",
            "a/deep/er/",
            "a/deep/er/y",
            "a/empty",
            "a/x",
            "b",
        ]
        assert [entry.size for entry in files.entries(f"{folder}/a")] == [0, 0, 3]
        assert (files.is_folder(f"{folder}/a"), files.size(f"{folder}/a"), files.exists(f"{folder}/a")) == (
            True,
            None,
            True,
        )

    @pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
    def test_names_stay_text(self, folder):
        names = sorted(["a b", "50%25", "café", "a+b=c&d", "#1?", "[x]*", "<ü>'\""])
        fill(folder, [f"{name}/{name}" for name in names])
        assert listed(folder) == [f"{name}/" for name in names]
        assert files.glob(f"{folder}/*/*") == sorted(f"{folder}/{name}/{name}" for name in names)
        assert [files.read(f"{folder}/{name}/{name}").decode() for name in names] == [
            f"{n}/{n}" for n in names
        ]

    @pytest.mark.parametrize(
        ("pattern", "expected"),
        [
            ("*", ["1", "12", "2", "x.gz"]),
            ("?/train/*.gz", ["1/train/a.gz", "2/train/b.gz"]),
            ("[^1]/*", ["2/train"]),
            ("*/", ["1", "12", "2"]),
            ("*.gz", ["x.gz"]),
            ("1/train", ["1/train"]),
            ("3/*", []),
        ],
    )
    def test_glob(self, folder, pattern, expected):
        fill(folder, ["1/train/a.gz", "2/train/b.gz", "12/train/c.gz", "x.gz"])
        assert files.glob(f"{folder}/{pattern}") == [f"{folder}/{name}" for name in expected]

    def test_removing_a_tree_spares_its_neighbours(self, folder):
        fill(folder, ["a/x", "a/b/y", "ab/x", "a.txt"])
        files.remove_tree(f"{folder}/a")
        assert [name for name in listed(folder, True) if not name.endswith("/")] == ["a.txt", "ab/x"]

    def test_ranges_are_exact_in_any_order(self, folder):
        contents = {f"{folder}/a": SMALL, f"{folder}/b": SMALL[::-1]}
        for path, data in contents.items():
            files.write(path, data)

        @hypothesis.settings(max_examples=25)
        @hypothesis.given(
            st.lists(st.tuples(st.sampled_from(list(contents)), st.integers(0, 200), st.integers(0, 100)))
        )
        def check(ranges):
            assert files.read_ranges(ranges) == [contents[path][at : at + size] for path, at, size in ranges]

        check()

    @pytest.mark.parametrize("offset", [299, 300, 400])
    def test_a_range_past_the_end_is_an_error(self, folder, offset):
        files.write(f"{folder}/short", SMALL)
        with pytest.raises(EOFError, match="short ends before byte"):
            files.read_ranges([(f"{folder}/short", offset, 2)])

    def test_a_stream_from_any_start(self, folder):
        files.write(f"{folder}/long", NOISE)
        for start in (0, 12_345_678, len(NOISE), len(NOISE) + 1):
            with files.open_read(f"{folder}/long", start) as stream:
                first, buffer = stream.read(5), bytearray(3_000_000)
                count = stream.readinto(buffer)
                assert first + buffer[:count] + stream.read() == NOISE[start:]
                assert count == len(NOISE[start + 5 :][: len(buffer)])
