"""Deals the units of each combination into folds, so that every fold gets its share.

A *unit* is what a cut never divides: a record with its copies, or a group. With `fold=(i, k)` there are k *folds*,
of which fold i is the split "eval". Otherwise each split is one fold.

The units of a combination form a sequence, in the order of a seeded hash, and each fold gets one stretch of it. A few
more records move each cut by a few places, and no combination's cuts depend on another. That is why a record nearly
always keeps its split when the data grows.

A unit of many records cannot be cut exactly. So units are cut in *tiers* by their size, the heaviest first. Each tier
has sequences of its own, and makes up for the errors of those before it. If a unit of 30 records falls into a fold
that should have 50, that fold takes only 20 of the single records.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask, starts
from tfx_balance.planning.settings import Settings

# The fewest records of a unit in each tier, from the heaviest tier down.
_TIER_RECORDS = np.array([16, 2, 1])
TIERS = len(_TIER_RECORDS)

# In place of a fold, for a unit that has none.
NOT_PLACED = -1


def tier_of(records: Counts) -> Indices:
    return np.searchsorted(-_TIER_RECORDS, -records)


@dataclasses.dataclass(frozen=True)
class Folding:
    """The folds that the input is cut into, and the splits that they make.

    Attributes:
        ratios, split: By fold, its ratio, and the number of the split that it goes to.
        splits: The names of the splits.
        starts: In a cut by time, a number for each fold that rises with the time at which it begins.
    """

    ratios: list[Fraction]
    split: list[int]
    splits: list[str]
    is_k_fold: bool = False
    starts: Sequence[int] = ()

    @classmethod
    def of(cls, settings: Settings, given: Sequence[str] = ()) -> "Folding":
        """`given` are the input's splits, which are the folds if no new ones are cut."""
        names = settings.new_splits or list(given)
        if settings.fold:
            held_out, folds = settings.fold
            return cls([Fraction(1)] * folds, [int(fold == held_out) for fold in range(folds)], names, True)
        ratios = settings.split_ratios or dict.fromkeys(names, Fraction(1))
        return cls(list(ratios.values()), list(range(len(names))), names)

    def safest(self, fold: Indices, unit: Indices) -> Indices:
        """One fold for each unit, where `unit[i]` is held in `fold[i]`. A unit that none holds is `NOT_PLACED`.

        Of several, a unit gets one of "train" where it can, since a record that moves into training cannot flatter a
        score. Otherwise it gets the earliest in a cut by time, and the largest in any other.
        """
        second: Sequence[int | Fraction] = self.starts or [-ratio for ratio in self.ratios]
        order = sorted(
            range(len(self)), key=lambda each: (self.splits[self.split[each]] != "train", second[each])
        )
        rank, is_held = np.full(unit.max(initial=-1) + 1, len(self)), fold >= 0
        np.minimum.at(rank, unit[is_held], np.argsort(order)[fold[is_held]])
        return np.array([*order, NOT_PLACED])[rank]

    def __len__(self) -> int:
        return len(self.ratios)

    @property
    def shares(self) -> Floats:
        return np.array([float(ratio / sum(self.ratios)) for ratio in self.ratios])

    @property
    def order(self) -> Indices:
        """The folds in their order along a sequence.

        The largest lies between the others, so that with up to three each small one has a single cut that can move.
        """
        order = np.arange(len(self))
        if self.is_k_fold:
            return order
        largest = int(self.shares.argmax())
        others = np.delete(order, largest)
        return np.insert(others, max(len(others) - 1, min(len(others), 1)), largest)

    def targets(self, counts: Counts, keys: Keys) -> Counts:
        """By combination and fold, the records that it should get.

        A combination with at least as many records as there are folds is in every one. A smaller combination puts one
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


def evened(targets: Counts, keys: Keys) -> Counts:
    """Moves the odd records of some combinations to other folds, until k folds differ in size by at most one.

    It moves no more than that takes, so most combinations are still cut without regard to the others.
    """
    order = np.argsort(keys)
    by_fold, sizes = targets[order].T.copy(), targets.sum(axis=0)
    while (gap := np.ptp(sizes)) > 1:
        largest, smallest = sizes.argmax(), sizes.argmin()
        movers = np.flatnonzero(by_fold[largest] > by_fold[smallest])[: gap // 2]
        for fold, change in ((largest, -1), (smallest, 1)):
            by_fold[fold, movers] += change
            sizes[fold] += change * len(movers)
    return np.asarray(by_fold.T[np.argsort(order)])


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


def quotas(free: Counts, targets: Counts, placed: Counts, keys: Keys) -> Counts:
    """Shares out each combination's free records among the folds, by how far each is short of its target."""
    return apportion(free, np.maximum(targets - placed, 0), keys)


