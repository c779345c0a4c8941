"""The errors that this package raises, and the argument check that all its parts share."""

import numbers


class BalanceError(ValueError):
    """An argument or the data cannot be used. The message names the cause and the way out."""


class ArtifactError(BalanceError):
    """A path is not a whole `balanced_examples` artifact that this release can read."""


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Returns `value` as an int, if it is a Python or NumPy integer in the range."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    allowed = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    raise BalanceError(f"{name} must be a whole number {allowed}, not {value!r}.")
