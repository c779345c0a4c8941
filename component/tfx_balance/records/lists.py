"""Many lists of values, in two arrays."""

import dataclasses
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Counts, Indices, Mask, owners, ranges, starts
from tfx_balance.records.slices import Slices

# Numbers are a NumPy array. Strings are one of `bytes` objects, or an Arrow array of large_binary.
Values: TypeAlias = Array | pa.LargeBinaryArray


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
