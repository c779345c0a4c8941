"""Everything that relies on how TensorFlow works inside, because it has no public hook for the job.

tests/reading/test_tensorflow_internals.py has a test for each, which fails when TensorFlow changes it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import map_op

from tfx_balance.arrays import Array
from tfx_balance.reading.tensorflow.numpy_stages import ONLY_HERE, without_autograph

Dataset: TypeAlias = tf.data.Dataset

# TensorFlow uses a NumPy array's own memory for a tensor if it begins at a multiple of this.
_ALIGNMENT = 64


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
