"""Weights as exact fractions."""

import decimal
import math
import numbers
from fractions import Fraction

from tfx_balance.errors import BalanceError


def to_weight(name: str, value: object) -> Fraction:
    """Reads a number as it was typed: 0.1 is one tenth, not the float nearest to it."""
    is_number = isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool)
    if is_number and 0 <= float(value) < math.inf:  # type: ignore[arg-type]
        return Fraction(str(value))
    raise BalanceError(f"{name} must be a finite number that is not negative, not {value!r}.")
