"""A list of values for each of many records."""

import dataclasses

import numpy as np

from tfx_balance.arrays import Array, Counts, Mask, owners


@dataclasses.dataclass(frozen=True)
class Lists:
    """[[7, 8], [], [9]] has the `values` 7, 8, 9 and the `counts` 2, 0, 1. Strings are `bytes` objects."""

    values: Array
    counts: Counts

    def keep(self, wanted: Mask, values: Array) -> "Lists":
        """The lists of `values`, which stand in for the present ones, without those that are not wanted."""
        return Lists(values[wanted], np.bincount(owners(self.counts)[wanted], minlength=len(self.counts)))

    def padded(self, width: int) -> Array:
        """One row for each list, filled up with 0 or b"". No list may be longer."""
        rows = np.full(
            (len(self.counts), width), b"" if self.values.dtype == object else 0, self.values.dtype
        )
        rows[np.arange(width) < self.counts[:, None]] = self.values
        return rows
