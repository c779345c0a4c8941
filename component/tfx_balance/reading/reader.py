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
from collections.abc import Generator, Mapping

import numpy as np

from tfx_balance.arrays import Array, Counts, Floats, Indices, ranges
from tfx_balance.artifact import blocks, manifest
from tfx_balance.artifact.features import Feature
from tfx_balance.batching.passes import PassOrder
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Batches, Order, Stream, wants_weights
from tfx_balance.errors import BalanceError
from tfx_balance.reading.budget import Budget
from tfx_balance.reading.chosen_columns import ChosenColumns, Key, Targets
from tfx_balance.reading.decoded_records import BatchedLists, DecodedRecords
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.reading.pools import BlockCache, Fetch, PoolReader
from tfx_balance.records.slices import Lists, Slices
from tfx_balance.storage import files

# Segments start at one batch, so that it comes at once. Each has up to this many times the batches of the last.
_GROWTH = 8
# Larger ones grow slowly, because the caller waits if a segment takes longer to load than the last took to use.
_GROWTH_BYTES, _LEAST_GROWTH = 4 << 20, 1.25

# Pools of up to this many bytes take no time to load, so they are loaded, and thereby checked, on opening.
_LOADED_AT_ONCE_BYTES = 4 << 20

# Decoding walks through the records many times, so they should stay in the processor's cache.
# Large records are walked only in a few places, and too few at a time would be mostly overhead.
_CACHED_BYTES = 2 << 20
_CACHED_ROWS = 256

# While one buffer of inflated blocks is decoded, this many more are made.
_INFLATED_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class Segment:
    """Consecutive batches, and what must be loaded for them.

    Attributes:
        batches: Their `rows` count over the `DecodedRecords` that the segment is gathered from.
        bytes_before: For each batch and for the end, the memory that the batches before it take once gathered.
        next_steps: How many batches to ask for in the next segment.
        counts: By stratum, how many of those there are.
        fetches: When streaming, the blocks of those records, in their order.
    """

    batch_indices: range
    batches: Batches
    bytes_before: Counts
    next_steps: int
    counts: Counts
    fetches: list[Fetch]


