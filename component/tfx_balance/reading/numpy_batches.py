"""The input functions' batches as NumPy arrays, for JAX and PyTorch. It imports no TensorFlow."""

import collections
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance import labels
from tfx_balance.arrays import Array, Counts, groups, ranges, starts
from tfx_balance.artifact.features import Feature, Features
from tfx_balance.batching import recipes
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Weights
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.reading import feature_specs, training_loop
from tfx_balance.reading.budget import DEFAULT_EVAL_MEMORY_BUDGET, DEFAULT_MEMORY_BUDGET
from tfx_balance.reading.chosen_columns import RECORD
from tfx_balance.reading.decoded_records import BatchedLists
from tfx_balance.reading.feature_specs import Choice
from tfx_balance.reading.pooled_splits import FilePattern, PooledSplits
from tfx_balance.reading.reader import GatheredBatches, Reader, ReadOptions
from tfx_balance.reading.training_loop import Start
from tfx_balance.records import decoding
from tfx_balance.records.slices import Lists, as_objects

Batch = tuple[Any, ...]

LENGTH = "{}_length"
STEP_LENGTH = "{}_step_length"


def balanced_batches(
    file_pattern: FilePattern,
    batches: Recipe,
    *,
    feature_spec: Choice = None,
    fill_missing: bool = False,
    pad_to: Mapping[str, int] | None = None,
    lengths: bool = True,
    seed: int = 0,
    start_step: Any = 0,
    worker: int = 0,
    workers: int = 1,
    memory_budget: float = DEFAULT_MEMORY_BUDGET,
    weights: Weights = None,
) -> "EndlessBatches":
    """Returns the endless batches of `balanced_input_fn`, as (dict of arrays, y).

    Args:
        feature_spec: The names of the features to read, or a `tf.io` feature spec. By default, all.
        fill_missing: A feature that is sometimes missing is dense, with 0 or b"" in its place.
        pad_to: By name, the width of a feature whose length varies. Longer lists are cut. By default, a batch
            is padded to a power of two.
        lengths: Each padded feature comes with `<name>_length`.
        worker, workers: This process's number, and how many share out the stream.

    The other arguments, and the errors, are those of `balanced_input_fn`.
    """
    splits = PooledSplits.open(file_pattern)
    padding = _Padding(_as_lists(splits, feature_spec, fill_missing), pad_to, lengths)
    options = padding.options(memory_budget, worker, workers, weights)
    source = _BatchSource(functools.partial(options.stream, splits, batches, seed), padding)
    return _endless(source, batches, Start(start_step, source.order))


def eval_batches(
    file_pattern: FilePattern,
    batch_size: int,
    *,
    feature_spec: Choice = None,
    fill_missing: bool = False,
    pad_to: Mapping[str, int] | None = None,
    lengths: bool = True,
    worker: int = 0,
    workers: int = 1,
    memory_budget: float = DEFAULT_EVAL_MEMORY_BUDGET,
    weights: Weights = None,
    drop_remainder: bool = False,
) -> "PassBatches":
    """Returns the batches of `eval_input_fn`, with the arguments of `balanced_batches`. Each loop is one pass."""
    splits = PooledSplits.open(file_pattern)
    padding = _Padding(_as_lists(splits, feature_spec, fill_missing), pad_to, lengths)
    options = padding.options(memory_budget, worker, workers, weights)
    open_reader = functools.partial(options.one_pass, splits, batch_size, drop_remainder)
    return _one_pass(_BatchSource(open_reader, padding), workers, drop_remainder)


def _as_lists(splits: PooledSplits, feature_spec: Choice, fill_missing: bool) -> Features:
    """A sparse or partitioned feature becomes the lists that it is stored as."""
    features = {}
    for name, feature in feature_specs.choose(splits, feature_spec, fill_missing).items():
        feature = feature or feature_specs.stored_forms(splits, [name])[name]
        if feature.in_sequence or feature_specs.is_plain(feature):
            features[name] = feature
        else:
            values, *places = feature_specs.stored_names(name, feature)
            features[values] = Feature("list", feature.type)
            features |= dict.fromkeys(places, Feature("list", "int64"))
    return features


