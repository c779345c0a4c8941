"""Many stretches of one buffer, handled together."""

import dataclasses

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Indices

# From this length on, a step of Python's for each slice costs less than one more copy.
_LARGE_BYTES = 4 << 10

# A buffer of records ends with this many zeros, so that a decoder may look a little past the last one.
PADDING_BYTES = 64


@dataclasses.dataclass(frozen=True)
class Slices:
    """Slice i is `data[begin[i]:end[i]]`, of an array of bytes. Slices may overlap, and come in any order."""

    data: Array
    begin: Indices
    end: Indices

    @classmethod
    def padded(cls, records: pa.LargeBinaryArray) -> "Slices":
        """A copy of these records."""
        offsets = offsets_of(records)
        data = np.frombuffer(records.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
        offsets = offsets - offsets[0]
        return cls(np.append(data, np.zeros(PADDING_BYTES, np.uint8)), offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.begin)

    def to_arrow(self) -> pa.LargeBinaryArray:
        """A copy of each."""
        if not len(self):
            return pa.array([], pa.large_binary())
        # Seen through these offsets, every second value is a slice, and the others are never looked at.
        # Arrow sets aside room by the distance from the first offset to the last.
        offsets = np.zeros(2 * len(self) + 2, np.int64)
        offsets[1:-1:2], offsets[2::2] = self.begin, self.end
        offsets[-1] = min(2 * (self.end - self.begin).sum() + len(offsets), len(self.data))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.data)]
        with_gaps = pa.LargeBinaryArray.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        return with_gaps.take(np.arange(1, len(offsets) - 1, 2))

    def to_objects(self) -> Array:
        """Each as Python's `bytes`."""
        if (self.end - self.begin).sum() > _LARGE_BYTES * len(self):
            data, bounds = self.data.data, zip(self.begin.tolist(), self.end.tolist(), strict=True)
            return np.fromiter((data[begin:end].tobytes() for begin, end in bounds), object, len(self))
        objects: Array = self.to_arrow().to_numpy(zero_copy_only=False)
        return objects

    def joined(self) -> Array:
        """The bytes of all, end to end."""
        lengths = self.end - self.begin
        total = int(lengths.sum())
        if not total:
            return np.empty(0, np.uint8)
        if lengths[0] * len(self) == total == lengths.max() * len(self):
            return at_every_byte(self.data, f"V{lengths[0]}")[self.begin].view(np.uint8)
        return np.frombuffer(self.to_arrow().buffers()[2], np.uint8, total)


def offsets_of(records: pa.LargeBinaryArray) -> Indices:
    """Where each record begins in the array's data buffer, and then where the last one ends."""
    return np.frombuffer(records.buffers()[1], np.int64, len(records) + 1, 8 * records.offset)


def at_every_byte(data: Array, dtype: str) -> Array:
    """A view whose item i is the value of this type that begins at byte i."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))
