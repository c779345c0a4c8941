"""Ranges of time, and the search for those that give each split its share.

Times are uint64 *ticks* here, in the order of the times that they stand for.
"""

import dataclasses

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices, Keys, ceil_div
from tfx_balance.planning import splits
from tfx_balance.planning.splits import NOT_PLACED, Subsets
from tfx_balance.structs import Entries

# It is later than every time, and in no range.
NO_TIME = 2**64 - 1

_BUCKET = np.dtype([("first", "<u8"), ("records", "<i8")])
# The histogram of a round has at most about 2 ** this many buckets.
_BITS = 20


@dataclasses.dataclass(frozen=True)
class TimeRanges:
    """Subset i has the ticks from `starts[i]` up to, but without, `ends[i]`."""

    starts: Keys
    ends: Keys

    def subset_at(self, ticks: Keys) -> Indices:
        """`NOT_PLACED` for a tick in no range."""
        order = np.lexsort((self.ends, self.starts))
        found = order[np.searchsorted(self.starts[order], ticks, side="right") - 1]
        return np.where((self.starts[found] <= ticks) & (ticks < self.ends[found]), found, NOT_PLACED)

    def only_inside(self, ticks: Keys) -> Keys:
        return np.where(self.subset_at(ticks) == NOT_PLACED, np.uint64(NO_TIME), ticks)


@dataclasses.dataclass(frozen=True)
class TimeSearch:
    """Finds the cuts without sorting the records. Equal times go where most of them belong.

    Each cut lies in a window of `2 ** bits` ticks. The first covers all times, and each round of `histogram` and
    `narrowed` shrinks it to the bucket that holds the cut, until that is a single tick.

    Attributes:
        cuts: How many there are. Those that lie after all records come last, and have no window.
        firsts, ahead, inside: For each window, its first tick, its records ahead of the cut, and all its records.
    """

    cuts: int
    last_tick: int
    bits: int
    firsts: Keys
    ahead: Counts
    inside: Counts

    @classmethod
    def start(cls, subsets: Subsets, placed: Counts, free: int, ticks: tuple[int, int]) -> "TimeSearch":
        """`placed` are the records that each subset has already, and `ticks` the first and the last."""
        no_key = np.zeros(1, np.uint64)
        targets = subsets.targets(np.array([placed.sum() + free]), no_key)
        ahead = splits.apportion(np.array([free]), splits.shortfalls(targets, placed), no_key)[0].cumsum()[
            :-1
        ]
        ahead, bits = ahead[ahead < free], _window_bits(ticks)
        firsts = _rounded(np.full(len(ahead), ticks[0], np.uint64), bits)
        return cls(len(subsets) - 1, ticks[1], bits, firsts, ahead, np.full(len(ahead), free))

    @staticmethod
    def rounds(subsets: Subsets, ticks: tuple[int, int]) -> int:
        return int(ceil_div(_window_bits(ticks), _BITS - (len(subsets) - 1).bit_length()))

    @property
    def _bucket_bits(self) -> int:
        return max(self.bits - _BITS + self.cuts.bit_length(), 0)

    def histogram(self, ticks: Keys, records: Counts) -> Entries:
        inside = np.isin(_rounded(ticks, self.bits), self.firsts)
        first = _rounded(ticks[inside], self._bucket_bits)
        return structs.totals(
            structs.make(_BUCKET, len(first), first=first, records=records[inside]), ["first"]
        )

    def narrowed(self, buckets: Entries) -> "TimeSearch":
        """Takes the histogram of all free records."""
        before = buckets["records"].cumsum() - buckets["records"]
        place = before[np.searchsorted(buckets["first"], self.firsts)] + self.ahead
        holding = np.searchsorted(before, place, side="right") - 1
        window = buckets["first"][holding], place - before[holding], buckets["records"][holding]
        return TimeSearch(self.cuts, self.last_tick, self._bucket_bits, *window)

    @property
    def ranges(self) -> TimeRanges:
        edges = np.full(self.cuts + 2, self.last_tick + 1, np.uint64)
        edges[1 : len(self.firsts) + 1] = self.firsts + (2 * self.ahead > self.inside).astype(np.uint64)
        edges[0], edges[-1] = 0, NO_TIME
        return TimeRanges(edges[:-1], edges[1:])


def _window_bits(ticks: tuple[int, int]) -> int:
    return max((ticks[0] ^ ticks[1]).bit_length(), 1)


def _rounded(ticks: Keys, bits: int) -> Keys:
    return ticks & np.uint64(2**64 - 2**bits)
