"""`split_table`, and the Parquet files of `split_files`."""

import datetime
import decimal
import inspect
import os

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.payments import counts, payments, rows_of_balance
from tests.support.records import contents
from tests.support.sizes import shrink
from tfx_balance import BalanceError, ClassSummary, balance, split_table
from tfx_balance.records import tfrecords
from tfx_balance.standalone import split_files as to_files
from tfx_balance.standalone import split_rows
from tfx_balance.standalone.split_files import split_files


def derive(rows):
    late = rows["day"] > 40
    return {"late": late, "half": rows["amount"] / 2, "name": np.where(rows["row"] > 700, "last", None)}


CUTS = {
    "defaults": {},
    "ratios": {"split_ratios": {"train": 6, "eval": 2, "test": 2}, "per_class": "min", "seed": 3},
    "fold": {"fold": (2, 5), "per_class": {0: 100, 2: 77}, "sample_weight_key": "w"},
    "groups": {"group_key": "user", "id_key": "row"},
    "by time": {"time_key": "day", "per_class": None},
    "times": {"time_key": "day", "split_times": {"train": (None, 30), "eval": (35, None)}},
    "attributes": {"attributes": ["shop"], "balance_splits": ["train", "eval"]},
    "bins": {"label_key": "amount", "bins": 4},
    "label sets": {"label_key": "tags", "multi_label": True, "per_class": "max"},
    "weights": {"keep": {"eval": {0: 0.3}}, "weight_key": "stands_for", "sample_weight_key": "w"},
    "ignored": {"ignore_labels": [1], "sample_weight_key": "w"},
    "derived": {"label_key": "late", "derive_fn": derive},
}


@pytest.fixture
def small_steps(monkeypatch):
    """Several chunks, tasks, pieces and row groups, from a small table."""
    monkeypatch.setattr(tfrecords, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr("tfx_balance.inputs.tables.chunks._BYTES_BY_COLUMN", 1)
    shrink(monkeypatch, 30_000)
    monkeypatch.setattr(split_rows, "_PIECE_BYTES", 9_000)
    monkeypatch.setattr(to_files, "_WAITING_BYTES", 30_000)


@pytest.mark.parametrize("cut", CUTS)
def test_the_splits_repeats_and_weights_are_those_of_balance(cut, tmp_path):
    frame, arguments = payments(), {"label_key": "label"} | CUTS[cut]
    expected, opened = rows_of_balance(frame, tmp_path / "records", **arguments)
    parts = split_table(frame, **arguments)
    split_files(frame, tmp_path / "files", **arguments)

    assert {name: part["row"].tolist() for name, part in parts.items()} == expected
    assert {name: rows.tolist() for name, rows in parts.rows.items()} == expected
    for name, part in parts.items():
        stored = pd.read_parquet(tmp_path / f"files/{name}.parquet")
        pd.testing.assert_frame_equal(
            stored.drop(columns="tags"), part.drop(columns="tags").reset_index(drop=True)
        )
        assert parts.report["splits"][name]["written"] == len(part)
        if "w" in part:
            written = zip(opened.values("row", name), opened.values("w", name), strict=True)
            assert list(zip(part["row"], part["w"], strict=True)) == sorted(written)


def test_a_pandas_frame_comes_back_with_its_own_values_types_and_index(tmp_path, monkeypatch):
    frame = payments().set_index(pd.Index([f"p{i % 500}" for i in range(800)], name="payment"))
    frame["shop"] = frame["shop"].astype("category")
    frame["when"] = pd.date_range("2024-01-01", periods=800, freq="min", tz="Europe/Paris")
    frame["items"] = pd.array([None, 2**60 + 1] * 400, "Int64")
    frame[7] = np.int8(1)
    before = frame.copy()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))

    parts = split_table(frame, "label", per_class=None, sample_weight_key="w")

    assert pd.concat(parts.values())["amount"].nunique() == 800
    for name, part in parts.items():
        pd.testing.assert_frame_equal(part, frame.iloc[parts.rows[name]].assign(w=np.float32(1)))
    pd.testing.assert_frame_equal(frame, before)
    assert not os.listdir(tmp_path)


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("kind", ["pandas", "polars", "lazy", "arrow", "stream", "parquet", "csv", "two"])
def test_each_kind_of_table_gives_the_same_rows_and_new_columns(kind, tmp_path):
    frame = payments().drop(columns="tags")
    table = pa.Table.from_pandas(frame, preserve_index=False)
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=300)
    frame.to_csv(tmp_path / "a.csv", index=False)
    data, comes_back = {
        "pandas": (frame, pd.DataFrame),
        "polars": (pl.from_arrow(table), pl.DataFrame),
        "lazy": (pl.from_arrow(table).lazy(), pl.DataFrame),
        "arrow": (table, pa.Table),
        "stream": (pa.RecordBatchReader.from_batches(table.schema, table.to_batches(70)), pa.Table),
        "parquet": (tmp_path / "a.parquet", pa.Table),
        "csv": (tmp_path / "a.csv", pa.Table),
        "two": ([frame[:300], frame[300:]], pd.DataFrame),
    }[kind]
    arguments = {
        "derive_fn": derive,
        "exclude_columns": ["user"],
        "rename_labels": {0: "fine", 1: "fraud", 2: "fraud"},
        "sample_weight_key": "w",
    }
    expected, _ = rows_of_balance(frame, tmp_path / "out", **arguments)

    for name, part in split_table(data, "label", **arguments).items():
        assert type(part) is comes_back
        got = part.to_pandas() if comes_back is pa.Table else part
        own = frame.iloc[expected[name]]
        assert list(got.columns) == [*frame.columns.drop("user"), "half", "late", "name", "w"]
        assert got["row"].to_list() == expected[name]
        assert got["amount"].to_list() == own["amount"].tolist()
        assert got["half"].to_list() == (own["amount"] / 2).tolist()
        assert got["late"].to_list() == (own["day"] > 40).tolist()
        assert [each == "last" for each in got["name"]] == (own["row"] > 700).tolist()
        assert got["label"].to_list() == ["fraud" if each else "fine" for each in own["label"]]


