"""What `split_table` and `split` give back is what went in, or the run is refused."""

import datetime
import decimal
import json
import os
import random
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from tests.support.records import write_files
from tests.support.tables import own_rows, read_data, rows_of
from tfx_balance import BalanceError, split_table
from tfx_balance.records import tfrecords
from tfx_balance.standalone import split_rows
from tfx_balance.standalone.split_files import split_files

# Set it to some thousands for a longer search.
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))

LABELS = [0, 1] * 5


def back(data, **options):
    """All rows, in the order of the input."""
    return split_table({"all": data}, "label", **{"balance_splits": []} | options)["all"]


def saved(folder, content, name="data"):
    write_files(folder, {name: content.encode()})
    return folder / name


def lines(values):
    return "".join(json.dumps({"x": each, "label": i % 2}) + "\n" for i, each in enumerate(values))


NOON = datetime.datetime(2024, 5, 10, 12)
FAR = datetime.datetime(9999, 12, 31)

# Types, each with some values. Those in one list may meet in one column.
FAMILIES = [
    [
        (pa.int8(), [-3, 7]),
        (pa.int64(), [2**60 + 1, -5, 0]),
        (pa.uint64(), [2**63 + 1, 4]),
        (pa.float32(), [0.5, 2.0]),
        (pa.float64(), [0.1, 3.0]),
        (pa.decimal128(9, 2), [decimal.Decimal("1.25")]),
        (pa.bool_(), [True, False]),
    ],
    [
        (pa.string(), [" a ", "007", "é,\n", 'say "no"']),
        (pa.large_string(), ["b "]),
        (pa.dictionary(pa.int8(), pa.string()), ["c", "d"]),
    ],
    [
        (pa.timestamp("us"), [FAR, NOON]),
        (pa.timestamp("ns"), [NOON]),
        (pa.timestamp("ms", "UTC"), [NOON]),
        (pa.date32(), [NOON.date()]),
    ],
    [
        (pa.list_(pa.int64()), [[2**60 + 1, None], []]),
        (pa.list_(pa.float64()), [[None, 1.5]]),
        (pa.list_(pa.struct({"who": pa.string()})), [[{"who": "a"}], [None]]),
    ],
    [(pa.struct({"a": pa.int64()}), [{"a": 2**60 + 1}]), (pa.struct({"a": pa.float64()}), [{"a": 0.5}])],
]


def as_source(table, rng, path):
    """The table in memory or as a file, in a form that holds its values."""
    forms = ["arrow", "parquet", "feather"]
    if not any(word in str(table.schema.types) for word in ("timestamp", "date", "decimal")):
        forms += ["json"] * 2
    if set(table.schema.types) <= {pa.int8(), pa.int64(), pa.float64(), pa.bool_(), pa.large_string()}:
        forms += ["csv"] * 4
    match rng.choice(forms):
        case "arrow":
            return table
        case "parquet":
            parquet.write_table(table, path, row_group_size=3, version="2.6")
        case "feather":
            feather.write_feather(table, path, chunksize=3)
        case "json":
            path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
        case "csv":
            pd.DataFrame(table.to_pylist(), dtype=object).to_csv(path, index=False)
    return path


def test_any_mix_of_tables_comes_back_as_it_is_or_is_refused(tmp_path):
    refused = 0
    for seed in range(ROUNDS):
        rng, given, expected = random.Random(seed), {}, {}
        families = dict(zip("ab", rng.choices(FAMILIES, [4, 1, 1, 1, 1], k=2), strict=True))
        chosen = {name: rng.choice(family) for name, family in families.items()}
        for split in ["train", "eval", "test"][: rng.randint(1, 3)]:
            columns = {"label": pa.array(LABELS)}
            for name, family in families.items():
                kind, values = chosen[name] if rng.random() < 0.5 else rng.choice(family)
                if rng.random() < 0.9:
                    columns[name] = pa.array(rng.choices([*values, None], k=len(LABELS)), kind)
            table = pa.table(columns)
            given[split] = as_source(table, rng, tmp_path / f"{seed}-{split}")
            expected[split] = {name: column.to_pylist() for name, column in columns.items()}
        try:
            parts = split_table(given, "label", balance_splits=[])
        except BalanceError:
            assert len(given) > 1, seed
            refused += 1
            continue
        for split, part in parts.items():
            gaps = dict.fromkeys(part.column_names, [None] * len(LABELS))
            assert part.to_pydict() == gaps | expected[split], seed
    assert refused < ROUNDS / 2


