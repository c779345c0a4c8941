"""`balance`, from each kind of data to an artifact that the readers open."""

import io
import os
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest

from tests.support.records import record, write_files, write_splits, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import Balanced, BalanceError, ClassSummary, balance, extras
from tfx_balance.standalone import output_folder, progress

OUTPUTS = sorted(output_folder.OUTPUTS)
FRAME = pd.DataFrame({"id": range(100), "x": [i / 4 for i in range(100)], "label": ["a"] * 80 + ["b"] * 20})
RECORDS = [record(**row) for row in FRAME.to_dict("records")]


def run(data, output, **arguments):
    return balance(data, output, "label", **arguments)


def ids(result, split="train"):
    return examples_in(result.examples).values("id", split)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run(FRAME, tmp_path_factory.mktemp("reference"))


def test_the_result(reference):
    assert [line.split() for line in str(reference).splitlines()[1:2]] == [
        ["a", "64", "80.0%", "64", "16", "80.0%", "±25"],
    ]
    assert sorted(os.listdir(reference.output)) == OUTPUTS
    assert ClassSummary.load(reference.files("eval")).classes == ["a", "b"]
    assert Balanced.load(reference.output) == reference
    assert 'srcdoc="&lt;!DOCTYPE html' in reference._repr_html_()
    with pytest.raises(BalanceError, match=r"no split 'test'\. The splits are 'train', 'eval'"):
        reference.files("test")


@pytest.mark.parametrize("kind", ["arrow", "csv", "parquet", "tfrecord", "json"])
def test_every_kind_of_data_gives_the_same_splits_in_the_same_order(reference, tmp_path, kind):
    (folder := tmp_path / "d[a]ta").mkdir()
    data = folder
    if kind == "arrow":
        data = [pa.Table.from_pandas(FRAME[50:]), FRAME[:50]]
    elif kind == "parquet":
        FRAME.sample(frac=1, random_state=0).to_parquet(folder / "rows")
    elif kind == "json":
        FRAME.to_json(folder / "rows", orient="records", lines=True)
    elif kind == "tfrecord":
        write_tfrecords(folder / "rows", RECORDS, "ZLIB")
    else:
        FRAME[:30].to_csv(folder / "1.csv")
        FRAME[30:].to_csv(folder / "2.csv.gz", sep=";", index=False)
        data = f"{tmp_path}/d*/*.csv*"
    result = run(data, tmp_path / "o[u]t")
    assert (ids(result), ids(result, "eval")) == (ids(reference), ids(reference, "eval"))
    assert ClassSummary.load(result.files()).classes == ["a", "b"]


def test_own_splits_stay_unless_new_ones_are_asked_for(tmp_path):
    data = {"train": FRAME[::2], "test": FRAME[1::2]}
    for name, keys in (("kept", {}), ("checked", {"group_key": "id"})):
        assert sorted(ids(run(data, tmp_path / name, **keys), "test")) == list(range(1, 100, 2))
    by_time = run(
        data, tmp_path / "by time", time_key="x", split_ratios={"train": 8, "eval": 2}, balance_splits=[]
    )
    assert sorted(ids(by_time, "eval")) == list(range(80, 100))


def test_the_latest_span_of_an_id_is_kept(tmp_path):
    days = {"day-9/rows.csv": FRAME, "day-10/rows.csv": FRAME.assign(x=-1 - FRAME["x"])}
    write_files(tmp_path, {name: frame.to_csv().encode() for name, frame in days.items()})
    result = run(tmp_path / "day-{SPAN}/*.csv", tmp_path / "out", id_key="id")
    assert [x < 0 for x in examples_in(result.examples).values("x", "eval")] == [True] * 20


def test_columns_of_zeros_and_ones_are_the_classes(tmp_path):
    frame = FRAME.assign(late=FRAME["id"] % 2, broken=FRAME["id"] % 3 == 0)
    result = balance(frame, tmp_path, ["late", "broken"], multi_label=True)
    assert ClassSummary.load(result.files()).classes == ["late", "broken"]


