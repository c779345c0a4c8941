"""A label as users give it and as they see it."""

import hashlib
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfx_balance.errors import BalanceError

Label = int | str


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


def distinct(argument: str, values: Iterable[object]) -> list[Label]:
    """Returns the labels that the values stand for, unless one of them is there twice."""
    labels = [to_label(argument, value) for value in values]
    if twice := [text for text, times in Counter(map(str, labels)).items() if times > 1]:
        raise BalanceError(f"{argument} names {listed(twice)} more than once. Name each class once.")
    return labels


def by_label(argument: str, mapping: Mapping[Any, Any]) -> dict[Label, Any]:
    return dict(zip(distinct(argument, mapping), mapping.values(), strict=True))


def positions(argument: str, wanted: Iterable[Label], labels: Sequence[Label]) -> list[int]:
    """Finds each wanted label. Labels match by their text, since JSON and shells turn 3 into "3"."""
    position = {str(label): i for i, label in enumerate(labels)}
    wanted = list(wanted)
    if unknown := [label for label in wanted if str(label) not in position]:
        raise BalanceError(
            f"{argument} names {listed(unknown)}, but the {len(labels):,} classes are {listed(labels)}. "
            "Correct the label, or leave it out."
        )
    return [position[str(label)] for label in wanted]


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


def listed(labels: Sequence[Label], most: int = 10) -> str:
    """Lists the first few labels or names for a message."""
    rest = f" and {len(labels) - most:,} more" if len(labels) > most else ""
    return ", ".join(quoted(label) for label in labels[:most]) + rest
