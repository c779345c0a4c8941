"""Ranges of time, and those that give each split its share.

Times are uint64 *ticks* here, in the order of the times that they stand for.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices, Keys
from tfx_balance.planning.splits import NOT_PLACED, Folding

# It is later than every time, and in no range.
NO_TIME = 2**64 - 1


@dataclasses.dataclass(frozen=True)
class TimeRanges:
    """Fold i has the ticks from `starts[i]` up to, but without, `ends[i]`."""

    starts: Keys
    ends: Keys

    def fold_at(self, ticks: Keys) -> Indices:
        """`NOT_PLACED` for a tick in no range."""
        order = np.lexsort((self.ends, self.starts))
        found = order[np.searchsorted(self.starts[order], ticks, side="right") - 1]
        return np.where((self.starts[found] <= ticks) & (ticks < self.ends[found]), found, NOT_PLACED)

    def only_inside(self, ticks: Keys) -> Keys:
        return np.where(self.fold_at(ticks) == NOT_PLACED, np.uint64(NO_TIME), ticks)


class TimedUnits(NamedTuple):
    """For some units, the tick by which each goes, its records, and the fold that `previous` has for it, if any."""

    ticks: Keys
    records: Counts
    held: Indices

    def folds(self, ranges: TimeRanges, folding: Folding) -> Indices:
        """Time wins, but `previous` holds one way: a unit may move to an earlier fold, and never to a later one."""
        unit = np.arange(len(self.ticks))
        return folding.safest(np.append(ranges.fold_at(self.ticks), self.held), np.append(unit, unit))


def at_ratios(pieces: Iterable[TimedUnits], folding: Folding, last_tick: int) -> TimeRanges:
    """The ranges that give each fold its share, earliest first. Equal times go where most of them belong.

    Args:
        pieces: All units, in any order. They are read several times.
        last_tick: That of the latest record. A fold that is to get nothing begins after it.
    """

    def records_before(ticks: Keys) -> Counts:
        edges, counts = np.unique(ticks), np.zeros(ticks.size + 1, np.int64)
        for times, records, _ in pieces:
            counts += structs.sum_by(np.searchsorted(edges, times, side="right"), records, len(counts))
        return counts.cumsum()[np.searchsorted(edges, ticks)]

    total = np.array([sum(units.records.sum() for units in pieces)])
    ahead = folding.targets(total, np.zeros(1, np.uint64))[0].cumsum()[:-1]

    # A cut falls within the last tick that has at most `ahead` records before it. That is found a byte at a time.
    tick = np.zeros(len(ahead), np.uint64)
    for shift in range(56, -1, -8):
        tried = tick[:, None] | np.arange(256, dtype=np.uint64) << np.uint64(shift)
        tick = np.where(records_before(tried) <= ahead[:, None], tried, np.uint64(0)).max(axis=1)
    before, through = records_before(np.array([tick, tick + np.uint64(1)]))
    cuts = np.where(ahead < total, tick + (2 * ahead > before + through), np.uint64(last_tick + 1))
    edges = np.array([0, *np.maximum(cuts, _earlier_cuts(pieces, len(folding))).tolist(), NO_TIME], np.uint64)
    return TimeRanges(edges[:-1], edges[1:])


def _earlier_cuts(pieces: Iterable[TimedUnits], folds: int) -> Keys:
    """Where the cuts of `previous` lay, or 0. No cut goes back past those, as it would when older records are added.

    That is just after the units held before a cut, unless a corrected time has taken one of them past the next fold's.
    """
    starts, ends = np.full(folds, NO_TIME, np.uint64), np.zeros(folds, np.uint64)
    for ticks, _, held in pieces:
        np.minimum.at(starts, held[held >= 0], ticks[held >= 0])
        np.maximum.at(ends, held[held >= 0], ticks[held >= 0] + np.uint64(1))
    return np.minimum(np.maximum.accumulate(ends)[:-1], np.minimum.accumulate(starts[::-1])[::-1][1:])
