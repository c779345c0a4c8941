"""The classes of a run: their order and their y or, for a numeric target, the edges of its bins."""

import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Floats, Indices
from tfx_balance.errors import BalanceError, arg
from tfx_balance.labels import Label
from tfx_balance.planning.census import Range
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import Strata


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
        listed = _typed_like(found[0], settings.classes)
        if outside := labels.in_order(set(found) - set(listed)):
            raise BalanceError(
                f"Feature {key!r} has {labels.listed(outside)}, outside {arg('classes')}, which lists "
                f"{labels.listed(settings.classes)}. Add each to {arg('classes')} or to {arg('ignore_labels')}."
            )
        return listed, list(range(len(listed)))

    records = sum(counts.values())
    if labels.look_like_ids(sum(map(bool, counts.values())), records):
        raise labels.not_a_class_label(key, f"{records:,} records have {len(counts):,} different values")
    y: dict[Label, int] = {}
    if earlier and earlier.task != "bins":
        y = dict(zip(_typed_like(found[0], earlier.labels), earlier.y, strict=True))
    new = [label for label in found if label not in y]
    if isinstance(found[0], str) and new:
        where = f"upstream or, in a table, with {arg('rename_labels')}"
        if_two = f"list all classes in {arg('classes', ...)}"
        refuse_lookalikes(key, map(str, found), where, if_two)
        # Old labels may look alike among themselves, if `classes` listed them, so one stands for each look.
        if old := {_look(str(label)): label for label in y}:
            refuse_lookalikes(
                key, map(str, [*old.values(), *new]), f"{where}, as {arg('previous')} has the first", if_two
            )
    elif isinstance(found[0], int) and all(label == number for label, number in y.items()):
        if negative := [label for label in new if int(label) < 0]:
            raise BalanceError(
                f"Feature {key!r} has the negative label {labels.listed(negative)}, which cannot be a y. If it means "
                f"unknown, as Transform's out-of-vocabulary -1 does, pass {arg('ignore_labels', negative[:10])}. "
                f"If it is a class, list all classes in {arg('classes', ...)}."
            )
        numbers = sorted(map(int, [*y, *new]))
        return list(numbers), numbers
    y.update(zip(new, itertools.count(max(y.values(), default=-1) + 1)))
    return list(y), list(y.values())


def _typed_like(found: Label, given: Iterable[Label]) -> list[Label]:
    """Labels match by their text, and take the type that they have in the data."""
    texts = map(str, given)
    if isinstance(found, str):
        return list(texts)
    return [
        int(text) if labels.WHOLE_NUMBER.fullmatch(text) and str(int(text)) == text else text
        for text in texts
    ]


def _look(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()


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
        return list(settings.bins)
    if len(earlier) == settings.bins + 1:
        return list(earlier)
    return list(np.linspace(found.least, found.most, settings.bins + 1).tolist())


def bin_of(values: Floats, edges: Sequence[float], label_type: str) -> Indices:
    """A value on an edge is in the bin above it, and one beyond the outer edges in the nearest bin."""
    # A value that is typed like an edge is on it, though float32 holds neither exactly.
    inner = np.array(edges[1:-1], np.float32 if label_type == "float32" else float)
    return np.searchsorted(inner.astype(float), values, side="right")
