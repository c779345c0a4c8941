"""Chooses a threshold that meets a target on new data, and not only on the records that chose it.

Each target is a share: of some records, enough must be hits. For precision, the hits are the positives among the
flagged records. For recall, they are the flagged among the positives. For `flagged`, they are the records that
are left alone. Thresholds are tested in a fixed order, so that trying many of them does not spoil the confidence.
"""

import bisect
import dataclasses
import numbers
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tfx_balance.arrays import Array, Floats, Indices, Mask
from tfx_balance.errors import BalanceError

# A refusal names the best target that can be promised, in steps of one in this many.
_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Threshold:
    """Flag the records with `score >= value`. The other fields are estimates, from the records that chose it."""

    value: float
    precision: float
    recall: float
    flagged: float


def choose_threshold(
    y: Any,
    scores: Any,
    *,
    precision: float | None = None,
    recall: float | None = None,
    flagged: float | None = None,
    weights: Any = None,
    groups: Any = None,
    confidence: float = 0.9,
) -> Threshold:
    """The threshold that meets one target on new data of the same source, and gives away least for that.

    Args:
        y: 1 or True for each positive record, and 0 or False for the others. The model must not have trained on them.
        scores: The model's probability or logit for each record. Higher means more likely positive.
        precision: At least this share of the flagged records must be positive.
        recall: At least this share of the positives must be flagged.
        flagged: At most this share of all records may be flagged.
        weights: How many real records each stands for, as `weights="natural"` gives for a thinned split.
        groups: Each record's user, patient or the like, where the records of one are not independent.
        confidence: The chance that the records are a sample whose threshold does meet the target.

    Raises:
        BalanceError: If the records can promise no such threshold. It says which target they can promise.
    """
    targets = {"precision": precision, "recall": recall, "flagged": flagged}
    given = {name: checked_share(name, value) for name, value in targets.items() if value is not None}
    if len(given) != 1:
        raise BalanceError(f"Give exactly one of precision, recall and flagged, not {len(given)}.")
    ((name, target),) = given.items()
    risk = 1 - checked_share("confidence", confidence)
    records = _ranked(y, scores, weights, groups)
    if name != "flagged" and not records.positive.any():
        raise BalanceError(f"A target for {name} needs positives, but no record has a y of 1 and a weight.")
    if name == "precision" and records.positive.all():
        raise BalanceError("A target for precision needs negatives, but no record has a y of 0 and a weight.")

    tests = _Tests(records, name, risk)
    count = tests.records_to_flag(1 - target if name == "flagged" else target)
    if count is None:
        raise BalanceError(
            f"{len(records.scores):,} records with {records.positive.sum():,} positives cannot promise "
            f"{name}={target:g} with confidence {confidence:g}. {tests.best_promise()}"
        )
    weight, found = records.weights, records.weights * records.positive
    return Threshold(
        value=float(records.scores[count - 1]),
        precision=float(found[:count].sum() / weight[:count].sum()),
        recall=float(found[:count].sum() / found.sum()) if found.any() else np.nan,
        flagged=float(weight[:count].sum() / weight.sum()),
    )


