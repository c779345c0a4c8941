"""Protobuf's wire format, read from many messages at once.

Every field of a tf.Example is a tag of one byte, a length and a body. Numbers are packed end to end in one body,
and each string is a field of its own. Whatever else protobuf allows raises `IrregularError`.
"""

import array

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, Mask, starts
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices, at_every_byte

# The tags of a message's fields 1, 2 and 3.
FIRST, SECOND, THIRD = 0x0A, 0x12, 0x1A

_LONGEST_LENGTH = 5
_LONGEST_INTEGER = 10

# With fewer messages than this, a loop in Python is quicker than NumPy's steps.
_FEW_MESSAGES = 16

# The arrays for the integers in this many bytes stay in the processor's cache.
_BYTES_AT_ONCE = 1 << 17


class IrregularError(Exception):
    """Some message is malformed, or is not laid out as protobuf's own writers do it."""


def require(holds: Mask) -> None:
    if np.count_nonzero(holds) < len(holds):
        raise IrregularError


def body_of(data: Array, at: Indices) -> tuple[Indices, Indices]:
    """Where the body of the field at each of these offsets begins and ends."""
    byte, body = data[1:].take(at, mode="clip"), at + 2
    # This asks whether all bytes are below 128, and takes a tenth of the time of NumPy's `max`.
    if byte.tobytes().isascii():
        return body, body + byte
    # A length has 7 bits in each byte, the lowest first. The eighth says that another byte follows.
    length, going = (byte & 127).astype(np.int64), byte >> 7
    for shift in range(7, 7 * _LONGEST_LENGTH, 7):
        byte = data.take(body, mode="clip") * going
        length |= (byte & 127).astype(np.int64) << shift
        body += going
        if not np.count_nonzero(going := byte >> 7):
            return body, body + length
    raise IrregularError


def fields_of(messages: Slices) -> tuple[Counts, Slices]:
    """How many fields each message has, and all those fields in order, each from its tag on.

    Only a field's length says where the next begins, so step n finds field n of every message that has one.
    """
    data, counts = messages.data, np.zeros(len(messages), np.int64)
    owner = (messages.begin < messages.end).nonzero()[0]
    at, stop = messages.begin.take(owner), messages.end.take(owner)
    # Each entry has some messages, a number n, and where their fields n, n + 1, ... begin.
    found: list[tuple[Indices, int, Array]] = []
    depth = 0
    while len(owner) >= _FEW_MESSAGES:
        steps = [at]
        while np.count_nonzero(going := (at := body_of(data, at)[1]) < stop) == len(at):
            steps.append(at)
        require(at <= stop)
        found.append((owner, depth, np.array(steps)))
        counts[owner] = depth = depth + len(steps)
        owner, at, stop = owner[going], at[going], stop[going]
    for one, first, last in zip(owner.tolist(), at.tolist(), stop.tolist(), strict=True):
        rest = _fields_of_one(data.data, first, last)
        found.append((np.array([one]), depth, rest[:, None]))
        counts[one] = depth + len(rest)

    first_field = starts(counts)
    if len(found) == 1:
        begin = found[0][2].T.ravel()
    else:
        begin = np.empty(counts.sum(), np.int64)
        for owner, depth, offsets in found:
            begin[first_field.take(owner) + np.arange(depth, depth + len(offsets))[:, None]] = offsets
    end, filled = np.empty_like(begin), counts.nonzero()[0]
    end[:-1] = begin[1:]
    end[(first_field + counts - 1).take(filled)] = messages.end.take(filled)
    return counts, Slices(data, begin, end)


def _fields_of_one(data: memoryview, at: int, stop: int) -> Indices:
    found = array.array("q")
    while at < stop:
        found.append(at)
        length = byte = data[at + 1]
        at, shift = at + 2, 7
        while byte > 127:
            if shift == 7 * _LONGEST_LENGTH:
                raise IrregularError
            byte = data[at]
            # The subtraction takes away the bit that said that this byte follows.
            length += (byte - 1) << shift
            at, shift = at + 1, shift + 7
        at += length
    if at > stop:
        raise IrregularError
    return np.frombuffer(found, np.int64)


def repeated(messages: Slices) -> tuple[Counts, Slices]:
    """For messages that hold only a repeated field 1: how many values each has, and their bodies."""
    data, counts, at = messages.data, np.ones(len(messages), np.int64), messages.begin
    begin, end = body_of(data, at) if (at < messages.end).all() else (at, at - 1)
    if not np.array_equal(end, messages.end):
        counts, fields = fields_of(messages)
        at = fields.begin
        begin, end = body_of(data, at)
    require(data.take(at) == FIRST)
    return counts, Slices(data, begin, end)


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
    if lengths.max(initial=0) <= _LONGEST_INTEGER:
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
            data[low + 1 : low + _BYTES_AT_ONCE + 2 * _LONGEST_INTEGER], at, False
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
        require(more <= _LONGEST_INTEGER - 4)
        values[longer] |= high << 28
        sizes[longer] += more
    return values, sizes
