"""What `balance` does with the help of TensorFlow and Beam."""

import gzip

import pandas as pd
import pytest
import tensorflow as tf

from tests.support.records import write_files
from tests.support.runs import examples_in
from tests.support.stores import balance_while_another_run_tries
from tfx_balance import BalanceError, balance
from tfx_balance.artifact import check
from tfx_balance.standalone import output_folder
from tfx_balance.standalone.output_folder import OUTPUTS
from tfx_balance.storage import files

FRAME = pd.DataFrame({"id": range(100), "x": [i / 4 for i in range(100)], "label": ["a"] * 80 + ["b"] * 20})


def run(data, output, **arguments):
    return balance(data, output, "label", **arguments)


def ids(result, split="train"):
    return examples_in(result.examples).values("id", split)


def test_beam_gives_the_same_splits_in_the_same_order(tmp_path):
    FRAME[:30].to_csv(tmp_path / "rows.csv")
    FRAME[30:60].to_parquet(tmp_path / "rows.parquet")
    for name, data in (("csv", tmp_path / "rows.csv"), ("parquet", tmp_path / "rows.parquet")):
        rest = FRAME[30:] if name == "csv" else FRAME.drop(range(30, 60))
        on_beam = run([data, rest], tmp_path / name, beam_args=["--direct_num_workers=1"])
        assert ids(on_beam) == ids(run(FRAME, tmp_path / f"local {name}"))


def test_an_empty_cell_gets_the_default(tmp_path):
    write_files(tmp_path, {"rows.csv": b"x,colour,label\n,,a\n1.5,red,b\n"})
    result = run({"train": tmp_path / "rows.csv"}, tmp_path / "out")
    spec = {
        "x": tf.io.FixedLenFeature([], tf.float32, -1),
        "colour": tf.io.FixedLenFeature([], tf.string, "?"),
    }
    parsed = tf.io.parse_example(examples_in(result.examples).records(), spec)
    assert sorted(zip(parsed["x"].numpy(), parsed["colour"].numpy(), strict=True)) == [
        (-1, b"?"),
        (1.5, b"red"),
    ]


def test_data_and_output_that_are_on_no_disk(tmp_path):
    files.write("ram://balance/data/rows.csv.gz", gzip.compress(FRAME[::2].to_csv().encode()))
    files.write("ram://balance/data/rows.parquet", FRAME[1::2].to_parquet())
    data = {"train": "ram://balance/data/*.gz", "eval": "ram://balance/data/rows.parquet"}
    assert set(ids(run(data, tmp_path))) == set(range(0, 100, 2))

    with pytest.raises(BalanceError, match="a single class"):
        run(FRAME[:80], "ram://balance/out")
    result = run(FRAME, "ram://balance/out")
    with pytest.raises(BalanceError, match="already exists"):
        run(FRAME, "ram://balance/out")
    assert len(ids(result)) == 128
    assert sorted(name.rstrip("/") for name in tf.io.gfile.listdir(result.output)) == sorted(OUTPUTS)


def test_a_second_run_into_a_folder_on_no_disk_is_refused():
    result = balance_while_another_run_tries(FRAME, "ram://contested/out")
    assert check.check(result.examples) == []


def test_a_run_that_was_taken_for_dead_fails_and_clears_nothing(monkeypatch):
    monkeypatch.setattr(output_folder, "RENEWAL_SECONDS", 1000)
    monkeypatch.setattr(output_folder, "LEASE_SECONDS", 0)
    with pytest.raises(BalanceError, match="took it for dead"), output_folder.writing("ram://stalled/out"):
        result = run(FRAME, "ram://stalled/out")
    assert check.check(result.examples) == []


def test_a_lease_that_cannot_be_removed_fails_no_run(monkeypatch):
    remove_tree = files.remove_tree

    def fail_for_a_lease(folder):
        if ".lease-" in folder:
            raise OSError("503")
        remove_tree(folder)

    monkeypatch.setattr(files, "remove_tree", fail_for_a_lease)
    assert check.check(run(FRAME, "ram://unreleased/out").examples) == []
