"""From the labels found in the data to the list of classes and their y."""

import unicodedata
from collections.abc import Iterable, Mapping

from tfx_balance import labels, limits
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.planning.settings import Settings


def not_a_class_label(label_key: str, reason: str) -> BalanceError:
    return BalanceError(
        f"Feature {label_key!r} is not a class label: {reason}. Set label_key to the feature that holds "
        "the class. If it is a numeric target, pass bins=10 or a list of edges."
    )


def too_many_cells(settings: Settings) -> BalanceError:
    key, most = settings.label_key, f"more than {limits.MAX_CLASSES:,}"
    if settings.attributes:
        return too_many_strata(settings, most)
    if settings.multi_label:
        return BalanceError(
            f"Feature {key!r} has {most} different sets of labels. Drop some with ignore_labels."
        )
    return not_a_class_label(key, f"it has {most} values")


def too_many_strata(settings: Settings, how_many: str) -> BalanceError:
    return BalanceError(
        f"Feature {settings.label_key!r} with the attributes {labels.listed(settings.attributes)} makes too many "
        f"strata: {how_many}. Use fewer attributes, or merge their values upstream."
    )


def resolve_classes(counts: Mapping[Label, int], settings: Settings) -> tuple[list[Label], list[int]]:
    """Returns the labels in order of y, and their y. Refuses what is ambiguous."""
    key = settings.label_key
    if len(counts) < 2:
        found = f"a single class, {labels.listed(list(counts))}" if counts else "no labelled record"
        raise BalanceError(
            f"Feature {key!r} has {found}, and balancing takes at least 2 classes. "
            "Check label_key, ignore_labels and the input."
        )
    if settings.classes is not None:
        return _listed_classes(sorted(counts), settings), list(range(len(settings.classes)))

    records = sum(counts.values())
    if labels.look_like_ids(sum(map(bool, counts.values())), records):
        raise not_a_class_label(key, f"{records:,} records have {len(counts):,} different values")
    found_labels = labels.in_order(counts)
    if isinstance(found_labels[0], str):
        refuse_lookalikes(
            key,
            map(str, found_labels),
            "upstream or, in a table, with rename_labels",
            "list all classes in classes=[...]",
        )
        return found_labels, list(range(len(found_labels)))
    if negative := [label for label in found_labels if int(label) < 0]:
        raise BalanceError(
            f"Feature {key!r} has the negative label {labels.listed(negative)}, which cannot be a y. "
            f"If it means unknown, as Transform's out-of-vocabulary -1 does, pass ignore_labels={negative[:10]}. "
            "If it is a class, list all classes in classes=[...]."
        )
    return found_labels, [int(label) for label in found_labels]


def _listed_classes(found: list[Label], settings: Settings) -> list[Label]:
    """The `classes` argument, as labels of the data's own type."""
    by_text = {str(label): label for label in found}
    listed = [by_text.pop(str(label), label) for label in settings.classes]
    if by_text:
        raise BalanceError(
            f"Feature {settings.label_key!r} has {labels.listed(list(by_text.values()))}, outside "
            f"classes=[{labels.listed(settings.classes)}]. Add each to classes or to ignore_labels."
        )
    if isinstance(found[0], str):
        return [str(label) for label in listed]
    return [int(label) if str(label).removeprefix("-").isdecimal() else label for label in listed]


def refuse_lookalikes(feature: str, texts: Iterable[str], where: str, if_two: str) -> None:
    seen: dict[str, str] = {}
    for text in texts:
        other = seen.setdefault(
            unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold(), text
        )
        if other != text:
            raise BalanceError(
                f"Feature {feature!r} has both {labels.quoted(other)} and {labels.quoted(text)}, which differ "
                "only in letter case, outer spaces, a final full stop or Unicode form. If they are one, spell "
                f"them alike {where}. If they are two, {if_two}."
            )