class _Padding:
    """Makes batches of these features: dense ones, lists, and feature lists of SequenceExamples."""

    def __init__(
        self, features: Mapping[str, Feature], pad_to: Mapping[str, int] | None, lengths: bool
    ) -> None:
        self._features, self._lengths = features, lengths
        padded = [name for name, feature in features.items() if feature.form != "dense"]
        if not isinstance(pad_to, Mapping | None):
            raise BalanceError(f"pad_to must be a dict of feature name to width, not {pad_to!r}.")
        self.pad_to = {
            name: whole_number(f"pad_to[{name!r}]", width, 1) for name, width in (pad_to or {}).items()
        }
        if unknown := [name for name in self.pad_to if name not in padded]:
            raise BalanceError(
                f"pad_to names {labels.listed(unknown)}, but the features of varying length are {padded}."
            )
        added = (form.format(name) for name in padded for form in (LENGTH, STEP_LENGTH))
        if lengths and (taken := [name for name in added if name in features]):
            raise BalanceError(
                f"{labels.listed(taken)} is a feature, and also the name for the lengths of another. "
                "Leave it out of feature_spec, or pass lengths=False."
            )
        self._sequences = {name: f.type for name, f in features.items() if f.in_sequence}

    def options(self, memory_budget: float, worker: int, workers: int, weights: Weights) -> ReadOptions:
        plain = {name: feature for name, feature in self._features.items() if not feature.in_sequence}
        return ReadOptions(plain, bool(self._sequences), memory_budget, worker, workers, weights, self.pad_to)

    def batches(self, gathered: GatheredBatches) -> list[Batch]:
        steps, size = gathered.y.shape[:2]
        # By name, an array for each step.
        by_name: dict[str, Any] = {}
        for name, column in gathered.columns.items():
            if name is RECORD:
                by_name |= self._feature_lists(column, size)
            else:
                by_name[name] = column.reshape(steps, size, *column.shape[1:])
        for lists in gathered.lists:
            by_name |= self._lists(lists)
        features = (dict(zip(by_name, values, strict=True)) for values in zip(*by_name.values(), strict=True))
        return list(
            zip(features, gathered.y, *([] if gathered.weights is None else [gathered.weights]), strict=True)
        )

    def for_fixed_shapes(self, batch: Batch, index: int) -> Batch:
        """Pads further, so that each dimension is either the same in all batches, or differs in the first two."""
        features = dict(batch[0])
        for name, feature in self._features.items():
            if feature.form == "dense" or feature.length or name in self.pad_to:
                continue
            values = features[name]
            width = values.shape[1]
            if feature.most:
                width = max(width, feature.most)
            elif index == 1:
                # With no known limit, the width of batch 0 is a power of two. This is none.
                width = max(width + 1, 3)
            features[name] = _widened(values, width)
            if feature.in_sequence and self._lengths:
                features[STEP_LENGTH.format(name)] = _widened(features[STEP_LENGTH.format(name)], width)
        return features, *batch[1:]

    def _lists(self, batched: BatchedLists) -> dict[str, list[Array]]:
        """All that have one width are padded together, whichever step and feature they are of."""
        names, size = list(map(str, batched.names)), batched.counts.shape[2]
        fixed = np.array([self.pad_to.get(name) or self._features[name].length or 0 for name in names])
        most = np.array([self._features[name].most or 0 for name in names])
        widths = np.where(fixed, fixed, _few_widths(batched.counts.max(axis=2), most)).ravel()
        counts = batched.counts.reshape(-1, size)
        first, kept = starts(counts.ravel()).reshape(counts.shape), np.minimum(counts, widths[:, None])
        values = batched.values if isinstance(batched.values, np.ndarray) else as_objects(batched.values)
        padded: dict[int, Array] = {}
        for width, alike in groups(widths):
            lists = Lists.gather(values, first[alike].ravel(), kept[alike].ravel())
            rows = _padded(lists, width, names[alike[0] % len(names)])
            padded.update(zip(alike.tolist(), rows.reshape(-1, size, width), strict=True))
        in_order, by_name = [padded[i] for i in range(len(padded))], {}
        for i, name in enumerate(names):
            by_name[name] = in_order[i :: len(names)]
            if self._lengths:
                by_name[LENGTH.format(name)] = list(kept[i :: len(names)])
        return by_name

    def _feature_lists(self, records: Array, size: int) -> dict[str, list[Array]]:
        """A record that is drawn many times is decoded once, since it may be far longer than what `pad_to` keeps."""
        number = {record: i for i, record in enumerate(dict.fromkeys(records))}
        drawn = np.array([number[record] for record in records]).reshape(-1, size)
        decoded = decoding.decode_values(pa.array(list(number), pa.large_binary()), "The artifact")
        by_name = collections.defaultdict(list)
        for name, value_type in self._sequences.items():
            all_steps, lists = decoding.steps_of(decoded, name, value_type)
            first_step, first_value = starts(all_steps)[drawn], starts(lists.counts)
            for steps, first in zip(all_steps[drawn], first_step, strict=True):
                width = self.pad_to.get(name) or int(_few_widths(steps.max(), 0))
                lengths = np.minimum(steps, width)
                kept = ranges(first, lengths)
                step_lengths = _padded(Lists(lists.counts[kept], lengths), width, name)
                values = Lists.gather(lists.values, first_value[kept], lists.counts[kept]).values
                rows = _padded(Lists(values, step_lengths.ravel()), max(step_lengths.max(), 1), name)
                by_name[name].append(rows.reshape(size, width, -1))
                if self._lengths:
                    by_name[LENGTH.format(name)].append(lengths)
                    by_name[STEP_LENGTH.format(name)].append(step_lengths)
        return by_name


