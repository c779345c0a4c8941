"""The cycles that any number of workers share, with few blocks open at a time.

A round puts a pool's blocks in order, and reads them a window at a time. The blocks of a window are its
lanes, and give a row each in turn. With blocks of 3 rows and 2 lanes, the block order C, A, D, B gives

    c1 a0 c0 a2 c2 a1  d2 b1 d0 b0 d1 b2

so a worker that is dealt the even positions needs only C and D. Rows past the last whole block end the round.
"""

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Indices, Keys, Mask, ceil_div, owners, ranges, starts
from tfx_balance.batching.cycles import SPARED_WORKERS, Cycles, covered, gap_for_step
from tfx_balance.batching.schedules import Schedule

# The lanes of all pools are about this many, which a streaming reader holds at once. A pool's part of them
# follows its share. With 32, each of 8 workers has four lanes and borrows from two.
_OPEN_BLOCKS = 400
_MOST_LANES = 32

# Pooled spans get up to this many lanes a span, and in all, so that a batch draws on many of them.
_LANES_A_SPAN = 4
_MOST_LANES_FOR_SPANS = 64

# A row comes at most two quarters and two windows earlier than in the round before: 2/4 + 2/12 of the pool.
# That leaves a gap of a third.
_QUARTERS = 4
_WINDOWS = 12
_GAPS = 3

# A column's speed is a fraction of this many bits. After `_CLOCK_PERIOD` rounds, all are back where they began.
_SPEED_BITS = 16
_SPEED_STEP = 20251
_CLOCK_PERIOD = _QUARTERS * (_QUARTERS + 1) << _SPEED_BITS

# A grid of few rows mixes poorly, so smaller pools are shuffled whole. With many pools that would cost too much.
_SMALL_POOL = 64
_MANY_POOLS = 4096
_SMALL_POOL_OF_MANY = 16

# Fewer groups of lanes than this save too little to be worth dealing out.
_LEAST_HANDS = 4

_MOST_TABLED_BLOCKS = 1 << 17


