"""What a value means as a label, in an argument, in a record or in memory, and how labels are ordered and shown.

The writer, `Folds`, the sampler and the readers all go by these rules. An attribute's values follow them too.
`tfx-balance --help` loads this module, so what works on arrays of labels is in `strata.py`.
"""

import hashlib
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfx_balance import limits
from tfx_balance.errors import BalanceError, arg

Label = int | str

# None stands for a missing value.
AttributeValue = Label | None

# A label; with attributes, a tuple of the label and their values; None for multi-label records without a label.
StratumName = Label | tuple[AttributeValue, ...] | None

# One value of a feature of a tf.Example.
StoredValue = bytes | float | int

WHOLE_NUMBER = re.compile(r"-?[0-9]+")

# Beyond this, float32 cannot tell neighbouring whole numbers apart.
_LARGEST_FLOAT_LABEL = 2**24


def from_bytes(value: bytes) -> str:
    """Decodes UTF-8. Other bytes become lone surrogates, as in `os.fsdecode`, so no two labels merge."""
    return value.decode("utf-8", "surrogateescape")


def to_bytes(label: Label) -> bytes:
    return str(label).encode("utf-8", "surrogateescape")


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


def to_name(argument: str, value: object) -> StratumName:
    """Returns the name that an argument's entry stands for."""
    if isinstance(value, tuple):
        return tuple(None if part is None else to_label(argument, part) for part in value)
    return None if value is None else to_label(argument, value)


def as_text(name: StratumName) -> StratumName:
    """Names match by their text, since JSON and shells turn 3 into "3"."""
    if isinstance(name, tuple):
        return tuple(None if part is None else str(part) for part in name)
    return None if name is None else str(name)


def distinct(argument: str, values: Iterable[object]) -> list[Label]:
    """Returns the labels that the values stand for, unless one of them is there twice."""
    labels = [to_label(argument, value) for value in values]
    if twice := [text for text, times in Counter(map(str, labels)).items() if times > 1]:
        raise BalanceError(f"{argument} names {listed(twice)} more than once. Name each class once.")
    return labels


def in_record(key: str, value: StoredValue) -> Label | None:
    """The label that a value of the label feature stands for, or None if it is missing."""
    if isinstance(value, bytes) and len(value) > limits.MAX_LABEL_BYTES:
        raise not_a_class_label(key, f"a value has {len(value):,} bytes, over {limits.MAX_LABEL_BYTES:,}")
    if _is_fraction(value):
        raise not_a_class_label(key, f"it has fractions, such as {float(value):g}")
    return _stored(key, value)


def attribute_in_record(name: str, value: StoredValue) -> AttributeValue:
    if isinstance(value, bytes) and len(value) > limits.MAX_LABEL_BYTES:
        raise BalanceError(
            f"The attribute {name!r} has a value of {len(value):,} bytes, over {limits.MAX_LABEL_BYTES:,}. "
            "Choose a feature that names a category."
        )
    if _is_fraction(value):
        raise BalanceError(
            f"The attribute {name!r} is continuous: it has fractions, such as {float(value):g}. Bucket it upstream."
        )
    return _stored(name, value)


def in_memory(name: str, value: Any) -> Label | None:
    """The label or attribute value that an element of a list or an array stands for. pandas' NA is missing too."""
    value = value.item() if hasattr(value, "item") else value
    if type(value).__name__ == "NAType":
        return None
    if _is_interval(value):
        return str(value)
    if _is_fraction(value):
        raise BalanceError(
            f"{name} holds {value!r}, which is not a whole number. To balance a numeric target, "
            "use its bins as the labels: numpy.digitize(target, edges)."
        )
    return _unless_missing(value)


def _stored(feature: str, value: StoredValue) -> Label | None:
    if isinstance(value, float) and abs(value) > _LARGEST_FLOAT_LABEL:
        raise BalanceError(
            f"Feature {feature!r} has the float {value:,.0f}, which is too large for float32 to hold exactly. "
            "Write its values as integers or strings."
        )
    return _unless_missing(value)


def _unless_missing(value: object) -> Label | None:
    """None, NaN and blank text are missing."""
    if value is None or value != value or (isinstance(value, str | bytes) and not value.strip()):
        return None
    return to_label("The data", value)


def _is_fraction(value: object) -> bool:
    return isinstance(value, float) and not value.is_integer() and not math.isnan(value)


