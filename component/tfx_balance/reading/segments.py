"""Cuts a reader's batches into segments: runs of consecutive batches whose records are loaded together."""

import dataclasses
import math

import numpy as np

from tfx_balance.arrays import Counts
from tfx_balance.batching.stream import Batches, Order
from tfx_balance.reading.budget import Budget
from tfx_balance.reading.columns import ChosenColumns
from tfx_balance.reading.pools import Fetch, PoolReader

# Segments start at one batch, so that it comes at once. Each has up to this many times the batches of the last.
_GROWTH = 8
# Larger ones grow slowly, because the caller waits if a segment takes longer to load than the last took to use.
_GROWTH_BYTES, _LEAST_GROWTH = 4 << 20, 1.25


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


class SegmentPlanner:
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
        weights = None if batches.weights is None else batches.weights[:fitting]
        return (
            Batches(rows.reshape(fitting, size), batches.strata[:fitting], batches.y[:fitting], weights),
            np.bincount(strata, minlength=len(self._held_bytes)),
            self._pools.fetches(pool_rows, self._budget.fetch),
        )