def _few_widths(longest: Counts, most: Counts | int) -> Counts:
    """The next power of two, or the `most` in the data if that is less and not 0. JAX compiles anew for each width."""
    longest = np.maximum(longest, 1)
    power = 1 << np.frexp(longest - 1)[1].astype(np.int64)
    return np.where((longest <= most) & (most < power), most, power)


def _widened(values: Array, width: int) -> Array:
    wider = np.full(
        (len(values), width, *values.shape[2:]), b"" if values.dtype == object else 0, values.dtype
    )
    wider[:, : values.shape[1]] = values
    return wider


def _padded(lists: Lists, width: int, name: str) -> Array:
    try:
        return lists.padded(width)
    except MemoryError:
        raise BalanceError(
            f"There is no memory to pad {len(lists.counts):,} lists of {name!r} to {width:,} values each. "
            f"Pass pad_to={{{name!r}: ...}} with a smaller width, which cuts longer lists, or make the batches smaller."
        ) from None


class _BatchSource:
    """Gives the batch at any index. A copy in another process, by fork or by pickle, opens a reader of its own."""

    def __init__(self, open_reader: Callable[[], Reader], padding: _Padding) -> None:
        self._open_reader, self.padding = open_reader, padding
        self._reader, self._process = open_reader(), os.getpid()
        self.order: Any = self._reader.order
        self._locks: dict[int, threading.RLock] = {}
        self._waiting: dict[int, Batch] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _BatchSource, (self._open_reader, self.padding)

    @property
    def lock(self) -> threading.RLock:
        """One for each process, since a fork may have copied a lock while another thread held it."""
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())

    def prepare(self, batch_index: int) -> None:
        self._reader.prepare(batch_index)

    def batch(self, index: int) -> Batch:
        """Call it with the `lock`. The arrays are given out only once, since whoever gets them may change them."""
        if index not in self._waiting:
            if self._process != os.getpid():
                # The reader's threads did not survive the fork.
                self._reader, self._process = self._open_reader(), os.getpid()
            batches = self.padding.batches(self._reader.gather(index))
            self._waiting = {index + i * self.order.workers: batch for i, batch in enumerate(batches)}
        return self._waiting.pop(index)


def _slice(batch: Batch, shard: training_loop.DataShard) -> Batch:
    """Keras asks each of its processes for every so many batches, and gets a slice of each, as from a dataset."""
    if shard.slices == 1:
        return batch
    features, *targets = batch
    size, rest = divmod(len(targets[0]), shard.slices)
    if rest:
        raise BalanceError(
            f"Keras cuts each batch of {len(targets[0]):,} into {shard.slices} equal slices for its processes. "
            f"Make the batch size a multiple of {shard.slices}."
        )
    own = slice(shard.number * size, (shard.number + 1) * size)
    return {name: values[own] for name, values in features.items()}, *(values[own] for values in targets)


class _NumPyBatches:
    _source: _BatchSource

    def _for_keras(self, batch: Batch, index: int, shard: training_loop.DataShard) -> Batch:
        batch = _slice(batch, shard)
        return (
            self._source.padding.for_fixed_shapes(batch, index) if training_loop.fixes_shapes(self) else batch
        )

    def __repr__(self) -> str:
        # Keras shows this when it refuses the object.
        return f"<{type(self).__name__} of tfx_balance; for Keras's fit, import keras before making them>"


