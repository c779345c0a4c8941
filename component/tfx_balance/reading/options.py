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
from tfx_balance.reading.reader import BatchGroup, Reader
from tfx_balance.reading.targets import Targets

# The column that holds each record's `weight_key`, whether or not that is among the chosen features.
_OWN_WEIGHT = "\0weight"


class _WeightingReader(Reader):
    """Multiplies the weights that its order gives by each record's own."""

    def group(self, batch_index: int) -> BatchGroup:
        group = super().group(batch_index)
        *lists, own = group.lists
        assert group.weights is not None and own.names == [_OWN_WEIGHT]
        # The records of a span without `weight_key` have no value, and weigh 1.
        group.weights[own.counts[:, 0] > 0] *= own.values
        return dataclasses.replace(group, lists=lists)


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
    weights: str | None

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
                f"The split {thinned[0].name!r} of {thinned[0].root} was thinned by keep, so plain metrics on it "
                "would not be those of the real world. Pass weights='natural', and weight the metrics, as with "
                "Keras's weighted_metrics. To read the records as they are, pass weights='none'."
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
        spans, y = [span.digest for span in splits.spans], pool_files.crc32c(splits.population.y.tobytes())
        return manifest.digest([spans, y, splits.population.natural, repr(self), repr(arguments)])

    def _reader(self, splits: PooledSplits, order: Stream | PassOrder, end: int | None) -> Reader:
        strata, targets, features = splits.population.strata, None, dict(self.features)
        if strata.task != "classes" and not order.sets_y:
            targets = Targets(strata, splits.spans[0].manifest.target)
        if wants_weights(self.weights) and (key := splits.weight_key):
            # No chosen feature has this form, so it is decoded into a set of lists of its own, the last.
            features[_OWN_WEIGHT] = Feature("sparse", splits.feature(key).type, most=1, value_key=key)
        bits = {
            name: max(span.manifest.bits.get(feature.value_key or name, 64) for span in splits.spans)
            for name, feature in features.items()
        }
        columns = ChosenColumns(features, targets, self.whole_record, bits)
        kind = _WeightingReader if _OWN_WEIGHT in features else Reader
        return kind(splits, order, columns, self.memory_budget, end)
