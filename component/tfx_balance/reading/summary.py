"""What a Trainer module needs to know about the classes."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from tfx_balance import labels as label_names
from tfx_balance.arrays import Floats
from tfx_balance.batching import label_columns, recipes
from tfx_balance.batching.population import LabelPairs, Population
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_OUTPUTS, MAX_START_STEP
from tfx_balance.reading import attribute_values
from tfx_balance.reading.pooled_splits import FilePattern, PooledSplits
from tfx_balance.reading.specs import FeatureSpec
from tfx_balance.strata import StratumName

_USE_WEIGHTS = "To restore the natural mix, read with weights='natural'."

Method = TypeVar("Method", bound=Callable[..., Any])


def _plain_python(method: Method) -> Method:
    """Keeps AutoGraph from rewriting all that a `tf.function` reaches through the method. It needs no TensorFlow."""
    method.autograph_info__ = None  # type: ignore[attr-defined]
    return method


class ClassSummary:
    """The classes and features of one or more splits. Make one with `ClassSummary.load`.

    Where shares change, `step` chooses those of one batch, counted over all workers. The default is the last.
    """

    def __init__(
        self, population: Population, splits: PooledSplits | None, pairs: LabelPairs | None = None
    ) -> None:
        self._population, self._strata, self._splits, self._given_pairs = (
            population,
            population.strata,
            splits,
            pairs,
        )

    @classmethod
    def load(cls, file_pattern: FilePattern) -> "ClassSummary":
        """Reads the summary of `fn_args.train_files` or the like. It reads no records."""
        splits = PooledSplits.open(file_pattern)
        return cls(splits.population, splits)

    @classmethod
    def from_labels(cls, labels: Any, *, multi_label: bool = False) -> "ClassSummary":
        """The summary of labels in memory, as `BalancedSampler` takes them. It knows no features."""
        labelled = label_columns.read(labels, multi_label)
        return cls(labelled.population, None, labelled.pairs)

    @property
    def classes(self) -> list[Label]:
        """The labels in order of y, including those that only other splits have. Bins count from 0."""
        return list(self._strata.labels)

    @property
    def y(self) -> dict[Label, int]:
        """What the model sees for each label or, with `multi_label`, its place in y."""
        return dict(zip(self.classes, self._strata.y, strict=True))

    @property
    def counts(self) -> dict[Label, int]:
        """The natural count of each label, before balancing."""
        return dict(zip(self.classes, self._population.label_totals.tolist(), strict=True))

    @property
    def strata(self) -> dict[StratumName, int]:
        """The natural count of each stratum, by the name that `Ratios` knows it by."""
        return dict(zip(self._strata.names, self._population.natural.tolist(), strict=True))

    @property
    def attributes(self) -> list[str]:
        """The features whose values follow the label in a stratum's name."""
        return list(self._strata.attributes)

    @property
    def edges(self) -> list[float]:
        """The rising edges of the bins, one more than there are bins. Empty without `bins`."""
        return list(self._strata.edges)

    @property
    def num_outputs(self) -> int:
        """The width of a model's last layer: the largest y plus 1, or 1 for a binned number."""
        return 1 if self._strata.task == "bins" else self._strata.y[-1] + 1

    @property
    def feature_spec(self) -> FeatureSpec:
        """The stored schema without the label, dense wherever a feature has one length."""
        return self.spec()

    @_plain_python
    def spec(self, names: Iterable[str] | None = None, *, fill_missing: bool = False) -> FeatureSpec:
        """The feature spec of these features, or of all.

        With `fill_missing`, a feature that is sometimes missing is dense, with 0 or "" in its place.
        """
        if self._splits is None:
            raise BalanceError("A summary of labels knows no features. Use ClassSummary.load on an artifact.")
        return self._splits.spec(names, fill_missing)

    def steps_per_epoch(self, batches: Recipe, *, seed: int = 0, workers: int = 1) -> int:
        """The fewest steps in which the workers together see every record of every drawn stratum.

        Where classes take turns, the last round's order counts, so pass the input function's `seed`.
        """
        return Stream(self._population, batches, seed=seed, workers=workers).steps_per_epoch()

    @_plain_python
    def shares(self, batches: Recipe, *, step: int | None = None) -> dict[Label, float]:
        """For each label, the share of the records in these batches that have it."""
        return dict(zip(self.classes, self._by_label(self._shares(batches, step)).tolist(), strict=True))

    @_plain_python
    def class_weights(self, batches: Recipe, *, step: int | None = None) -> dict[int, float]:
        """By y, for the drawn classes, the loss weights that give each the same say. All 1 for equal classes."""
        if self._strata.task != "classes":
            raise BalanceError(
                f"class_weights needs a y that is one class, which {self._strata.task} does not give. "
                f"{_USE_WEIGHTS} For weights of your own, `shares` has each label's share of the batches."
            )
        shares = self._by_label(self._shares(batches, step))
        drawn = np.flatnonzero(shares)
        return {self._strata.y[c]: float((1 / len(drawn)) / shares[c]) for c in drawn}

    @_plain_python
    def logit_offsets(
        self, batches: Recipe, *, step: int | None = None, attributes: Mapping[str, Any] | None = None
    ) -> Any:
        """By y, log(natural share) - log(share in these batches), as `num_outputs` float32 values.

        Add them to the logits of a model trained on these batches for real-world probabilities. A y that
        is never drawn gets 0, since the model has learned nothing about it that could be corrected. With
        `multi_label` the outputs are sigmoids, and each offset is a difference of log odds.

        Args:
            attributes: A dict with the values of the strata's attributes, such as a batch of features. The
                shares are then those among the records with the same values, and each record gets a row.
                Values that training never drew together get the offsets of all records. Tensors give a
                tensor, also in a serving signature. Where strata have no attributes, it is ignored.
        """
        if self._strata.task == "bins":
            raise BalanceError(f"With bins, y is a number, so there are no logits to correct. {_USE_WEIGHTS}")
        if self.num_outputs > MAX_OUTPUTS:
            raise BalanceError(
                f"The largest y is {self.num_outputs - 1:,}, and logit_offsets stops at {MAX_OUTPUTS:,} "
                "outputs. Give ClassBalancer classes=[...], so that y counts from 0."
            )
        shares, natural = self._shares(batches, step), self._population.natural
        in_batches, in_nature = self._by_label(shares), self._population.label_totals / natural.sum()
        overall = np.zeros(self.num_outputs, np.float32)
        overall[self._strata.y] = _log_ratio(in_nature, in_batches)
        if self._strata.task == "multi_label":
            # A label that is in all drawn records, but for rounding, has no odds to correct.
            uncertain = (in_batches > 0) & (in_batches < 1 - 1e-12)
            overall[self._strata.y] -= _log_ratio(1 - in_nature, 1 - in_batches)
            overall[self._strata.y] *= uncertain
        return self._by_attributes(shares, overall, attributes) if self._strata.attributes else overall

    @_plain_python
    def sigmoid_offset(
        self, batches: Recipe, *, step: int | None = None, attributes: Mapping[str, Any] | None = None
    ) -> Any:
        """What to add to the logit of one sigmoid output for y 0 and 1. Its last dimension is 1, like the logit's.

        The arguments are those of `logit_offsets`.
        """
        if self._strata.task != "classes" or self._strata.y != [0, 1]:
            raise BalanceError(
                f"sigmoid_offset is for two classes with y 0 and 1, but the labels are "
                f"{label_names.listed(self.classes)}, as {self._strata.task}. Use logit_offsets."
            )
        offsets = self.logit_offsets(batches, step=step, attributes=attributes)
        return offsets[..., 1:] - offsets[..., :1]

    def _by_attributes(self, shares: Floats, overall: Floats, features: Mapping[str, Any] | None) -> Any:
        strata, natural = self._strata, self._population.natural
        if features is None:
            raise BalanceError(
                f"The offsets depend on each record's {label_names.listed(strata.attributes)}. Pass "
                "attributes=features, a dict that has those values."
            )
        known = list(dict.fromkeys(strata.values[stratum] for stratum in np.flatnonzero(shares)))
        if (len(known) + 1) * len(overall) > MAX_OUTPUTS:
            raise BalanceError(
                f"{len(overall):,} outputs for {len(known):,} combinations of attributes are more than "
                f"{MAX_OUTPUTS:,} offsets. {_USE_WEIGHTS}"
            )
        number = {values: i for i, values in enumerate(known)}
        row = np.array([number.get(values, len(known)) for values in strata.values])
        table = np.zeros((len(known) + 1, len(overall)), np.float32)
        table[row, self._population.y] = _log_ratio(
            natural * np.bincount(row, shares)[row], shares * np.bincount(row, natural)[row]
        )
        table[-1] = overall
        return attribute_values.look_up(table, strata.attributes, known, features)

    def _shares(self, batches: Recipe, step: int | None) -> Floats:
        """By stratum."""
        drawn, schedule = recipes.resolve(batches, self._population)
        shares = np.zeros(len(self._strata))
        shares[drawn] = schedule.shares
        if step is not None:
            step = whole_number("step", step, 0, MAX_START_STEP)
            shares[drawn] = schedule.shares_at(step, np.arange(len(drawn)))
        return shares

    def _by_label(self, shares: Floats) -> Floats:
        if self._strata.task != "multi_label":
            return np.bincount(self._strata.class_of, shares, len(self._strata.labels))
        pairs = self._pairs
        of_pair = shares[pairs.strata] * pairs.counts / self._population.natural[pairs.strata]
        return np.bincount(pairs.classes, of_pair, len(self._strata.labels))

    @functools.cached_property
    def _pairs(self) -> LabelPairs:
        if self._splits is None:
            assert self._given_pairs is not None
            return self._given_pairs
        stored = self._splits.label_pairs()
        return LabelPairs(*(stored[name].astype(np.int64) for name in ("stratum", "class", "count")))


def _log_ratio(natural: Floats, drawn: Floats) -> Floats:
    """0 where either is 0."""
    both = (natural > 0) & (drawn > 0)
    return np.log(np.where(both, natural, 1)) - np.log(np.where(both, drawn, 1))
