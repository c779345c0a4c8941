"""Builds the content of report.json. docs/report.md describes its fields."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfx_balance.arrays import Array
from tfx_balance.planning.samples import ALL_EXAMPLES
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting.findings import Finding
from tfx_balance.reporting.outcome import Outcome
from tfx_balance.reporting.statistics import SplitStatistics

_DIFFERING_FEATURES = 10


def build_report(
    outcome: Outcome, settings: Settings, statistics: Sequence[SplitStatistics], findings: Sequence[Finding]
) -> dict[str, Any]:
    plan = outcome.plan
    per_class = settings.per_class
    return {
        "label_key": settings.label_key,
        "per_class": {str(k): v for k, v in per_class.items()} if isinstance(per_class, dict) else per_class,
        "seed": settings.seed,
        "classes": plan.labels,
        "y": plan.y,
        "input_records": outcome.input_records,
        "splits": {name: _split(outcome, settings, s, statistics[s]) for s, name in enumerate(plan.splits)},
        "differing_features": _differing_features(
            outcome, statistics[int(plan.natural.sum(axis=1).argmax())]
        ),
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


def _split(outcome: Outcome, settings: Settings, split: int, statistics: SplitStatistics) -> dict[str, Any]:
    plan = outcome.plan
    natural, kept, written = (counts[split, :-1] for counts in (plan.natural, plan.kept, plan.written))
    by_class = {"natural": natural, "kept": kept, "not_sampled": natural - kept, "repeats": written - kept}
    slices = dict(statistics.sampled)
    in_all = slices.pop(ALL_EXAMPLES, None)
    return {
        "balanced": plan.splits[split] in settings.balance_splits,
        "records": int(plan.natural[split].sum()),
        **{name: int(by_class[name].sum()) for name in ("kept", "not_sampled", "repeats")},
        "unlabelled": int(plan.natural[split, -1]),
        "written": int(plan.written[split].sum()),
        "imbalance_before": _imbalance(natural),
        "imbalance_after": _imbalance(written),
        "by_class": {name: counts.tolist() for name, counts in {**by_class, "written": written}.items()},
        "statistics": in_all
        and {
            "all_examples": in_all,
            "slices": [{"label": plan.labels[c], "records": records} for c, records in slices.items()],
        },
    }


def _imbalance(counts: Array) -> float | None:
    """The largest class over the smallest that has records."""
    return float(counts.max() / counts[counts > 0].min()) if counts.any() else None


def _differing_features(outcome: Outcome, statistics: SplitStatistics) -> list[dict[str, Any]]:
    """Ranks features by the mean distance between a class and all examples."""
    by_feature: dict[tuple[str, str], dict[int, float]] = {}
    for position, distances in statistics.from_all.items():
        for feature, measure, value in distances:
            by_feature.setdefault((feature, measure), {})[position] = value
    rows: list[dict[str, Any]] = [
        {
            "feature": feature,
            "measure": measure,
            "mean": round(sum(values.values()) / len(values), 4),
            "largest": max(values.values()),
            "largest_in": outcome.plan.labels[max(values, key=values.__getitem__)],
        }
        for (feature, measure), values in by_feature.items()
    ]
    return sorted(rows, key=lambda row: (-row["mean"], row["feature"]))[:_DIFFERING_FEATURES]
