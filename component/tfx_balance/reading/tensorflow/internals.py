"""Everything that relies on how TensorFlow works inside, because it has no public hook for the job.

tests/reading/test_tensorflow_internals.py and test_reading_process.py fail when TensorFlow changes one of these.
"""

import atexit
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import map_op

from tfx_balance.arrays import Array

Dataset: TypeAlias = tf.data.Dataset

# TensorFlow uses a NumPy array's own memory for a tensor if it begins at a multiple of this.
_ALIGNMENT = 64

# A dataset that is sent to another process fails on something with this name, so the name says why.
ONLY_HERE = "tfx_balance_makes_batches_only_in_the_training_process"

# Covers a call that has passed the flag but not yet reached Python, or has left it but still holds the GIL.
_QUIET_SECONDS = 0.05

_calling_threads: set[int] = set()
os.register_at_fork(after_in_child=_calling_threads.clear)


def map_in_calling_thread(dataset: Dataset, function: Callable[..., Any]) -> Dataset:
    """`Dataset.map` hands every call to a pool of threads, which takes longer than making a small batch."""
    return map_op._MapDataset(
        dataset, without_autograph(function), use_inter_op_parallelism=False, preserve_cardinality=True
    )


def when_an_iterator_is_made(function: Callable[[], tf.Tensor], spec: tf.TensorSpec) -> Dataset:
    """A dataset of one element: what the function gives while `iter` runs, and not at the first `next`.

    The one function that tf.data calls while it makes an iterator is the `reader_func` of `Dataset.load`, so
    this loads a dataset that was saved in memory for no other purpose.
    """
    read = without_autograph(lambda _: Dataset.from_tensors(function()))
    return Dataset.load(_saved_dataset(), spec, reader_func=read)


@functools.cache
def _saved_dataset() -> str:
    path = f"ram://{ONLY_HERE}/start"
    Dataset.range(1).save(path)
    return path


class _Owner(bytearray):
    owned: object


def keeping_alive(owned: object) -> Array:
    """An array of one byte. Returned from a `tf.numpy_function`, it keeps the object alive as long as the tensor."""
    owner = _Owner(_ALIGNMENT)
    owner.owned = owned
    array = np.frombuffer(owner, np.uint8)
    return array[-array.ctypes.data % _ALIGNMENT :][:1]


class Wrapper(tf.data.Dataset):
    """The same elements as another dataset, in a class whose methods can be overridden."""

    def __init__(self, inner: Dataset) -> None:
        self._inner = inner
        super().__init__(inner._variant_tensor)

    def _inputs(self) -> list[Dataset]:
        return [self._inner]

    @property
    def element_spec(self) -> Any:
        return self._inner.element_spec


def replicas_of_calling_strategy() -> int:
    """Inside `cardinality`: into how many slices a strategy is about to cut each batch, or 1.

    A strategy tells a dataset nothing. But it first asks for the cardinality, from `DistributedDataset.build`.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (
            frame.f_code.co_name == "build"
            and type(caller := frame.f_locals.get("self")).__name__ == "DistributedDataset"
        ):
            return getattr(caller, "_num_replicas_in_sync", None) or 1
    return 1


def without_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Spares a function AutoGraph's rewriting, which takes longer than reading a first batch."""
    spared: Callable[..., Any] = tf.autograph.experimental.do_not_convert(function)
    return spared


def in_numpy(
    function: Callable[..., Any], specs: Sequence[tf.TensorSpec]
) -> Callable[..., tuple[tf.Tensor, ...]]:
    """The function as TensorFlow ops with these outputs. Use it on the elements of `until_exit`."""

    def tracked(*arguments: Any) -> Any:
        _calling_threads.add(threading.get_ident())
        try:
            return function(*arguments)
        finally:
            _calling_threads.discard(threading.get_ident())

    def call(*arguments: tf.Tensor) -> tuple[tf.Tensor, ...]:
        # Marked stateful, or tf.data would run a copy on every core, each with buffers of its own.
        results = tf.numpy_function(tracked, arguments, [spec.dtype for spec in specs], stateful=True)
        results = tf.nest.flatten(results)
        for result, spec in zip(results, specs, strict=True):
            result.set_shape(spec.shape)
        return tuple(results)

    return call


def until_exit(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same elements, and an error once Python exits: a `cache` would keep an early end as the real one.

    Python kills a thread that runs its code during shutdown. If that is an iterator's prefetching thread, the
    iterator's destructor waits for it forever. So at exit a flag stops new calls, and running ones may finish.
    """
    _stop_at_exit()
    stopped = dataset.take_while(
        without_autograph(lambda *_: ~tf.raw_ops.VarIsInitializedOp(resource=_exit_flag()))
    )
    return stopped.apply(tf.data.experimental.assert_cardinality(dataset.cardinality()))


def _exit_flag() -> tf.Tensor:
    """A variable that exists from the exit on. It goes by name, so no dataset or strategy has to hold it."""
    with tf.device("/CPU:0"):
        return tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name="tfx_balance_exit")


@functools.cache
def _stop_at_exit() -> None:
    atexit.register(_stop)


def _stop() -> None:
    with tf.device("/CPU:0"):
        tf.raw_ops.AssignVariableOp(resource=_exit_flag(), value=True)
    while True:
        idle = not _calling_threads
        time.sleep(_QUIET_SECONDS)
        if idle and not _calling_threads:
            return
