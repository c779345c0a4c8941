"""The counts of the whole input, added up from those of its files."""

import dataclasses
import difflib
from collections.abc import Iterable

import numpy as np

from tfx_balance import labels, limits
from tfx_balance.arrays import Array
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.planning.classes import check_class_count
from tfx_balance.planning.settings import Settings

# Records that no plan tells apart: (label, hash of the group). The label is None where they are
# unlabelled, and the group is 0 without a `group_key`.
Cell = tuple[Label | None, int]

# By feature name: the kind of its values, how many labelled records have it, and their least and most values.
Features = dict[str, tuple[str | None, int, int, int]]


class Cells:
    """Numbers cells in order of first sight, and stops at the limits, so memory stays bounded."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._labels: set[Label | None] = {None}
        self._groups: set[int] = set()
        self.numbers: dict[Cell, int] = {}

    def number(self, cells: Iterable[Cell]) -> Array:
        cells = list(cells)
        numbers = np.array([self.numbers.setdefault(cell, len(self.numbers)) for cell in cells], np.int64)
        self._labels.update(label for label, _ in cells)
        self._groups.update(group for _, group in cells)
        check_class_count(self._settings.label_key, len(self._labels) - 1)
        if len(self._groups) > limits.MAX_GROUPS or len(self.numbers) > limits.MAX_GROUP_CLASS_PAIRS:
            raise BalanceError(
                f"group_key={self._settings.group_key!r} makes more than {limits.MAX_GROUPS:,} groups or "
                f"{limits.MAX_GROUP_CLASS_PAIRS:,} pairs of group and class. Hash it into fewer buckets "
                "upstream and group by the bucket, which still keeps each group in one split."
            )
        return numbers


@dataclasses.dataclass
class Tally:
    """The counts of one file: records and their bytes for each of its cells."""

    cells: list[Cell]
    counts: Array
    bytes: Array
    features: Features


def merge_features(into: Features, other: Features) -> None:
    for name, (kind, present, least, most) in other.items():
        old_kind, old_present, old_least, old_most = into.get(name, (None, 0, 0, 0))
        if kind and old_kind and kind != old_kind:
            raise mixed_kinds(f"feature {name!r} holds {old_kind} in some and {kind} in others")
        if old_present:
            least, most = (min(least, old_least), max(most, old_most)) if present else (old_least, old_most)
        into[name] = (kind or old_kind, old_present + present, least, most)


def mixed_kinds(detail: str) -> BalanceError:
    return BalanceError(f"The records disagree on a type: {detail}. Write each feature with one type.")


@dataclasses.dataclass
class Census:
    """All counts. Each entry of `file`, `cell`, `counts` and `bytes` is one cell of one file, in file order."""

    input_splits: list[str]
    split_of_file: Array
    cells: list[Cell]
    file: Array
    cell: Array
    counts: Array
    bytes: Array
    features: Features

    @classmethod
    def add_up(cls, splits: dict[str, list[str]], tallies: Iterable[Tally], settings: Settings) -> "Census":
        """`splits` lists the files of each input split, and `tallies` follows that order."""
        cells = Cells(settings)
        features: Features = {}
        columns = [[np.empty(0, np.int64)] * 4]
        for file, tally in enumerate(tallies):
            cell = cells.number((label, group) for label, group in tally.cells)
            columns.append([np.full(len(cell), file), cell, tally.counts, tally.bytes])
            merge_features(features, tally.features)
        split_of_file = np.repeat(np.arange(len(splits)), [len(paths) for paths in splits.values()])
        entries = [np.concatenate(column) for column in zip(*columns, strict=True)]
        census = cls(list(splits), split_of_file, list(cells.numbers), *entries, features)  # type: ignore[call-arg]
        census._check(settings)
        return census

    def records_by_split(self) -> dict[str, int]:
        records = np.bincount(self.split_of_file[self.file], self.counts, len(self.input_splits))
        return dict(zip(self.input_splits, records.astype(np.int64).tolist(), strict=True))

    def records_by_label(self) -> dict[Label, int]:
        found: dict[Label, int] = {}
        for (label, _), count in zip(self.cells, np.bincount(self.cell, self.counts).tolist(), strict=True):
            if label is not None:
                found[label] = found.get(label, 0) + int(count)
        return found

    def _check(self, settings: Settings) -> None:
        empty = [name for name, records in self.records_by_split().items() if not records]
        if not self.cells or (empty and not settings.new_splits):
            raise BalanceError(
                f"Split {labels.listed(empty)} of the input is empty. Check ExampleGen's patterns and hash "
                "buckets, or pool all records and cut them anew with split_ratios."
            )
        if settings.label_key not in self.features:
            raise missing_feature("label_key", settings.label_key, self.features)


def missing_feature(argument: str, name: str, found: Iterable[str]) -> BalanceError:
    names = sorted(found)
    nearest = difflib.get_close_matches(name, names, n=3)
    listing = labels.listed([*nearest, *(other for other in names if other not in nearest)], 40) or "none"
    return BalanceError(
        f"No record has the feature {name!r}. Set {argument} to one of those found: {listing}."
    )
