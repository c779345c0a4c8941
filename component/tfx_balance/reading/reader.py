"""The one reader under all input functions: from the index of a batch to the decoded batches there.

It works a segment at a time. A segment is a run of consecutive batches, together with a table of their decoded
records. Segments start at one batch and grow, so the first batch comes at once. If all records fit the memory
budget, the segments share one table, which keeps them. Otherwise the reader streams, and each has its own.

A streamed segment goes through four stages, each in a thread of its own, so that they run side by side:

1. Plan: ask the order for the batches, and find the blocks that hold their records.
2. Fetch and inflate those blocks, a few megabytes at a time.
3. Decode the wanted records into the segment's table.
4. Gather batches from the table, in the caller's thread.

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

from tfx_balance.arrays import Array, Counts, Floats, Indices, ranges
from tfx_balance.artifact import blocks, files
from tfx_balance.batching.stream import Batches, Order
from tfx_balance.reading.budget import Budget
from tfx_balance.reading.columns import Columns, Key
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.reading.pools import BlockCache, Fetch, PoolReader
from tfx_balance.reading.tables import BatchedLists, DecodedTable
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices

# Each segment has up to this many times the batches of the one before.
_GROWTH = 8

# Pools of up to this many bytes take no time to load, so they are loaded, and thereby checked, on opening.
_LOADED_AT_ONCE_BYTES = 4 << 20

# Decoding walks through the records many times, so they should stay in the processor's cache.
# Large records are walked only in a few places, and too few at a time would be mostly overhead.
_CACHED_BYTES = 2 << 20
_CACHED_ROWS = 256

# While one buffer of inflated blocks is decoded, this many more are made.
_INFLATED_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class Group:
    """Consecutive batches. `y` and `weights` begin with the dimensions (steps, batch size).

    Attributes:
        columns: The dense features, with the batches laid end to end.
        lists: The other features.
    """

    columns: dict[Key, Array]
    y: Array
    weights: Floats | None
    lists: list[BatchedLists]


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The batches of a segment, and what must be loaded for them.

    Attributes:
        batches: Their `rows` are those of the segment's table, and not of the pools.
        next_steps: How many batches to ask for in the next segment.
        counts: When streaming, by stratum, the number of different records.
        fetches: When streaming, the blocks of those records, in the table's order.
        prefetched: By block, those that came from an object store while the segment before was decoded.
    """

    batch_indices: range
    batches: Batches
    next_steps: int
    counts: Counts
    fetches: list[Fetch]
    prefetched: dict[int, blocks.Frame] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class _Segment:
    """`bytes_before` has, for each batch and for the end, the memory that the batches before it take."""

    batch_indices: range
    batches: Batches
    next_steps: int
    table: DecodedTable
    bytes_before: Counts