def test_an_arrow_table_keeps_its_types():
    columns = {
        "label": pa.array(["a", "a", "a", "b"] * 10).dictionary_encode(),
        "price": pa.array([decimal.Decimal(10**20 + i) for i in range(40)], pa.decimal128(38, 9)),
        "time": pa.array([datetime.datetime(2024, 1, 1)] * 40, pa.timestamp("ns", "UTC")),
        "image": pa.array([{"path": str(i), "size": i} for i in range(40)]),
    }
    if hasattr(pa, "string_view"):
        columns["view"] = pa.array([f"a rather long text {i}" for i in range(40)], pa.string_view())
    table = pa.table(columns, metadata={"from": "us"})
    parts, rows = split_table(table, "label"), table.to_pylist()
    assert parts["train"].schema.equals(table.schema, check_metadata=True)
    assert parts["train"].to_pylist() == [rows[i] for i in parts.rows["train"]]


def test_pandas_reads_the_splits_of_its_own_file_without_a_false_index_or_type(tmp_path):
    frame = pd.DataFrame({"x": range(10), "label": pd.array([0, 1] * 5, "Int64")}, pd.RangeIndex(50, 60))
    frame.to_parquet(tmp_path / "a.parquet")
    parts = split_table(tmp_path / "a.parquet", "label", per_class=5, rename_labels={0: "no", 1: "yes"})
    train = parts["train"].to_pandas()
    assert (train.index.tolist(), counts(train["label"])) == (
        (parts.rows["train"] + 50).tolist(),
        {"no": 5, "yes": 5},
    )


@pytest.mark.parametrize("id_key", [None, "payment"])
def test_a_named_index_that_pandas_stores_as_a_range_is_kept(tmp_path, monkeypatch, id_key):
    monkeypatch.setattr("tfx_balance.inputs.tables.parquet._PART_BYTES", 2000)
    frame = pd.DataFrame({"x": range(200), "label": [0, 1] * 100}, pd.RangeIndex(100, 700, 3, name="payment"))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=30)
    parts = split_table(tmp_path / "a.parquet", "label", id_key=id_key)
    for name, expected in split_table(frame, "label", id_key=id_key).items():
        pd.testing.assert_frame_equal(parts[name].to_pandas(), expected, check_index_type=False)
    with pytest.raises(BalanceError, match="No record has the feature 'payment'"):
        split_table(pa.table(frame).sort_by("label"), "label", id_key="payment")


@pytest.mark.parametrize("function", [balance, split_table])
def test_help_shows_the_true_defaults(function):
    shown = inspect.signature(function).parameters
    defaults = [shown[name].default for name in ("per_class", "feature_statistics", "encoding")]
    assert defaults == ["auto", False, "utf-8"]


