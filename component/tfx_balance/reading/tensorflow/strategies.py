"""What tf.distribute and Keras's distributions mean for a dataset: who reads which batches, and which stay whole."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfx_balance.batching import recipes
from tfx_balance.reading import keras_support
from tfx_balance.reading.tensorflow import internals

_WHOLE_BATCHES = (
    "Give each replica whole batches: strategy.distribute_datasets_from_function(lambda context: "
    "balanced_input_fn(..., input_context=context))."
)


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
        if (slices := keras_support.data_shard().slices) > 1:
            keras_support.check_not_shared(self._guard.workers)
            self._guard.check_slices(slices, keras_support.SHARD_BY_HAND)
        return super().rebatch(*arguments, **options)