class EndlessBatches(_NumPyBatches):
    """An endless iterator. A new loop goes on where the last one stopped, or at the variable `start_step`.

    All its loops and threads share one position, so none of them gets a batch that another has had.
    """

    num_batches = None

    def __init__(self, source: _BatchSource, recipe: Recipe, start: Start) -> None:
        super().__init__()
        self._source, self._recipe, self._start = source, recipe, start
        # The index of the next batch, once one has been taken.
        self._next: int | None = None
        # For Keras: where the next of its iterators begins, and where the present one began.
        self._epoch_start = self._iterator_start = start.first
        source.prepare(start.first)

    def __iter__(self) -> Iterator[Batch]:
        with self._source.lock:
            self._next = self._start.batch_index(self._next or 0)
        # Unlike a generator, this is not ended by an error, and then asks for the same batch again.
        return iter(self.__next__, None)

    def __next__(self) -> Batch:
        with self._source.lock:
            return self._take(self._position())

    def _position(self) -> int:
        return self._start.batch_index(0) if self._next is None else self._next

    def _take(self, index: int) -> Batch:
        batch = self._source.batch(index)
        self._next = max(self._next or 0, index + self._start.workers)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """How far the batches have come, in plain values that are the same on all workers."""
        return self._source.order.save(self._position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, which another number of workers may have saved.

        Raises:
            BalanceError: The state comes from other data, another seed or another recipe.
        """
        if self._start.follows_variable:
            raise BalanceError(
                "These batches begin where their start_step says, so a state would be ignored. Use one of the two."
            )
        with self._source.lock:
            self._next = self._source.order.restore(state)
            self._start = self._start.fixed_at(self._next)

    def __reduce__(self) -> tuple[Any, ...]:
        # A variable stays behind in this process, so the copy goes on from the present position.
        return _endless, (self._source, self._recipe, self._start.fixed_at(self._position()))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        raise TypeError(
            "balanced_batches is endless, so it has no length. In PyTorch, loop over it without a DataLoader: it "
            "reads ahead in threads of its own. With tf_keras, use balanced_input_fn, since tf_keras would keep a "
            "batch from before a backup is restored."
        )

    def on_epoch_begin(self) -> None:
        """Keras calls this after it has restored a backup, and before a training step can count itself."""
        if (slices := training_loop.data_shard().slices) > 1:
            training_loop.check_not_shared(self._start.workers)
            recipes.check_slices(
                self._recipe, self._source.order.batch_size, slices, training_loop.SHARD_BY_HAND
            )
        self._epoch_start = self._start.batch_index(self._next or 0)

    def __getitem__(self, index: int) -> Batch:
        """For Keras, each of whose iterators counts from the number of its shard."""
        shard = training_loop.data_shard()
        with self._source.lock:
            if (step := index // shard.slices) == 0:
                follows = self._start.follows_variable
                self._next = self._iterator_start = self._epoch_start if follows else self._position()
            return self._for_keras(
                self._take(self._iterator_start + step * self._start.workers), index, shard
            )


@dataclasses.dataclass
class _PassIterator(Iterator[Batch]):
    source: _BatchSource
    position: int = 0
    finished: bool = False

    def __next__(self) -> Batch:
        with self.source.lock:
            if self.position >= self.source.order.end:
                self.finished = True
                raise StopIteration
            batch = self.source.batch(self.position)
            self.position += 1
            return batch


class PassBatches(_NumPyBatches):
    """The batches of one pass. Reading them in order is fast. Threads that share an iterator share its pass."""

    def __init__(self, source: _BatchSource, workers: int, drop_remainder: bool, restored: int = 0) -> None:
        super().__init__()
        self._source, self._workers, self._drop_remainder = source, workers, drop_remainder
        self._restored = restored
        self._latest: _PassIterator | None = None

    def __len__(self) -> int:
        steps: int = self._source.order.end
        return steps

    def __iter__(self) -> Iterator[Batch]:
        with self._source.lock:
            self._latest, self._restored = _PassIterator(self._source, self._restored), 0
            return self._latest

    def state_dict(self) -> dict[str, Any]:
        """How far the latest loop has come. Once that has ended, the state is the start of a pass."""
        latest = self._latest
        position = latest.position if latest and not latest.finished else self._restored
        return self._source.order.save(position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop the rest of the pass in which the state was saved."""
        self._latest, self._restored = None, self._source.order.restore(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _one_pass, (self._source, self._workers, self._drop_remainder, self._restored)

    @property
    def num_batches(self) -> int:
        """For Keras, which takes each slice of a batch for a batch."""
        if (slices := training_loop.data_shard().slices) > 1:
            training_loop.check_not_shared(self._workers)
            training_loop.check_whole_batches(self._drop_remainder)
        return len(self) * slices

    def __getitem__(self, index: int) -> Batch:
        shard = training_loop.data_shard()
        number, own = divmod(range(len(self) * shard.slices)[index], shard.slices)
        with self._source.lock:
            return self._for_keras(self._source.batch(number), index, shard._replace(number=own))


def _endless(source: _BatchSource, recipe: Recipe, start: Start) -> EndlessBatches:
    kind: type[EndlessBatches] = training_loop.dataset_class(EndlessBatches, start.follows_variable)
    return kind(source, recipe, start)


def _one_pass(*arguments: Any) -> PassBatches:
    kind: type[PassBatches] = training_loop.dataset_class(PassBatches)
    return kind(*arguments)
