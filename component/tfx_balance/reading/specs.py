"""Features as entries of a `tf.io` feature spec."""

from typing import Any

from tfx_balance import extras
from tfx_balance.artifact.features import PARTITIONS, Feature
from tfx_balance.errors import BalanceError

FeatureSpec = dict[str, Any]


def filled(name: str, feature: Feature) -> Feature:
    """A list that has one length wherever it is present becomes dense, with 0 or "" for what is missing."""
    if feature.form != "list":
        return feature
    if feature.most is None:
        raise BalanceError(
            f"fill_missing needs the length of feature {name!r}, which an artifact of format 1 does not store. "
            "Run ClassBalancer again, or give the feature a tf.io.FixedLenFeature with a default_value."
        )
    if not feature.length:
        return feature
    return Feature(
        "dense", feature.type, (feature.length,), ("" if feature.type == "string" else 0,) * feature.length
    )


def to_tensorflow(feature: Feature) -> Any:
    extras.require("tfx", "A feature spec", only="tensorflow")
    # Imported here, so that `ClassSummary` serves training code that has no TensorFlow.
    import tensorflow as tf

    dtype = tf.as_dtype(feature.type)
    match feature.form:
        case "dense":
            return tf.io.FixedLenFeature(list(feature.shape), dtype, _default(feature))
        case "list":
            return tf.io.VarLenFeature(dtype)
        case "sparse":
            keys, size = list(feature.index_keys), list(feature.shape)
            return tf.io.SparseFeature(keys, feature.value_key, dtype, size, feature.sorted)
    classes = {kind: getattr(tf.io.RaggedFeature, name) for name, kind in PARTITIONS.items()}
    partitions = [classes[kind](by) for kind, by in feature.partitions]
    return tf.io.RaggedFeature(dtype, feature.value_key, partitions or (), row_splits_dtype=tf.int64)


def _default(feature: Feature) -> Any:
    return feature.default_array().tolist() if feature.default is not None else None
