"""The two input functions, and how the batches of a reader become tensors."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfx_balance.arrays import Array
from tfx_balance.artifact.features import Feature
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream, Weights, wants_weights
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_START_STEP
from tfx_balance.reading import feature_specs, training_loop
from tfx_balance.reading.budget import DEFAULT_EVAL_MEMORY_BUDGET, DEFAULT_MEMORY_BUDGET
from tfx_balance.reading.chosen_columns import RECORD, Key
from tfx_balance.reading.feature_specs import Choice
from tfx_balance.reading.pooled_splits import FilePattern, PooledSplits
from tfx_balance.reading.reader import Reader, ReadOptions
from tfx_balance.reading.tensorflow import datasets
from tfx_balance.reading.tensorflow.datasets import Stages
from tfx_balance.reading.training_loop import Start
from tfx_balance.records.slices import from_offsets, offsets_of

_ENTRIES = (
    tf.io.FixedLenFeature,
    tf.io.FixedLenSequenceFeature,
    tf.io.VarLenFeature,
    tf.io.SparseFeature,
    tf.io.RaggedFeature,
)


def balanced_input_fn(
    file_pattern: FilePattern,
    batches: Recipe,
    *,
    feature_spec: Choice = None,
    seed: int = 0,
    start_step: Any = 0,
    input_context: tf.distribute.InputContext | None = None,
    memory_budget: float = DEFAULT_MEMORY_BUDGET,
    weights: Weights = None,
) -> tf.data.Dataset:
    """Returns an endless dataset of (features, y) in which every batch follows the recipe exactly.

    Each pool is read as a reshuffled cycle. No record comes again before all others of its pool have come,
    and none is twice in a batch unless its pool is too small. A new iterator goes on where the last one stopped.

    Args:
        file_pattern: `fn_args.train_files`: one or more patterns `<artifact>/Split-<name>/*` of
            ClassBalancer's `balanced_examples`. Several are pooled.
        batches: A recipe, such as `Equal(640)`.
        feature_spec: As for `tf.io.parse_example`, or a list of names. The default is
            `ClassSummary.feature_spec`. The label is never among the features.
        seed: With the artifacts and the recipe, it determines the stream.
        start_step: The number of batches that this worker skips, without reading them. Or a Keras optimizer,
            a variable or a function that gives the training steps done, which every new iterator reads.
        input_context: From `distribute_datasets_from_function`. The workers share out the one stream, and the
            recipe's batch size is per replica.
        memory_budget: Bytes by which reading may grow the process. It never changes a batch.
        weights: With "natural", a batch is (features, y, weight), and the weights restore the natural mix.

    Raises:
        BalanceError: The recipe does not fit the classes, or an argument is out of range.
        ArtifactError: The pattern is not a whole ClassBalancer artifact.
    """
    worker, workers, replicas = datasets.share_of(input_context)
    splits = PooledSplits.open(file_pattern)
    spec, in_sequence, options = _options(splits, feature_spec, memory_budget, worker, workers, weights)
    reader, addresses = options.stream(splits, batches, seed), splits.addresses
    start, batch_size = Start(start_step, cast(Stream, reader.order), replicas), reader.order.batch_size
    stages = _Tensors(reader, spec, in_sequence, batch_size, wants_weights(weights)).stages(
        reader,
        lambda: options.stream(PooledSplits.at(addresses), batches, seed),
        options.digest(splits, reader.order.describe(MAX_START_STEP), start.first),
    )
    dataset = datasets.endless(stages, start)
    dataset.reader = reader
    reader.prepare(start.first)
    return datasets.Guard(batch_size, workers, batches).on(dataset)


def eval_input_fn(
    file_pattern: FilePattern,
    batch_size: int,
    *,
    feature_spec: Choice = None,
    input_context: tf.distribute.InputContext | None = None,
    memory_budget: float = DEFAULT_EVAL_MEMORY_BUDGET,
    weights: Weights = None,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Returns one pass over the pools as (features, y): every kept, labelled record once, with no repeats.

    The order is fixed, and spreads each class and span evenly over the pass. The last batch may be short. With
    an `input_context`, each record goes to one worker. The other arguments are those of `balanced_input_fn`.

    Args:
        weights: With "natural", a batch is (features, y, weight), and a weight is the number of real records
            that its record stands for. A split with `keep` or `weight_key` needs this, or "none".
        drop_remainder: Leave out the last few records, so that all workers have as many batches, all full.
    """
    worker, workers, _ = datasets.share_of(input_context)
    if training_loop.data_shard().slices > 1:
        training_loop.check_whole_batches(drop_remainder)
    splits = PooledSplits.open(file_pattern)
    spec, in_sequence, options = _options(splits, feature_spec, memory_budget, worker, workers, weights)
    reader, addresses = options.one_pass(splits, batch_size, drop_remainder), splits.addresses
    fixed_size = reader.order.batch_size if drop_remainder else None
    stages = _Tensors(reader, spec, in_sequence, fixed_size, wants_weights(weights)).stages(
        reader,
        lambda: options.one_pass(PooledSplits.at(addresses), batch_size, drop_remainder),
        options.digest(splits, batch_size, drop_remainder),
    )
    dataset = datasets.finite(stages, reader.order.end or 0)
    dataset.reader = reader
    return datasets.Guard(batch_size, workers).on(dataset)


