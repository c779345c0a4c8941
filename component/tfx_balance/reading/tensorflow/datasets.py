"""A reader's groups of batches as tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_balance.arrays import Array
from tfx_balance.artifact.features import Feature
from tfx_balance.reading.columns import RECORD, Key
from tfx_balance.reading.reader import Reader
from tfx_balance.reading.tensorflow.resumable import Reopening, Stages
from tfx_balance.records.slices import from_offsets, offsets_of

Parse = Callable[[tf.Tensor], dict[str, Any]]


class Tensors:
    """Carries groups from NumPy into tf.data as a flat list of arrays, and makes batches of them there.

    The arrays are y, the weights if there are any, and each dense column. Then each set of lists has three: all
    values, where each step's begin among them, and where each list begins in its step, feature after feature.
    For strings the values are their lengths, and a fourth has their bytes, joined for each step. TensorFlow cuts those
    up without Python's lock.

    Args:
        spec: The feature spec. TensorFlow parses the features that are no column of the reader.
        in_sequence: For SequenceExamples, the names of the feature lists.
        batch_size: None if batches may be short.
    """

    def __init__(
        self,
        reader: Reader,
        spec: Mapping[str, Any],
        in_sequence: set[str] | None,
        batch_size: int | None,
        weighted: bool,
    ) -> None:
        columns = reader.columns.features
        others = {name: entry for name, entry in spec.items() if name not in columns}
        self._spec, self._batch_size, self._weighted = spec, batch_size, weighted
        self._parse = _parser(others, in_sequence) if others else None
        self._dense: dict[Key, Feature] = {name: f for name, f in columns.items() if f.form == "dense"}
        self._lists = reader.columns.chosen_lists
        if others:
            self._dense[RECORD] = Feature("dense", "string")
        targets = reader.columns.targets
        self._y = self._by_record(tf.float32, targets.shape) if targets else self._by_record(tf.int64)

    def stages(self, reader: Reader, reopen: Callable[[], Reader], identity: str) -> Stages:
        """The stages do not keep `reader` alive. The dataset must."""
        specs = [self._y, *[self._by_record(tf.float32)] * self._weighted]
        specs += [self._by_record(feature.type, feature.shape) for feature in self._dense.values()]
        for each in self._lists:
            row_splits = tf.TensorSpec(
                [None, self._batch_size and self._batch_size * len(each.features) + 1], tf.int64
            )
            is_text = each.type == "string"
            specs += [
                tf.TensorSpec([None], tf.int64 if is_text else each.type),
                tf.TensorSpec([None], tf.int64),
            ]
            specs += [row_splits, *[tf.TensorSpec([None], tf.string)] * is_text]
        keys = list(self._dense)
        return Stages(
            Reopening(reader, reopen),
            lambda opened, batch_index: list(_arrays(opened, batch_index, keys)),
            specs,
            identity,
            self._by_step if self._lists else Stages.by_step,
            self._finish,
            costly_finish=self._parse is not None,
        )

    def _by_record(self, dtype: Any, shape: tuple[int, ...] = ()) -> tf.TensorSpec:
        return tf.TensorSpec([None, self._batch_size, *shape], dtype)

    def _by_step(self, *arrays: tf.Tensor) -> tuple[Any, ...]:
        rest = iter(arrays)
        parts = [next(rest) for _ in range(1 + self._weighted + len(self._dense))]
        for each in self._lists:
            parts += [tf.RaggedTensor.from_row_splits(next(rest), next(rest), validate=False), next(rest)]
            parts += [next(rest)] if each.type == "string" else []
        return tuple(parts)

    def _finish(self, *parts: tf.Tensor) -> tuple[Any, ...]:
        rest = iter(parts)
        targets = [next(rest) for _ in range(1 + self._weighted)]
        features: dict[Key, Any] = {name: next(rest) for name in self._dense}
        if self._parse:
            features.update(self._parse(features.pop(RECORD)).items())
        for each in self._lists:
            entries = [self._spec[str(name)] for name in each.features]
            make = _ragged if isinstance(entries[0], tf.io.RaggedFeature) else _sparse
            values, row_splits = next(rest), next(rest)
            if each.type == "string":
                values = tf.strings.substr(next(rest), tf.cumsum(values, exclusive=True), values)
            features.update(zip(each.features, make(entries, values, row_splits), strict=True))
        for values in features.values():
            if isinstance(values, tf.SparseTensor):
                values.set_shape([self._batch_size, *values.shape[1:]])
        return {name: features[name] for name in self._spec}, *targets


def _arrays(reader: Reader, batch_index: int, keys: list[Key]) -> Iterator[Array]:
    group = reader.group(batch_index)
    steps, batch_size = group.y.shape[:2]
    yield group.y
    if group.weights is not None:
        yield group.weights
    for column in map(group.columns.__getitem__, keys):
        yield column.reshape(steps, batch_size, *column.shape[1:])
    for lists in group.lists:
        row_splits = np.zeros((steps, lists.counts[0].size + 1), np.int64)
        np.cumsum(lists.counts.reshape(steps, -1), axis=1, out=row_splits[:, 1:])
        by_step = np.append(0, row_splits[:, -1].cumsum())
        if isinstance(lists.values, np.ndarray):
            yield from (lists.values, by_step, row_splits)
        else:
            offsets = offsets_of(lists.values)
            joined = from_offsets(offsets[by_step], lists.values.buffers()[2] or b"")
            yield from (np.diff(offsets), by_step, row_splits, joined.to_numpy(zero_copy_only=False))


def _ragged(entries: list[Any], values: tf.Tensor, row_splits: tf.Tensor) -> list[tf.RaggedTensor]:
    """One tensor for each feature. The number of ops does not grow with the features, here and in `_sparse`."""
    parts = [(values, row_splits)]
    if len(entries) > 1:
        own_splits = tf.pad(tf.cumsum(_lengths(row_splits, len(entries)), axis=1), [[0, 0], [1, 0]])
        own_values = tf.split(values, own_splits[:, -1], num=len(entries))
        parts = list(zip(own_values, tf.unstack(own_splits, len(entries)), strict=True))
    return [
        tf.RaggedTensor.from_row_splits(each, tf.cast(splits, entry.row_splits_dtype), validate=False)
        for entry, (each, splits) in zip(entries, parts, strict=True)
    ]


def _sparse(entries: list[Any], values: tf.Tensor, row_splits: tf.Tensor) -> list[tf.SparseTensor]:
    # This has the features one below the other.
    stacked, features = (
        tf.RaggedTensor.from_row_splits(values, row_splits, validate=False).to_sparse(),
        len(entries),
    )
    if features == 1:
        return [stacked]
    lengths, batch_size = _lengths(row_splits, features), stacked.dense_shape[0] // features
    sizes = tf.reduce_sum(lengths, axis=1)
    indices = tf.split(stacked.indices % tf.stack([batch_size, tf.int64.max]), sizes, num=features)
    shapes = tf.stack([tf.fill([features], batch_size), tf.reduce_max(lengths, axis=1)], axis=1)
    return list(map(tf.SparseTensor, indices, tf.split(values, sizes, num=features), tf.unstack(shapes)))


def _lengths(row_splits: tf.Tensor, features: int) -> tf.Tensor:
    return tf.reshape(row_splits[1:] - row_splits[:-1], [features, -1])


def _parser(spec: Mapping[str, Any], in_sequence: set[str] | None) -> Parse:
    if in_sequence is None:
        return lambda records: dict(tf.io.parse_example(records, spec))
    context = {name: entry for name, entry in spec.items() if name not in in_sequence}
    sequences = {name: entry for name, entry in spec.items() if name in in_sequence}

    def parse(records: tf.Tensor) -> dict[str, Any]:
        in_context, in_lists, _ = tf.io.parse_sequence_example(records, context, sequences)
        return {**in_context, **in_lists}

    return parse
