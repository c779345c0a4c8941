"""`ClassSummary`, and the feature spec with or without a schema."""

import json

import numpy as np
import pytest
import tensorflow as tf
from tfx.types import standard_artifacts

from tests.support import balance, record, sorted_records
from tfx_balance import BalanceError, ClassSummary, Equal, Ratios, Tempered, balanced_input_fn, eval_input_fn
from tfx_balance.artifact import features as stored

Fixed, VarLen = tf.io.FixedLenFeature, tf.io.VarLenFeature


def test_counts_weights_and_offsets(tmp_path):
    summary = ClassSummary.load(
        balance(tmp_path, sorted_records({0: 900, 1: 90, 3: 10}), per_class=100).pattern()
    )
    assert (summary.classes, summary.counts, summary.num_outputs) == ([0, 1, 3], {0: 900, 1: 90, 3: 10}, 4)
    assert summary.steps_per_epoch(Equal(30)) == 10
    assert summary.steps_per_epoch(Ratios(4, {3: 1})) == 3
    assert summary.class_weights(Equal(64)) == {0: 1, 1: 1, 3: 1}
    assert summary.class_weights(Tempered(64, 1)) == pytest.approx({0: 1 / 2.7, 1: 1 / 0.27, 3: 1 / 0.03})
    assert summary.class_weights(Ratios(8, {0: 3, 3: 1})) == pytest.approx({0: 2 / 3, 3: 2})
    assert summary.logit_offsets(Equal(64)) == pytest.approx(np.log([2.7, 0.27, 1, 0.03]), abs=1e-6)
    assert summary.logit_offsets(Tempered(64, 1)) == pytest.approx([0] * 4, abs=1e-6)
    assert summary.logit_offsets(Ratios(8, {0: 1, 3: 1})) == pytest.approx(
        np.log([1.8, 1, 1, 0.02]), abs=1e-6
    )


RECORDS = [
    record(
        label=i % 2,
        id=i,
        box=[1.0, 2.0, 3.0, float(i)],
        blob=b"\0%d\0" % i,
        words=["w"] * (i % 3),
        rare=i or None,
    )
    for i in range(12)
]


@pytest.mark.parametrize("memory_budget", [1, 10**9])
def test_every_kind_of_feature_parses_with_static_shapes(tmp_path, memory_budget):
    pattern = balance(tmp_path, [*RECORDS, record(other=1)]).pattern()
    spec = ClassSummary.load(pattern).feature_spec
    assert {name: spec[name] for name in ("id", "box", "blob", "words", "rare")} == {
        "id": Fixed([1], tf.int64),
        "box": Fixed([4], tf.float32),
        "blob": Fixed([1], tf.string),
        "words": VarLen(tf.string),
        "rare": VarLen(tf.int64),
    }
    assert "label" not in spec
    for given in (None, {name: spec[name] for name in ("id", "box", "blob")}):
        dataset = balanced_input_fn(pattern, Equal(12), feature_spec=given, memory_budget=memory_budget)
        assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        assert dataset.element_spec[0]["box"] == tf.TensorSpec([12, 4], tf.float32)
        assert given or dataset.element_spec[0]["words"].shape.as_list() == [12, None]
        assert dataset.element_spec[1] == tf.TensorSpec([12], tf.int64)
        for features, y in (next(iter(dataset)), next(iter(eval_input_fn(pattern, 12, feature_spec=given)))):
            ids = features["id"].numpy()[:, 0]
            assert (y.numpy() == ids % 2).all()
            assert (features["box"].numpy()[:, 3] == ids).all()
            assert features["blob"].numpy()[:, 0].tolist() == [b"\0%d\0" % i for i in ids]
            assert (
                given
                or (tf.RaggedTensor.from_sparse(features["words"]).row_lengths().numpy() == ids % 3).all()
            )


def schema_artifact(folder, text):
    artifact = standard_artifacts.Schema()
    artifact.uri = str(folder / "schema")
    (folder / "schema").mkdir()
    (folder / "schema" / "schema.pbtxt").write_text(text)
    return artifact


def test_a_schema_sets_shapes_and_leaves_features_out(tmp_path):
    text = """
    feature { name: "label" type: INT }
    feature { name: "box" type: FLOAT presence { min_fraction: 1 } shape { dim { size: 2 } dim { size: 2 } } }
    feature { name: "id" type: INT }
    feature { name: "blob" type: BYTES value_count { min: 1 max: 3 } }
    """
    pattern = balance(
        tmp_path, RECORDS, schema=schema_artifact(tmp_path, text), feature_statistics=True
    ).pattern()
    expected = {"box": Fixed([2, 2], tf.float32), "id": Fixed([1], tf.int64), "blob": VarLen(tf.string)}
    assert ClassSummary.load(pattern).feature_spec == expected
    assert next(iter(balanced_input_fn(pattern, Equal(4))))[0]["box"].shape == (4, 2, 2)


@pytest.mark.parametrize(
    "feature", ['name: "id" type: FLOAT', 'name: "gone" type: INT presence { min_fraction: 1 } shape {}']
)
def test_the_schema_of_other_examples_is_refused(tmp_path, feature):
    with pytest.raises(BalanceError, match=r"The schema has feature .* post_transform_schema"):
        balance(tmp_path, RECORDS, schema=schema_artifact(tmp_path, f"feature {{ {feature} }}"))


def test_every_kind_of_spec_survives_storage():
    spec = {
        "text": Fixed([], tf.string, default_value=b"\xff"),
        "sparse": tf.io.SparseFeature(["index"], "value", tf.float32, [100], already_sorted=True),
        "ragged": tf.io.RaggedFeature(
            tf.int64, "values", [tf.io.RaggedFeature.RowLengths("lengths")], tf.int64
        ),
    }
    assert stored.restore([json.loads(json.dumps(stored.store(spec)))]) == spec


def test_pooled_spans_share_a_spec():
    one = stored.store({"same": Fixed([1], tf.int64), "grew": Fixed([1], tf.int64)})
    two = stored.store(
        {"same": Fixed([1], tf.int64), "grew": Fixed([2], tf.int64), "new": Fixed([1], tf.string)}
    )
    assert stored.restore([one, two]) == {
        "same": Fixed([1], tf.int64),
        "grew": VarLen(tf.int64),
        "new": VarLen(tf.string),
    }
    with pytest.raises(BalanceError, match="'same' differs between the artifacts"):
        stored.restore([one, stored.store({"same": Fixed([1], tf.float32)})])
