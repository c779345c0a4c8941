"""tf.data datasets over a NumPy function from a batch index to the batches there, and what strategies may do to them.

The index is the only state, and tf.data holds it, so an iterator can be saved in a `tf.train.Checkpoint`.
"""

import dataclasses
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_balance.arrays import Array
from tfx_balance.batching import recipes
from tfx_balance.errors import BalanceError
from tfx_balance.reading import training_loop
from tfx_balance.reading.tensorflow import internals
from tfx_balance.reading.tensorflow.internals import (
    ONLY_HERE,
    Dataset,
    in_numpy,
    until_exit,
    without_autograph,
)
from tfx_balance.reading.training_loop import Start

_INDEX = tf.TensorSpec([], tf.int64)
# In place of a batch index: go on after the batches that were read last.
_GO_ON = -1
_FINISHED_AT_ONCE = 4

_WHOLE_BATCHES = (
    "Give each replica whole batches: strategy.distribute_datasets_from_function(lambda context: "
    "balanced_input_fn(..., input_context=context))."
)


def _as_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


@dataclasses.dataclass(frozen=True)
class Stages:
    """How batches are made. Several are read at a time, since a call into Python costs more than a small batch.

    Attributes:
        source: Gives what the batches are read from.
        read: From that and a batch index to arrays for one or more steps, with the steps as the first array's
            first dimension. TensorFlow keeps both functions for ever, so they must not hold on to much.
        specs: Of those arrays.
        identity: Differs wherever the batches may. `snapshot` knows a dataset by its graph, in which all
            Python functions look alike.
        by_step: From the arrays, as tensors, to a tuple whose parts all have the steps as their first dimension.
        finish: From one step of those parts to the batch.
        costly_finish: Whether `finish` should run ahead, in parallel.
    """

    source: Callable[[], Any]
    read: Callable[[Any, int], Sequence[Array]]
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
    progress = _Progress(start.first)
    if start.follows_variable:
        # The first `next` is too late to read the variable: a training step may count itself before it has its
        # batch, since neither depends on the other.
        index = in_numpy(lambda reached: [np.int64(start.batch_index(reached))], [_INDEX])
        first = internals.when_an_iterator_is_made(lambda: index(progress.read())[0], _INDEX)
    else:
        first = Dataset.from_tensors(0).map(without_autograph(lambda _: progress.read()))
    return _batches(_gathered(stages, first, start.workers), stages, progress)


def finite(stages: Stages, steps: int) -> Dataset:
    """Each iterator gives the batches from 0 to `steps` - 1."""
    nothing = [np.empty([0] + [n or 0 for n in s.shape[1:]], s.dtype.as_numpy_dtype) for s in stages.specs]
    read = stages.read
    ending = dataclasses.replace(stages, read=lambda source, i: read(source, i) if i < steps else nothing)
    gathered = _gathered(ending, Dataset.from_tensors(tf.constant(0, tf.int64)), 1)
    gathered = gathered.take_while(without_autograph(lambda following, *_: tf.size(following) > 0))
    options = tf.data.Options()
    # At the end of a pass, tf.data often waits for its tuning thread to wake, which can take as long as the pass.
    options.autotune.enabled = False
    return (
        _batches(gathered, stages, None)
        .apply(tf.data.experimental.assert_cardinality(steps))
        .with_options(options)
    )


def _gathered(stages: Stages, first: Dataset, stride: int) -> Dataset:
    """The arrays for some steps at a time, after an array of the batch index that follows each of those steps."""
    get_source, read = stages.source, stages.read

    def read_steps(batch_index: int, _identity: bytes) -> list[Array]:
        source = get_source()
        arrays = read(source, int(batch_index))
        indices = batch_index + stride * np.arange(len(arrays[0]) + 1)
        return [indices[-1], internals.keeping_alive(source), indices[1:], *arrays]

    own_specs = [_INDEX, tf.TensorSpec([1], tf.uint8), tf.TensorSpec([None], tf.int64)]
    read_in_graph = in_numpy(read_steps, [*own_specs, *stages.specs])

    def step(state: tuple[tf.Tensor, tf.Tensor], asked: tf.Tensor) -> tuple[Any, tuple[tf.Tensor, ...]]:
        batch_index = tf.where(asked == _GO_ON, state[0], asked)
        following, keeps_source, *arrays = read_in_graph(batch_index, tf.constant(stages.identity))
        return (following, keeps_source), tuple(arrays)

    go_on = tf.constant(_GO_ON, tf.int64)
    asked = until_exit(first.concatenate(Dataset.from_tensors(go_on).repeat()))
    return asked.scan((go_on, tf.zeros([1], tf.uint8)), without_autograph(step))


