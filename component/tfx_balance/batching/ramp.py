"""The schedule of `Progressive`: shares that move at a steady rate from natural to equal."""

import collections
from collections.abc import Iterator

import numpy as np

from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask
from tfx_balance.batching.schedules import Draws, Schedule
from tfx_balance.batching.shares import interleaved

# Draws are counted in fixed point, so every machine picks the same classes. A debt's lowest bits break ties.
_TIE_BITS = 21
_FRACTION_BITS = 32
_ONE = 1 << (_FRACTION_BITS + _TIE_BITS)

_VALUES_AT_ONCE = 1 << 16
_SAVED_VALUES = 1 << 20

# `Ramp._skip` runs segments of this many batches side by side. It compares all pairs of classes, so it suits few.
_SEGMENT_BATCHES = 32
_SKIPPED_VALUES_AT_ONCE = 1 << 19
_MOST_CLASSES_TO_SKIP = 40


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
        return interleaved(key, self.batch_size, index, classes, before, counts)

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
