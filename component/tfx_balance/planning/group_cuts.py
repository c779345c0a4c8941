"""Cuts whole groups into folds.

A group has records of several classes, and stands in the sequence of its rarest one. The rarest classes are cut
first, and the others make up for what those groups brought them. So the cut is as stable as that of single records,
and most exact where that matters most.

With few groups, a search then moves and swaps them to lower the *distance*: the sum, over classes and folds, of
(share of the class in the fold - ratio) squared. Every class therefore counts alike, however rare it is.

Folds that are cut on different machines must fit together, so no step uses BLAS, whose sums vary with the processor.
"""

import numpy as np
from scipy import sparse

from tfx_balance import randomness, structs
from tfx_balance.arrays import Counts, Floats, Indices, Keys, Mask, ceil_div, owners
from tfx_balance.planning import splits
from tfx_balance.planning.splits import NOT_PLACED, TIERS, Folding

# The search moves more groups than a little growth does, so it stops well short of the 10,000 units from
# which stability is promised.
MOST_SEARCHED = 4096

_LARGE_SHARE = 0.01

# The search compares all pairs within sets of this many groups.
_SET_SIZE = 256
_PASSES = 4

# The groups of a single set leave time for this many fresh starts.
_FRESH_STARTS = 16


def cut_groups(
    counts: sparse.csr_matrix, placed: Indices, folding: Folding, group_keys: Keys, class_keys: Keys
) -> Indices:
    """Returns the fold of each group.

    Args:
        counts: By group and class, the records. Every group has some.
        placed: The fold that `previous` gave each group, or `NOT_PLACED`.
    """
    if (placed != NOT_PLACED).any():
        counts = _as_when_grown(counts, placed != NOT_PLACED)
    totals = np.asarray(counts.sum(axis=0)).ravel()
    # Classes within a factor of 4 count as equally rare, so that a little growth seldom changes a group's rarest.
    rarity = np.frexp(totals)[1] // 2
    precedence = np.argsort(np.lexsort((class_keys, rarity))).astype(np.int32)[counts.indices]
    group_of = owners(np.diff(counts.indptr))
    is_rarest = precedence == np.minimum.reduceat(precedence, counts.indptr[:-1])[group_of]
    rarest, records = counts.indices[is_rarest].astype(np.int64), counts.data[is_rarest]
    # Groups grow from day to day, and a change of tier can move one. So only the very large get a tier of their own.
    is_large = (splits.tier_of(records) == 0) & (records > _LARGE_SHARE * totals[rarest])
    tier = np.where(is_large, 0, TIERS - 1)

    targets, fold = folding.targets(totals, class_keys), placed.copy()
    held = np.zeros_like(targets)
    _add_records(held, counts, np.flatnonzero(placed != NOT_PLACED), fold)
    free_records = totals - held.sum(axis=1)
    free = np.flatnonzero(placed == NOT_PLACED)
    free = free[np.argsort(group_keys[free])]
    for level in np.unique(rarity[rarest[free]]):
        groups = free[rarity[rarest[free]] == level]
        units = splits.Units(rarest[groups], records[groups], tier[groups])
        # If a class has most of its records in the groups of rarer ones, its few own groups cannot make up for
        # those without swinging far whenever they change. They are then cut at the plain ratios.
        in_sequence = structs.sum_by(units.combination, units.records, len(totals))
        few = (2 * in_sequence < free_records)[:, None]
        own_targets = np.where(few, folding.targets(in_sequence, class_keys), targets)
        fold[groups] = next(splits.cut_in_tiers([units], folding, own_targets, held * ~few, class_keys))
        _add_records(held, counts, groups, fold)
    if 0 < len(free) <= MOST_SEARCHED:
        return _improved(counts, fold, placed, folding.shares, group_keys)
    return fold


