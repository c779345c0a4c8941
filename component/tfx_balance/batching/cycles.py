"""Endless reshuffled cycles over pools, addressed by position.

A cycle is a sequence of rounds, and a round is a permutation of the pool. Any position can be computed
without those before it. Every function works on many (pool, round) pairs at once, so the cost follows the
number of positions asked for, not the number or size of the pools.
"""

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, ceil_div, owners, ranges, starts

# A round visits blocks in random order and shuffles the rows of this many together. More would mix
# better, and a streaming reader would fetch more for the same batch.
WINDOW_BLOCKS = 4


class Cycles:
    """One cycle for each pool.

    Args:
        sizes: Rows in each pool.
        block_rows: Rows that are stored together, for each pool.
        least, most: How many consecutive rows a batch takes from a pool. They are all different, also
            where a batch spans two rounds, unless the pool is too small.
        keys: The random key of each pool.
    """

    def __init__(
        self, sizes: Array, block_rows: Array, least: Array | int, most: Array | int, keys: Array
    ) -> None:
        self._sizes, self._block_rows, self._keys = sizes, block_rows, keys
        never_spans_rounds = (least == most) & (sizes % most == 0)
        # How many rows on either side of the seam between two rounds can share a batch.
        self._reach = np.where(never_spans_rounds | (sizes < least), 0, np.minimum(most, sizes) - 1)

    def rows(self, pools: Array, positions: Array) -> Array:
        """The row at each position of each pool's cycle. A pool's positions should lie close together."""
        first = np.full(len(self._sizes), np.iinfo(np.int64).max)
        last = np.full(len(self._sizes), -1, np.int64)
        np.minimum.at(first, pools.ravel(), positions.ravel())
        np.maximum.at(last, pools.ravel(), positions.ravel())
        used = np.flatnonzero(last >= 0)
        counts = last[used] - first[used] + 1
        rows = self.stretches(used, first[used], counts)
        first[used] -= starts(counts)
        return rows[positions - first[pools]]

    def stretches(self, pools: Array, first: Array, counts: Array) -> Array:
        """Concatenates `counts[i]` rows of the cycle of `pools[i]`, from position `first[i]`."""
        sizes = self._sizes[pools]
        first_round = first // sizes
        rounds_each = (first + counts - 1) // sizes - first_round + 1
        owner = owners(rounds_each)
        pool, size, rounds = pools[owner], sizes[owner], ranges(first_round, rounds_each)
        low = np.maximum(first[owner] - rounds * size, 0)
        high = np.minimum((first + counts)[owner] - rounds * size, size)

        small = size < 3 * self._reach[pool]
        rows = np.empty(counts.sum(), np.int64)
        for chosen, order in ((small, self._bridged), (~small, self._mended)):
            if chosen.any():
                rows[np.repeat(chosen, high - low)] = order(
                    pool[chosen], rounds[chosen], low[chosen], high[chosen]
                )
        return rows

    def _mended(self, pool: Array, rounds: Array, low: Array, high: Array) -> Array:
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

    def _bridged(self, pool: Array, rounds: Array, low: Array, high: Array) -> Array:
        """Rounds of a pool that is too small to mend: a walk from one independent shuffle to the next.

        No row may come more than `slack` places earlier than in the round before. Moving `slack` rows to
        the end respects that, and doing so in the order of the next shuffle arrives at it.
        """
        size = self._sizes[pool]
        slack = size - self._reach[pool] - 1
        length = ceil_div(size, np.maximum(slack, 1))
        leg, stride = np.divmod(np.where(slack > 0, rounds, 0), length)
        here = randomness.permutations(size, randomness.derive(self._keys[pool], leg))
        there = randomness.permutations(size, randomness.derive(self._keys[pool], leg + 1))
        base = np.repeat(starts(size), size)
        moved = there < np.repeat(stride * ceil_div(size, length), size)
        place = np.where(moved, there + np.repeat(size, size), here)
        rows = np.argsort(2 * base + place) - base
        return rows[ranges(starts(size) + low, high - low)]

    def _shuffled(self, pool: Array, rounds: Array, low: Array, high: Array) -> Array:
        """Positions `low` to `high` of independent rounds: blocks permuted, then rows within windows."""
        size, block = self._sizes[pool], self._block_rows[pool]
        key = randomness.derive(self._keys[pool], rounds)
        blocks = ceil_div(size, block)
        # The pool's last block is `missing` rows short, which shifts all positions after its slot.
        missing = blocks * block - size
        short_slot = randomness.below(key, blocks)
        short_window, full = short_slot // WINDOW_BLOCKS, block * WINDOW_BLOCKS

        def window_at(position: Array) -> Array:
            return np.where(position // full < short_window, position, position + missing) // full

        first_window = window_at(low)
        windows_each = window_at(high - 1) - first_window + 1
        slots_each = np.minimum(windows_each * WINDOW_BLOCKS, blocks - first_window * WINDOW_BLOCKS)
        slot, owner = ranges(first_window * WINDOW_BLOCKS, slots_each), owners(slots_each)

        number = blocks[owner] - 1
        whole = np.flatnonzero(slot != short_slot[owner])
        index: Array = slot - (slot > short_slot[owner])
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
