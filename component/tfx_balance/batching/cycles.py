"""Endless reshuffled cycles over pools, addressed by position.

A cycle is a sequence of rounds, and a round is a permutation of the pool. Any position can be computed
without those before it. Every function works on many (pool, round) pairs at once, so the cost follows the
number of positions asked for, not the number or size of the pools.

A pool's gap is how many consecutive positions are sure to hold different rows, also across two rounds.
"""

import numpy as np

from tfx_balance import frozen, randomness
from tfx_balance.arrays import Counts, Indices, Keys, Mask, ceil_div, owners, pack, ranges, starts

# Up to this many workers, a step repeats no row of a pool that is larger than what the step takes from it.
# For more, that holds while a step takes at most a third. The stream cannot depend on the real number, and
# each worker more would slow the reshuffling of larger pools.
REPEAT_FREE_WORKERS = 8

# Later than any position.
NEVER = np.iinfo(np.int64).max

_SMALL_ROWS_AT_ONCE = 1 << 16


def gap_for_batch(sizes: Counts, least: Counts | int, most: Counts | int) -> Counts:
    """The gap that keeps a row from being twice in a batch that takes from `least` to `most` rows."""
    never_spans_rounds = (least == most) & (sizes % most == 0)
    return np.where(never_spans_rounds | (sizes < least), 1, np.minimum(most, sizes))


