"""ClassFolderExampleGen in real pipelines."""

import logging
import os

import pytest
from tfx import v1 as tfx

from tests.support.components import outputs_in, run_pipeline
from tests.support.records import record, write_files, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import BalanceError, ClassBalancer, ClassFolderExampleGen


def splits(**patterns):
    return tfx.proto.Input(splits=[tfx.proto.Input.Split(name=n, pattern=p) for n, p in patterns.items()])


def generate(folder, root, **arguments):
    """Without `input_config`, everything goes into the split "train"."""
    arguments = {"input_config": splits(train="*"), "output_config": tfx.proto.Output(), **arguments}
    run_pipeline([ClassFolderExampleGen(folder, **arguments)], root, enable_cache=True)
    return examples_in(outputs_in(root, "ClassFolderExampleGen", "examples")[-1])


def test_one_file_for_each_example(tmp_path, caplog):
    wanted = {
        "cat/1.png": b"one",
        "cat/more/2.png": b"\0two",
        "d[o]g*/1.png": b"\x1f\x8bthree",
        "猫 1.0/x": b"four",
        "cat/tfrecord_diagram.png": b"five",
    }
    litter = ["cat/.DS_Store", "cat/._1.png", "cat/Thumbs.db", "cat/desktop.ini", "cat/1.png:Zone.Identifier"]
    litter += [
        ".git/config",
        "__MACOSX/cat/1.png",
        "cat/.ipynb_checkpoints/1.png",
        "empty/.keep",
        "README.txt",
        "cat/1.xml",
    ]
    write_files(tmp_path / "data", {**wanted, **dict.fromkeys(litter, b"litter")})
    with caplog.at_level(logging.WARNING):
        examples = generate(tmp_path / "data", tmp_path / "root", label_key="kind")
    expected = [
        record(content=content, path=path, kind=path.split("/")[0]) for path, content in wanted.items()
    ]
    assert sorted(examples.records()) == sorted(expected)
    assert "empty, so they give no class: 'empty'" in caplog.text
    assert "skipped: 'README.txt', 'cat/1.xml'" in caplog.text


def test_tfrecord_folders_feed_the_balancer(tmp_path):
    write_tfrecords(tmp_path / "data/7/part-0", [], "")
    write_tfrecords(tmp_path / "data/7/part-1", [record(id=0), record(id=1, label=7)], "")
    write_tfrecords(tmp_path / "data/7/part-2.gz", [record(id=i, label="7") for i in range(2, 8)])
    write_tfrecords(tmp_path / "data/b/gzip.tfrecord", [record(id=8)])
    write_tfrecords(tmp_path / "data/b/zlib", [record(id=9)], "ZLIB")
    example_gen = ClassFolderExampleGen(str(tmp_path / "data"))
    balancer = ClassBalancer(example_gen.outputs["examples"], "label", split_ratios={"train": 1, "eval": 1})
    run_pipeline([example_gen, balancer], tmp_path)
    balanced = examples_in(outputs_in(tmp_path)[0])
    assert (balanced.counts(), balanced.counts("eval")) == ({"7": 4, "b": 4}, {"7": 4, "b": 1})


def test_existing_splits_and_spans(tmp_path):
    paths = [
        "span-1/train/a/old",
        "span-1/eval/a/old",
        "span-2/train/a/1",
        "span-2/train/b/2",
        "span-2/eval/b/3",
    ]
    write_files(tmp_path / "data", dict.fromkeys(paths, b"x"))
    config = splits(train="span-{SPAN}/train/*", eval="span-{SPAN}/eval/*")
    examples = generate(tmp_path / "data", tmp_path / "root", input_config=config)
    assert (sorted(examples.values("path")), examples.values("path", "eval")) == (paths[2:4], paths[4:])


def test_chosen_files_are_cut_by_a_feature(tmp_path):
    paths = [
        f"{label}/{i}.{kind}" for label in ("train", "test") for i in range(20) for kind in ("jpg", "png")
    ]
    write_files(tmp_path / "data", {path: path.partition("/")[2].encode() for path in paths})
    halves = [tfx.proto.SplitConfig.Split(name=name, hash_buckets=1) for name in ("train", "eval")]
    config = tfx.proto.Output(
        split_config=tfx.proto.SplitConfig(splits=halves, partition_feature_name="content")
    )
    examples = generate(
        tmp_path / "data",
        tmp_path / "root",
        output_config=config,
        include=["*.JPG"],
        folders_are_classes=True,
    )
    train, held_out = examples.values("content"), examples.values("content", "eval")
    assert sorted(train + held_out) == sorted([f"{i}.jpg" for i in range(20)] * 2)
    assert train and held_out and not set(train) & set(held_out)


def test_the_cache_notices_every_change(tmp_path):
    data = write_files(tmp_path / "data", {"a/deep/1": b"one", "b/2": b"two"})
    changes = [
        (lambda: None, 1),
        (lambda: (data / "a/deep/.DS_Store").write_bytes(b"litter"), 1),
        (lambda: (data / "a/deep/1").write_bytes(b"longer"), 2),
        (lambda: os.utime(data / "a/deep/1", (1, 1)), 3),
        (lambda: (data / "a/deep/1").rename(data / "a/deep/3"), 4),
    ]
    for change, runs in changes:
        change()
        generate(data, tmp_path / "root")
        assert len(outputs_in(tmp_path / "root", "ClassFolderExampleGen", "examples")) == runs


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"1.png": b"x"}, "has no class folders"),
        ({"a/.keep": b""}, "are empty"),
        ({"train/a/1": b"x", "test/a/1": b"x"}, r"look like splits.* 'test/\*'"),
        ({"a/1.png": b"x", "a/2.png": b""}, r"2\.png is empty"),
        ({"a/1.png": b"", "b/2.png": b"x"}, r"1\.png is empty"),
        ({"a/1.tfrecord": b"damaged from the start"}, r"1\.tfrecord is truncated, corrupt"),
        ({"a/1": [record(id=1)], "a/2.png": b"x"}, "mixes TFRecord files with others"),
        ({"a/1": [record(label="b")]}, r"a/1 has label=\[b'b'\], but its folder says 'a'"),
        ({"a/1": [b"\xff\xff"]}, r"not tf\.Example"),
        ({"caf\udce9/1": b"x"}, "only UTF-8 names"),
    ],
)
def test_bad_folders_are_refused(tmp_path, contents, message):
    for path, content in contents.items():
        if isinstance(content, list):
            write_tfrecords(tmp_path / "data" / path, content)
        else:
            write_files(tmp_path / "data", {path: content})
    with pytest.raises(BalanceError, match=message):
        generate(tmp_path / "data", tmp_path / "root")
