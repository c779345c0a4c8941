"""The text that stands for a class, a stratum or a share. No two classes or strata get the same text."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfx_balance import labels
from tfx_balance.labels import Label, StratumName
from tfx_balance.strata import Strata

NO_LABEL = "(no label)"
MISSING = "(missing)"


@dataclasses.dataclass
class Names:
    """`edges` is for bins, whose labels are their numbers. A bin is shown as its range.

    `known_as` has a name or None for each class, where the table says what its numbers stand for.
    """

    classes: Sequence[Label]
    strata: Sequence[StratumName]
    edges: Sequence[float]
    known_as: Sequence[str | None] | None = None

    @classmethod
    def of(cls, strata: Strata, class_names: Mapping[Label, str] | None = None) -> "Names":
        known_as = [class_names.get(label) for label in strata.labels] if class_names else None
        return cls(strata.labels, strata.names, strata.edges, known_as)

    @classmethod
    def in_report(cls, report: dict[str, Any]) -> "Names":
        strata = [from_json(name) for name in report["strata"] or report["classes"]]
        return cls(report["classes"], strata, report["edges"], report.get("class_names"))

    @functools.cached_property
    def by_class(self) -> list[str]:
        if self.edges:
            return _ranges(self.edges)
        return distinct(
            labels.display(label) + (f" {labels.display(name)}" if name else "")
            for label, name in itertools.zip_longest(self.classes, self.known_as or ())
        )

    @functools.cached_property
    def by_stratum(self) -> list[str]:
        return distinct(self.text(name) for name in self.strata)

    def text(self, name: StratumName) -> str:
        if isinstance(name, tuple):
            return ", ".join([self.text(name[0]), *map(value_text, name[1:])])
        # A class that only the last run had is not among ours.
        return NO_LABEL if name is None else self._text_of_label.get(name) or labels.display(name)

    def quoted(self, name: StratumName) -> str:
        if isinstance(name, tuple):
            values = (MISSING if value is None else labels.quoted(value) for value in name[1:])
            return f"({', '.join([self.quoted(name[0]), *values])})"
        return f"'{self.text(name)}'" if isinstance(name, str) else self.text(name)

    @functools.cached_property
    def _text_of_label(self) -> dict[Label, str]:
        return dict(zip(self.classes, self.by_class, strict=True))


def has_own_strata(strata: Strata) -> bool:
    """False if each stratum is simply a class."""
    return bool(strata.attributes) or strata.task == "multi_label"


def value_text(value: Label | None) -> str:
    return MISSING if value is None else labels.display(value)


def percent(share: float) -> str:
    """With one decimal, or as many as a small share needs to show two digits."""
    decimals = max(1, -1 - math.floor(math.log10(share))) if share > 0 else 0
    return f"{share:.{decimals}%}"


def points(margin: float | None) -> str:
    """A margin of error, in percentage points."""
    return "-" if margin is None else f"±{100 * margin:.{0 if margin >= 0.0995 else 1}f}"


def to_json(name: StratumName) -> Any:
    return list(name) if isinstance(name, tuple) else name


def from_json(name: Any) -> StratumName:
    return tuple(name) if isinstance(name, list) else name


def distinct(texts: Iterable[str]) -> list[str]:
    """Numbers each text that repeats an earlier one: a, a, b become a, a (2), b."""
    texts = list(texts)
    taken = set(texts)
    if len(taken) == len(texts):
        return texts
    times: collections.Counter[str] = collections.Counter()
    for i, text in enumerate(texts):
        times[text] += 1
        if times[text] > 1:
            while f"{text} ({times[text]})" in taken:
                times[text] += 1
            texts[i] = f"{text} ({times[text]})"
            taken.add(texts[i])
    return texts


def _ranges(edges: Sequence[float]) -> list[str]:
    """With six digits, or as many more as tell the edges apart. The last bin also holds its upper edge."""
    for digits in range(6, 18):
        texts = [f"{edge:.{digits}g}" for edge in edges]
        if len(set(texts)) == len(texts):
            break
    *others, last = (f"[{low}, {high}" for low, high in itertools.pairwise(texts))
    return [*(f"{text})" for text in others), f"{last}]"]
