"""Schedules for any shares, fixed or moving: each batch holds the floor or the ceiling, and totals never drift."""

import collections
import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask, ranges
from tfx_balance.batching.schedules import Draws, Schedule
from tfx_balance.errors import BalanceError, to_weight

# Up to this many classes for each place in a batch, it is quicker to count them all than to find those drawn.
_CLASSES_A_PLACE = 8

# `Ramp` counts draws in fixed point, so every machine picks the same classes. A debt's lowest bits break ties.
_TIE_BITS = 21
_FRACTION_BITS = 32
_ONE = 1 << (_FRACTION_BITS + _TIE_BITS)

_VALUES_AT_ONCE = 1 << 16
_SAVED_VALUES = 1 << 20

# `Ramp._skip` runs segments of this many batches side by side. It compares all pairs of classes, so it suits few.
_SEGMENT_BATCHES = 32
_SKIPPED_VALUES_AT_ONCE = 1 << 19
_MOST_CLASSES_TO_SKIP = 40


class Shares(Schedule):
    """Classes in proportion to positive weights, interleaved within each batch.

    Every class gets the whole part of its share in every batch. The fractions are paired up a tree. A node has,
    in each batch, one extra draw or none, and divides its running total of them between its two children by
    rounding. Where two fractions add up to 1 or more, one extra is certain, and the node divides the missing
    ones instead. So a child gains at most one extra in a batch. Pairing the fractions nearest to a whole number
    first makes errors shrink on the way down, as in a Huffman tree.

    With shares of 5, 3.5 and 1.5 places, the two halves form a node that has one extra in every batch. After 1, 2, 3
    and 4 batches one child has had round(0.5 * batches) = 1, 1, 2, 2 of them, and the other child the rest.
    """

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
            return _spread_out(key, self.batch_size, *self._drawn(steps))
        edges = np.union1d(steps, steps + 1)
        totals, at = self._totals(edges, self._leaves).T, np.searchsorted(edges, steps)
        before = totals[at]
        counts = totals[at + 1] - before
        entries = np.flatnonzero(counts > 0)
        index = entries // len(self._leaves)
        classes = self._leaves[entries - index * len(self._leaves)]
        return _spread_out(
            key, self.batch_size, steps[index], classes, before.take(entries), counts.take(entries)
        )

    def counts(self, key: Keys, start: int, steps: int, classes: Indices) -> Counts:
        return np.diff(self._totals(np.arange(start, start + steps + 1), classes)).T

    def totals(self, key: Keys, steps: int) -> Counts:
        return self._totals(np.array([steps]), np.arange(len(self._wholes)))[:, 0]