def test_a_note_has_no_terminal_escapes(tmp_path, caplog):
    write_files(tmp_path / "data", {f"{c}/{i}.png": f"{c}{i}".encode() for c in "ab" for i in range(5)})
    write_files(tmp_path / "data", {"\x1b[2J.txt": b"x"})
    result = run(tmp_path / "data", tmp_path / "out")
    assert (
        r"\x1b[2J.txt" in result.notes[0] and result.notes[0] in caplog.text and "\x1b[2J" not in caplog.text
    )


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_timestamps_cut_by_time(tmp_path, zone):
    frame = FRAME.assign(when=pd.date_range("2024-12-31", periods=100, freq="1500ms", tz=zone)[::-1])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for name, data in (("frame", frame), ("csv", tmp_path / "rows.csv")):
        assert sorted(ids(run(data, tmp_path / name, time_key="when"), "eval")) == list(range(20))


def test_previous_takes_a_result_or_its_folder(reference, tmp_path):
    for name, previous in (("result", reference), ("folder", [reference.output])):
        result = run(FRAME, tmp_path / name, seed=1, previous=previous)
        assert set(ids(result, "eval")) == set(ids(reference, "eval"))


def test_previous_must_be_the_output_of_a_run(reference, tmp_path):
    for wrong in (f"{reference.output}/class_report", reference.files(), __file__):
        with pytest.raises(BalanceError, match="Give the output folder of a run"):
            run(FRAME, tmp_path, previous=wrong)


@pytest.mark.parametrize("per_class", ["auto", {"a": 5, "b": 0}], ids=["kept", "dropped"])
def test_previous_after_a_class_has_left_the_data(tmp_path, per_class):
    third = pd.DataFrame({"id": range(100, 110), "x": 0.5, "label": "c"})
    both = {"per_class": per_class, "balance_splits": ["train", "eval"]}
    first = run(pd.concat([FRAME, third]), tmp_path / "1", **both)
    second = run(pd.concat([FRAME[:80], third]), tmp_path / "2", previous=first)
    assert second.report["held_units"] == 90


def test_per_class_takes_value_counts(tmp_path):
    result = run({"train": FRAME}, tmp_path, per_class=FRAME["label"].value_counts().clip(upper=30))
    assert examples_in(result.examples).counts() == {"a": 30, "b": 20}


def test_numbered_class_folders_are_in_order_of_value(tmp_path):
    write_files(tmp_path / "data", {f"{c}/{i}.png": f"{c} {i}".encode() for c in range(12) for i in range(2)})
    result = run({"train": tmp_path / "data"}, tmp_path / "out")
    assert ClassSummary.load(result.files()).classes == [str(c) for c in range(12)]


