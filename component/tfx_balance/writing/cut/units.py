"""Cuts new splits where a unit is all records with equal content, or with `separate_duplicates` a single one.

`planning.splits` and `planning.times` decide where the cuts lie. This spreads their work over many tasks, each of
which holds one range of the units' random order.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Array, Counts, Indices, Keys
from tfx_balance.planning import splits
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.splits import NOT_PLACED, TIERS, Subsets, TieredCut
from tfx_balance.planning.times import TimeRanges, TimeSearch
from tfx_balance.structs import Entries
from tfx_balance.writing.count.record_index import RecordIndex
from tfx_balance.writing.cut.lookup import Lookup, Partitions, answers, question_dtype, without_keys
from tfx_balance.writing.cut.positions import positions
from tfx_balance.writing.previous import KeyOf
from tfx_balance.writing.runners import combine
from tfx_balance.writing.runners.job import Job, Results

_ASKED = question_dtype(("combination", "<u4"), ("held", "<i2"), ("by_id", "?"), ("earliest", "<u8"))
_COUNT = np.dtype([("cell", "<i8"), ("records", "<i8")])


# In place of a split: the record's time is in no range of `split_times`, or in that of another split than its unit's.
OUT_OF_RANGE, TIED_ELSEWHERE = -1, -2


class Rule(NamedTuple):
    """What a cut follows.

    Attributes:
        given_ranges: Those of `split_times`.
        ticks: With `time_key`, the first and the last of the input.
    """

    seed: int
    subsets: Subsets
    combinations: Combinations
    given_ranges: TimeRanges | None
    ticks: tuple[int, int] | None

    def times_to_cut_by(self, records: RecordIndex) -> Keys | int:
        """A unit goes by its earliest time, of those that are in some range."""
        if records.time is None:
            return 0
        return self.given_ranges.only_inside(records.time) if self.given_ranges else np.asarray(records.time)

    def assign(self, records: RecordIndex, subset: Indices) -> dict[str, Array]:
        """Columns for the index. With `split_times`, a split holds only records of its own range."""
        split = np.array(self.subsets.split)[subset]
        if self.given_ranges:
            own = self.given_ranges.subset_at(records.time)
            split = np.where(own == NOT_PLACED, OUT_OF_RANGE, np.where(own == subset, split, TIED_ELSEWHERE))
        return {"subset": subset.astype(np.int16), "split": split.astype(np.int16)}


class Decision(NamedTuple):
    """What gives the subset of each record of a partition and, where times decided, the range of each subset."""

    subset: Callable[[int, RecordIndex], Indices]
    ranges: Callable[[], TimeRanges | None]


@dataclasses.dataclass
class _Units:
    """The units of one task, in their random order. A unit is free if `previous` holds none of its records.

    Attributes:
        asked, unit: The questions, and the unit of each.
        subset: By question, where it is held, or `NOT_PLACED`.
        free: The free units. The other arrays run over these.
        home, at_home: The combination with which the unit is cut, which is its rarest, and its records there.
    """

    asked: Entries
    unit: Indices
    subset: Indices
    free: Indices
    home: Indices
    at_home: Counts
    records: Counts
    earliest: Keys

    @classmethod
    def of(cls, asked: Entries, order: Keys, subsets: Subsets, rarity: Indices) -> "_Units":
        asked = asked.take(structs.order_by(order, asked["high"], asked["low"], rarity[asked["combination"]]))
        opens = structs.opens_run(asked["high"], asked["low"])
        unit, firsts = opens.cumsum(dtype=np.int32) - 1, np.flatnonzero(opens)
        held, home = subsets.safest(asked["held"], unit), asked["combination"][firsts].astype(np.int32)
        free, records = np.flatnonzero(held == NOT_PLACED), asked["records"].astype(np.int64)
        at_home = records * (asked["combination"] == home[unit])
        return cls(
            without_keys(asked, "combination"),
            unit,
            np.where(asked["by_id"], asked["held"], held[unit]).astype(np.int16),
            free.astype(np.int32),
            home[free],
            np.add.reduceat(at_home, firsts)[free],
            np.add.reduceat(records, firsts)[free],
            np.minimum.reduceat(asked["earliest"], firsts)[free],
        )

    @property
    def tier(self) -> Indices:
        return splits.tier_of(self.records)

    def with_free(self, chosen: Indices) -> Indices:
        """The subset of each question, given that of each free unit."""
        by_unit = np.full(len(self.asked), NOT_PLACED)
        by_unit[self.free] = chosen
        return np.maximum(self.subset, by_unit[self.unit])


# Takes a task's number and its units, and gives a subset for each of the free ones.
_Choice = Callable[[int, _Units], Indices]


def cut_units(job: Job, index: Partitions, key_of: KeyOf, rule: Rule) -> Decision:
    sizes = _count(
        job,
        "Combinations",
        index.count,
        (len(rule.combinations), 1),
        lambda t: (index.load(t).combination, 0, 1),
    )
    rarity = job.once(
        "RankCombinations", lambda: np.argsort(np.lexsort((rule.combinations.keys, sizes()[:, 0])))
    )

    def ask(task: int) -> Entries:
        records = index.load(task)
        high, low = key_of(records)
        asked = structs.make(_ASKED, len(high), high=high, low=low, earliest=rule.times_to_cut_by(records))
        asked["combination"], asked["held"], asked["by_id"] = (
            records.combination,
            records.subset,
            records.held_by_id,
        )
        return asked

    def order(asked: Entries) -> Keys:
        return randomness.seed_key(rule.seed, Purpose.CUT_ORDER, asked["high"], asked["low"])

    lookup = Lookup(job, "Units", index, _ASKED, ask, ["combination", "held", "by_id"])
    units = lookup.gather(lambda _, asked: _Units.of(asked, order(asked), rule.subsets, rarity.value), order)

    if rule.ticks:
        ranges = _find_times(job, units, rule, rule.ticks)
        subset_of_free: _Choice = lambda _, own: ranges().subset_at(own.earliest)  # noqa: E731
    else:
        subset_of_free = _cut_by_combination(job, units, index.records, rule)

    def answer(task: int) -> Entries:
        own = units[task]
        return answers(own.asked, own.with_free(subset_of_free(task, own)))

    chosen = lookup.reply(answer)
    return Decision(lambda task, _: chosen[task], ranges if rule.ticks else lambda: None)


def _cut_by_combination(job: Job, units: Results[_Units], records: int, rule: Rule) -> _Choice:
    combinations, subsets = rule.combinations, rule.subsets

    def sequences(task: int) -> tuple[Indices, Counts]:
        return (own := units[task]).home * TIERS + own.tier, own.at_home

    most_totals = min(records, units.tasks * len(combinations) * TIERS)
    before = job.map("OrderUnits", units.tasks, positions(job, "Units", units.tasks, sequences, most_totals))

    def chosen(cut: TieredCut, task: int, own: _Units) -> Indices:
        return cut.subset_of(own.home, own.tier, before[task], own.at_home)

    def count_placed(name: str, subset_of: Callable[[int, _Units], Indices]) -> Callable[[], Counts]:
        """By combination, the records that are still free, and then those of each subset."""

        def cells(task: int) -> tuple[Indices, Indices, Counts]:
            own = units[task]
            return own.asked["combination"], subset_of(task, own) + 1, own.asked["records"]

        return _count(job, name, units.tasks, (len(combinations), len(subsets) + 1), cells)

    held = count_placed("Held", lambda _, own: own.subset)
    free = _count(
        job,
        "Tiers",
        units.tasks,
        (len(combinations), TIERS),
        lambda t: ((u := units[t]).home, u.tier, u.at_home),
    )

    def start() -> TieredCut:
        unplaced, placed = (counts := held())[:, 0], counts[:, 1:]
        return TieredCut(
            subsets, _targets(combinations, subsets, unplaced, placed), free(), combinations.keys
        ).with_next_tier(placed)

    def next_tier(so_far: Results[TieredCut], name: str) -> Results[TieredCut]:
        placed = count_placed(name, lambda task, own: own.with_free(chosen(so_far.value, task, own)))
        return job.once(f"Cut{name}", lambda: so_far.value.with_next_tier(placed()[:, 1:]))

    cut = job.once("CutTier0", start)
    for tier in range(1, TIERS):
        cut = next_tier(cut, f"Tier{tier}")
    return lambda task, own: chosen(cut.value, task, own)


def _targets(combinations: Combinations, subsets: Subsets, free: Counts, placed: Counts) -> Counts:
    """By combination and subset, the records that it should get, with those that it has already."""
    if combinations.label_sets is None:
        return subsets.targets(free + placed.sum(axis=1), combinations.keys)
    from scipy import sparse

    from tfx_balance.planning.label_sets import cut_label_sets

    cut = cut_label_sets(
        combinations.label_sets, free, sparse.csr_matrix(placed), subsets.ratios, combinations.keys
    )
    return np.asarray(placed + cut.toarray())


def _find_times(
    job: Job, units: Results[_Units], rule: Rule, ticks: tuple[int, int]
) -> Callable[[], TimeRanges]:
    if given := rule.given_ranges:
        return lambda: given
    subsets = rule.subsets
    held = _count(
        job,
        "Held",
        units.tasks,
        (1, len(subsets) + 1),
        lambda t: (0, (u := units[t]).subset + 1, u.asked["records"]),
    )

    def narrow(so_far: Results[TimeSearch], name: str) -> Results[TimeSearch]:
        def histogram(task: int) -> Entries:
            return so_far.value.histogram((own := units[task]).earliest, own.records)

        buckets = combine.totals(job, f"Count{name}", units.tasks, histogram, ["first"])
        return job.once(f"Narrow{name}", lambda: so_far.value.narrowed(buckets()))

    search = job.once("PlanTimes", lambda: TimeSearch.start(subsets, (n := held()[0])[1:], int(n[0]), ticks))
    for number in range(TimeSearch.rounds(subsets, ticks)):
        search = narrow(search, f"Times{number}")
    return lambda: search.value.ranges


def _count(
    job: Job, name: str, tasks: int, shape: tuple[int, int], cells: Callable[[int], tuple[Array | int, ...]]
) -> Callable[[], Counts]:
    """Sums a table over all tasks. `cells` gives a task's rows, columns and records."""

    def entries(task: int) -> Entries:
        rows, columns, records = np.broadcast_arrays(*cells(task))
        return structs.make(
            _COUNT, len(rows), cell=rows.astype(np.int64) * shape[1] + columns, records=records
        )

    summed = combine.totals(job, f"Count{name}", tasks, entries, ["cell"])
    return lambda: structs.sum_by((found := summed())["cell"], found["records"], shape[0] * shape[1]).reshape(
        shape
    )
