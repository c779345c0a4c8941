"""Where in the stream a new iterator begins."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_balance.errors import whole_number
from tfx_balance.limits import MAX_START_STEP
from tfx_balance.reading.orders import Order


class Start:
    """What `start_step` says.

    A number gives the place of the first iterator, and each later one goes on where the last one stopped. A
    variable or a function is read by every new iterator. It counts training steps, in each of which
    `replicas` of this worker's batches are used.

    Attributes:
        follows: Whether it is a variable or a function.
        first: The place that it gave at first.
    """

    def __init__(self, start_step: Any, stream: Order, replicas: int = 1) -> None:
        self.workers, self._places_a_step = stream.workers, stream.workers * replicas
        self._read = _reader_of(start_step)
        self.follows = self._read is not None
        self.first = self.place(0) if self.follows else stream.first_batch(start_step)

    def place(self, reached: int) -> int:
        """The place of a new iterator, given how far the earlier ones came."""
        if self._read is None:
            return max(self.first, reached)
        step = np.asarray(self._read()).item()
        if isinstance(step, float) and step >= 0 and math.isfinite(step):
            # After a change of workers, the step may be a fraction.
            return whole_number("start_step", round(step * self._places_a_step), 0, MAX_START_STEP)
        return (
            whole_number("start_step", step, 0, MAX_START_STEP // self._places_a_step) * self._places_a_step
        )


def _reader_of(start_step: Any) -> Callable[[], Any] | None:
    if not hasattr(start_step, "assign"):
        return start_step if callable(start_step) else None
    if type(getattr(start_step, "value", None)).__module__.startswith("jax"):
        return _follow_assignments(start_step)
    read: Callable[[], Any] = start_step.numpy
    return read


def _follow_assignments(variable: Any) -> Callable[[], Any]:
    """Reads a Keras variable on JAX.

    There `fit` empties all variables before it asks for its first batch, and holds their values itself. So
    this notes each value that is assigned: by a restored backup, and by `fit` at the end of an epoch.
    """
    if not isinstance(variable.assign, _NotingAssign):
        variable.assign = _NotingAssign(variable)
    noting = variable.assign
    return lambda: noting.value


class _NotingAssign:
    def __init__(self, variable: Any) -> None:
        self._assign, self.value = variable.assign, np.array(variable.value)

    def __call__(self, value: Any) -> Any:
        result = self._assign(value)
        # While JAX traces a training step, there is no value yet.
        with contextlib.suppress(TypeError):
            self.value = np.array(value)
        return result