class LaneCycles:
    """One cycle for each pool, with a gap of a third of the pool or more.

    Args:
        kept, block_rows: Of shape (spans, pools). Each span's pool must be stored in random order.
        schedule: What draws from the pools.
        keys: The random key of each pool.

    Attributes:
        hands: For each pool, the number of groups of lanes that can be dealt to workers.
    """

    def __init__(self, kept: Counts, block_rows: Counts, schedule: Schedule, keys: Keys) -> None:
        sizes, spans = kept.sum(axis=0), np.count_nonzero(kept, axis=0)
        in_step = schedule.most_in(SPARED_WORKERS)
        small = sizes < np.maximum(
            _GAPS * in_step, _SMALL_POOL if len(sizes) < _MANY_POOLS else _SMALL_POOL_OF_MANY
        )
        gaps = np.minimum(gap_for_step(sizes, schedule.least, schedule.most), in_step)
        gaps = np.maximum(gaps, ceil_div(sizes, _GAPS) * (sizes > schedule.least))

        # Lanes help only where most workers draw from the pool in every step.
        in_batch = schedule.peak_shares * schedule.batch_size
        dealt = (in_batch >= 1) & (4 * in_batch >= schedule.most)
        lanes = _power_of_2(np.clip(_OPEN_BLOCKS * schedule.peak_shares * dealt, 2, _MOST_LANES))
        mixed = np.minimum(np.minimum(_LANES_A_SPAN * spans, schedule.most), _MOST_LANES_FOR_SPANS)
        mixed = np.where(spans > 1, _power_of_2(2 * mixed - 1), 1)

        # A pool with too few blocks for its lanes has its blocks halved.
        block = np.where(small, 1, np.minimum(block_rows, kept).max(axis=0))
        while (few := (block > 1) & (sizes // block < _WINDOWS * np.maximum(mixed, 2))).any():
            block = np.where(few, block // 2, block)
        lanes = np.minimum(np.maximum(lanes, mixed), _power_of_2(np.maximum(sizes // block // _WINDOWS, 1)))

        self._sizes, self._block_rows, self._blocks, self._keys = sizes, block, sizes // block, keys
        self._lanes = np.where(block > 1, lanes, 1)
        self.hands = np.where(dealt & (self._lanes // mixed >= _LEAST_HANDS), self._lanes // mixed, 1)
        self._order = _GridCycles(self._blocks, gaps, small, keys, spans > 1)
        self._spans = _Spans(kept, block) if ((spans > 1) & (block > 1)).any() else None

    def rows(self, pools: Indices, positions: Indices) -> Indices:
        """The row at each position of each pool's cycle. A pool's positions should lie close together."""
        if (self._block_rows == 1).all():
            return self._order.rows(pools, positions)
        block_rows, blocks, lanes = self._block_rows[pools], self._blocks[pools], self._lanes[pools]
        rounds, nth = np.divmod(positions, self._sizes[pools])
        rest = nth >= blocks * block_rows
        # The number of lanes is a power of 2, so this rounds down to the window's first block.
        window = np.minimum(nth // block_rows, blocks - 1) & -lanes
        turn, lane = np.divmod(nth - window * block_rows, np.minimum(lanes, blocks - window))

        used, first, counts, at = covered(pools, rounds * blocks + window + lane, len(self._sizes))
        pool = np.repeat(used, counts)
        size = self._block_rows[pool]
        stride, shift = _strides(size, randomness.derive(self._keys[pool], -1, ranges(first, counts)))
        rows = (self._order.stretches(used, first, counts) * size)[at]
        rows += (turn * stride[at] + shift[at]) % block_rows
        rows[rest] = nth[rest]
        return rows if self._spans is None else self._spans.rows(pools, rows)


class _GridCycles(Cycles):
    """Rounds of blocks that lie in a grid of four lines. A round reads line by line, each in a random order.

    Between rounds, about half of the columns turn up by one line, each at a speed of its own:

        A B C      A E C      D H C
        D E F      D H F      G K F
        G H I  ->  G K I  ->  J B I
        J K L      J B L      A E L

    So blocks get new company, yet none comes much earlier than before. Blocks left over form a short fifth line.
    """

    def __init__(self, sizes: Counts, gaps: Counts, small: Mask, keys: Keys, pooled: Mask) -> None:
        super().__init__(sizes, gaps, small, keys)
        # One span is stored in random order. Several lie one after another, so they are shuffled once.
        self._pooled = np.where(pooled & ~small, sizes, 0)
        self._table = None
        if self._pooled.any() and sizes.sum() <= _MOST_TABLED_BLOCKS:
            self._table = self._shuffled_once(owners(sizes), ranges(0, sizes))

    def _shuffled_once(self, pool: Indices, cells: Indices) -> Indices:
        if self._table is not None:
            return self._table[starts(self._sizes)[pool] + cells]
        return randomness.permute(cells, self._pooled[pool], self._keys[pool])

    def _large(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        width, left_over = np.divmod(self._sizes[pool], _QUARTERS)
        first_line = np.minimum(low // width, _QUARTERS)
        lines_each = np.minimum((high - 1) // width, _QUARTERS) - first_line + 1
        owner, line = owners(lines_each), ranges(first_line, lines_each)
        width, left_over, rounds, key = width[owner], left_over[owner], rounds[owner], self._keys[pool[owner]]
        length = np.where(line < _QUARTERS, width, left_over)
        skipped = np.maximum(low[owner] - line * width, 0)
        counts = np.minimum(high[owner] - line * width, length) - skipped
        clock = (rounds + randomness.below(key, _CLOCK_PERIOD)) % _CLOCK_PERIOD

        column = _shuffled(ranges(skipped, counts), length, randomness.derive(key, rounds, line), counts)
        speed = (column * _SPEED_STEP & (1 << _SPEED_BITS - 1) - 1) + (1 << _SPEED_BITS - 2)
        turned = (speed * np.repeat(clock, counts) >> _SPEED_BITS) + np.repeat(line, counts)
        cells = turned & _QUARTERS - 1
        tall = np.flatnonzero(column < np.repeat(left_over, counts))
        cells[tall] = turned[tall] % (_QUARTERS + 1)
        cells = cells * np.repeat(width, counts) + column
        return self._shuffled_once(np.repeat(pool, high - low), cells) if self._pooled.any() else cells


class _Spans:
    """Lays out each pool with the whole blocks of all spans first, and then the rows that are left of each."""

    def __init__(self, kept: Counts, block_rows: Counts) -> None:
        whole = (kept - kept % block_rows).T
        first_row = kept.T.cumsum(axis=1) - kept.T
        laid_at = starts(np.hstack([whole, kept.T - whole]).ravel())
        self._first_row = starts(kept.sum(axis=0))
        self._laid_at, self._shift = laid_at, np.hstack([first_row, first_row + whole]).ravel() - laid_at

    def rows(self, pools: Indices, laid: Indices) -> Indices:
        laid = laid + self._first_row[pools]
        return laid + self._shift[np.searchsorted(self._laid_at, laid, side="right") - 1]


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
