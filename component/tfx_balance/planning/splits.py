"""Cuts the units of each combination into subsets. A subset is a split or, with `fold`, one of the k folds.

The units of a combination form a sequence, in the order of a seeded hash, and each subset gets one stretch of it. A few
more records move each cut by a few places, and no combination's cuts depend on another. That is why a record nearly
always keeps its split when the data grows.

A unit of many records cannot be cut exactly. So units are cut in tiers, the heaviest first, each with a sequence of
its own, and each tier makes up for the errors of those before it.
"""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask
from tfx_balance.planning.settings import Settings

# The fewest records of a unit in each tier, from the heaviest tier down.
_TIER_RECORDS = np.array([16, 2, 1])
TIERS = len(_TIER_RECORDS)

NOT_PLACED = -1


def tier_of(records: Counts) -> Indices:
    return np.searchsorted(-_TIER_RECORDS, -records)


@dataclasses.dataclass(frozen=True)
class Subsets:
    """What the input is cut into.

    Attributes:
        ratios, split: By subset, its ratio, and the number of the split that it goes to.
        splits: The names of the splits.
    """

    ratios: list[Fraction]
    split: list[int]
    splits: list[str]
    are_folds: bool = False

    @classmethod
    def of(cls, settings: Settings, given: Sequence[str] = ()) -> "Subsets":
        """`given` are the input's splits, which are the subsets if no new ones are cut."""
        names = settings.new_splits or list(given)
        if settings.fold:
            held_out, folds = settings.fold
            return cls([Fraction(1)] * folds, [int(fold == held_out) for fold in range(folds)], names, True)
        ratios = settings.split_ratios or dict.fromkeys(names, Fraction(1))
        return cls(list(ratios.values()), list(range(len(names))), names)

    def safest(self, subset: Indices, unit: Indices) -> Indices:
        """For each unit, the one subset that it gets if its records are held in several, or else `NOT_PLACED`.

        That is one of "train" where it can be, or else the largest, since a record that moves into training cannot
        flatter a score.
        """
        order = sorted(
            range(len(self)), key=lambda each: (self.splits[self.split[each]] != "train", -self.ratios[each])
        )
        rank, is_held = np.full(unit.max(initial=-1) + 1, len(self)), subset >= 0
        np.minimum.at(rank, unit[is_held], np.argsort(order)[subset[is_held]])
        return np.array([*order, NOT_PLACED])[rank]

    def __len__(self) -> int:
        return len(self.ratios)

    @property
    def shares(self) -> Floats:
        return np.array([float(ratio / sum(self.ratios)) for ratio in self.ratios])

    @property
    def order(self) -> Indices:
        """The subsets in their order along a sequence.

        The largest lies between the others, so that with up to three each small one has a single cut that can move.
        """
        order = np.arange(len(self))
        if self.are_folds:
            return order
        largest = int(self.shares.argmax())
        others = np.delete(order, largest)
        return np.insert(others, max(len(others) - 1, min(len(others), 1)), largest)

    def targets(self, counts: Counts, keys: Keys) -> Counts:
        """By combination and subset, the records that it should get.

        A combination with at least as many records as there are subsets is in every one. A smaller combination puts one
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
    """Divides each count by its row of weights, by largest remainder. The combination's own key breaks ties.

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
class _Cuts:
    """The cuts of one tier.

    Attributes:
        ends: By combination and place in `order`, the records up to the end of that subset.
        point: By combination, the point of a unit, from 0 to 1, that decides on which side of a cut it goes.
        is_last: By combination, whether no lighter tier follows.
    """

    ends: Counts
    order: Indices
    point: Floats
    is_last: Mask

    def subset_of(self, combination: Indices, before: Counts, records: Counts) -> Indices:
        """For units of this tier that have these `records`, and `before` records ahead of them in their sequence."""
        point = before + (records * self.point[combination]).astype(np.int64)
        # Where nothing can make up for it later, a small subset at an end of the sequence gets the unit at that end.
        total = self.ends[combination, -1]
        is_small = self.is_last[combination] & (records * len(self.order) <= total)
        point = np.where(
            is_small & (before == 0), 0, np.where(is_small & (before + records == total), total - 1, point)
        )
        first = np.cumsum(self.ends[:, -1]) - self.ends[:, -1]
        place = np.searchsorted(
            (self.ends + first[:, None]).ravel(), first[combination] + point, side="right"
        )
        return self.order[place % len(self.order)]


@dataclasses.dataclass(frozen=True)
class TieredCut:
    """The cuts of the first few tiers, such that every combination comes as near to its targets as they allow.

    Attributes:
        targets: By combination and subset, the records that it should get.
        free: By combination and tier, the records to place.
        keys: By combination, a random key.
    """

    subsets: Subsets
    targets: Counts
    free: Counts
    keys: Keys
    tiers: tuple[_Cuts, ...] = ()

    def with_next_tier(self, placed: Counts) -> "TieredCut":
        """`placed` are, by combination and subset, the records that `previous` and the tiers so far have put there."""
        tier, order = len(self.tiers), self.subsets.order
        quotas = apportion(self.free[:, tier], shortfalls(self.targets, placed), self.keys)
        # A unit that straddles a cut goes where its middle is. Folds use a random point of it, or else all
        # combinations that consist of one unit would go to the middle fold.
        point = randomness.fractions(self.keys) if self.subsets.are_folds else np.full(len(self.keys), 0.5)
        cuts = _Cuts(quotas[:, order].cumsum(axis=1), order, point, ~self.free[:, tier + 1 :].any(axis=1))
        return dataclasses.replace(self, tiers=(*self.tiers, cuts))

    def subset_of(self, combination: Indices, tier: Indices, before: Counts, records: Counts) -> Indices:
        """For each free unit, or `NOT_PLACED` if its tier is still to be cut."""
        subset = np.full(len(combination), NOT_PLACED)
        for number, cuts in enumerate(self.tiers):
            own = np.flatnonzero(tier == number)
            subset[own] = cuts.subset_of(combination[own], before[own], records[own])
        return subset
