"""From the arguments of an input function to a reader."""

import dataclasses
from collections.abc import Mapping

from tfx_balance.artifact import manifest, pool_files
from tfx_balance.artifact.features import Feature
from tfx_balance.batching.order import Stream
from tfx_balance.batching.recipes import Recipe
from tfx_balance.errors import whole_number
from tfx_balance.limits import MAX_BATCH_SIZE
from tfx_balance.reading.columns import Columns
from tfx_balance.reading.orders import PassOrder
from tfx_balance.reading.reader import Reader
from tfx_balance.reading.sources import Sources
from tfx_balance.reading.targets import Targets


@dataclasses.dataclass(frozen=True)
class Request:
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

    def stream(self, sources: Sources, recipe: Recipe, seed: int, weights: str | None) -> Reader:
        stream = Stream(
            sources.contents, recipe, seed=seed, worker=self.worker, workers=self.workers, weights=weights
        )
        return Reader(sources, stream, self._columns(sources, stream.sets_y), self.memory_budget)

    def one_pass(self, sources: Sources, batch_size: int) -> Reader:
        batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        order = PassOrder(sources, batch_size, self.worker, self.workers)
        return Reader(sources, order, self._columns(sources, False), self.memory_budget, order.steps)

    def digest(self, sources: Sources, *arguments: object) -> str:
        """It differs wherever the batches may."""
        spans, y = [span.digest for span in sources.spans], pool_files.crc32c(sources.contents.y.tobytes())
        return manifest.digest([spans, y, repr(self), repr(arguments)])

    def _columns(self, sources: Sources, recipe_sets_y: bool) -> Columns:
        strata, targets = sources.contents.strata, None
        if strata.task != "classes" and not recipe_sets_y:
            targets = Targets(strata, sources.spans[0].manifest.target)
        bits = {
            name: max(span.manifest.bits.get(feature.value_key or name, 64) for span in sources.spans)
            for name, feature in self.features.items()
        }
        return Columns(self.features, targets, self.whole_record, bits)
