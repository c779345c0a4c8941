"""Schedules whose shares change with the step."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask
from tfx_balance.batching.schedules import CLASS_Y, Draws, Schedule
from tfx_balance.batching.shares import interleaved
from tfx_balance.limits import MAX_START_STEP

# A ramp counts draws in fixed point, so every machine picks the same classes. The low bits break ties.
_TIE_BITS = 21
_FRACTION_BITS = 32
_ONE = 1 << (_FRACTION_BITS + _TIE_BITS)

_VALUES_AT_ONCE = 1 << 16
_SAVED_VALUES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Phase:
    """From step `start` on, a schedule over these ascending classes. It counts its own steps from 0."""

    start: int
    classes: Indices
    schedule: Schedule


class Phased(Schedule):
    """One schedule after another. A class's positions carry on from phase to phase."""

    def __init__(self, num_classes: int, phases: Sequence[Phase]) -> None:
        self._phases, self._starts = list(phases), np.array([phase.start for phase in phases])
        self._before: dict[tuple[int, int], Counts] = {}
        self.batch_size = phases[0].schedule.batch_size
        self.shares = np.zeros(num_classes)
        self.shares[phases[-1].classes] = phases[-1].schedule.shares
        self._peak_shares = np.zeros(num_classes)
        least, most = np.full(num_classes, self.batch_size), np.zeros(num_classes, np.int64)
        for phase in phases:
            np.maximum.at(self._peak_shares, phase.classes, phase.schedule.peak_shares)
            np.minimum.at(least, phase.classes, phase.schedule.least)
            np.maximum.at(most, phase.classes, phase.schedule.most)
        self.least, self.most = least, most

    @property
    def peak_shares(self) -> Floats:
        return self._peak_shares

    def phase_starts(self) -> list[int]:
        ends = [*self._starts[1:].tolist(), math.inf]
        return [
            phase.start + start
            for phase, end in zip(self._phases, ends, strict=True)
            for start in phase.schedule.phase_starts()
            if phase.start + start < end
        ]

    def until(self, step: int) -> "Phased":
        begun = (phase for phase in self._phases if phase.start <= step)
        phases = [Phase(each.start, each.classes, each.schedule.until(step - each.start)) for each in begun]
        return Phased(len(self.shares), phases)

    def _number(self, steps: Indices | int) -> Indices:
        return np.searchsorted(self._starts, steps, side="right") - 1

    def _each(self, steps: Indices) -> Iterator[tuple[Phase, Mask]]:
        """The phases that these steps fall in, each with the mask of its steps."""
        number = self._number(steps)
        for each in range(number.min(), number.max() + 1):
            if (chosen := number == each).any():
                yield self._phases[each], chosen

    def _totals_before(self, key: Keys, number: int) -> Counts:
        if (known := self._before.get((int(key[0]), number))) is None:
            known = np.zeros(len(self.shares), np.int64)
            for each, (phase, following) in enumerate(itertools.pairwise(self._phases[: number + 1])):
                steps = following.start - phase.start
                known[phase.classes] += phase.schedule.totals(randomness.derive(key, each), steps)
            self._before = {(int(key[0]), number): known}
        return known

    def totals(self, key: Keys, steps: int) -> Counts:
        number = int(self._number(steps))
        phase, totals = self._phases[number], self._totals_before(key, number).copy()
        totals[phase.classes] += phase.schedule.totals(randomness.derive(key, number), steps - phase.start)
        return totals

    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        found, end = [], start + steps
        while start < end:
            number = int(self._number(start))
            phase = self._phases[number]
            count = int(self._starts[number + 1 :].min(initial=end)) - start
            draws = phase.schedule.draws(randomness.derive(key, number), start - phase.start, count)
            found.append(self._carried_on(key, number, draws))
            start += count
        if len(found) == 1:
            return found[0]
        ys = [np.full_like(each.classes, CLASS_Y) if each.y is None else each.y for each in found]
        return Draws(
            np.concatenate([each.classes for each in found]),
            np.concatenate([each.positions for each in found]),
            None if all(each.y is None for each in found) else np.concatenate(ys),
        )

    def picked(self, key: Keys, steps: Indices) -> Draws:
        number, last = self._number(steps[[0, -1]]).tolist()
        if number != last:
            return super().picked(key, steps)
        phase = self._phases[number]
        return self._carried_on(
            key, number, phase.schedule.picked(randomness.derive(key, number), steps - phase.start)
        )

    def counts(self, key: Keys, start: int, steps: int, classes: Indices) -> Counts:
        number, last = self._number(np.array([start, start + steps - 1])).tolist()
        phase = self._phases[number]
        if number != last or not np.isin(classes, phase.classes).all():
            return super().counts(key, start, steps, classes)
        own = np.searchsorted(phase.classes, classes)
        return phase.schedule.counts(randomness.derive(key, number), start - phase.start, steps, own)

    def _carried_on(self, key: Keys, number: int, draws: Draws) -> Draws:
        classes = self._phases[number].classes[draws.classes]
        return Draws(classes, draws.positions + self._totals_before(key, number)[classes], draws.y)

    def steps_to_draw(self, key: Keys, amounts: Counts) -> int:
        """A class that the last phase leaves out counts only for the draws that it ever gets."""
        if not self.shares.all():
            ever = self.totals(key, MAX_START_STEP)
            amounts = np.where(self.shares > 0, amounts, np.minimum(amounts, ever))
        return super().steps_to_draw(key, amounts)

    def shares_at(self, steps: Indices | int, classes: Indices) -> Floats:
        steps, classes = np.broadcast_arrays(steps, classes)
        shares = np.zeros(classes.shape)
        for phase, chosen in self._each(steps):
            chosen = chosen & np.isin(classes, phase.classes)
            own = np.searchsorted(phase.classes, classes[chosen])
            if len(own):
                shares[chosen] = phase.schedule.shares_at(steps[chosen] - phase.start, own)
        return shares

    def weights(self, steps: Indices, classes: Indices, natural: Counts) -> Floats:
        weights = np.empty(classes.shape)
        own = np.empty(len(self.shares), np.int64)
        for phase, chosen in self._each(steps[:, 0]):
            own[phase.classes] = np.arange(len(phase.classes))
            weights[chosen] = phase.schedule.weights(
                steps[chosen] - phase.start, own[classes[chosen]], natural[phase.classes]
            )
        return weights

    def rotations(self, first: Indices, workers: int) -> Indices:
        rotations = np.empty_like(first)
        for phase, chosen in self._each(first):
            rotations[chosen] = phase.schedule.rotations(first[chosen] - phase.start, workers)
        return rotations