class Units(NamedTuple):
    """Units that are still to be cut, in their random order.

    Attributes:
        combination, records: The combination in whose sequence the unit stands, and its records of that one.
        others: A unit may have records of other combinations too, as where copies differ in their label. These three
            arrays give the unit, the combination and the number of such records.
    """

    combination: Indices
    records: Counts
    tier: Indices
    others: tuple[Indices, Indices, Counts] = (np.zeros(0, np.int64),) * 3


def cut_in_tiers(
    pieces: Iterable[Units], folding: Folding, targets: Counts, held: Counts, keys: Keys
) -> Iterator[Indices]:
    """Yields the fold of each unit, piece by piece.

    Args:
        pieces: All free units, in order. They are read several times, one piece at a time.
        targets, held: By combination and fold, the records that it should get, and those that it has already.
        keys: By combination, a random key.
    """
    free = np.zeros((TIERS, len(keys)), np.int64)
    for units in pieces:
        structs.add_pairs(free, units.tier, units.combination, units.records)

    tiers: list[_Tier] = []
    for tier in range(TIERS):
        placed = held.copy()
        if free[:tier].any() and free[tier].any():
            for units, fold in zip(pieces, _deal(pieces, tiers, len(keys)), strict=True):
                own = np.arange(len(fold)), units.combination, units.records
                for unit, combination, records in (own, units.others):
                    done = fold[unit] != NOT_PLACED
                    structs.add_pairs(placed, combination[done], fold[unit[done]], records[done])
        is_last = ~free[tier + 1 :].any(axis=0)
        tiers.append(_Tier(quotas(free[tier], targets, placed, keys), folding, keys, is_last))
    return _deal(pieces, tiers, len(keys))


def _deal(pieces: Iterable[Units], tiers: list["_Tier"], combinations: int) -> Iterator[Indices]:
    """Walks along the sequences of these tiers. The units of lighter tiers stay `NOT_PLACED`."""
    passed = np.zeros((len(tiers), combinations), np.int64)
    for units in pieces:
        fold = np.full(len(units.tier), NOT_PLACED, np.int16)
        for number, tier in enumerate(tiers):
            own = np.flatnonzero(units.tier == number)
            combination, records = units.combination[own], units.records[own]
            fold[own] = tier.fold_of(
                combination, structs.line_up(passed[number], combination, records), records
            )
        yield fold


class _Tier:
    """Where the sequences of one tier are cut.

    Args:
        quotas: By combination and fold, the records that it gets of this tier.
        is_last: By combination, whether no lighter tier follows.
    """

    def __init__(self, quotas: Counts, folding: Folding, keys: Keys, is_last: Mask) -> None:
        self._order, self._is_last, self._records = folding.order, is_last, quotas.sum(axis=1)
        # With all sequences laid end to end, where each begins, and where each fold's stretch of it ends.
        self._starts, self._ends = starts(self._records), quotas[:, self._order].cumsum()
        # A unit that straddles a cut goes where its middle is. k folds use a random point of it, or else all
        # combinations that consist of one unit would go to the middle fold.
        self._point = randomness.fractions(keys) if folding.is_k_fold else np.full(len(keys), 0.5)

    def fold_of(self, combination: Indices, before: Counts, records: Counts) -> Indices:
        """For units that have these `records`, and `before` records ahead of them in their sequence."""
        point, total = (
            before + (records * self._point[combination]).astype(np.int64),
            self._records[combination],
        )
        # Where nothing can make up for it later, a small fold at an end of the sequence gets the unit at that end.
        is_small = self._is_last[combination] & (records * len(self._order) <= total)
        point = np.where(is_small & (before + records == total), total - 1, point)
        point = np.where(is_small & (before == 0), 0, point)
        stretch = np.searchsorted(self._ends, self._starts[combination] + point, side="right")
        return self._order[stretch % len(self._order)]
