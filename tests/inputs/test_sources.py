"""What `balance` takes a folder for: splits, classes, examples or annotations."""

import pytest

from tests.support.records import write_files
from tests.support.tables import decoded, read_data, records_in, rows_of
from tfx_balance import BalanceError, balance
from tfx_balance.storage.files import LocalStore


def find(folder, paths, **options):
    for path in paths.split():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("x,label" if "year" in path else path)
    return read_data(folder, **options)


def examples(found):
    """By split, the paths of the files that became records."""
    return {
        name: " ".join(
            row["path"][0].decode()
            for part in parts
            for chunk in part.chunks()
            for row in decoded(records_in(chunk))
        )
        for name, parts in found.splits.items()
    }


@pytest.mark.parametrize(
    "paths",
    [
        "_noise_/1.wav kind=a/1.wav",
        "kind=a/1.png kind=b/1.png",
        "bullet_train/1.png cat/1.png dog/1.png eel/1.png test_tube/1.png",
        "ham/1.eml ham/2.txt spam/1.txt",
        "run/1.csv walk/1.csv",
        "a/part.1 a/part.2 a/scan.1 a/scan.2 b/1.jpg b/1.png b/2.jpg b/3.jpg",
    ],
)
def test_every_file_is_an_example_of_its_folder(tmp_path, paths):
    found = find(tmp_path, paths)
    assert (examples(found), found.notes) == ({"all": paths}, [])


@pytest.mark.parametrize(
    "paths",
    [
        "bus/1.png car/1.png test/1.png",
        "bus/1.png train/1.png train/more/2.png",
        "invalid/a/1.png invalid/b/1.png valid/a/1.png valid/b/1.png",
    ],
)
def test_a_class_with_the_name_of_a_split_is_noted(tmp_path, paths):
    found = find(tmp_path, paths)
    assert examples(found) == {"all": paths}
    assert "named like splits, but were read as classes" in found.notes[0]
    assert not find(tmp_path, paths, folders_are_classes=True).notes


def test_a_pattern_numbers_spans(tmp_path):
    names = ["day-9/a1.csv", "day-9/a2.csv", "day-10/a.csv", "day-x/a.csv", "old.csv"]
    write_files(tmp_path, {name: f"x,label\n{name},a\n".encode() for name in names})
    for pattern in ("day-{SPAN}/*.csv", "*{SPAN}", "d?[x-z]*{SPAN}/a*"):
        found = read_data([tmp_path / "old.csv", tmp_path / pattern])
        assert found.spans == {"all": [0, 10, 9]}
        assert [row["x"][0].decode() for row in rows_of(found)] == [names[i] for i in (4, 2, 0, 1)]
    assert read_data(tmp_path / "day-{SPAN:2}/*").spans == {"all": [10]}


def test_a_delta_table_is_refused(tmp_path):
    with pytest.raises(BalanceError, match=r"is a Delta table.*deleted"):
        find(tmp_path, "_delta_log/0.json part-0.parquet")
    with pytest.raises(BalanceError, match="is a Delta table"):
        read_data(tmp_path / "*.parquet")


def test_a_name_that_only_begins_like_bookkeeping_is_data(tmp_path):
    write_files(tmp_path, dict.fromkeys(["_old/rows", "new/_more"], b"label\na\n"))
    assert len(rows_of(read_data(tmp_path / "*/*"))) == 2


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("seg_train", "seg_test"), ("TrainSet", "test2017")]
)
def test_splits_with_class_folders(tmp_path, train, test):
    found = find(tmp_path, f"{train}/ok/1.png {train}/bad/2.png {test}/ok/3.png")
    assert examples(found) == {"train": "bad/2.png ok/1.png", "test": "ok/3.png"}


def test_splits_with_tables(tmp_path):
    write_files(
        tmp_path / "data", dict.fromkeys(["train/1.csv", "train/2.csv", "eval/1.csv"], b"label\na\nb\n")
    )
    splits = balance(tmp_path / "data", tmp_path / "output", "label").report["splits"]
    assert {name: split["records"] for name, split in splits.items()} == {"train": 4, "eval": 2}


def test_a_folder_with_a_manifest_is_refused(tmp_path):
    with pytest.raises(BalanceError, match="was written by `tfx-balance split`"):
        find(tmp_path, "balance/manifest.json rows.csv")


def test_annotations_are_skipped_and_noted(tmp_path):
    found = find(
        tmp_path, "a/1.jpg a/1.xml a/1.jpg.cat a/labels/1.txt b/1.wav b/1.json c/1.txt.gz c/README.md"
    )
    assert examples(found) == {"all": "a/1.jpg b/1.wav c/1.txt.gz"}
    assert all(name in found.notes[0] for name in ("a/1.xml", "b/1.json", "c/README.md"))


@pytest.mark.parametrize(
    ("paths", "message", "way_out"),
    [
        ("train/ok/1.png train/bad/1.png test/1.png", "look like splits", {"folders_are_classes": True}),
        ("train/ok/1.png train/bad/1.png models/m.h5", "look like splits", {"folders_are_classes": True}),
        ("train/1.png test/1.png a/1.png b/1.png c/1.png", "look like splits", {"folders_are_classes": True}),
        (
            "seg_train/x/a/1.png seg_test/x/a/1.png seg_pred/x/1.png",
            "look like splits",
            {"folders_are_classes": True},
        ),
        ("train/1.png test/1.png", "has no class folders", {"folders_are_classes": True}),
        ("images/1.png labels/1.txt", "seems to hold annotations", {"include": ["*"]}),
        ("a/1.txt a/1.ann a/2.txt a/2.ann", "come in pairs", {"include": ["*.txt"]}),
        ("a/1.png a/1_mask.png a/2.png a/2_mask.png", "come in pairs", {"include": ["?.png"]}),
        ("a/logo.png " + " ".join(f"a/{i}.txt" for i in range(7)), "two kinds", {"include": ["*.txt"]}),
        ("year1/x.csv year2/x.csv", r"has the column 'label'.*/\*/\*\.csv", {"include": ["*.csv"]}),
        ("year1/x.parquet year2/x.parquet", "holds Parquet files", {"include": ["*.parquet"]}),
    ],
)
def test_what_is_doubtful_is_refused_and_has_a_way_out(tmp_path, paths, message, way_out):
    with pytest.raises(BalanceError, match=message):
        find(tmp_path, paths)
    assert examples(find(tmp_path, paths, **way_out))["all"]


def test_a_pass_costs_about_one_request_for_each_file(tmp_path, monkeypatch):
    requests = []
    for name in ("read", "read_ranges", "open_read", "size", "is_folder", "entries"):
        method = getattr(LocalStore, name)
        monkeypatch.setattr(LocalStore, name, lambda *given, call=method: requests.append(1) or call(*given))
    write_files(tmp_path, {f"{label}/{i}.png": b"png" for label in "ab" for i in range(100)})
    parts = read_data(tmp_path).splits["all"]
    assert sum(len(records_in(chunk)) for part in parts for chunk in part.chunks()) == 200
    assert len(requests) < 220
