"""The schedule of `Phases`: one schedule after another."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask
from tfx_balance.batching.schedules import CLASS_Y, Draws, Schedule
from tfx_balance.limits import MAX_START_STEP


@dataclasses.dataclass(frozen=True)
class Phase:
    """From batch index `start` on, a schedule over these ascending classes. It counts its own batches from 0."""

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

    def _number(self, indices: Indices | int) -> Indices:
        return np.searchsorted(self._starts, indices, side="right") - 1

    def _each(self, indices: Indices) -> Iterator[tuple[Phase, Mask]]:
        """The phases that these batch indices fall in, each with the mask of its own."""
        number = self._number(indices)
        for each in range(number.min(), number.max() + 1):
            if (chosen := number == each).any():
                yield self._phases[each], chosen

    def _totals_before(self, key: Keys, number: int) -> Counts:
        if (known := self._before.get((int(key[0]), number))) is None:
            known = np.zeros(len(self.shares), np.int64)
            for each, (phase, following) in enumerate(itertools.pairwise(self._phases[: number + 1])):
                batches = following.start - phase.start
                known[phase.classes] += phase.schedule.totals(randomness.derive(key, each), batches)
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
