"""The kinds of Examples artifact that ClassBalancer takes, and the properties that it gives its outputs."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2

from tests.support.components import balance, examples_at, execute, write_examples
from tests.support.records import record, sorted_records, write_tfrecords
from tests.support.tables import records_in
from tfx_balance import BalanceError
from tfx_balance.inputs import examples, tfrecord_files

COUNTS = {0: 60, 1: 40}


def formats(result):
    output = result.outputs["balanced_examples"]
    return examples_utils.get_payload_format_string(output), examples_utils.get_file_format(output)


def sequence_example(label, steps):
    sequence = tf.train.SequenceExample()
    sequence.context.feature["label"].int64_list.value.append(label)
    for step in steps:
        sequence.feature_lists.feature_list["x"].feature.add().int64_list.value.append(step)
    return sequence.SerializeToString()


@pytest.mark.parametrize(("declared", "steps"), [(True, [1, 2]), (False, [1, 2]), (True, [])])
def test_sequence_examples_stay_sequence_examples(tmp_path, declared, steps):
    records = [sequence_example(label, steps) for label in (0, 0, 1)]
    source = write_examples(tmp_path / "in", {"train": records})
    if declared:
        examples_utils.set_payload_format(source, example_gen_pb2.FORMAT_TF_SEQUENCE_EXAMPLE)
    result = execute(source, tmp_path)
    assert formats(result) == ("FORMAT_TF_SEQUENCE_EXAMPLE", "tfrecords_gzip")
    assert sorted(result.records()) == sorted(records + records[-1:])


@pytest.mark.parametrize("declared", [True, False])
def test_parquet_is_written_as_tf_examples(tmp_path, declared):
    (tmp_path / "in/Split-train").mkdir(parents=True)
    table = pa.table({"label": [[0], [0], [1]], "id": [[5], [6], [7]]})
    pq.write_table(table, tmp_path / "in/Split-train/data_parquet-00000-of-00001")
    source = examples_at(tmp_path / "in", ["train"])
    if declared:
        examples_utils.set_payload_format(source, example_gen_pb2.FORMAT_PARQUET)
        examples_utils.set_file_format(source, "parquet")
    result = execute(source, tmp_path)
    assert formats(result) == ("FORMAT_TF_EXAMPLE", "tfrecords_gzip")
    assert sorted(result.values("id")) == [5, 6, 7, 7]


def test_a_parquet_column_has_one_type_in_all_splits(tmp_path):
    for split, x in (("train", [1, 2]), ("eval", [0.5, 3.0])):
        (tmp_path / f"in/Split-{split}").mkdir(parents=True)
        pq.write_table(pa.table({"label": [0, 1], "x": x}), tmp_path / f"in/Split-{split}/data")
    result = execute(examples_at(tmp_path / "in", ["train", "eval"]), tmp_path)
    assert repr(sorted(result.values("x"))) == "[1.0, 2.0]"


def test_the_record_of_the_latest_span_and_version_is_kept(tmp_path):
    inputs = []
    for name, span, version in (("a", 10, 1), ("b", 10, 0), ("c", 9, 5)):
        records = [record(id=i, label=i % 2, source=name) for i in range(4)]
        inputs.append(write_examples(tmp_path / name, {"train": records}))
        inputs[-1].span, inputs[-1].version = span, version
    assert execute(inputs, tmp_path, id_key="id").values("source") == ["a"] * 4


def test_a_failed_attempts_folder_is_passed_over_only_beside_whole_output(tmp_path):
    split, records = tmp_path / "Split-train", sorted_records(COUNTS)
    write_tfrecords(split / "beam-temp-data-5f3a/1c.data.gz", records[:30])
    for shard in range(2):
        with pytest.raises(BalanceError, match=r"beam-temp-data-5f3a.*did not finish"):
            examples.split_files(str(split))
        write_tfrecords(split / f"data-0000{shard}-of-00002.gz", records[shard::2])
    parts = tfrecord_files.parts(examples.split_files(str(split)))
    read = [each for part in parts for chunk in part.chunks() for each in records_in(chunk).to_pylist()]
    assert sorted(read) == sorted(records)


def test_a_wrong_layout_is_named(tmp_path):
    source = write_examples(tmp_path / "in", {"train": sorted_records(COUNTS)})
    with pytest.raises(BalanceError, match="Split-eval is missing"):
        execute(examples_at(source.uri, ["train", "eval"]), tmp_path)
    with pytest.raises(BalanceError, match="names no split"):
        execute(examples_at(source.uri, []), tmp_path)
    with pytest.raises(BalanceError, match="holds no artifact"):
        execute([], tmp_path)
    Path(source.uri, "Split-train/more").mkdir()
    with pytest.raises(BalanceError, match="holds the folder 'more'"):
        execute(source, tmp_path)


def test_an_output_without_repeats_can_be_balanced_and_an_unfinished_one_cannot(tmp_path):
    kept = balance(tmp_path, sorted_records(COUNTS), per_class=None).outputs["balanced_examples"]
    assert execute([kept, kept], tmp_path / "again").counts() == {0: 60, 1: 60}
    os.remove(f"{kept.uri}/balance/manifest.json")
    with pytest.raises(BalanceError, match="may not have finished"):
        execute(kept, tmp_path / "unfinished")


def test_a_split_is_blessed_if_it_has_no_anomaly(tmp_path):
    splits = {"train": sorted_records(COUNTS), "eval": sorted_records({0: 60}, 1000)}
    anomalies = balance(tmp_path, splits).outputs["anomalies"]
    assert anomalies.get_json_value_custom_property("blessed") == {"train": 1, "eval": 0}
