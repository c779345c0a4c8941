"""What tf.distribute means for a stream: who reads which batches, and which batches must not be cut."""

import inspect
from typing import Any

import tensorflow as tf

from tfx_balance.batching import recipes
from tfx_balance.errors import BalanceError


def share_of(context: tf.distribute.InputContext | None) -> tuple[int, int, int]:
    """This worker's number, the number of workers, and the replicas that take their batches from each."""
    if context is None:
        return 0, 1, 1
    workers = context.num_input_pipelines
    return context.input_pipeline_id, workers, max(context.num_replicas_in_sync // workers, 1)


def whole_runs(dataset: tf.data.Dataset, recipe: recipes.Recipe, batch_size: int) -> tf.data.Dataset:
    """The same dataset, which refuses a strategy that would cut an episode or the run of a class."""
    runs = {_run(each, batch_size) for each in recipes.in_phases(recipe)} - {1}
    return _Uncut(dataset, recipe, batch_size, runs) if runs else dataset


def _run(recipe: recipes.Recipe, batch_size: int) -> int:
    if isinstance(recipe, recipes.Episodes):
        return batch_size
    return recipe.examples_per_class if isinstance(recipe, recipes.ClassBlocks) else 1


class _Uncut(tf.data.Dataset):
    """A strategy cuts each batch into equal slices, one for each replica, and tells the dataset nothing.

    But it first asks for the cardinality, and then the strategy's `DistributedDataset` is among the callers.
    """

    def __init__(
        self, inner: tf.data.Dataset, recipe: recipes.Recipe, batch_size: int, runs: set[int]
    ) -> None:
        self._inner, self._about = inner, (recipe, batch_size, runs)
        super().__init__(inner._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._inner]

    @property
    def element_spec(self) -> Any:
        return self._inner.element_spec

    def map(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return _Uncut(super().map(*arguments, **options), *self._about)

    def prefetch(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return _Uncut(super().prefetch(*arguments, **options), *self._about)

    def take(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return _Uncut(super().take(*arguments, **options), *self._about)

    def repeat(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return _Uncut(super().repeat(*arguments, **options), *self._about)

    def with_options(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return _Uncut(super().with_options(*arguments, **options), *self._about)

    def cardinality(self) -> tf.Tensor:
        (recipe, batch_size, runs), replicas = self._about, _replicas_of_caller()
        if any(batch_size % (replicas * run) for run in runs):
            raise BalanceError(
                f"The strategy would cut each batch of {recipe} into {replicas} slices, which breaks up "
                "records that belong together. Give each replica whole batches: "
                "strategy.distribute_datasets_from_function(lambda context: "
                "balanced_input_fn(..., input_context=context))."
            )
        return super().cardinality()


def _replicas_of_caller() -> int:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (
            frame.f_code.co_name == "build"
            and type(caller := frame.f_locals.get("self")).__name__ == "DistributedDataset"
        ):
            return getattr(caller, "_num_replicas_in_sync", None) or 1
    return 1
