"""A `feature_spec` that names what the manifest does not list."""

import pytest
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from tests.support.fixtures import FORMAT_1
from tests.support.records import record
from tests.support.reports import report_on
from tfx_balance import BalanceError, eval_batches, eval_input_fn


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    """The schema leaves out `height`."""
    folder, schema = tmp_path_factory.mktemp("choosing"), schema_pb2.Schema()
    schema.feature.add(name="age", type=schema_pb2.INT)
    report_on(folder, [record(label=i % 2, age=i, height=100 + i) for i in range(6)], schema=schema)
    return f"{folder}/balanced_examples/Split-train/*"


@pytest.mark.parametrize("read", [eval_batches, eval_input_fn])
@pytest.mark.parametrize("name", ["agee", "heigh"])
def test_a_misspelt_name_is_refused_with_the_right_ones(pattern, read, name):
    spec = {name: tf.io.FixedLenFeature([], tf.int64)}
    with pytest.raises(BalanceError, match=rf"needs '{name}' .* features are 'age'\. Correct the name"):
        read(pattern, 6, feature_spec=spec)
    with pytest.raises(BalanceError, match="Correct the name"):
        read(f"{FORMAT_1}/Split-train/*", 6, feature_spec=spec)


def test_what_the_schema_left_out_or_has_a_default_is_read(pattern):
    spec = {"height": tf.io.FixedLenFeature([], tf.int64), "new": tf.io.FixedLenFeature([], tf.int64, 7)}
    ((features, _),) = eval_batches(pattern, 6, feature_spec=spec)
    assert (sorted(features["height"]), set(features["new"])) == (list(range(100, 106)), {7})
