"""DataFrames, Arrow tables and Parquet files as records."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.tables import exact_of, own_rows, read_data, rows_of
from tfx_balance import BalanceError


@pytest.fixture(params=["memory", "parquet"])
def read(request, tmp_path):
    def read(*tables, show=rows_of, **options):
        if request.param == "memory":
            return show(read_data(list(tables), tmp_path, **options))
        paths = [tmp_path / f"{i}.parquet" for i in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            table = pa.Table.from_pandas(table) if isinstance(table, pd.DataFrame) else table
            pq.write_table(table, path, row_group_size=2, version="2.6")
        return show(read_data(paths, **options))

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
        (pa.array([decimal.Decimal(10**17 + 1), 0], pa.decimal128(38, 9)), [[10**17 + 1], [0]]),
        (pa.array([1500, None], pa.duration("ms")), [[1.5], None]),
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
        {"0": [1.5, np.nan], "label": pd.Categorical(["a", "b"]), "n": pd.array([None, 2], "Int64")}
    )
    expected = [{"0": [1.5], "label": [b"a"], "n": None}, {"0": None, "label": [b"b"], "n": [2]}]
    assert read(frame.set_axis([7, 3])) == expected
    assert read(frame.set_index("label")) == expected


def test_an_index_is_a_feature_only_if_an_argument_names_it(read):
    frame = pd.DataFrame({"user": [7, 3, 4], "day": ["a", "b", "c"], "label": 1}).set_index(["user", "day"])
    assert read(frame)[0] == {"label": [1]}
    assert read(frame, group_key="user")[0] == {"label": [1], "user": [7]}


def test_the_types_of_pandas(read):
    frame = pd.DataFrame(
        {"month": pd.PeriodIndex(["2024-01", None], freq="M"), "range": pd.interval_range(0.0, 1.0, 2)}
    )
    assert read(frame) == [
        {"month": [b"2024-01"], "range": [b"(0.0, 0.5]"]},
        {"month": None, "range": [b"(0.5, 1.0]"]},
    ]


def test_what_only_a_frame_can_hold(tmp_path):
    frame = pd.DataFrame(
        {
            "label": pd.cut([1, 20], [0, 5, 10]),
            "rare": pd.arrays.SparseArray([0, 3]),
            "tags": [None, set("dcba")],
            "junk": [1, "a"],
        }
    )
    assert rows_of(read_data(frame, tmp_path, exclude_columns=["junk"])) == [
        {"label": [b"(0, 5]"], "rare": [0], "tags": None},
        {"label": None, "rare": [3], "tags": [b"a", b"b", b"c", b"d"]},
    ]
    for columns, message in (
        (frame, "'junk' of data does not hold one plain type.*exclude_columns"),
        (pd.DataFrame({"x": ["\udce9"]}, dtype=object), "'x' of data does not hold one plain type"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "'x' is in data twice"),
        (pd.DataFrame({"x": []}), "no rows"),
    ):
        with pytest.raises(BalanceError, match=message):
            read_data(columns)


class Stream:
    """Has nothing but the protocol of Arrow's streams."""

    def __init__(self, table):
        self.__arrow_c_stream__ = table.__arrow_c_stream__


def test_polars_frames_and_arrow_streams():
    frame = pl.DataFrame({"n": [1, None], "label": ["a", "b"], "tags": [["x"], []]})
    frame = frame.with_columns(kind=pl.col("label").cast(pl.Categorical))
    expected = [
        {"kind": [b"a"], "label": [b"a"], "n": [1], "tags": [b"x"]},
        {"kind": [b"b"], "label": [b"b"], "n": None, "tags": []},
    ]
    assert rows_of(read_data(frame)) == rows_of(read_data(frame.lazy())) == expected
    for stream in (Stream(frame.select("n")), pa.table({"n": [1, None]}).to_reader()):
        assert rows_of(read_data(stream)) == [{"n": [1]}, {"n": None}]
    if hasattr(pa, "string_view"):
        assert rows_of(read_data(Stream(frame))) == expected
    else:
        with pytest.raises(BalanceError, match="cannot read as a table"):
            read_data(Stream(frame))


