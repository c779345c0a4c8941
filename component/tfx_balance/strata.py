"""Strata: the sets of records that have a pool each, and the names by which users know them."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Literal

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Counts, Indices
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label

Task = Literal["classes", "bins", "multi_label"]

# None stands for a missing value.
AttributeValue = Label | None

# A label; with attributes, a tuple of the label and their values; None for multi-label records without a label.
StratumName = Label | tuple[AttributeValue, ...] | None

# In `Strata.class_of`, the stratum of the multi-label records that have no label.
NO_CLASS = -1


@dataclasses.dataclass(frozen=True)
class Strata:
    """The classes in order of y, and the strata in order of class and then of attribute values.

    Without attributes, stratum i is class i. With `multi_label` that is the records whose rarest label is
    class i, and one more stratum, the last, holds those without a label.

    Attributes:
        labels, y: By class. The label and the y of a bin are both its number, counted from 0.
        class_of: By stratum, the position of its class in `labels`, or `NO_CLASS`.
        values: By stratum, its value of each attribute. Empty without attributes.
        edges: For bins, the rising edges: one more than there are bins.
    """

    label_key: str
    task: Task
    labels: list[Label]
    y: list[int]
    class_of: list[int]
    attributes: list[str] = dataclasses.field(default_factory=list)
    values: list[tuple[AttributeValue, ...]] = dataclasses.field(default_factory=list)
    edges: list[float] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.class_of)

    @functools.cached_property
    def names(self) -> list[StratumName]:
        found = [None if c == NO_CLASS else self.labels[c] for c in self.class_of]
        if not self.attributes:
            return list(found)
        return [(label, *values) for label, values in zip(found, self.values, strict=True)]

    def named(self, argument: str, wanted: Iterable[StratumName]) -> list[Indices]:
        """For each name, its strata: one for a tuple, and all of a class for a label."""
        members: dict[StratumName, list[int]] = {}
        for stratum, name in enumerate(self.names):
            members.setdefault(as_text(name), []).append(stratum)
            if isinstance(name, tuple):
                members.setdefault(as_text(name[0]), []).append(stratum)
        wanted = list(wanted)
        if unknown := [name for name in wanted if as_text(name) not in members]:
            if self.edges:
                form = f", as in {quoted(self.names[0])}" if self.attributes else ""
                raise BalanceError(
                    f"{argument} names {listed(unknown)}, which the data lacks. A bin is named by its number, "
                    f"from 0 to {len(self.labels) - 1:,}, and not by its range{form}."
                )
            kind = "strata" if self.attributes else "classes"
            raise BalanceError(
                f"{argument} names {listed(unknown)}, but the {len(self):,} {kind} are {listed(self.names)}. "
                "Correct the label, or leave it out."
            )
        return [np.array(members[as_text(name)]) for name in wanted]


def sort_key(position: int, values: tuple[AttributeValue, ...]) -> tuple[object, ...]:
    """Orders strata by the position of their class, and then by their values: missing ones, numbers, and text."""
    return (
        position == NO_CLASS,
        position,
        [(value is not None, isinstance(value, str), value) for value in values],
    )


def rarest(totals: Counts, row: Indices, position: Indices, rows: int) -> Indices:
    """The stratum of each multi-label row, where row `row[i]` has the class `position[i]`.

    That is the class with the lowest total and, among equals, the first. A row without any gets `len(totals)`.
    """
    by_rarity = np.append(np.argsort(totals, kind="stable"), len(totals))
    lowest = np.full(rows, len(totals))
    np.minimum.at(lowest, row, np.argsort(by_rarity)[position])
    return by_rarity[lowest]


def to_name(argument: str, value: object) -> StratumName:
    """Returns the name that an argument's entry stands for."""
    if isinstance(value, tuple):
        return tuple(None if part is None else labels.to_label(argument, part) for part in value)
    return None if value is None else labels.to_label(argument, value)


def as_text(name: StratumName) -> StratumName:
    """Names match by their text, since JSON and shells turn 3 into "3"."""
    if isinstance(name, tuple):
        return tuple(None if part is None else str(part) for part in name)
    return None if name is None else str(name)


def quoted(name: StratumName) -> str:
    if isinstance(name, tuple):
        return f"({', '.join(map(quoted, name))})"
    return "None" if name is None else labels.quoted(name)


listed = functools.partial(labels.listed, quote=quoted)
