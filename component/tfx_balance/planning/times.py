"""Finds the times at which to cut, without sorting the records.

Each cut is narrowed down by histograms: the first covers all times, and the next only the bucket that holds
the cut. Times are uint64 ticks here, in the order of the times that they stand for.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices, Keys
from tfx_balance.planning import splits
from tfx_balance.planning.splits import Portions
from tfx_balance.structs import Entries

BUCKET = np.dtype([("first", "<u8"), ("records", "<i8")])

# All histograms of a round have at most about 2 ** this many buckets.
_BITS = 20


@dataclasses.dataclass(frozen=True)
class Windows:
    """The stretches of `2 ** bits` ticks that hold a cut, to be counted in buckets of `2 ** bucket_bits`."""

    firsts: Keys
    bits: int
    bucket_bits: int

    def histogram(self, ticks: Keys, weights: Counts) -> Entries:
        inside = np.isin(_rounded(ticks, self.bits), self.firsts)
        first = _rounded(ticks[inside], self.bucket_bits)
        return structs.totals(
            structs.make(BUCKET, len(first), first=first, records=weights[inside]), ["first"]
        )


def _rounded(ticks: Keys, bits: int) -> Keys:
    return ticks & np.uint64(2**64 - 2**bits)


def cut_times(
    portions: Portions, placed: Counts, free: int, span: tuple[int, int], count: Callable[[Windows], Entries]
) -> Keys:
    """The tick from which each portion after the first begins. Equal times go where most of them belong.

    Args:
        placed, free: The records that each portion has already, and those still to place.
        span: The first and the last tick.
        count: Gives the histogram of all free records.
    """
    no_key = np.zeros(1, np.uint64)
    targets = portions.targets(np.array([placed.sum() + free]), no_key)
    ahead = splits.apportion(np.array([free]), splits.shortfalls(targets, placed), no_key)[0].cumsum()[:-1]
    cuts = np.full(len(ahead), min(span[1] + 1, 2**64 - 1), np.uint64)
    inner = np.flatnonzero(ahead < free)
    if not len(inner):
        return cuts
    # For each cut: the first tick of its window, the records of the window ahead of it, and all of the window's.
    bits, ahead, records = max((span[0] ^ span[1]).bit_length(), 1), ahead[inner], np.zeros(0, np.int64)
    firsts = _rounded(np.full(len(inner), span[0], np.uint64), bits)
    while bits:
        windows = Windows(np.unique(firsts), bits, max(bits - _BITS + len(inner).bit_length(), 0))
        buckets = count(windows)
        before = buckets["records"].cumsum() - buckets["records"]
        place = before[np.searchsorted(buckets["first"], firsts)] + ahead
        holding = np.searchsorted(before, place, side="right") - 1
        firsts, records, ahead = (
            buckets["first"][holding],
            buckets["records"][holding],
            place - before[holding],
        )
        bits = windows.bucket_bits
    cuts[inner] = firsts + (2 * ahead > records).astype(np.uint64)
    return cuts


def portion_at(cuts: Keys, ticks: Keys) -> Indices:
    return np.searchsorted(cuts, ticks, side="right")