class Reader:
    """Any batch can be asked for at any time, from any thread. Asking for them in order is fast.

    Args:
        end: The index at which a finite order ends. Its records are not kept, since each comes once.
    """

    def __init__(
        self,
        splits: PooledSplits,
        order: Order,
        columns: Columns,
        memory_budget: float,
        end: int | None = None,
    ) -> None:
        self.order, self.columns, self.end = order, columns, end
        self._pools = pools = PoolReader(splits, order.drawn)
        self._budget = budget = Budget.of(memory_budget, pools.is_local)
        # By stratum, what one record takes in a table and in a batch.
        self._held_bytes = columns.held_bytes(pools.record_bytes)
        self._batch_bytes = columns.batch_bytes(pools.record_bytes)
        drawn_bytes = np.maximum(pools.record_bytes[order.drawn], 1)
        self._decoding_factor = np.max(columns.decoding_bytes(drawn_bytes) / drawn_bytes)
        self._cached_bytes = max(_CACHED_BYTES, _CACHED_ROWS * drawn_bytes.min())

        self._lock = threading.Lock()
        # The threads stay, since each new one would come to hold freed memory of its own.
        self._planner = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-plan")
        self._inflater = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-inflate")
        self._loader = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-load")
        self._segment: _Segment | None = None
        self._next_segment: concurrent.futures.Future[_Segment] | None = None
        self._next_plan: concurrent.futures.Future[_Plan] | None = None

        keeps_all = end is None and self._held_bytes @ pools.sizes <= budget.all_rows
        self._all_rows = DecodedTable(columns, pools.sizes, pools.record_bytes) if keeps_all else None
        self._is_loaded = np.zeros(pools.blocks.count if keeps_all else 0, bool)
        self._cache = BlockCache(pools, budget.block_cache) if budget.block_cache and not keeps_all else None
        if self._all_rows and pools.record_bytes @ pools.sizes <= _LOADED_AT_ONCE_BYTES:
            self._load_missing(self._all_rows, np.arange(pools.blocks.rows))

    def group(self, batch_index: int) -> Group:
        """This batch, and as many of the next ones as are worth gathering with it."""
        segment = self.prepare(batch_index)
        first, batches = segment.batch_indices.index(batch_index), segment.batches
        fitting = segment.bytes_before.searchsorted(segment.bytes_before[first] + self._budget.group, "right")
        steps = slice(first, max(fitting - 1, first + 1))
        (dense, lists), y = segment.table.gather(batches.rows[steps]), batches.y[steps].copy()
        if (targets := self.columns.targets) and targets.shape:
            labels = lists.pop()
            y = targets.multi_hot(Lists(labels.values, labels.counts.ravel())).reshape(*y.shape, -1)
        elif targets:
            y = dense.pop(targets.key).reshape(y.shape)
        return Group(dense, y, None if batches.weights is None else batches.weights[steps].copy(), lists)

    def prepare(self, batch_index: int) -> _Segment:
        """Loads the segment that has this batch, and starts on the one after it."""
        with self._lock:
            if self._segment is not None and batch_index in self._segment.batch_indices:
                return self._segment
            # Segments that are not wanted are let go before another is loaded.
            self._segment, pending, self._next_segment = None, self._next_segment, None
            if pending and not pending.exception() and batch_index in pending.result().batch_indices:
                segment = pending.result()
            else:
                # If loading failed, this tries again, and raises the error if it lasts.
                del pending
                segment = self._load(batch_index, 1)
            self._segment, following = segment, segment.batch_indices.stop
            if following != self.end:
                self._next_segment = self._loader.submit(self._load, following, segment.next_steps)
            return segment

    def _load(self, batch_index: int, steps: int) -> _Segment:
        # The order of a pass has state, so this waits for the planner even if its plan is of no use.
        pending, self._next_plan = self._next_plan, None
        if pending and not pending.exception() and pending.result().batch_indices.start == batch_index:
            plan = pending.result()
        else:
            plan = self._plan(batch_index, steps)
        if table := self._all_rows:
            self._load_missing(table, plan.batches.rows.ravel())
        else:
            if plan.batch_indices.stop != self.end:
                self._next_plan = self._planner.submit(self._plan_after, plan)
            if self._cache:
                self._cache.make_room(plan.fetches)
            table = DecodedTable(self.columns, plan.counts, self._pools.record_bytes)
            self._fill(table, np.arange(plan.counts.sum()), plan.fetches, plan.prefetched)
        bytes_before = np.append(0, self._batch_bytes[plan.batches.strata].sum(axis=1).cumsum())
        return _Segment(plan.batch_indices, plan.batches, plan.next_steps, table, bytes_before)

    def _plan_after(self, loading: _Plan) -> _Plan:
        plan = self._plan(loading.batch_indices.stop, loading.next_steps)
        if self._cache:
            plan.prefetched.update(self._cache.prefetch(plan.fetches, loading.fetches, self._budget.prefetch))
        return plan

    def _plan(self, batch_index: int, steps: int) -> _Plan:
        """Of these batches, as many as fit a segment, and at least one."""
        batches = self.order.batches(batch_index, steps)
        ordered, counts, fetches = len(batches.rows), self._pools.sizes, []
        # In the table of all rows, a record has the same row as in the pools.
        if not self._all_rows:
            batches, pool_rows, strata = self._fitting(batches)
            counts, fetches = (
                np.bincount(strata, minlength=len(counts)),
                self._pools.fetches(pool_rows, self._budget.fetch),
            )
        fitting, stride = len(batches.rows), self.order.workers
        # After a cut, a little more than what fitted, so that the next segment is full and little is ordered in vain.
        steps = fitting + fitting // 16 + 1 if fitting < ordered else max(steps, ordered * _GROWTH)
        steps = max(min(steps, self._budget.ordered_rows // self.order.batch_size), 1)
        return _Plan(
            range(batch_index, batch_index + fitting * stride, stride), batches, steps, counts, fetches
        )

    def _fitting(self, batches: Batches) -> tuple[Batches, Indices, Indices]:
        """The batches that fit a table, with their rows there. Then, by table row, the pools' row and its stratum."""
        steps, size = batches.rows.shape
        pool_rows, first_use, table_rows = np.unique(batches.rows.ravel(), True, True)
        strata, first_step = batches.strata.ravel()[first_use], first_use // size
        so_far = np.bincount(first_step, self._held_bytes[strata], steps).cumsum()
        # Batches on their way out take room too, which the two tables give up where batches are large.
        room = max(
            self._budget.table - 2 * self._batch_bytes[batches.strata[0]].sum(), self._budget.table / 2
        )
        fitting = max(int(so_far.searchsorted(room, "right")), 1)
        if fitting < steps:
            used = first_step < fitting
            pool_rows, strata, table_rows = (
                pool_rows[used],
                strata[used],
                (used.cumsum() - 1)[table_rows[: fitting * size]],
            )
        weights = None if batches.weights is None else batches.weights[:fitting]
        return (
            Batches(
                table_rows.reshape(fitting, size), batches.strata[:fitting], batches.y[:fitting], weights
            ),
            pool_rows,
            strata,
        )

    def _load_missing(self, all_rows: DecodedTable, rows: Indices) -> None:
        """Loads the whole blocks of these rows."""
        if not self._is_loaded.all():
            needed = np.zeros_like(self._is_loaded)
            needed[self._pools.blocks.find(rows)[0]] = True
            missing = np.flatnonzero(needed & ~self._is_loaded)
            rows = ranges(*self._pools.blocks.rows_of(missing))
            self._fill(all_rows, rows, self._pools.fetches(rows, self._budget.fetch), {})
            self._is_loaded[missing] = True

    def _fill(
        self, table: DecodedTable, rows: Indices, fetches: list[Fetch], prefetched: dict[int, blocks.Frame]
    ) -> None:
        """One thread decodes. Two would pass Python's lock to and fro, whereas inflating does not need it."""
        inflated = self._inflated(fetches, prefetched)
        ahead = collections.deque(self._inflater.submit(next, inflated, None) for _ in range(_INFLATED_AHEAD))
        try:
            while (records := ahead.popleft().result()) is not None:
                ahead.append(self._inflater.submit(next, inflated, None))
                table.fill(rows[: len(records)], records)
                rows = rows[len(records) :]
        finally:
            # After an error, no fetch may still be under way when the segment is loaded again.
            concurrent.futures.wait(ahead)
            inflated.close()

    def _inflated(
        self, fetches: list[Fetch], prefetched: dict[int, blocks.Frame]
    ) -> Generator[Slices, None, None]:
        def frames_of(fetch: Fetch) -> list[blocks.Frame]:
            return self._cache.fetch(fetch, prefetched) if self._cache else self._pools.fetch(fetch.locations)

        threads = self._budget.fetchers if len(fetches) > 1 else 0
        fetched = (
            files.in_threads(frames_of, fetches, threads) if threads else (frames_of(f) for f in fetches)
        )
        with contextlib.closing(fetched):
            for fetch, frames in zip(fetches, fetched, strict=True):
                wanted_share = len(fetch.row_in_block) / fetch.block_rows.sum()
                at_once = min(
                    self._budget.decoding / (1 + _INFLATED_AHEAD + self._decoding_factor * wanted_share),
                    self._cached_bytes / wanted_share,
                )
                yield from blocks.inflate(frames, fetch.block_of, fetch.row_in_block, math.ceil(at_once))
