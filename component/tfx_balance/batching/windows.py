"""Rounds that are shuffled afresh: blocks in random order, and the rows of a few blocks together.

This is the order of a format-1 artifact that one worker reads, whose batches must never change.
"""

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Indices, Keys, ceil_div, owners, ranges, starts
from tfx_balance.batching.cycles import Cycles, gap_for_batch

WINDOW_BLOCKS = 4


class WindowCycles(Cycles):
    """One cycle for each pool.

    Args:
        sizes: Rows in each pool.
        block_rows: Rows that are stored together, for each pool.
        least, most: How many consecutive rows a batch takes from a pool. They are all different, also
            where a batch spans two rounds, unless the pool is too small.
        keys: The random key of each pool.
    """

    def __init__(
        self, sizes: Counts, block_rows: Counts, least: Counts | int, most: Counts | int, keys: Keys
    ) -> None:
        gaps = gap_for_batch(sizes, least, most)
        # How many rows on either side of the seam between two rounds can share a batch.
        self._reach, self._block_rows = gaps - 1, block_rows
        super().__init__(sizes, gaps, sizes < 3 * self._reach, keys)

    def _large(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        """Independent rounds, except that rows which ended the round before are moved off the start.

        Among the first `2 * reach` rows at most `reach` are such rows, and they go last. A round's end is
        never touched, so no round depends on more than the one before.
        """
        rows = self._shuffled(pool, rounds, low, high)
        near = np.flatnonzero(low < 2 * self._reach[pool])
        if not len(near):
            return rows
        at = starts(high - low)[near]
        pool, rounds, low, high = pool[near], rounds[near], low[near], high[near]
        size, reach = self._sizes[pool], self._reach[pool]
        head = self._shuffled(pool, rounds, np.zeros_like(low), 2 * reach)
        tail = self._shuffled(pool, rounds - 1, size - reach, size)
        base = starts(size)
        recent = np.isin(head + np.repeat(base, 2 * reach), tail + np.repeat(base, reach))
        head = head[np.argsort(2 * owners(2 * reach) + recent, kind="stable")]
        wanted = np.minimum(high, 2 * reach) - low
        rows[ranges(at, wanted)] = head[ranges(starts(2 * reach) + low, wanted)]
        return rows

    def _shuffled(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        """Positions `low` to `high` of independent rounds: blocks permuted, then rows within windows."""
        size, block = self._sizes[pool], self._block_rows[pool]
        key = randomness.derive(self._keys[pool], rounds)
        blocks = ceil_div(size, block)
        # The pool's last block is `missing` rows short, which shifts all positions after its slot.
        missing = blocks * block - size
        short_slot = randomness.below(key, blocks)
        short_window, full = short_slot // WINDOW_BLOCKS, block * WINDOW_BLOCKS

        def window_at(position: Indices) -> Indices:
            return np.where(position // full < short_window, position, position + missing) // full

        first_window = window_at(low)
        windows_each = window_at(high - 1) - first_window + 1
        slots_each = np.minimum(windows_each * WINDOW_BLOCKS, blocks - first_window * WINDOW_BLOCKS)
        slot, owner = ranges(first_window * WINDOW_BLOCKS, slots_each), owners(slots_each)

        number = blocks[owner] - 1
        whole = np.flatnonzero(slot != short_slot[owner])
        index: Indices = slot - (slot > short_slot[owner])
        # A pool of one window is shuffled whole, so the order of its blocks does not matter.
        domain = np.where(blocks > WINDOW_BLOCKS, blocks - 1, 0)[owner]
        number[whole] = randomness.permute(index[whole], domain[whole], key[owner][whole])
        first_row = number * block[owner]
        rows_each = np.minimum(block[owner], size[owner] - first_row)

        opens = np.flatnonzero(slot % WINDOW_BLOCKS == 0)
        window_keys = randomness.derive(key[owner[opens]], -1, slot[opens])
        order = randomness.shuffle_runs(np.add.reduceat(rows_each, opens), window_keys)
        skipped = low - (first_window * full - missing * (first_window > short_window))
        wanted = ranges(starts(rows_each)[starts(slots_each)] + skipped, high - low)
        return ranges(first_row, rows_each)[order[wanted]]
