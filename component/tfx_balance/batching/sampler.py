"""Balanced batches of row numbers, for data in memory."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Indices
from tfx_balance.batching import label_columns
from tfx_balance.batching.label_columns import Labelled
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream, stream_key
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_START_STEP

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
        steps_per_epoch: The length of an epoch, in place of the one described above.
        multi_label: Each row has a list, a tuple or a set of labels, or a DataFrame has a column for each.
        classes: All labels, in the order of their y.
        ignore_labels: Labels that count as missing. A negative label beside 0 must be here or in `classes`.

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
        steps_per_epoch: int | None = None,
        multi_label: bool = False,
        classes: Iterable[Label] | None = None,
        ignore_labels: Iterable[Label] = (),
    ) -> None:
        labelled = label_columns.read(labels, multi_label, classes, ignore_labels)
        self._stream = Stream(labelled.population, batches, seed=seed, worker=worker, workers=workers)
        self._rows = pooled_rows(labelled, self._stream.drawn, seed)
        self.batch_size = self._stream.batch_size
        self.unlabelled = len(labelled.stratum) - int(labelled.population.natural.sum())
        if steps_per_epoch is not None:
            steps_per_epoch = whole_number("steps_per_epoch", steps_per_epoch, 1, MAX_START_STEP)
        self._steps_per_epoch = steps_per_epoch
        # The indices and the rows of the batches that were computed last. They may reach into the next pass.
        self._computed = range(-1, -1), np.empty((0, 0), np.int64)

        # The batch indices of the next batch, and of the end of its epoch.
        self._next = self._end = self._stream.first_batch(start_step)
        # Whether the next pass stops at that end. Otherwise it has the full length, wherever it begins.
        self._keeps_end = False
        # `set_epoch` decides where a sampler goes on, unless it was resumed. This is where it last sent it.
        self._is_resumed, self._epoch_start = self._next > 0, 0
        # `set_epoch` takes back what a loader has fetched ahead, but not before this batch index. It is None after
        # `load_state_dict`, since a loader that saves states keeps track of what it has fetched.
        self._rewinds_to: int | None = self._next

    def __len__(self) -> int:
        if self._steps_per_epoch is None:
            self._steps_per_epoch = self._stream.steps_per_epoch()
        return self._steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return _Epoch(self)

    @property
    def step(self) -> float:
        """The step at which the next pass begins. Set it after leaving a loader that has fetched ahead."""
        step, rest = divmod(self._next, self._stream.workers)
        return self._next / self._stream.workers if rest else step

    @step.setter
    def step(self, step: float) -> None:
        self._next = self._end = self._rewinds_to = self._stream.first_batch(step)
        self._is_resumed = True

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass this epoch, which begins at step `epoch * len(sampler)`.

        A sampler that was resumed, by `start_step`, `step` or `load_state_dict`, knows its step better than a
        framework that may count epochs from 0 again. It goes on from there, and only ends its pass with the epoch.
        """
        workers = self._stream.workers
        length = len(self) * workers
        start = whole_number("epoch", epoch, 0, MAX_START_STEP // length) * length
        if not self._is_resumed:
            self._next = self._epoch_start = start
        elif not start <= self._next < start + length:
            return
        elif self._rewinds_to is not None:
            fetched_ahead = max(self._next - max(start, self._rewinds_to), 0)
            self._next -= fetched_ahead // workers * workers
        self._end, self._keeps_end = start + length, True

    def state_dict(self) -> dict[str, Any]:
        """How far the sampler has come, in plain values that are the same on all workers."""
        return {**self._stream.save(self._next), "epoch_end": self._end}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass the rest of the epoch in which the state was saved.

        Raises:
            BalanceError: The state comes from other labels, another seed or another recipe.
        """
        self._next = self._stream.restore(state)
        self._end, self._keeps_end = state.get("epoch_end", 0), True
        self._is_resumed, self._rewinds_to = True, None

    @property
    def sampler(self) -> "BalancedSampler":
        """Lightning and Accelerate call `set_epoch` on a batch sampler's `sampler`."""
        return self

    @property
    def batch_sampler(self) -> "BalancedSampler":
        """Hugging Face's Trainer calls `set_epoch` on a batch sampler's `batch_sampler`."""
        return self

    @property
    def drop_last(self) -> bool:
        """Lightning and Accelerate ask for this just before they share out a batch sampler among processes."""
        if self._stream.workers == 1:
            raise AttributeError("drop_last")
        raise BalanceError(
            f"This sampler is already the share of one of {self._stream.workers} workers, and sharing it out again "
            "would lose batches. With Lightning, pass Trainer(use_distributed_sampler=False). With Accelerate, "
            "leave the loader out of accelerator.prepare."
        )

    def _batch(self, index: int) -> list[int]:
        indices, batches = self._computed
        if index not in indices:
            steps = max((_MOST_ROWS if index == indices.stop else _FIRST_ROWS) // self.batch_size, 1)
            batches = self._rows[self._stream.rows(index, steps)]
            indices = range(index, index + steps * self._stream.workers, self._stream.workers)
            self._computed = indices, batches
        rows: list[int] = batches[indices.index(index)].tolist()
        return rows


class _Epoch(Iterator[list[int]]):
    """One pass. It begins when its first batch is taken, since a DataLoader makes some that it never uses."""

    def __init__(self, sampler: BalancedSampler) -> None:
        self._sampler, self._restored_at_end = sampler, False
        self._first: int | None = None
        self._next = 0

    def __next__(self) -> list[int]:
        sampler, workers = self._sampler, self._sampler._stream.workers
        if self._first is None:
            if sampler._next >= sampler._end and self._restored_at_end:
                raise StopIteration
            if sampler._next >= sampler._end or not sampler._keeps_end:
                sampler._end = sampler._next + len(sampler) * workers
            self._first = self._next = sampler._next
            sampler._keeps_end = False
        if not sampler._is_resumed and self._first < sampler._epoch_start:
            raise BalanceError(
                "set_epoch was called after the loader's workers had taken batches of an earlier epoch, which "
                "would be trained on again. Give BalancedSampler the steps done as start_step. With Lightning, "
                "keep that number in the state_dict of your LightningDataModule, since the trainer may ask for the "
                "loader before it has restored its own count. See docs/guides/pytorch-and-jax.md."
            )
        if self._next >= sampler._end:
            raise StopIteration
        batch = sampler._batch(self._next)
        sampler._next = self._next = self._next + workers
        return batch

    def state_dict(self) -> dict[str, bool]:
        """StatefulDataLoader expects a pass that was saved after its last batch to be empty when it is restored."""
        at_end = self._restored_at_end if self._first is None else self._next >= self._sampler._end
        return {"at_end": at_end}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._restored_at_end = state["at_end"]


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
