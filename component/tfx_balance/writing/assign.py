"""Counts the input, cuts it, and plans the output: all of a run but the moving of records."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Floats
from tfx_balance.artifact import features
from tfx_balance.artifact.features import Features
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.census import NO_LABELS
from tfx_balance.planning.combinations import Combinations, number_combinations
from tfx_balance.planning.plan import Plan, make_plan
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import Subsets
from tfx_balance.records.parts import Part
from tfx_balance.structs import Entries
from tfx_balance.writing import times
from tfx_balance.writing.count import first_pass
from tfx_balance.writing.count.first_pass import Counted
from tfx_balance.writing.cut import stages
from tfx_balance.writing.cut.places import NO_POOL, FixedPoint
from tfx_balance.writing.cut.stages import Cut
from tfx_balance.writing.cut.units import OUT_OF_RANGE, TIED_ELSEWHERE
from tfx_balance.writing.outcome import Outcome
from tfx_balance.writing.previous import Previous
from tfx_balance.writing.runners import combine
from tfx_balance.writing.runners.job import Job, Results, Runner
from tfx_balance.writing.runners.scratch import Scratch

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Input:
    """What a run reads.

    Attributes:
        splits: The parts of each split.
        spans: By split, the span of each part. Of the records with one id, that of the highest span is kept.
        transform: A digest of the Transform graph that encoded the records, if one did.
        schema: A `Schema` proto that says how the readers parse each feature.
        upstream: The root and the manifest of each input that an earlier ClassBalancer wrote.
        unheld_groups: The splits were cut by group upstream, without `previous`.
    """

    splits: Mapping[str, list[Part]]
    spans: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    transform: str | None = None
    schema: object = None
    upstream: Sequence[tuple[str, Manifest]] = ()
    unheld_groups: bool = False

    def with_weights(self, settings: Settings) -> Settings:
        """Takes on the weights of the earlier ClassBalancers, since only those say what the records stand for."""
        for root, earlier in self.upstream:
            if name := earlier.sample_weight_key or earlier.weight_key:
                if settings.weight_key not in (None, name):
                    raise BalanceError(
                        f"Weights of {root} are in {name!r}, and this run has "
                        f"{arg('weight_key', settings.weight_key)}. Give all inputs their weights under one name, "
                        "which this run then finds by itself."
                    )
                settings = settings.with_weights_of(name, bool(earlier.sample_weight_key))
        return settings


@dataclasses.dataclass(frozen=True)
class Assignment:
    """`cut.places` has the pool and the rank of each record, and `plan.copies` says how often that is written."""

    counted: Counted
    combinations: Combinations
    features: Features
    subsets: Subsets
    cut: Cut
    plan: Plan
    outcome: Outcome


def open_previous(roots: Sequence[str], given: Input, settings: Settings) -> Previous:
    """Also makes every check of the arguments that needs no record."""
    settings.check_split_names(settings.new_splits or list(given.splits))
    times.check_split_times(settings.split_times)
    if given.transform:
        settings.check_transformed()
    return Previous.open(roots, settings, given.transform)


def count(
    given: Input, settings: Settings, previous: Previous, scratch: Scratch, runner: Runner
) -> tuple[Counted, Combinations]:
    _LOG.info("Counting the classes.")
    counted = first_pass.count(given.splits, given.spans, settings, previous, scratch, runner)
    label = counted.features[settings.label_key]
    census, strata = counted.tally.census, previous.strata(settings.label_key)
    return counted, number_combinations(census, settings, str(label.type), (label.least, label.most), strata)


def assign(
    given: Input, settings: Settings, previous: Previous, root: str | None, scratch: Scratch, runner: Runner
) -> Assignment:
    """`root` is the artifact that gets the ledgers, if there is one."""
    counted, combinations = count(given, settings, previous, scratch, runner)
    labelled = counted.records - (
        0 if settings.multi_label else counted.tally.census.records.get(NO_LABELS, 0)
    )
    beside_schema = {*counted.tally.derived, *filter(None, [settings.weight_key])}
    described = features.describe(counted.features, labelled, settings.label_key, given.schema, beside_schema)

    subsets = Subsets.of(settings, list(given.splits))
    cut = stages.cut(counted, combinations, subsets, settings, previous, root, scratch, runner)
    previous.check_given_splits(cut.sketch, subsets.splits)

    totals, used = cut.totals, slice(len(subsets.splits))
    natural, natural_bytes = (combinations.by_stratum(each[used]) for each in (totals.records, totals.bytes))
    plan = make_plan(
        settings,
        combinations.strata,
        subsets.splits,
        natural,
        natural_bytes,
        combinations.label_totals(totals.records[used]),
    )
    if settings.weight_key:
        plan.natural_weight, plan.squared_weight = (
            combinations.by_stratum(each[used]) for each in (totals.weight, totals.squared_weight)
        )
        plan.label_weights = combinations.label_totals(totals.weight[used])
    return Assignment(
        counted,
        combinations,
        described,
        subsets,
        cut,
        plan,
        _outcome(counted, combinations, cut, plan, settings, previous),
    )


def sum_weights(job: Job, assigned: Assignment) -> Results[tuple[Floats, Floats]]:
    """By split and stratum, the weights of the records in the pools, and of the copies in the splits."""
    plan, places, fixed = (
        assigned.plan,
        assigned.cut.places,
        FixedPoint(assigned.counted.tally.largest_weight),
    )
    dtype = np.dtype(
        [("pool", "<i8"), *((name, "<i8", (fixed.digits,)) for name in ("kept", "available", "once_more"))]
    )
    each, left_over = np.divmod(plan.written, np.maximum(plan.available, 1))

    def of_partition(task: int) -> Entries:
        own = places.read(*places.edges[task : task + 2])
        own = own[own["pool"] != NO_POOL]
        sums, weight = structs.make(dtype, len(own), pool=own["pool"]), fixed.encode(own["weight"])
        for name, limit in (("kept", plan.kept), ("available", plan.available), ("once_more", left_over)):
            sums[name] = weight * (own["rank"] < limit.ravel()[own["pool"]])[:, None]
        return sums

    summed = combine.totals(job, "CountWeights", len(places.edges) - 1, of_partition, ["pool"])

    def finish() -> tuple[Floats, Floats]:
        sums = structs.as_table(summed(), "pool", plan.kept.shape)
        return fixed.decode(sums["kept"]), each * fixed.decode(sums["available"]) + fixed.decode(
            sums["once_more"]
        )

    return job.once("SumWeights", finish)


def _outcome(
    counted: Counted, combinations: Combinations, cut: Cut, plan: Plan, settings: Settings, previous: Previous
) -> Outcome:
    totals, splits = cut.totals, range(len(plan.splits))
    outcome = Outcome(
        plan,
        counted.records_by_split,
        str(counted.features[settings.label_key].type),
        counted.features,
        sampled=[],
        unused_ignore_labels=sorted(set(settings.ignore_labels) - counted.tally.census.ignored),
        label_sets=None
        if combinations.label_sets is None
        else (combinations.label_sets, totals.records[splits]),
        duplicates=cut.contents.duplicates,
        label_conflicts=cut.contents.label_conflicts,
        shared_records={}
        if settings.separate_duplicates
        else dict(sorted(cut.contents.shared_records.items())),
        replaced=counted.records - int(totals.records.sum()),
        out_of_range=int(totals.records[OUT_OF_RANGE].sum()),
        tied_elsewhere=int(totals.records[TIED_ELSEWHERE].sum()),
        units=cut.turnover,
        moved_records=cut.contents.moved_records,
        previous=previous.last,
    )
    if not cut.clock:
        return outcome
    filled = totals.records > 0
    ticks = [
        (int(totals.earliest[s][filled[s]].min()), int(totals.latest[s][filled[s]].max())) for s in splits
    ]
    outcome.time_ranges = [(cut.clock.time_at(first), cut.clock.time_at(last)) for first, last in ticks]
    if cut.ranges and settings.split_ratios and cut.turnover and cut.turnover.new:
        outcome.time_cuts = [cut.clock.time_at(tick) for tick in cut.ranges.starts[1:].tolist()]
        outcome.past_cut = totals.past_cut[splits].sum(axis=1)
    if not cut.turnover or (cut.turnover.held and settings.split_ratios):
        first, last = np.array(ticks, np.uint64).T
        begins_by_end = first <= last[:, None]
        # Given splits have no order, so either may be the later one.
        overlap = begins_by_end if cut.turnover else begins_by_end & begins_by_end.T
        outcome.overlapping_times = [(a, b) for a, b in np.argwhere(np.triu(overlap, 1)).tolist()]
    return outcome