def test_an_artifact_keeps_its_refusals(reference, tmp_path):
    for data in (reference.output, reference.examples, reference.files()):
        with pytest.raises(BalanceError, match="already balanced"):
            run(data, tmp_path / "out")
    write_splits(tmp_path / "data", {"train": RECORDS[::2], "eval": RECORDS[1::2]})
    for path in tmp_path.glob("data/*/*"):
        path.rename(path.with_name("transformed_examples-00000-of-00001.gz"))
    with pytest.raises(BalanceError, match="come from Transform"):
        run(tmp_path / "data", tmp_path / "out", fold=(0, 5))
    assert (
        len(ids(run(tmp_path / "data", tmp_path / "out", fold=(0, 5), resplit_transformed=True), "eval"))
        == 20
    )


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ("gone*.csv", {}, r"gone\*\.csv does not exist"),
        ([], {}, "data is an empty list"),
        ({"x": [1, 2]}, {}, r"data\['x'\]\[0\] is of type int"),
        (FRAME.to_dict("list"), {}, r"holds columns.*pandas\.DataFrame\(data\)"),
        ({"label": ["a", "b"], "a b": [1, 2]}, {}, "holds columns"),
        (FRAME, {"rename_labels": {1: 0}, "one_hot": True}, "rename_labels cannot go with one_hot"),
        (FRAME, {"rename_labels": {1.5: 0}}, "rename_labels holds 1.5"),
        (FRAME.assign(sex=["m", "M"] * 50), {"attributes": ["sex"]}, r"spell them alike upstream\. If"),
        (FRAME, {"text_columns": None}, "text_columns must be a list"),
        ("records", {"exclude_columns": ["x"]}, "exclude_columns applies to tables"),
        (FRAME, {"schema": "schema.pbtxt"}, "schema must be a Schema proto, not str"),
        ({"a b": "rows.csv"}, {}, "'a b', but TFX names a split"),
        ({"train": "rows.csv", "eval": "./*.csv"}, {}, "is in both 'train' and 'eval'"),
        (["rows.csv", "records"], {}, "records reads as TFRecord, and rows.csv as CSV"),
        ("records", {"rename_labels": {"a": "b"}}, "rename_labels applies to tables"),
        (FRAME, {"encoding": "cp1252"}, "encoding applies to CSV files"),
        (FRAME[:80], {}, "a single class"),
        (FRAME.drop(columns="label"), {}, "'label'"),
    ],
)
def test_a_refusal_leaves_nothing(tmp_path, monkeypatch, data, arguments, message):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("rows.csv")
    write_tfrecords(tmp_path / "records", RECORDS)
    with pytest.raises(BalanceError, match=message):
        run(data, "new/out", **arguments)
    assert sorted(os.listdir()) == ["records", "rows.csv"]


@pytest.mark.parametrize(
    "output", ["file/out", "broken link/out", f"new/{'x' * 300}/out"], ids=lambda path: path[:4]
)
def test_an_output_that_cannot_be_made_is_named(tmp_path, output):
    (tmp_path / "file").touch()
    (tmp_path / "broken link").symlink_to("gone")
    with pytest.raises(BalanceError, match=r"/out cannot be made.*Set output"):
        run(FRAME, tmp_path / output)
    assert sorted(os.listdir(tmp_path)) == ["broken link", "file"]


def test_outputs_that_a_killed_run_had_half_moved_are_cleared(tmp_path):
    unfinished = {".tfx-balance-work/unfinished": b'["anomalies", "train.parquet"]', "train.parquet": b""}
    write_files(tmp_path, {**unfinished, "anomalies/half": b"", "mine": b""})
    run(FRAME, tmp_path)
    assert sorted(os.listdir(tmp_path)) == [*OUTPUTS, "mine"]
    assert not (tmp_path / "anomalies/half").exists()


def test_a_bar_shows_only_on_long_work(tmp_path, monkeypatch):
    FRAME.to_csv(tmp_path / "rows.csv")
    shown = []
    for seconds in (1e9, 0):
        monkeypatch.setattr(progress, "_SECONDS_BEFORE_SHOWING", seconds)
        bar = progress.ProgressBar(stream := io.StringIO())
        run(tmp_path / "rows.csv", tmp_path / str(seconds), progress=bar)
        bar.close()
        shown.append(stream.getvalue())
    assert not shown[0]
    assert "Reading the CSV text: 100%" in shown[1] and "Write splits:" in shown[1]


def test_no_framework_is_imported(tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv")
    write_tfrecords(tmp_path / "records", RECORDS)
    write_files(tmp_path / "photos", {f"{c}/{i}.png": f"{c}{i}".encode() for c in "ab" for i in range(5)})
    code = """
import sys, tfx_balance
for data in ("rows.csv", "records", "photos"):
    tfx_balance.balance(data, f"out/{data}", "label")
print(sorted({"tensorflow", "tfx", "apache_beam", "tensorflow_data_validation", "tfx_bsl"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize(
    "arguments", [{"feature_statistics": True}, {"beam_args": ["--direct_num_workers=1"]}]
)
def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch, arguments):
    monkeypatch.setattr(extras, "missing", lambda extra, only=None: ["tfx"])
    with pytest.raises(BalanceError, match=f"{next(iter(arguments))}.* needs the extra 'tfx'"):
        run("no such data", tmp_path, **arguments)
