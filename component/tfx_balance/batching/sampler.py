"""Balanced batches of row numbers, for data in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Indices
from tfx_balance.batching import label_columns
from tfx_balance.batching.label_columns import Labelled
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream, stream_key

# Rows computed at a time: few at first, so that the first batch comes quickly.
_FIRST_ROWS = 1 << 12
_MOST_ROWS = 1 << 16


class BalancedSampler:
    """Lists of row numbers in which every batch follows the recipe. It serves as PyTorch's `batch_sampler`.

    `len(sampler)` is an epoch: the fewest steps in which the workers together see every row of every drawn
    class. Each pass gives that many batches, and goes on where the one before stopped. No row comes again
    before all others of its class have come, and none is twice in a step unless its class is too small.

    Args:
        labels: Each row's label, a whole number or a string, in a list, an array, a tensor or a Series. Rows
            whose label is None or NaN are never drawn. A table of 0 and 1 is one-hot or multi-hot. For
            attributes, pass a tuple for each row, or columns in a dict or a DataFrame, with the label first.
        batches: A recipe, such as `Equal(64)`.
        seed: With the labels, the recipe and the step, it determines each batch. All workers need the same.
        start_step: The number of steps to skip.
        worker, workers: This process's number, from 0, and the number of processes that share the batches.
        multi_label: Each row has a list, a tuple or a set of labels, or a DataFrame has a column for each.

    Attributes:
        batch_size: The rows in each batch.
        unlabelled: How many rows have no label.

    Raises:
        BalanceError: The labels cannot be read, the recipe does not fit them, or an argument is out of range.
    """

    def __init__(
        self,
        labels: Any,
        batches: Recipe,
        *,
        seed: int = 0,
        start_step: float = 0,
        worker: int = 0,
        workers: int = 1,
        multi_label: bool = False,
    ) -> None:
        labelled = label_columns.read(labels, multi_label)
        self._stream = Stream(labelled.population, batches, seed=seed, worker=worker, workers=workers)
        self._place = self._stream.first_batch(start_step)
        self._rows = pooled_rows(labelled, self._stream.drawn, seed)
        self._steps_per_epoch: int | None = None
        # The batches that were computed last. They may reach into the next pass.
        self._computed = range(-1, -1), np.empty((0, 0), np.int64)
        self.batch_size = self._stream.batch_size
        self.unlabelled = len(labelled.stratum) - int(labelled.population.natural.sum())

    @property
    def step(self) -> float:
        """The step at which the next pass begins. Set it after leaving a loader that has fetched ahead."""
        step, rest = divmod(self._place, self._stream.workers)
        return self._place / self._stream.workers if rest else step

    @step.setter
    def step(self, step: float) -> None:
        self._place = self._stream.first_batch(step)

    def __len__(self) -> int:
        if self._steps_per_epoch is None:
            self._steps_per_epoch = self._stream.steps_per_epoch()
        return self._steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        # A generator does nothing until its first batch is taken, and a DataLoader makes some that it never uses.
        place, workers, (places, batches) = self._place, self._stream.workers, self._computed
        for _ in range(len(self)):
            if place not in places:
                steps = max((_MOST_ROWS if place == places.stop else _FIRST_ROWS) // self.batch_size, 1)
                batches = self._rows[self._stream.rows(place, steps)]
                places = range(place, place + steps * workers, workers)
                self._computed = places, batches
            batch = batches[places.index(place)]
            self._place = place = place + workers
            yield batch.tolist()


def pooled_rows(labelled: Labelled, drawn: Indices, seed: int) -> Indices:
    """The row numbers of these strata, as pools laid end to end. Each is in random order, like a stored one."""
    population = labelled.population
    is_drawn = np.zeros(len(population.strata) + 1, bool)
    is_drawn[drawn] = True
    rows = np.flatnonzero(is_drawn[labelled.stratum])
    # NumPy sorts narrow integers by radix, in linear time.
    narrow = labelled.stratum[rows].astype(np.min_scalar_type(len(population.strata)))
    rows = rows[np.argsort(narrow, kind="stable")]
    return rows[
        randomness.shuffle_runs(population.sizes[drawn], randomness.derive(stream_key(seed), 1, drawn))
    ]
