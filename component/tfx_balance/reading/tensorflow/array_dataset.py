"""Balanced batches from data in memory, as a `tf.data.Dataset`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_balance.arrays import Array
from tfx_balance.batching import label_columns, recipes, sampler
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream, Weights, wants_weights
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_SEED, MAX_START_STEP
from tfx_balance.reading.tensorflow import datasets
from tfx_balance.reading.training_loop import Start

_ROWS_AT_ONCE = 1 << 14
_ELEMENTS_AT_ONCE = 1 << 10


def balanced_dataset(
    data: Any,
    batches: Recipe,
    *,
    labels: Any = None,
    multi_label: bool = False,
    classes: Iterable[Label] | None = None,
    ignore_labels: Iterable[Label] = (),
    seed: int = 0,
    start_step: Any = 0,
    input_context: tf.distribute.InputContext | None = None,
    weights: Weights = None,
) -> tf.data.Dataset:
    """Returns an endless dataset of (x, y) in which every batch follows the recipe exactly.

    Its rows are those that `BalancedSampler` gives, and a new iterator goes on where the last one stopped.
    TensorFlow takes room for two copies of the data. For more than fits, let x be file paths, and read them in a `map`.

    Args:
        data: A pair (x, y) with a row for each example, or a finite dataset of single (x, y). x may be an array,
            a list, a DataFrame, a dense or ragged tensor, or a dict or tuple of those. y comes back as it is.
        batches: A recipe, such as `Equal(64)`.
        labels: What to balance by, in any form that `BalancedSampler` takes. The default is y.
        multi_label, classes, ignore_labels: As for `BalancedSampler`.
        seed, start_step, input_context, weights: As for `balanced_input_fn`.

    Raises:
        BalanceError: The data cannot be read, the recipe does not fit it, or an argument is out of range.
    """
    # Collecting a dataset may take long, so all that needs no data is checked first.
    weighted = wants_weights(weights)
    recipes.require_recipe(batches)
    whole_number("seed", seed, 0, MAX_SEED)
    with tf.device("/CPU:0"):
        x, y = _collected(data, multi_label) if isinstance(data, tf.data.Dataset) else _from_pair(data)
    labelled = label_columns.read(
        _as_labels(y) if labels is None else labels, multi_label, classes, ignore_labels
    )
    _check_lengths(x, y, len(labelled.stratum))

    worker, workers, replicas = datasets.share_of(input_context)
    stream = Stream(labelled.population, batches, seed=seed, worker=worker, workers=workers, weights=weights)
    with tf.device("/CPU:0"):
        pooled_rows = tf.constant(sampler.pooled_rows(labelled, stream.drawn, seed))

    # TensorFlow keeps a Python function for ever, so the data is held by the dataset's tensors and not by one.
    def finish(in_pools: tf.Tensor, own_y: tf.Tensor, *weight: tf.Tensor) -> tuple[Any, ...]:
        rows = tf.gather(pooled_rows, in_pools)
        batch_x, batch_y = tf.nest.map_structure(lambda column: tf.gather(column, rows), (x, y))
        return batch_x, own_y if stream.sets_y else batch_y, *weight

    types = [tf.int64, tf.int64, tf.float32][: 2 + weighted]
    specs = [tf.TensorSpec([None, stream.batch_size], each) for each in types]
    start = Start(start_step, stream, replicas)
    identity = repr((stream.describe(MAX_START_STEP), worker, workers, start.first))
    stages = datasets.Stages(lambda: stream, _read, specs, identity, finish=finish)
    return datasets.Guard(stream.batch_size, workers, batches).on(datasets.endless(stages, start))


def _read(stream: Stream, batch_index: int) -> list[Array]:
    found = stream.batches(batch_index, max(_ROWS_AT_ONCE // stream.batch_size, 1))
    return [found.rows, found.y] + ([] if found.weights is None else [found.weights])


def _from_pair(data: Any) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise BalanceError(
            f"data must be a pair (x, y) or a tf.data.Dataset of such pairs, not {type(data).__name__}"
            + (f" of {len(data):,}." if isinstance(data, tuple | list) else ".")
        )
    x, y = data
    return _tensors("x", x), _tensors("y", y.to_numpy() if hasattr(y, "columns") else y)


def _tensors(name: str, value: Any) -> Any:
    """Dicts and tuples keep their structure, and a DataFrame becomes a dict. A list is one column."""
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        keys = getattr(value, "column_names", value)
        return {key: _tensors(f"{name}[{key!r}]", value[key]) for key in keys}
    if isinstance(value, tuple) and not any(map(np.isscalar, value)):
        return tuple(_tensors(f"{name}[{i}]", each) for i, each in enumerate(value))
    if isinstance(value, tf.Tensor | tf.RaggedTensor):
        return value
    try:
        column = list(value) if isinstance(value, list | tuple) else np.asarray(value)
        if len(column) and isinstance(column[0], str | os.PathLike):
            return tf.constant([each if isinstance(each, str) else os.fspath(each) for each in column])
        if len(column) and isinstance(column[0], bytes):
            return tf.constant(column)
        column = np.asarray(column)
        return tf.constant(np.array(column.tolist()) if column.dtype == object else column)
    except (TypeError, ValueError) as error:
        raise BalanceError(
            f"{name} cannot be made a tensor with a row for each example: {error}. Fill in missing values, make a "
            "sparse matrix dense, and pass rows of different lengths as a tf.RaggedTensor."
        ) from error


def _collected(dataset: tf.data.Dataset, multi_label: bool) -> tuple[Any, Any]:
    spec = dataset.element_spec
    if not isinstance(spec, tuple) or len(spec) != 2:
        raise BalanceError(f"The dataset must yield pairs (x, y), not {spec}. Map it to such pairs first.")
    if not all(isinstance(each, tf.TensorSpec | tf.RaggedTensorSpec) for each in tf.nest.flatten(spec)):
        raise BalanceError(
            f"The dataset must yield dense or ragged tensors, not {spec}. Convert them in a map."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise BalanceError("The dataset never ends. Leave out its repeat(): the balanced dataset is endless.")
    parts = list(dataset.ragged_batch(_ELEMENTS_AT_ONCE))
    if not parts:
        raise BalanceError("The dataset is empty.")
    x, y = tf.nest.map_structure(lambda *columns: tf.concat(columns, axis=0), *parts)
    if not multi_label and _are_batches(spec, y):
        raise BalanceError(
            "The dataset seems to yield batches, since x and y begin with the same dimension. Call unbatch() on "
            "it. If each y holds the labels of one example, pass multi_label=True."
        )
    return x, y


def _are_batches(spec: Any, y: Any) -> bool:
    """Whether all parts share a first dimension, unless that is the width of a one-hot y, or 1."""
    shapes = [each.shape for each in tf.nest.flatten(spec)]
    if not all(shape.rank for shape in shapes) or len({shape[0] for shape in shapes}) > 1:
        return False
    if not isinstance(y, tf.Tensor) or y.shape.rank != 2:
        return True
    return y.shape[1] != 1 and not (y.dtype != tf.string and (np.count_nonzero(y, axis=1) == 1).all())


def _as_labels(y: Any) -> Any:
    if isinstance(y, tf.RaggedTensor):
        return y.to_list()
    if not isinstance(y, tf.Tensor):
        raise BalanceError("y has several parts. Say what to balance by, with labels=.")
    return y.numpy()


def _check_lengths(x: Any, y: Any, rows: int) -> None:
    for name, parts in (("x", x), ("y", y)):
        for column in tf.nest.flatten(parts):
            if column.shape[:1] != [rows]:
                raise BalanceError(
                    f"There are {rows:,} labels, but {name} has the shape {column.shape}. Give each a row for "
                    "every example. For several inputs, pass x as a tuple or a dict."
                )
