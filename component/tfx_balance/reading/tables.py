"""Decoded records, from which batches are gathered. A record that comes many times is decoded once."""

import math
import threading

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, ranges, starts
from tfx_balance.reading.columns import Columns, Key
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices
from tfx_balance.records.values import NUMPY_TYPES, ValueType


class Table:
    """Has a slot for each of `counts[i]` records of about `record_bytes[i]`, and takes memory as they are filled.

    Several threads may fill it, while others gather from slots that are filled already.
    """

    def __init__(self, columns: Columns, counts: Counts, record_bytes: Counts) -> None:
        slots = int(counts.sum())
        self._columns, self._lock = columns, threading.Lock()
        self._dense = {
            each: np.empty((slots, columns.width(each)), NUMPY_TYPES[each]) for each in columns.dense
        }
        # The values of all lists of a type lie in one heap, and a slot holds where its own begin and end.
        self._bounds = {key: np.empty((slots, 2), np.int64) for key in columns.lists}
        self._heaps = {
            each: np.empty(int(columns.list_values(each, record_bytes) @ counts), columns.list_types[each])
            for each in {feature.type for feature in columns.lists.values()}
        }
        self._used = dict.fromkeys(self._heaps, 0)

    def fill(self, slots: Indices, records: Slices) -> None:
        dense, lists = self._columns.decode(records)
        # Slots ascend, and a stretch is copied faster than single rows.
        where = slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] == len(slots) - 1 else slots
        for value_type, features in self._columns.dense.items():
            parts, rows = [dense[key] for key in features], self._dense[value_type]
            if isinstance(where, slice):
                np.concatenate(parts, axis=1, out=rows[where])
            else:
                rows[where] = np.concatenate(parts, axis=1)
        for key, found in lists.items():
            begin = self._append(self._columns.lists[key].type, found.values) + starts(found.counts)
            self._bounds[key][where] = np.column_stack([begin, begin + found.counts])

    def _append(self, value_type: ValueType, values: Array) -> int:
        with self._lock:
            heap, used = self._heaps[value_type], self._used[value_type]
            end = self._used[value_type] = used + len(values)
            if end > len(heap):
                grown = np.empty(end + end // 4, heap.dtype)
                grown[:used] = heap[:used]
                heap = self._heaps[value_type] = grown
            heap[used:end] = values
        return used

    def gather(self, slots: Indices) -> dict[Key, Array | Lists]:
        """Each column at these slots. The arrays are new and contiguous."""
        gathered: dict[Key, Array | Lists] = {}
        for value_type, features in self._columns.dense.items():
            rows, first = self._dense[value_type].take(slots, axis=0), 0
            for key, feature in features.items():
                end = first + math.prod(feature.shape)
                gathered[key] = np.ascontiguousarray(rows[:, first:end]).reshape(len(slots), *feature.shape)
                first = end
        for key, feature in self._columns.lists.items():
            heap, (begin, stop) = self._heaps[feature.type], self._bounds[key].take(slots, axis=0).T
            if feature.type == "string":
                values = heap[ranges(begin, stop - begin)]
            else:
                in_bytes = Slices(heap.view(np.uint8), begin * heap.itemsize, stop * heap.itemsize)
                values = in_bytes.joined().view(heap.dtype).astype(NUMPY_TYPES[feature.type], copy=False)
            gathered[key] = Lists(values, stop - begin)
        return gathered
