"""The two orders that a reader follows: the endless stream, and one pass."""

from typing import Any, Protocol

import numpy as np

from tfx_balance.arrays import Indices, ceil_div
from tfx_balance.batching.passes import Pass
from tfx_balance.batching.stream import Batches
from tfx_balance.reading.pooled_splits import PooledSplits

# A pass is ordered in chunks of about this many stored bytes, so its order depends on nothing but the data.
_PASS_CHUNK_BYTES = 16 << 20


class Order(Protocol):
    """`batching.stream.Stream` is one."""

    drawn: Indices
    batch_size: int
    workers: int
    sets_y: bool

    def batches(self, place: int, steps: int) -> Batches:
        """At least one batch and at most `steps`, from this place on. Each moves the place on by `workers`."""

    def first_batch(self, start_step: Any) -> int:
        """The index of the batch at which this step begins."""


class PassOrder:
    """One worker's share of a pass, in batches. A place is the number of one, and a short last one comes alone."""

    def __init__(self, splits: PooledSplits, batch_size: int, worker: int, workers: int) -> None:
        self._pass = Pass(splits.population, worker=worker, workers=workers)
        self.drawn, self.batch_size = np.flatnonzero(splits.population.sizes), batch_size
        self.workers, self.sets_y = 1, False
        self.steps = ceil_div(len(self._pass), batch_size)
        stored_bytes = sum(file.record_bytes for span in splits.spans for file in span.split.pools)
        self._chunks = max(ceil_div(stored_bytes // workers, _PASS_CHUNK_BYTES), 1)
        self._rewind()

    def first_batch(self, start_step: Any) -> int:
        return int(start_step)

    def _rewind(self) -> None:
        # Rows, strata and y, from row `_first` of the pass to the end of the chunks that were taken so far.
        self._ahead, self._first, self._taken = np.empty((3, 0), np.int64), 0, 0

    def batches(self, place: int, steps: int) -> Batches:
        first = place * self.batch_size
        if first < self._first:
            self._rewind()
        while True:
            passed = min(first - self._first, self._ahead.shape[1])
            self._ahead, self._first = self._ahead[:, passed:], self._first + passed
            if self._ahead.shape[1] >= self.batch_size or self._taken == self._chunks:
                break
            chunk = self._pass.chunk(self._taken, self._chunks)
            self._ahead = np.hstack([self._ahead, [chunk.rows[chunk.order], chunk.strata, chunk.y]])
            self._taken += 1
        size = min(self.batch_size, self._ahead.shape[1])
        steps = min(steps, self._ahead.shape[1] // size)
        rows, strata, y = self._ahead[:, : steps * size].reshape(3, steps, size)
        return Batches(rows, strata, y, None)
