"""A label as users give it and as they see it."""

import hashlib
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfx_balance import limits
from tfx_balance.errors import BalanceError

Label = int | str

WHOLE_NUMBER = re.compile(r"-?[0-9]+")


def from_bytes(value: bytes) -> str:
    """Decodes UTF-8. Other bytes become lone surrogates, as in `os.fsdecode`, so no two labels merge."""
    return value.decode("utf-8", "surrogateescape")


def to_label(argument: str, value: object) -> Label:
    """Returns the label that an argument's entry stands for."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        return from_bytes(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return int(float(value))
    raise BalanceError(f"{argument} holds {value!r}, but a label is a whole number or a string.")


def is_fraction(value: object) -> bool:
    """Whether it is a number that no label can be."""
    return isinstance(value, float) and not value.is_integer() and not math.isnan(value)


def in_data(value: object) -> Label | None:
    """The label that a value in the data stands for, or None for one that is missing, NaN or blank."""
    if value is None or value != value or (isinstance(value, str | bytes) and not value.strip()):
        return None
    return to_label("The data", value)


def distinct(argument: str, values: Iterable[object]) -> list[Label]:
    """Returns the labels that the values stand for, unless one of them is there twice."""
    labels = [to_label(argument, value) for value in values]
    if twice := [text for text, times in Counter(map(str, labels)).items() if times > 1]:
        raise BalanceError(f"{argument} names {listed(twice)} more than once. Name each class once.")
    return labels


def in_order(labels: Iterable[Label]) -> list[Label]:
    """Sorts labels of one type. Strings that are all whole numbers go by value, so "10" follows "9"."""
    ordered = sorted(labels)
    if all(isinstance(label, str) and WHOLE_NUMBER.fullmatch(label) for label in ordered):
        ordered.sort(key=int)
    return ordered


def look_like_ids(values: int, records: int) -> bool:
    """Whether this many different values in this many records are too many to be classes."""
    return records >= limits.DISTINCT_FROM_RECORDS and values > limits.MAX_DISTINCT_SHARE * records


def key_of(label: Label) -> int:
    """64 bits that stand for the label's text, the same on every machine."""
    text = str(label).encode("utf-8", "surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def display(label: Label) -> str:
    """Returns text that is safe in a terminal or a proto: control characters and stray bytes are escaped."""
    text = str(label).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(label: Label) -> str:
    return f"'{display(label)}'" if isinstance(label, str) else str(label)


def listed(
    names: Sequence[Any], most: int = 10, *, quote: Callable[[Any], str] = quoted, total: int = 0
) -> str:
    """Lists the first few labels or names for a message. `total` counts them all, where only some are given."""
    rest = max(total, len(names)) - most
    return ", ".join(map(quote, names[:most])) + (f" and {rest:,} more" if rest > 0 else "")
