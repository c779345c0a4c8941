"""Many stretches of one buffer, and many lists of values, handled together."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Counts, Indices, Mask, owners, ranges, starts

# From this mean length on, a Python loop over the slices costs less than copying them once more.
_LARGE_BYTES = 4 << 10

# Texts this short on average, such as categories and words, are likely to repeat.
_SHORT_BYTES = 32

# A buffer of records ends with this many zeros, so that a decoder may look a little past the last one.
PADDING_BYTES = 64

# Numbers are a NumPy array. Strings are one of `bytes` objects, or an Arrow array of large_binary.
Values: TypeAlias = Array | pa.LargeBinaryArray


@dataclasses.dataclass(frozen=True)
class Slices:
    """Slice i is `data[begin[i]:end[i]]`, of an array of bytes. Slices may overlap, and come in any order."""

    data: Array
    begin: Indices
    end: Indices

    @classmethod
    def padded(cls, records: pa.LargeBinaryArray) -> "Slices":
        """A copy of these records."""
        offsets = offsets_of(records) - offsets_of(records)[0]
        return cls(join([bytes_of(records), bytes(PADDING_BYTES)]), offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.begin)

    def take(self, which: Indices | slice) -> "Slices":
        return Slices(self.data, self.begin[which], self.end[which])

    def to_arrow(self) -> pa.LargeBinaryArray:
        """A copy of each."""
        lengths = self.end - self.begin
        if (total := lengths.sum()) >= _LARGE_BYTES * len(self):
            return from_lengths(lengths, join(self._views()))
        # With the offsets 0, begin[0], end[0], begin[1], ..., every second value is a slice, and only those are taken.
        # Arrow sets aside room by the distance from the first offset to the last.
        offsets = np.zeros(2 * len(self) + 2, np.int64)
        offsets[1:-1:2], offsets[2::2] = self.begin, self.end
        offsets[-1] = min(2 * total + len(offsets), len(self.data))
        return from_offsets(offsets, self.data).take(np.arange(1, len(offsets) - 1, 2))

    def to_objects(self) -> Array:
        """Each as Python's `bytes`."""
        if (self.end - self.begin).sum() > _LARGE_BYTES * len(self):
            return np.fromiter(map(memoryview.tobytes, self._views()), object, len(self))
        return as_objects(self.to_arrow())

    def _views(self) -> list[memoryview]:
        data = self.data.data
        return [data[begin:end] for begin, end in zip(self.begin.tolist(), self.end.tolist(), strict=True)]

    def joined(self) -> Array:
        """The bytes of all, end to end."""
        lengths = self.end - self.begin
        longest, filled = int(lengths.max(initial=0)), np.count_nonzero(lengths)
        if not longest:
            return np.empty(0, np.uint8)
        if lengths.sum() == longest * filled:
            begin = self.begin if filled == len(self) else self.begin[lengths > 0]
            return at_every_byte(self.data, f"V{longest}")[begin].view(np.uint8)
        return bytes_of(self.to_arrow())


def offsets_of(records: pa.LargeBinaryArray) -> Indices:
    """Where each record begins in the array's data buffer, and then where the last one ends."""
    return np.frombuffer(records.buffers()[1], np.int64, len(records) + 1, 8 * records.offset)


def bytes_of(records: pa.LargeBinaryArray) -> Array:
    """A view of the records, end to end."""
    offsets = offsets_of(records)
    return np.frombuffer(records.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def map_texts(function: Callable[[pa.LargeBinaryArray], Array], texts: pa.LargeBinaryArray) -> Array:
    """Applies a function that gives one result for each text. Equal short texts share theirs."""
    if len(bytes_of(texts)) >= _SHORT_BYTES * len(texts):
        return function(texts)
    distinct = texts.dictionary_encode()
    return function(distinct.dictionary).take(distinct.indices.to_numpy())


def as_objects(texts: pa.LargeBinaryArray) -> Array:
    """Each as Python's `bytes`."""
    return map_texts(lambda each: each.to_numpy(zero_copy_only=False), texts)


def from_offsets(offsets: Indices, data: Any) -> pa.LargeBinaryArray:
    """A view whose record i is `data[offsets[i]:offsets[i + 1]]`."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def from_lengths(lengths: Counts, data: Any) -> pa.LargeBinaryArray:
    """A view of the records that lie end to end in a buffer."""
    return from_offsets(np.append(0, np.cumsum(lengths, dtype=np.int64)), data)


def join(buffers: Iterable[Any]) -> Array:
    """Their bytes, end to end. NumPy asks for large pages, which fill several times as fast as Python's or Arrow's."""
    return np.concatenate([np.empty(0, np.uint8), *(np.frombuffer(each, np.uint8) for each in buffers)])


def concatenate(arrays: Sequence[pa.LargeBinaryArray]) -> pa.LargeBinaryArray:
    if len(arrays) == 1:
        return arrays[0]
    lengths = np.concatenate([np.empty(0, np.int64), *(np.diff(offsets_of(each)) for each in arrays)])
    return from_lengths(lengths, join(map(bytes_of, arrays)))


def at_every_byte(data: Array, dtype: str) -> Array:
    """A view whose item i is the value of this type that begins at byte i."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


@dataclasses.dataclass(frozen=True)
class Lists:
    """[[7, 8], [], [9]] has the `values` 7, 8, 9 and the `counts` 2, 0, 1."""

    values: Values
    counts: Counts

    @classmethod
    def gather(cls, values: Values, first: Indices, counts: Counts) -> "Lists":
        """List i is a copy of `counts[i]` of the values, from `first[i]` on."""
        if (counts == 1).all():
            return cls(values.take(first), counts)
        if not isinstance(values, np.ndarray) or values.dtype == object:
            return cls(values.take(ranges(first, counts)), counts)
        in_bytes = Slices(values.view(np.uint8), first * values.itemsize, (first + counts) * values.itemsize)
        return cls(in_bytes.joined().view(values.dtype), counts)

    def keep(self, wanted: Mask, values: Array) -> "Lists":
        """The lists of `values`, which stand in for the present ones, without those that are not wanted."""
        return Lists(values[wanted], np.bincount(owners(self.counts)[wanted], minlength=len(self.counts)))

    def padded(self, width: int) -> Array:
        """One row for each list, filled up with 0 or b"". No list may be longer."""
        shape, dtype = (len(self.counts), width), self.values.dtype
        rows = np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)
        rows[np.arange(width) < self.counts[:, None]] = self.values
        return rows


def reduce_runs(operation: np.ufunc, values: Array, counts: Counts) -> Array:
    """Reduces each of the consecutive runs of these lengths to one value. An empty run gives 0."""
    reduced, filled = np.zeros(len(counts), values.dtype), counts.nonzero()[0]
    reduced[filled] = operation.reduceat(values, starts(counts)[filled])
    return reduced
