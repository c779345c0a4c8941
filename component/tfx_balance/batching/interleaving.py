"""Cycles over pools that are stored in blocks, in an order that needs few blocks at a time.

A round puts a pool's blocks in order, and reads them a window at a time. The blocks of a window give a row each
in turn, as in `tf.data`'s `interleave`. With blocks of 3 rows and windows of 2, the block order C, A, D, B gives

    c1 a0 c0 a2 c2 a1  d2 b1 d0 b0 d1 b2

so a worker that gets the even positions needs only C and D. Rows past the last whole block end the round.
"""

import bisect
import dataclasses

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Indices, Keys, Mask, ceil_div, owners, ranges, starts
from tfx_balance.batching.cycles import NEVER, REPEAT_FREE_WORKERS, Cycles, covered, gap_for_step
from tfx_balance.batching.schedules import Schedule

# The windows of all pools have about this many blocks together, which a streaming reader holds at once. A pool's
# part of them follows its share of the batches. A window of 32 gives each of 8 workers four blocks of its own.
_OPEN_BLOCKS = 400
_WIDEST_WINDOW = 32

# Pooled spans widen a window by up to this many blocks each, so that a batch draws on many spans.
_BLOCKS_A_SPAN = 4
_WIDEST_WINDOW_FOR_SPANS = 64

# From one round to the next, a row moves forward by at most two quarters and two windows. With at least 12 windows
# that is 2/4 + 2/12 of the pool, so a third of the pool is drawn before a row comes again.
_QUARTERS = 4
_LEAST_WINDOWS = 12
_GAPS_IN_A_POOL = 3

# A grid column's speed is a fraction of this many bits. After `_CLOCK_PERIOD` rounds, all are back where they began.
_SPEED_BITS = 16
_SPEED_STEP = 20251
_CLOCK_PERIOD = _QUARTERS * (_QUARTERS + 1) << _SPEED_BITS

# A grid of few rows mixes poorly, so smaller pools are shuffled whole. With many pools that would cost too much.
_SMALL_POOL = 64
_MANY_POOLS = 4096
_SMALL_POOL_OF_MANY = 16

# A window in fewer groups than this saves the workers too few fetches to be worth sharing out.
_LEAST_BLOCK_GROUPS = 4

_MOST_TABLED_BLOCKS = 1 << 17


