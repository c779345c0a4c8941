"""The errors that this package raises, and the argument check that all its parts share."""

import contextlib
import operator
from typing import Any


class BalanceError(ValueError):
    """An argument or the data cannot be used. The message names the cause and the way out."""


class ArtifactError(BalanceError):
    """A path is not a whole `balanced_examples` artifact that this release can read."""


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Returns `value` as an int, if it is an integer in the range: Python's, NumPy's or a scalar tensor."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if not isinstance(value, bool) and number >= least and (most is None or number <= most):
            return number
    allowed = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    raise BalanceError(f"{name} must be a whole number {allowed}, not {value!r}.")
