"""Cuts new splits where a unit is all copies of a record, or with `separate_duplicates` a single one.

One job lays the units of each cell on their line, and joins them with `previous`. From its totals the
launching process works out the cuts, and the next job applies them. See `planning.splits` for the method.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Counts, Indices, Keys, Mask
from tfx_balance.planning import splits, times
from tfx_balance.planning.census import Span
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.splits import NOT_PLACED, TIERS, Cuts, Portions
from tfx_balance.structs import Entries
from tfx_balance.writing import copies, cutting, previous, ranking
from tfx_balance.writing.combination import Combination
from tfx_balance.writing.copies import Job, Notes, Then
from tfx_balance.writing.cutting import UnitsFiles, UnitsWritten
from tfx_balance.writing.exchange import Address, Exchange
from tfx_balance.writing.ranking import Ranking
from tfx_balance.writing.runners import Output, Result, Runner, Step, expect

_PLACED = np.dtype([("cell", "<u4"), ("portion", "<i2"), ("records", "<i8")])


class _Laid(NamedTuple):
    """This task has a stretch of the lines."""

    task: int


class _Stretch(NamedTuple):
    """One task's entries. For each: whether it opens its unit, the unit's records, and the records ahead of it."""

    entries: Entries
    opens: Mask
    weight: Counts
    before: Counts

    @property
    def free(self) -> Mask:
        return np.asarray(self.entries["portion"] == NOT_PLACED)

    def cut(self, tier: int, cuts: Cuts) -> tuple[Indices, Indices]:
        """The free entries of a tier, and the portion of each."""
        chosen = np.flatnonzero(self.free & (splits.tier_of(self.weight) == tier))
        return chosen, cuts.portion_of(self.entries["cell"][chosen], self.before[chosen], self.weight[chosen])


@dataclasses.dataclass(frozen=True)
class _Lines:
    """A cell has a line for each tier of free units, and one for the placed units of each portion."""

    notes: Notes
    portions: Portions
    by_unit: Exchange
    ranking: Ranking

    def _keys(self, entries: Entries) -> Keys:
        return randomness.seed_key(
            self.notes.settings.seed, Purpose.CUT_ORDER, entries["high"], entries["low"]
        )

    def send(self, task: int, entries: Entries) -> Iterator[Output]:
        units = (
            map(_as_own_units, copies.each_copy(entries))
            if self.notes.settings.separate_duplicates
            else [entries]
        )
        return self.by_unit.send(task, (self.by_unit.by_key(self._keys(each), each) for each in units))

    def lay(self, task: int, addresses: list[Address]) -> Iterator[Output]:
        entries = self.by_unit.receive(addresses).entries
        entries = entries.take(
            structs.order_by(self._keys(entries), entries["high"], entries["low"], entries["copy"])
        )
        opens = structs.opens_run(entries["high"], entries["low"])
        weight = structs.over_runs(np.add, entries["count"].astype(np.int64), opens)
        entries["portion"] = portion = previous.agreed(entries["portion"], opens)
        own_line = np.where(portion == NOT_PLACED, splits.tier_of(weight), TIERS + portion)
        entries["line"] = entries["cell"].astype(np.int64) * (TIERS + len(self.portions)) + own_line
        # An entry from `previous` has done its work, unless it is all there is of a unit that is absent today.
        return self.ranking.start(task, entries[(entries["count"] > 0) | (opens & (weight == 0))])

    def save(self, task: int, entries: Entries, before: Counts) -> Iterator[Output]:
        self.notes.scratch.save_entries(f"ahead/{task}", before)
        yield Result(_Laid(task))

    def load(self, task: int) -> _Stretch:
        entries = self.ranking.entries_of(task).copy()
        before = self.notes.scratch.load_entries(f"ahead/{task}", np.dtype(np.int64))
        opens = structs.opens_run(entries["high"], entries["low"])
        weight = structs.over_runs(np.add, entries["count"].astype(np.int64), opens)
        return _Stretch(entries, opens, weight, structs.over_runs(np.minimum, before, opens))


def _as_own_units(entries: Entries) -> Entries:
    today = entries["count"] > 0
    for half in ("high", "low"):
        entries[half][today] = randomness.derive(entries[half][today], Purpose.COPIES, entries["copy"][today])
    return entries


@dataclasses.dataclass(frozen=True)
class UnitDecision:
    lines: _Lines
    tasks: list[int]
    units_files: UnitsFiles
    cuts: dict[int, Cuts]
    time_cuts: Keys | None

    def job(self, then: Then) -> Job:
        return Job(len(self.tasks), [Step("CutUnits", functools.partial(self._cut, then))])

    def _cut(self, then: Then, number: int, _: list[Any]) -> Iterator[Output]:
        stretch = self.lines.load(self.tasks[number])
        entries, free, present = stretch.entries, stretch.free, stretch.opens & (stretch.weight > 0)
        if self.time_cuts is not None:
            entries["portion"][free] = times.portion_at(self.time_cuts, entries["tick"][free])
        for tier, cuts in self.cuts.items():
            chosen, portion = stretch.cut(tier, cuts)
            entries["portion"][chosen] = portion
        units = entries[stretch.opens]
        file = self.units_files.write(number, units["high"], units["low"], units["portion"])
        yield Result(UnitsWritten(file, int(present.sum()), int((present & ~free).sum())))
        yield from cutting.count_past_cut(entries, self.time_cuts)
        yield from then(number, entries[entries["count"] > 0])


def decide(
    notes: Notes, earlier: previous.Previous, time_span: Span | None, units_files: UnitsFiles, runner: Runner
) -> tuple[UnitDecision, list[Any]]:
    """Returns the decision, and the results of the job that it took."""
    cells, portions = notes.cells, Portions.of(notes.settings)
    lines_each, units = TIERS + len(portions), notes.records + sum(file.units for file in earlier.files)
    by_unit = Exchange.for_entries(notes.scratch, notes.dtype, units)
    lines = _Lines(notes, portions, by_unit, Ranking.after("Lines", by_unit, units, len(cells) * lines_each))
    tasks, steps = notes.numbered(lines.send, earlier.files)
    results = runner.run(
        tasks, [*steps, *by_unit.to("JoinUnits", lines.lay), *lines.ranking.steps("SaveLines", lines.save)]
    )

    totals = ranking.all_totals(results)
    expect("ordering the units", int(totals["records"].sum()), notes.records)
    by_line = structs.count_pairs(
        totals["cell"], totals["line"] % lines_each, totals["records"], (len(cells), lines_each)
    )
    free, placed = by_line[:, :TIERS], by_line[:, TIERS:]
    results = [result for result in results if not isinstance(result, ranking.Totals)]
    laid = [result.task for result in results if isinstance(result, _Laid)]
    add_up = functools.partial(_add_up, lines, laid, runner)

    if time_span:
        span = int(time_span.least), int(time_span.most)
        time_cuts = times.cut_times(
            portions,
            placed.sum(axis=0),
            int(free.sum()),
            span,
            lambda windows: add_up("Times", ["first"], functools.partial(_histogram, windows)),
        )
        return UnitDecision(lines, laid, units_files, {}, time_cuts), results

    def placed_by(tier: int, cuts: Cuts) -> Counts:
        found = add_up("Copies", ["cell", "portion"], functools.partial(_placed_by, tier, cuts))
        return structs.count_pairs(found["cell"], found["portion"], found["records"], placed.shape)

    targets = cells.targets(portions, free.sum(axis=1), placed)
    cuts = splits.cut_tiers(portions, targets, placed, free, cells.keys, placed_by)
    return UnitDecision(lines, laid, units_files, cuts, None), results


def _histogram(windows: times.Windows, stretch: _Stretch) -> Entries:
    free = stretch.entries[stretch.free]
    return windows.histogram(free["tick"], free["count"])


def _placed_by(tier: int, cuts: Cuts, stretch: _Stretch) -> Entries:
    chosen, portion = stretch.cut(tier, cuts)
    entries = stretch.entries[chosen]
    return structs.make(_PLACED, len(chosen), cell=entries["cell"], portion=portion, records=entries["count"])


def _add_up(
    lines: _Lines,
    tasks: list[int],
    runner: Runner,
    name: str,
    by: list[str],
    measure: Callable[[_Stretch], Entries],
) -> Entries:
    """A job that measures every stretch, and sums the entries that it gets."""
    sums = Combination.of_entries(lines.notes.scratch, name, by)
    step = Step(f"Count{name}", functools.partial(_measure, lines, tasks, sums, by, measure))
    return np.asarray(sums.run(runner, len(tasks), step)[0])


def _measure(
    lines: _Lines,
    tasks: list[int],
    sums: Combination,
    by: list[str],
    measure: Callable[[_Stretch], Entries],
    number: int,
    _: list[Any],
) -> Iterable[Output]:
    return [sums.send(number, structs.totals(measure(lines.load(tasks[number])), by))]
