"""Hugging Face datasets, with the real library."""

import io
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from tests.support.tables import own_rows, read_data, rows_of
from tfx_balance import BalanceError, balance, split_table

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
datasets = pytest.importorskip("datasets")

NAMES = ["ham", "spam", "eggs"]


def texts(rows=60, names=NAMES):
    plain = datasets.Dataset.from_dict(
        {"label": [min(i % 5, 2) for i in range(rows)], "text": [f"note {i}" for i in range(rows)]}
    )
    return plain.cast_column("label", datasets.ClassLabel(names=names))


def test_selections_and_shuffles_count():
    given = texts(2500).shuffle(seed=1).select(range(0, 2400, 2))
    parts = split_table(given, "label", per_class=None)
    assert isinstance(parts, datasets.DatasetDict)
    assert sorted(np.concatenate([*parts.rows.values()])) == [*range(1200)]
    for name, part in parts.items():
        assert part.features == given.features
        assert part[:] == given[parts.rows[name].tolist()]
    assert [row["text"][0].decode() for row in rows_of(read_data(given))] == given[:]["text"]


def test_the_result_is_a_dataset_dict_with_the_rows_and_the_report(tmp_path):
    parts = split_table(texts(), "label")
    assert repr(parts).startswith("SplitTables('train': ")
    again = pickle.loads(pickle.dumps(parts))
    assert (again.report, again["eval"][:]) == (parts.report, parts["eval"][:])
    assert parts.map(lambda row: {"n": len(row["text"])})["eval"].column_names == ["label", "text", "n"]
    parts.save_to_disk(tmp_path)
    assert datasets.load_from_disk(tmp_path)["train"][:] == parts["train"][:]


def test_a_dataset_dict_keeps_its_splits_unless_it_has_only_one(tmp_path):
    whole = texts()
    given = datasets.DatasetDict(train=whole.select(range(40)), test=whole.select(range(40, 60)))
    parts = split_table(given, "label")
    assert parts["test"][:] == given["test"][:]
    assert np.bincount(parts["train"][:]["label"]).tolist() == [24, 24, 24]
    assert balance(given, tmp_path, "label").splits == ["train", "test"]
    anew = split_table(given, "label", fold=(0, 3))
    assert anew["eval"][:] == whole[anew.rows["eval"].tolist()]
    assert list(split_table(datasets.DatasetDict(train=whole), "label")) == ["train", "eval"]


def test_columns_are_added_replaced_and_left_out_and_the_format_stays():
    given = texts().add_column("junk", [[[1]]] * 60).with_format("numpy")
    options = {"exclude_columns": ["junk"], "rename_labels": {2: 1}, "sample_weight_key": "w"}
    parts = split_table(given, "label", **options)
    train = parts["train"][:]
    assert list(train) == ["label", "text", "w"]
    assert train["label"].tolist() == np.minimum(parts.rows["train"] % 5, 1).tolist()
    assert train["w"].dtype == np.float32


def test_the_classes_have_names(tmp_path):
    expected = dict(enumerate(NAMES))
    texts().to_parquet(tmp_path / "a.parquet")
    sets = datasets.Dataset.from_dict(
        {"label": [[0, 2], [1]]}, datasets.Features(label=datasets.Sequence(datasets.ClassLabel(names=NAMES)))
    )
    for given in (texts(), tmp_path / "a.parquet", sets):
        assert read_data(given, multi_label=given is sets).class_names == expected
    assert read_data(texts().rename_column("label", "kind"), label_key="kind").class_names == expected
    assert read_data(texts(), rename_labels={2: 1}).class_names == {}
    with pytest.raises(BalanceError, match=r"stand for 'ham', .* but for 'eggs', "):
        read_data({"train": texts(), "test": texts(names=NAMES[::-1])})


def test_images_are_read_from_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr("tfx_balance.inputs.tables.frames._MEDIA_ROWS", 7)
    paths = [str(tmp_path / f"{i}.png") for i in range(20)]
    for shade, path in enumerate(paths):
        Image.new("L", (2, 2), shade).save(path)
    given = datasets.Dataset.from_dict({"image": paths, "label": [0, 1] * 10})
    given = given.cast_column("image", datasets.Image()).shuffle(seed=0)
    stored = [Image.open(io.BytesIO(row["image.bytes"][0])) for row in rows_of(read_data(given))]
    assert [each.getpixel((0, 0)) for each in stored] == [row["image"].getpixel((0, 0)) for row in given]
    parts = split_table(given, "label")
    assert parts["eval"][0]["image"].tobytes() == given[int(parts.rows["eval"][0])]["image"].tobytes()
    records = read_data(given, tmp_path / "waiting")
    assert rows_of(records) == rows_of(read_data(given))
    os.remove(paths[3])
    with pytest.raises(BalanceError, match=r"'image' of data names a file that cannot be read.*3\.png"):
        split_table(given, "label")
    assert len(rows_of(read_data(given, exclude_columns=["image"]))) == 20


def test_saved_datasets_are_read_without_their_caches(tmp_path):
    given = datasets.DatasetDict(train=texts().shuffle(seed=2), extra=texts(5))
    given.save_to_disk(tmp_path, num_shards={"train": 3, "extra": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "changed"})
    assert list(tmp_path.glob("train/cache-*"))
    assert own_rows(read_data(tmp_path / "train")) == list(given["train"])
    found = read_data(tmp_path)
    assert (list(found.splits), found.class_names[1]) == (["train", "extra"], "spam")
    assert own_rows(found) == [*given["train"], *given["extra"]]


def test_a_stream_and_an_empty_selection_are_refused():
    with pytest.raises(BalanceError, match="no rows"):
        split_table(texts().select([]), "label")
    with pytest.raises(BalanceError, match="without streaming"):
        split_table(texts().to_iterable_dataset(), "label")
