"""All that the readers know about Keras. It is never imported here, since that would import TensorFlow or JAX.

Two things rest on more than Keras's public API, and tests/reading/test_training.py fails when either moves: the
name of an optimizer's count of batches, and `_RecordingAssign`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfx_balance.errors import BalanceError

SHARD_BY_HAND = (
    "Make the Keras distribution with auto_shard_dataset=False, and give each process whole batches of its own, "
    "with worker and workers or an input_context."
)


def batch_counter(optimizer: Any) -> Any:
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


def reader_of(variable: Any) -> Callable[[], Any]:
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
