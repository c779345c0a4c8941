"""The shares of classes, and the measures of chance that the findings about them rest on."""

from typing import NamedTuple

import numpy as np
from scipy import special

from tfx_balance.arrays import Array, Counts, Floats, Indices
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.labels import Label
from tfx_balance.planning.plan import LABELLED, Plan
from tfx_balance.strata import NO_CLASS, Strata

_CONFIDENCE = 0.95

# The chance that any class at all is said to have changed, when two sets of records have the same true mix.
_FALSE_ALARMS = 0.001

# A gap this wide matters even to a class so large that its share cannot grow by a factor.
WIDE_GAP = 0.05


def by_class(strata: Strata, counts: Array) -> Array:
    """Adds up the counts of each class's strata."""
    class_of = np.asarray(strata.class_of, np.int64)
    totals = np.zeros(len(strata.labels), counts.dtype)
    np.add.at(totals, class_of[class_of != NO_CLASS], counts[class_of != NO_CLASS])
    return totals


def scored_records(plan: Plan, split: int) -> Counts:
    """By class, the records on which its recall is measured. For a sampled multi-label split, this is a lower bound."""
    kept, natural = plan.kept[split, LABELLED], plan.natural[split, LABELLED]
    return plan.label_totals[split] if np.array_equal(kept, natural) else by_class(plan.strata, kept)


def recall_margin(records: Counts) -> Floats:
    """Half the Clopper-Pearson interval around a recall of 50%, where it is widest. It is NaN for no records."""
    half = np.where(records > 0, records / 2, np.nan)
    return 0.5 - special.betaincinv(half, half + 1, (1 - _CONFIDENCE) / 2)


class Mix(NamedTuple):
    """The sums of the labelled records' weights and of their squares: by class, and in all.

    Without `weight_key`, each record weighs 1. With `multi_label`, the classes do not add up to the whole.
    """

    weights: Floats
    squares: Floats
    all_weight: float
    all_squares: float

    @classmethod
    def of(cls, plan: Plan, splits: int | slice = slice(None)) -> "Mix":
        """Before balancing, in one split or in all."""

        def chosen(weighted: Floats | None, counts: Counts) -> Floats:
            return np.atleast_2d((counts if weighted is None else weighted)[splits])

        return cls._summed(
            plan.strata,
            chosen(plan.label_weights, plan.label_totals),
            chosen(plan.natural_weight, plan.natural)[:, LABELLED],
            chosen(plan.squared_weight, plan.natural)[:, LABELLED],
        )

    @classmethod
    def stored(cls, manifest: Manifest) -> "Mix":
        splits = manifest.splits.values()
        return cls._summed(
            manifest.strata,
            np.array([split.label_weights or split.label_totals for split in splits]),
            np.array([split.natural_weight or split.natural for split in splits]),
            np.array([split.squared_weight or split.natural for split in splits]),
        )

    @classmethod
    def _summed(cls, strata: Strata, of_labels: Floats, of_strata: Floats, squares: Floats) -> "Mix":
        """Each array has a row for each split."""
        weights, squares, all_weight = (
            of_labels.sum(axis=0),
            squares.sum(axis=0, dtype=float),
            of_strata.sum(),
        )
        if strata.task == "multi_label":
            # Squares are known only by rarest label, so each label's weights are taken to be as uneven as all.
            of_classes = weights * (squares.sum() / (all_weight or 1))
        else:
            of_classes = by_class(strata, squares)
        return cls(weights, of_classes, float(all_weight), float(squares.sum()))

    @property
    def shares(self) -> Floats:
        return self.weights / (self.all_weight or 1)

    def take(self, classes: Indices) -> "Mix":
        """Only these classes, where -1 stands for one that has no record."""
        return self._replace(
            weights=np.append(self.weights, 0)[classes], squares=np.append(self.squares, 0)[classes]
        )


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
        ours, theirs = (
            {str(label): i for i, label in enumerate(run.strata.labels)} for run in (plan, previous)
        )
        labels = [*plan.strata.labels, *(label for label in previous.strata.labels if str(label) not in ours)]
        now, before = (np.array([each.get(str(label), -1) for label in labels]) for each in (ours, theirs))
        return cls(labels, Mix.of(plan).take(now), Mix.stored(previous).take(before))


def changed_shares(a: Mix, b: Mix, factor: float) -> Indices:
    """The classes whose shares differ beyond chance, and by `factor` or a wide gap. The largest factor is first."""
    if not (a.all_weight and b.all_weight):
        return np.empty(0, np.int64)
    low, high = np.minimum(a.shares, b.shares), np.maximum(a.shares, b.shares)
    large = np.flatnonzero((high > factor * low) | (high - low > WIDE_GAP))
    found = large[_p_values(a.take(large), b.take(large)) < _FALSE_ALARMS / len(low)]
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

    # The first row is of the class, and the second of all other records.
    weights, other_weights = (np.array([m.weights, m.all_weight - m.weights]) for m in (mix, other))
    squares, other_squares = (np.array([m.squares, m.all_squares - m.squares]) for m in (mix, other))
    # Records that are absent would have weighed what they do in the other data.
    absent = weights <= 0
    of_class, of_rest = np.where(absent, other_squares, squares) / np.where(absent, other_weights, weights)
    share = (mix.shares + other.shares) / 2
    return mix.all_weight / ((1 - share) * of_class + share * of_rest)