class Ramp(Schedule):
    """Shares that move in a line from `natural` at step 0 to equal at step `steps`.

    A class gets the whole part of its share in each batch, and the places left go to the classes that are
    owed most. For shares of 2.7 and 1.3, then 2.6 and 1.4, the debts 0.7 and 0.3 give a batch of 3 and 1, and
    then the debts 0.3 and 0.7 give 2 and 2. That depends on all earlier steps, so reaching a step takes
    time in proportion to it, and some steps' totals are kept.
    """

    def __init__(self, batch_size: int, natural: Counts, steps: int) -> None:
        self.batch_size, self._steps, self._natural = batch_size, steps, natural / natural.sum()
        self.shares = np.full(len(natural), 1 / len(natural))
        ends = self._rates(np.array([0, steps]))
        self.least, self.most = ends.min(axis=0) >> _FRACTION_BITS, -(-ends.max(axis=0) >> _FRACTION_BITS)
        self.most = np.maximum(self.most, 1)
        self._spacing = max(steps * len(natural) // _SAVED_VALUES, _VALUES_AT_ONCE // len(natural), 1)
        self._saved = {0: (0, np.zeros(len(natural), np.int64), np.arange(len(natural)))}
        # The ends of the last few runs of steps, where the next call is likely to begin.
        self._recent: collections.deque[tuple[int, Counts, Counts]] = collections.deque(maxlen=4)

    @property
    def peak_shares(self) -> Floats:
        return np.maximum(self._natural, self.shares)

    def shares_at(self, steps: Indices | int, classes: Indices) -> Floats:
        natural = self._natural[classes]
        return natural + (self.shares[classes] - natural) * np.minimum(steps / self._steps, 1)

    def _rates(self, steps: Indices) -> Counts:
        shares = self.shares_at(steps[:, None], np.arange(len(self.shares)))
        return np.rint(shares * (self.batch_size << _FRACTION_BITS)).astype(np.int64)

    def _counts(self, start: int, end: int) -> Iterator[tuple[int, Counts, Counts]]:
        """Yields runs of steps up to `end`: the first step, the totals before it, and the counts in each step."""
        known = [*list(self._recent), *list(self._saved.values())]
        step, totals, debts = max((each for each in known if each[0] <= start), key=lambda each: each[0])
        yield step, totals, np.zeros((0, len(totals)), np.int64)
        while step < end:
            stop = min(
                start if step < start else end,
                step + max(_VALUES_AT_ONCE // len(totals), 1),
                (step // self._spacing + 1) * self._spacing,
            )
            counts, parts = np.divmod(self._rates(np.arange(step, stop)), 1 << _FRACTION_BITS)
            debts = _pay(debts, parts << _TIE_BITS, counts, self.batch_size)
            first, before, step, totals = step, totals, stop, totals + counts.sum(axis=0)
            if step in (start, end):
                self._recent.append((step, totals, debts))
            if step % self._spacing == 0:
                self._saved[step] = (step, totals, debts)
            yield first, before, counts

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
            at = step, classes = np.nonzero(counts)
            found.append((own[step], classes, after[at] - counts[at], counts[at]))
        step, classes, before, counts = map(np.concatenate, zip(*found, strict=True))
        return interleaved(key, self.batch_size, step, classes, before, counts)

    def counts(self, key: Keys, start: int, steps: int, classes: Indices) -> Counts:
        runs = self._counts(start, start + steps)
        return np.concatenate([counts[:, classes] for first, _, counts in runs if first >= start])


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
