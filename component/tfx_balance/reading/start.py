"""Where in the stream a new iterator begins."""

import copy
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_balance.batching.stream import Stream
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.limits import MAX_START_STEP
from tfx_balance.reading import keras_support


class Start:
    """What `start_step` says.

    A number gives the first iterator's batch, and each later iterator goes on where the last one stopped. A Keras
    optimizer, a variable or a function is read by every new iterator. It counts training steps, in each of which
    `replicas` of this worker's batches are used.

    Attributes:
        follows_variable: Whether it is read by every new iterator.
        first: The batch index that it gave at first.
    """

    def __init__(self, start_step: Any, stream: Stream, replicas: int = 1) -> None:
        self.workers, self._batches_a_step = stream.workers, stream.workers * replicas
        self._read = _reader_of(start_step)
        self.follows_variable = self._read is not None
        self.first = self.batch_index(0) if self.follows_variable else stream.first_batch(start_step)

    def batch_index(self, reached: int) -> int:
        """Where a new iterator begins, given how far the earlier ones came."""
        if self._read is None:
            return max(self.first, reached)
        step, each = np.asarray(self._read()).item(), self._batches_a_step
        if isinstance(step, float) and step >= 0 and math.isfinite(step):
            # After a change of workers, the step may be a fraction.
            return whole_number("start_step", round(step * each), 0, MAX_START_STEP)
        return whole_number("start_step", step, 0, MAX_START_STEP // each) * each

    def fixed_at(self, batch_index: int) -> "Start":
        """A start at this batch, which follows no variable."""
        fixed = copy.copy(self)
        fixed._read, fixed.follows_variable, fixed.first = None, False, batch_index
        return fixed


def _reader_of(start_step: Any) -> Callable[[], Any] | None:
    if hasattr(start_step, "apply_gradients") and hasattr(start_step, "iterations"):
        start_step = keras_support.batch_counter(start_step)
    if hasattr(start_step, "assign"):
        return keras_support.reader_of(start_step)
    if hasattr(start_step, "shape") and not isinstance(start_step, numbers.Number | np.ndarray):
        raise BalanceError(
            "start_step is a tensor that cannot change, as optimizer.iterations is with gradient accumulation, so "
            "training would not go on from a checkpoint that is restored later. Pass the Keras optimizer itself, "
            "a variable or a function. For a fixed step, pass int(start_step)."
        )
    return start_step if callable(start_step) else None
