"""Gives every record its place: a split, a stratum, and a rank in the random order of that stratum there.

A pool is the records of lowest rank. The places are left in scratch files in order of slot, for the second pass.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfx_balance import limits, randomness, structs
from tfx_balance.arrays import Counts, Indices, Keys, ceil_div
from tfx_balance.errors import BalanceError
from tfx_balance.planning.census import Span
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.splits import Portions
from tfx_balance.structs import Entries
from tfx_balance.writing import copies, ranking, unit_cut
from tfx_balance.writing.copies import Duplicates, Notes
from tfx_balance.writing.cutting import Decision, PastCut, UnitsFiles, UnitsWritten
from tfx_balance.writing.exchange import Address, Exchange, Parcel
from tfx_balance.writing.previous import Previous
from tfx_balance.writing.ranking import Ranking
from tfx_balance.writing.runners import Output, Result, Runner, expect

# A line is one stratum of one split, and lines are numbered split by split.
PLACE = np.dtype([("slot", "<i8"), ("rank", "<i8"), ("line", "<i4")])

_RANKED = np.dtype(
    [
        ("order", "<u8"),
        ("high", "<u8"),
        ("slot", "<i8"),
        ("line", "<i4"),
        ("cell", "<u4"),
        ("size", "<u4"),
        ("count", "u1"),
    ]
)

_Kind = TypeVar("_Kind")


class PlaceFiles(NamedTuple):
    """File `<folder>/<n>` holds the places of `slots_each` slots, from `n * slots_each` on."""

    folder: str
    slots_each: int


class _Saved(NamedTuple):
    places: int


@dataclasses.dataclass
class Placed:
    """What placing found. `natural` and `natural_bytes` are by split and cell; see `Outcome` for the rest."""

    files: PlaceFiles
    natural: Counts
    natural_bytes: Counts
    duplicates: int
    shared_records: dict[tuple[int, int], int]
    units: list[UnitsWritten]
    time_cuts: Keys | None
    past_cut: Counts | None

    @property
    def present(self) -> int:
        return sum(written.present for written in self.units)

    @property
    def held(self) -> int:
        return sum(written.held for written in self.units)


def place(
    notes: Notes, splits: int, earlier: Previous, time_span: Span | None, root: str, runner: Runner
) -> Placed:
    settings, cells = notes.settings, notes.cells
    split_of = Portions.of(settings).split if settings.new_splits else list(range(splits))
    if len(split_of) * len(cells) > limits.MAX_PLAN_ENTRIES:
        raise BalanceError(
            f"{len(split_of):,} splits or folds of {len(cells):,} strata or sets of labels make more than "
            f"{limits.MAX_PLAN_ENTRIES:,} counts. Use fewer splits or folds."
        )
    decision, results = _decide(notes, earlier, time_span, UnitsFiles(root), runner)

    by_order = Exchange.for_entries(notes.scratch, _RANKED, notes.records)
    ranks = Ranking.after("Pools", by_order, notes.records, splits * len(cells))
    placer = _Placer(
        notes, np.array(split_of), by_order, ranks, Exchange.for_entries(notes.scratch, PLACE, notes.records)
    )
    tasks, steps = decision.job(placer.send) if decision else notes.numbered(placer.send)
    steps += [*by_order.to("OrderPools", placer.order), *ranks.steps("RankRecords", placer.send_places)]
    results += runner.run(tasks, [*steps, *placer.by_slot.to("SavePlaces", placer.save)])

    totals = ranking.all_totals(results)
    expect("placing the records", int(totals["records"].sum()), notes.records)
    expect("placing the records", sum(saved.places for saved in _of_kind(_Saved, results)), notes.records)
    split = totals["line"] // (len(cells.strata) + 1)
    natural, natural_bytes = (
        structs.count_pairs(split, totals["cell"], totals[name], (splits, len(cells)))
        for name in ("records", "bytes")
    )
    duplicates, past_cut = _of_kind(Duplicates, results), _of_kind(PastCut, results)
    return Placed(
        PlaceFiles(notes.scratch.path("places"), placer.slots_each),
        natural,
        natural_bytes,
        sum(each.records for each in duplicates),
        dict(sorted(sum((each.shared for each in duplicates), collections.Counter()).items())),
        _of_kind(UnitsWritten, results),
        decision.time_cuts if decision else None,
        np.sum([each.records for each in past_cut], axis=0) if past_cut else None,
    )


def _of_kind(kind: type[_Kind], results: list[Any]) -> list[_Kind]:
    return [result for result in results if isinstance(result, kind)]


def _decide(
    notes: Notes, earlier: Previous, time_span: Span | None, units_files: UnitsFiles, runner: Runner
) -> tuple[Decision | None, list[Any]]:
    if notes.settings.group_key:
        # It needs SciPy, which takes a while to load.
        from tfx_balance.writing import group_cut

        return group_cut.decide(notes, earlier, units_files, runner)
    if notes.settings.new_splits:
        return unit_cut.decide(notes, earlier, time_span, units_files, runner)
    return None, []


@dataclasses.dataclass(frozen=True)
class _Placer:
    notes: Notes
    split_of_portion: Indices
    by_order: Exchange
    ranks: Ranking
    by_slot: Exchange

    @property
    def slots_each(self) -> int:
        return int(ceil_div(self.notes.records, self.by_slot.tasks))

    def send(self, task: int, entries: Entries) -> Iterator[Output]:
        return self.by_order.send(task, map(self._parcel, copies.each_copy(entries)))

    def _parcel(self, entries: Entries) -> Parcel:
        cells, seed = self.notes.cells, self.notes.settings.seed
        order = randomness.seed_key(
            seed, Purpose.POOL_ORDER, entries["high"], entries["low"], entries["copy"]
        )
        line = (
            self.split_of_portion[entries["portion"]] * (len(cells.strata) + 1)
            + cells.stratum[entries["cell"]]
        )
        ranked = structs.make(
            _RANKED, len(entries), **structs.columns(entries) | {"order": order, "line": line}
        )
        return self.by_order.by_key(order, ranked)

    def order(self, task: int, addresses: list[Address]) -> Iterator[Output]:
        entries = self.by_order.receive(addresses).entries
        return self.ranks.start(
            task, entries.take(structs.order_by(entries["order"], entries["high"], entries["slot"]))
        )

    def send_places(self, task: int, entries: Entries, rank: Counts) -> Iterator[Output]:
        places = structs.make(PLACE, len(entries), slot=entries["slot"], rank=rank, line=entries["line"])
        return self.by_slot.send(task, [Parcel(places["slot"] // self.slots_each, places)])

    def save(self, task: int, addresses: list[Address]) -> Iterator[Output]:
        places, first = self.by_slot.receive(addresses).entries, task * self.slots_each
        expect("placing the records", len(places), min(self.slots_each, self.notes.records - first))
        in_order = np.empty_like(places)
        in_order.put(places["slot"] - first, places)
        self.notes.scratch.save_entries(f"places/{task}", in_order)
        yield Result(_Saved(len(places)))
