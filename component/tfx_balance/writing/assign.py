"""Counts the input, cuts it, and plans the output: all of a run but the moving of records."""

import dataclasses

import numpy as np

from tfx_balance.arrays import Floats
from tfx_balance.artifact import features
from tfx_balance.artifact.features import Features
from tfx_balance.planning.classes import NO_LABELS
from tfx_balance.planning.plan import Plan, make_plan
from tfx_balance.writing.count import Counted, count
from tfx_balance.writing.cut import places, steps
from tfx_balance.writing.cut.steps import Cut
from tfx_balance.writing.outcome import Outcome
from tfx_balance.writing.run import Run


@dataclasses.dataclass(frozen=True)
class Assignment:
    """`cut.places` has the pool and the rank of each record, and `plan.copies` says how often that is written.

    Attributes:
        kept_weight: With `weight_key`, by split and stratum, the sum of the weights in the pool.
        written_weight: Likewise, that of the copies in the split. Without `weight_key`, each weighs 1.
    """

    counted: Counted
    features: Features
    cut: Cut
    plan: Plan
    kept_weight: Floats | None
    written_weight: Floats
    outcome: Outcome


def assign(run: Run) -> Assignment:
    settings, counted = run.settings, count(run)
    tally, combinations = counted.tally, counted.combinations
    labelled = counted.records - (0 if settings.multi_label else tally.census.records.get(NO_LABELS, 0))
    beside_schema = {*tally.derived, *filter(None, [settings.weight_key])}
    described = features.describe(tally.all_features, labelled, settings.label_key, run.schema, beside_schema)

    cut = steps.cut(run, counted)
    run.previous.check_given_splits(cut.summary.sketch, run.folding.splits)

    totals = cut.totals
    plan = make_plan(
        settings,
        combinations.strata,
        run.folding.splits,
        combinations.by_stratum(totals.records),
        combinations.by_stratum(totals.bytes),
        combinations.label_totals(totals.records),
    )
    kept_weight, written_weight = None, plan.written
    if totals.weights:
        plan.natural_weight, plan.squared_weight = map(combinations.by_stratum, totals.weights)
        plan.label_weights = combinations.label_totals(totals.weights[0])
        kept_weight, written_weight = places.sum_sampled_weights(cut.places, plan, tally.largest_weight)
    return Assignment(
        counted, described, cut, plan, kept_weight, written_weight, _outcome(run, counted, cut, plan)
    )


def _outcome(run: Run, counted: Counted, cut: Cut, plan: Plan) -> Outcome:
    settings, totals, features = run.settings, cut.totals, counted.tally.all_features
    contents, turnover, label_sets = (
        cut.summary.contents,
        cut.summary.turnover,
        counted.combinations.label_sets,
    )
    outcome = Outcome(
        plan,
        counted.records_by_split,
        str(features[settings.label_key].type),
        features,
        sampled=[],
        unused_ignore_labels=sorted(set(settings.ignore_labels) - counted.tally.census.ignored),
        label_sets=None if label_sets is None else (label_sets, totals.records),
        duplicates=contents.duplicates,
        label_conflicts=contents.label_conflicts,
        shared_records={} if settings.separate_duplicates else dict(sorted(contents.shared_records.items())),
        replaced=counted.records - int(totals.records.sum()) - totals.out_of_range - totals.tied_elsewhere,
        out_of_range=totals.out_of_range,
        tied_elsewhere=totals.tied_elsewhere,
        units=turnover,
        label_sources=sorted(counted.tally.read & features.keys())
        if settings.label_key in counted.tally.derived
        else [],
        derived=set(counted.tally.derived),
        class_names=run.data.class_names,
        uncompared=counted.uncompared,
        ratios=np.bincount(run.folding.split, run.folding.shares).tolist()
        if turnover and not settings.split_times
        else None,
        previous=run.previous.last,
    )
    if not (clock := counted.clock):
        return outcome
    ends = zip(totals.earliest.tolist(), totals.latest.tolist(), strict=True)
    outcome.time_ranges = [(clock.time_at(first), clock.time_at(last)) for first, last in ends]
    if cut.ranges and settings.split_ratios:
        outcome.time_cuts = [clock.time_at(tick) for tick in cut.ranges.starts[1:].tolist()]
        outcome.past_cut = totals.past_cut
    if not turnover:
        # The splits that are scored may come in any order, but none before the end of "train".
        begins_by_end = totals.earliest <= totals.latest[:, None]
        against_train = begins_by_end & (np.array(plan.splits) == "train")[:, None]
        overlap = (begins_by_end & begins_by_end.T) | against_train | against_train.T
        outcome.overlapping_times = [(a, b) for a, b in np.argwhere(np.triu(overlap, 1)).tolist()]
    return outcome
