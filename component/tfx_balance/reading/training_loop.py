"""What the readers know about the training loop: the step that it has reached, and how Keras shards its data.

Keras is never imported here, since that would import TensorFlow or JAX. Two things rest on more than its public API,
and tests/reading/test_training.py fails when either moves: the name of an optimizer's count of batches, and
`_RecordingAssign`.
"""

import contextlib
import copy
import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfx_balance.batching.stream import Stream
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.limits import MAX_START_STEP

SHARD_BY_HAND = (
    "Make the Keras distribution with auto_shard_dataset=False, and give each process whole batches of its own, "
    "with worker and workers or an input_context."
)


class Start:
    """Where in the stream a new iterator begins, as `start_step` says.

    A number gives the first iterator's batch, and each later iterator goes on where the last one stopped. A Keras
    optimizer, a variable or a function is read by every new iterator. It counts training steps, in each of which
    `replicas` of this worker's batches are used.

    Attributes:
        follows_variable: Whether it is read by every new iterator.
        first: The batch index that it gave at first.
    """

    def __init__(self, start_step: Any, stream: Stream, replicas: int = 1) -> None:
        self.workers, self._batches_a_step = stream.workers, stream.workers * replicas
        self._read = _step_reader(start_step)
        self.follows_variable = self._read is not None
        self.first = self.batch_index(0) if self.follows_variable else stream.first_batch(start_step)

    def batch_index(self, reached: int) -> int:
        """Where a new iterator begins, given how far the earlier ones came."""
        if self._read is None:
            return max(self.first, reached)
        step, each = np.asarray(self._read()).item(), self._batches_a_step
        if isinstance(step, float) and step >= 0 and math.isfinite(step):
            # After a change of workers, the step may be a fraction.
            return whole_number("start_step", round(step * each), 0, MAX_START_STEP)
        return whole_number("start_step", step, 0, MAX_START_STEP // each) * each

    def fixed_at(self, batch_index: int) -> "Start":
        """A start at this batch, which follows no variable."""
        fixed = copy.copy(self)
        fixed._read, fixed.follows_variable, fixed.first = None, False, batch_index
        return fixed


def _step_reader(start_step: Any) -> Callable[[], Any] | None:
    if hasattr(start_step, "apply_gradients") and hasattr(start_step, "iterations"):
        start_step = _batch_counter(start_step)
    if hasattr(start_step, "assign"):
        return _variable_reader(start_step)
    if hasattr(start_step, "shape") and not isinstance(start_step, numbers.Number | np.ndarray):
        raise BalanceError(
            "start_step is a tensor that cannot change, as optimizer.iterations is with gradient accumulation, so "
            "training would not go on from a checkpoint that is restored later. Pass the Keras optimizer itself, "
            "a variable or a function. For a fixed step, pass int(start_step)."
        )
    return start_step if callable(start_step) else None


def _batch_counter(optimizer: Any) -> Any:
    """The variable in which a Keras optimizer counts the batches that it has trained on."""
    keras = sys.modules.get("keras")
    if keras and isinstance(optimizer, getattr(keras.optimizers, "LossScaleOptimizer", ())):
        raise BalanceError(
            "With loss scaling, as under mixed_float16, Keras does not count the batches whose gradients "
            "overflowed, so resuming from the optimizer would repeat them. Count the epochs instead: "
            "start_step=lambda: epoch * steps_per_epoch, with the epoch from a callback's on_epoch_begin."
        )
    if hasattr(optimizer.iterations, "assign"):
        return optimizer.iterations
    # With gradient accumulation, `iterations` is computed from this variable, and counts updates of the weights.
    return next(variable for variable in optimizer.variables if variable.name == "iteration")


def _variable_reader(variable: Any) -> Callable[[], Any]:
    """A function that gives the present value of a Keras or TensorFlow variable."""
    if not type(getattr(variable, "value", None)).__module__.startswith("jax"):
        read: Callable[[], Any] = variable.numpy
        return read
    if not isinstance(variable.assign, _RecordingAssign):
        variable.assign = _RecordingAssign(variable)
    recording = variable.assign
    return lambda: recording.value


class _RecordingAssign:
    """Takes the place of the `assign` method of a Keras variable on JAX, and remembers the last value.

    There `fit` empties all variables before it asks for its first batch, so they cannot be read. But a restored
    backup assigns to them, and so does `fit` at the end of each epoch.
    """

    def __init__(self, variable: Any) -> None:
        self._assign, self.value = variable.assign, np.array(variable.value)

    def __call__(self, value: Any) -> Any:
        result = self._assign(value)
        # While JAX traces a training step, there is no value yet.
        with contextlib.suppress(TypeError):
            self.value = np.array(value)
        return result


class DataShard(NamedTuple):
    """Which slice of each batch Keras gives this process, and how many slices there are."""

    number: int
    slices: int


def data_shard() -> DataShard:
    """From Keras 3.16 on, a distribution over several processes shards the data that `fit` is given."""
    distributions = getattr(sys.modules.get("keras"), "distribution", None)
    distribution: Any = distributions and distributions.distribution()
    if hasattr(distribution, "num_data_shards") and distribution.auto_shard_dataset:
        return DataShard(distribution.data_shard_id, distribution.num_data_shards)
    return DataShard(0, 1)


def fixes_shapes(batches: object) -> bool:
    """Keras on TensorFlow gives all batches of a PyDataset each dimension in which the first two agree."""
    keras: Any = sys.modules.get("keras")
    is_dataset = isinstance(batches, getattr(getattr(keras, "utils", None), "PyDataset", ()))
    return is_dataset and keras.backend.backend() == "tensorflow"


def check_not_shared(workers: int) -> None:
    if workers > 1:
        raise BalanceError(
            f"These batches are already the share of one of {workers} workers, and Keras would shard them again "
            f"and lose records. {SHARD_BY_HAND}"
        )


def check_whole_batches(drop_remainder: bool) -> None:
    if not drop_remainder:
        raise BalanceError(
            "Keras cuts each batch into equal slices for its processes, which it cannot do with a short last "
            "batch. Pass drop_remainder=True to leave that batch out."
        )


def dataset_class(batches: type, follows_variable: bool = False) -> Any:
    """The class, with the base classes by which the loaded versions of Keras know how to read it.

    Keras 3 also takes a plain iterator, but it keeps two of its batches from before a backup is restored, and
    cannot validate on one twice. tf_keras keeps one such batch and has no endless kind of dataset, so where that
    batch may be stale, it gets a `Sequence`, whose `__len__` refuses with the way out.
    """
    keras, legacy = sys.modules.get("keras"), sys.modules.get("tf_keras")
    bases = [keras.utils.PyDataset] if keras and hasattr(keras.utils, "PyDataset") else []
    bases += [legacy.utils.Sequence] if legacy and follows_variable else []
    return _with_bases(batches, *bases) if bases else batches


@functools.cache
def _with_bases(batches: type, *bases: type) -> type:
    return type(batches.__name__, (batches, *bases), {"__doc__": batches.__doc__})
