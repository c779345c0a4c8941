"""Schedules say which class fills each place of each batch. Recipes are built from them.

To a schedule, a class is a number from 0 that stands for one of the strata that its recipe draws from. A schedule also
says how often that class was drawn before, which is the draw's position in the class's cycle. With `Runs(2, 3, 1)`:

    batch index 0        1
    classes     0 1 0    1 0 1
    positions   0 0 1    1 2 2

A schedule knows nothing of workers, so the `step` and `steps` of its methods are batch indices and numbers of batches.
Elsewhere, a step is one batch for each worker.

A subclass needs only `draws`. The other methods follow from it, and are overridden to save work.
"""

import abc
import bisect
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, Counts, Floats, Indices, Keys, Mask
from tfx_balance.batching.cycles import (
    REPEAT_FREE_WORKERS,
    Cycles,
    ShuffledCycle,
    gap_for_batch,
    gap_for_step,
)
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_START_STEP

# In `Draws.y`, a place whose y is that of its class.
CLASS_Y = -1

# Up to this many classes, shuffling them all is quicker than computing each turn by itself.
_MOST_SHUFFLED_CLASSES = 4096

_DESCRIBED_DRAWS = 1024


class Draws(NamedTuple):
    """Arrays of shape (batches, batch size). A position counts the class's earlier draws."""

    classes: Indices
    positions: Indices
    # What the model sees, where that is not the class's own y.
    y: Indices | None = None


