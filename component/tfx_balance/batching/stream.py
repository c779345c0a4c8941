"""The one stream of batches, as rows of pools that are laid end to end: how workers share it, and its saved state."""

import abc
import dataclasses
import hashlib
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask, ceil_div, owners, ranges, starts
from tfx_balance.batching import recipes
from tfx_balance.batching.cycles import NEVER
from tfx_balance.batching.interleaving import CyclesByPhase
from tfx_balance.batching.population import Population, RowWeights, divided
from tfx_balance.batching.schedules import CLASS_Y, Draws
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.limits import MAX_SEED, MAX_START_STEP

MAX_WORKERS = 1 << 16

Weights = Literal["natural", "none"] | None

# Rows computed at a time. Their arrays then stay in the processor's cache, and are not fresh memory.
_ROWS_AT_ONCE = 1 << 14
_MOST_DRAWS_AT_ONCE = 1 << 17

# Any few consecutive block groups are spread evenly over this order, so each worker gets about equal turns.
_BIT_REVERSED = np.array([int(f"{group:06b}"[::-1], 2) for group in range(64)])


@dataclasses.dataclass(frozen=True)
class Batches:
    """Arrays of shape (steps, batch size).

    Attributes:
        rows: Counted over the pools of `Stream.drawn`, laid end to end, and in a pool span by span.
        strata: The stratum of each row, counted over all strata.
        y: The y of the stratum's class or, if `Stream.sets_y`, the recipe's own.
        weights: Float32 weights that restore the natural mix, if they were asked for. With `weight_key`, they
            are still to be multiplied by the records' own.
        weightless: Beside `weights`, the rows for which that is left out, as `RowWeights` explains.
    """

    rows: Indices
    strata: Indices
    y: Indices
    weights: Floats | None
    weightless: Mask | None


class Order(abc.ABC):
    """What a reader follows: the endless `Stream`, or `passes.PassOrder`. Its only position is a batch index.

    Attributes:
        drawn: The ascending strata that it draws from.
        sets_y: Whether y is the recipe's own, as for `Episodes`, whatever the records hold.
        end: The batch index at which it ends, if it does.
    """

    drawn: Indices
    batch_size: int
    workers: int = 1
    sets_y: bool = False
    end: int | None = None

    @abc.abstractmethod
    def batches(self, batch_index: int, steps: int) -> Batches:
        """At least one batch and at most `steps`, from this one on. Each moves the index on by `workers`."""

    @abc.abstractmethod
    def describe(self, batches: int) -> str:
        """Text that differs wherever the first so many batches may. It is the same on all workers."""

    def save(self, batch_index: int) -> dict[str, Any]:
        """A `state_dict`: the batch index, and a digest of what decides the batches before it."""
        return {"batch_index": batch_index, "digest": _digest(self.describe(batch_index))}

    def _descriptions(self, batches: int) -> Iterator[str]:
        """All that a state of this order may be a digest of."""
        yield self.describe(batches)

    def restore(self, state: Any) -> int:
        """The state's batch index, if this order has the same batches up to there."""
        if not isinstance(state, Mapping) or not state.keys() >= {"batch_index", "digest"}:
            raise BalanceError(f"load_state_dict takes what state_dict returned, not {state!r}.")
        batch_index = whole_number("The state's batch_index", state["batch_index"], 0, MAX_START_STEP)
        if state["digest"] not in map(_digest, self._descriptions(batch_index)):
            raise BalanceError(
                f"This state was saved after {batch_index:,} batches of other data, another seed or another recipe, "
                "so going on from it would skip and repeat records. Use the same data and arguments, or leave this "
                "state out to start anew. A run can gain later phases only if it began as Phases, so begin one whose "
                "recipe may change as Phases({0: recipe})."
            )
        return batch_index


def _digest(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:16]