def _is_interval(value: object) -> bool:
    """Whether it is a bin of `pandas.cut`. Its label is its text, but it is ordered by its edges."""
    return type(value).__name__ == "Interval"


def not_a_class_label(label_key: str, reason: str) -> BalanceError:
    return BalanceError(
        f"Feature {label_key!r} is not a class label: {reason}. Set {arg('label_key')} to the feature that holds "
        f"the class. If it is a numeric target, pass {arg('bins', 10)} or a list of edges."
    )


def in_order(labels: Iterable[Label]) -> list[Label]:
    """Sorts labels of one type. Strings that are all whole numbers go by value, so "10" follows "9"."""
    ordered = sorted(labels)
    if all(isinstance(label, str) and WHOLE_NUMBER.fullmatch(label) for label in ordered):
        ordered.sort(key=int)
    return ordered


def classes_in_memory(name: str, values: Sequence[Any]) -> tuple[list[Label], list[Label | None]]:
    """From a column's different elements, its classes in order, and the label that each element stands for."""
    meant = [in_memory(name, value) for value in values]
    present = {label for label in meant if label is not None}
    if len(kinds := {type(label): label for label in meant if label is not None}) > 1:
        raise BalanceError(
            f"{name} mixes numbers and strings, such as {listed(list(kinds.values()))}. Use one type."
        )
    if len(intervals := list(filter(_is_interval, values))) == len(present):
        return [str(each) for each in sorted(intervals)], meant
    return in_order(present), meant


def own_y(classes: Sequence[Label]) -> list[int]:
    """Whole numbers from 0 up are their own y. Other labels count from 0, so -1 and 1 get 0 and 1."""
    if all(isinstance(label, int) and label >= 0 for label in classes):
        return [*map(int, classes)]
    return [*range(len(classes))]


def refuse_negative_beside_0(holder: str, found: Sequence[Label]) -> None:
    """-1 beside 1 is a class. Beside 0 it mostly means "unknown", and only the user can say."""
    if 0 in found and (negative := [label for label in found if isinstance(label, int) and label < 0]):
        raise BalanceError(
            f"{holder} has the negative label {listed(negative)} beside 0. If it means unknown, as -1 does for "
            f"Transform and Hugging Face, pass {arg('ignore_labels', negative[:10])}. If it is a class, list all "
            f"classes in {arg('classes', ...)}."
        )


def given_classes(holder: str, found: Sequence[Label], classes: Sequence[Label]) -> list[Label]:
    """The user's `classes`, which must list all that were found."""
    typed = typed_like(found[0], classes)
    if outside := in_order(set(found) - set(typed)):
        raise BalanceError(
            f"{holder} has {listed(outside)}, outside {arg('classes')}, which lists "
            f"{listed(classes)}. Add each to {arg('classes')} or to {arg('ignore_labels')}."
        )
    return typed


def typed_like(found: Label, given: Iterable[Label]) -> list[Label]:
    """Labels match by their text, and take the type that they have in the data."""
    texts = map(str, given)
    if isinstance(found, str):
        return list(texts)
    return [int(text) if WHOLE_NUMBER.fullmatch(text) and str(int(text)) == text else text for text in texts]


def look_like_ids(values: int, records: int) -> bool:
    """Whether this many different values in this many records are too many to be classes."""
    return records >= limits.DISTINCT_FROM_RECORDS and values > limits.MAX_DISTINCT_SHARE * records


def key_of(label: Label) -> int:
    """64 bits that stand for the label's text, the same on every machine."""
    return int.from_bytes(hashlib.blake2b(to_bytes(label), digest_size=8).digest(), "little")


def display(label: Label) -> str:
    """Returns text that is safe in a terminal or a proto: control characters and stray bytes are escaped."""
    text = to_bytes(label).decode("utf-8", "backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(label: StratumName) -> str:
    if isinstance(label, tuple):
        return f"({', '.join(map(quoted, label))})"
    return f"'{display(label)}'" if isinstance(label, str) else str(label)


def listed(
    names: Sequence[Any], most: int = 10, *, quote: Callable[[Any], str] = quoted, total: int = 0
) -> str:
    """Lists the first few labels or names for a message. `total` counts them all, where only some are given."""
    rest = max(total, len(names)) - most
    return ", ".join(map(quote, names[:most])) + (f" and {rest:,} more" if rest > 0 else "")
