"""The strata and the features of several artifacts, as those of one."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Indices
from tfx_balance.artifact.features import Feature
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.strata import NO_CLASS, AttributeValue, Strata, as_text, sort_key


def merge_strata(roots: Sequence[str], each: Sequence[Strata]) -> tuple[Strata, list[Indices]]:
    """The strata of all, matched by name, and for each artifact the numbers of its own among them."""
    first = each[0]
    if all(strata == first for strata in each[1:]):
        return first, [np.arange(len(first))] * len(each)
    label_by_y = _agree_on_y(roots, each)
    y = sorted(label_by_y)
    class_by_y = {number: position for position, number in enumerate(y)}
    found = {}
    for strata in each:
        for stratum, name in enumerate(strata.names):
            own_class = strata.class_of[stratum]
            merged_class = NO_CLASS if own_class == NO_CLASS else class_by_y[strata.y[own_class]]
            found[as_text(name)] = merged_class, strata.values[stratum] if strata.attributes else ()
    names = sorted(found, key=lambda name: _rank(*found[name]))
    merged = dataclasses.replace(
        first,
        labels=[label_by_y[number] for number in y],
        y=y,
        class_of=[found[name][0] for name in names],
        values=[found[name][1] for name in names] if first.attributes else [],
    )
    number_of = {name: number for number, name in enumerate(names)}
    return merged, [np.array([number_of[as_text(name)] for name in strata.names]) for strata in each]


def _rank(position: int, values: tuple[AttributeValue, ...]) -> tuple[object, ...]:
    """`sort_key`, except that a missing value comes last. The batches of pooled artifacts depend on that."""
    return sort_key(position, ()), [(value is None, sort_key(position, (value,))) for value in values]


def _agree_on_y(roots: Sequence[str], each: Sequence[Strata]) -> dict[int, Label]:
    label_by_y: dict[int, Label] = {}
    y_by_label: dict[Label, int] = {}
    for root, strata in zip(roots, each, strict=True):
        for label, y in zip(strata.labels, strata.y, strict=True):
            if label_by_y.setdefault(y, label) != label or y_by_label.setdefault(label, y) != y:
                other = label if label_by_y[y] == label else label_by_y[y]
                raise BalanceError(
                    f"The artifacts disagree on y: class {labels.quoted(label)} is {y} in {root}, but "
                    f"{labels.quoted(other)} is {y_by_label[other]} in another. Give ClassBalancer the same "
                    "classes=[...] for every span."
                )
    return label_by_y


def merge_feature(each: Sequence[Feature | None]) -> Feature | None:
    """The form that reads a feature from all artifacts, or None if there is none.

    It is dense only if it is the same in each. An artifact that lacks the feature is given as None.
    """
    found = [feature for feature in each if feature is not None]
    first = found[0]
    if all(feature == first for feature in found) and (len(found) == len(each) or first.form != "dense"):
        return first
    if any(feature.form not in ("dense", "list") or feature.type != first.type for feature in found):
        return None
    least = [feature.length if feature.form == "dense" else feature.least for feature in found]
    most = [feature.length if feature.form == "dense" else feature.most for feature in found]
    return Feature(
        "list",
        first.type,
        least=None if None in least else min(filter(None, least), default=0),
        most=None if None in most else max(filter(None, most), default=0),
    )
