"""The order in which a reader takes the rows of pools that are laid end to end."""

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, owners, ranges, starts
from tfx_balance.batching.cycles import Cycles
from tfx_balance.batching.schedules import Schedule


def stream_key(seed: int, worker: int) -> Array:
    return randomness.seed_key(seed, worker)


class Stream:
    """The endless batches of a schedule over pools with these sizes, block rows and y."""

    def __init__(self, schedule: Schedule, sizes: Array, block_rows: Array, y: Array, key: Array) -> None:
        self.batch_size = schedule.batch_size
        self._schedule, self._first_row, self._y, self._key = schedule, starts(sizes), y, key
        self._cycles = Cycles(sizes, block_rows, schedule.least, schedule.most, randomness.derive(key, 0, y))

    def batches(self, start: int, steps: int) -> tuple[Array, Array]:
        """The rows and the y of the batches from step `start` on, both of shape (steps, batch size)."""
        draws = self._schedule.draws(self._key, int(start), int(steps))
        rows = self._first_row[draws.classes] + self._cycles.rows(draws.classes, draws.positions)
        return rows, self._y[draws.classes] if draws.y is None else draws.y


def part_of_pass(sizes: Array, y: Array, part: int, parts: int) -> tuple[Array, Array, Array]:
    """One of the parts of a pass over all rows: its ascending rows, their y, and the order to give them in.

    Each class is spread evenly over the pass, so any first few batches are a fair sample.
    """
    offset = randomness.fractions(randomness.seed_key(0, y))
    first, end = (np.ceil(sizes * (i / parts) - offset).astype(np.int64) for i in (part, part + 1))
    owner, nth = owners(end - first), ranges(first, end - first)
    return (
        starts(sizes)[owner] + nth,
        y[owner],
        np.argsort((nth + offset[owner]) / sizes[owner], kind="stable"),
    )
