"""Findings about the labels of each split, and their form as TFDV anomalies."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tensorflow_metadata.proto.v0 import anomalies_pb2

from tfx_balance import labels
from tfx_balance.arrays import Counts, Mask
from tfx_balance.planning.plan import LABELLED, UNLABELLED
from tfx_balance.reporting.names import Names, has_own_strata
from tfx_balance.reporting.samples import main_split
from tfx_balance.reporting.statistics import SplitStatistics
from tfx_balance.strata import NO_CLASS, Strata, StratumName
from tfx_balance.writing.outcome import Outcome

FEW_RECORDS = 10
MANY_REPEATS = 100
DRIFT = 0.15

# Shares differ if chance cannot explain it, and the difference is large in relative or absolute terms.
_STANDARD_ERRORS = 4
_SHARE_FACTOR = 1.5
_SHARE_POINTS = 0.05

# Empty combinations can number classes times values, which is far more than there are records.
_MOST_EMPTY_NAMED = 1_000
_MOST_SPLITS_NAMED = 3

_Info = anomalies_pb2.AnomalyInfo


class _Kind(NamedTuple):
    """`advice_if_cut` replaces `advice` where the run has cut new splits already."""

    title: str
    nearest_anomaly: int
    advice: str
    advice_if_cut: str | None = None


_KINDS = {
    "class_missing": _Kind(
        "Class missing from a split",
        _Info.FEATURE_TYPE_LOW_UNIQUE,
        "Cut stratified splits with split_ratios, or collect more records of the class.",
        "The class has too few records, groups or times to reach every split. Collect more, or cut fewer splits.",
    ),
    "bin_empty": _Kind(
        "Empty bin",
        _Info.FEATURE_TYPE_LOW_UNIQUE,
        "Balancing passes over an empty bin. Use fewer bins, or give edges that follow the data.",
    ),
    "class_too_small": _Kind(
        "Class too small to evaluate",
        _Info.FEATURE_TYPE_LOW_NUMBER_PRESENT,
        "Treat its scores as rough. Give this split a larger ratio, or evaluate over all folds with fold=(i, k).",
    ),
    "combination_empty": _Kind(
        "Label never seen with an attribute value",
        _Info.FEATURE_TYPE_LOW_UNIQUE,
        "Balancing cannot fill a combination that has no record. Collect some, or merge rare values upstream.",
    ),
    "combination_tiny": _Kind(
        "Label seldom seen with an attribute value",
        _Info.FEATURE_TYPE_LOW_NUMBER_PRESENT,
        "A few records stand for the whole combination. Merge rare values upstream, or use fewer attributes.",
    ),
    "many_repeats": _Kind(
        "Class repeated very many times",
        _Info.DATASET_HIGH_NUM_EXAMPLES,
        "A model can learn these records by heart. Augment them, or try Tempered(batch_size, 0.5).",
    ),
    "fewer_written": _Kind(
        "Largest classes written only in part",
        _Info.DATASET_LOW_NUM_EXAMPLES,
        "The pools keep every record, so balanced_input_fn draws from all of them. To have them all in the "
        "split's own files too, pass per_class=None or 'max'.",
    ),
    "unlabelled": _Kind(
        "Unlabelled records",
        _Info.FEATURE_TYPE_LOW_FRACTION_PRESENT,
        "Balanced splits and both input functions leave them out. Label them upstream if that is not intended.",
    ),
    "shares_differ": _Kind(
        "Class shares differ between splits",
        _Info.COMPARATOR_L_INFTY_HIGH,
        "Compare scores class by class. If the splits were meant to have the same mix, cut new ones with "
        "split_ratios.",
        "Compare scores class by class. Tiny classes, large groups or cuts by time can skew even new splits.",
    ),
    "identical_records": _Kind(
        "Identical records in two splits",
        _Info.UNKNOWN_TYPE,
        "Scores may be too good. Remove duplicates upstream, or cut new splits with split_ratios, which keeps "
        "them together unless separate_duplicates is set.",
    ),
    "past_cut": _Kind(
        "Records later than their split's end",
        _Info.UNKNOWN_TYPE,
        "A group goes by its earliest time, and previous keeps what it placed. If the model must see nothing "
        "from the next split's period, drop these records upstream.",
    ),
    "sample_drift": _Kind(
        "Kept records differ from their class",
        _Info.COMPARATOR_JENSEN_SHANNON_DIVERGENCE_HIGH,
        "Raise per_class, or keep every record with per_class='max' or None.",
    ),
}


@dataclasses.dataclass
class Finding:
    kind: str
    split: str
    title: str
    message: str
    advice: str
    labels: list[StratumName]


class _Fact(NamedTuple):
    """`total` is the number of names, where only the first ones are given."""

    kind: str
    text: str
    names: Sequence[StratumName] = ()
    total: int = 0


def by_class(strata: Strata, counts: Counts) -> Counts:
    """Adds up the counts of each class's strata."""
    class_of = np.asarray(strata.class_of, np.int64)
    totals = np.zeros(len(strata.labels), np.int64)
    np.add.at(totals, class_of[class_of != NO_CLASS], counts[class_of != NO_CLASS])
    return totals