class _SegmentPlanner:
    """The order of a pass has state, so only one thread at a time may plan.

    Args:
        streams: Each segment has its own decoded records. Otherwise all share those of the whole pools.
    """

    def __init__(
        self, order: Order, pools: PoolReader, columns: ChosenColumns, budget: Budget, streams: bool
    ) -> None:
        self._order, self._pools, self._budget, self._streams = order, pools, budget, streams
        # By stratum, what one record takes once decoded, and in a batch.
        self._held_bytes = columns.held_bytes(pools.record_bytes)
        self._batch_bytes = columns.batch_bytes(pools.record_bytes)

    def plan(self, batch_index: int, steps: int) -> Segment:
        """Of these batches, as many as fit the budget, and at least one."""
        batches = self._order.batches(batch_index, steps)
        ordered, counts, fetches = len(batches.rows), self._pools.sizes, list[Fetch]()
        growth: float = _GROWTH
        if self._streams:
            batches, counts, fetches = self._with_own_records(batches)
            growth = min(max(1 + _GROWTH_BYTES / int(counts @ self._held_bytes), _LEAST_GROWTH), _GROWTH)
        fitting, stride = len(batches.rows), self._order.workers
        # After a cut, a little more than what fitted, so that the next segment is full and little is ordered in vain.
        steps = fitting + fitting // 16 + 1 if fitting < ordered else max(steps, math.ceil(ordered * growth))
        return Segment(
            range(batch_index, batch_index + fitting * stride, stride),
            batches,
            np.append(0, self._batch_bytes[batches.strata].sum(axis=1).cumsum()),
            max(min(steps, self._budget.ordered_rows // self._order.batch_size), 1),
            counts,
            fetches,
        )

    def _with_own_records(self, batches: Batches) -> tuple[Batches, Counts, list[Fetch]]:
        """The segment has each record once, however often it comes, and in the order of the pools."""
        steps, size = batches.rows.shape
        pool_rows, first_use, rows = np.unique(batches.rows.ravel(), return_index=True, return_inverse=True)
        strata, first_step = batches.strata.ravel()[first_use], first_use // size
        bytes_so_far = np.bincount(first_step, self._held_bytes[strata], steps).cumsum()
        # Batches on their way out take room too, which the two segments give up where batches are large.
        on_the_way = min(2 * self._batch_bytes[batches.strata[0]].sum(), self._budget.segment / 2)
        fitting = max(int(bytes_so_far.searchsorted(self._budget.segment - on_the_way, "right")), 1)
        if fitting < steps:
            used = first_step < fitting
            pool_rows, strata = pool_rows[used], strata[used]
            rows = (used.cumsum() - 1)[rows[: fitting * size]]
        weights = (None if each is None else each[:fitting] for each in (batches.weights, batches.weightless))
        return (
            Batches(rows.reshape(fitting, size), batches.strata[:fitting], batches.y[:fitting], *weights),
            np.bincount(strata, minlength=len(self._held_bytes)),
            self._pools.fetches(pool_rows, self._budget.fetch),
        )


@dataclasses.dataclass(frozen=True)
class GatheredBatches:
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
    """

    def __init__(
        self,
        splits: PooledSplits,
        order: Order,
        columns: ChosenColumns,
        streamed_columns: ChosenColumns,
        memory_budget: float,
    ) -> None:
        self.order = order
        self._pools = pools = PoolReader(splits, order.drawn)
        self._budget = budget = Budget.of(memory_budget, pools.is_local)
        # In a pass each record comes once, so keeping it would gain nothing.
        keeps_all = (
            order.end is None and columns.held_bytes(pools.record_bytes) @ pools.sizes <= budget.all_rows
        )
        drawn_bytes = np.maximum(pools.record_bytes[order.drawn], 1)
        largest = max(each.batch_bytes(drawn_bytes).max() for each in {columns, streamed_columns})
        is_small = largest * order.batch_size <= budget.gathered
        self.columns = columns = streamed_columns if is_small and not keeps_all else columns
        self._segments = _SegmentPlanner(order, pools, columns, budget, streams=not keeps_all)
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

    def gather(self, batch_index: int) -> GatheredBatches:
        """This batch, and as many of the next ones as are worth gathering with it."""
        segment, decoded = self.prepare(batch_index)
        first, batches = segment.batch_indices.index(batch_index), segment.batches
        fitting = segment.bytes_before.searchsorted(
            segment.bytes_before[first] + self._budget.gathered, "right"
        )
        steps = slice(first, max(fitting - 1, first + 1))
        (dense, lists), y = decoded.gather(batches.rows[steps]), batches.y[steps].copy()
        if (targets := self.columns.targets) and targets.shape:
            labels = lists.pop()
            y = targets.multi_hot(Lists(labels.values, labels.counts.ravel())).reshape(*y.shape, -1)
        elif targets:
            y = dense.pop(targets.key).reshape(y.shape)
        weights = None if batches.weights is None else batches.weights[steps].copy()
        if weights is not None and batches.weightless is not None and self.columns.has_weight:
            # A record without a weight of its own weighs 1.
            own = lists.pop()
            has_own = own.counts[:, 0] > 0
            weights[has_own] *= np.where(batches.weightless[steps][has_own], 1, own.values)
        return GatheredBatches(dense, y, weights, lists)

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
            if segment.batch_indices.stop != self.order.end:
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
        if segment.batch_indices.stop != self.order.end:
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
            return (
                self._cache.fetch(fetch, prefetched)
                if self._cache
                else self._pools.stored.fetch(fetch.locations)
            )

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


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments of an input function, from which it opens a reader. It is small, and holds none of the data.

    Attributes:
        features: Dense features and lists of the record's context.
        whole_record: The serialised records are wanted too, for features of other kinds.
        cut_to: For some of the lists, how many of their first values are wanted.
        parsed_if_streamed: Those of `features` that the caller parses itself, unless the records stay in memory.
    """

    features: Mapping[str, Feature]
    whole_record: bool
    memory_budget: float
    worker: int
    workers: int
    weights: str | None
    cut_to: Mapping[str, int]
    parsed_if_streamed: tuple[str, ...] = ()

    def stream(self, splits: PooledSplits, recipe: Recipe, seed: int) -> Reader:
        stream = Stream(
            splits.population,
            recipe,
            seed=seed,
            worker=self.worker,
            workers=self.workers,
            weights=self.weights,
        )
        return self._reader(splits, stream)

    def one_pass(self, splits: PooledSplits, batch_size: int, drop_remainder: bool) -> Reader:
        if self.weights is None and (thinned := [span for span in splits.spans if span.split.thinned]):
            raise BalanceError(
                f"The split {thinned[0].name!r} of {thinned[0].root} was thinned by keep or has a weight_key, so "
                "plain metrics on it would not be those of the real world. Pass weights='natural', and weight the "
                "metrics, as with Keras's weighted_metrics. To read the records as they are, pass weights='none'."
            )
        order = PassOrder(
            splits.population,
            batch_size,
            sum(file.record_bytes for span in splits.spans for file in span.split.pools),
            worker=self.worker,
            workers=self.workers,
            weights=self.weights,
            drop_remainder=drop_remainder,
        )
        return self._reader(splits, order)

    def digest(self, splits: PooledSplits, *arguments: object) -> str:
        """It differs wherever the batches may."""
        y = blocks.crc32c(splits.population.y.tobytes())
        return manifest.digest([splits.population.digest, y, repr(self), repr(arguments)])

    def _reader(self, splits: PooledSplits, order: Order) -> Reader:
        strata, targets, weight = splits.population.strata, None, None
        if strata.task != "classes" and not order.sets_y:
            targets = Targets(strata, splits.spans[0].manifest.target)
        if wants_weights(self.weights) and (key := splits.weight_key):
            weight = key, splits.feature(key).type
        bits = {
            name: max(span.manifest.bits.get(feature.value_key or name, 64) for span in splits.spans)
            for name, feature in self.features.items()
        }
        columns = streamed = ChosenColumns(
            self.features, targets, self.whole_record, bits, self.cut_to, weight
        )
        if parsed := set(self.parsed_if_streamed):
            others = {name: feature for name, feature in self.features.items() if name not in parsed}
            streamed = ChosenColumns(others, targets, True, bits, self.cut_to, weight)
        return Reader(splits, order, columns, streamed, self.memory_budget)