class Schedule(abc.ABC):
    """An endless sequence of batches over classes 0, 1, 2 and so on. It has the batches of all workers.

    Attributes:
        shares: Each class's share of all draws in the long run.
        least, most: The draws of a class in a batch. Batches without it need not count towards `least`.
        period: The number of batches after which the classes repeat, if they do.
    """

    batch_size: int
    shares: Floats
    least: Counts | int
    most: Counts | int
    period: int | None = None

    @abc.abstractmethod
    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        """`steps` batches, from batch index `start` on."""

    def __init_subclass__(cls) -> None:
        # A subclass with batches of its own must not inherit the short cuts to its parent's.
        if "draws" in vars(cls):
            for name in {"picked", "counts"} - vars(cls).keys():
                setattr(cls, name, getattr(Schedule, name))

    def picked(self, key: Keys, steps: Indices) -> Draws:
        """The batches at these ascending indices. A subclass can save the work for those between them."""
        first = int(steps[0])
        draws = self.draws(key, first, int(steps[-1]) + 1 - first)
        return Draws(*(each[steps - first] for each in draws if each is not None))

    def counts(self, key: Keys, start: int, steps: int, classes: Indices) -> Counts:
        """For each batch from index `start` on, how often each of these classes is in it."""
        width = len(classes) + 1
        column = np.full(len(self.shares), len(classes))
        column[classes] = np.arange(len(classes))
        entries = column[self.draws(key, start, steps).classes] + width * np.arange(steps)[:, None]
        return np.bincount(entries.ravel(), minlength=steps * width).reshape(steps, width)[:, :-1]

    def totals(self, key: Keys, steps: int) -> Counts:
        """How often each class is drawn in the first `steps` batches."""
        totals = np.zeros(len(self.shares), np.int64)
        at_once = max((1 << 16) // self.batch_size, 1)
        for start in range(0, steps, at_once):
            classes = self.draws(key, start, min(at_once, steps - start)).classes
            totals += np.bincount(classes.ravel(), minlength=len(totals))
        return totals

    def steps_to_draw(self, key: Keys, amounts: Counts) -> int:
        """The fewest batches in which each class is drawn at least its amount of times."""

        def enough(batches: int) -> bool:
            return bool((self.totals(key, batches) >= amounts).all())

        too_few, plenty = 0, max(int(amounts.sum()) // self.batch_size, 1)
        while not enough(plenty):
            if plenty >= MAX_START_STEP:
                raise BalanceError(
                    f"An epoch of these batches would take over {MAX_START_STEP:,} steps. "
                    "Raise the smallest weight, or set it to 0."
                )
            too_few, plenty = plenty, min(2 * plenty, MAX_START_STEP)
        return bisect.bisect_left(range(plenty), True, too_few, key=enough)

    @property
    def peak_shares(self) -> Floats:
        """The largest share that each class has in any batch."""
        return self.shares

    def shares_at(self, steps: Indices | int, classes: Indices) -> Floats:
        """The share of each of these classes at the batch index beside it."""
        return self.shares[classes]

    def weights(self, steps: Indices, classes: Indices, natural: Counts) -> Floats:
        """The weights that restore the natural mix of the classes that are drawn in these batches. Their mean is 1."""
        return (natural / natural.sum())[classes] / self.shares_at(steps, classes)

    def most_in(self, batches: int) -> Counts | int:
        """An upper bound on the draws of a class in this many consecutive batches."""
        return batches * self.most

    def describe(self, strata: Indices, batches: int) -> str:
        """Text that differs wherever the first so many batches may. `strata` has the stratum of each class.

        Saved states hold its digest, so it must never change.
        """
        return f"{_digest(strata)} {self._description}"

    @functools.cached_property
    def _description(self) -> str:
        # The first draws tell apart the kinds of schedule, those that users write too.
        draws = self.draws(randomness.seed_key(0, 0), 0, max(_DESCRIBED_DRAWS // self.batch_size, 1))
        found = (self.shares, *(each for each in draws if each is not None))
        return _digest(self.batch_size, *found, *self._hidden_numbers())

    def _hidden_numbers(self) -> Sequence[Array | int]:
        """What decides later batches, but may not show in `shares` or in the first draws."""
        return ()

    def phase_starts(self) -> list[int]:
        """The ascending batch indices at which a phase begins, from 0."""
        return [0]

    def until(self, step: int) -> "Schedule":
        """This schedule without the phases that begin after this batch index."""
        return self

    def rotations(self, first: Indices, workers: int) -> Indices:
        """Of the `workers` batches that begin at each of these indices, which goes to worker 0.

        If that were always the first, then of two workers and two classes, each worker could get only one.
        """
        step = first // workers
        if self.period is None:
            # Multiples of the golden ratio fall evenly on every phase of any rhythm.
            return randomness.below(step.astype(np.uint64) * randomness.GOLDEN, workers)
        common = math.gcd(self.period, workers)
        return step // (self.period // common) * (common > 1) % workers


def _digest(*numbers: Array | int) -> str:
    return hashlib.sha256(b"".join(np.asarray(each, "<f8").tobytes() for each in numbers)).hexdigest()


class Runs(Schedule):
    """Runs of one class, in class order, whatever the batch edges."""

    def __init__(self, num_classes: int, batch_size: int, run_length: int) -> None:
        self.batch_size, self._run_length, self._num_classes = batch_size, run_length, num_classes
        self.shares = np.full(num_classes, 1 / num_classes)
        self._round_rows = num_classes * run_length
        self.period = self._round_rows // math.gcd(self._round_rows, batch_size)
        rounds, rest = divmod(batch_size, self._round_rows)
        self.least = rounds * run_length + max(0, rest - self._round_rows + run_length)
        self.most = self.most_in(1)

    def _hidden_numbers(self) -> Sequence[int]:
        return [self._run_length]

    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        return Runs.picked(self, key, np.arange(start, start + steps))

    def picked(self, key: Keys, steps: Indices) -> Draws:
        nth = steps[:, None] * self.batch_size + np.arange(self.batch_size)
        rounds = nth // self._round_rows
        nth -= rounds * self._round_rows
        if self._run_length == 1:
            return Draws(nth, rounds)
        classes = nth // self._run_length
        return Draws(classes, nth + (rounds - classes) * self._run_length)

    def _totals(self, indices: Indices, classes: Indices) -> Counts:
        rounds, rest = np.divmod(indices[:, None] * self.batch_size, self._round_rows)
        return rounds * self._run_length + np.clip(rest - classes * self._run_length, 0, self._run_length)

    def counts(self, key: Keys, start: int, steps: int, classes: Indices) -> Counts:
        return np.diff(self._totals(np.arange(start, start + steps + 1), classes), axis=0)

    def totals(self, key: Keys, steps: int) -> Counts:
        return self._totals(np.array([steps]), np.arange(self._num_classes))[0]

    def most_in(self, batches: int) -> int:
        rounds, rest = divmod(batches * self.batch_size, self._round_rows)
        return rounds * self._run_length + min(rest, self._run_length)


class Turns(Schedule):
    """Classes take turns in reshuffled rounds: `picks` different ones in a batch, each for one run.

    With `never_twice_running`, a pick also differs from the one before it.
    """

    def __init__(
        self, num_classes: int, picks: int, run_length: int, never_twice_running: bool = False
    ) -> None:
        self._num_classes, self._picks, self._run_length = num_classes, picks, run_length
        self.batch_size = picks * run_length
        self.shares = np.full(num_classes, 1 / num_classes)
        self.least = self.most = run_length
        # The gap is the number of consecutive turns that go to different classes.
        if never_twice_running:
            # A worker's next batch is less than 2 * workers batches after its last, so the gap covers that many.
            # If that takes all classes, every round must have the same order, and the schedule has a period.
            third = min(num_classes, _MOST_SHUFFLED_CLASSES) // 3
            gap = min(num_classes, max(2 * REPEAT_FREE_WORKERS * picks, third))
            self.period = num_classes // math.gcd(num_classes, picks) if gap == num_classes else None
        elif run_length == 1:
            # The workers' batches together must be as even as one large batch, so no class is twice among them.
            gap = int(gap_for_step(np.array(num_classes), picks, picks))
        else:
            # A class should meet many others in its batches. A gap over half a round would slow the reshuffling.
            gap = min(REPEAT_FREE_WORKERS * picks, num_classes // 2)
        self._gap = max(gap, picks, 2 if never_twice_running else 1)

    def _hidden_numbers(self) -> Sequence[int]:
        return [self._gap]

    def _turns(self, key: Keys, first: int, count: int) -> Indices:
        """The classes of `count` turns, from turn `first` on."""
        size, key = np.array([self._num_classes]), randomness.derive(key, -1)
        cycle = (
            Cycles(size, np.array([self._gap]), np.array([True]), key)
            if self._num_classes <= _MOST_SHUFFLED_CLASSES
            else ShuffledCycle(size, gap_for_batch(size, self._picks, self._gap), key)
        )
        return cycle.stretches(np.array([0]), np.array([first]), np.array([count]))

    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        return Turns.picked(self, key, np.arange(start, start + steps))

    def picked(self, key: Keys, steps: Indices) -> Draws:
        turns = steps[:, None] * self._picks + np.arange(self._picks)
        first = int(turns[0, 0])
        classes = self._turns(key, first, int(turns[-1, -1]) + 1 - first)[turns - first]
        # A class has one turn in each round, so the round's number counts its earlier turns.
        positions = (turns // self._num_classes)[..., None] * self._run_length + np.arange(self._run_length)
        return Draws(np.repeat(classes, self._run_length, axis=1), positions.reshape(len(steps), -1))

    def totals(self, key: Keys, steps: int) -> Counts:
        rounds, rest = divmod(steps * self._picks, self._num_classes)
        turns = np.full(self._num_classes, rounds)
        if rest:
            turns[self._turns(key, rounds * self._num_classes, rest)] += 1
        return turns * self._run_length

    def steps_to_draw(self, key: Keys, amounts: Counts) -> int:
        turns = -(-amounts // self._run_length)
        first = (int(turns.max()) - 1) * self._num_classes
        needed = turns[self._turns(key, first, self._num_classes)] == turns.max()
        return (first + int(np.flatnonzero(needed)[-1])) // self._picks + 1

    def most_in(self, batches: int) -> int:
        rounds = (batches * self._picks + self._num_classes - 2) // self._num_classes + 1
        return min(batches, rounds) * self._run_length


class Tasks(Turns):
    """Turns laid out as few-shot tasks: all support examples, then all queries, with y from 0."""

    def __init__(self, num_classes: int, ways: int, shots: int, queries: int) -> None:
        super().__init__(num_classes, ways, shots + queries)
        places = np.arange(self.batch_size).reshape(ways, -1)
        self._order = np.concatenate([places[:, :shots].ravel(), places[:, shots:].ravel()])

    def draws(self, key: Keys, start: int, steps: int) -> Draws:
        classes, positions, _ = super().draws(key, start, steps)
        y = np.tile(self._order // self._run_length, (steps, 1))
        return Draws(classes[:, self._order], positions[:, self._order], y)


@dataclasses.dataclass(frozen=True)
class Phase:
    """From batch index `start` on, a schedule over these ascending classes. It counts its own batches from 0."""

    start: int
    classes: Indices
    schedule: Schedule


class Phased(Schedule):
    """The schedule of `Phases`: one schedule after another. A class's positions carry on from phase to phase."""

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

    def describe(self, strata: Indices, batches: int) -> str:
        begun = (
            f"{phase.start} {phase.schedule.describe(strata[phase.classes], batches - phase.start)}"
            for phase in self._phases
            if phase.start < batches
        )
        return f"({', '.join(begun)})"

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
