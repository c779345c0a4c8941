"""Records held as tensors, from which batches are gathered."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

# What Python or TensorFlow spends on a string beside its bytes.
STRING_OVERHEAD = 56


class Tables:
    """Makes tables for one feature spec, and gathers from them.

    Dense features are parsed when the table is made, so a record that comes many times is parsed once.
    Other kinds take their shape from the batch, so a spec with any of them is parsed batch by batch.
    """

    def __init__(self, feature_spec: Mapping[str, Any]) -> None:
        self._spec = feature_spec
        self.parse_first = all(isinstance(f, tf.io.FixedLenFeature) for f in self._spec.values())
        self.bytes_beside_record = STRING_OVERHEAD
        if self.parse_first:
            parsed = sum(
                math.prod(tf.TensorShape(f.shape))
                * (STRING_OVERHEAD if f.dtype == tf.string else f.dtype.size)
                for f in self._spec.values()
            )
            self.bytes_beside_record = max(parsed, STRING_OVERHEAD)

    def make(self, records: tf.Tensor) -> Any:
        return tf.io.parse_example(records, self._spec) if self.parse_first else records

    def gather(self, table: Any, rows: tf.Tensor) -> Any:
        """Features if `parse_first`, and otherwise records for `parse`."""
        return tf.nest.map_structure(lambda column: tf.gather(column, rows), table)

    def parse(self, batch: tf.Tensor) -> dict[str, Any]:
        features = tf.io.parse_example(batch, self._spec)
        for values in features.values():
            if isinstance(values, tf.SparseTensor):
                values.set_shape([batch.shape[0], *values.shape[1:]])
        return dict(features)
