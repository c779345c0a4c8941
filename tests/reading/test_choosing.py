"""A `feature_spec` that names what the manifest does not list."""

import pytest
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from tests.support.fixtures import FORMAT_1, FORMAT_2
from tests.support.records import record
from tests.support.reports import report_on
from tfx_balance import BalanceError, eval_batches, eval_input_fn

Fixed = tf.io.FixedLenFeature


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    """The schema leaves out `height`, which only one record has, and names `new`, which none has."""
    folder, schema = tmp_path_factory.mktemp("choosing"), schema_pb2.Schema()
    schema.feature.add(name="age", type=schema_pb2.INT)
    schema.feature.add(name="new", type=schema_pb2.INT)
    records = [record(label=i % 2, age=i, blank=[], height=180 if i == 3 else None) for i in range(6)]
    report_on(folder, records, schema=schema)
    return f"{folder}/balanced_examples/Split-train/*"


@pytest.mark.parametrize("read", [eval_batches, eval_input_fn])
@pytest.mark.parametrize(
    "spec",
    [
        {"heigh": Fixed([], tf.int64)},
        {"heigh": Fixed([], tf.int64, 0)},
        {"heigh": tf.io.VarLenFeature(tf.int64)},
        {"heigh": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)},
        {"tall": tf.io.RaggedFeature(tf.int64, "heigh")},
        {"tall": tf.io.RaggedFeature(tf.int64, "age", [tf.io.RaggedFeature.RowLengths("heigh")])},
        {"tall": tf.io.SparseFeature("heigh", "age", tf.int64, 200)},
    ],
)
def test_a_misspelt_name_is_refused_with_the_nearest_ones(pattern, read, spec):
    with pytest.raises(
        BalanceError, match=r"reads 'heigh', .* nearest names are 'height', .* Correct the name"
    ):
        read(pattern, 6, feature_spec=spec)


def test_what_the_schema_left_out_or_only_the_schema_names_is_read(pattern):
    spec = {name: Fixed([], tf.int64, 7) for name in ("height", "new", "blank")}
    ((features, _),) = eval_batches(pattern, 6, feature_spec=spec)
    assert {name: sorted(each) for name, each in features.items()} == {
        "height": [7] * 5 + [180],
        "new": [7] * 6,
        "blank": [7] * 6,
    }


@pytest.mark.parametrize("root", [FORMAT_1, FORMAT_2 / "classes"])
def test_an_earlier_format_does_not_list_all_names_so_a_default_is_used_with_a_warning(root):
    with pytest.raises(BalanceError, match="nearest names are 'id'"):
        eval_batches(f"{root}/Split-train/*", 6, feature_spec={"idd": Fixed([], tf.int64)})
    with pytest.warns(UserWarning, match=r"nearest names are 'id'.* read as missing") as caught:
        batches = eval_batches(f"{root}/Split-train/*", 6, feature_spec={"idd": Fixed([], tf.int64, 7)})
    assert (caught[0].filename, batches[0][0]["idd"].tolist()) == (__file__, [7] * 6)