@pytest.mark.parametrize("last", ["", '5" nail,True,1.0,0\n', ' "x" ,True,1.0,0\n\n,,,\n'])
def test_a_csv_file_comes_back_as_pandas_reads_it(tmp_path, last):
    text = 'text,paid,id,label\n"  a ",True,31550020100.0,0\n b,FALSE,2.0,1\n' + last
    path = saved(tmp_path, text)
    assert repr(back(path).to_pylist()[:2]) == repr(
        [
            {"text": "  a ", "paid": True, "id": 31550020100.0, "label": 0},
            {"text": " b", "paid": False, "id": 2.0, "label": 1},
        ]
    )
    found = read_data(path)
    assert rows_of(found)[1] == {"text": [b"b"], "paid": [b"FALSE"], "id": [2], "label": [1]}
    assert set().union(*found.source_types("all").values()) == {"plain"}
    assert back(path, text_columns=["paid"])["paid"][1].as_py() == "FALSE"


def test_a_file_that_pads_all_its_cells_comes_back_trimmed(tmp_path):
    assert back(saved(tmp_path, "n, text, label\n1, a b, 0\n2, c, 1\n"))["text"].to_pylist() == ["a b", "c"]


def test_headers_and_quotes_as_files_have_them(tmp_path):
    path = saved(tmp_path, "score;score;label \n1;'a; ''b''';0\n2;c;1\n")
    for label in ("label", "label "):
        found = read_data(path, label_key=label, quoting="'")
        assert own_rows(found)[0] == {"score": 1, "score.1": "a; 'b'", label: 0}
        assert "are called 'score.1'" in found.notes[0]


def test_a_label_none_among_numbers_is_a_class_or_missing_as_the_user_says(tmp_path):
    path = saved(tmp_path, "label\nnone\n1\n2\n")
    for options, first in (
        ({"text_columns": ["label"]}, [b"none"]),
        ({"rename_labels": {"none": "NA"}}, None),
    ):
        assert rows_of(read_data(path, **options))[0] == {"label": first}


@pytest.mark.parametrize("held", ["int64", "float32"])
def test_a_postcode_does_not_lose_its_zero_to_an_earlier_type(tmp_path, held):
    with pytest.raises(BalanceError, match=r"line 3: .*'01234' would lose its leading zero"):
        read_data(saved(tmp_path, "zip,label\n99999,0\n01234,1\n"), held_types={"zip": held})


@pytest.mark.parametrize("text", ["x,label\n1,0\n2,1\n", lines([1, 2])])
def test_a_zip_file_with_one_table(tmp_path, text):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("folder/rows", text)
        archive.writestr("__MACOSX/folder/._rows", "litter")
    assert back(path)["x"].to_pylist() == [1, 2]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more", text)
    with pytest.raises(BalanceError, match=r"holds 2 files.*Unpack it"):
        back(path)


@pytest.mark.parametrize(
    "values",
    [
        [2**63, 2**63 + 1],
        [-1, 2**70 + 1],
        [[None, 1.5], [2.5]],
        [[{"who": "a", "n": 2**63 + 1}], []],
        ["a" * 1_100_000, "b"],
        [*range(3000), 2**63 + 1],
        [*["2024-01-05"] * 3000, "2024-01-05T10:00:00"],
        [*[[]] * 3000, [None, 1.5]],
        [*[None] * 3000, [None, "a"]],
    ],
    ids=range(9),
)
def test_json_values_come_back_whole(tmp_path, monkeypatch, values):
    monkeypatch.setattr(tfrecords, "CHUNK_BYTES", 30_000)
    assert back(saved(tmp_path, lines(values)))["x"].to_pylist() == values