@pytest.mark.parametrize(
    ("column", "exact", "stored"),
    [
        ([1700000000.25, float("nan")], [1700000000.25, None], [[b"1700000000.25"], None]),
        ([7.0, None], [7.0, None], [[7], None]),
        (pa.array([2**64 - 1], pa.uint64()), [b"18446744073709551615"], [[b"18446744073709551615"]]),
        (pa.array([decimal.Decimal("7.5")], pa.decimal128(38, 2)), [b"7.50"], [[b"7.50"]]),
        ([[2**60], []], [2**60, None], [[2**60], []]),
    ],
)
def test_keys_are_exact_and_an_id_is_never_a_float(read, column, exact, stored):
    found = read(pa.table({"x": column}), id_key="x", show=lambda found: found)
    assert repr((exact_of(found, "x"), [row["x"] for row in rows_of(found)])) == repr((exact, stored))


def test_derive_fn_gets_excluded_columns(read):
    tables = pd.DataFrame({"x": [1], "tip": [2], "note": ["a"], "boxes": [[[1]]]}), pa.table({"x": [2]})
    found = read(*tables, derive_fn=print, exclude_columns=["tip", "note", "boxes"], show=lambda found: found)
    assert rows_of(found) == [{"x": [1]}, {"x": [2]}] and own_rows(found) == [{"x": 1}, {"x": 2}]
    assert repr((exact_of(found, "tip"), exact_of(found, "note"))) == repr(([2, None], [b"a", None]))


def test_derive_fn_gets_floats_unrounded(read):
    assert read(pa.table({"x": [0.1, None]}), derive_fn=print, show=lambda x: exact_of(x, "x")) == [0.1, None]


def test_an_earlier_type_stays_where_the_values_fit(read):
    table = pa.table({"a": [1], "b": [1], "c": [1.0], "d": [1.5], "e": ["1"]})
    held = {"a": "string", "b": "float32", "c": "int64", "d": "int64", "e": "int64"}
    assert repr(read(table, held_types=held)) == repr(
        [{"a": [b"1"], "b": [1.0], "c": [1], "d": [1.5], "e": [b"1"]}]
    )


def test_columns_can_be_left_out_and_joined_into_a_label(read):
    table = pa.table({"boxes": [[[1]]], "image": [{"bytes": b"png", "id": 1}], "a": [True], "b": [0.0]})
    options = {"exclude_columns": ["boxes", "image.id"], "label_key": ["a", "b"], "multi_label": True}
    assert read(table, **options) == [{"image.bytes": [b"png"], "labels": [b"a"]}]


def test_rows_come_back_in_types_that_hold_those_of_all_tables(read):
    one = pa.table({"n": pa.array([1], pa.int8()), "x": [0.1], "when": [NOON], "junk": [1]})
    other = pa.table({"x": [2], "n": [2**60]})
    assert read(one, other, exclude_columns=["junk"], show=own_rows) == [
        {"n": 1, "x": 0.1, "when": NOON},
        {"n": 2**60, "x": 2.0, "when": None},
    ]


def test_a_label_to_rename_that_no_row_has_is_noted(read):
    (note,) = read(pa.table({"label": [1, 2, 3]}), rename_labels={3: 2, 4: 2}, show=lambda found: found.notes)
    assert note.endswith("names '4', which no record has.")


def test_columns_of_one_type_keep_their_own_values_gaps_and_faults(read):
    columns = {"label": [0, 1], "a": [0.5, None], "b": [None, None], "c": [1.5, 2.5], "wide": [2.0**30, 1.0]}
    table = pa.table(columns, pa.schema({name: pa.float64() for name in columns}))
    assert [{name: row[name] for name in ("a", "b", "c", "wide")} for row in read(table)] == [
        {"a": [0.5], "b": None, "c": [1.5], "wide": [2**30]},
        {"a": None, "b": None, "c": [2.5], "wide": [1]},
    ]
    with pytest.raises(BalanceError, match="column 'huge' holds 1e"):
        read(table.append_column("huge", pa.array([0.5, 1e300])))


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
    rows = read(pa.table({"label": ["a, b.", None, "b"]}), multi_label=True, rename_labels={"b.": "b"})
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
    ],
)
def test_what_a_record_cannot_hold_is_refused(read, table, message):
    with pytest.raises(BalanceError, match=message):
        read(table)
