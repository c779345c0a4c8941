"""The one stream of batches, as rows of pools that are laid end to end."""

import dataclasses
import numbers
from typing import Any

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, Floats, Indices, owners, ranges, starts
from tfx_balance.batching import recipes
from tfx_balance.batching.contents import Contents
from tfx_balance.batching.cycles import Cycles
from tfx_balance.batching.schedules import Schedule
from tfx_balance.errors import whole_number
from tfx_balance.limits import MAX_SEED, MAX_START_STEP


@dataclasses.dataclass(frozen=True)
class Batches:
    """Arrays of shape (steps, batch size).

    Attributes:
        rows: Counted over the pools of `Stream.drawn`, laid end to end, and in a pool span by span.
        strata: The stratum of each row, counted over all strata.
        y: The y of the stratum's class or, if `Stream.sets_y`, the recipe's own.
        weights: Float32 weights that restore the natural mix, if the stream is `weighted`.
    """

    rows: Indices
    strata: Indices
    y: Indices
    weights: Floats | None


class Stream:
    """One worker's share of the endless batches for (contents, recipe, seed). It has no state, and pickles.

    A place counts the batches of all workers, so one step moves it on by `workers`.

    Attributes:
        drawn: The ascending strata that the recipe draws from.
        shares: For each of those, the largest share of the batches that it has for any length of time.
        sets_y: Whether y is the recipe's own, as for `Episodes`, whatever the records hold.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return _OldStream(*arguments) if len(arguments) == 5 else super().__new__(cls)

    def __init__(
        self,
        contents: Contents,
        recipe: recipes.Recipe,
        *,
        seed: int = 0,
        worker: int = 0,
        workers: int = 1,
        weighted: bool = False,
    ) -> None:
        self.workers = whole_number("workers", workers, 1)
        self.worker = whole_number("worker", worker, 0, self.workers - 1)
        key = stream_key(whole_number("seed", seed, 0, MAX_SEED), 0)
        names: Any = contents.strata.names
        self.drawn, schedule = recipes.resolve(
            recipe, recipes.Classes(names, contents.natural, contents.sizes)
        )
        self.batch_size, self.shares = schedule.batch_size, schedule.shares
        self.sets_y = isinstance(recipe, recipes.Episodes)
        self._sizes = contents.sizes[self.drawn]
        block_rows = np.minimum(contents.block_rows, contents.kept).max(axis=0)[self.drawn]
        self._old = _OldStream(schedule, self._sizes, block_rows, contents.y[self.drawn], key)
        natural = contents.natural[self.drawn]
        self._weights = (natural / natural.sum() / self.shares).astype(np.float32) if weighted else None

    def place(self, start_step: Any) -> int:
        """The place at which `start_step` begins. After a change of workers it may be a fraction, such as 404 / 8."""
        if isinstance(start_step, numbers.Real) and not isinstance(start_step, numbers.Integral):
            return round(float(start_step) * self.workers)
        return whole_number("start_step", start_step, 0, MAX_START_STEP // self.workers) * self.workers

    def batches(self, place: int, steps: int) -> Batches:
        """This worker's batches in the steps from `place` on. The next call's place is `steps * workers` later."""
        rows, y = (a[self.worker :: self.workers] for a in self._old.batches(place, steps * self.workers))
        pool = np.searchsorted(self._sizes.cumsum(), rows, side="right")
        return Batches(rows, self.drawn[pool], y, None if self._weights is None else self._weights[pool])


def stream_key(seed: int, worker: int) -> Array:
    return randomness.seed_key(seed, worker)


class _OldStream:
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
