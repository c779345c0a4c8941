"""Findings about the labels of each split, and their form as TFDV anomalies."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from tensorflow_metadata.proto.v0 import anomalies_pb2

from tfx_balance import labels
from tfx_balance.arrays import Array
from tfx_balance.labels import Label
from tfx_balance.reporting.outcome import Outcome
from tfx_balance.reporting.statistics import SplitStatistics

FEW_TO_EVALUATE = 10
MANY_REPEATS = 100
DRIFT = 0.15

# Shares differ if chance cannot explain it, and the difference is large in relative or absolute terms.
_STANDARD_ERRORS = 4
_SHARE_FACTOR = 1.5
_SHARE_POINTS = 0.05

_Info = anomalies_pb2.AnomalyInfo

# By kind: a title, the nearest of TFDV's anomaly types, and what to do.
_KINDS = {
    "class_missing": (
        "Class missing from a split",
        _Info.FEATURE_TYPE_LOW_UNIQUE,
        "Cut stratified splits with split_ratios, or collect more records of the class.",
    ),
    "class_too_small": (
        "Class too small to evaluate",
        _Info.FEATURE_TYPE_LOW_NUMBER_PRESENT,
        "Treat its recall as rough. Give this split a larger ratio, or evaluate over all folds with fold=(i, k).",
    ),
    "many_repeats": (
        "Class repeated very many times",
        _Info.DATASET_HIGH_NUM_EXAMPLES,
        "A model can learn these records by heart. Augment them, or try Tempered(batch_size, 0.5).",
    ),
    "unlabelled": (
        "Unlabelled records",
        _Info.FEATURE_TYPE_LOW_FRACTION_PRESENT,
        "Balanced splits and both input functions leave them out. Label them upstream if that is not intended.",
    ),
    "shares_differ": (
        "Class shares differ between splits",
        _Info.COMPARATOR_L_INFTY_HIGH,
        "Use split_ratios, and scores by class. Tiny classes or large groups can skew even stratified splits.",
    ),
    "identical_records": (
        "Identical records in two splits",
        _Info.UNKNOWN_TYPE,
        "Scores may be too good. Remove duplicates upstream, or keep them together with group_key.",
    ),
    "sample_drift": (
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
    labels: list[Label]


def find(outcome: Outcome, split: int, statistics: SplitStatistics) -> list[Finding]:
    plan = outcome.plan
    findings = []
    for kind, positions, fact in _facts(outcome, split, statistics):
        title, _, advice = _KINDS[kind]
        concerned = [plan.labels[i] for i in positions]
        message = f"{fact}: {labels.listed(concerned)}." if concerned else f"{fact}."
        findings.append(Finding(kind, plan.splits[split], title, message, advice, concerned))
    return findings


def _facts(
    outcome: Outcome, split: int, statistics: SplitStatistics
) -> Iterator[tuple[str, Sequence[int], str]]:
    plan = outcome.plan
    name = plan.splits[split]
    natural, kept, written = (counts[split, :-1] for counts in (plan.natural, plan.kept, plan.written))
    main = plan.splits.index("train") if "train" in plan.splits else int(plan.natural.sum(axis=1).argmax())

    if missing := _where(natural == 0):
        yield "class_missing", missing, f"Split '{name}' has no record of these classes"
    if split != main and (small := _where((kept > 0) & (kept < FEW_TO_EVALUATE))):
        yield (
            "class_too_small",
            small,
            f"Split '{name}' has fewer than {FEW_TO_EVALUATE} records of these classes",
        )
    repeats = written / np.maximum(kept, 1)
    if many := _where(repeats >= MANY_REPEATS):
        yield (
            "many_repeats",
            many,
            f"Split '{name}' holds a record of these classes up to {np.ceil(repeats.max()):,.0f} times",
        )
    if unlabelled := plan.natural[split, -1]:
        yield (
            "unlabelled",
            [],
            f"{unlabelled:,} of the {plan.natural[split].sum():,} records in split '{name}' have no label",
        )
    if differing := _where(_shares_differ(natural, plan.natural[main, :-1])):
        yield (
            "shares_differ",
            differing,
            f"These classes have another share in split '{name}' than in '{plan.splits[main]}'",
        )
    # Each pair of splits is reported once, and on the side that is evaluated.
    others = [s for s in _where(outcome.shared_records[split]) if split != main and (s == main or s < split)]
    for other in others:
        count = outcome.shared_records[split, other]
        yield (
            "identical_records",
            [],
            f"Split '{name}' shares {count:,} of its records, byte for byte, with '{plan.splits[other]}'",
        )
    if worst := {c: found[0] for c, found in statistics.drift.items() if found and found[0].value > DRIFT}:
        top = max(worst.values(), key=lambda distance: distance.value)
        yield (
            "sample_drift",
            list(worst),
            (
                f"In split '{name}', the kept records of these classes differ from the whole class, most in "
                f"{labels.quoted(top.feature)} ({top.measure} {top.value:.2f})"
            ),
        )


def _where(condition: Array) -> list[int]:
    return [int(i) for i in np.flatnonzero(condition)]


def _shares_differ(a: Array, b: Array) -> Array:
    if not a.any() or not b.any():
        return np.zeros(len(a), bool)
    share_a, share_b, pooled = a / a.sum(), b / b.sum(), (a + b) / (a.sum() + b.sum())
    gap = np.abs(share_a - share_b)
    beyond_chance = gap > _STANDARD_ERRORS * np.sqrt(pooled * (1 - pooled) * (1 / a.sum() + 1 / b.sum()))
    large = (gap > _SHARE_POINTS) | (gap > (_SHARE_FACTOR - 1) * np.minimum(share_a, share_b))
    return np.asarray(beyond_chance & large)


def to_anomalies(findings: Sequence[Finding], label_key: str) -> anomalies_pb2.Anomalies:
    """TFDV keeps one entry for a feature, so each finding is one reason under the label's name."""
    anomalies = anomalies_pb2.Anomalies(anomaly_name_format=anomalies_pb2.Anomalies.SERIALIZED_PATH)
    if findings:
        info = anomalies.anomaly_info[label_key]
        info.path.step.append(label_key)
        info.severity = _Info.WARNING
        for finding in findings:
            description = f"{finding.message} {finding.advice}"
            info.reason.add(
                type=_KINDS[finding.kind][1], short_description=finding.title, description=description
            )
        info.short_description = "; ".join(dict.fromkeys(finding.title for finding in findings))
        info.description = " ".join(reason.description for reason in info.reason)
    return anomalies