def checked_share(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and 0 < float(value) < 1:
        return float(value)
    raise BalanceError(f"{name} must be a number above 0 and below 1, not {value!r}.")


class _Records(NamedTuple):
    """The records that have any weight, from the highest score to the lowest. Groups count from 0."""

    positive: Mask
    scores: Floats
    weights: Floats
    groups: Indices


def _ranked(y: Any, scores: Any, weights: Any, groups: Any) -> _Records:
    y = _column("y", y)
    scores = _column("scores", scores, len(y))
    weights = np.ones(len(y)) if weights is None else _column("weights", weights, len(y))
    groups = np.arange(len(y)) if groups is None else _column("groups", groups, len(y))
    # A comparison with pandas' NA has no truth value, so objects are looked up instead.
    if not (set(y.tolist()) <= {0, 1} if y.dtype == object else ((y == 0) | (y == 1)).all()):
        raise BalanceError(
            "y must hold only 0 and 1, with none missing. For other labels, pass `labels == positive_label`."
        )
    scores, weights = _finite("scores", scores), _finite("weights", weights)
    if (weights < 0).any() or not weights.any():
        raise BalanceError("There must be a record with a weight above 0, and no weight may be negative.")
    if groups.dtype.kind not in "iu":
        # As text, values of any type can be sorted, and the records without a group make one group.
        groups = np.array([repr(group) for group in groups.tolist()])
    order = np.argsort(-scores, kind="stable")
    order = order[weights[order] > 0]
    _, numbered = np.unique(groups[order], return_inverse=True)
    return _Records(y[order] == 1, scores[order], weights[order] / weights.max(), numbered)


def _column(name: str, values: Any, length: int | None = None) -> Array:
    column = np.asarray(values)
    if column.ndim == 0 or column.size != len(column) or length not in (None, len(column)):
        raise BalanceError(
            f"{name} must have one value for each record{'' if length is None else f' of the {length:,} in y'}, "
            f"but has the shape {column.shape}. Of a model's several outputs, pass the positive class's column."
        )
    return column.ravel()


def _finite(name: str, column: Array) -> Floats:
    try:
        return np.asarray_chkfinite(column.astype(float))
    except (TypeError, ValueError):
        raise BalanceError(
            f"{name} must hold only finite numbers. Leave out the records without one."
        ) from None


class _Tests:
    """For each distinct score as the threshold, from the safest on, a test that the share of hits is high enough.

    With equal weights and no groups, it is the exact binomial test, which gives Clopper and Pearson's bound. Else
    the hits and the misses each count as so many equal records as would have their variance. So 3 misses that
    weigh 50 each count as 3, and not as 150, and so do 3 users with 50 misses each.
    """

    def __init__(self, records: _Records, target: str, risk: float) -> None:
        self._target, self._risk = target, risk
        weights, groups = records.weights, records.groups
        positives, nothing = weights * records.positive, np.zeros(len(weights))
        # What each record adds to the hits and to the misses: while it is not flagged, and once it is.
        by_target: dict[str, tuple[tuple[Floats, Floats], ...]] = {
            "precision": ((nothing, positives), (nothing, weights - positives)),
            "recall": ((nothing, positives), (positives, nothing)),
            "flagged": ((weights, nothing), (nothing, weights)),
        }
        hits, misses = by_target[target]

        # Records with equal scores are flagged together.
        last = np.flatnonzero(np.diff(records.scores, append=-np.inf))
        if target == "recall":
            # From the lowest score up. Only a positive's score is worth testing.
            last = last[np.diff(np.cumsum(records.positive)[last], prepend=0) > 0][::-1]
        self._counts = last + 1
        self._hits, self._misses = (
            np.maximum(before.sum() + np.cumsum(after - before)[last], 0) for before, after in (hits, misses)
        )
        of_hits, of_misses = _group_totals(*hits, groups), _group_totals(*misses, groups)
        self._hit_squares = _sum_of_products(of_hits, of_hits)[last]
        self._miss_squares = _sum_of_products(of_misses, of_misses)[last]
        self._products = _sum_of_products(of_hits, of_misses)[last]

        # The exact test allows for one more miss than it saw. Here that is a whole group, as heavy as the one that
        # a random real record is in. Without it, a thinned split would be trusted where it happens to lack negatives.
        could_miss = np.bincount(groups, sum(misses))
        self._unseen = np.average(could_miss, weights=could_miss)

    def records_to_flag(self, share: float) -> int | None:
        """At the last threshold that passes, or None if none does.

        This is the fallback procedure for ordered tests. Each start gets an equal part of the risk. A test that
        passes hands its part on to the next threshold, and one that fails loses it.
        """
        starts, passed, level = self._starts(share), None, 0.0
        for start, end in zip(starts, [*starts[1:], len(self._counts)], strict=False):
            level += self._risk / len(starts)
            stretch = np.arange(start, end)
            # The test is slow, so it is spared where the records themselves fall short.
            passes = self._hits[stretch] * (1 - share) >= self._misses[stretch] * share
            passes[passes] = self._p_values(share, stretch[passes]) <= level
            if run := int(np.append(passes, False).argmin()):
                passed = int(self._counts[stretch[run - 1]])
            if not passes.all():
                level = 0
        return passed

    def _starts(self, share: float) -> list[int]:
        """Where testing begins. Recall and `flagged` only get worse along the way, so one start is enough.

        Precision is hard to show among the very highest scores, which are few. So testing also begins afresh at a
        recall of 80%, 40%, 20% and so on, as long as those positives could pass if there were no false alarm.
        """
        if self._target != "precision":
            return [0]
        starts = np.unique(np.searchsorted(self._hits, 0.8 * self._hits[-1] / 2.0 ** np.arange(40)))
        return starts[self._p_values(share, starts, seen=0) <= self._risk].tolist()

    def _p_values(self, share: float, at: Indices, seen: int = 1) -> Floats:
        """The chance of so few misses, if the true share of hits were only `share`. `seen=0` supposes none."""
        hits, misses = self._hits[at], seen * self._misses[at] + self._unseen
        with np.errstate(divide="ignore", invalid="ignore"):
            hit_count = hits**2 / self._hit_squares[at]
            miss_count = misses**2 / (seen * self._miss_squares[at] + self._unseen**2)
            odds = share / (1 - share) * (misses / miss_count) / (hits / hit_count)
            # A group with both hits and misses moves both totals, and so moves their ratio less.
            apart = 1 / hit_count + 1 / miss_count
            gain = apart / (apart - 2 * seen * self._products[at] / (hits * misses))
            chance = special.betainc(gain * hit_count, gain * miss_count, odds / (1 + odds))
        return np.nan_to_num(chance, nan=1)

    def best_promise(self) -> str:
        best = bisect.bisect(range(1, _STEPS), False, key=lambda i: self.records_to_flag(i / _STEPS) is None)
        if not best:
            return f"They can promise no target for {self._target} at all. Give more records."
        value = (_STEPS - best if self._target == "flagged" else best) / _STEPS
        return f"They can promise {self._target}={value:g}. Ask for that, lower confidence, or give more records."


class _GroupTotals(NamedTuple):
    """By group, its total while nothing is flagged. By record, its group's just before and after it is flagged."""

    first: Floats
    before: Floats
    after: Floats


def _group_totals(unflagged: Floats, flagged: Floats, groups: Indices) -> _GroupTotals:
    first, change = np.bincount(groups, unflagged), flagged - unflagged
    by_group = np.bincount(groups, change)
    order = np.argsort(groups, kind="stable")
    after = (first + by_group - np.cumsum(by_group))[groups]
    after[order] += np.cumsum(change[order])
    return _GroupTotals(first, after - change, after)


def _sum_of_products(a: _GroupTotals, b: _GroupTotals) -> Floats:
    """Over the groups, after each record is flagged."""
    return np.maximum(a.first @ b.first + np.cumsum(a.after * b.after - a.before * b.before), 0)