def _as_when_grown(counts: sparse.csr_matrix, is_placed: Mask) -> sparse.csr_matrix:
    """Scales each small group up to the mean size of those that `previous` placed.

    A new group has only begun to collect records. If it counted as small, a fold that is a little short would be given
    all new groups, and be far too large once they have grown.
    """
    sizes = np.asarray(counts.sum(axis=1)).ravel()
    own = np.repeat(sizes, np.diff(counts.indptr))
    grown = np.maximum(own, sizes[is_placed].sum() // is_placed.sum())
    return sparse.csr_matrix(
        ((counts.data * grown + own // 2) // own, counts.indices, counts.indptr), counts.shape
    )


def _add_records(held: Counts, counts: sparse.csr_matrix, groups: Indices, fold: Indices) -> None:
    """Adds the records of these groups to the table by class and fold."""
    pairs = counts[groups].tocoo()
    structs.add_pairs(held, pairs.col, fold[groups][pairs.row], pairs.data)


def _improved(
    counts: sparse.csr_matrix, start: Indices, fixed: Indices, ratios: Floats, keys: Keys
) -> Indices:
    """Returns the fold of each group. No fold stays empty while there are enough free groups.

    Args:
        counts: By group and class, the records.
        start: The folds from which to search.
        fixed: The fold of each group that must not move, and otherwise `NOT_PLACED`.
        keys: The random key of each group.
    """
    totals = np.asarray(counts.sum(axis=0)).ravel()
    shares = sparse.csr_matrix(counts @ sparse.diags(1 / np.maximum(totals, 1)))
    free = np.flatnonzero(fixed == NOT_PLACED)
    sets = ceil_div(len(free), _SET_SIZE)
    starts = [start]
    for attempt in range(_FRESH_STARTS if sets == 1 else 0):
        order = free[np.argsort(randomness.derive(keys[free], attempt))]
        starts.append(_dealt(shares, fixed, order, ratios, largest_first=attempt % 2 == 0))
    attempts = []
    for attempt, fold in enumerate(starts):
        search = _Search(shares, fold, ratios)
        for number in range(_PASSES if sets > 1 else sets):
            for members in np.array_split(free[np.argsort(randomness.derive(keys[free], -1, number))], sets):
                search.improve(members)
        empty = len(ratios) - len(np.unique(search.fold))
        attempts.append((empty, round(float((search.excess**2).sum()), 12), attempt, search.fold))
    return min(attempts)[-1]


def _shares_held(shares: sparse.csr_matrix, fold: Indices, folds: int) -> Floats:
    """By class and fold, the share of the class that it holds."""
    return np.asarray(shares.T @ (fold[:, None] == np.arange(folds)).astype(float))


def _dealt(
    shares: sparse.csr_matrix, fixed: Indices, order: Indices, ratios: Floats, largest_first: bool
) -> Indices:
    """Deals groups as seats are dealt by Sainte-Laguë's method.

    Filling the emptiest fold instead would leave a small one only the smallest groups, which are seldom typical.
    """
    weight = np.asarray(shares.multiply(shares).sum(axis=1)).ravel()
    if largest_first:
        order = order[np.argsort(-weight[order], kind="stable")]
    fold, held = fixed.copy(), _shares_held(shares, fixed, len(ratios))
    used = np.isin(np.arange(len(ratios)), fixed)
    for dealt, group in enumerate(order.tolist()):
        entries = slice(shares.indptr[group], shares.indptr[group + 1])
        classes, values = shares.indices[entries], shares.data[entries]
        cost = ((values[:, None] * held[classes]).sum(axis=0) + weight[group] / 2) / ratios
        if len(order) - dealt <= np.count_nonzero(~used):
            cost[used] = np.inf
        fold[group] = chosen = cost.argmin()
        held[classes, chosen] += values
        used[chosen] = True
    return fold


class _Search:
    """One assignment. `excess[c, p]` is the share of class c in fold p, minus that fold's ratio."""

    def __init__(self, shares: sparse.csr_matrix, fold: Indices, ratios: Floats) -> None:
        self._shares, self.fold = shares, fold.copy()
        self._sizes = np.bincount(fold, minlength=len(ratios))
        self.excess = _shares_held(shares, fold, len(ratios)) - ratios

    def improve(self, members: Indices) -> None:
        """Moves one of these groups, or swaps two, for as long as that lowers the distance."""
        shares = self._shares[members]
        overlap = (shares @ shares.T).toarray()
        weight = overlap.diagonal()
        apart = weight[:, None] + weight - 2 * overlap
        pull = shares @ self.excess
        before, fold = self.fold[members], self.fold[members]
        everyone = np.arange(len(members))
        tolerance = 1e-9 * weight.min() + 1e-18
        for _ in range(2 * len(members)):
            # Half the change in distance, for each possible move and swap.
            gain = pull - pull[everyone, fold][:, None]
            moves = np.where(self._sizes[fold][:, None] > 1, gain + weight[:, None], np.inf)
            swaps = gain[:, fold] + gain[:, fold].T + apart
            if min(moves.min(), swaps.min()) > -tolerance:
                break
            if moves.min() <= swaps.min():
                changes = [divmod(int(moves.argmin()), moves.shape[1])]
            else:
                a, b = divmod(int(swaps.argmin()), len(members))
                changes = [(a, int(fold[b])), (b, int(fold[a]))]
            for g, target in changes:
                for s, sign in ((fold[g], -1), (target, 1)):
                    pull[:, s] += sign * overlap[g]
                    self._sizes[s] += sign
                fold[g] = target
        moved = np.zeros_like(pull)
        moved[everyone, fold] += 1
        moved[everyone, before] -= 1
        self.excess += shares.T @ moved
        self.fold[members] = fold
