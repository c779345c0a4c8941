"""Cuts the units of each cell into portions. A portion is a split or, with `fold`, one of the k folds.

The units of a cell lie on a line, in the order of a seeded hash, and the cuts are points on that line. A few
more records move each cut by a few places, and no cell's cuts depend on another cell. That is why a record
nearly always keeps its split when the data grows.

A unit of many records cannot be cut exactly. So units are cut in tiers, the heaviest first, and each tier
makes up for the errors of those before it.
"""

import dataclasses
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask
from tfx_balance.planning.settings import Settings

# The fewest records of a unit in each tier, from the heaviest tier down.
_TIER_WEIGHTS = np.array([16, 2, 1])
TIERS = len(_TIER_WEIGHTS)

NOT_PLACED = -1


def tier_of(weights: Counts) -> Indices:
    return np.searchsorted(-_TIER_WEIGHTS, -weights)


@dataclasses.dataclass(frozen=True)
class Portions:
    """What the input is cut into: the ratio of each portion, and the number of the split that it goes to."""

    ratios: list[Fraction]
    split: list[int]
    are_folds: bool

    @classmethod
    def of(cls, settings: Settings) -> "Portions":
        if settings.fold:
            held_out, folds = settings.fold
            return cls([Fraction(1)] * folds, [int(fold == held_out) for fold in range(folds)], True)
        return cls(list(settings.split_ratios.values()), list(range(len(settings.split_ratios))), False)

    def __len__(self) -> int:
        return len(self.ratios)

    @property
    def shares(self) -> Floats:
        return np.array([float(ratio / sum(self.ratios)) for ratio in self.ratios])

    @property
    def line(self) -> Indices:
        """The portions in their order on the line.

        The largest lies between the others, so that with up to three each small one has a single cut that can move.
        """
        order = np.arange(len(self))
        if self.are_folds:
            return order
        largest = int(self.shares.argmax())
        others = np.delete(order, largest)
        return np.insert(others, max(len(others) - 1, min(len(others), 1)), largest)

    def targets(self, counts: Counts, keys: Keys) -> Counts:
        """By cell and portion, the records that it should get.

        A cell with at least as many records as there are portions is in every one. A smaller cell puts one
        record into each of the largest.
        """
        shares = np.broadcast_to(self.shares, (len(counts), len(self)))
        sizes = apportion(counts, shares, keys)
        small = np.flatnonzero(counts < len(self))
        sizes[small] = _places(shares[small], keys[small]) < counts[small, None]
        while len(lacking := np.flatnonzero((counts >= len(self)) & (sizes == 0).any(axis=1))):
            surplus = np.where(
                sizes[lacking] > 1, sizes[lacking] - counts[lacking, None] * self.shares, -np.inf
            )
            sizes[lacking, surplus.argmax(axis=1)] -= 1
            sizes[lacking, sizes[lacking].argmin(axis=1)] = 1
        return sizes


def apportion(counts: Counts, weights: Floats, keys: Keys) -> Counts:
    """Divides each count by its row of weights, by largest remainder. The cell's own key breaks ties.

    17 by weights 8, 1, 1 is 13.6, 1.7, 1.7, which gives 13, 2, 2.
    """
    total = weights.sum(axis=1, keepdims=True)
    ideal = (counts[:, None] * (weights / np.where(total > 0, total, 1))).round(6)
    sizes = np.floor(ideal).astype(np.int64)
    left_over = counts - sizes.sum(axis=1)
    remainders = np.where(weights > 0, (ideal - sizes).round(6), -1)
    return sizes + (_places(remainders, keys) < left_over[:, None])


def _places(claims: Floats, keys: Keys) -> Indices:
    """The place of each claim in its row, from 0 for the largest."""
    luck = randomness.derive(keys[:, None], np.arange(claims.shape[1]))
    return np.argsort(np.lexsort((luck, -claims)), axis=1)


def shortfalls(targets: Counts, placed: Counts) -> Counts:
    return np.maximum(targets - placed, 0)


@dataclasses.dataclass(frozen=True)
class Cuts:
    """The cuts of one tier.

    Attributes:
        ends: By cell and place on the line, the records up to the end of that portion.
        point: By cell, the point of a unit, from 0 to 1, that decides on which side of a cut it goes.
        is_last: By cell, whether no lighter tier follows.
    """

    ends: Counts
    line: Indices
    point: Floats
    is_last: Mask

    def portion_of(self, cell: Indices, before: Counts, weight: Counts) -> Indices:
        """For units of this tier that have `weight` records, and `before` records ahead of them on the line."""
        point = before + (weight * self.point[cell]).astype(np.int64)
        # Where nothing can make up for it later, a small portion at an end of the line gets the unit at that end.
        total = self.ends[cell, -1]
        is_small = self.is_last[cell] & (weight * len(self.line) <= total)
        point = np.where(
            is_small & (before == 0), 0, np.where(is_small & (before + weight == total), total - 1, point)
        )
        first = np.cumsum(self.ends[:, -1]) - self.ends[:, -1]
        place = np.searchsorted((self.ends + first[:, None]).ravel(), first[cell] + point, side="right")
        return self.line[place % len(self.line)]


def cut_tiers(
    portions: Portions,
    targets: Counts,
    placed: Counts,
    free: Counts,
    keys: Keys,
    count: Callable[[int, Cuts], Counts],
) -> dict[int, Cuts]:
    """The cuts of each tier that has units, such that every cell comes as near to its targets as they allow.

    Args:
        targets, placed: By cell and portion, the records that it should get, and those that it has already.
        free: By cell and tier, the records still to place.
        count: Gives the records, by cell and portion, that a tier's cuts place.
    """
    # With the middle, every cell that is one unit would go to the same fold.
    point = randomness.fractions(keys) if portions.are_folds else np.full(len(keys), 0.5)
    cuts = {}
    for tier in np.flatnonzero(free.any(axis=0)).tolist():
        quotas = apportion(free[:, tier], shortfalls(targets, placed), keys)
        is_last = ~free[:, tier + 1 :].any(axis=1)
        cuts[tier] = Cuts(quotas[:, portions.line].cumsum(axis=1), portions.line, point, is_last)
        if not is_last.all():
            placed = placed + count(tier, cuts[tier])
    return cuts