def test_json_as_programs_write_it(tmp_path, monkeypatch):
    assert np.isnan(back(saved(tmp_path, lines([0.5, float("nan")])))["x"][1].as_py())
    path = saved(tmp_path, lines([[[0, 4, "KIND"]]] * 2))
    assert back(path, exclude_columns=["x"]).column_names == ["label"]
    with pytest.raises(BalanceError, match=r"'x' holds numbers and text.*exclude_columns"):
        back(path)
    with pytest.raises(BalanceError, match="more than 20,000 different feature names"):
        back(saved(tmp_path, "".join(f'{{"label": 1, "word {i}": 1}}\n' for i in range(30_000))))
    monkeypatch.setattr(tfrecords, "CHUNK_BYTES", 1)
    late = back(saved(tmp_path, lines([{"a": 1}, None, {"b": "new"}])))
    assert late["x"].to_pylist() == [{"a": 1, "b": None}, None, {"a": None, "b": "new"}]


def test_what_no_record_holds_still_tells_rows_apart():
    turns = [[{"says": f"word {i // 4}"}] for i in range(80)]
    parts = split_table(pa.table({"turns": turns, "label": [0, 0, 0, 0, 1, 1, 1, 1] * 10}), "label")
    train, held_out = ({repr(each) for each in part["turns"].to_pylist()} for part in parts.values())
    assert (len(train), len(held_out), train & held_out) == (16, 4, set())


def test_a_time_without_a_date_is_refused_only_for_records():
    table = pa.table({"t": pa.array([2**62, 0], pa.timestamp("us")), "label": [0, 1]})
    assert back(table).equals(table)
    with pytest.raises(BalanceError, match="'t' holds a time that is over 30,000 years away"):
        rows_of(read_data(table))


def test_positions_follow_the_order_given(tmp_path):
    tables = [pa.table({"n": range(10 * day, 10 * day + 10), "label": LABELS}) for day in range(12)]
    given = [tmp_path / f"day{day}.parquet" for day in range(12)]
    for table, path in zip(tables, given, strict=True):
        parquet.write_table(table, path)
    given[3] = tables[3].to_pandas()
    parts = split_table(given, "label")
    assert all(part["n"].to_pylist() == parts.rows[name].tolist() for name, part in parts.items())


@pytest.mark.parametrize("convert", [pa.Table.to_pandas, pl.from_arrow], ids=["pandas", "polars"])
@pytest.mark.parametrize("other", [pa.array([1, 2], pa.uint64()), [float("nan")] * 2, [0.5, 1.0], None])
def test_frames_are_not_rounded_to_agree(convert, other):
    tables = [{"x": [2**60 + 1, 5]}, {} if other is None else {"x": other}]
    try:
        whole = back([convert(pa.table(each | {"label": [0, 1]})) for each in tables])
    except BalanceError as error:
        assert "'x' of data['all'][0] has values that would change" in str(error)
    else:
        assert whole["x"].to_list()[0] == 2**60 + 1


@pytest.mark.parametrize("convert", [lambda table: table, pl.from_arrow], ids=["arrow", "polars"])
def test_a_far_time_does_not_wrap_beside_nanoseconds(convert):
    columns = [pa.array([FAR, NOON], pa.timestamp("us")), pa.array([1, 2], pa.timestamp("ns"))]
    with pytest.raises(BalanceError, match=r"'t' of .* has values that would change"):
        back([convert(pa.table({"t": each, "label": [0, 1]})) for each in columns])


def test_polars_types_that_arrow_lacks():
    frame = pl.DataFrame({"label": [0, 1], "wide": pl.Series([2**127 - 1, 1], dtype=pl.Int128)})
    assert back(frame).equals(frame)
    frame = frame.with_columns(thing=pl.Series([object(), object()], dtype=pl.Object))
    assert back(frame, exclude_columns=["thing", "wide"]).columns == ["label"]
    with pytest.raises(BalanceError, match=r"'thing' of .* has the type Object"):
        back(frame)