def _batches(gathered: Dataset, stages: Stages, progress: "_Progress | None") -> Dataset:
    if stages.by_step is not _as_tuple:
        gathered = gathered.map(
            without_autograph(lambda following, *arrays: (following, *stages.by_step(*arrays)))
        )
    steps, finish = gathered.prefetch(2).unbatch(), stages.finish
    if stages.costly_finish:
        ahead = without_autograph(lambda following, *parts: (following, stages.finish(*parts)))
        steps, finish = steps.map(ahead, _FINISHED_AT_ONCE), lambda batch: batch

    def give_out(following: tf.Tensor, *parts: Any) -> Any:
        if progress:
            progress.advance(following)
        return finish(*parts)

    options = tf.data.Options()
    # tf.data would add a last prefetch, which ignores the budget, and takes batches that nobody gets.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return internals.map_in_calling_thread(steps, give_out).with_options(options)


class _Progress:
    """The furthest batch index that any iterator of a dataset has come to.

    It is a variable that goes by name, so a strategy neither mirrors it nor loses it in copying the dataset.
    """

    def __init__(self, batch_index: int) -> None:
        self._name = f"{ONLY_HERE}_{uuid.uuid4().hex}"
        with tf.device("/CPU:0"):
            tf.raw_ops.AssignVariableOp(resource=self._handle(), value=tf.constant([batch_index], tf.int64))

    def _handle(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[1], shared_name=self._name)

    def read(self) -> tf.Tensor:
        return tf.raw_ops.ResourceGather(resource=self._handle(), indices=0, dtype=tf.int64)

    def advance(self, batch_index: tf.Tensor) -> None:
        tf.raw_ops.ResourceScatterMax(resource=self._handle(), indices=0, updates=batch_index)


def share_of(context: tf.distribute.InputContext | None) -> tuple[int, int, int]:
    """This worker's number, the number of workers, and the replicas that take their batches from each."""
    if context is None:
        return 0, 1, 1
    workers = context.num_input_pipelines
    return context.input_pipeline_id, workers, max(context.num_replicas_in_sync // workers, 1)


@dataclasses.dataclass(frozen=True)
class Guard:
    """Refuses to let a framework break up an episode or the run of a class, or shard a worker's share again."""

    batch_size: int
    workers: int
    recipe: recipes.Recipe | None = None

    def on(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        has_runs = self.recipe is not None and recipes.run_length(self.recipe, self.batch_size) > 1
        return _GuardedDataset(dataset, self) if has_runs or self.workers > 1 else dataset

    def check_slices(self, slices: int, way_out: str) -> None:
        if self.recipe is not None:
            recipes.check_slices(self.recipe, self.batch_size, slices, way_out)


class _GuardedDataset(internals.Wrapper):
    """It hands its guard on to the stages that leave batches as they are."""

    def __init__(self, inner: tf.data.Dataset, guard: Guard) -> None:
        self._guard = guard
        super().__init__(inner)

    def map(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return self._guard.on(super().map(*arguments, **options))

    def prefetch(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return self._guard.on(super().prefetch(*arguments, **options))

    def take(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return self._guard.on(super().take(*arguments, **options))

    def repeat(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return self._guard.on(super().repeat(*arguments, **options))

    def with_options(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return self._guard.on(super().with_options(*arguments, **options))

    def cardinality(self) -> tf.Tensor:
        self._guard.check_slices(internals.replicas_of_calling_strategy(), _WHOLE_BATCHES)
        return super().cardinality()

    def rebatch(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        """Keras cuts batches into slices with this."""
        if (slices := training_loop.data_shard().slices) > 1:
            training_loop.check_not_shared(self._guard.workers)
            self._guard.check_slices(slices, training_loop.SHARD_BY_HAND)
        return super().rebatch(*arguments, **options)
