"""Features as entries of a `tf.io` feature spec."""

from typing import Any

from tfx_balance.artifact.features import PARTITIONS, Feature

FeatureSpec = dict[str, Any]


def to_tensorflow(feature: Feature) -> Any:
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
