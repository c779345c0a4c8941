"""What a Trainer module needs to know about the classes."""

import numpy as np

from tfx_balance.arrays import Array
from tfx_balance.batching import order, recipes
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_OUTPUTS, MAX_SEED
from tfx_balance.reading.sources import FilePattern, Sources
from tfx_balance.reading.specs import FeatureSpec


class ClassSummary:
    """The classes and features of one or more splits. Make one with `ClassSummary.load`."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    @classmethod
    def load(cls, file_pattern: FilePattern) -> "ClassSummary":
        """Reads the summary of `fn_args.train_files` or the like. It reads no records."""
        return cls(Sources.open(file_pattern))

    @property
    def classes(self) -> list[Label]:
        """The labels in order of y, including those that only other splits of the artifact have."""
        return list(self._sources.classes.labels)

    @property
    def y(self) -> dict[Label, int]:
        """What the model sees for each label."""
        return dict(zip(self.classes, self._sources.y.tolist(), strict=True))

    @property
    def counts(self) -> dict[Label, int]:
        """The natural count of each label, before balancing."""
        return dict(zip(self.classes, self._sources.classes.natural.tolist(), strict=True))

    @property
    def num_outputs(self) -> int:
        """The largest y plus 1: the width of a model's last layer."""
        return int(self._sources.y[-1]) + 1

    @property
    def feature_spec(self) -> FeatureSpec:
        """The stored schema without the label, dense wherever a feature has one length."""
        return self._sources.feature_spec()

    def steps_per_epoch(self, batches: recipes.Recipe, *, seed: int = 0) -> int:
        """The fewest steps in which every record of every drawn class has come once.

        Where classes take turns, the last round's order counts, so pass the input function's `seed`.
        """
        drawn, schedule = recipes.resolve(batches, self._sources.classes)
        key = order.stream_key(whole_number("seed", seed, 0, MAX_SEED), worker=0)
        return schedule.steps_to_draw(key, self._sources.classes.pool_sizes[drawn])

    def class_weights(self, batches: recipes.Recipe) -> dict[int, float]:
        """By y, for the drawn classes, the loss weights that give each the same say. All 1 for `Equal`."""
        drawn, schedule = recipes.resolve(batches, self._sources.classes)
        weights = (1 / len(drawn)) / schedule.shares
        return dict(zip(self._sources.y[drawn].tolist(), weights.tolist(), strict=True))

    def logit_offsets(self, batches: recipes.Recipe) -> Array:
        """By y, log(natural share) - log(share in these batches), as `num_outputs` float32 values.

        Add them to the logits of a model trained on these batches for real-world probabilities. A y that
        is never drawn gets 0, since the model has learned nothing about it that could be corrected.
        """
        if self.num_outputs > MAX_OUTPUTS:
            raise BalanceError(
                f"The largest y is {self.num_outputs - 1:,}, and logit_offsets stops at {MAX_OUTPUTS:,} "
                "outputs. Give ClassBalancer classes=[...], so that y counts from 0."
            )
        drawn, schedule = recipes.resolve(batches, self._sources.classes)
        natural = self._sources.classes.natural
        offsets = np.zeros(self.num_outputs, np.float32)
        offsets[self._sources.y[drawn]] = np.log(natural[drawn] / natural.sum()) - np.log(schedule.shares)
        return offsets
