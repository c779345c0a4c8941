"""The values of lists, from the bytes that follow their heads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, starts
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices, at_every_byte
from tfx_balance.records.wire.fields import FIRST, IrregularError, body_of, most_steps, require

LONGEST_INTEGER = 10

# The arrays for the integers in this many bytes stay in the processor's cache.
_BYTES_AT_ONCE = 1 << 17


def floats(packed: Slices) -> Lists:
    lengths = packed.end - packed.begin
    if np.bitwise_or.reduce(lengths) & 3:
        raise IrregularError
    return Lists(packed.joined().view("<f4"), lengths >> 2)


def integers(packed: Slices) -> Lists:
    """Integers are written as lengths are, so each ends at a byte below 128."""
    lengths = packed.end - packed.begin
    filled = slice(None) if lengths.all() else lengths.nonzero()[0]
    require(packed.data.take(packed.end[filled] - 1) < 128)
    if lengths.max() <= LONGEST_INTEGER:
        values, sizes = _integers_at(packed.data, packed.begin[filled])
        if (sizes == lengths[filled]).all():
            return Lists(values, np.minimum(lengths, 1))

    # A zero in front makes every integer begin after a byte below 128.
    data = np.concatenate([np.zeros(1, np.uint8), packed.joined(), np.zeros(3, np.uint8)])
    opens, ends = data[:-4] < 128, lengths.cumsum()
    values, before, done = np.empty(np.count_nonzero(opens), np.int64), np.zeros(len(ends) + 1, np.int64), 0
    for low in range(0, len(opens), _BYTES_AT_ONCE):
        at = opens[low : low + _BYTES_AT_ONCE].nonzero()[0]
        values[done : done + len(at)] = _integers_at(
            data[low + 1 : low + _BYTES_AT_ONCE + 2 * LONGEST_INTEGER], at, False
        )[0]
        first, stop = ends.searchsorted([low, low + _BYTES_AT_ONCE], "right")
        before[first + 1 : stop + 1] = done + at.searchsorted(ends[first:stop] - low)
        done += len(at)
    return Lists(values, before[1:] - before[:-1])


def _integers_at(data: Array, at: Indices, sized: bool = True, words: int = 3) -> tuple[Array, Counts]:
    """The integer that begins at each place, and perhaps its bytes. They are read four at a time."""
    words_at = at_every_byte(data, "<u4")
    # `take` first copies the whole view, which pays where most of it is wanted.
    word = words_at.take(at) if len(data) < 4 * len(at) else words_at[at]
    ends = ~word & 0x80808080
    own = ends ^ (ends - 1)
    word &= own
    word = word & 0x007F007F | (word & 0x7F007F00) >> 1
    values = (word & 0x3FFF | (word & 0x3FFF0000) >> 2).astype(np.int64)
    sizes = (own & 0x01010101) * 0x01010101 >> 24 if sized else own
    if not ends.all():
        if words == 1:
            raise IrregularError
        longer = (ends == 0).nonzero()[0]
        high, more = _integers_at(data, at[longer] + 4, True, words - 1)
        require(more <= LONGEST_INTEGER - 4)
        values[longer] |= high << 28
        sizes[longer] += more
    return values, sizes


def strings(lists: Slices, copy: Callable[[Slices], Any]) -> Lists:
    """Each string is a field of its own, so step n finds string n of every list that has one."""
    counts = np.zeros(len(lists), np.int64)
    owner = (lists.begin < lists.end).nonzero()[0]
    at, stop, steps = lists.begin.take(owner), lists.end.take(owner), []
    while len(owner):
        body, end = body_of(lists.data, at)
        require((lists.data.take(at) == FIRST) & (end <= stop))
        steps.append((owner, body, end))
        if len(steps) > most_steps(lists):
            raise IrregularError
        counts[owner] = len(steps)
        going = (end < stop).nonzero()[0]
        owner, at, stop = owner.take(going), end.take(going), stop.take(going)
    if len(steps) == 1:
        return Lists(copy(Slices(lists.data, body, end)), counts)
    first, (begins, ends) = starts(counts), np.empty((2, counts.sum()), np.int64)
    for n, (owner, body, end) in enumerate(steps):
        begins[first[owner] + n], ends[first[owner] + n] = body, end
    return Lists(copy(Slices(lists.data, begins, ends)), counts)
