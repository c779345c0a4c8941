"""Steps that the examples' `preprocessing_fn`s share."""

from typing import Any

import tensorflow as tf
import tensorflow_transform as tft


def dense(values: tf.SparseTensor, default: Any) -> tf.Tensor:
    """One value for each record, with the default where it is missing."""
    return tf.sparse.to_dense(
        tf.SparseTensor(values.indices, values.values, [values.dense_shape[0], 1]), default
    )


def standardise(values: Any, unit: float = 1) -> Any:
    """Z-scores of a dense or sparse feature, after asinh has tamed the outliers beyond `unit`.

    Beam sizes its batches by the clock, so a sum's last digits differ from run to run. In float64 those digits lie far
    below what float32 keeps, so every run gives the model the same inputs.
    """
    if isinstance(values, tf.SparseTensor):
        return values.with_values(standardise(values.values, unit))
    return tf.cast(tft.scale_to_z_score(tf.asinh(tf.cast(values, tf.float64) / unit)), tf.float32)
