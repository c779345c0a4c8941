"""From the arguments of an input function to a reader."""

import dataclasses
from collections.abc import Mapping

from tfx_balance.artifact import manifest, pool_files
from tfx_balance.artifact.features import Feature
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream
from tfx_balance.errors import whole_number
from tfx_balance.limits import MAX_BATCH_SIZE
from tfx_balance.reading.columns import Columns
from tfx_balance.reading.orders import PassOrder
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.reading.reader import Reader
from tfx_balance.reading.targets import Targets


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What to read. It is small, and holds none of the data.

    Attributes:
        features: Dense features and lists of the record's context.
        whole_record: The serialised records are wanted too, for features of other kinds.
    """

    features: Mapping[str, Feature]
    whole_record: bool
    memory_budget: float
    worker: int
    workers: int

    def stream(self, splits: PooledSplits, recipe: Recipe, seed: int, weights: str | None) -> Reader:
        stream = Stream(
            splits.population, recipe, seed=seed, worker=self.worker, workers=self.workers, weights=weights
        )
        return Reader(splits, stream, self._columns(splits, stream.sets_y), self.memory_budget)

    def one_pass(self, splits: PooledSplits, batch_size: int) -> Reader:
        batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        order = PassOrder(splits, batch_size, self.worker, self.workers)
        return Reader(splits, order, self._columns(splits, False), self.memory_budget, order.steps)

    def digest(self, splits: PooledSplits, *arguments: object) -> str:
        """It differs wherever the batches may."""
        spans, y = [span.digest for span in splits.spans], pool_files.crc32c(splits.population.y.tobytes())
        return manifest.digest([spans, y, repr(self), repr(arguments)])

    def _columns(self, splits: PooledSplits, recipe_sets_y: bool) -> Columns:
        strata, targets = splits.population.strata, None
        if strata.task != "classes" and not recipe_sets_y:
            targets = Targets(strata, splits.spans[0].manifest.target)
        bits = {
            name: max(span.manifest.bits.get(feature.value_key or name, 64) for span in splits.spans)
            for name, feature in self.features.items()
        }
        return Columns(self.features, targets, self.whole_record, bits)
