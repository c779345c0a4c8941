"""Serialised records to lists of values, without TensorFlow."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Counts
from tfx_balance.errors import BalanceError
from tfx_balance.records import wire
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices
from tfx_balance.records.values import NUMPY_TYPES, SEQUENCES, ValueType


class Decoder:
    """Reads features of tf.Examples, or of the context of SequenceExamples."""

    def __init__(self, types: Mapping[str, ValueType]) -> None:
        self._types, self._parser = dict(types), wire.Parser(types)

    def decode(self, records: Slices) -> dict[str, Lists]:
        if not self._types:
            return {}
        with contextlib.suppress(wire.IrregularError):
            return self._parser.parse(records)
        return self.decode_any_layout(records.to_objects().tolist())

    def decode_any_layout(self, records: Sequence[bytes]) -> dict[str, Lists]:
        batch = _decode(self._library, records)
        return {name: _lists(batch.column(name), value_type) for name, value_type in self._types.items()}

    @functools.cached_property
    def _library(self) -> Any:
        return _library_decoder(self._types, {})


class SequenceDecoder:
    """Reads feature lists of SequenceExamples."""

    def __init__(self, types: Mapping[str, ValueType]) -> None:
        self._types, self._library = dict(types), _library_decoder({}, types)

    def decode(self, records: Sequence[bytes]) -> dict[str, tuple[Counts, Lists]]:
        """For each feature, the number of steps in each record, and the values of all those steps."""
        sequences = _decode(self._library, records).column(SEQUENCES)
        decoded = {}
        for name, value_type in self._types.items():
            steps = sequences.field(name)
            decoded[name] = _counts(steps), _lists(steps.flatten(), value_type)
        return decoded


def _library_decoder(context: Mapping[str, ValueType], sequences: Mapping[str, ValueType]) -> Any:
    # These take a while to load, and most records need neither.
    from tensorflow_metadata.proto.v0 import schema_pb2
    from tfx_bsl.coders import sequence_example_coder

    kinds = {"int64": schema_pb2.INT, "float32": schema_pb2.FLOAT, "string": schema_pb2.BYTES}
    schema = schema_pb2.Schema()
    for name, value_type in context.items():
        schema.feature.add(name=name, type=kinds[value_type])
    if sequences:
        inner = schema.feature.add(name=SEQUENCES, type=schema_pb2.STRUCT).struct_domain
        for name, value_type in sequences.items():
            inner.feature.add(name=name, type=kinds[value_type])
    return sequence_example_coder.SequenceExamplesToRecordBatchDecoder(SEQUENCES, schema.SerializeToString())


def _decode(decoder: Any, records: Sequence[bytes]) -> pa.RecordBatch:
    try:
        return decoder.DecodeBatch(records)
    except RuntimeError as error:
        raise BalanceError(
            f"The records do not fit the feature spec: {error}. ClassSummary.spec() gives one that fits."
        ) from None


def _counts(column: pa.Array) -> Counts:
    counts: Counts = column.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return counts


def _lists(column: pa.Array, value_type: ValueType) -> Lists:
    values = column.flatten().to_numpy(zero_copy_only=False)
    return Lists(values.astype(NUMPY_TYPES[value_type], copy=False), _counts(column))