def test_an_interval_of_months_and_days_comes_back():
    table = pa.table({"gap": [pa.MonthDayNano([1, 2, 3]), None], "label": [0, 1]})
    assert back(table).equals(table)


def test_previous_may_be_false():
    assert len(back(pa.table({"label": LABELS}), previous=False)) == 10


def test_pandas_types_and_indexes():
    frame = pd.DataFrame({"label": LABELS, "when": pd.interval_range(pd.Timestamp("2024-01-01"), periods=10)})
    frame.index = pd.MultiIndex.from_arrays([range(10), range(10)], names=["n", "n"])
    pd.testing.assert_frame_equal(back(frame), frame)


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table], ids=["pandas", "arrow"])
def test_renamed_categories_keep_their_order(convert):
    order = pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True)
    frame = pd.DataFrame({"label": pd.Series(["high", "low", "mid", "top"], dtype=order)})
    label = back(convert(frame), rename_labels={"top": "high", "mid": "fair"})["label"]
    label = label if isinstance(label, pd.Series) else label.to_pandas()
    assert label.tolist() == ["high", "low", "fair", "high"]
    assert (label.cat.categories.tolist(), label.cat.ordered) == (["low", "fair", "high"], True)


def test_other_programs_can_read_what_split_writes(tmp_path):
    for file in "ab":
        frame = pd.DataFrame({0: [0, 1] * 50, 1: pd.Categorical([f"{file}{i}" for i in range(100)])})
        table = pa.table(frame)
        spark = {b"org.apache.spark.sql.parquet.row.metadata": b"{}"}
        parquet.write_table(
            table.replace_schema_metadata(table.schema.metadata | spark), tmp_path / f"{file}.pq"
        )
    split_files(tmp_path / "*.pq", tmp_path / "out", "0", keep={"train": {0: 0.9}}, per_class=None)
    train = pd.read_parquet(path := tmp_path / "out/train.parquet")
    assert (list(train), train["1"].nunique()) == (["0", "1", "sample_weight"], 152)
    assert list(parquet.read_schema(path).metadata) == [b"pandas"]


def test_large_rows_that_repeat_are_written_in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(split_rows, "_PIECE_BYTES", 100_000)
    monkeypatch.setattr("tfx_balance.standalone.split_files._WAITING_BYTES", 1)
    table = pa.table({"text": [*map(str, range(2000)), "a" * 50_000], "label": [0] * 2000 + [1]})
    split_files({"train": table}, tmp_path, "label", per_class={1: 40})
    file = parquet.ParquetFile(tmp_path / "train.parquet")
    assert file.metadata.num_rows == 2040
    assert max(file.read_row_group(i).nbytes for i in range(file.num_row_groups)) < 200_000


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (".hoodie/1.commit", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_with_a_log_is_refused_however_it_is_named(tmp_path, log, kind):
    inner = "data/day=1" if kind == "Iceberg" else "day=1"
    rows = pd.DataFrame({"label": LABELS}).to_parquet()
    write_files(tmp_path, {log: b"{}", f"{inner}/a.parquet": rows, f"{inner}/b.parquet": rows})
    for given in (tmp_path, tmp_path / inner, tmp_path / inner / "*", list((tmp_path / inner).iterdir())):
        with pytest.raises(BalanceError, match=kind):
            read_data(given)


def test_only_what_databricks_committed_is_read(tmp_path):
    rows = {f"part-0-tid-{n}-x.parquet": pd.DataFrame({"label": [n]}).to_parquet() for n in (1, 2, 3)}
    old, new, _ = rows
    commits = {
        "_committed_1": {"added": [old], "removed": []},
        "_committed_2": {"added": [new], "removed": [old]},
    }
    markers = {name: json.dumps(each).encode() for name, each in commits.items()}
    write_files(tmp_path, rows | markers | {"_started_2": b"", "_started_3": b""})
    for given in (tmp_path, tmp_path / "*.parquet"):
        assert own_rows(found := read_data(given)) == [{"label": 2}]
        assert "not committed" in found.notes[0]
