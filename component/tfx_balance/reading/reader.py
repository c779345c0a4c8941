"""The one reader under all input functions: from a place in an order to the decoded batches there.

It works a piece at a time. A piece is a run of batches together with a table that holds their records, and
the next one is loaded while it is in use. Pieces start at one batch and grow, so the first batch comes at once.
If all records fit the budget, the pieces share one table that keeps them. Otherwise each has its own.
"""

import concurrent.futures
import contextlib
import dataclasses
import math
import threading

import numpy as np

from tfx_balance.arrays import Array, Counts, Floats, Indices, ranges
from tfx_balance.artifact import blocks, files
from tfx_balance.batching.stream import Batches
from tfx_balance.reading.budget import Budget
from tfx_balance.reading.columns import Columns, Key
from tfx_balance.reading.orders import Order
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.reading.pools import KeptFrames, Lot, Pools
from tfx_balance.reading.tables import Table
from tfx_balance.records.lists import Lists

_GROWTH = 8

# Pools of up to this many bytes take no time to load, so they are loaded, and thereby checked, on opening.
_LOADED_AT_ONCE_BYTES = 4 << 20

# Decoding walks through the records many times, so they should stay in the processor's cache.
# Large records are walked only in a few places, and too few at a time would be mostly overhead.
_CACHED_BYTES = 2 << 20
_CACHED_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Group:
    """Consecutive batches. `y` and `weights` begin with the dimensions (steps, batch size).

    Attributes:
        columns: Of the batches laid end to end.
    """

    columns: dict[Key, Array | Lists]
    y: Array
    weights: Floats | None


@dataclasses.dataclass(frozen=True)
class _Piece:
    """`slots`, `y` and `weights` are by step. `bytes_before` has one more entry than there are steps."""

    places: range
    table: Table
    slots: Indices
    y: Indices
    weights: Floats | None
    bytes_before: Counts
    next_steps: int


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """What a streamed piece needs: the distinct records of its batches, and each place's slot among them.

    Attributes:
        counts: By stratum, those records.
        early: By block, frames that were fetched while the piece before was decoded.
    """

    batches: Batches
    slots: Indices
    counts: Counts
    lots: list[Lot]
    early: dict[int, blocks.Frame] = dataclasses.field(default_factory=dict)


