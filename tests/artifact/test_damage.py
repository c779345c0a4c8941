"""Damage to an artifact: `check` finds all of it, and none changes a batch unnoticed."""

import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support.fixtures import FORMAT_1
from tests.support.records import contents, record, sorted_records
from tests.support.runs import take, without_beam
from tfx_balance import ArtifactError, Equal, balanced_batches, balanced_input_fn, eval_input_fn
from tfx_balance.artifact import manifest
from tfx_balance.artifact.check import check
from tfx_balance.artifact.format_1 import INDEX_ENTRY


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    noise = np.random.default_rng(0).bytes
    records = [record(blob=noise(100)) + each for each in sorted_records({"a": 400, "b": 40, "c": 8})]
    folder = tmp_path_factory.mktemp("good")
    root = without_beam(folder, records, split_ratios={"train": 3, "eval": 1}, multi_label=True).root
    Path(root, "balance", "manifest.json").write_bytes(manifest.load(root).with_report(root).encode())
    return root


@pytest.fixture
def copy(written, tmp_path):
    return Path(shutil.copytree(written, tmp_path / "copy"))


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def either(request, written, tmp_path):
    return Path(shutil.copytree(FORMAT_1 if request.param == 1 else written, tmp_path / "either"))


def batches(root, **arguments):
    stream = balanced_batches(f"{root}/Split-train/*", Equal(30), feature_spec=["id"], **arguments)
    return np.array([features["id"] for features, _ in itertools.islice(stream, 40)])


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def damages(root):
    """Damages one file after another in several ways. Yields its name, and whether it has kept its size."""
    rng = np.random.default_rng(0)
    for name, data in contents(root).items():
        # Nothing guards the time stamp in the header of a format-1 shard, and nothing reads it.
        places = [*rng.integers(10, len(data), 8).tolist(), len(data) - 1]
        for damaged in [
            None,
            data[:-1],
            b"",
            *(flipped(data, place, int(rng.integers(8))) for place in places),
        ]:
            (root / name).unlink() if damaged is None else (root / name).write_bytes(damaged)
            yield name, damaged is not None and len(damaged) == len(data)
        (root / name).write_bytes(data)


def test_damage_to_any_file_is_refused_or_changes_no_batch(either):
    expected, refused = batches(either), set()
    for name, same_size in damages(either):
        is_read = any(part in name for part in ("manifest", "index", "pools-train")) or (
            "Split-train" in name and not same_size
        )
        try:
            assert (batches(either) == expected).all()
            assert not is_read
        except ArtifactError as error:
            assert is_read
            assert os.path.basename(name) in str(error)
            refused.add(os.path.basename(name))
    assert refused >= {"manifest.json", "blocks-00000.bin", "data_tfrecord-00000-of-00001.gz"}


def test_check_finds_damage_to_any_file(either):
    assert check(str(either)) == []
    vouches_for_report, names = manifest.load(str(either)).report is not None, set()
    for name, same_size in damages(either):
        if vouches_for_report or not (same_size and "report" in name):
            (fault,) = check(str(either))
            assert fault.startswith(f"{either}/{name} ")
            names.add(name)
    assert len(names) >= 8


def test_check_lists_every_fault_and_a_file_that_does_not_belong(copy, tmp_path):
    (copy / "Split-eval" / "notes.txt").write_text("")
    shutil.rmtree(copy / "Split-train")
    assert [fault.removeprefix(str(copy)) for fault in check(str(copy))] == [
        "/Split-eval/notes.txt is no part of the artifact, and other components would read it as records.",
        "/Split-train/data_tfrecord-00000-of-00001.gz is missing.",
    ]
    with pytest.raises(ArtifactError, match="not written by ClassBalancer"):
        check(str(tmp_path))


def test_a_flipped_bit_stops_a_stream_and_a_pass(copy):
    path = copy / "balance" / "pools-train" / "blocks-00000.bin"
    path.write_bytes(flipped(path.read_bytes(), 20_000))
    with pytest.raises((tf.errors.OpError, ArtifactError), match=r"blocks-00000\.bin fails its checksum"):
        take(balanced_input_fn(f"{copy}/Split-train/*", Equal(3), memory_budget=10_000), 400)
    with pytest.raises(tf.errors.OpError, match=r"blocks-00000\.bin fails its checksum"):
        list(eval_input_fn(f"{copy}/Split-train/*", 10))


def test_reading_goes_on_where_it_failed_once_the_file_is_back(written, copy):
    stream = balanced_batches(f"{copy}/Split-train/*", Equal(30), feature_spec=["id"], memory_budget=1)
    path, ids = copy / "balance" / "pools-train" / "blocks-00000.bin", []
    path.rename(copy / "away")
    with pytest.raises(ArtifactError, match=r"blocks-00000\.bin is missing"):
        while True:
            ids.append(next(stream)[0]["id"])
    (copy / "away").rename(path)
    ids += [next(stream)[0]["id"] for _ in range(40 - len(ids))]
    assert (np.array(ids) == batches(written)).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 4, "anything": "else"}', r"format version 4.* upgrade"),
        ("[" * 100_000, r"manifest\.json cannot be read"),
        ('{"format_version": 2, "content": ' + "[" * 900 + "]" * 900 + "}", r"manifest\.json cannot be read"),
        ('"text"', r"manifest\.json cannot be read"),
    ],
    ids=["newer", "nested", "nested content", "no object"],
)
def test_a_manifest_that_cannot_be_read_is_refused(copy, text, message):
    (copy / "balance" / "manifest.json").write_text(text)
    with pytest.raises(ArtifactError, match=message):
        batches(copy)


def rewrite_manifest(root, change):
    """Changes the manifest and mends its checksum, as docs/reference/format.md defines it."""
    path = root / "balance" / "manifest.json"
    document = json.loads(path.read_text())
    change(document["content"])
    text = json.dumps(document["content"], sort_keys=True, separators=(",", ":"))
    path.write_text(json.dumps({**document, "sha256": hashlib.sha256(text.encode()).hexdigest()}))


def test_nothing_in_an_artifact_leads_outside_it(written, copy):
    assert not any(os.fsencode(Path(written).parent) in data for data in contents(written).values())
    rewrite_manifest(copy, lambda content: content["splits"].update({"../../x": content["splits"]["train"]}))
    assert (batches(copy) == batches(written)).all()
    with pytest.raises(ArtifactError):
        balanced_input_fn(f"{copy}/Split-../../x/*", Equal(3))
    assert check(str(copy)) == [f"{copy}/balance/manifest.json has a split named '../../x'."]


def test_a_format_1_index_names_no_other_file(tmp_path):
    copy = Path(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    path = copy / "balance" / "pools-train" / "index.bin"
    index = np.frombuffer(path.read_bytes(), INDEX_ENTRY).copy()
    index["file"] = 7
    path.write_bytes(index.tobytes())
    digest = hashlib.sha256(index.tobytes()).hexdigest()
    rewrite_manifest(copy, lambda content: content["splits"]["train"].update(index_sha256=digest))
    with pytest.raises(ArtifactError, match="names a pool file that the manifest does not have"):
        batches(copy)
