"""Schedules say which class fills each place of each batch. Recipes are built from them."""

import abc
from typing import NamedTuple

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, ceil_div
from tfx_balance.batching.cycles import Cycles


class Draws(NamedTuple):
    """Arrays of shape (steps, batch size). A position counts the class's earlier draws."""

    classes: Array
    positions: Array
    # What the model sees, where that is not the class's own y.
    y: Array | None = None


class Schedule(abc.ABC):
    """An endless sequence of batches over classes 0, 1, 2 and so on. Any step can be computed directly.

    Attributes:
        shares: Each class's share of all draws in the long run.
        least, most: The draws of a class in a batch. Batches without it need not count towards `least`.
    """

    batch_size: int
    shares: Array
    least: Array | int
    most: Array | int

    @abc.abstractmethod
    def draws(self, key: Array, start: int, steps: int) -> Draws:
        """The batches from step `start` on."""

    @abc.abstractmethod
    def steps_to_draw(self, key: Array, amounts: Array) -> int:
        """The fewest steps in which each class is drawn at least its amount of times."""


class Runs(Schedule):
    """Runs of one class, in class order, whatever the batch edges."""

    def __init__(self, num_classes: int, batch_size: int, run_length: int) -> None:
        self.batch_size, self._run_length, self._num_classes = batch_size, run_length, num_classes
        self.shares = np.full(num_classes, 1 / num_classes)
        period = num_classes * run_length
        periods, rest = divmod(batch_size, period)
        self.least = periods * run_length + max(0, rest - period + run_length)
        self.most = periods * run_length + min(rest, run_length)

    def draws(self, key: Array, start: int, steps: int) -> Draws:
        place = np.arange(start * self.batch_size, (start + steps) * self.batch_size, dtype=np.int64)
        place = place.reshape(steps, -1)
        run = place // self._run_length
        lap = run // self._num_classes
        return Draws(run - lap * self._num_classes, place - (run - lap) * self._run_length)

    def steps_to_draw(self, key: Array, amounts: Array) -> int:
        lap, within = np.divmod(amounts - 1, self._run_length)
        place = (lap * self._num_classes + np.arange(self._num_classes)) * self._run_length + within
        return int(place.max()) // self.batch_size + 1


class Turns(Schedule):
    """Classes take turns in reshuffled rounds: `picks` different ones in a batch, each for one run.

    With `never_twice_running`, a pick also differs from the one before it.
    """

    def __init__(
        self, num_classes: int, picks: int, run_length: int, never_twice_running: bool = False
    ) -> None:
        self._num_classes, self._picks, self._run_length = num_classes, picks, run_length
        self._apart = max(picks, 2) if never_twice_running else picks
        self.batch_size = picks * run_length
        self.shares = np.full(num_classes, 1 / num_classes)
        self.least = self.most = run_length

    def _turns(self, key: Array, first: int, count: int) -> Array:
        size = np.array([self._num_classes])
        cycle = Cycles(size, np.array([1]), self._picks, self._apart, randomness.derive(key, -1))
        return cycle.stretches(np.array([0]), np.array([first]), np.array([count]))

    def draws(self, key: Array, start: int, steps: int) -> Draws:
        first, count = start * self._picks, steps * self._picks
        # A class has one turn in each round, so the round's number counts its earlier turns.
        earlier_turns = np.arange(first, first + count, dtype=np.int64) // self._num_classes
        positions = earlier_turns[:, None] * self._run_length + np.arange(self._run_length)
        classes = np.repeat(self._turns(key, first, count), self._run_length)
        return Draws(classes.reshape(steps, -1), positions.reshape(steps, -1))

    def steps_to_draw(self, key: Array, amounts: Array) -> int:
        turns = ceil_div(amounts, self._run_length)
        first = (int(turns.max()) - 1) * self._num_classes
        needed = turns[self._turns(key, first, self._num_classes)] == turns.max()
        return (first + int(np.flatnonzero(needed)[-1])) // self._picks + 1


class Tasks(Turns):
    """Turns laid out as few-shot tasks: all support examples, then all queries, with y from 0."""

    def __init__(self, num_classes: int, ways: int, shots: int, queries: int) -> None:
        super().__init__(num_classes, ways, shots + queries)
        places = np.arange(self.batch_size).reshape(ways, -1)
        self._order = np.concatenate([places[:, :shots].ravel(), places[:, shots:].ravel()])

    def draws(self, key: Array, start: int, steps: int) -> Draws:
        classes, positions, _ = super().draws(key, start, steps)
        y = np.tile(self._order // self._run_length, (steps, 1))
        return Draws(classes[:, self._order], positions[:, self._order], y)
