"""What the first pass finds: the combinations, and their counts.

A combination is all records that have the same labels and attribute values. It is known by a hash of those, so that
workers agree on it without asking one another.
"""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfx_balance import labels, limits
from tfx_balance.arrays import Counts, Keys
from tfx_balance.errors import BalanceError, arg
from tfx_balance.labels import AttributeValue, Label
from tfx_balance.planning.settings import Settings

# The key of the combination without labels: the unlabelled records or, with `multi_label`, a stratum like any other.
NO_LABELS = 0

# With `bins`, every labelled record has this label until the edges are known.
ANY_BIN = 0


class Combination(NamedTuple):
    labels: tuple[Label, ...]
    values: tuple[AttributeValue, ...]


class Range(NamedTuple):
    least: float
    most: float


def covering(one: Range, other: Range | None) -> Range:
    return Range(min(one.least, other.least), max(one.most, other.most)) if other else one


@dataclasses.dataclass
class Census:
    """The counts of some or all of the input.

    Attributes:
        combinations, records: By key, what the combination is, and how many records it has.
        label_range: With `bins`, the range of the label.
        ignored: The entries of `ignore_labels` that were found.
    """

    combinations: dict[int, Combination] = dataclasses.field(default_factory=dict)
    records: dict[int, int] = dataclasses.field(default_factory=dict)
    label_range: Range | None = None
    ignored: set[str] = dataclasses.field(default_factory=set)

    def count(self, keys: Iterable[int], counts: Iterable[int], settings: Settings) -> None:
        """Stops at the limit, so memory stays bounded."""
        for key, count in zip(keys, counts, strict=True):
            self.records[key] = self.records.get(key, 0) + count
        if len(self.records) - (NO_LABELS in self.records) > limits.MAX_CLASSES:
            raise _too_many_combinations(settings)

    def add(self, other: "Census", settings: Settings) -> None:
        self.combinations |= other.combinations
        self.count(other.records, other.records.values(), settings)
        self.label_range = (
            covering(other.label_range, self.label_range) if other.label_range else self.label_range
        )
        self.ignored |= other.ignored

    def in_key_order(self) -> tuple[Keys, list[Combination], Counts]:
        keys = sorted(self.records)
        counts = np.array([self.records[key] for key in keys], np.int64)
        return np.array(keys, np.uint64), [self.combinations[key] for key in keys], counts


def missing_feature(argument: str, name: str, found: Iterable[str]) -> BalanceError:
    names = sorted(found)
    nearest = difflib.get_close_matches(name, names, n=3)
    listing = labels.listed([*nearest, *(other for other in names if other not in nearest)], 40) or "none"
    return BalanceError(
        f"No record has the feature {name!r}. Set {arg(argument)} to one of those found: {listing}."
    )


def _too_many_combinations(settings: Settings) -> BalanceError:
    key, most = settings.label_key, f"more than {limits.MAX_CLASSES:,}"
    if settings.attributes:
        return too_many_strata(settings, most)
    if settings.multi_label:
        return BalanceError(
            f"Feature {key!r} has {most} different sets of labels. Drop some with {arg('ignore_labels')}."
        )
    return labels.not_a_class_label(key, f"it has {most} values")


def too_many_strata(settings: Settings, how_many: str) -> BalanceError:
    return BalanceError(
        f"Feature {settings.label_key!r} with the attributes {labels.listed(settings.attributes)} makes too many "
        f"strata: {how_many}. Use fewer attributes, or merge their values upstream."
    )
