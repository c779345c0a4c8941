"""From the labels found in the data to the list of classes and their y."""

import itertools
import unicodedata
from collections.abc import Iterable, Mapping

from tfx_balance import labels, limits
from tfx_balance.errors import BalanceError, arg
from tfx_balance.labels import Label
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import Strata


def not_a_class_label(label_key: str, reason: str) -> BalanceError:
    return BalanceError(
        f"Feature {label_key!r} is not a class label: {reason}. Set {arg('label_key')} to the feature that holds "
        f"the class. If it is a numeric target, pass {arg('bins', 10)} or a list of edges."
    )


def too_many_combinations(settings: Settings) -> BalanceError:
    key, most = settings.label_key, f"more than {limits.MAX_CLASSES:,}"
    if settings.attributes:
        return too_many_strata(settings, most)
    if settings.multi_label:
        return BalanceError(
            f"Feature {key!r} has {most} different sets of labels. Drop some with {arg('ignore_labels')}."
        )
    return not_a_class_label(key, f"it has {most} values")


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
        listed = _typed_like(found[0], settings.classes)
        if outside := labels.in_order(set(found) - set(listed)):
            raise BalanceError(
                f"Feature {key!r} has {labels.listed(outside)}, outside {arg('classes')}, which lists "
                f"{labels.listed(settings.classes)}. Add each to {arg('classes')} or to {arg('ignore_labels')}."
            )
        return listed, list(range(len(listed)))

    records = sum(counts.values())
    if labels.look_like_ids(sum(map(bool, counts.values())), records):
        raise not_a_class_label(key, f"{records:,} records have {len(counts):,} different values")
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