@dataclasses.dataclass(frozen=True)
class Interleaving:
    """For each pool, how its cycle is ordered.

    Attributes:
        small: Whether the pool is shuffled row by row, because a step may take over a third of it.
        gaps: How many consecutive positions are sure to hold different rows.
        block_rows: The rows that stay together. It is a stored block, or a part of one.
        window_blocks: The blocks that are read at a time, a power of 2.
        block_groups: Into how many groups a window's blocks fall, so that workers can read different ones.
    """

    small: Mask
    gaps: Counts
    block_rows: Counts
    window_blocks: Counts
    block_groups: Counts

    @classmethod
    def choose(
        cls, kept: Counts, stored_block_rows: Counts, schedule: Schedule, fixed_block_rows: Counts | int = 0
    ) -> "Interleaving":
        """The order that suits what the schedule draws.

        Args:
            kept, stored_block_rows: Of shape (spans, pools).
            fixed_block_rows: Where it is not 0, the `block_rows` of a pool that is not small.
        """
        sizes, spans = kept.sum(axis=0), np.count_nonzero(kept, axis=0)
        # Some pools are drawn only by a later phase, which this schedule leaves out.
        most, pools = np.maximum(schedule.most, 1), np.count_nonzero(schedule.peak_shares)
        in_step = schedule.most_in(REPEAT_FREE_WORKERS)
        small_pool = _SMALL_POOL if pools < _MANY_POOLS else _SMALL_POOL_OF_MANY
        small = sizes < np.maximum(_GAPS_IN_A_POOL * in_step, small_pool)
        gaps = np.minimum(gap_for_step(sizes, schedule.least, most), in_step)
        gaps = np.maximum(gaps, ceil_div(sizes, _GAPS_IN_A_POOL) * (sizes > schedule.least))

        # A wide window helps only where most workers draw from the pool in every step.
        in_batch = schedule.peak_shares * schedule.batch_size
        common = (in_batch >= 1) & (4 * in_batch >= most)
        for_workers = _power_of_2(np.clip(_OPEN_BLOCKS * schedule.peak_shares * common, 2, _WIDEST_WINDOW))
        for_spans = np.minimum(np.minimum(_BLOCKS_A_SPAN * spans, most), _WIDEST_WINDOW_FOR_SPANS)
        for_spans = np.where(spans > 1, _power_of_2(2 * for_spans - 1), 1)

        # A pool with too few blocks for its windows has its blocks halved.
        block = np.minimum(stored_block_rows, kept).max(axis=0)
        while (few := (block > 1) & (sizes // block < _LEAST_WINDOWS * np.maximum(for_spans, 2))).any():
            block = np.where(few, block // 2, block)
        block = np.where(small, 1, np.where(fixed_block_rows, fixed_block_rows, block))

        widest = _power_of_2(np.maximum(sizes // block // _LEAST_WINDOWS, 1))
        window = np.where(block > 1, np.minimum(np.maximum(for_workers, for_spans), widest), 1)
        groups = window // for_spans
        return cls(small, gaps, block, window, np.where(common & (groups >= _LEAST_BLOCK_GROUPS), groups, 1))

    def differs_from(self, other: "Interleaving") -> Mask:
        """The pools whose cycles are not the same in both."""
        return np.logical_or.reduce(
            [
                self.small != other.small,
                self.small & (self.gaps != other.gaps),
                self.block_rows != other.block_rows,
                self.window_blocks != other.window_blocks,
            ]
        )


class InterleavedCycles:
    """One cycle for each pool.

    Args:
        kept: Of shape (spans, pools), the rows of each span's pool, which must be stored in random order.
        keys: The random key of each pool.
    """

    def __init__(self, kept: Counts, interleaving: Interleaving, keys: Keys) -> None:
        self._sizes, self._keys = kept.sum(axis=0), keys
        self._block_rows, self._window_blocks = interleaving.block_rows, interleaving.window_blocks
        self._blocks = self._sizes // self._block_rows
        pooled = np.count_nonzero(kept, axis=0) > 1
        self._block_order = _GridCycles(self._blocks, interleaving.gaps, interleaving.small, keys, pooled)
        has_part_blocks = (pooled & (self._block_rows > 1)).any()
        self._arrangement = _WholeBlocksFirst(kept, self._block_rows) if has_part_blocks else None

    def rows(self, pools: Indices, positions: Indices) -> Indices:
        """The row at each position of each pool's cycle. A pool's positions should lie close together."""
        if (self._block_rows == 1).all():
            return self._block_order.rows(pools, positions)
        block_rows, blocks, width = self._block_rows[pools], self._blocks[pools], self._window_blocks[pools]
        rounds, nth = np.divmod(positions, self._sizes[pools])
        left_over = nth >= blocks * block_rows
        # The width is a power of 2, so this rounds down to the window's first block.
        window = np.minimum(nth // block_rows, blocks - 1) & -width
        turn, in_window = np.divmod(nth - window * block_rows, np.minimum(width, blocks - window))

        used, first, counts, at = covered(pools, rounds * blocks + window + in_window, len(self._sizes))
        pool = np.repeat(used, counts)
        size = self._block_rows[pool]
        stride, shift = _strides(size, randomness.derive(self._keys[pool], -1, ranges(first, counts)))
        rows = (self._block_order.stretches(used, first, counts) * size)[at]
        rows += (turn * stride[at] + shift[at]) % block_rows
        rows[left_over] = nth[left_over]
        return rows if self._arrangement is None else self._arrangement.stored_rows(pools, rows)


class _GridCycles(Cycles):
    """Rounds of blocks that lie in a grid of four quarters. A round reads quarter by quarter, each in random order.

    Between rounds, about half of the grid's columns rotate up by one quarter, each at a speed of its own:

        A B C      A E C      D H C
        D E F      D H F      G K F
        G H I  ->  G K I  ->  J B I
        J K L      J B L      A E L

    So a block gets new neighbours, yet never comes much earlier than in the round before. Up to three blocks
    that are left over lie below the first columns, as a short fifth quarter.
    """

    def __init__(self, sizes: Counts, gaps: Counts, small: Mask, keys: Keys, pooled: Mask) -> None:
        super().__init__(sizes, gaps, small, keys)
        # One span is stored in random order. Several lie one after another, so their blocks are shuffled once.
        self._pooled = np.where(pooled & ~small, sizes, 0)
        self._table = None
        if self._pooled.any() and sizes.sum() <= _MOST_TABLED_BLOCKS:
            self._table = self._shuffled_once(owners(sizes), ranges(0, sizes))

    def _shuffled_once(self, pool: Indices, blocks: Indices) -> Indices:
        if self._table is not None:
            return self._table[starts(self._sizes)[pool] + blocks]
        return randomness.permute(blocks, self._pooled[pool], self._keys[pool])

    def _large(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        width, left_over = np.divmod(self._sizes[pool], _QUARTERS)
        first_quarter = np.minimum(low // width, _QUARTERS)
        quarters_each = np.minimum((high - 1) // width, _QUARTERS) - first_quarter + 1
        owner, quarter = owners(quarters_each), ranges(first_quarter, quarters_each)
        width, left_over, rounds, key = width[owner], left_over[owner], rounds[owner], self._keys[pool[owner]]
        length = np.where(quarter < _QUARTERS, width, left_over)
        skipped = np.maximum(low[owner] - quarter * width, 0)
        counts = np.minimum(high[owner] - quarter * width, length) - skipped
        clock = (rounds + randomness.below(key, _CLOCK_PERIOD)) % _CLOCK_PERIOD

        column = _shuffled(ranges(skipped, counts), length, randomness.derive(key, rounds, quarter), counts)
        # Each column's speed is from 1/4 to 3/4 of a quarter in each round.
        speed = (column * _SPEED_STEP & (1 << _SPEED_BITS - 1) - 1) + (1 << _SPEED_BITS - 2)
        rotated = (speed * np.repeat(clock, counts) >> _SPEED_BITS) + np.repeat(quarter, counts)
        from_quarter = rotated & _QUARTERS - 1
        tall = np.flatnonzero(column < np.repeat(left_over, counts))
        from_quarter[tall] = rotated[tall] % (_QUARTERS + 1)
        blocks = from_quarter * np.repeat(width, counts) + column
        return self._shuffled_once(np.repeat(pool, high - low), blocks) if self._pooled.any() else blocks


class _WholeBlocksFirst:
    """Numbers a pool's rows with the whole blocks of all spans first, and then the rows that are left of each."""

    def __init__(self, kept: Counts, block_rows: Counts) -> None:
        whole = (kept - kept % block_rows).T
        span_start = kept.T.cumsum(axis=1) - kept.T
        self._pool_start = starts(kept.sum(axis=0))
        self._run_start = starts(np.hstack([whole, kept.T - whole]).ravel())
        self._shift = np.hstack([span_start, span_start + whole]).ravel() - self._run_start

    def stored_rows(self, pools: Indices, numbers: Indices) -> Indices:
        """The rows with these numbers, counted span by span as they are stored."""
        numbers = numbers + self._pool_start[pools]
        return numbers + self._shift[np.searchsorted(self._run_start, numbers, side="right") - 1]


def _strides(sizes: Counts, keys: Keys) -> tuple[Indices, Indices]:
    """Random numbers for which `(i * stride + shift) % size` is a permutation of `range(size)`."""
    stride = randomness.below(keys, sizes)
    todo = np.flatnonzero(sizes > 1)
    while len(todo := todo[np.gcd(stride[todo], sizes[todo]) > 1]):
        stride[todo] += 1
    return stride, randomness.below(keys << np.uint64(32), sizes)


def _shuffled(indices: Indices, sizes: Counts, keys: Keys, counts: Counts) -> Indices:
    """Sends each run of `counts[i]` indices through a cheap permutation of `range(sizes[i])`.

    Strides alone would never put two even numbers side by side in a range of even size. Mirroring its start does.
    """
    stride, shift = _strides(sizes, keys)
    indices = (indices * np.repeat(stride, counts) + np.repeat(shift, counts)) % np.repeat(sizes, counts)
    mirror = np.repeat(randomness.below(keys << np.uint64(16), sizes), counts)
    return indices + (indices <= mirror) * (mirror - 2 * indices)


def _power_of_2(at_most: Counts) -> Counts:
    return np.int64(1) << (np.frexp(at_most)[1] - 1)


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
    """The pools' cycles through the phases of a recipe, each worked out when it is first needed.

    How a cycle is ordered depends on how much a batch takes from its pool, and a later phase may take more. So each
    phase orders the cycles for itself and the phases before it, and no batch depends on a phase that has not begun.
    Where a pool's order changes, its current round is finished first, so no row is skipped or repeated.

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
