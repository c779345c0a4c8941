"""Parquet files and folders as other programs write them, and files that are hostile or out of reach."""

import datetime
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.records import write_files
from tests.support.tables import chunks_in, own_rows, read_data, rows_of
from tfx_balance import BalanceError
from tfx_balance.storage import files


def test_a_large_file_comes_in_parts_and_chunks(tmp_path):
    numbers = np.arange(1_200_000)
    pq.write_table(pa.table({"n": numbers}), tmp_path / "data", row_group_size=400_000)
    chunks = chunks_in(found := read_data(tmp_path / "data"))
    assert 1 < len(found.splits["all"]) < len(chunks)
    assert np.array_equal(np.concatenate([chunk.columns().values("n")[1] for chunk in chunks]), numbers)


@pytest.mark.parametrize("shape", ["text", "category", "list", "struct"])
def test_rows_that_share_a_long_string_are_read_a_few_at_a_time(tmp_path, shape):
    rows = 20_000
    column = pa.DictionaryArray.from_arrays(pa.array([None, *[0] * rows], pa.int32()), ["x" * 100_000])
    if shape == "list":
        column = pa.ListArray.from_arrays([0, *range(rows + 1)], column[1:])
    elif shape == "struct":
        column = pa.StructArray.from_arrays([np.arange(rows + 1), column], ["n", "text"])
    pq.write_table(pa.table({"x": column}), path := tmp_path / "data")
    if shape != "category":
        # Without Arrow's own schema, the file holds plain text.
        path.write_bytes(path.read_bytes().replace(b"ARROW:schema", b"OTHER:schema"))
    before = pa.total_allocated_bytes()
    (part,) = read_data(tmp_path / "data").splits["all"]
    chunks = part.chunks()
    assert next(chunks).columns().num_rows < 1000
    assert pa.total_allocated_bytes() - before < 300 << 20


def test_small_files_share_a_chunk(tmp_path):
    for i in range(1, 30):
        pd.DataFrame({"n": [i] * i, "kind": pd.Categorical([str(i)] * i)}).to_parquet(tmp_path / f"{i:02}")
    found, expected = read_data(tmp_path), [i for i in range(1, 30) for _ in range(i)]
    assert len(chunks_in(found)) == 1
    assert rows_of(found) == [{"kind": [b"%d" % i], "n": [i]} for i in expected]
    assert own_rows(found) == [{"kind": str(i), "n": i} for i in expected]


def test_a_file_cannot_run_code(tmp_path):
    metadata = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": b"ccolorsys\nONE_THIRD\n.",
    }
    assert pickle.loads(metadata["ARROW:extension:metadata"]) == 1 / 3
    table = pa.table([[1, 2]], pa.schema([pa.field("label", pa.int64(), metadata=metadata)]))
    pq.write_table(table, tmp_path / "data")
    code = """
import contextlib, sys, tfx_balance
class Watch:
    def find_spec(self, name, *_):
        assert name != "colorsys" or print("imported")
tfx_balance.balance
sys.modules.pop("colorsys", None)
sys.meta_path.insert(0, Watch())
with contextlib.suppress(tfx_balance.BalanceError):
    tfx_balance.balance("data", "out", "label")
print("done")
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "done\n", done.stderr


def test_partitions_are_columns(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3], "label": [0, 1, 1], "day": ["a/b", "007", "007"]})
    for x, folder in enumerate(
        ["label=0/day=a%2Fb", "label=1/day=007", "label=1/day=__HIVE_DEFAULT_PARTITION__"]
    ):
        write_files(tmp_path / "id=all", {f"{folder}/part-0": frame[["x"]][x : x + 1].to_parquet()})
    litter = ["_SUCCESS", "_metadata", "label=0/_committed_1", "_temporary/0/part-0", ".part-0.crc"]
    write_files(tmp_path / "id=all", dict.fromkeys(litter, b"{}"))
    for data in (tmp_path / "id=all", tmp_path / "id=all/*/*/*"):
        found = read_data(data)
        assert own_rows(found) == [
            {"x": 1, "label": 0, "day": "a/b"},
            {"x": 2, "label": 1, "day": "007"},
            {"x": 3, "label": 1, "day": None},
        ]
        assert (rows_of(found)[0], found.notes) == ({"day": [b"a/b"], "label": [0], "x": [1]}, [])
    (note,) = read_data(list(tmp_path.glob("id=all/label*/day*/*"))).notes
    assert "the column 'day', 'label', which was not read" in note


def test_sparks_times_do_not_wrap_around(tmp_path):
    table = pa.table({"t": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "data", use_deprecated_int96_timestamps=True)
    assert rows_of(read_data(tmp_path / "data")) == [{"t": [b"9999-12-31 00:00:00"]}]


def test_only_a_file_without_its_end_is_called_truncated(tmp_path):
    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "data")
    whole = (tmp_path / "data").read_bytes()
    write_files(tmp_path, {"cut": whole[:-9], "odd": whole[:-200] + bytes(192) + whole[-8:]})
    with pytest.raises(BalanceError, match="cut is truncated"):
        read_data(tmp_path / "cut")
    with pytest.raises(BalanceError, match=r"Arrow .* cannot read .*odd.*use a newer pyarrow"):
        read_data(tmp_path / "odd")


def test_a_failed_request_is_not_damage(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "data")
    found = read_data(tmp_path / "data")

    def refuse(ranges):
        raise PermissionError("403")

    monkeypatch.setattr(files, "read_ranges", refuse)
    for read in (lambda: rows_of(found), lambda: read_data(tmp_path / "data")):
        with pytest.raises(PermissionError, match="403"):
            read()
