"""The errors that this package raises, and the argument check that all its parts share."""

import contextlib
import decimal
import math
import numbers
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

# No path can hold this character, and `repr` and `labels.display` escape it in all other text of a user's.
_MARK = "\0"


class Argument(NamedTuple):
    """An argument that a message names. `value` is Python's spelling of its value, if the message gives one."""

    name: str
    value: str | None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


def arg(name: str, *value: Any) -> str:
    """Names an argument, perhaps with a value, inside a message, so that the command can print it as a flag.

    `f"Pass {arg('one_hot', True)}."` reads "Pass one_hot=True." in Python, and "Pass --one-hot." in a shell.
    """
    given = "".join(f"={each!r}" if each is not ... else "=..." for each in value)
    return f"{_MARK}{name}{given}{_MARK}"


def spelt(message: str, spell: Callable[[Argument], str] = str) -> str:
    """The message as text, with each of its `arg`s as `spell` writes it."""
    pieces = message.split(_MARK)
    named = (piece.partition("=") for piece in pieces[1::2])
    pieces[1::2] = [spell(Argument(name, value or None)) for name, _, value in named]
    return "".join(pieces)


class BalanceError(ValueError):
    """An argument or the data cannot be used. The message names the cause and the way out."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(spelt(each) if isinstance(each, str) else each for each in args))
        self._marked = str(args[0]) if len(args) == 1 else None

    @property
    def message(self) -> str:
        """With its `arg`s, for `spelt` or for use in another message."""
        return self._marked or str(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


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


def to_weight(name: str, value: object) -> Fraction:
    """Reads a number as it was typed: 0.1 is one tenth, not the float nearest to it."""
    is_number = isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool)
    if is_number and 0 <= float(value) < math.inf:  # type: ignore[arg-type]
        return Fraction(str(value))
    raise BalanceError(f"{name} must be a finite number that is not negative, not {value!r}.")
