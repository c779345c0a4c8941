"""Ranges of time, and those that give each split its share.

Times are uint64 *ticks* here, in the order of the times that they stand for.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices, Keys
from tfx_balance.planning import splits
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


def at_ratios(
    units: Iterable[tuple[Keys, Counts]], folding: Folding, held: Counts, last_tick: int
) -> TimeRanges:
    """The ranges that bring each fold to its share, earliest first. Equal times go where most of them belong.

    Args:
        units: Pieces with the tick and the records of each free unit, in any order. They are read several times.
        held: By fold, the records that it has already.
        last_tick: That of the latest record. A fold that is to get nothing begins after it.
    """

    def records_before(ticks: Keys) -> Counts:
        edges, counts = np.unique(ticks), np.zeros(ticks.size + 1, np.int64)
        for times, records in units:
            counts += structs.sum_by(np.searchsorted(edges, times, side="right"), records, len(counts))
        return counts.cumsum()[np.searchsorted(edges, ticks)]

    free, no_key = np.array([sum(records.sum() for _, records in units)]), np.zeros(1, np.uint64)
    targets = folding.targets(free + held.sum(), no_key)
    ahead = splits.quotas(free, targets, held, no_key)[0].cumsum()[:-1]

    # A cut falls within the last tick that has at most `ahead` records before it. That is found a byte at a time.
    tick = np.zeros(len(ahead), np.uint64)
    for shift in range(56, -1, -8):
        tried = tick[:, None] | np.arange(256, dtype=np.uint64) << np.uint64(shift)
        tick = np.where(records_before(tried) <= ahead[:, None], tried, np.uint64(0)).max(axis=1)
    before, through = records_before(np.array([tick, tick + np.uint64(1)]))
    cuts = np.where(ahead < free, tick + (2 * ahead > before + through), np.uint64(last_tick + 1))
    edges = np.array([0, *cuts.tolist(), NO_TIME], np.uint64)
    return TimeRanges(edges[:-1], edges[1:])
