"""The schedule for any shares: each batch holds the floor or the ceiling, and totals never drift.

Every class gets the whole part of its share in every batch. The fractions are paired up a tree. A node has,
in each step, one extra draw or none, and divides its running total of them between its two children by
rounding. Where two fractions add up to 1 or more, one extra is certain, and the node divides the missing
ones instead. So a child gains at most one extra in a step. Pairing the fractions nearest to a whole number
first makes errors shrink on the way down, as in a Huffman tree.

With shares of 5, 3.5 and 1.5 places, the two halves form a node that has one extra in every step. After 1, 2, 3
and 4 steps one child has had round(0.5 * steps) = 1, 1, 2, 2 of them, and the other child the rest.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Indices, Keys, ranges
from tfx_balance.batching.schedules import Draws, Schedule
from tfx_balance.errors import BalanceError
from tfx_balance.weights import to_weight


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

    def _totals(self, steps: Indices, only_drawn: bool) -> tuple[Indices, Indices, Counts]:
        """Returns steps, classes, and their running totals before and after the step as two rows.

        `only_drawn` skips the subtrees without a draw, so a step costs little even with many classes.
        """
        node = np.full(len(steps), len(self._cuts) - 1)
        clock = np.stack([steps, steps + 1])
        extras = np.zeros_like(clock)
        found = []
        while len(node):
            leaf = node < len(self._wholes)
            classes = node[leaf]
            found.append((clock[0, leaf], classes, clock[:, leaf] * self._wholes[classes] + extras[:, leaf]))
            node, clock, extras = node[~leaf], clock[:, ~leaf], extras[:, ~leaf]
            carry = self._carries[node]
            divided = np.where(carry, clock - extras, extras)
            small = np.floor(divided * self._cuts[node] + 0.5).astype(np.int64)
            node, clock = self._children[node].T.ravel(), np.tile(clock, 2)
            extras = np.hstack([small, divided - small])
            extras = np.where(np.tile(carry, 2), clock - extras, extras)
            if only_drawn:
                drawn = self._always[node] | (extras[1] > extras[0])
                node, clock, extras = node[drawn], clock[:, drawn], extras[:, drawn]
        step, classes, totals = (np.concatenate(column, axis=-1) for column in zip(*found, strict=True))
        return step, classes, totals

    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        step, classes, (before, after) = self._totals(np.arange(start, start + steps), only_drawn=True)
        return interleaved(key, step, classes, before, after - before, self.batch_size)

    def totals(self, key: Keys, steps: int) -> Counts:
        _, classes, totals = self._totals(np.array([steps]), only_drawn=False)
        return totals[0][np.argsort(classes)]


def interleaved(
    key: Keys, step: Indices, classes: Indices, before: Counts, counts: Counts, batch_size: int
) -> Draws:
    """Lays out consecutive batches in which `classes[i]` has `counts[i]` places in batch `step[i]`.

    Each class is spread evenly over the batch, from an offset that changes with the step.
    """
    by_step = np.argsort(step, kind="stable")
    step, classes, before, counts = step[by_step], classes[by_step], before[by_step], counts[by_step]
    nth = ranges(0, counts)
    offset = randomness.fractions(randomness.derive(key, -2, step, classes))
    place = ((nth + np.repeat(offset, counts)) / np.repeat(counts, counts) * 2**31).astype(np.int64)
    # Sorting values is quicker than sorting indices, so each place carries its index in its low bits.
    order = place.reshape(-1, batch_size) << 32 | np.arange(len(place)).reshape(-1, batch_size)
    order.sort(axis=1)
    order &= 2**32 - 1
    return Draws(np.repeat(classes, counts)[order], (np.repeat(before, counts) + nth)[order])
