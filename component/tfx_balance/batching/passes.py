"""One pass over all rows, for evaluation."""

from typing import NamedTuple

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, ceil_div, owners, ranges, starts
from tfx_balance.batching.population import Population, RowWeights
from tfx_balance.batching.stream import Batches, Order, wants_weights
from tfx_balance.errors import whole_number
from tfx_balance.limits import MAX_BATCH_SIZE

# A pass is ordered in chunks of about this many stored bytes, so its order depends on nothing but the data.
CHUNK_BYTES = 16 << 20


class PassChunk(NamedTuple):
    """Rows in the order in which they are given, with the stratum and the y of each."""

    rows: Indices
    strata: Indices
    y: Indices


class Pass:
    """One worker's share of a pass. Together the workers give every row once, and their shares differ by 1 at most.

    Rows count over the pools of all strata, laid end to end. Each stratum of each span is spread evenly over
    the pass, so its start is a fair sample. Shares and chunks end on the edges of blocks, so a block is read
    about once.
    """

    def __init__(self, population: Population, *, worker: int = 0, workers: int = 1) -> None:
        workers = whole_number("workers", workers, 1)
        worker = whole_number("worker", worker, 0, workers - 1)
        self._strata, spans = np.nonzero(population.kept.T)
        sizes = population.kept[spans, self._strata]
        self._y, self._first_row = population.y[self._strata], starts(sizes)
        self._block_rows = np.minimum(population.block_rows[spans, self._strata], sizes)
        keys = randomness.seed_key(0, self._strata, spans)
        self._offset = randomness.fractions(keys)
        # This worker has the rows from `_low` to `_high` of each pool. Each takes its part of what is still left.
        self._low = self._high = np.zeros_like(sizes)
        for number in range(worker + 1):
            self._low = self._high
            dither = randomness.fractions(randomness.derive(keys, number))
            self._high = self._low + _share(sizes - self._low, self._block_rows, dither, workers - number)

    def __len__(self) -> int:
        """The rows in this worker's share."""
        return int((self._high - self._low).sum())

    def chunk(self, number: int, chunks: int) -> PassChunk:
        """One of the `chunks` that the share is read in. They are of about one size, and some may be empty."""
        first, end = self._edge(number, chunks), self._edge(number + 1, chunks)
        counts = end - first
        owner, nth = owners(counts), ranges(0, counts)
        if (self._block_rows == 1).all():
            # With blocks of one row, the order can be the same for any number of chunks.
            when = (nth + (first - self._low)[owner] + self._offset[owner]) / (self._high - self._low)[owner]
        else:
            when = (nth + self._offset[owner]) / counts[owner]
        order = np.argsort(when, kind="stable")
        pool = owner[order]
        return PassChunk((self._first_row + first)[pool] + nth[order], self._strata[pool], self._y[pool])

    def _edge(self, number: int, chunks: int) -> Indices:
        """The row of each pool at which a chunk begins."""
        if number in (0, chunks):
            return self._high if number else self._low
        ideal = self._low + (self._high - self._low) * (number / chunks)
        blocks = np.ceil(ideal / self._block_rows - self._offset).astype(np.int64)
        return np.clip(blocks * self._block_rows, self._low, self._high)


class PassOrder(Order):
    """One worker's share of a pass, in batches that count from 0. A short last batch comes alone.

    Args:
        stored_bytes: The length of all the records in the pools.
        drop_remainder: Leave out the last few records, so that all workers have as many batches, all full.
    """

    end: int

    def __init__(
        self,
        population: Population,
        batch_size: int,
        stored_bytes: int,
        *,
        worker: int = 0,
        workers: int = 1,
        weights: str | None = None,
        drop_remainder: bool = False,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self._pass = Pass(population, worker=worker, workers=workers)
        self.drawn = np.flatnonzero(population.sizes)
        self.end = ceil_div(len(self._pass), self.batch_size)
        if drop_remainder:
            self.end = int(population.sizes.sum()) // workers // self.batch_size
        self._row_weights = RowWeights(population, self.drawn) if wants_weights(weights) else None
        self._chunks = max(ceil_div(stored_bytes // workers, CHUNK_BYTES), 1)
        self._description = f"{population.digest} {self.batch_size} {workers} {self._chunks}"
        self._rewind()

    def describe(self, batches: int) -> str:
        return self._description

    def _rewind(self) -> None:
        # Rows, strata and y, from row `_first` of the pass to the end of the chunks that were taken so far.
        self._ahead, self._first, self._taken = np.empty((3, 0), np.int64), 0, 0

    def batches(self, batch_index: int, steps: int) -> Batches:
        first = batch_index * self.batch_size
        if first < self._first:
            self._rewind()
        while True:
            passed = min(first - self._first, self._ahead.shape[1])
            self._ahead, self._first = self._ahead[:, passed:], self._first + passed
            if self._ahead.shape[1] >= self.batch_size or self._taken == self._chunks:
                break
            self._ahead = np.hstack([self._ahead, np.stack(self._pass.chunk(self._taken, self._chunks))])
            self._taken += 1
        size = min(self.batch_size, self._ahead.shape[1])
        steps = min(steps, self._ahead.shape[1] // size, self.end - batch_index)
        rows, strata, y = self._ahead[:, : steps * size].reshape(3, steps, size)
        if not (weights := self._row_weights):
            return Batches(rows, strata, y, None, None)
        return Batches(rows, strata, y, weights(rows).astype(np.float32), weights.weightless(rows))


def _share(left: Counts, block_rows: Counts, dither: Floats, workers: int) -> Counts:
    """The rows that the first of these workers takes from each pool: whole blocks, but for a few pools."""
    blocks = np.floor(left / workers / block_rows + dither).astype(np.int64)
    taken = np.minimum(blocks * block_rows, left)
    missing = -(-int(left.sum()) // workers) - int(taken.sum())
    room = left - taken if missing > 0 else taken
    # A block from each pool in turn keeps the mix.
    while missing:
        offered = np.minimum(room, block_rows)
        moved = np.clip(abs(missing) - starts(offered), 0, offered)
        room, taken = room - moved, taken + np.sign(missing) * moved
        missing -= int(np.sign(missing) * moved.sum())
    return taken