def test_the_output_of_split_is_refused_as_data(tmp_path):
    split_files(payments(), tmp_path / "out", "label")
    with pytest.raises(BalanceError, match=r"written by `tfx-balance split`.*previous"):
        balance(tmp_path / "out", tmp_path / "again", "label")


@pytest.mark.parametrize("names", [[0, 1, 2, 3], pd.MultiIndex.from_product([["a", "b"], [0, 1]])])
def test_a_column_is_named_as_pandas_names_it(names):
    plain = payments()[["label", "user", "row", "day"]]
    expected = split_table(plain, "label", group_key="user").rows["eval"]
    frame = plain.set_axis(names, axis=1)
    parts = split_table(frame, names[0], group_key=names[1], exclude_columns=[names[3]])
    assert not set(parts["train"][names[1]]) & set(parts["eval"][names[1]])
    assert len(parts["eval"]) == pytest.approx(len(expected), abs=10)
    pd.testing.assert_frame_equal(parts["eval"], frame.iloc[parts.rows["eval"], :3])


@pytest.mark.parametrize("kind", ["Int64", "category"])
def test_a_renamed_label_keeps_its_kind_in_every_split(kind):
    big = 2**60 + 1
    frame = pd.DataFrame({"x": range(40), "label": pd.array([0, 2, big, None] * 10, "Int64")})
    parts = split_table(frame.astype({"label": kind}), "label", rename_labels={2: 0}, classes=[0, big])
    assert parts["train"]["label"].dtype == parts["eval"]["label"].dtype == kind
    assert set(parts["eval"]["label"].dropna().astype("Int64")) == {0, big}


def test_renamed_sets_of_labels_stay_lists():
    parts = split_table(payments(), "tags", multi_label=True, rename_labels={"e": "z"})
    own = payments()["tags"][parts.rows["eval"]]
    assert list(map(list, parts["eval"]["tags"])) == [[t.replace("e", "z") for t in each] for each in own]


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas], ids=["pandas", "arrow"])
def test_given_splits_stay_and_count_their_own_rows_unless_they_are_cut_anew(convert):
    frame = payments()
    given = {"eval": convert(frame[:200]), "train": convert(frame[200:])}
    parts = split_table(given, "label")
    assert parts.rows["eval"].tolist() == np.asarray(parts["eval"]["row"]).tolist() == [*range(200)]
    assert (parts.rows["train"] + 200).tolist() == np.asarray(parts["train"]["row"]).tolist()
    assert set(counts(parts["train"]["label"]).values()) == {(frame["label"][200:] == 0).sum()}

    anew = split_table(given, "label", fold=(0, 4))
    assert anew.rows["eval"].tolist() == split_table(frame, "label", fold=(0, 4)).rows["eval"].tolist()


def test_the_result_describes_itself():
    parts = split_table(payments(), "label", per_class=10)
    assert repr(parts).startswith("SplitTables('train': 30 rows, 'eval': 161 rows)\nlabel ")
    assert "<iframe" in parts._repr_html_()
    with pytest.raises(KeyError, match="The splits are 'train', 'eval'"):
        parts["test"]


def test_what_cannot_be_done_is_refused(tmp_path):
    frame = payments()
    with pytest.raises(BalanceError, match="stores nothing, so its result cannot be previous"):
        split_table(frame, "label", previous=split_table(frame, "label"))
    with pytest.raises(BalanceError, match="feature_statistics describes records"):
        split_table(frame, "label", feature_statistics=True)
    with pytest.raises(BalanceError, match="needs a disk"):
        split_files(frame, "ram://out", "label")
    with pytest.raises(BalanceError, match="is no table"):
        split_table(balance(frame, tmp_path, "label", per_class=None).examples, "label")


def test_an_output_folder_holds_the_splits_of_later_runs(tmp_path):
    frame, ratios = payments(), {"train": 1, "eval": 1}
    split_files(frame[:400], tmp_path / "0", "label", id_key="row", split_ratios=ratios)
    first = set(pd.read_parquet(tmp_path / "0/eval.parquet")["row"])
    frame["amount"] += 100
    later = {"id_key": "row", "split_ratios": ratios}

    def old_rows_in_eval(rows):
        return {row for row in rows if row < 400}

    report = split_files(frame[:600], tmp_path / "1", "label", previous=tmp_path / "0", **later)
    assert report["held_units"] == 400
    parts = split_table(frame, "label", previous=tmp_path / "1", **later)
    assert old_rows_in_eval(parts["eval"]["row"]) == first
    assert old_rows_in_eval(split_table(frame, "label", **later)["eval"]["row"]) != first
    rows, _ = rows_of_balance(frame, tmp_path / "2", previous=tmp_path / "1", **later)
    assert rows["eval"] == parts.rows["eval"].tolist()


