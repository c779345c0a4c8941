"""The schedule for any shares: each batch holds the floor or the ceiling, and totals never drift.

Every class gets the whole part of its share in every batch. The fractions are paired up a tree. A node has,
in each batch, one extra draw or none, and divides its running total of them between its two children by
rounding. Where two fractions add up to 1 or more, one extra is certain, and the node divides the missing
ones instead. So a child gains at most one extra in a batch. Pairing the fractions nearest to a whole number
first makes errors shrink on the way down, as in a Huffman tree.

With shares of 5, 3.5 and 1.5 places, the two halves form a node that has one extra in every batch. After 1, 2, 3
and 4 batches one child has had round(0.5 * batches) = 1, 1, 2, 2 of them, and the other child the rest.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Indices, Keys, ranges
from tfx_balance.batching.schedules import Draws, Schedule
from tfx_balance.errors import BalanceError, to_weight

# Up to this many classes for each place in a batch, it is quicker to count them all than to find those drawn.
_CLASSES_A_PLACE = 8


class Shares(Schedule):
    """Classes in proportion to positive weights, interleaved within each batch."""

    def __init__(self, batch_size: int, weights: Sequence[Fraction | int | float]) -> None:
        exact = [w if isinstance(w, Fraction) else to_weight("A weight of Shares", w) for w in weights]
        if not all(exact):
            raise BalanceError(
                "Shares needs weights above 0. Leave a class out in the recipe's drawn method."
            )
        scale = math.lcm(*{weight.denominator for weight in exact})
        amounts = [weight.numerator * (scale // weight.denominator) for weight in exact]
        one = sum(amounts)
        wholes, parts = zip(*(divmod(batch_size * amount, one) for amount in amounts), strict=True)
        self.batch_size = batch_size
        self.shares = np.array([amount / one for amount in amounts])
        self.least = self._wholes = np.array(wholes)
        self.most = self._wholes + np.array([part > 0 for part in parts])
        self._grow_tree(list(parts), one)

    def _grow_tree(self, parts: list[int], one: int) -> None:
        """Numbers the classes first, and then the inner nodes, so the root is last."""
        heap = [(min(part, one - part), node) for node, part in enumerate(parts)]
        heapq.heapify(heap)
        children, carries, cuts = [(0, 0)] * len(parts), [False] * len(parts), [0.0] * len(parts)
        always = [bool(whole) for whole in self._wholes]
        while len(heap) > 1:
            a, b = heapq.heappop(heap)[1], heapq.heappop(heap)[1]
            carry, part = divmod(parts[a] + parts[b], one)
            # The smaller claim is the one to round: its total then cannot jump by 2 through float error.
            (small, a), (large, b) = sorted((one - parts[n] if carry else parts[n], n) for n in (a, b))
            heapq.heappush(heap, (min(part, one - part), len(parts)))
            parts.append(part)
            children.append((a, b))
            carries.append(bool(carry))
            cuts.append(small / (small + large) if small else 0.0)
            always.append(bool(carry) or always[a] or always[b])
        self._children, self._carries, self._cuts = np.array(children), np.array(carries), np.array(cuts)
        self._always = np.array(always)
        # The inner nodes by depth, and the classes in the order in which `_drawn` reaches them, which settles ties.
        levels = [np.array([len(parts) - 1])]
        while len(inner := levels[-1][levels[-1] >= len(self._wholes)]):
            levels.append(self._children[inner].T.ravel())
        self._levels = [level[level >= len(self._wholes)] for level in levels[:-1]]
        self._leaves = np.concatenate([level[level < len(self._wholes)] for level in levels])

    def _divide(self, nodes: Indices, batches: Indices, extras: Counts) -> tuple[Counts, Counts]:
        """From the running totals of these nodes' extras after so many batches, those of their two children."""
        carry = self._carries[nodes]
        # A node that carries has given both children an extra in each batch, but for the missing ones.
        sign, given = 1 - 2 * carry, batches * carry
        divided = given + sign * extras
        small = (divided * self._cuts[nodes] + 0.5).astype(np.int64)
        return given + sign * small, given + sign * (divided - small)

    def _totals(self, indices: Indices, classes: Indices) -> Counts:
        """By class and batch index, the draws before that batch. It visits only the nodes above these classes."""
        levels, row = self._levels, np.arange(len(self._cuts))
        if len(classes) < len(self._wholes):
            above = np.zeros(len(self._cuts), bool)
            above[classes] = True
            for nodes in reversed(levels):
                above[nodes] = above[self._children[nodes]].any(axis=1)
            levels = [chosen for nodes in levels if len(chosen := nodes[above[nodes]])]
            above[self._children[np.concatenate(levels)]] = True
            row = above.cumsum() - 1
        extras = np.zeros((row[-1] + 1, len(indices)), np.int64)
        for nodes in levels:
            first, second = row[self._children[nodes]].T
            extras[first], extras[second] = self._divide(nodes[:, None], indices, extras[row[nodes]])
        return extras[row[classes]] + self._wholes[classes, None] * indices

    def _drawn(self, indices: Indices) -> tuple[Indices, ...]:
        """For each class in each batch: the batch index, the class, its earlier draws and its draws there.

        It skips the subtrees without a draw, so a batch costs little even with many classes.
        """
        node = np.full(len(indices), len(self._cuts) - 1)
        before = after = np.zeros_like(indices)
        found = []
        while len(node):
            is_leaf = node < len(self._wholes)
            leaves, inner = np.flatnonzero(is_leaf), np.flatnonzero(~is_leaf)
            found.append((indices[leaves], node[leaves], before[leaves], after[leaves]))
            node, indices = node[inner], indices[inner]
            before = np.concatenate(self._divide(node, indices, before[inner]))
            after = np.concatenate(self._divide(node, indices + 1, after[inner]))
            node = self._children.take(node, axis=0).T.ravel()
            drawn = np.flatnonzero(self._always[node] | (after > before))
            node, indices, before, after = (
                node[drawn],
                np.tile(indices, 2)[drawn],
                before[drawn],
                after[drawn],
            )
        indices, classes, before, after = map(np.concatenate, zip(*found, strict=True))
        wholes = self._wholes[classes]
        drawn = np.stack([indices, classes, before + indices * wholes, after - before + wholes])
        return tuple(drawn[:, np.argsort(indices, kind="stable")])

    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        return Shares.picked(self, key, np.arange(start, start + steps))

    def picked(self, key: Keys, steps: Indices) -> Draws:
        if len(self._wholes) > _CLASSES_A_PLACE * self.batch_size:
            return interleaved(key, self.batch_size, *self._drawn(steps))
        edges = np.union1d(steps, steps + 1)
        totals, at = self._totals(edges, self._leaves).T, np.searchsorted(edges, steps)
        before = totals[at]
        counts = totals[at + 1] - before
        entries = np.flatnonzero(counts > 0)
        index = entries // len(self._leaves)
        classes = self._leaves[entries - index * len(self._leaves)]
        return interleaved(
            key, self.batch_size, steps[index], classes, before.take(entries), counts.take(entries)
        )

    def counts(self, key: Keys, start: int, steps: int, classes: Indices) -> Counts:
        return np.diff(self._totals(np.arange(start, start + steps + 1), classes)).T

    def totals(self, key: Keys, steps: int) -> Counts:
        return self._totals(np.array([steps]), np.arange(len(self._wholes)))[:, 0]


def interleaved(
    key: Keys, batch_size: int, index: Indices, classes: Indices, before: Counts, counts: Counts
) -> Draws:
    """Lays out batches in which `classes[i]` has `counts[i]` places in batch `index[i]`. The indices ascend.

    Each class is spread evenly over the batch, from an offset that changes from batch to batch.
    """
    nth = ranges(0, counts)
    offset = randomness.fractions(randomness.derive(key, -2, index, classes))
    when = ((nth + np.repeat(offset, counts)) / np.repeat(counts, counts) * 2**31).astype(np.int64)
    # Sorting values is quicker than sorting indices, so each draw carries its index in its low bits.
    order = when.reshape(-1, batch_size) << 32 | np.arange(len(when)).reshape(-1, batch_size)
    order.sort(axis=1)
    order &= 2**32 - 1
    return Draws(np.repeat(classes, counts)[order], (np.repeat(before, counts) + nth)[order])
