"""From the arguments of an input function to a reader."""

import dataclasses
from collections.abc import Mapping

from tfx_balance.artifact import manifest, pool_files
from tfx_balance.artifact.features import Feature
from tfx_balance.batching.passes import PassOrder
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream, wants_weights
from tfx_balance.errors import BalanceError
from tfx_balance.reading.columns import ChosenColumns
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.reading.reader import Reader
from tfx_balance.reading.targets import Targets


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What to read. It is small, and holds none of the data.

    Attributes:
        features: Dense features and lists of the record's context.
        whole_record: The serialised records are wanted too, for features of other kinds.
        cut_to: For some of the lists, how many of their first values are wanted.
        parsed_if_streamed: Those of `features` that the caller parses itself, unless the records stay in memory.
    """

    features: Mapping[str, Feature]
    whole_record: bool
    memory_budget: float
    worker: int
    workers: int
    weights: str | None
    cut_to: Mapping[str, int] = dataclasses.field(default_factory=dict)
    parsed_if_streamed: tuple[str, ...] = ()

    def stream(self, splits: PooledSplits, recipe: Recipe, seed: int) -> Reader:
        stream = Stream(
            splits.population,
            recipe,
            seed=seed,
            worker=self.worker,
            workers=self.workers,
            weights=self.weights,
        )
        return self._reader(splits, stream, None)

    def one_pass(self, splits: PooledSplits, batch_size: int, drop_remainder: bool) -> Reader:
        if self.weights is None and (thinned := [span for span in splits.spans if span.split.thinned]):
            raise BalanceError(
                f"The split {thinned[0].name!r} of {thinned[0].root} was thinned by keep or has a weight_key, so "
                "plain metrics on it would not be those of the real world. Pass weights='natural', and weight the "
                "metrics, as with Keras's weighted_metrics. To read the records as they are, pass weights='none'."
            )
        order = PassOrder(
            splits.population,
            batch_size,
            sum(file.record_bytes for span in splits.spans for file in span.split.pools),
            worker=self.worker,
            workers=self.workers,
            weights=self.weights,
            drop_remainder=drop_remainder,
        )
        return self._reader(splits, order, order.steps)

    def digest(self, splits: PooledSplits, *arguments: object) -> str:
        """It differs wherever the batches may."""
        y = pool_files.crc32c(splits.population.y.tobytes())
        return manifest.digest([splits.population.digest, y, repr(self), repr(arguments)])

    def _reader(self, splits: PooledSplits, order: Stream | PassOrder, end: int | None) -> Reader:
        strata, targets, weight = splits.population.strata, None, None
        if strata.task != "classes" and not order.sets_y:
            targets = Targets(strata, splits.spans[0].manifest.target)
        if wants_weights(self.weights) and (key := splits.weight_key):
            weight = key, splits.feature(key).type
        bits = {
            name: max(span.manifest.bits.get(feature.value_key or name, 64) for span in splits.spans)
            for name, feature in self.features.items()
        }
        columns = streamed = ChosenColumns(
            self.features, targets, self.whole_record, bits, self.cut_to, weight
        )
        if parsed := set(self.parsed_if_streamed):
            others = {name: feature for name, feature in self.features.items() if name not in parsed}
            streamed = ChosenColumns(others, targets, True, bits, self.cut_to, weight)
        return Reader(splits, order, columns, streamed, self.memory_budget, end)
