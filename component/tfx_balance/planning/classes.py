"""The classes of a run: their counts, their order and their y or, for a numeric target, the edges of its bins.

The first pass counts the records of each *combination*, which is all records that have the same labels and attribute
values. A combination is known by a hash of those, so that workers agree on it without asking one another.
"""

import dataclasses
import difflib
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfx_balance import labels, limits
from tfx_balance.arrays import Counts, Floats, Indices, Keys
from tfx_balance.errors import BalanceError, arg
from tfx_balance.labels import AttributeValue, Label
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import Strata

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


def resolve_classes(
    counts: Mapping[Label, int], settings: Settings, earlier: Strata | None = None
) -> tuple[list[Label], list[int]]:
    """Returns the labels in order of y, and their y. Refuses what is ambiguous.

    The classes of `earlier` keep their y, also where they have no record now, unless `classes` says otherwise.
    """
    key = settings.label_key
    if len(counts) < 2:
        what = f"a single class, {labels.listed(list(counts))}" if counts else "no labelled record"
        raise BalanceError(
            f"Feature {key!r} has {what}, and balancing takes at least 2 classes. "
            f"Check {arg('label_key')}, {arg('ignore_labels')} and the input."
        )
    found = labels.in_order(counts)
    if settings.classes is not None:
        listed = labels.given_classes(f"Feature {key!r}", found, settings.classes)
        return listed, list(range(len(listed)))

    records = sum(counts.values())
    if labels.look_like_ids(sum(map(bool, counts.values())), records):
        raise labels.not_a_class_label(key, f"{records:,} records have {len(counts):,} different values")
    y: dict[Label, int] = {}
    if earlier and earlier.task != "bins":
        y = dict(zip(labels.typed_like(found[0], earlier.labels), earlier.y, strict=True))
    new = [label for label in found if label not in y]
    _refuse_respelt_truth(key, [label for label in y if label not in counts], new)
    if isinstance(found[0], str) and new:
        where = f"upstream or, in a table, with {arg('rename_labels')}"
        if_two = f"list all classes in {arg('classes', ...)}"
        refuse_lookalikes(key, map(str, found), where, if_two)
        # Old labels may look alike among themselves, if `classes` listed them, so one stands for each look.
        if old := {_look(str(label)): label for label in y}:
            refuse_lookalikes(
                key, map(str, [*old.values(), *new]), f"{where}, as {arg('previous')} has the first", if_two
            )
    elif isinstance(found[0], int):
        # Old labels were accepted before, perhaps because `classes` listed them.
        if any(int(label) <= 0 for label in new):
            labels.refuse_negative_beside_0(f"Feature {key!r}", [*y, *new])
        if all(label == number for label, number in y.items()) and all(int(label) >= 0 for label in new):
            numbers = sorted(map(int, [*y, *new]))
            return list(numbers), numbers
    y.update(zip(new, itertools.count(max(y.values(), default=-1) + 1)))
    return list(y), list(y.values())


def _look(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()


def _refuse_respelt_truth(feature: str, gone: Sequence[Label], new: Sequence[Label]) -> None:
    """A table's truth values are the labels 0 and 1, but those of its CSV file are words."""
    before, now = ({_look(str(label)): label for label in each} for each in (gone, new))
    for pair in (("0", "false"), ("1", "true")):
        for old, current in (pair, pair[::-1]):
            if old in before and current in now:
                raise BalanceError(
                    f"Feature {feature!r} has the label {now[current]!r} where {arg('previous')} had "
                    f"{before[old]!r}, so the class would get a second y. Spell the labels as before, upstream or with "
                    f"{arg('rename_labels')}, or list them in order of y in {arg('classes', ...)}."
                )


def refuse_lookalikes(feature: str, texts: Iterable[str], where: str, if_two: str) -> None:
    seen: dict[str, str] = {}
    for text in texts:
        other = seen.setdefault(_look(text), text)
        if other != text:
            raise BalanceError(
                f"Feature {feature!r} has both {labels.quoted(other)} and {labels.quoted(text)}, which differ "
                "only in letter case, outer spaces, a final full stop or Unicode form. If they are one, spell "
                f"them alike {where}. If they are two, {if_two}."
            )


def bin_edges(settings: Settings, found: Range | None, earlier: Sequence[float]) -> list[float]:
    """The given edges, or those of `previous` if it has as many, or else equal steps over the label's range."""
    if not found or found.least == found.most:
        what = f"the single value {found.least:g}" if found else "no finite value"
        raise BalanceError(
            f"Feature {settings.label_key!r} has {what}, so it cannot be binned. Check {arg('label_key')}."
        )
    if not isinstance(settings.bins, int):
        return list(settings.bins or ())
    if len(earlier) == settings.bins + 1:
        return list(earlier)
    return list(np.linspace(found.least, found.most, settings.bins + 1).tolist())


def bin_of(values: Floats, edges: Sequence[float], label_type: str) -> Indices:
    """A value on an edge is in the bin above it, and one beyond the outer edges in the nearest bin."""
    # A value that is typed like an edge is on it, though float32 holds neither exactly.
    inner = np.array(edges[1:-1], np.float32 if label_type == "float32" else float)
    return np.searchsorted(inner.astype(float), values, side="right")