def _options(
    splits: PooledSplits,
    feature_spec: Choice,
    memory_budget: float,
    worker: int,
    workers: int,
    weights: Weights,
) -> tuple[dict[str, Any], set[str] | None, ReadOptions]:
    """The feature spec, the feature lists if the records are SequenceExamples, and the options."""
    chosen = feature_specs.choose(splits, feature_spec)
    if isinstance(feature_spec, Mapping):
        spec = {name: feature_spec[name] for name in chosen}
    else:
        spec = {name: feature_specs.to_tensorflow(feature) for name, feature in chosen.items() if feature}
    for name, entry in spec.items():
        if not isinstance(entry, _ENTRIES):
            raise BalanceError(
                f"feature_spec has {name!r} as {entry!r}. Use a feature such as tf.io.FixedLenFeature."
            )
    plain = {name: feature for name, feature in chosen.items() if feature and feature_specs.is_plain(feature)}
    in_sequence = None
    if splits.spans[0].manifest.record_kind == "sequence_example":
        in_sequence = {name for name, feature in chosen.items() if feature is None or feature.in_sequence}
    whole_record, parsed = len(plain) < len(spec), feature_specs.parsed_if_streamed(splits, chosen)
    options = ReadOptions(plain, whole_record, memory_budget, worker, workers, weights, {}, parsed)
    return spec, in_sequence, options


class _Tensors:
    """Carries gathered batches from NumPy into tf.data as a flat list of arrays, and makes batches of them there.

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
            _weakly(reader, reopen),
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


def _weakly(reader: Reader, reopen: Callable[[], Reader]) -> Callable[[], Reader]:
    """Gives the reader without keeping it alive, since TensorFlow keeps a Python function for ever.

    The dataset keeps the reader alive, and so does each iterator from its first batch on. If the dataset was
    dropped before that, as in `iter(dataset.take(3))`, the reader is opened again.
    """
    weak = weakref.ref(reader)

    def get() -> Reader:
        nonlocal weak
        if (found := weak()) is None:
            weak = weakref.ref(found := reopen())
        return found

    return get


def _arrays(reader: Reader, batch_index: int, keys: list[Key]) -> Iterator[Array]:
    gathered = reader.gather(batch_index)
    steps, batch_size = gathered.y.shape[:2]
    yield gathered.y
    if gathered.weights is not None:
        yield gathered.weights
    for column in map(gathered.columns.__getitem__, keys):
        yield column.reshape(steps, batch_size, *column.shape[1:])
    for lists in gathered.lists:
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


def _parser(spec: Mapping[str, Any], in_sequence: set[str] | None) -> Callable[[tf.Tensor], dict[str, Any]]:
    if in_sequence is None:
        return lambda records: dict(tf.io.parse_example(records, spec))
    context = {name: entry for name, entry in spec.items() if name not in in_sequence}
    sequences = {name: entry for name, entry in spec.items() if name in in_sequence}

    def parse(records: tf.Tensor) -> dict[str, Any]:
        in_context, in_lists, _ = tf.io.parse_sequence_example(records, context, sequences)
        return {**in_context, **in_lists}

    return parse