class Reader:
    """Any place can be asked for at any time, from any thread. Asking for them in order is fast.

    Args:
        end: The place at which a finite order ends. Its records are not kept, since each comes once.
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
        self._pools = pools = Pools(splits, order.drawn)
        self._budget = budget = Budget.of(memory_budget, pools.is_local)
        self._row_bytes = columns.row_bytes(pools.record_bytes, in_table=True)
        y_bytes = 4 * math.prod(columns.targets.shape) if columns.targets else 8
        self._delivered_bytes = columns.row_bytes(pools.record_bytes) + y_bytes
        self._growth = np.max(
            (columns.decoding_bytes(pools.record_bytes) / np.maximum(pools.record_bytes, 1))[order.drawn]
        )

        self._cached_bytes = max(_CACHED_BYTES, _CACHED_ROWS * pools.record_bytes[order.drawn].min())
        self._lock = threading.Lock()
        self._planner = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-plan")
        self._scout = concurrent.futures.ThreadPoolExecutor(1, "tfx-balance-scout")
        self._scouted: dict[int, concurrent.futures.Future[_Wanted]] = {}
        self._piece: _Piece | None = None
        self._next: concurrent.futures.Future[_Piece] | None = None

        keeps_all = end is None and self._row_bytes @ pools.sizes <= budget.whole
        self._whole = Table(columns, pools.sizes, pools.record_bytes) if keeps_all else None
        self._frames = KeptFrames(pools, budget.frames) if budget.frames and not keeps_all else None
        self._loaded = np.zeros(pools.blocks.count if keeps_all else 0, bool)
        if self._whole and pools.record_bytes @ pools.sizes <= _LOADED_AT_ONCE_BYTES:
            self._load_blocks(self._whole, np.arange(pools.blocks.count))

    def group(self, place: int) -> Group:
        """The batch at this place, and as many of the next ones as are worth gathering with it."""
        piece = self.prepare(place)
        first = piece.places.index(place)
        fitting = np.searchsorted(piece.bytes_before, piece.bytes_before[first] + self._budget.group, "right")
        steps = slice(first, max(fitting - 1, first + 1))
        columns, y = piece.table.gather(piece.slots[steps].ravel()), piece.y[steps].copy()
        if targets := self.columns.targets:
            y = targets.y(columns.pop(targets.key)).reshape(*y.shape, *targets.shape)
        return Group(columns, y, None if piece.weights is None else piece.weights[steps].copy())

    def prepare(self, place: int) -> _Piece:
        """Loads the piece that has this place, and starts on the one after it."""
        with self._lock:
            if self._piece is not None and place in self._piece.places:
                return self._piece
            # Pieces that are not wanted are let go before another is loaded.
            self._piece, pending, self._next = None, self._next, None
            if pending is not None and pending.exception() is None and place in pending.result().places:
                piece = pending.result()
            else:
                # If loading failed, this tries again, and raises the error if it lasts.
                del pending
                piece = self._load(place, 1)
            self._piece = piece
            if piece.places.stop != self.end:
                self._next = self._planner.submit(self._load, piece.places.stop, piece.next_steps)
            return piece

    def _load(self, place: int, steps: int) -> _Piece:
        if self._whole:
            batches = self.order.batches(place, steps)
            # In the table of all rows, a row's slot is its number.
            table, slots = self._load_missing(self._whole, batches), batches.rows
        else:
            table, wanted = self._load_streamed(place, steps)
            batches, slots = wanted.batches, wanted.slots
        fitting = len(slots)
        step_bytes = self._delivered_bytes[batches.strata[:fitting]].sum(axis=1)
        return _Piece(
            range(place, place + fitting * self.order.workers, self.order.workers),
            table,
            slots,
            batches.y[:fitting],
            None if batches.weights is None else batches.weights[:fitting],
            np.concatenate([[0], step_bytes.cumsum()]),
            self._next_steps(steps, len(batches.rows), fitting),
        )

    def _next_steps(self, asked: int, ordered: int, fitting: int) -> int:
        # After a cut, a little more than what fitted, so that the next piece is full and little is ordered in vain.
        steps = fitting + fitting // 16 + 1 if fitting < ordered else max(asked, ordered * _GROWTH)
        return max(min(steps, self._budget.piece_rows // self.order.batch_size), 1)

    def _load_missing(self, whole: Table, batches: Batches) -> Table:
        if not self._loaded.all():
            needed = np.zeros_like(self._loaded)
            needed[self._pools.blocks.find(batches.rows.ravel())[0]] = True
            self._load_blocks(whole, np.flatnonzero(needed & ~self._loaded))
        return whole

    def _load_blocks(self, whole: Table, numbers: Indices) -> None:
        rows = ranges(*self._pools.blocks.rows_of(numbers))
        self._fill(whole, self._pools.lots(rows, self._budget.lot), rows, {})
        self._loaded[numbers] = True

    def _load_streamed(self, place: int, steps: int) -> tuple[Table, _Wanted]:
        """From an object store, the next piece is ordered and fetched meanwhile, so that it need not wait."""
        # The order of a pass has state, so only one thread at a time may use it.
        concurrent.futures.wait(self._scouted.values())
        scouted, self._scouted = self._scouted.get(place), {}
        wanted = scouted.result() if scouted and not scouted.exception() else self._wanted(place, steps)
        if self._frames:
            if (following := place + len(wanted.slots) * self.order.workers) != self.end:
                steps = self._next_steps(steps, len(wanted.batches.rows), len(wanted.slots))
                scouting = self._scout.submit(self._wanted_next, self._frames, following, steps, wanted.lots)
                self._scouted = {following: scouting}
            self._frames.make_room(wanted.lots)
        table = Table(self.columns, wanted.counts, self._pools.record_bytes)
        self._fill(table, wanted.lots, np.arange(wanted.counts.sum()), wanted.early)
        return table, wanted

    def _wanted_next(self, frames: KeptFrames, place: int, steps: int, loading: list[Lot]) -> _Wanted:
        wanted = self._wanted(place, steps)
        wanted.early.update(frames.fetch_new(wanted.lots, loading, self._budget.early))
        return wanted

    def _wanted(self, place: int, steps: int) -> _Wanted:
        """Of these batches, as many as fit a piece, and at least one."""
        batches = self.order.batches(place, steps)
        steps, batch_size = batches.rows.shape
        rows, first_use, slots = np.unique(batches.rows.ravel(), return_index=True, return_inverse=True)
        strata, first_step = batches.strata.ravel()[first_use], first_use // batch_size
        so_far = np.bincount(first_step, self._row_bytes[strata], steps).cumsum()
        # Batches on their way out take room too, which the two pieces give up where batches are large.
        room = max(
            self._budget.piece - 2 * self._delivered_bytes[batches.strata[0]].sum(), self._budget.piece / 2
        )
        fitting = max(int(np.searchsorted(so_far, room, side="right")), 1)
        if fitting < steps:
            used = first_step < fitting
            rows, strata, slots = (
                rows[used],
                strata[used],
                (np.cumsum(used) - 1)[slots[: fitting * batch_size]],
            )
        counts, lots = (
            np.bincount(strata, minlength=len(self._row_bytes)),
            self._pools.lots(rows, self._budget.lot),
        )
        return _Wanted(batches, slots.reshape(fitting, batch_size), counts, lots)

    def _fill(self, table: Table, lots: list[Lot], slots: Indices, early: dict[int, blocks.Frame]) -> None:
        """One thread decodes. Two would pass Python's lock to and fro, and together be no faster."""

        def fetch(lot: Lot) -> list[blocks.Frame]:
            return self._frames.fetch(lot, early) if self._frames else self._pools.fetch(lot.locations)

        ahead = self._budget.fetchers if len(lots) > 1 else 0
        fetched = files.in_threads(fetch, lots, ahead) if ahead else (fetch(lot) for lot in lots)
        # After an error, no fetch may still be under way when the piece is loaded again.
        with contextlib.closing(fetched):
            for lot, frames in zip(lots, fetched, strict=True):
                taken = len(lot.places) / lot.block_rows.sum()
                at_once = min(self._budget.decoding / (1 + self._growth * taken), self._cached_bytes / taken)
                for records in blocks.inflate(frames, lot.block_of, lot.places, math.ceil(at_once)):
                    table.fill(slots[: len(records)], records)
                    slots = slots[len(records) :]
