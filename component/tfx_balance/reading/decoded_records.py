"""Decoded records, from which batches are gathered. A record that comes many times is decoded once."""

import contextlib
import math
import mmap
from typing import Any, NamedTuple

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, ranges, starts
from tfx_balance.reading.columns import ChosenColumns, ColumnSet, Key
from tfx_balance.records.decoding import SparseLists
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices
from tfx_balance.records.values import NUMPY_TYPES


class BatchedLists(NamedTuple):
    """The lists of a set of features in some batches. `counts` has the shape (steps, features, batch size)."""

    names: list[Key]
    values: Array
    counts: Counts


class DecodedRecords:
    """Has a row for each of `counts[i]` records of about `record_bytes[i]`, and takes memory as they are filled.

    One thread may fill it, while others gather from rows that are filled already.
    """

    def __init__(self, columns: ChosenColumns, counts: Counts, record_bytes: Counts) -> None:
        self._columns = columns
        self._dense = [_mapped((counts.sum(), each.lengths.sum()), each.held_as) for each in columns.dense]
        self._lists = [_DecodedLists(each, counts, record_bytes) for each in columns.lists]

    def fill(self, rows: Indices, records: Slices) -> None:
        """The rows ascend."""
        dense, lists = self._columns.decode(records)
        # A slice is copied faster than single rows.
        where = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
        for matrix, decoded in zip(self._dense, dense, strict=True):
            matrix[where] = decoded
        for held, found in zip(self._lists, lists, strict=True):
            held.fill(where, len(rows), found)

    def gather(self, rows: Indices) -> tuple[dict[Key, Array], list[BatchedLists]]:
        """New arrays for rows of the shape (steps, batch size). Dense columns have the batches end to end."""
        dense: dict[Key, Array] = {}
        for each, matrix in zip(self._columns.dense, self._dense, strict=True):
            taken, ends = matrix.take(rows.ravel(), axis=0), each.lengths.cumsum().tolist()
            for (key, feature), first, end in zip(each.features.items(), [0, *ends], ends, strict=False):
                dense[key] = np.ascontiguousarray(taken[:, first:end]).reshape(rows.size, *feature.shape)
        return dense, [held.gather(rows) for held in self._lists]


class _DecodedLists:
    """Holds a set of list features as a sparse matrix does: a feature that a record lacks takes no room."""

    def __init__(self, columns: ColumnSet, counts: Counts, record_bytes: Counts) -> None:
        self._names, self._type = list(columns.features), NUMPY_TYPES[columns.type]
        # By row, its first list and the number of its lists.
        self._rows = _mapped((counts.sum(), 2), np.int64)
        # By list, its column, its first value and the number of its values.
        self._lists = _GrowingArray(int(columns.most_lists(record_bytes) @ counts), (3,), np.int64)
        self._values = _GrowingArray(int(columns.most_values(record_bytes) @ counts), (), columns.held_as)

    def fill(self, where: Indices | slice, records: int, found: SparseLists) -> None:
        first_value = self._values.append(found.lists.values) + starts(found.lists.counts)
        first_list = self._lists.append(np.column_stack([found.column, first_value, found.lists.counts]))
        lists = np.bincount(found.record, minlength=records)
        self._rows[where] = np.column_stack([first_list + starts(lists), lists])

    def gather(self, rows: Indices) -> BatchedLists:
        (steps, size), features = rows.shape, len(self._names)
        first_list, lists = self._rows.take(rows.ravel(), axis=0).T
        column, first_value, values = self._lists.array.take(ranges(first_list, lists), axis=0).T
        first, counts = np.zeros((2, steps * features * size), np.int64)
        in_column_0 = np.add.outer(np.arange(steps) * features * size, np.arange(size)).repeat(lists)
        where = in_column_0 + column * size
        first[where], counts[where] = first_value, values
        where.sort()
        gathered = Lists.gather(self._values.array, first[where], counts[where]).values
        return BatchedLists(
            self._names, gathered.astype(self._type, copy=False), counts.reshape(steps, features, size)
        )


class _GrowingArray:
    """The expected length comes from the mean length of the records. Growing needs a copy, so it has room to spare."""

    def __init__(self, expected: int, item_shape: tuple[int, ...], dtype: Any) -> None:
        self.array, self._used = _mapped((expected + expected // 16, *item_shape), dtype), 0

    def append(self, items: Array) -> int:
        """Returns where they begin."""
        first, end = self._used, self._used + len(items)
        if end > len(self.array):
            grown = _mapped((end + end // 4, *self.array.shape[1:]), self.array.dtype)
            grown[:first] = self.array[:first]
            self.array = grown
        self.array[first:end], self._used = items, end
        return first


def _mapped(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array whose memory goes back to the system with it. `malloc` would keep it for reuse."""
    size = int(math.prod(shape)) * np.dtype(dtype).itemsize
    if not size or np.dtype(dtype).hasobject:
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    # Large pages fill several times as fast, but only Linux has them, and not every Linux.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