class Finder:
    """Finds at most one finding of each kind in a split."""

    def __init__(self, outcome: Outcome, names: Names, statistics: Mapping[int, SplitStatistics]) -> None:
        self._outcome, self._names, self._statistics = outcome, names, statistics
        self._plan, self._strata = outcome.plan, outcome.plan.strata
        self._main = main_split(outcome.plan)
        self._classes = {"classes": "classes", "bins": "bins", "multi_label": "labels"}[self._strata.task]
        self._pools = "strata" if has_own_strata(self._strata) else self._classes
        # Each pair of splits is reported once, and on the side that is evaluated.
        self._shared: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for (split, other), count in sorted(outcome.shared_records.items()):
            if count and split != self._main and (other == self._main or other < split):
                self._shared[split][other] = count

    def find(self, split: int) -> list[Finding]:
        name = self._plan.splits[split]
        checks = (self._scarce, self._combinations, self._balancing, self._comparisons)
        findings = []
        for fact in itertools.chain.from_iterable(check(split, f"'{name}'") for check in checks):
            kind = _KINDS[fact.kind]
            names = labels.listed(fact.names, quote=self._names.quoted, total=fact.total)
            message = f"{fact.text}: {names}." if names else f"{fact.text}."
            advice = (self._outcome.units is not None and kind.advice_if_cut) or kind.advice
            findings.append(Finding(fact.kind, name, kind.title, message, advice, list(fact.names)))
        return findings

    def _scarce(self, split: int, name: str) -> Iterator[_Fact]:
        plan, task = self._plan, self._strata.task
        totals = plan.label_totals[split]
        if missing := self._labels(totals == 0):
            kind = "bin_empty" if task == "bins" else "class_missing"
            yield _Fact(kind, f"Split {name} has no record of these {self._classes}", missing)
        kept = totals if task == "multi_label" else by_class(self._strata, plan.kept[split, LABELLED])
        if split != self._main and (small := self._labels((kept > 0) & (kept < FEW_RECORDS))):
            text = f"Split {name} has fewer than {FEW_RECORDS} records of these {self._classes}"
            yield _Fact("class_too_small", text, small)
        if unlabelled := plan.natural[split, UNLABELLED]:
            records = plan.natural[split].sum()
            yield _Fact(
                "unlabelled", f"{unlabelled:,} of the {records:,} records in split {name} have no label"
            )

    def _combinations(self, split: int, name: str) -> Iterator[_Fact]:
        """A combination is a class of the split with attribute values that some record of any split has."""
        strata, natural = self._strata, self._plan.natural[split, LABELLED]
        if not strata.attributes:
            return
        of = f"of {labels.listed([strata.label_key, *strata.attributes])}"
        classes = [strata.labels[i] for i in np.flatnonzero(self._plan.label_totals[split])]
        values, present = dict.fromkeys(strata.values), set(self._strata_names(natural > 0))
        if count := len(classes) * len(values) - len(present):
            combinations = ((label, *each) for label in classes for each in values)
            empty = list(itertools.islice((c for c in combinations if c not in present), _MOST_EMPTY_NAMED))
            yield _Fact(
                "combination_empty", f"Split {name} has no record of these combinations {of}", empty, count
            )
        if tiny := self._strata_names((natural > 0) & (natural < FEW_RECORDS)):
            text = f"Split {name} has fewer than {FEW_RECORDS} records of these combinations {of}"
            yield _Fact("combination_tiny", text, tiny)

    def _balancing(self, split: int, name: str) -> Iterator[_Fact]:
        kept, written = self._plan.kept[split, LABELLED], self._plan.written[split, LABELLED]
        repeats = written / np.maximum(kept, 1)
        if many := self._strata_names(repeats >= MANY_REPEATS):
            most = np.ceil(repeats.max())
            text = f"Split {name} holds a record of these {self._pools} up to {most:,.0f} times"
            yield _Fact("many_repeats", text, many)
        if in_part := self._strata_names(written < kept):
            text = (
                f"To limit its growth, per_class='auto' wrote {written.max():,} records of each to split {name}, "
                f"where these {self._pools} have up to {kept.max():,}"
            )
            yield _Fact("fewer_written", text, in_part)
        drift = self._statistics[split].drift if split in self._statistics else {}
        if worst := {stratum: distance for stratum, distance in drift.items() if distance.value > DRIFT}:
            top = max(worst.values(), key=lambda distance: distance.value)
            text = (
                f"In split {name}, the kept records of these {self._pools} differ from all their records, most in "
                f"{labels.quoted(top.feature)} ({top.measure} {top.value:.2f})"
            )
            yield _Fact("sample_drift", text, [self._strata.names[stratum] for stratum in worst])

    def _comparisons(self, split: int, name: str) -> Iterator[_Fact]:
        plan, both = self._plan, [split, self._main]
        records = plan.natural[both, LABELLED].sum(axis=1)
        if differing := self._labels(_shares_differ(plan.label_totals[both], records)):
            text = (
                f"Before balancing, these {self._classes} have another share in split {name} "
                f"than in '{plan.splits[self._main]}'"
            )
            yield _Fact("shares_differ", text, differing)
        if shared := sorted(self._shared[split].items(), key=lambda item: -item[1]):
            (other, count), *rest = shared
            text = f"Split {name} shares {count:,} of its records with '{plan.splits[other]}'"
            text += "".join(f", {n:,} with '{plan.splits[s]}'" for s, n in rest[: _MOST_SPLITS_NAMED - 1])
            if len(shared) > _MOST_SPLITS_NAMED:
                text += f", and some with {len(shared) - _MOST_SPLITS_NAMED:,} more splits"
            yield _Fact("identical_records", text)
        if self._outcome.past_cut is not None and (late := self._outcome.past_cut[split]):
            yield _Fact("past_cut", f"{late:,} of the records in split {name} lie past its cut in time")

    def _labels(self, chosen: Mask) -> list[StratumName]:
        return [self._strata.labels[i] for i in np.flatnonzero(chosen).tolist()]

    def _strata_names(self, chosen: Mask) -> list[StratumName]:
        return [self._strata.names[i] for i in np.flatnonzero(chosen).tolist()]


