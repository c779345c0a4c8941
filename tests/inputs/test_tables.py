"""DataFrames, Arrow tables and Parquet files as records."""

import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import decoded, rows_of
from tfx_balance import BalanceError
from tfx_balance.inputs.tables import parquet_files, table_chunks
from tfx_balance.inputs.tables.memory_tables import MemoryTable
from tfx_balance.inputs.tables.table_options import TableOptions
from tfx_balance.inputs.tables.typed_tables import Conversion

VALUES = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.int64(), st.integers(126, 129)),
    (pa.int64(), st.integers(-1, 1)),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.large_binary(), st.binary(max_size=3) | st.sampled_from([b"x" * 120, b"y" * 17_000])),
    (pa.large_binary(), st.binary(min_size=2, max_size=2)),
]


@st.composite
def batches(draw):
    rows = draw(st.integers(1, 12))
    columns = {}
    for name in draw(st.lists(st.sampled_from(["a", "b", "é", "n" * 130, "z"]), min_size=1, unique=True)):
        kind, values = draw(st.sampled_from(VALUES))
        if draw(st.booleans()):
            kind, values = pa.large_list(kind), st.lists(values, max_size=3)
        if draw(st.booleans()):
            values |= st.none()
        columns[name] = pa.array(draw(st.lists(values, min_size=rows, max_size=rows)), kind)
    return pa.RecordBatch.from_pydict(columns).slice(draw(st.integers(0, rows - 1)))


@given(batches())
def test_columns_are_what_tfx_bsl_decodes_from_the_records(batch):
    (chunk,) = table_chunks.chunks_of(batch, "table")
    (columns,) = chunk.columns()
    theirs = decoded(chunk.records())
    assert sorted(theirs.schema.names) == sorted(batch.schema.names)
    for name, given_values in batch.to_pydict().items():
        assert columns[name].equals(theirs[name])
        assert theirs[name].to_pylist() == [
            v if v is None or isinstance(v, list) else [v] for v in given_values
        ]


def test_the_checksum_follows_values_order_and_gaps():
    def checksum(values, name="a"):
        return next(table_chunks.chunks_of(pa.RecordBatch.from_pydict({name: values}), "t")).checksum()

    text = [pa.array(each, pa.large_binary()) for each in (["ab", "c"], ["a", "bc"], ["ab", "d"])]
    lists = [pa.array(each, pa.large_list(pa.int64())) for each in ([[1, 2], []], [[1, 2], None])]
    found = [checksum(each) for each in ([1, 2], [2, 1], [1, None], [None, 1], *text, *lists)]
    assert len({*found, checksum([1, 2], "b")}) == 10
    assert checksum(pa.array([0, 1, 2])[1:]) == found[0]


@pytest.fixture(params=["memory", "parquet"])
def read(request, tmp_path):
    def read(*tables, **options):
        tables = [MemoryTable.of(table, f"table {i}") for i, table in enumerate(tables)]
        if request.param == "parquet":
            for i, table in enumerate(tables):
                pq.write_table(table.table, tmp_path / f"{i}.parquet", row_group_size=2, version="2.6")
            tables = [parquet_files.ParquetTable.open(f"{tmp_path}/{i}.parquet") for i in range(len(tables))]
        conversion = Conversion.choose(tables, TableOptions("label", **options))
        if request.param == "parquet":
            parts = [part for table in tables for part in table.parts(conversion)]
        else:
            parts = [p for i, table in enumerate(tables) for p in table.parts(conversion, f"{tmp_path}/{i}")]
        return rows_of(pickle.loads(pickle.dumps(parts)))

    return read


NOON = datetime.datetime(2024, 5, 10, 12)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([1, None, -3], pa.int8()), [[1], None, [-3]]),
        ([True, False, None], [[1], [0], None]),
        ([0.5, None, 2.0], [[0.5], None, [2.0]]),
        ([1.0, 2.0, None], [[1.0], [2.0], None]),
        ([1.0, float("nan"), 31550020100.0], [[1], None, [31550020100]]),
        ([0.5, 2.0, float("inf")], [[0.5], [2.0], [float("inf")]]),
        (pa.array([1, 2, 3], pa.uint64()), [[1], [2], [3]]),
        (pa.array([1, 2, 2**64 - 1], pa.uint64()), [[b"1"], [b"2"], [b"18446744073709551615"]]),
        ([decimal.Decimal("1.50"), None], [[1.5], None]),
        ([decimal.Decimal(2**53 + 1), None], [[2**53 + 1], None]),
        ([decimal.Decimal(10**20 + 1), None], [[b"100000000000000000001"], None]),
        (["é", "", None], [["é".encode()], [b""], None]),
        (pa.array(["a", None, "a"]).dictionary_encode(), [[b"a"], None, [b"a"]]),
        ([None, None], [None, None]),
        ([[1, 2], [], None], [[1, 2], [], None]),
        ([["a"], None, ["b", "c"]], [[b"a"], None, [b"b", b"c"]]),
        (pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float64(), 2)), [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]),
        ([NOON.date(), None], [[b"2024-05-10"], None]),
        ([NOON, NOON.replace(microsecond=500)], [[b"2024-05-10 12:00:00"], [b"2024-05-10 12:00:00.0005"]]),
        (pa.array([NOON], pa.timestamp("ms", "Asia/Tokyo")), [[b"2024-05-10 12:00:00Z"]]),
    ],
)
def test_what_a_column_becomes(read, column, expected):
    assert repr([row["x"] for row in read(pa.table({"x": column}))]) == repr(expected)


