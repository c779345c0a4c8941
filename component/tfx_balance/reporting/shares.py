"""Each class's records and share, how far its recall may be off by chance, and whether its share has changed."""

from typing import NamedTuple

import numpy as np
from scipy import special

from tfx_balance.arrays import Counts, Floats, Indices
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.labels import Label
from tfx_balance.planning.plan import LABELLED, Plan
from tfx_balance.strata import NO_CLASS, Strata

CONFIDENCE = 0.95

# The most often that one comparison of two like sets of records names any class, however many there are.
_FALSE_ALARMS = 0.001

# A gap this wide matters even to a class so large that its share cannot grow by a factor.
_WIDE_GAP = 0.05


def by_class(strata: Strata, counts: Counts) -> Counts:
    """Adds up the counts of each class's strata."""
    class_of = np.asarray(strata.class_of, np.int64)
    totals = np.zeros(len(strata.labels), np.int64)
    np.add.at(totals, class_of[class_of != NO_CLASS], counts[class_of != NO_CLASS])
    return totals


def scored_records(plan: Plan, split: int) -> Counts:
    """By class, the records that its recall rests on. Of a sampled multi-label split, only the least is known."""
    kept, natural = plan.kept[split, LABELLED], plan.natural[split, LABELLED]
    return plan.label_totals[split] if np.array_equal(kept, natural) else by_class(plan.strata, kept)


def recall_margin(records: Counts) -> Floats:
    """Half the Clopper-Pearson interval around a recall of 50%, where it is widest. It is NaN for no records."""
    half = np.where(records > 0, records / 2, np.nan)
    return 0.5 - special.betaincinv(half, half + 1, (1 - CONFIDENCE) / 2)


class Mix(NamedTuple):
    """The labelled records of some data, and the sum of their weights: by class, and in all.

    With `multi_label`, the classes do not add up to the whole.
    """

    records: Counts
    weights: Floats
    all_records: int
    all_weight: float

    @classmethod
    def of(cls, plan: Plan, splits: int | slice = slice(None)) -> "Mix":
        """Before balancing, in one split or in all."""
        natural, weight = plan.natural, plan.natural if plan.natural_weight is None else plan.natural_weight
        weights = plan.label_totals if plan.label_weights is None else plan.label_weights
        return cls(
            np.atleast_2d(plan.label_totals[splits]).sum(axis=0),
            np.atleast_2d(weights[splits]).sum(axis=0),
            int(natural[splits, LABELLED].sum()),
            float(weight[splits, LABELLED].sum()),
        )

    @property
    def shares(self) -> Floats:
        return self.weights / (self.all_weight or 1)


class TwoRuns(NamedTuple):
    """The mix of this run and of the last, over this run's classes and then those that only the last had."""

    labels: list[Label]
    now: Mix
    before: Mix

    @classmethod
    def of(cls, plan: Plan, previous: Manifest | None) -> "TwoRuns | None":
        """None unless there is a last run whose classes mean the same."""

        def meaning(strata: Strata) -> tuple[object, ...]:
            return strata.label_key, strata.task, strata.edges

        if previous is None or meaning(previous.strata) != meaning(plan.strata):
            return None
        # Labels match by their text, since a column of numbers may have become one of strings.
        position = {str(label): i for i, label in enumerate(plan.strata.labels)}
        gone = [label for label in previous.strata.labels if str(label) not in position]
        at = [position.setdefault(str(label), len(position)) for label in previous.strata.labels]
        records, weights = np.zeros(len(position), np.int64), np.zeros(len(position))
        splits = previous.splits.values()
        for split in splits:
            records[at] += split.label_totals
            weights[at] += split.label_weights or split.label_totals
        all_records = sum(sum(split.natural) for split in splits)
        all_weight = sum(sum(split.natural_weight or split.natural) for split in splits)
        now, padding = Mix.of(plan), (0, len(gone))
        return cls(
            [*plan.strata.labels, *gone],
            now._replace(records=np.pad(now.records, padding), weights=np.pad(now.weights, padding)),
            Mix(records, weights, all_records, all_weight),
        )


def changed_shares(a: Mix, b: Mix, factor: float) -> Indices:
    """The classes whose shares differ beyond chance, and by `factor` or a wide gap. The largest factor is first."""
    if not (a.all_weight and b.all_weight):
        return np.empty(0, np.int64)
    low, high = np.minimum(a.shares, b.shares), np.maximum(a.shares, b.shares)
    large = np.flatnonzero((high > factor * low) | (high - low > _WIDE_GAP))
    a, b = (mix._replace(records=mix.records[large], weights=mix.weights[large]) for mix in (a, b))
    found = large[_p_values(a, b) < _FALSE_ALARMS / len(low)]
    return found[np.lexsort([-high[found], low[found] / high[found]])]


def _p_values(a: Mix, b: Mix) -> Floats:
    """If a class has one share in both, its records fall into them binomially, by their sizes."""
    size_a, size_b = _effective_size(a, b), _effective_size(b, a)
    # The test is sharper on whichever is rarer, the class or all the others.
    is_rare = a.shares + b.shares < 1
    in_a = size_a * np.where(is_rare, a.shares, 1 - a.shares)
    in_b = size_b * np.where(is_rare, b.shares, 1 - b.shares)
    expected = size_a / (size_a + size_b)
    return 2 * np.minimum(_at_most(in_a, in_b, expected), _at_most(in_b, in_a, 1 - expected))


def _at_most(successes: Floats, failures: Floats, chance: Floats) -> Floats:
    """The binomial's lower tail, also for counts that are not whole."""
    return np.where(failures > 0, special.betainc(failures, successes + 1, 1 - chance), 1)


def _effective_size(mix: Mix, other: Mix) -> Floats:
    """By class, how many unweighted records would give its share as precisely. Without weights, all of them."""

    def mean_weight(weights: Floats, records: Counts, other_weights: Floats, other_records: Counts) -> Floats:
        # Records that are absent would have weighed what they do in the other data.
        return np.where(
            weights > 0, weights / np.maximum(records, 1), other_weights / np.maximum(other_records, 1)
        )

    share = (mix.shares + other.shares) / 2
    of_class = mean_weight(mix.weights, mix.records, other.weights, other.records)
    of_rest = mean_weight(
        mix.all_weight - mix.weights,
        mix.all_records - mix.records,
        other.all_weight - other.weights,
        other.all_records - other.records,
    )
    return mix.all_weight / ((1 - share) * of_class + share * of_rest)
