"""What TensorFlow and tfx_bsl make of the same bytes."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from tfx_bsl.coders import sequence_example_coder

from tests.support.records import record
from tests.support.wire import random_records
from tfx_balance.records import decoding, encoding, tfrecords
from tfx_balance.records.example_message import SequenceExample
from tfx_balance.records.values import SEQUENCES


def by_tfx_bsl(records):
    return sequence_example_coder.SequenceExamplesToRecordBatchDecoder(SEQUENCES).DecodeBatch(records)


def columns(batch):
    return {name: column for name, column, _ in decoding.columns_of(batch)}


@pytest.mark.parametrize("count", [1, 2, 40])
def test_tfdv_gets_the_columns_that_tfx_bsl_gives(count):
    records = random_records(np.random.default_rng(count), count, sequences=True)
    ours, theirs = columns(decoding.decode(records, "test")), columns(by_tfx_bsl(records))
    assert {name: each.type for name, each in ours.items()} == {
        name: each.type for name, each in theirs.items()
    }
    # tfx_bsl cuts the integers of a feature list to 32 bits.
    assert all(ours[name].equals(theirs[name]) for name in ours if name != "steps")


@pytest.mark.parametrize("is_sequence", [False, True])
def test_twice_appended_features_are_read(is_sequence):
    message = SequenceExample.FromString(record(own=7))
    if is_sequence:
        message.feature_lists.feature_list["steps"].feature.add().int64_list.value.append(4)
    records = pa.array([message.SerializeToString()] * 2, pa.large_binary())
    for name, lists in {"first": [[0.5], None], "second": [[1.0], [2.0]]}.items():
        records = encoding.append(
            records, pa.record_batch([pa.array(lists, pa.large_list(pa.float32()))], [name])
        )
    records = records.to_pylist()

    spec = {name: tf.io.FixedLenFeature([], tf.float32, 9.0) for name in ("first", "second")}
    spec["own"] = tf.io.FixedLenFeature([], tf.int64)
    context, lists, _ = tf.io.parse_sequence_example(records, spec, {"steps": tf.io.RaggedFeature(tf.int64)})
    assert lists["steps"].to_list() == [[[4]] * is_sequence] * 2
    for parsed in (context, tf.io.parse_example(records, spec)):
        found = {name: each.numpy().tolist() for name, each in parsed.items()}
        assert found == {"own": [7, 7], "first": [0.5, 9], "second": [1, 2]}
    assert columns(by_tfx_bsl(records)) == columns(decoding.decode(records, "test"))


def test_tensorflow_reads_our_files(tmp_path):
    records = random_records(np.random.default_rng(0), 30)
    (tmp_path / "data.gz").write_bytes(tfrecords.compress(records).data)
    assert list(tf.data.TFRecordDataset(str(tmp_path / "data.gz"), "GZIP").as_numpy_iterator()) == records
