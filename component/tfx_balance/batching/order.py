"""The order in which a reader takes the rows of pools that are laid end to end."""

from collections.abc import Iterator

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, owners, ranges, starts
from tfx_balance.batching.cycles import Cycles
from tfx_balance.batching.schedules import Schedule

# Rows are computed for many steps at once. The first chunk is small, so the first batch comes quickly.
FIRST_CHUNK_ROWS = 1 << 12

# The rows of whole batches, one after the other, and the y of each row.
Chunk = tuple[Array, Array]


def stream_key(seed: int, worker: int) -> Array:
    return randomness.seed_key(seed, worker)


def _chunk_steps(batch_size: int, chunk_rows: int) -> Iterator[int]:
    rows = FIRST_CHUNK_ROWS
    while True:
        yield max(rows // batch_size, 1)
        rows = min(2 * rows, chunk_rows)


def scheduled(
    schedule: Schedule, sizes: Array, block_rows: Array, y: Array, key: Array, start: int, chunk_rows: int
) -> Iterator[Chunk]:
    """Yields a schedule's batches without end, from step `start`. `chunk_rows` changes none of them."""
    cycles = Cycles(sizes, block_rows, schedule.least, schedule.most, randomness.derive(key, 0, y))
    first_row = starts(sizes)
    for steps in _chunk_steps(schedule.batch_size, chunk_rows):
        draws = schedule.draws(key, start, steps)
        rows = first_row[draws.classes] + cycles.rows(draws.classes, draws.positions)
        yield rows.ravel(), (y[draws.classes] if draws.y is None else draws.y).ravel()
        start += steps


def one_pass(sizes: Array, y: Array, batch_size: int, chunk_rows: int) -> Iterator[Chunk]:
    """Yields every row once. Each class is spread evenly, so any first few batches are a fair sample."""
    first_row = starts(sizes)
    offset = randomness.fractions(randomness.seed_key(0, y))
    slices = int(sizes.sum()) // chunk_rows + 1
    done = np.zeros_like(sizes)
    rows = np.empty(0, np.int64)
    for i in range(1, slices + 1):
        counts = np.ceil(sizes * (i / slices) - offset).astype(np.int64) - done
        owner, nth = owners(counts), ranges(done, counts)
        order = np.argsort((nth + offset[owner]) / sizes[owner], kind="stable")
        rows = np.concatenate([rows, (first_row[owner] + nth)[order]])
        done += counts
        ready, rows = np.split(rows, [len(rows) if i == slices else len(rows) // batch_size * batch_size])
        if len(ready):
            yield ready, y[np.searchsorted(first_row, ready, side="right") - 1]
