"""The pools' cycles through the phases of a recipe.

How a cycle is ordered depends on how much a batch takes from its pool, and a later phase may take more. So each
phase orders the cycles for itself and the phases before it, and no batch depends on a phase that has not begun.
Where a pool's order changes, its current round is finished first, so no row is skipped or repeated.
"""

import bisect
import dataclasses

import numpy as np

from tfx_balance.arrays import Counts, Indices, Keys, Mask, owners, ranges, starts
from tfx_balance.batching.cycles import NEVER
from tfx_balance.batching.interleaving import InterleavedCycles, Interleaving
from tfx_balance.batching.schedules import Schedule


@dataclasses.dataclass(frozen=True)
class _Change:
    """Cycles that some pools go over to.

    Attributes:
        begins: By pool, the first position that follows `cycles`, or `NEVER`.
        renumbered, offsets: Where a pool's offset is not -1, `renumbered[offset + row]` stands in for its row.
    """

    cycles: InterleavedCycles
    begins: Indices
    renumbered: Indices
    offsets: Indices

    def rows(self, pools: Indices, positions: Indices) -> Indices:
        rows, offsets = self.cycles.rows(pools, positions), self.offsets[pools]
        chosen = offsets >= 0
        rows[chosen] = self.renumbered[offsets[chosen] + rows[chosen]]
        return rows


@dataclasses.dataclass(frozen=True)
class CycleHistory:
    """The cycles from the start of the stream to the end of one phase, which has this `interleaving`."""

    interleaving: Interleaving
    first: InterleavedCycles
    changes: tuple[_Change, ...] = ()

    def rows(self, pools: Indices, positions: Indices) -> Indices:
        """The row at each position of each pool's cycle. A pool's positions should lie close together."""
        if not self.changes:
            return self.first.rows(pools, positions)
        rows, left = np.empty_like(positions), np.ones(positions.shape, bool)
        for change in reversed(self.changes):
            if (chosen := left & (positions >= change.begins[pools])).any():
                rows[chosen] = change.rows(pools[chosen], positions[chosen])
                left &= ~chosen
                if not left.any():
                    return rows
        rows[left] = self.first.rows(pools[left], positions[left])
        return rows


class CyclesByPhase:
    """Works out each phase's cycles when they are first needed.

    Args:
        kept, block_rows: Of shape (spans, pools).
        key, pool_keys: The random keys of the schedule, and of each pool.
    """

    def __init__(
        self, kept: Counts, block_rows: Counts, schedule: Schedule, key: Keys, pool_keys: Keys
    ) -> None:
        self._kept, self._block_rows, self._sizes = kept, block_rows, kept.sum(axis=0)
        self._schedule, self._key, self._pool_keys = schedule, key, pool_keys
        self.phase_starts = schedule.phase_starts()
        interleaving = Interleaving.choose(kept, block_rows, schedule.until(0))
        self._known = {0: CycleHistory(interleaving, InterleavedCycles(kept, interleaving, pool_keys))}

    def at(self, batch_index: int) -> CycleHistory:
        """The cycles of the phase that has this batch."""
        wanted = bisect.bisect_right(self.phase_starts, batch_index) - 1
        for number in range(len(self._known), wanted + 1):
            self._known[number] = self._following(self._known[number - 1], self.phase_starts[number])
        return self._known[wanted]

    def _following(self, before: CycleHistory, start: int) -> CycleHistory:
        drawn, old = self._schedule.totals(self._key, start), before.interleaving
        # A large pool keeps its blocks. Its rounds then join with a gap of a third, whatever their windows are.
        fixed_block_rows = old.block_rows * (~old.small & (drawn > 0))
        new = Interleaving.choose(self._kept, self._block_rows, self._schedule.until(start), fixed_block_rows)
        if not (changed := new.differs_from(old)).any():
            return dataclasses.replace(before, interleaving=new)
        cycles = InterleavedCycles(self._kept, new, self._pool_keys)
        small = changed & (old.small | new.small) & (drawn > 0)
        begins = np.where(small, drawn, drawn + -drawn % self._sizes)
        change = _Change(
            cycles,
            np.where(changed, begins, NEVER),
            self._renumbered(before, cycles, small, drawn) if small.any() else np.empty(0, np.int64),
            np.where(small, starts(self._sizes * small), -1),
        )
        return CycleHistory(new, before.first, (*before.changes, change))

    def _renumbered(
        self, before: CycleHistory, cycles: InterleavedCycles, small: Mask, drawn: Counts
    ) -> Indices:
        """Renumbers these pools' rows so that the current round of `cycles` is the round that has begun.

        The rows still to come in it are put in the order of the round before. That keeps the recent ones
        out of a step in which the phase changes.
        """
        sizes = self._sizes[small]
        pool, nth, offset = (
            np.flatnonzero(small)[owners(sizes)],
            ranges(0, sizes),
            starts(sizes).repeat(sizes),
        )
        size = self._sizes[pool]
        rounds, done = np.divmod(drawn[pool], size)
        current = before.rows(pool, rounds * size + nth)
        last_drawn = np.empty_like(nth)
        last_drawn[offset + before.rows(pool, np.maximum(rounds - 1, 0) * size + nth)] = nth
        order = np.lexsort((np.where(nth < done, nth - size, last_drawn[offset + current]), pool))
        renumbered = np.empty_like(nth)
        renumbered[offset + cycles.rows(pool, rounds * size + nth)] = current[order]
        return renumbered
