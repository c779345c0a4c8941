"""Paths as the system spells them, which on Windows is with backslashes, through every way in."""

import os
from pathlib import Path

import pytest

from tests.support.command import command
from tfx_balance import Balanced, BalanceError, ClassSummary, Equal, balance, balanced_batches


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def rows(first):
    return "x,label\n" + "".join(f"{x},{'ab'[x % 2]}\n" for x in range(first, first + 10))


@pytest.fixture(params=["absolute", "relative"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "données" if request.param == "absolute" else Path("données")


def test_a_pattern_a_previous_run_and_the_readers(root):
    for day in (1, 2):
        write(root / f"day-{day}" / "rows.csv", rows(10 * day))
    first = balance(root / "day-1" / "rows.csv", root / "first", "label")
    balance(root / "day-{SPAN}" / "*.csv", f"{root / 'second'}{os.sep}", "label", previous=root / "first")
    assert Balanced.load(root / "first").output == first.output == (root / "first").absolute().as_posix()
    train = root / "second" / "balanced_examples" / "Split-train" / "*"
    assert ClassSummary.load(train).counts == {"a": 8, "b": 8}
    features, _ = next(iter(balanced_batches(train, Equal(16))))
    assert sorted(features["x"].ravel() % 2) == [0] * 8 + [1] * 8


def test_class_folders_and_an_output_inside_them(root):
    for number in range(10):
        write(root / "notes" / "ab"[number % 2] / f"{number}.txt", str(number))
    assert ClassSummary.load(balance(root / "notes", root / "out", "label").files()).counts == {
        "a": 4,
        "b": 4,
    }
    with pytest.raises(BalanceError, match="lies inside the data"):
        balance(root / "notes", root / "notes" / "out", "label")


def test_the_command(tmp_path):
    write(tmp_path / "in" / "rows.csv", rows(0))
    data, output, parts = Path("in", "*.csv"), Path("runs", "1"), Path("runs", "2")
    for line in (
        f"run '{data}' --label label --output '{output}'",
        f"check '{output}{os.sep}'",
        f"split '{data}' --label label --output '{parts}' --previous '{output}'",
        f"show '{parts}'",
    ):
        done = command(tmp_path, line)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / parts / "train.parquet").exists()
