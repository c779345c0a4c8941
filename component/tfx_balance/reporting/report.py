"""Builds the content of report.json. docs/report.md describes its fields."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfx_balance.arrays import Counts
from tfx_balance.planning.plan import LABELLED, UNLABELLED
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting.findings import Finding, by_class
from tfx_balance.reporting.names import has_own_strata, to_json
from tfx_balance.reporting.statistics import SplitStatistics
from tfx_balance.strata import Strata
from tfx_balance.writing.outcome import Outcome

_DIFFERING_FEATURES = 10
_SPLITS_FOR_EACH_KIND = 5


class ListedFindings:
    """The findings of each kind in the first few splits that have it. The others are only counted."""

    def __init__(self) -> None:
        self.listed: list[Finding] = []
        self.by_kind: collections.Counter[str] = collections.Counter()
        self.by_split: collections.Counter[str] = collections.Counter()

    def add(self, finding: Finding) -> None:
        self.by_kind[finding.kind] += 1
        self.by_split[finding.split] += 1
        if self.by_kind[finding.kind] <= _SPLITS_FOR_EACH_KIND:
            self.listed.append(finding)

    @property
    def left_out(self) -> dict[str, int]:
        return dict(self.by_kind - collections.Counter(finding.kind for finding in self.listed))


def build_report(
    outcome: Outcome, settings: Settings, statistics: Mapping[int, SplitStatistics], findings: ListedFindings
) -> dict[str, Any]:
    plan, strata, per_class = outcome.plan, outcome.plan.strata, settings.per_class
    return {
        "label_key": strata.label_key,
        "per_class": {str(k): v for k, v in per_class.items()} if isinstance(per_class, dict) else per_class,
        "seed": plan.seed,
        "group_key": settings.group_key,
        "time_key": settings.time_key,
        "feature_statistics": settings.feature_statistics,
        "task": strata.task,
        "attributes": strata.attributes,
        "edges": strata.edges,
        "classes": strata.labels,
        "y": strata.y,
        "strata": [to_json(name) for name in strata.names] if has_own_strata(strata) else None,
        "input_records": outcome.input_records,
        "duplicates": int(outcome.duplicates),
        "units": None if outcome.units is None else outcome.units.held + outcome.units.new,
        "held_units": outcome.units.held if outcome.units else 0,
        "time_cuts": outcome.time_cuts,
        "splits": {
            name: _split(outcome, split)
            | {"statistics": _sampled(strata, statistics.get(split)), "findings": findings.by_split[name]}
            for split, name in enumerate(plan.splits)
        },
        "differing_features": _differing_features(strata, statistics),
        "findings": [
            vars(finding) | {"labels": [to_json(name) for name in finding.labels]}
            for finding in findings.listed
        ],
        "findings_left_out": findings.left_out,
    }


def _split(outcome: Outcome, split: int) -> dict[str, Any]:
    plan, strata = outcome.plan, outcome.plan.strata
    natural, kept, written = (counts[split, LABELLED] for counts in (plan.natural, plan.kept, plan.written))
    changes = {
        "kept": kept,
        "not_sampled": natural - kept,
        "repeats": np.maximum(written - kept, 0),
        "pool_only": np.maximum(kept - written, 0),
    }
    lists = {"natural": natural, **changes, "written": written}
    by_stratum = {name: counts.tolist() for name, counts in lists.items()}
    own = has_own_strata(strata)
    return {
        "balanced": bool(plan.balanced[split]),
        "records": int(plan.natural[split].sum()),
        **{name: int(counts.sum()) for name, counts in changes.items()},
        "unlabelled": int(plan.natural[split, UNLABELLED]),
        "written": int(plan.written[split].sum()),
        "past_cut": None if outcome.past_cut is None else int(outcome.past_cut[split]),
        "imbalance_before": imbalance(natural),
        "imbalance_after": imbalance(written),
        "by_class": {name: by_class(strata, each).tolist() for name, each in lists.items()}
        if own
        else by_stratum,
        "by_stratum": by_stratum if own else None,
        "label_counts": plan.label_totals[split].tolist() if strata.task == "multi_label" else None,
    }


def imbalance(counts: Counts) -> float | None:
    """The largest count over the smallest that is not 0."""
    return float(counts.max() / counts[counts > 0].min()) if counts.any() else None


def _sampled(strata: Strata, statistics: SplitStatistics | None) -> dict[str, Any] | None:
    if statistics is None:
        return None
    sample = statistics.sample
    return {
        "all_examples": int(sample.in_all.sum()),
        "features": statistics.features,
        "features_left_out": statistics.features_left_out,
        "slices": [{"label": to_json(strata.names[s.stratum]), "records": s.records} for s in sample.slices],
        "slice_features": min(sample.slice_features, statistics.features) if sample.slices else 0,
    }


def _differing_features(strata: Strata, statistics: Mapping[int, SplitStatistics]) -> list[dict[str, Any]]:
    """Ranks features by the mean distance between a stratum and all examples."""
    by_feature: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
    for each in statistics.values():
        for stratum, distances in each.from_all.items():
            for feature, measure, value in distances:
                by_feature[feature, measure][stratum] = value
    rows: list[dict[str, Any]] = [
        {
            "feature": feature,
            "measure": measure,
            "mean": round(sum(values.values()) / len(values), 4),
            "largest": max(values.values()),
            "largest_in": to_json(strata.names[max(values, key=values.__getitem__)]),
        }
        for (feature, measure), values in by_feature.items()
    ]
    return sorted(rows, key=lambda row: (-row["mean"], row["feature"]))[:_DIFFERING_FEATURES]
