"""Runs NumPy code inside tf.data, and stops it before Python shuts down.

Python kills a thread that runs its code during shutdown. If that is an iterator's prefetching thread, the
iterator's destructor waits for it forever. So at exit a flag stops new calls, and running ones may finish.
"""

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# A dataset that is sent to another process fails on something with this name, so the name says why.
ONLY_HERE = "tfx_balance_makes_batches_only_in_the_training_process"

# Covers a call that has passed the flag but not yet reached Python, or has left it but still holds the GIL.
_QUIET_SECONDS = 0.05

_calling_threads: set[int] = set()
os.register_at_fork(after_in_child=_calling_threads.clear)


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
    """The same elements, and an error once Python exits: a `cache` would keep an early end as the real one."""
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
