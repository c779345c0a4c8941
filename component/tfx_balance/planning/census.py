"""What the first pass finds: the cells, their counts, and the features.

A cell is the set of records that have the same labels and attribute values. It is known by a hash of those, so
that workers agree on it without asking one another.
"""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfx_balance import labels, limits
from tfx_balance.arrays import Counts, Keys
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.planning.classes import too_many_cells
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import AttributeValue

# The key of the cell without labels: the unlabelled records or, with `multi_label`, a stratum like any other.
NO_LABELS = 0

# With `bins`, every labelled record has this label until the edges are known.
ANY_BIN = 0


class Cell(NamedTuple):
    labels: tuple[Label, ...]
    values: tuple[AttributeValue, ...]


class Span(NamedTuple):
    least: float
    most: float


def spanning(*spans: Span | None) -> Span | None:
    known = [span for span in spans if span]
    return Span(min(span.least for span in known), max(span.most for span in known)) if known else None


@dataclasses.dataclass
class Census:
    """The counts of some or all of the input.

    Attributes:
        cells, records: By key, what the cell is, and how many records it has.
        label_span, time_span: With `bins`, the range of the label. With `time_key`, that of the ticks.
    """

    cells: dict[int, Cell] = dataclasses.field(default_factory=dict)
    records: dict[int, int] = dataclasses.field(default_factory=dict)
    label_span: Span | None = None
    time_span: Span | None = None

    def count(self, keys: Iterable[int], counts: Iterable[int], settings: Settings) -> None:
        """Stops at the limit, so memory stays bounded."""
        for key, count in zip(keys, counts, strict=True):
            self.records[key] = self.records.get(key, 0) + count
        if len(self.records) - (NO_LABELS in self.records) > limits.MAX_CLASSES:
            raise too_many_cells(settings)

    def add(self, other: "Census", settings: Settings) -> None:
        self.cells |= other.cells
        self.count(other.records, other.records.values(), settings)
        self.label_span = spanning(self.label_span, other.label_span)
        self.time_span = spanning(self.time_span, other.time_span)

    def in_key_order(self) -> tuple[Keys, list[Cell], Counts]:
        keys = sorted(self.records)
        counts = np.array([self.records[key] for key in keys], np.int64)
        return np.array(keys, np.uint64), [self.cells[key] for key in keys], counts


def missing_feature(argument: str, name: str, found: Iterable[str]) -> BalanceError:
    names = sorted(found)
    nearest = difflib.get_close_matches(name, names, n=3)
    listing = labels.listed([*nearest, *(other for other in names if other not in nearest)], 40) or "none"
    return BalanceError(
        f"No record has the feature {name!r}. Set {argument} to one of those found: {listing}."
    )