def test_a_data_frame(read):
    frame = pd.DataFrame(
        {0: [1.5, np.nan], "label": pd.Categorical(["a", "b"]), "n": pd.array([None, 2], "Int64")}
    )
    expected = [{"0": [1.5], "label": [b"a"], "n": None}, {"0": None, "label": [b"b"], "n": [2]}]
    assert read(frame.set_axis([7, 3])) == expected
    assert read(frame.set_index("label")) == expected


def test_a_set_is_a_sorted_list(read):
    rows = read(pd.DataFrame({"tags": [None, set("hgfedcba")]}))
    assert rows == [{"tags": None}, {"tags": [letter.encode() for letter in "abcdefgh"]}]


def test_structs_are_flattened(read):
    table = pa.table({"image": [{"bytes": b"png", "id": 2.0**30}], "__index_level_0__": [4]})
    assert repr(read(table)) == repr([{"image.bytes": [b"png"], "image.id": [2**30]}])


def test_tables_agree_on_a_type(read):
    rows = read(pa.table({"n": [1], "x": [1]}), pa.table({"n": [2.0, None], "x": [0.5, 1.0]}))
    assert repr(rows) == repr([{"n": [1], "x": [1.0]}, {"n": [2], "x": [0.5]}, {"n": None, "x": [1.0]}])
    with pytest.raises(BalanceError, match=r"'n' holds text in .*1.*, and numbers in .*0"):
        read(pa.table({"n": [1]}), pa.table({"n": ["a"]}))
    assert read(pa.table({"n": [1]}), pa.table({"n": ["a"]}), text_columns=["n"]) == [
        {"n": [b"1"]},
        {"n": [b"a"]},
    ]


def test_text_is_cut_into_lists_and_renamed(read):
    rows = read(pa.table({"label": ["a, b.", None, "b"]}), label_is_list=True, rename_labels={"b.": "b"})
    assert [row["label"] for row in rows] == [[b"a", b"b"], [], [b"b"]]


@pytest.mark.parametrize(
    ("column", "names", "expected"),
    [
        ([3, 2, None], {3: 2, 2: 3}, [[2], [3], None]),
        ([3.0, 0.5, float("nan")], {"3": "2"}, [[2.0], [0.5], None]),
        ([[3, 1], []], {np.int64(3): 2}, [[2, 1], []]),
        ([1.0, 2.0, float("nan")], {1: "yes"}, [[b"yes"], [b"2"], None]),
        ([True, False], {True: "yes", False: "no"}, [[b"yes"], [b"no"]]),
        (["3", "a"], {3: 2}, [[b"2"], [b"a"]]),
    ],
)
def test_labels_of_any_type_are_renamed(read, column, names, expected):
    assert repr([row["label"] for row in read(pa.table({"label": column}), rename_labels=names)]) == repr(
        expected
    )


def test_a_nan_kept_as_text_stays_missing(read):
    assert read(pa.table({"x": [1.5, float("nan")]}), text_columns=["x"]) == [{"x": [b"1.5"]}, {"x": None}]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"x": [0.5, 1e39]}), r"'x' holds 1e\+39, and float32 ends"),
        (pa.table({"x": [[[1]]]}), "'x' has the type list<.*list<"),
        (pa.table({"x": [[1, None]]}), "a list in column 'x' has a missing item"),
        (pd.DataFrame({"x": [1, "a"]}), "'x' of table 0 does not hold one plain type"),
        (pd.DataFrame({"x": pd.period_range("2024-01", periods=2, freq="M")}), "'x' has the type"),
        (pd.DataFrame({"x": ["\udce9"]}), "'x' of table 0 does not hold one plain type"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "'x' is in table 0 twice"),
        (pd.DataFrame({"x": []}), "no rows"),
    ],
)
def test_what_a_record_cannot_hold_is_refused(read, table, message):
    with pytest.raises(BalanceError, match=message):
        read(table)


def test_a_large_parquet_file_comes_in_parts_and_chunks(tmp_path):
    numbers = np.arange(1_200_000)
    pq.write_table(pa.table({"n": numbers}), tmp_path / "data", row_group_size=400_000)
    parts = parquet_files.parts([str(tmp_path / "data")])
    chunks = [chunk for part in parts for chunk in part.chunks()]
    assert 1 < len(parts) < len(chunks)
    assert np.array_equal(np.concatenate([chunk.columns()[0]["n"].flatten() for chunk in chunks]), numbers)


def test_a_damaged_parquet_file_is_named(tmp_path):
    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "data")
    (tmp_path / "cut").write_bytes((tmp_path / "data").read_bytes()[:-9])
    with pytest.raises(BalanceError, match="cut is truncated, corrupt or no Parquet file"):
        parquet_files.parts([str(tmp_path / "cut")])
