"""The one reader under all input functions: from the index of a batch to the decoded batches there.

It works a segment at a time: a run of consecutive batches, whose records are decoded together. If all records
fit the memory budget, they are kept once decoded, and the segments share them. Otherwise the reader streams, and each
segment has its own `DecodedRecords`.

A streamed segment goes through four stages, each in a thread of its own, so that they run side by side:

1. Plan: ask the order for the batches, and find the blocks that hold their records.
2. Fetch and inflate those blocks, a few megabytes at a time.
3. Decode the wanted records.
4. Gather batches from them, in the caller's thread.

So while one segment is in use, the next is loaded, and the one after that is planned.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import math
import threading
from collections.abc import Generator

import numpy as np

from tfx_balance.arrays import Array, Floats, Indices, ranges
from tfx_balance.artifact import blocks
from tfx_balance.batching.stream import Order
from tfx_balance.reading.budget import Budget
from tfx_balance.reading.columns import ChosenColumns, Key
from tfx_balance.reading.decoded_records import BatchedLists, DecodedRecords
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.reading.pools import BlockCache, Fetch, PoolReader
from tfx_balance.reading.segments import Segment, SegmentPlanner
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices
from tfx_balance.storage import files

# Pools of up to this many bytes take no time to load, so they are loaded, and thereby checked, on opening.
_LOADED_AT_ONCE_BYTES = 4 << 20

# Decoding walks through the records many times, so they should stay in the processor's cache.
# Large records are walked only in a few places, and too few at a time would be mostly overhead.
_CACHED_BYTES = 2 << 20
_CACHED_ROWS = 256

# While one buffer of inflated blocks is decoded, this many more are made.
_INFLATED_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class BatchGroup:
    """Consecutive batches. `y` and `weights` begin with the dimensions (steps, batch size).

    Attributes:
        columns: The dense features, with the batches laid end to end.
        lists: The other features.
    """

    columns: dict[Key, Array]
    y: Array
    weights: Floats | None
    lists: list[BatchedLists]


# The blocks of a segment, by their numbers, that were fetched from an object store ahead of its turn.
_Prefetched = dict[int, blocks.Frame]


class Reader:
    """Any batch can be asked for at any time, from any thread. Asking for them in order is fast.

    Args:
        columns: What to take from each record.
        streamed_columns: What to take instead if the records are streamed, and a batch is small either way. The caller
            then parses several batches at a time, for which the budget has no other room.
        end: The index at which a finite order ends.
    """

    def __init__(
        self,
        splits: PooledSplits,
        order: Order,
        columns: ChosenColumns,
        streamed_columns: ChosenColumns,
        memory_budget: float,
        end: int | None = None,
    ) -> None:
        self.order, self.end = order, end
        self._pools = pools = PoolReader(splits, order.drawn)
        self._budget = budget = Budget.of(memory_budget, pools.is_local)
        # In a pass each record comes once, so keeping it would gain nothing.
        keeps_all = end is None and columns.held_bytes(pools.record_bytes) @ pools.sizes <= budget.all_rows
        drawn_bytes = np.maximum(pools.record_bytes[order.drawn], 1)
        largest = max(each.batch_bytes(drawn_bytes).max() for each in {columns, streamed_columns})
        is_small = largest * order.batch_size <= budget.group
        self.columns = columns = streamed_columns if is_small and not keeps_all else columns
        self._segments = SegmentPlanner(order, pools, columns, budget, streams=not keeps_all)
        # The memory that decoding takes for each byte of the records, and how much is best decoded at a time.
        self._decoding_factor = np.max(columns.decoding_bytes(drawn_bytes) / drawn_bytes)
        self._cached_bytes = max(_CACHED_BYTES, _CACHED_ROWS * drawn_bytes.min())

        self._lock = threading.Lock()
        # The threads stay, since each new one would come to hold freed memory of its own.
        self._planner = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-plan")
        self._inflater = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-inflate")
        self._loader = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-load")
        self._current: tuple[Segment, DecodedRecords] | None = None
        self._loading: concurrent.futures.Future[tuple[Segment, DecodedRecords]] | None = None
        self._planning: concurrent.futures.Future[tuple[Segment, _Prefetched]] | None = None

        self._all_rows = DecodedRecords(columns, pools.sizes, pools.record_bytes) if keeps_all else None
        self._is_loaded = np.zeros(pools.blocks.count if keeps_all else 0, bool)
        self._cache = BlockCache(pools, budget.block_cache) if budget.block_cache and not keeps_all else None
        if self._all_rows and pools.record_bytes @ pools.sizes <= _LOADED_AT_ONCE_BYTES:
            self._load_missing(self._all_rows, np.arange(pools.blocks.rows))

    def group(self, batch_index: int) -> BatchGroup:
        """This batch, and as many of the next ones as are worth gathering with it."""
        segment, decoded = self.prepare(batch_index)
        first, batches = segment.batch_indices.index(batch_index), segment.batches
        fitting = segment.bytes_before.searchsorted(segment.bytes_before[first] + self._budget.group, "right")
        steps = slice(first, max(fitting - 1, first + 1))
        (dense, lists), y = decoded.gather(batches.rows[steps]), batches.y[steps].copy()
        if (targets := self.columns.targets) and targets.shape:
            labels = lists.pop()
            y = targets.multi_hot(Lists(labels.values, labels.counts.ravel())).reshape(*y.shape, -1)
        elif targets:
            y = dense.pop(targets.key).reshape(y.shape)
        weights = None if batches.weights is None else batches.weights[steps].copy()
        if weights is not None and self.columns.has_weight:
            # A record without a weight of its own weighs 1.
            own = lists.pop()
            weights[own.counts[:, 0] > 0] *= own.values
        return BatchGroup(dense, y, weights, lists)

    def prepare(self, batch_index: int) -> tuple[Segment, DecodedRecords]:
        """Loads the segment that has this batch, and starts on the one after it."""
        with self._lock:
            if self._current and batch_index in self._current[0].batch_indices:
                return self._current
            # Records that are no longer wanted are let go before others are loaded.
            self._current, pending, self._loading = None, self._loading, None
            if pending and not pending.exception() and batch_index in pending.result()[0].batch_indices:
                segment, decoded = pending.result()
            else:
                # If loading failed, this tries again, and raises the error if it lasts.
                del pending
                segment, decoded = self._load(batch_index, 1)
            self._current = segment, decoded
            if segment.batch_indices.stop != self.end:
                self._loading = self._loader.submit(
                    self._load, segment.batch_indices.stop, segment.next_steps
                )
            return segment, decoded

    def _load(self, batch_index: int, steps: int) -> tuple[Segment, DecodedRecords]:
        # `exception` waits for the planner, which must be done even if its segment is of no use.
        pending, self._planning = self._planning, None
        if pending and not pending.exception() and pending.result()[0].batch_indices.start == batch_index:
            segment, prefetched = pending.result()
        else:
            segment, prefetched = self._segments.plan(batch_index, steps), {}
        if self._all_rows:
            self._load_missing(self._all_rows, segment.batches.rows.ravel())
            return segment, self._all_rows
        if segment.batch_indices.stop != self.end:
            self._planning = self._planner.submit(self._plan_after, segment)
        if self._cache:
            self._cache.make_room(segment.fetches)
        decoded = DecodedRecords(self.columns, segment.counts, self._pools.record_bytes)
        self._fill(decoded, np.arange(segment.counts.sum()), segment.fetches, prefetched)
        return segment, decoded

    def _plan_after(self, loading: Segment) -> tuple[Segment, _Prefetched]:
        segment = self._segments.plan(loading.batch_indices.stop, loading.next_steps)
        if not self._cache:
            return segment, {}
        return segment, self._cache.prefetch(segment.fetches, loading.fetches, self._budget.prefetch)

    def _load_missing(self, all_rows: DecodedRecords, rows: Indices) -> None:
        """Loads the whole blocks of these rows."""
        if not self._is_loaded.all():
            needed = np.zeros_like(self._is_loaded)
            needed[self._pools.blocks.find(rows)[0]] = True
            missing = np.flatnonzero(needed & ~self._is_loaded)
            rows = ranges(*self._pools.blocks.rows_of(missing))
            self._fill(all_rows, rows, self._pools.fetches(rows, self._budget.fetch), {})
            self._is_loaded[missing] = True

    def _fill(
        self, decoded: DecodedRecords, rows: Indices, fetches: list[Fetch], prefetched: _Prefetched
    ) -> None:
        """One thread decodes. Two would pass Python's lock to and fro, whereas inflating does not need it."""
        inflated = self._inflated(fetches, prefetched)
        ahead = collections.deque(self._inflater.submit(next, inflated, None) for _ in range(_INFLATED_AHEAD))
        try:
            while (records := ahead.popleft().result()) is not None:
                ahead.append(self._inflater.submit(next, inflated, None))
                decoded.fill(rows[: len(records)], records)
                rows = rows[len(records) :]
        finally:
            # After an error, no fetch may still be under way when the segment is loaded again.
            concurrent.futures.wait(ahead)
            inflated.close()

    def _inflated(self, fetches: list[Fetch], prefetched: _Prefetched) -> Generator[Slices, None, None]:
        """Yields the wanted records of these fetches in order, as many at a time as may be decoded together."""

        def frames_of(fetch: Fetch) -> list[blocks.Frame]:
            return self._cache.fetch(fetch, prefetched) if self._cache else self._pools.fetch(fetch.locations)

        threads = self._budget.fetchers if len(fetches) > 1 else 0
        fetched = (
            files.in_threads(frames_of, fetches, threads) if threads else (frames_of(f) for f in fetches)
        )
        with contextlib.closing(fetched):
            for fetch, frames in zip(fetches, fetched, strict=True):
                # Whole blocks are inflated, but only the wanted share of their rows is decoded.
                wanted_share = len(fetch.row_in_block) / fetch.block_rows.sum()
                at_once = min(
                    self._budget.decoding / (1 + _INFLATED_AHEAD + self._decoding_factor * wanted_share),
                    self._cached_bytes / wanted_share,
                )
                yield from blocks.inflate(frames, fetch.block_of, fetch.row_in_block, math.ceil(at_once))
