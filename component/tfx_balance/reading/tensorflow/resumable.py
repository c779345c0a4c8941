"""tf.data datasets over a NumPy function from a place to the batches there.

The place is the only state, and tf.data holds it, so an iterator can be saved in a `tf.train.Checkpoint`.
"""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import map_op

from tfx_balance.arrays import Array
from tfx_balance.errors import BalanceError
from tfx_balance.reading.start import Start
from tfx_balance.reading.tensorflow.numpy_stages import in_numpy, until_exit, untouched

Dataset: TypeAlias = tf.data.Dataset

_PLACE = tf.TensorSpec([], tf.int64)
_GO_ON = -1

# A dataset that is sent to another process fails on something with this name, so the name says why.
_ONLY_HERE = "tfx_balance_makes_batches_only_in_the_training_process"
_FINISHED_AT_ONCE = 4


def _as_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


@dataclasses.dataclass(frozen=True)
class Stages:
    """How batches are made. Several are read at a time, since a call into Python costs more than a small batch.

    Attributes:
        read: From a place to arrays for one or more steps, with the steps as the first array's first
            dimension. TensorFlow keeps this function for ever, so it must not hold on to much.
        specs: Of those arrays.
        identity: Differs wherever the batches may. `snapshot` knows a dataset by its graph, in which all
            Python functions look alike.
        by_step: From the arrays, as tensors, to a tuple whose parts all have the steps as their first dimension.
        finish: From one step of those parts to the batch.
        costly_finish: Whether `finish` should run ahead, in parallel.
    """

    read: Callable[[int], Sequence[Array]]
    specs: Sequence[tf.TensorSpec]
    identity: str
    by_step: Callable[..., tuple[Any, ...]] = _as_tuple
    finish: Callable[..., Any] = _as_tuple
    costly_finish: bool = False


def endless(stages: Stages, start: Start) -> Dataset:
    """Each new iterator begins at `start`'s variable or, without one, after the last batch that was given out."""
    if not tf.executing_eagerly():
        raise BalanceError(
            "Balanced batches are made in the training process, so their dataset cannot be built inside a "
            "tf.function, as ParameterServerStrategy does for its workers. Build it outside. For several machines, "
            "use MultiWorkerMirroredStrategy, or read the balanced Split-*/ files with tf.data."
        )
    reached = _Reached(start.first)
    if start.follows:
        place = in_numpy(lambda so_far: [np.int64(start.place(so_far))], [_PLACE])
        first = _when_an_iterator_is_made(lambda: place(reached.read())[0])
    else:
        first = Dataset.from_tensors(0).map(untouched(lambda _: reached.read()))
    return _batches(_groups(stages, first, start.workers), stages, reached.advance)


def finite(stages: Stages, steps: int) -> Dataset:
    """Each iterator gives the places from 0 to `steps` - 1."""
    nothing = [np.empty([0] + [n or 0 for n in s.shape[1:]], s.dtype.as_numpy_dtype) for s in stages.specs]
    ending = dataclasses.replace(stages, read=lambda place: stages.read(place) if place < steps else nothing)
    groups = _groups(ending, Dataset.from_tensors(tf.constant(0, tf.int64)), 1)
    groups = groups.take_while(untouched(lambda places, *_: tf.size(places) > 0))
    return _batches(groups, stages, None).apply(tf.data.experimental.assert_cardinality(steps))


def _groups(stages: Stages, first: Dataset, stride: int) -> Dataset:
    """The arrays for some steps at a time, after an array of the place that follows each of those steps."""
    read = stages.read

    def read_with_places(place: int, _identity: bytes) -> list[Array]:
        arrays = read(int(place))
        places = place + stride * np.arange(len(arrays[0]) + 1)
        return [places[-1], places[1:], *arrays]

    read_in_graph = in_numpy(read_with_places, [_PLACE, tf.TensorSpec([None], tf.int64), *stages.specs])

    def step(place: tf.Tensor, asked: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        following, *group = read_in_graph(
            tf.where(asked == _GO_ON, place, asked), tf.constant(stages.identity)
        )
        return following, tuple(group)

    go_on = tf.constant(_GO_ON, tf.int64)
    return until_exit(first.concatenate(Dataset.from_tensors(go_on).repeat())).scan(go_on, untouched(step))


def _batches(groups: Dataset, stages: Stages, note: Callable[[tf.Tensor], Any] | None) -> Dataset:
    if stages.by_step is not _as_tuple:
        groups = groups.map(untouched(lambda places, *arrays: (places, *stages.by_step(*arrays))))
    steps, finish = groups.prefetch(2).unbatch(), stages.finish
    if stages.costly_finish:
        ahead = untouched(lambda place, *parts: (place, stages.finish(*parts)))
        steps, finish = steps.map(ahead, _FINISHED_AT_ONCE), lambda batch: batch

    def give_out(place: tf.Tensor, *parts: Any) -> Any:
        if note:
            note(place)
        return finish(*parts)

    options = tf.data.Options()
    # tf.data would add a last prefetch, which ignores the budget, and takes batches that nobody gets.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    # `Dataset.map` hands every call to a pool of threads, which takes longer than making a small batch.
    given = map_op._MapDataset(
        steps, untouched(give_out), use_inter_op_parallelism=False, preserve_cardinality=True
    )
    return given.with_options(options)


class _Reached:
    """The furthest place that any iterator of a dataset has come to.

    It is a variable that goes by name, so a strategy neither mirrors it nor loses it in copying the dataset.
    """

    def __init__(self, place: int) -> None:
        self._name = f"{_ONLY_HERE}_{uuid.uuid4().hex}"
        with tf.device("/CPU:0"):
            tf.raw_ops.AssignVariableOp(resource=self._handle(), value=tf.constant([place], tf.int64))

    def _handle(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[1], shared_name=self._name)

    def read(self) -> tf.Tensor:
        return tf.raw_ops.ResourceGather(resource=self._handle(), indices=0, dtype=tf.int64)

    def advance(self, place: tf.Tensor) -> None:
        tf.raw_ops.ResourceScatterMax(resource=self._handle(), indices=0, updates=place)


def _when_an_iterator_is_made(place: Callable[[], tf.Tensor]) -> Dataset:
    """One element: what the function gives while `iter` runs.

    The first `next` is too late. A training step may count itself before it has its batch, since neither
    depends on the other. The one function that tf.data calls while it makes an iterator is the
    `reader_func` of `Dataset.load`, so this loads a stub.
    """
    return Dataset.load(_stub(), _PLACE, reader_func=untouched(lambda _: Dataset.from_tensors(place())))


@functools.cache
def _stub() -> str:
    path = f"ram://{_ONLY_HERE}/stub"
    Dataset.range(1).save(path)
    return path
