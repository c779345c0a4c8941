"""Compares a model with its baseline on the same records: by each class's recall, or by average precision.

Both follow one rule. A figure has regressed if it fell by more than its margin, which is the tolerance and so many
standard errors of the fall. The two models are paired record by record, so what both get wrong adds no noise.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tfx_balance import arrays, labels
from tfx_balance.arrays import Array, Floats, Indices, Mask
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label

# Probabilities are counted in this many bins for each unit of their logit, so memory does not grow with the records.
_BINS_PER_LOGIT = 64
_LARGEST_LOGIT = 100

Metrics = dict[str, float]


class Prediction(NamedTuple):
    """What a model says of one record: a score for each class or one probability, and perhaps the classes' labels."""

    scores: Array
    classes: Sequence[Label] | None = None


class _Kind(NamedTuple):
    """All that matters about a record."""

    label: Label
    # None unless the models have one output.
    positive: bool | None
    # By model, the bin of its probability, or else 1 if its highest score was for the label and 0 if not.
    outcomes: tuple[int, ...]


class Tally:
    """For each kind of record, their number, the sum of their weights and the sum of their squared weights."""

    def __init__(self) -> None:
        self._sums: dict[_Kind, Floats] = {}

    def add(self, label: Label, predictions: Sequence[Prediction], weight: float = 1) -> None:
        """The candidate's prediction comes first, and then the baseline's, if there is one."""
        if not 0 <= weight < math.inf:
            raise BalanceError(
                f"A record's weight must be a finite number that is not negative, not {weight}."
            )
        positive, outcomes = zip(*(_outcome(label, each) for each in predictions), strict=True)
        if positive[0] != positive[-1]:
            raise BalanceError(
                "The model and its baseline cannot be compared, since only one has a single output, or their "
                "positive classes differ. Run Evaluator once without baseline_model."
            )
        if weight:
            self._count(_Kind(label, positive[0], outcomes), np.array([1, weight, weight**2], float))

    def merge(self, other: "Tally") -> None:
        for kind, sums in other._sums.items():
            self._count(kind, sums)

    def _count(self, kind: _Kind, sums: Floats) -> None:
        self._sums[kind] = self._sums.get(kind, 0) + sums

    def metrics(self, models: int, tolerance: float, confidence: float) -> list[Metrics]:
        """By model. The candidate's "regressions" is NaN, which passes no threshold, if there is nothing to judge."""
        found: list[Metrics] = [{} for _ in range(models)]
        found[0]["regressions"] = math.nan
        if not self._sums:
            return found
        kinds = list(self._sums)
        records, weights, squares = np.array(list(self._sums.values())).T
        outcomes = np.array([kind.outcomes for kind in kinds]).T
        names, classes = np.unique([labels.display(kind.label) for kind in kinds], return_inverse=True)
        members = {str(names[number]): own for number, own in arrays.groups(classes)}
        for metrics in found:
            metrics |= {f"records/{name}": records[own].sum() for name, own in members.items()}

        # By figure, the standard error of the difference between the models.
        errors = {}
        if kinds[0].positive is None:
            for name, own in members.items():
                right, weight = outcomes[:, own], weights[own]
                for metrics, each in zip(found, right, strict=True):
                    recall = metrics[f"recall/{name}"] = np.average(each, weights=weight)
                    bounds = _interval(recall, weight.sum() ** 2 / squares[own].sum(), confidence)
                    metrics[f"recall/{name}/lower"], metrics[f"recall/{name}/upper"] = bounds
                    metrics["lowest_recall"] = min(recall, metrics.get("lowest_recall", 1))
                # As in McNemar's test, only the records that one model gets right and the other wrong count.
                errors[f"recall/{name}"] = math.sqrt(squares[own] @ (right[0] != right[-1])) / weight.sum()
        elif (positive := np.array([kind.positive for kind in kinds])).any():
            slopes = []
            for metrics, bins in zip(found, outcomes, strict=True):
                metrics["average_precision"], slope = _average_precision(positive, bins, weights)
                slopes.append(slope)
            errors["average_precision"] = math.sqrt(squares @ (slopes[0] - slopes[-1]) ** 2)
        else:
            found[0]["average_precision"] = math.nan
            return found

        candidate, baseline = found[0], found[-1]
        # The figures share the risk, so that a model with many classes is not blocked more often.
        z = special.ndtri(1 - (1 - confidence) / len(errors))
        margins = {name: tolerance + z * error for name, error in errors.items() if models > 1}
        candidate |= {f"{name}/margin": margin for name, margin in margins.items()}
        candidate["regressions"] = sum(baseline[name] - candidate[name] > margins[name] for name in margins)
        return found


def _outcome(label: Label, prediction: Prediction) -> tuple[bool | None, int]:
    """The `positive` of a record's kind, and this model's part of its `outcomes`."""
    scores, classes = prediction
    if np.isnan(scores).any():
        raise BalanceError("The model gave a score that is NaN, so it cannot be judged.")
    width = max(len(scores), 2)
    if classes is None or isinstance(classes[0], str) != isinstance(label, str):
        if isinstance(label, str):
            raise BalanceError(
                f"The label {labels.quoted(label)} is text, so the model's signature must also return "
                "'all_classes', the text label of each output. See docs/guides/serving.md."
            )
        classes = range(width)
    if len(classes) != width:
        raise BalanceError(
            f"The model tells {width:,} classes apart, but its 'all_classes' has {len(classes):,}."
        )
    if len(scores) > 1:
        return None, int(classes[int(scores.argmax())] == label)
    if label not in classes or not 0 <= scores[0] <= 1:
        raise BalanceError(
            f"One output must be the probability of {classes[1]!r} as against {classes[0]!r}, but it is "
            f"{scores[0]:g} for a record with the label {label!r}. Name the output of a sigmoid as prediction_key, "
            "and return 'all_classes' for other labels."
        )
    logit = min(max(special.logit(float(scores[0])), -_LARGEST_LOGIT), _LARGEST_LOGIT)
    return label == classes[1], round(logit * _BINS_PER_LOGIT)


def _interval(share: float, records: float, confidence: float) -> tuple[float, float]:
    """Clopper and Pearson's. With unequal weights, `records` is the number of equal ones that would be as precise."""
    hits, misses, tail = share * records, (1 - share) * records, (1 - confidence) / 2
    return (
        special.betaincinv(hits, misses + 1, tail) if hits > 0 else 0,
        special.betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1,
    )


def _average_precision(positive: Mask, bins: Indices, weights: Floats) -> tuple[Any, Floats]:
    """The figure, and for each kind of record how much one more unit of its weight would change it."""
    _, rank = np.unique(-bins, return_inverse=True)
    positives, flagged = np.bincount(rank, weights * positive), np.cumsum(np.bincount(rank, weights))
    precision = np.cumsum(positives) / flagged
    average = np.average(precision, weights=positives)

    def from_here_down(values: Floats) -> Floats:
        return np.cumsum(values[::-1])[::-1]

    # A record changes the precision at every positive that it outranks. A positive also adds a term of its own.
    of_negative = -from_here_down(positives * precision / flagged)
    of_positive = from_here_down(positives * (1 - precision) / flagged) + precision - average
    return average, np.where(positive, of_positive[rank], of_negative[rank]) / positives.sum()
