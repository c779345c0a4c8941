"""The input functions' batches as NumPy arrays, for JAX and PyTorch. It imports no TensorFlow."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from tfx_balance.artifact.features import Feature, Features
from tfx_balance.batching.recipes import Recipe
from tfx_balance.reading import choosing
from tfx_balance.reading.budget import DEFAULT_EVAL_MEMORY_BUDGET, DEFAULT_MEMORY_BUDGET
from tfx_balance.reading.choosing import Choice
from tfx_balance.reading.numpy.padding import Batch, Padding
from tfx_balance.reading.options import ReadOptions
from tfx_balance.reading.pooled_splits import FilePattern, PooledSplits
from tfx_balance.reading.reader import Reader
from tfx_balance.reading.start import Start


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
    weights: Literal["natural"] | None = None,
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
    features = _stored_forms(splits, feature_spec, fill_missing)
    options = _options(features, memory_budget, worker, workers)
    open_reader = functools.partial(options.stream, splits, batches, seed, weights)
    endless: EndlessBatches = _for_keras(EndlessBatches)(
        open_reader, Padding(features, pad_to, lengths), start_step
    )
    return endless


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
) -> "PassBatches":
    """Returns the batches of `eval_input_fn`, with the arguments of `balanced_batches`. Each loop is one pass."""
    splits = PooledSplits.open(file_pattern)
    features = _stored_forms(splits, feature_spec, fill_missing)
    open_reader = functools.partial(
        _options(features, memory_budget, worker, workers).one_pass, splits, batch_size
    )
    one_pass: PassBatches = _for_keras(PassBatches)(open_reader, Padding(features, pad_to, lengths))
    return one_pass


def _stored_forms(splits: PooledSplits, feature_spec: Choice, fill_missing: bool) -> Features:
    """A sparse or partitioned feature becomes the lists that it is stored as."""
    features = {}
    for name, feature in choosing.choose(splits, feature_spec, fill_missing).items():
        feature = feature or splits.features([name])[name]
        if feature.in_sequence or choosing.is_plain(feature):
            features[name] = feature
        else:
            features[feature.value_key or name] = Feature("list", feature.type)
            keys = (*feature.index_keys, *(by for _, by in feature.partitions if isinstance(by, str)))
            features |= dict.fromkeys(keys, Feature("list", "int64"))
    return features


def _options(features: Features, memory_budget: float, worker: int, workers: int) -> ReadOptions:
    plain = {name: feature for name, feature in features.items() if not feature.in_sequence}
    return ReadOptions(plain, len(plain) < len(features), memory_budget, worker, workers)


class _Batches:
    """Batches by place, from the group that was gathered last."""

    def __init__(self, open_reader: Callable[[], Reader], padding: Padding) -> None:
        super().__init__()
        self._open_reader, self._padding = open_reader, padding
        self._reader, self._process = open_reader(), os.getpid()
        self._waiting: dict[int, Batch] = {}

    def _at(self, place: int) -> Batch:
        """Each batch is given out once, since whoever gets it may change it."""
        waiting = self._waiting
        if place not in waiting:
            if self._process != os.getpid():
                # The reader's threads did not survive a fork.
                self._reader, self._process = self._open_reader(), os.getpid()
            batches = self._padding.batches(self._reader.group(place))
            stride = self._reader.order.workers
            waiting = self._waiting = {place + i * stride: batch for i, batch in enumerate(batches)}
        return waiting.pop(place)

    def __repr__(self) -> str:
        # Keras shows this when it refuses the object.
        return f"<{type(self).__name__} of tfx_balance; for Keras's fit, import keras before making them>"


@dataclasses.dataclass
class _Cursor(Iterator[Batch]):
    """Unlike a generator, it is not ended by an error, and asks for the same batch again."""

    batch_at: Callable[[int], Batch]
    place: int
    stride: int

    def __next__(self) -> Batch:
        batch = self.batch_at(self.place)
        self.place += self.stride
        return batch


class EndlessBatches(_Batches):
    """An endless iterator. A new loop goes on where the last one stopped, or at the variable `start_step`."""

    num_batches = None

    def __init__(self, open_reader: Callable[[], Reader], padding: Padding, start_step: Any) -> None:
        super().__init__(open_reader, padding)
        self._start = Start(start_step, self._reader.order)
        self._reached = 0
        # The place of `next` on this very object.
        self._own: int | None = None
        self._index_0 = self._epoch_start = self._start.first
        self._reader.prepare(self._start.first)

    def __iter__(self) -> Iterator[Batch]:
        self._own = None
        return _Cursor(self._give_out, self._start.place(self._reached), self._start.workers)

    def __next__(self) -> Batch:
        if self._own is None:
            self._own = self._start.place(self._reached)
        batch = self._give_out(self._own)
        self._own += self._start.workers
        return batch

    def _give_out(self, place: int) -> Batch:
        batch = self._at(place)
        self._reached = max(self._reached, place + self._start.workers)
        return batch

    def on_epoch_begin(self) -> None:
        """Keras calls this after it has restored a backup, and before a training step can count itself."""
        self._epoch_start = self._start.place(self._reached)

    def __getitem__(self, index: int) -> Batch:
        """For Keras, each of whose iterators counts from 0."""
        if index == 0:
            self._index_0 = self._epoch_start if self._start.follows else self._start.place(self._reached)
        return self._give_out(self._index_0 + index * self._start.workers)


class PassBatches(_Batches):
    """The batches of one pass. Reading them in order is fast."""

    def __len__(self) -> int:
        return self._reader.end or 0

    def __iter__(self) -> Iterator[Batch]:
        return map(self._at, range(len(self)))

    def __getitem__(self, index: int) -> Batch:
        return self._at(range(len(self))[index])


def _for_keras(batches: type) -> Any:
    """The class, which is a `PyDataset` too if the program has imported Keras.

    Keras also takes a generator, but it keeps two of its batches from before a backup is restored, and cannot
    validate on one twice. Importing Keras here would import TensorFlow.
    """
    keras = sys.modules.get("keras")
    return (
        _with_base(batches, keras.utils.PyDataset) if keras and hasattr(keras.utils, "PyDataset") else batches
    )


@functools.cache
def _with_base(batches: type, base: type) -> type:
    return type(batches.__name__, (batches, base), {"__doc__": batches.__doc__})