def _shares_differ(counts: Counts, records: Counts) -> Mask:
    """By class, for the counts of two splits with this many records each."""
    if not records.all():
        return np.zeros(counts.shape[1], bool)
    shares, pooled = counts / records[:, None], counts.sum(axis=0) / records.sum()
    gap = np.abs(shares[0] - shares[1])
    beyond_chance = gap > _STANDARD_ERRORS * np.sqrt(pooled * (1 - pooled) * (1 / records).sum())
    large = (gap > _SHARE_POINTS) | (gap > (_SHARE_FACTOR - 1) * shares.min(axis=0))
    return np.asarray(beyond_chance & large)


def to_anomalies(findings: Sequence[Finding], label_key: str) -> anomalies_pb2.Anomalies:
    """TFDV keeps one entry for a feature, so each finding is one reason under the label's name."""
    anomalies = anomalies_pb2.Anomalies(anomaly_name_format=anomalies_pb2.Anomalies.SERIALIZED_PATH)
    if findings:
        info = anomalies.anomaly_info[label_key]
        info.path.step.append(label_key)
        info.severity = _Info.WARNING
        for finding in findings:
            info.reason.add(
                type=_KINDS[finding.kind].nearest_anomaly,
                short_description=finding.title,
                description=f"{finding.message} {finding.advice}",
            )
        info.short_description = "; ".join(finding.title for finding in findings)
        info.description = " ".join(reason.description for reason in info.reason)
    return anomalies
