"""A reader's groups of batches as tensors."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_balance.arrays import Array
from tfx_balance.artifact.features import Feature
from tfx_balance.reading.columns import RECORD, Key
from tfx_balance.reading.reader import Reader
from tfx_balance.reading.tensorflow.resumable import Stages
from tfx_balance.records.lists import Lists

Parse = Callable[[tf.Tensor], dict[str, Any]]


class Tensors:
    """Carries groups from NumPy into tf.data as a flat list of arrays, and makes batches of them there.

    The arrays are y, the weights if there are any, and then each column. A dense column is one array. A list
    is three: all values, where each step's begin among them, and where each record's begin in its step.

    Args:
        spec: The feature spec. Features that are no column of the reader are left to `parse`.
        batch_size: None if batches may be short.
    """

    def __init__(
        self,
        reader: Reader,
        spec: Mapping[str, Any],
        columns: Mapping[str, Feature],
        parse: Parse | None,
        batch_size: int | None,
        weighted: bool,
    ) -> None:
        self._spec, self._parse, self._batch_size, self._weighted = spec, parse, batch_size, weighted
        self._columns: dict[Key, Feature] = dict(columns.items())
        if parse:
            self._columns[RECORD] = Feature("dense", "string")
        targets = reader.columns.targets
        self._y = self._by_record(tf.float32, targets.shape) if targets else self._by_record(tf.int64)

    def stages(self, reader: Reader, reopen: Callable[[], Reader], identity: str) -> Stages:
        """The stages do not keep `reader` alive. The dataset must."""
        held = _Held(reader, reopen)
        specs = [self._y, *[self._by_record(tf.float32)] * self._weighted]
        for feature in self._columns.values():
            if feature.form == "dense":
                specs.append(self._by_record(feature.type, feature.shape))
            else:
                row_splits = tf.TensorSpec([None, self._batch_size and self._batch_size + 1], tf.int64)
                specs += [tf.TensorSpec([None], feature.type), tf.TensorSpec([None], tf.int64), row_splits]
        keys = list(self._columns)
        has_lists = any(feature.form != "dense" for feature in self._columns.values())
        return Stages(
            lambda place: list(_arrays(held.get(), place, keys)),
            specs,
            identity,
            self._by_step if has_lists else Stages.by_step,
            self._finish,
            costly_finish=self._parse is not None,
        )

    def _by_record(self, dtype: Any, shape: tuple[int, ...] = ()) -> tf.TensorSpec:
        return tf.TensorSpec([None, self._batch_size, *shape], dtype)

    def _by_step(self, *arrays: tf.Tensor) -> tuple[Any, ...]:
        rest = iter(arrays)
        parts = [next(rest) for _ in range(1 + self._weighted)]
        for feature in self._columns.values():
            if feature.form != "dense":
                parts.append(tf.RaggedTensor.from_row_splits(next(rest), next(rest), validate=False))
            parts.append(next(rest))
        return tuple(parts)

    def _finish(self, *parts: tf.Tensor) -> tuple[Any, ...]:
        rest = iter(parts)
        targets = [next(rest) for _ in range(1 + self._weighted)]
        features: dict[str, Any] = {}
        for name, feature in self._columns.items():
            if name is RECORD and self._parse:
                features |= self._parse(next(rest))
            elif name is not RECORD:
                dense = feature.form == "dense"
                features[name] = next(rest) if dense else _list(self._spec[name], next(rest), next(rest))
        for values in features.values():
            if isinstance(values, tf.SparseTensor):
                values.set_shape([self._batch_size, *values.shape[1:]])
        return {name: features[name] for name in self._spec}, *targets


def _arrays(reader: Reader, place: int, keys: list[Key]) -> Iterator[Array]:
    group = reader.group(place)
    steps, batch_size = group.y.shape[:2]
    yield group.y
    if group.weights is not None:
        yield group.weights
    for column in map(group.columns.__getitem__, keys):
        if isinstance(column, Lists):
            row_splits = np.zeros((steps, batch_size + 1), np.int64)
            np.cumsum(column.counts.reshape(steps, batch_size), axis=1, out=row_splits[:, 1:])
            yield from (column.values, np.concatenate([[0], row_splits[:, -1].cumsum()]), row_splits)
        else:
            yield column.reshape(steps, batch_size, *column.shape[1:])


def _list(entry: Any, values: tf.Tensor, row_splits: tf.Tensor) -> Any:
    if isinstance(entry, tf.io.RaggedFeature):
        return tf.RaggedTensor.from_row_splits(
            values, tf.cast(row_splits, entry.row_splits_dtype), validate=False
        )
    return tf.RaggedTensor.from_row_splits(values, row_splits, validate=False).to_sparse()


def parser(spec: Mapping[str, Any], in_sequence: set[str] | None) -> Parse:
    """Parses a batch with TensorFlow. For SequenceExamples, `in_sequence` names the feature lists."""
    if in_sequence is None:
        return lambda records: dict(tf.io.parse_example(records, spec))
    context = {name: entry for name, entry in spec.items() if name not in in_sequence}
    sequences = {name: entry for name, entry in spec.items() if name in in_sequence}

    def parse(records: tf.Tensor) -> dict[str, Any]:
        in_context, in_lists, _ = tf.io.parse_sequence_example(records, context, sequences)
        return {**in_context, **in_lists}

    return parse


class _Held:
    """A reader that goes when its dataset does, although TensorFlow keeps the function that calls it.

    A dataset can outlive its Python object inside another one. Then the reader is opened again, and stays.
    """

    def __init__(self, reader: Reader, reopen: Callable[[], Reader]) -> None:
        self._weak, self._reopen = weakref.ref(reader), reopen
        self._reopened: Reader | None = None

    def get(self) -> Reader:
        if reader := self._weak() or self._reopened:
            return reader
        self._reopened = self._reopen()
        return self._reopened