def gap_for_step(sizes: Counts, least: Counts | int, most: Counts | int) -> Counts:
    """The gap that does so for a step of up to `REPEAT_FREE_WORKERS` batches, if it takes less than the pool."""
    workers = np.where(
        least, np.minimum((sizes - 1) // np.maximum(least, 1), REPEAT_FREE_WORKERS), REPEAT_FREE_WORKERS
    )
    return np.maximum(np.minimum(workers * most, sizes - 1), gap_for_batch(sizes, least, most))


def covered(pools: Indices, positions: Indices, count: int) -> tuple[Indices, Indices, Counts, Indices]:
    """The stretch of each pool that covers its positions, as (pools, first, counts).

    Then, for each position, where it lies when those stretches are laid end to end.
    """
    first = np.full(count, NEVER)
    last = np.full(count, -1, np.int64)
    np.minimum.at(first, pools.ravel(), positions.ravel())
    np.maximum.at(last, pools.ravel(), positions.ravel())
    used = np.flatnonzero(last >= 0)
    lowest = first[used]
    counts = last[used] - lowest + 1
    first[used] -= starts(counts)
    return used, lowest, counts, positions - first[pools]


class Cycles:
    """One cycle for each pool. A subclass has a way of its own for the pools that are not `small`."""

    def __init__(self, sizes: Counts, gaps: Counts, small: Mask, keys: Keys) -> None:
        self._sizes, self._gaps, self._small, self._keys = sizes, gaps, small, keys

    def rows(self, pools: Indices, positions: Indices) -> Indices:
        """The row at each position of each pool's cycle. A pool's positions should lie close together."""
        used, first, counts, at = covered(pools, positions, len(self._sizes))
        return self.stretches(used, first, counts)[at]

    def stretches(self, pools: Indices, first: Indices, counts: Counts) -> Indices:
        """Concatenates `counts[i]` rows of the cycle of `pools[i]`, from position `first[i]`."""
        sizes = self._sizes[pools]
        first_round = first // sizes
        rounds_each = (first + counts - 1) // sizes - first_round + 1
        owner = owners(rounds_each)
        pool, size, rounds = pools[owner], sizes[owner], ranges(first_round, rounds_each)
        low = np.maximum(first[owner] - rounds * size, 0)
        high = np.minimum((first + counts)[owner] - rounds * size, size)

        small = self._small[pool]
        rows = np.empty(counts.sum(), np.int64)
        for chosen, order in ((small, self._gradual), (~small, self._large)):
            if chosen.all():
                return order(pool, rounds, low, high)
            if chosen.any():
                rows[np.repeat(chosen, high - low)] = order(
                    pool[chosen], rounds[chosen], low[chosen], high[chosen]
                )
        return rows

    def _large(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        """Concatenates positions `low` to `high` of each of these rounds."""
        return self._gradual(pool, rounds, low, high)

    def _gradual(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        # Whole rounds are worked out, however few rows are wanted of each.
        parts = pack(self._sizes[pool], _SMALL_ROWS_AT_ONCE)
        return np.concatenate([self._gradual_part(pool[p], rounds[p], low[p], high[p]) for p in parts])

    def _gradual_part(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        """Rounds of a small pool, which change gradually from one independent shuffle to the next.

        A row that comes k positions earlier than in the round before is drawn again after `size - k` draws, so k
        may be at most `size - gap`. Moving that many rows to the end brings none forward by more. The rows are
        moved in the order of the next shuffle, so once all have moved, the round is that shuffle. With 5 rows and
        a gap of 3, two rows move in each round, and shuffles are three rounds apart:

            round 0   a b c d e    shuffle 0
            round 1   a c e|d b    the first two of shuffle 1 have moved
            round 2   c|d b e a    the first four have
            round 3   d b e a c    shuffle 1

        Read on from line to line, any three rows running are different.
        """
        # For each round: the last shuffle, and how many rows have moved to the end since.
        size = self._sizes[pool]
        may_move = size - self._gaps[pool]
        rounds_apart = ceil_div(size, np.maximum(may_move, 1))
        shuffle, rounds_since = np.divmod(np.where(may_move > 0, rounds, 0), rounds_apart)
        moved = np.minimum(rounds_since * ceil_div(size, rounds_apart), size)

        # The shuffles, laid end to end, and each row's position in the shuffle after its own. A pool's rounds are
        # consecutive, so it needs the shuffles that they start from, and one more.
        opens = np.flatnonzero(np.diff(pool, prepend=-1))
        rounds_each = np.diff(opens, append=len(pool))
        shuffles_each = shuffle[opens + rounds_each - 1] - shuffle[opens] + 2
        owner = np.repeat(pool[opens], shuffles_each)
        sizes = self._sizes[owner]
        base = np.repeat(starts(sizes), sizes)
        keys = randomness.derive(self._keys[owner], ranges(shuffle[opens], shuffles_each))
        position = randomness.shuffle_runs(sizes, keys)
        shuffled = np.empty_like(position)
        shuffled[position] = np.arange(len(position)) - base
        next_position = (position - base).take(shuffled + base + np.repeat(sizes, sizes), mode="clip")

        here = starts(sizes)[shuffle + np.repeat(starts(shuffles_each) - shuffle[opens], rounds_each)]
        whole = ranges(here, size)
        staying = whole[next_position[whole] >= np.repeat(moved, size)]
        both = np.concatenate([staying, ranges(here + size, moved)])
        # Each round is a run of the rows that stay, and then a run of those that moved.
        stay = size - moved
        cut = np.clip(stay, low, high)
        first = np.column_stack([starts(stay) + low, len(staying) + starts(moved) + cut - stay])
        return shuffled[both[ranges(first.ravel(), np.column_stack([cut - low, high - cut]).ravel())]]


class ShuffledCycle(Cycles):
    """The cycle of a single pool, whose rounds are independent shuffles unless it is too small for its gap."""

    def __init__(self, size: Counts, gap: Counts, key: Keys) -> None:
        super().__init__(size, gap, size < 3 * (gap - 1), key)

    def _large(self, pool: Indices, rounds: Indices, low: Indices, high: Indices) -> Indices:
        return np.concatenate(list(map(self._round, rounds, low, high)))

    def _round(self, number: int, low: int, high: int) -> Indices:
        """A shuffle, except that the `reach` rows which ended the round before are moved off its start.

        They go last among the first `2 * reach` rows. A round's end is never touched, so no round depends on
        more than the one before.
        """
        size, reach = self._sizes[0], self._gaps[0] - 1
        rows = self._shuffled(number, low, high)
        if low < 2 * reach:
            start = self._shuffled(number, 0, 2 * reach)
            recent = np.isin(start, self._shuffled(number - 1, size - reach, size))
            moved = start[np.argsort(recent, kind="stable")][low:high]
            rows[: len(moved)] = moved
        return rows

    def _shuffled(self, number: int, low: int, high: int) -> Indices:
        return frozen.shuffle_of_many_classes(
            self._sizes[0], randomness.derive(self._keys, number), low, high
        )
