"""Strata: the sets of records that have a pool each. They are built and named here, for the writer and all readers."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from tfx_balance import frozen
from tfx_balance.arrays import Array, Counts, Indices, Mask, owners, starts
from tfx_balance.errors import BalanceError, arg
from tfx_balance.labels import AttributeValue, Label, StratumName, as_text, listed, quoted

Task = Literal["classes", "bins", "multi_label"]

# What a stratum is: the position of its class among the labels, and its value of each attribute.
ClassAndValues = tuple[int, tuple[AttributeValue, ...]]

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

    @classmethod
    def by_class(
        cls, label_key: str, task: Task, labels: list[Label], y: list[int], edges: Sequence[float] = ()
    ) -> "Strata":
        """A stratum for each class and, with `multi_label`, one for the records without a label."""
        class_of = [*range(len(labels))] + ([NO_CLASS] if task == "multi_label" else [])
        return cls(label_key, task, labels, y, class_of, edges=list(edges))

    def divided_into(
        self, found: Sequence[ClassAndValues], attributes: list[str], orders: Sequence[list[AttributeValue]]
    ) -> tuple["Strata", Indices]:
        """The same classes with just these strata, put in order, and the number that each of `found` gets.

        Args:
            orders: For each attribute, its values in one of the orders of `frozen`.
        """
        by_class = [len(self.labels) if position == NO_CLASS else position for position, _ in found]
        ranks = [{value: rank for rank, value in enumerate(order)} for order in orders]
        by_attribute = [[rank[values[i]] for _, values in found] for i, rank in enumerate(ranks)]
        order = np.lexsort([by_class, *by_attribute][::-1])
        class_of, values = [found[i][0] for i in order], [found[i][1] for i in order if attributes]
        strata = dataclasses.replace(self, class_of=class_of, attributes=attributes, values=values)
        return strata, np.argsort(order)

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


def merged(roots: Sequence[str], each: Sequence[Strata]) -> tuple[Strata, list[Indices]]:
    """The strata of several artifacts, matched by name, and for each artifact the numbers of its own among them."""
    first = each[0]
    if all(strata == first for strata in each[1:]):
        return first, [np.arange(len(first))] * len(each)
    label_by_y = _agree_on_y(roots, each)
    y = sorted(label_by_y)
    classes = Strata.by_class(first.label_key, first.task, [label_by_y[n] for n in y], y, first.edges)
    found: dict[StratumName, ClassAndValues] = {}
    for strata in each:
        positions = np.append(np.searchsorted(y, strata.y), NO_CLASS)[strata.class_of].tolist()
        for name, position in zip(strata.names, positions, strict=True):
            found[as_text(name)] = position, name[1:] if isinstance(name, tuple) else ()
    by_attribute = zip(*(values for _, values in found.values()), strict=True)
    orders = list(map(frozen.order_when_pooled, by_attribute))
    pooled, numbers = classes.divided_into(list(found.values()), first.attributes, orders)
    number_of = dict(zip(found, numbers, strict=True))
    return pooled, [np.array([number_of[as_text(name)] for name in strata.names]) for strata in each]


def _agree_on_y(roots: Sequence[str], each: Sequence[Strata]) -> dict[int, Label]:
    label_by_y: dict[int, Label] = {}
    y_by_label: dict[Label, int] = {}
    for root, strata in zip(roots, each, strict=True):
        for label, y in zip(strata.labels, strata.y, strict=True):
            if label_by_y.setdefault(y, label) != label or y_by_label.setdefault(label, y) != y:
                other = label if label_by_y[y] == label else label_by_y[y]
                raise BalanceError(
                    f"The artifacts disagree on y: class {quoted(label)} is {y} in {root}, but "
                    f"{quoted(other)} is {y_by_label[other]} in another. Give ClassBalancer the same "
                    f"{arg('classes', ...)} for every span."
                )
    return label_by_y


def rarest(totals: Counts, row: Indices, position: Indices, rows: int) -> Indices:
    """The stratum of each multi-label row, where row `row[i]` has the class `position[i]`.

    That is the class with the lowest total and, among equals, the first. A row without any gets `len(totals)`.
    """
    by_rarity = np.append(np.argsort(totals, kind="stable"), len(totals))
    lowest = np.full(rows, len(totals))
    np.minimum.at(lowest, row, np.argsort(by_rarity)[position])
    return by_rarity[lowest]


def is_0_or_1(values: Array) -> Mask:
    """A vector of only these is one-hot or multi-hot, and no list of labels."""
    return (values == 0) | (values == 1)


def positions_of_ones(lengths: Counts, values: Array) -> tuple[Counts, Indices]:
    """The labels of hot vectors that are laid end to end, and how many each has: 0 1 1 | 1 0 0 gives 1 2 | 0."""
    ones = np.flatnonzero(values == 1)
    row = owners(lengths)[ones]
    return np.bincount(row, minlength=len(lengths)), ones - starts(lengths)[row]


def each_once(row: Indices, label: Indices, labels: int) -> tuple[Indices, Indices]:
    """The different pairs of a row and a label's number, sorted. A label that a row lists twice counts once."""
    return np.divmod(np.unique(row * labels + label), labels)
