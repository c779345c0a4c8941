"""Decoded records, from which batches are gathered. A record that comes many times is decoded once."""

import contextlib
import math
import mmap
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance import structs
from tfx_balance.arrays import Array, Counts, Indices, ranges, starts
from tfx_balance.reading.chosen_columns import ChosenColumns, ColumnSet, Key
from tfx_balance.records.decoding import SparseLists
from tfx_balance.records.slices import Lists, Slices, Values, bytes_of, from_offsets, offsets_of

# Where the values of a list begin, how many they are, and which feature they belong to.
_LIST = np.dtype([("first", "<i8"), ("count", "<i4"), ("column", "<i4")])


class BatchedLists(NamedTuple):
    """The lists of a set of features in some batches. `counts` has the shape (steps, features, batch size).

    Strings are an Arrow array.
    """

    names: list[Key]
    values: Values
    counts: Counts


class DecodedRecords:
    """Has a row for each of `counts[i]` records of about `record_bytes[i]`, and takes memory as they are filled.

    One thread may fill it, while others gather from rows that are filled already.
    """

    def __init__(self, columns: ChosenColumns, counts: Counts, record_bytes: Counts) -> None:
        self._columns = columns
        self._dense = [_mapped((counts.sum(), each.lengths.sum()), each.held_as) for each in columns.dense]
        self._lists = [
            _DecodedLists(each, counts, columns.beside_dense(record_bytes)) for each in columns.lists
        ]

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
        self._names, self._type = list(columns.features), columns.type
        # By row, its first list and the number of its lists.
        self._rows = _mapped((counts.sum(), 2), np.int64)
        self._lists = _GrowingArray(int(columns.most_lists(record_bytes) @ counts), _LIST)
        values = int(columns.most_values(record_bytes) @ counts)
        self._values = (
            _GrowingStrings(values, int(record_bytes @ counts))
            if columns.type == "string"
            else _GrowingArray(values, columns.held_as)
        )

    def fill(self, where: Indices | slice, records: int, found: SparseLists) -> None:
        counts = found.lists.counts
        first_value = self._values.append(found.lists.values) + starts(counts)
        lists = structs.make(_LIST, len(counts), first=first_value, count=counts, column=found.column)
        each = np.bincount(found.record, minlength=records)
        self._rows[where, 0], self._rows[where, 1] = self._lists.append(lists) + starts(each), each

    def gather(self, rows: Indices) -> BatchedLists:
        (steps, size), features = rows.shape, len(self._names)
        first_list, each = self._rows.take(rows.ravel(), axis=0).T
        lists = self._lists.array.take(ranges(first_list, each))
        in_column_0 = np.add.outer(np.arange(steps) * (features * size), np.arange(size)).repeat(each)
        where = in_column_0 + lists["column"] * np.int64(size)
        counts = np.zeros((steps, features, size), np.int64)
        counts.ravel()[where] = lists["count"]
        if features > 1:
            # From record after record to feature after feature, within each step.
            lists = lists.take(structs.stable_order(where // size))
        values = Lists.gather(self._values.array, lists["first"], lists["count"].astype(np.int64)).values
        is_text = self._type == "string"
        return BatchedLists(self._names, values if is_text else values.astype(self._type, copy=False), counts)


class _GrowingArray:
    """The expected length comes from the mean length of the records. Growing needs a copy, so it has room to spare."""

    def __init__(self, expected: int, dtype: Any) -> None:
        self.array, self._used = _mapped((expected + expected // 16,), dtype), 0

    def append(self, items: Array) -> int:
        """Returns where they begin."""
        first, end = self._used, self._used + len(items)
        if end > len(self.array):
            grown = _mapped((end + end // 4,), self.array.dtype)
            grown[:first] = self.array[:first]
            self.array = grown
        self.array[first:end], self._used = items, end
        return first


class _GrowingStrings:
    """The same for strings, whose `array` is Arrow's."""

    def __init__(self, expected: int, expected_bytes: int) -> None:
        self._offsets, self._bytes = (
            _GrowingArray(expected + 1, np.int64),
            _GrowingArray(expected_bytes, np.uint8),
        )
        self._offsets.append(np.zeros(1, np.int64))
        self.array = pa.array([], pa.large_binary())

    def append(self, strings: pa.LargeBinaryArray) -> int:
        first, offsets = len(self.array), offsets_of(strings)
        self._offsets.append(offsets[1:] + (self._bytes.append(bytes_of(strings)) - offsets[0]))
        self.array = from_offsets(self._offsets.array[: first + len(strings) + 1], self._bytes.array)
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
