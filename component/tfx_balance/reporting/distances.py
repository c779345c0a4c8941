"""How far a feature of some records is from that of all, by the two measures that TFDV uses for drift."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfx_balance.arrays import Floats
from tfx_balance.reporting.histograms import deciles

# Sorted numbers, or for a category the share of each of its most frequent values.
Distribution = Floats | dict[str, float]

# A feature's name, after that of the struct that holds it, if any.
Path = tuple[str, ...]


class Distance(NamedTuple):
    """From 0 for alike to 1."""

    feature: str
    measure: str
    value: float


def distances(part: Mapping[Path, Distribution], whole: Mapping[Path, Distribution]) -> list[Distance]:
    """Jensen-Shannon divergence for each number and L-infinity for each category, largest first."""
    found = []
    for path, some in part.items():
        every, name = whole.get(path), ".".join(path)
        if isinstance(some, dict) and isinstance(every, dict):
            found.append(Distance(name, "L-infinity", round(_l_infinity(some, every), 4)))
        elif isinstance(some, np.ndarray) and isinstance(every, np.ndarray):
            found.append(Distance(name, "Jensen-Shannon", round(_jensen_shannon(some, every), 4)))
    return sorted(found, key=lambda distance: (-distance.value, distance.feature))


def _l_infinity(part: dict[str, float], whole: dict[str, float]) -> float:
    return max(abs(part.get(value, 0) - whole.get(value, 0)) for value in part.keys() | whole.keys())


def _jensen_shannon(part: Floats, whole: Floats) -> float:
    """In bits, over bins that end at the deciles of the whole.

    TFDV compares ten bins of equal width. One outlier puts nearly everything into one of them, and then a
    feature that is pure noise seems to differ most.
    """
    cuts = deciles(whole)[1:-1]
    # A number that is frequent enough to be a decile has a bin of its own.
    below = [
        np.sort([0, *ordered.searchsorted(cuts), *ordered.searchsorted(cuts, "right"), len(ordered)])
        for ordered in (part, whole)
    ]
    shares = np.diff(below) / [[len(part)], [len(whole)]]
    ratios = np.divide(shares, shares.mean(axis=0), out=np.ones_like(shares), where=shares > 0)
    return max(float((shares * np.log2(ratios)).sum() / 2), 0.0)