@pytest.mark.usefixtures("small_steps")
def test_files_are_written_in_small_pieces_however_often_a_row_repeats(tmp_path):
    split_files(payments(), tmp_path, "label", per_class={2: 20_000})
    assert sorted(os.listdir(tmp_path)) == ["balance", "class_report", "eval.parquet", "train.parquet"]
    file = parquet.ParquetFile(tmp_path / "train.parquet")
    assert max(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)) < 1_000
    assert (
        file.read()["row"].to_pylist()
        == split_table(payments(), "label", per_class={2: 20_000}).rows["train"].tolist()
    )


def test_a_run_leaves_all_of_its_files_or_none_and_replaces_no_other(tmp_path):
    def stop(step, done, total):
        if step == "Writing the splits":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        split_files(payments(), tmp_path / "out", "label", progress=stop)
    assert not os.listdir(tmp_path)

    (tmp_path / "eval.parquet").write_text("mine")
    with pytest.raises(BalanceError, match=r"eval\.parquet already exists"):
        split_files(payments(), tmp_path, "label")
    assert os.listdir(tmp_path) == ["eval.parquet"]

    split_files(payments(), tmp_path / "out", "label")
    before = contents(tmp_path / "out")
    for run in (split_files, balance):
        with pytest.raises(BalanceError, match="already exists"):
            run(payments(), tmp_path / "out", "label", split_ratios={"a": 1, "b": 1}, balance_splits=[])
    assert contents(tmp_path / "out") == before


def test_the_files_of_split_keep_their_natural_totals_or_are_refused(tmp_path):
    frame = pd.DataFrame({"x": range(1000), "y": [0] * 900 + [1] * 100})
    split_files(frame, tmp_path / "repeated", "y")
    for data in (tmp_path / "repeated/train.parquet", tmp_path / "repeated/*.parquet"):
        with pytest.raises(BalanceError, match="already balanced"):
            split_table(data, "y")
    frame.to_parquet(tmp_path / "repeated/other.parquet")
    for name, rows in (("eval", 200), ("other", 1000)):
        parts = split_table(tmp_path / f"repeated/{name}.parquet", "y", per_class=None)
        assert sum(map(len, parts.values())) == rows

    split_files(frame, tmp_path / "thinned", "y", keep={"train": {0: 0.1}}, per_class=None)
    again = balance({"train": tmp_path / "thinned/train.parquet"}, tmp_path / "again", "y")
    assert ClassSummary.load(again.files()).counts == {0: 720, 1: 80}


def test_thinned_splits_are_not_cut_anew_together(tmp_path):
    frame = pd.DataFrame({"x": range(1000), "y": [0] * 900 + [1] * 100})
    first = balance(frame, tmp_path, "y", keep={"train": {0: 0.1}}, per_class=None)
    ratios = {"split_ratios": {"train": 8, "eval": 2}, "per_class": None}
    with pytest.raises(BalanceError, match="before 'train' was thinned"):
        balance(first.examples, tmp_path / "anew", "y", **ratios)
    held = balance(first.examples, tmp_path / "held", "y", previous=first, **ratios)
    assert ClassSummary.load(held.files("eval")).counts == {0: 180, 1: 20}
    alone = balance(first.files("train"), tmp_path / "alone", "y", **ratios)
    assert ClassSummary.load(alone.files("eval")).counts == {0: 140, 1: 16}


@pytest.mark.parametrize("step", [1, -1])
def test_truth_values_get_no_second_y_by_way_of_a_csv_file(tmp_path, step):
    frame = pd.DataFrame({"id": range(100), "x": range(100), "y": np.arange(100) < 20})
    frame.to_csv(tmp_path / "table.csv", index=False)
    monday, tuesday = (frame, tmp_path / "table.csv")[::step]
    first = balance(monday, tmp_path / "monday", "y", id_key="id")
    with pytest.raises(BalanceError, match="rename_labels"):
        balance(tuesday, tmp_path / "tuesday", "y", id_key="id", previous=first)
    names = dict(pair[::step] for pair in (("False", "0"), ("True", "1")))
    second = balance(tuesday, tmp_path / "tuesday", "y", id_key="id", previous=first, rename_labels=names)
    assert ClassSummary.load(second.files()).y == ClassSummary.load(first.files()).y
