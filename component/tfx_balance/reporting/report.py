"""The content of report.json, whose fields docs/reference/report.md describes, and today's form of an older one."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Counts, Floats
from tfx_balance.errors import arg, spelt
from tfx_balance.planning.plan import LABELLED, UNLABELLED
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting.findings import KINDS, Finding
from tfx_balance.reporting.names import Names, has_own_strata, to_json
from tfx_balance.reporting.shares import (
    Mix,
    TwoRuns,
    by_class,
    recall_margin,
    scored_records,
)
from tfx_balance.reporting.statistics import (
    Comparison,
    Description,
    Distance,
    main_of,
    main_split,
    suspects_of,
)
from tfx_balance.strata import Strata
from tfx_balance.writing.outcome import Outcome

Report = dict[str, Any]

_DIFFERING_FEATURES = 10
_SPLITS_FOR_EACH_KIND = 5
_LABEL_PAIRS = 10

# What reports of earlier releases may lack, and what that stands for.
_ADDED: Report = {
    **dict.fromkeys(["group_key", "time_key", "weight_key", "strata", "units", "unit_kind", "time_cuts"]),
    **dict.fromkeys(
        ["duplicates", "replaced", "out_of_range", "tied_elsewhere", "held_units", "gone_units", "moved"], 0
    ),
    **dict.fromkeys(["attributes", "edges", "label_pairs", "findings_left_out"], ()),
    **dict.fromkeys(["checked", "not_checked"], ()),
    "task": "classes",
    "span": None,
    "class_names": None,
    "previous": None,
    "labels_per_record": None,
}
_ADDED_TO_SPLIT: Report = {
    **dict.fromkeys(["by_stratum", "label_counts", "past_cut", "times", "weight", "class_weights"]),
    "pool_only": 0,
    "thinned": 0,
}


def build_report(outcome: Outcome, settings: Settings, findings: Sequence[Finding]) -> Report:
    plan, strata, units, per_class = outcome.plan, outcome.plan.strata, outcome.units, settings.per_class
    main = main_split(plan)
    descriptions = {each.split: each.description for each in outcome.sampled}
    comparison = next((each.comparison for each in outcome.sampled if each.split == main), None)
    keys = ("group_key", "time_key", "id_key", "weight_key", "sample_weight_key", "feature_statistics")
    counts = ("duplicates", "label_conflicts", "replaced", "out_of_range", "tied_elsewhere")
    by_split = collections.Counter(finding.split for finding in findings)
    not_blessed = {finding.split for finding in findings if KINDS[finding.kind].costs_blessing}
    by_kind = {kind: list(same) for kind, same in itertools.groupby(findings, lambda finding: finding.kind)}
    return {
        "label_key": strata.label_key,
        "per_class": {str(k): v for k, v in per_class.items()} if isinstance(per_class, dict) else per_class,
        "seed": plan.seed,
        **{key: getattr(settings, key) for key in keys},
        "task": strata.task,
        "attributes": strata.attributes,
        "edges": strata.edges,
        "classes": strata.labels,
        "y": strata.y,
        "class_names": Names.of(strata, outcome.class_names).known_as,
        "span": outcome.span,
        "strata": [to_json(name) for name in strata.names] if has_own_strata(strata) else None,
        "input_records": outcome.input_records,
        **{key: int(getattr(outcome, key)) for key in counts},
        "units": int(units.held + units.new) if units else None,
        "unit_kind": units.kind if units else None,
        "held_units": int(units.held) if units else 0,
        "gone_units": int(units.gone) if units else 0,
        "moved": int(units.moved) if units else 0,
        "time_cuts": outcome.time_cuts,
        "previous": _previous(outcome),
        "splits": {
            name: _split(outcome, split, is_main=split == main)
            | {
                "statistics": _sampled(strata, descriptions.get(split)),
                "findings": by_split[name],
                "blessed": name not in not_blessed,
            }
            for split, name in enumerate(plan.splits)
        },
        **_label_sets(outcome),
        "differing_features": _differing_features(strata, comparison),
        **_checks(outcome, settings),
        "findings": [
            vars(finding) | {"labels": [to_json(name) for name in finding.labels]}
            for same in by_kind.values()
            for finding in same[:_SPLITS_FOR_EACH_KIND]
        ],
        "findings_left_out": {
            kind: left_out
            for kind, same in by_kind.items()
            if (left_out := len(same[_SPLITS_FOR_EACH_KIND:]))
        },
    }


def _checks(outcome: Outcome, settings: Settings) -> Report:
    """What was looked for, and what could not be, so that nobody takes no finding for a clean bill."""
    found = suspects_of(outcome)
    checked, not_checked = ["the records and the share of each class in each split"], list[str]()

    def check(could: object, what: str, why_not: str) -> None:
        (checked if could else not_checked).append(what if could else spelt(why_not))

    row_ids = found.row_ids if found else []
    check(
        not (row_ids or settings.separate_duplicates),
        "copies in two splits, or with two labels",
        f"Copies: {arg('separate_duplicates')} lets them be in two splits."
        if settings.separate_duplicates
        else f"Copies: each record has its own value of {labels.listed(row_ids)}, which hides them. If that only "
        f"names the record, make it {arg('id_key')} or leave it out.",
    )
    check(
        settings.group_key,
        "groups in two splits",
        f"Groups: without {arg('group_key')}, the records of one user or patient can be in two splits.",
    )
    check(
        settings.time_key,
        "the order of the splits in time",
        f"Time: without {arg('time_key')}, a model can train on later records than it is scored on.",
    )
    if outcome.previous:
        checked.append("changes since the last run")
    if found:
        sample = f"in {found.columns:,} of the features and {found.records:,} of the records"
        checked.append(f"features that give the label away or look like a group, {sample}")
    return {"checked": checked, "not_checked": not_checked}


def main_split_name(report: Report) -> str:
    names = list(report["splits"])
    return str(names[main_of(names, [split["records"] for split in report["splits"].values()])])


def upgraded(report: Report) -> Report:
    """A report of any format, with all the fields that the page and the table read."""
    splits = {name: _ADDED_TO_SPLIT | split for name, split in report["splits"].items()}
    main = main_split_name(report)
    for name, split in splits.items():
        if "recall_margins" not in split:
            scored = np.array(split["label_counts"] or split["by_class"]["kept"])
            split["recall_margins"] = None if name == main else _rounded(recall_margin(scored))
    return _ADDED | report | {"splits": splits}


def _split(outcome: Outcome, split: int, *, is_main: bool) -> Report:
    plan, strata = outcome.plan, outcome.plan.strata
    natural, available, kept, written = (
        counts[split, LABELLED] for counts in (plan.natural, plan.available, plan.kept, plan.written)
    )
    changes = {
        "kept": kept,
        "not_sampled": natural - kept,
        "thinned": natural - available,
        "repeats": np.maximum(written - kept, 0),
        "pool_only": np.maximum(kept - written, 0),
    }
    lists = {"natural": natural, **changes, "written": written}
    mix, weighted = Mix.of(plan, split), plan.natural_weight is not None
    return {
        "balanced": bool(plan.balanced[split]),
        "records": int(plan.natural[split].sum()),
        **{name: int(counts.sum()) for name, counts in changes.items()},
        "unlabelled": int(plan.natural[split, UNLABELLED]),
        "written": int(plan.written[split].sum()),
        "past_cut": None if outcome.past_cut is None else int(outcome.past_cut[split]),
        "times": outcome.time_ranges and list(outcome.time_ranges[split]),
        "imbalance_before": _imbalance(natural),
        "imbalance_after": _imbalance(written),
        "by_class": {name: by_class(strata, each).tolist() for name, each in lists.items()},
        "by_stratum": {name: each.tolist() for name, each in lists.items()}
        if has_own_strata(strata)
        else None,
        "label_counts": plan.label_totals[split].tolist() if strata.task == "multi_label" else None,
        "weight": mix.all_weight if weighted else None,
        "class_weights": mix.weights.tolist() if weighted else None,
        "recall_margins": None if is_main else _rounded(recall_margin(scored_records(plan, split))),
    }


def _imbalance(counts: Counts) -> float | None:
    """The largest count over the smallest that is not 0."""
    return float(counts.max() / counts[counts > 0].min()) if counts.any() else None


def _rounded(margins: Floats) -> list[float | None]:
    return [None if np.isnan(margin) else margin for margin in margins.round(4).tolist()]


def _previous(outcome: Outcome) -> Report | None:
    if (runs := TwoRuns.of(outcome.plan, outcome.previous)) is None:
        return None
    return {"classes": runs.labels, "shares": runs.before.shares.tolist()}


def _label_sets(outcome: Outcome) -> Report:
    """Over all splits, the records by their number of labels, and the pairs of labels that most records have."""
    if outcome.label_sets is None:
        return {"labels_per_record": None, "label_pairs": []}
    sets, by_split = outcome.label_sets
    sets, records = sets.tocsr().astype(np.int64), by_split.sum(axis=0)
    together = (sets.T @ sets.multiply(records[:, None])).tocoo()
    pairs = np.flatnonzero((together.row < together.col) & (together.data > 0))
    first, second, counts = together.row[pairs], together.col[pairs], together.data[pairs]
    classes, totals = outcome.plan.strata.labels, together.diagonal()
    sizes = np.bincount(sets.getnnz(axis=1), records).astype(np.int64)
    return {
        "labels_per_record": np.trim_zeros(sizes, "b").tolist(),
        "label_pairs": [
            {
                "labels": [classes[first[i]], classes[second[i]]],
                "records": int(counts[i]),
                "share_of_rarer": round(float(counts[i] / min(totals[first[i]], totals[second[i]])), 4),
            }
            for i in np.lexsort([second, first, -counts])[:_LABEL_PAIRS]
        ],
    }


def _sampled(strata: Strata, description: Description | None) -> Report | None:
    if description is None:
        return None
    sample = description.sample
    return {
        "all_examples": int(sample.in_all.sum()),
        "features": description.features,
        "features_left_out": description.features_left_out,
        "slices": [
            {"label": to_json(strata.names[s]), "records": int(sample.in_slice[s])} for s in sample.sliced
        ],
        "slice_features": description.slice_features,
    }


def _differing_features(strata: Strata, comparison: Comparison | None) -> list[Report]:
    """Ranks features by the mean distance between a stratum and all records."""
    if comparison is None or len(comparison.from_all) < 2:
        return []
    names, rows = [to_json(strata.names[stratum]) for stratum in comparison.from_all], []
    by_stratum: tuple[Distance, ...]
    for by_stratum in zip(*comparison.from_all.values(), strict=True):
        values = np.array([distance.value for distance in by_stratum])
        rows.append(
            {
                "feature": by_stratum[0].feature,
                "measure": by_stratum[0].measure,
                "mean": round(float(values.mean()), 4),
                "largest": float(values.max()),
                "largest_in": names[values.argmax()],
            }
        )
    return sorted(rows, key=lambda row: (-row["mean"], row["feature"]))[:_DIFFERING_FEATURES]