def _spread_out(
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


class Ramp(Schedule):
    """Shares that move at a steady rate from `natural` at batch index 0 to equal at `steps`.

    A class gets the whole part of its share in each batch, and the places left go to the classes that are
    owed most. For shares of 2.7 and 1.3, then 2.6 and 1.4, the debts 0.7 and 0.3 give a batch of 3 and 1, and
    then the debts 0.3 and 0.7 give 2 and 2. That depends on all earlier batches, so reaching an index takes
    time in proportion to it, and the totals at some indices are kept.
    """

    def __init__(self, batch_size: int, natural: Counts, steps: int) -> None:
        self.batch_size, self._length, self._natural = batch_size, steps, natural / natural.sum()
        self.shares = np.full(len(natural), 1 / len(natural))
        ends = self._rates(np.array([0, steps]))
        self.least, self.most = ends.min(axis=0) >> _FRACTION_BITS, -(-ends.max(axis=0) >> _FRACTION_BITS)
        self.most = np.maximum(self.most, 1)
        self._spacing = max(steps * len(natural) // _SAVED_VALUES, _VALUES_AT_ONCE // len(natural), 1)
        self._saved = {0: (0, np.zeros(len(natural), np.int64), np.arange(len(natural)))}
        # The ends of the last few runs of batches, where the next call is likely to begin.
        self._recent: collections.deque[tuple[int, Counts, Counts]] = collections.deque(maxlen=4)

    def _hidden_numbers(self) -> Sequence[Floats | int]:
        return [self._length, self._natural]

    @property
    def peak_shares(self) -> Floats:
        return np.maximum(self._natural, self.shares)

    def shares_at(self, steps: Indices | int, classes: Indices) -> Floats:
        natural = self._natural[classes]
        return natural + (self.shares[classes] - natural) * np.minimum(steps / self._length, 1)

    def _rates(self, indices: Indices) -> Counts:
        """Each class's places in these batches, in fixed point. The classes are the second dimension."""
        classes = np.arange(len(self.shares)).reshape(-1, *[1] * (indices.ndim - 1))
        shares = self.shares_at(indices[:, None], classes)
        return np.rint(shares * (self.batch_size << _FRACTION_BITS)).astype(np.int64)

    def _counts(self, start: int, end: int) -> Iterator[tuple[int, Counts, Counts]]:
        """Yields runs of batches up to `end`: the first index, the totals before it, and the counts in each batch."""
        known = [*list(self._recent), *list(self._saved.values())]
        index, totals, debts = max((each for each in known if each[0] <= start), key=lambda each: each[0])
        while len(totals) <= _MOST_CLASSES_TO_SKIP and start - index >= 16 * _SEGMENT_BATCHES:
            segments = min(start - index, _SKIPPED_VALUES_AT_ONCE // len(totals)) // _SEGMENT_BATCHES
            draws, debts = self._skip(index, segments, debts)
            index, totals = index + segments * _SEGMENT_BATCHES, totals + draws
            self._saved[index] = (index, totals, debts)
        yield index, totals, np.zeros((0, len(totals)), np.int64)
        while index < end:
            stop = min(
                start if index < start else end,
                index + max(_VALUES_AT_ONCE // len(totals), 1),
                (index // self._spacing + 1) * self._spacing,
            )
            counts, parts = np.divmod(self._rates(np.arange(index, stop)), 1 << _FRACTION_BITS)
            debts = _pay(debts, parts << _TIE_BITS, counts, self.batch_size)
            first, before, index, totals = index, totals, stop, totals + counts.sum(axis=0)
            if index in (start, end):
                self._recent.append((index, totals, debts))
            if index % self._spacing == 0:
                self._saved[index] = (index, totals, debts)
            yield first, before, counts

    def _skip(self, first: int, segments: int, debts: Counts) -> tuple[Counts, Counts]:
        """The draws in some segments of batches, and the debts after them, as `_pay` would find them.

        Debts soon forget how they began. So all segments are run at once, each from a guess, and then those again
        whose guess was not what the segment before them ended with.
        """
        rates = self._rates(first + np.arange(segments * _SEGMENT_BATCHES).reshape(segments, -1).T.copy())
        wholes, parts = rates >> _FRACTION_BITS, rates & (1 << _FRACTION_BITS) - 1
        extras, owed = self.batch_size - wholes.sum(axis=1), parts.sum(axis=0)
        parts <<= _TIE_BITS

        # The guess is that the places so far went to the largest remainders.
        begins = (debts[:, None] + (owed.cumsum(axis=1) - owed << _TIE_BITS)) % _ONE
        begins -= _ONE * _largest(begins, np.rint(begins.sum(axis=0) / _ONE))
        begins[:, 0], ends, todo = debts, np.empty_like(begins), np.arange(segments)
        while len(todo):
            running = begins.take(todo, axis=1)
            for part, extra in zip(parts, extras, strict=True):
                if len(todo) < segments:
                    part, extra = part.take(todo, axis=1), extra.take(todo)
                running += part
                claims = running if part.all() else np.where(part, running, np.iinfo(np.int64).min)
                running -= _ONE * _largest(claims, extra)
            ends[:, todo] = running
            todo = np.flatnonzero((ends[:, :-1] != begins[:, 1:]).any(axis=0)) + 1
            begins[:, todo] = ends[:, todo - 1]
        paid = owed.sum(axis=1) + (debts - ends[:, -1] >> _TIE_BITS) >> _FRACTION_BITS
        return wholes.sum(axis=(0, 2)) + paid, ends[:, -1].copy()

    def totals(self, key: Keys, steps: int) -> Counts:
        for _, before, counts in self._counts(steps, steps):
            totals = before + counts.sum(axis=0)
        return totals

    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        return self.picked(key, np.arange(start, start + steps))

    def picked(self, key: Keys, steps: Indices) -> Draws:
        found = []
        for first, before, counts in self._counts(int(steps[0]), int(steps[-1]) + 1):
            own = steps[(first <= steps) & (steps < first + len(counts))]
            after, counts = before + counts.cumsum(axis=0)[own - first], counts[own - first]
            at = index, classes = np.nonzero(counts)
            found.append((own[index], classes, after[at] - counts[at], counts[at]))
        index, classes, before, counts = map(np.concatenate, zip(*found, strict=True))
        return _spread_out(key, self.batch_size, index, classes, before, counts)

    def counts(self, key: Keys, start: int, steps: int, classes: Indices) -> Counts:
        runs = self._counts(start, start + steps)
        return np.concatenate([counts[:, classes] for first, _, counts in runs if first >= start])


def _largest(values: Counts, how_many: Counts) -> Mask:
    """In each column, the largest `how_many` of its values, which must all differ."""
    return (values[:, None] > values).sum(axis=0, dtype=np.uint8) < how_many


def _pay(debts: Counts, parts: Counts, counts: Counts, batch_size: int) -> Counts:
    """Fills up each row of `counts` to a batch, in place, and returns the debts after the last."""
    debts = debts.copy()
    extras = (batch_size - counts.sum(axis=1)).tolist()
    for part, count, extra, open_to_all in zip(
        parts, counts, extras, parts.all(axis=1).tolist(), strict=True
    ):
        debts += part
        if extra:
            claims = debts if open_to_all else np.where(part, debts, np.iinfo(np.int64).min)
            owed = claims.argpartition(-extra)[-extra:]
            debts[owed] -= _ONE
            count[owed] += 1
    return debts