class Stream(Order):
    """One worker's share of the endless batches for (population, recipe, seed). It has no state, and pickles.

    A batch index counts the batches of all workers, so one step moves it on by `workers`.
    """

    def __init__(
        self,
        population: Population,
        recipe: recipes.Recipe,
        *,
        seed: int = 0,
        worker: int = 0,
        workers: int = 1,
        weights: str | None = None,
    ) -> None:
        weighted = wants_weights(weights)
        self.workers = whole_number("workers", workers, 1, MAX_WORKERS)
        self.worker = whole_number("worker", worker, 0, self.workers - 1)
        self._key, self._recipe, self._digest = stream_key(seed), recipe, population.digest
        self.drawn, schedule = recipes.resolve(recipe, population)
        self._schedule, self.batch_size = schedule, schedule.batch_size
        self.sets_y = _sets_y(recipe, population)
        self._sizes, self._y = population.sizes[self.drawn], population.y[self.drawn]
        self._first_row = starts(self._sizes)
        self._natural = population.natural[self.drawn]
        self._row_weights = RowWeights(population, self.drawn) if weighted else None
        self._mean_row_weight = self._natural / self._sizes

        kept, block_rows = population.kept[:, self.drawn], population.block_rows[:, self.drawn]
        pool_keys = randomness.derive(self._key, 0, self.drawn)
        self._cycles = CyclesByPhase(kept, block_rows, schedule, self._key, pool_keys)

    def first_batch(self, start_step: Any) -> int:
        """The batch index at which a step begins. After a change of workers, it may be a fraction such as 404 / 8."""
        if isinstance(start_step, numbers.Real) and not isinstance(start_step, numbers.Integral):
            index = float(start_step) * self.workers
            if 0 <= index <= MAX_START_STEP and math.isclose(index, round(index), rel_tol=1e-15):
                return round(index)
        return whole_number("start_step", start_step, 0, MAX_START_STEP // self.workers) * self.workers

    def describe(self, batches: int) -> str:
        return f"{self._digest} {int(self._key[0])} {self._schedule.describe(self.drawn, batches)}"

    def _descriptions(self, batches: int) -> Iterator[str]:
        yield self.describe(batches)
        yield f"{self._digest} {int(self._key[0])} {recipes.as_written(self._recipe, batches)}"

    def steps_per_epoch(self) -> int:
        """The fewest steps, from step 0, in which the workers together see every record of the drawn strata."""
        return ceil_div(self._schedule.steps_to_draw(self._key, self._sizes), self.workers)

    def batches(self, batch_index: int, steps: int) -> Batches:
        """This worker's batches in the steps from `batch_index` on. The next steps begin `steps * workers` later."""
        shape = (int(steps), self.batch_size)
        rows, strata, y = (np.empty(shape, np.int64) for _ in range(3))
        weights = np.empty(shape, np.float32) if self._row_weights else None
        for part, indices, draws, part_rows in self._in_parts(int(batch_index), int(steps)):
            rows[part], strata[part], y[part] = part_rows, self.drawn[draws.classes], self._y[draws.classes]
            if draws.y is not None:
                np.copyto(y[part], draws.y, where=draws.y != CLASS_Y)
            if weights is not None and self._row_weights:
                in_stratum = divided(self._row_weights(part_rows), self._mean_row_weight[draws.classes])
                weights[part] = in_stratum * self._schedule.weights(
                    indices[:, None], draws.classes, self._natural
                )
        return Batches(
            rows, strata, y, weights, self._row_weights.weightless(rows) if self._row_weights else None
        )

    def rows(self, batch_index: int, steps: int) -> Indices:
        """Only the rows of `batches`, which is quicker."""
        return np.concatenate([rows for *_, rows in self._in_parts(batch_index, steps)])

    def _in_parts(self, batch_index: int, steps: int) -> Iterator[tuple[slice, Indices, Draws, Indices]]:
        """For some steps of one phase at a time: their slice, and their batches' indices, draws and rows."""
        # Each part costs a little for every pool, so many pools get longer parts.
        most_rows = min(max(_ROWS_AT_ONCE, 64 * len(self.drawn)), _MOST_DRAWS_AT_ONCE // self.workers)
        edges = {*range(0, steps, max(most_rows // self.batch_size, 1)), steps}
        # A step in which a phase begins counts to that phase.
        edges |= {(start - batch_index) // self.workers for start in self._cycles.phase_starts}
        for low, high in itertools.pairwise(sorted(edge for edge in edges if 0 <= edge <= steps)):
            first = batch_index + low * self.workers
            cycles = self._cycles.at(first + self.workers - 1)
            indices, draws = self._share(first, high - low, cycles.interleaving.block_groups)
            rows = self._first_row[draws.classes] + cycles.rows(draws.classes, draws.positions)
            yield slice(low, high), indices, draws, rows

    def _share(self, batch_index: int, steps: int, block_groups: Counts) -> tuple[Indices, Draws]:
        """The indices of this worker's batches in the steps from `batch_index` on, and their draws.

        A step is `workers` consecutive batches of the stream, and each worker takes one. Within the step, the
        positions of a class are then reassigned, so that those in the same blocks go to the same worker. If two
        workers each draw 3 of positions 0 to 5 from a window of two blocks, the first gets 0, 2, 4 and the second 1,
        3, 5. So a worker fetches few blocks, while the records of the step, and the classes in each batch, stay as
        they are.
        """
        schedule, key, sizes, workers = self._schedule, self._key, self._sizes, self.workers
        first = batch_index + workers * np.arange(steps)
        if workers == 1:
            return first, schedule.draws(key, batch_index, steps)
        rotation = schedule.rotations(first, workers)
        own = (rotation + self.worker) % workers
        classes, positions, y = draws = schedule.picked(key, first + own)
        if not len(grouped := np.flatnonzero(block_groups > 1)):
            return first + own, draws

        # By step and grouped class: its draws in the whole step, those in the batches that come before this
        # worker's in the stream, and those of the workers with lower numbers.
        so_far = np.zeros((steps * workers + 1, len(grouped)), np.int64)
        np.cumsum(schedule.counts(key, batch_index, steps * workers, grouped), axis=0, out=so_far[1:])
        at_step, at_own = so_far[:-1:workers], so_far[first - batch_index + own]
        total, earlier_in_stream = so_far[workers::workers] - at_step, at_own - at_step
        of_lower_workers = at_own - so_far[first - batch_index + rotation] + total * (own < rotation)[:, None]

        # Each draw's entry in tables by step and grouped class. A last column takes the other classes.
        column = np.full(len(sizes), len(grouped))
        column[grouped] = np.arange(len(grouped))
        entry = column[classes] + (len(grouped) + 1) * np.arange(steps)[:, None]
        own_first = np.full((steps, len(grouped) + 1), NEVER)
        np.minimum.at(own_first.ravel(), entry.ravel(), positions.ravel())
        step_first = own_first[:, :-1] - earlier_in_stream
        in_round = step_first % sizes[grouped]

        # A step that ends a round stays as it is, so that no worker's next round begins early.
        moved = step, pool = np.nonzero((own_first[:, :-1] < NEVER) & (in_round + total <= sizes[grouped]))
        if len(step):
            orders, at = _sorted_by_group(block_groups[grouped][pool], in_round[moved], total[moved])
            base, shift = np.full_like(own_first, -1), np.zeros_like(own_first)
            base[moved], shift[moved] = step_first[moved], at + of_lower_workers[moved] - own_first[moved]
            base = base.take(entry)
            in_step = orders.take(positions + shift.take(entry), mode="clip")
            positions = np.where(base < 0, positions, base + in_step)
        return first + own, Draws(classes, positions, y)


def wants_weights(weights: object) -> bool:
    if weights is not None and not (isinstance(weights, str) and weights in ("natural", "none")):
        raise BalanceError(f'weights must be "natural", "none" or None, not {weights!r}.')
    return weights == "natural"


def stream_key(seed: int) -> Keys:
    return randomness.seed_key(whole_number("seed", seed, 0, MAX_SEED), 0)


def _sets_y(recipe: recipes.Recipe, population: Population) -> bool:
    episodes = [isinstance(each, recipes.Episodes) for each in recipes.in_phases(recipe)]
    if any(episodes) and not all(episodes) and population.strata.task != "classes":
        raise BalanceError(
            f"With {population.strata.task}, Episodes give another kind of y than other recipes do, so Phases cannot "
            "mix them. Make a dataset for each."
        )
    return any(episodes)


def _sorted_by_group(groups: Counts, first: Indices, counts: Counts) -> tuple[Indices, Indices]:
    """For each i, `range(counts[i])` sorted by the block group of the position `first[i]` + that.

    Many of these orders are equal, so the result is a table of the different ones, and where each i's begins.
    """
    kinds = counts << 14 | groups << 7 | first % groups
    _, sample, kind = np.unique(kinds, return_index=True, return_inverse=True)
    owner, nth = owners(counts[sample]), ranges(0, counts[sample])
    group = (first[sample][owner] + nth) % groups[sample][owner]
    order = np.argsort(owner * len(_BIT_REVERSED) + _BIT_REVERSED[group], kind="stable")
    return nth[order], starts(counts[sample])[kind]
