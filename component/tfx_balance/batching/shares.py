"""The schedule for any shares: each batch holds the floor or the ceiling, and totals never drift.

Every class gets the whole part of its share in every batch. The fractions are paired up a tree. A node has,
in each step, one extra draw or none, and divides its running total of them between its two children by
rounding. Where two fractions add up to 1 or more, one extra is certain, and the node divides the missing
ones instead. So a child gains at most one extra in a step. Pairing the fractions nearest to a whole number
first makes errors shrink on the way down, as in a Huffman tree.
"""

import bisect
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, owners, ranges
from tfx_balance.batching.schedules import Draws, Schedule
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_START_STEP


class Shares(Schedule):
    """Classes in proportion to positive weights, interleaved within each batch."""

    def __init__(self, batch_size: int, weights: Sequence[Fraction]) -> None:
        scale = math.lcm(*{weight.denominator for weight in weights})
        amounts = [weight.numerator * (scale // weight.denominator) for weight in weights]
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

    def _totals(self, steps: Array, only_drawn: bool) -> tuple[Array, Array, Array]:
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

    def draws(self, key: Array, start: int, steps: int) -> Draws:
        step, classes, (before, after) = self._totals(np.arange(start, start + steps), only_drawn=True)
        counts = after - before
        owner, nth = owners(counts), ranges(0, counts)
        # Each class is spread evenly over the batch, from an offset that changes with the step.
        offset = randomness.fractions(randomness.derive(key, -2, step, classes))
        place = ((nth + offset[owner]) / counts[owner] * 2**31).astype(np.int64)
        order = np.argsort((step - start)[owner] << 32 | place, kind="stable").reshape(steps, -1)
        return Draws(classes[owner][order], (before[owner] + nth)[order])

    def steps_to_draw(self, key: Array, amounts: Array) -> int:
        def enough(steps: int) -> bool:
            _, classes, totals = self._totals(np.array([steps]), only_drawn=False)
            return bool((totals[0] >= amounts[classes]).all())

        if not enough(MAX_START_STEP):
            raise BalanceError(
                f"An epoch of these batches would take over {MAX_START_STEP:,} steps. "
                "Raise the smallest weight, or set it to 0."
            )
        return bisect.bisect_left(range(MAX_START_STEP), True, key=enough)
