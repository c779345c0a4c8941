"""Seeded tables and damaged files: the readers agree with pandas, and never fail with anything but a message."""

import contextlib
import gzip
import os
import random

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from tests.support.tables import chunks_in, own_rows, read_data, records_in, rows_of
from tfx_balance import BalanceError
from tfx_balance.inputs.tables import chunks

# Set it to some thousands for a longer search.
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))

VALUES = [
    lambda rng: rng.randrange(-(10 ** rng.randrange(1, 16)), 1000),
    lambda rng: rng.gauss(0, 1) * 10 ** rng.randrange(-9, 6),
    lambda rng: rng.choice([None, 1.5, 2.0, -0.25]),
    lambda rng: rng.choice([None, "é", "w,x;y", 'say "no"', "two\nlines", "2024-01-05"]),
]
BLOCK_SIZES = [lambda columns: 30, lambda columns: 1 << 20]
PIECES = [*'",;\t|\r\n\0 .-e[]{}:', "\ufeff", '""', "label", "NA", "007", "1e99", "9" * 20, "\n\n", ",,,"]


def frame_of(rng):
    rows = range(rng.randrange(2, 12))
    columns = {
        name: [make(rng) for _ in rows] for name, make in zip("abc", rng.choices(VALUES, k=3), strict=True)
    }
    return pd.DataFrame(columns | {"label": [rng.choice("pq") for _ in rows]})


def test_a_csv_file_has_the_values_that_pandas_reads(tmp_path, monkeypatch):
    for seed in range(ROUNDS):
        rng, path = random.Random(seed), tmp_path / "data"
        monkeypatch.setattr(chunks, "chunk_bytes", rng.choice(BLOCK_SIZES))
        delimiter = rng.choice(",;\t|")
        frame_of(rng).to_csv(path, sep=delimiter, index=False, quoting=rng.choice([0, 1]))
        theirs = pd.read_csv(path, sep=delimiter, float_precision="round_trip").astype(object)
        assert own_rows(read_data(path, quoting=True)) == theirs.where(theirs.notna(), None).to_dict(
            "records"
        ), seed


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "json", "parquet"])
def test_a_damaged_file_is_read_or_refused(tmp_path, monkeypatch, kind):
    for seed in range(ROUNDS):
        rng, path = random.Random(seed), tmp_path / f"data.{kind}"
        monkeypatch.setattr(chunks, "chunk_bytes", rng.choice(BLOCK_SIZES))
        frame = frame_of(rng)
        if kind == "parquet":
            data = frame.to_parquet(compression=None)
        elif kind == "json":
            data = frame.to_json(orient="records", lines=True).encode()
        else:
            data = frame.to_csv(sep=rng.choice(",;\t"), index=rng.random() < 0.5).encode()
        data = bytearray(gzip.compress(data, mtime=0) if kind == "csv.gz" else data)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data))
            if kind == "parquet" or rng.random() < 0.1:
                data[at] = rng.randrange(256)
            else:
                data[at : at + rng.randrange(3)] = rng.choice(PIECES).encode()
        path.write_bytes(data)
        options = [
            {},
            {"id_key": "a"},
            {"time_key": "b"},
            {"list_columns": ["c"]},
            {"rename_labels": {"p": 1}},
        ]
        if kind == "csv":
            options += [{"column_names": [*"abc", "label"]}, {"skip_rows": 1}, {"quoting": False}]
        with contextlib.suppress(BalanceError):
            found = read_data(path, **rng.choice(options))
            assert len(rows_of(found)) == sum(batch.num_rows for batch in found.rows("all")), seed


def test_a_damaged_table_of_many_types_has_all_its_rows_or_is_refused(tmp_path):
    rows = range(40)
    table = pa.table(
        {
            "x": [i / 2 for i in rows],
            "kind": pa.array([f"k{i % 3}" for i in rows]).dictionary_encode(),
            "list": [[i] * (i % 3) for i in rows],
            "struct": [{"n": i, "words": ["w"] * (i % 2)} for i in rows],
            "time": pa.array(rows, pa.timestamp("us")),
            "label": [f"c{i % 2}" for i in rows],
        }
    )
    parquet.write_table(table, tmp_path / "0", row_group_size=25)
    parquet.write_table(
        table, tmp_path / "1", compression="none", data_page_version="2.0", use_dictionary=False
    )
    feather.write_feather(table, tmp_path / "2", compression="uncompressed")
    for seed in range(3 * ROUNDS):
        rng, data = random.Random(seed), bytearray((tmp_path / str(seed % 3)).read_bytes())
        for _ in range(rng.randrange(1, 3)):
            data[rng.randrange(8, len(data))] = rng.choice([0, 1, 255, rng.randrange(256)])
        (tmp_path / "data").write_bytes(data)
        with contextlib.suppress(BalanceError):
            found = read_data(tmp_path / "data")
            in_chunks = sum(len(records_in(chunk)) for chunk in chunks_in(found))
            assert in_chunks == sum(map(len, found.rows("all"))) == len(rows), seed
