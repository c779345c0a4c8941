"""Cuts new splits where a unit is a group.

The groups are counted apart from the records, so a huge one costs no more than a small one. One task holds a
few numbers for each pair of group and cell, and cuts them all. See `planning.groups` for the method.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tfx_balance import limits, randomness, structs
from tfx_balance.arrays import Indices, Keys, Mask
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.planning import groups, times
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.splits import NOT_PLACED, Portions
from tfx_balance.structs import Entries
from tfx_balance.writing import cutting, previous
from tfx_balance.writing.combination import Combination
from tfx_balance.writing.copies import Job, Notes, Then
from tfx_balance.writing.cutting import UnitsFiles, UnitsWritten
from tfx_balance.writing.runners import Output, Runner, Step

_PAIR = np.dtype([("group", "<u8"), ("cell", "<u4"), ("count", "<i8"), ("tick", "<u8")])
_PAIRS_BY, _EARLIEST = ["group", "cell"], ["tick"]


class _Cut(NamedTuple):
    """`table` is a scratch file of the sorted groups, and then their portions."""

    table: str
    written: UnitsWritten
    time_cuts: Keys | None


@dataclasses.dataclass(frozen=True)
class GroupDecision:
    notes: Notes
    table: str
    time_cuts: Keys | None

    def job(self, then: Then) -> Job:
        return self.notes.numbered(functools.partial(self._look_up, then))

    @functools.cached_property
    def _portions(self) -> tuple[Keys, Indices]:
        """Each worker loads this once."""
        data = files.read(self.table)
        keys = np.frombuffer(data, np.uint64, len(data) // 10)
        return keys, np.frombuffer(data, np.int16, offset=keys.nbytes)

    def _look_up(self, then: Then, task: int, entries: Entries) -> Iterator[Output]:
        keys, portions = self._portions
        entries["portion"] = portions[np.searchsorted(keys, entries["group"])]
        yield from cutting.count_past_cut(entries, self.time_cuts)
        yield from then(task, entries)


def decide(
    notes: Notes, earlier: previous.Previous, units_files: UnitsFiles, runner: Runner
) -> tuple[GroupDecision, list[Any]]:
    """Returns the decision, and the results of the job that it took."""
    check = functools.partial(check_limits, str(notes.settings.group_key))
    pairs = Combination.of_entries(notes.scratch, "Groups", _PAIRS_BY, _EARLIEST, check)
    pairs = dataclasses.replace(pairs, finish=functools.partial(_cut, notes, earlier, units_files))
    cut, _ = pairs.run(
        runner, len(notes.files_by_task), Step("CountGroups", functools.partial(_count, notes, pairs))
    )
    return GroupDecision(notes, cut.table, cut.time_cuts), [cut.written]


def _count(notes: Notes, pairs: Combination, task: int, _: list[Any]) -> Iterator[Output]:
    loaded = (structs.make(_PAIR, len(entries), **structs.columns(entries)) for entries in notes.load(task))
    yield pairs.send(task, structs.totals(structs.join(_PAIR, loaded), _PAIRS_BY, _EARLIEST))


def check_limits(group_key: str, pairs: Entries) -> None:
    if (
        len(pairs) > limits.MAX_GROUP_CLASS_PAIRS
        or structs.opens_run(pairs["group"]).sum() > limits.MAX_GROUPS
    ):
        raise BalanceError(
            f"group_key={group_key!r} makes more than {limits.MAX_GROUPS:,} groups or "
            f"{limits.MAX_GROUP_CLASS_PAIRS:,} pairs of group and class. Hash it into fewer buckets "
            "upstream and group by the bucket, which still keeps each group in one split."
        )


def _cut(notes: Notes, earlier: previous.Previous, units_files: UnitsFiles, pairs: Entries) -> _Cut:
    portions, opens = Portions.of(notes.settings), structs.opens_run(pairs["group"])
    today = pairs["group"][opens]
    known, portion = _with_earlier(today, earlier)
    present = np.searchsorted(known, today)
    placed = portion[present].astype(np.int64)
    time_cuts = None
    if notes.settings.time_key:
        time_cuts, portion[present] = _by_time(pairs, opens, placed, portions)
    else:
        portion[present] = _by_class(notes, pairs, opens, placed, portions)
    held = int(np.count_nonzero(placed != NOT_PLACED))
    written = UnitsWritten(units_files.write(0, known, 0, portion), len(today), held)
    return _Cut(notes.scratch.add(today.tobytes() + portion[present].tobytes()), written, time_cuts)


def _with_earlier(today: Keys, earlier: previous.Previous) -> tuple[Keys, Indices]:
    """All groups of today and of earlier days, sorted, and the portion that each has so far."""
    units = [file.read() for file in earlier.files]
    keys = np.concatenate([today, *(each["high"] for each in units)])
    portion = np.concatenate(
        [np.full(len(today), NOT_PLACED), *(each["portion"] for each in units)], dtype=np.int16
    )
    order = np.argsort(keys, kind="stable")
    opens = structs.opens_run(keys[order])
    return keys[order[opens]], previous.agreed(portion[order], opens)[opens]


def _by_time(pairs: Entries, opens: Mask, placed: Indices, portions: Portions) -> tuple[Keys, Indices]:
    """A group goes by its earliest time."""
    firsts, free = np.flatnonzero(opens), placed == NOT_PLACED
    ticks, weight = np.minimum.reduceat(pairs["tick"], firsts), np.add.reduceat(pairs["count"], firsts)
    held = np.bincount(placed[~free], weight[~free], len(portions)).astype(np.int64)
    span = int(ticks.min()), int(ticks.max())
    cuts = times.cut_times(
        portions,
        held,
        int(weight[free].sum()),
        span,
        lambda windows: windows.histogram(ticks[free], weight[free]),
    )
    return cuts, np.where(free, times.portion_at(cuts, ticks), placed)


def _by_class(notes: Notes, pairs: Entries, opens: Mask, placed: Indices, portions: Portions) -> Indices:
    cells, seed = notes.cells, notes.settings.seed
    bounds = np.append(np.flatnonzero(opens), len(pairs))
    columns = np.ascontiguousarray(pairs["count"]), pairs["cell"].astype(np.int32), bounds
    counts, class_keys = sparse.csr_matrix(columns, shape=(len(placed), len(cells))), cells.keys
    if cells.label_sets is not None:
        # Each label counts as a class. One more, which every record has, keeps the sizes of the splits.
        counts = counts @ sparse.hstack([cells.label_sets, np.ones((len(cells), 1), np.int64)], "csr")
        class_keys = randomness.seed_key(seed, Purpose.CELLS, np.append(cells.class_keys, np.uint64(0)))
    group_keys = randomness.seed_key(seed, Purpose.CUT_ORDER, pairs["group"][opens])
    return groups.cut_groups(counts, placed, portions, group_keys, class_keys)
