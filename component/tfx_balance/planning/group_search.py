"""Brings a cut of a few groups nearer to the ratios, by moving and swapping them.

The distance is the sum, over classes and subsets, of (share of the class in the subset - ratio) squared.
Every class therefore counts alike, however rare it is.
"""

import numpy as np
from scipy import sparse

from tfx_balance import randomness
from tfx_balance.arrays import Floats, Indices, Keys, ceil_div
from tfx_balance.planning.splits import NOT_PLACED

# The search compares all pairs within sets of this many groups.
_SET_SIZE = 256
_PASSES = 4

# The groups of a single set leave time for this many fresh starts.
_FRESH_STARTS = 16


def improved(
    counts: sparse.csr_matrix, start: Indices, fixed: Indices, ratios: Floats, keys: Keys
) -> Indices:
    """Returns the subset of each group. No subset stays empty while there are enough free groups.

    Args:
        counts: By group and class, the records.
        start: The subsets from which to search.
        fixed: The subset of each group that must not move, and otherwise `NOT_PLACED`.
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
    for attempt, subset in enumerate(starts):
        search = _Search(shares, subset, ratios)
        for number in range(_PASSES if sets > 1 else sets):
            for members in np.array_split(free[np.argsort(randomness.derive(keys[free], -1, number))], sets):
                search.improve(members)
        empty = len(ratios) - len(np.unique(search.subset))
        attempts.append((empty, round(float((search.excess**2).sum()), 12), attempt, search.subset))
    return min(attempts)[-1]


def _held(shares: sparse.csr_matrix, subset: Indices, subsets: int) -> Floats:
    """By class and subset, the share of the class that it holds."""
    return np.asarray(shares.T @ (subset[:, None] == np.arange(subsets)).astype(float))


def _dealt(
    shares: sparse.csr_matrix, fixed: Indices, order: Indices, ratios: Floats, largest_first: bool
) -> Indices:
    """Deals groups as seats are dealt by Sainte-Laguë's method.

    Filling the emptiest subset instead would leave a small one only the smallest groups, which are seldom typical.
    """
    weight = np.asarray(shares.multiply(shares).sum(axis=1)).ravel()
    if largest_first:
        order = order[np.argsort(-weight[order], kind="stable")]
    subset, held = fixed.copy(), _held(shares, fixed, len(ratios))
    used = np.isin(np.arange(len(ratios)), fixed)
    for dealt, group in enumerate(order.tolist()):
        entries = slice(shares.indptr[group], shares.indptr[group + 1])
        classes, values = shares.indices[entries], shares.data[entries]
        cost = (values @ held[classes] + weight[group] / 2) / ratios
        if len(order) - dealt <= np.count_nonzero(~used):
            cost[used] = np.inf
        subset[group] = chosen = cost.argmin()
        held[classes, chosen] += values
        used[chosen] = True
    return subset


class _Search:
    """One assignment. `excess[c, p]` is the share of class c in subset p, minus that subset's ratio."""

    def __init__(self, shares: sparse.csr_matrix, subset: Indices, ratios: Floats) -> None:
        self._shares, self.subset = shares, subset.copy()
        self._sizes = np.bincount(subset, minlength=len(ratios))
        self.excess = _held(shares, subset, len(ratios)) - ratios

    def improve(self, members: Indices) -> None:
        """Moves one of these groups, or swaps two, for as long as that lowers the distance."""
        shares = self._shares[members]
        overlap = (shares @ shares.T).toarray()
        weight = overlap.diagonal()
        apart = weight[:, None] + weight - 2 * overlap
        pull = shares @ self.excess
        before, subset = self.subset[members], self.subset[members]
        everyone = np.arange(len(members))
        tolerance = 1e-9 * weight.min() + 1e-18
        for _ in range(2 * len(members)):
            # Half the change in distance, for each possible move and swap.
            gain = pull - pull[everyone, subset][:, None]
            moves = np.where(self._sizes[subset][:, None] > 1, gain + weight[:, None], np.inf)
            swaps = gain[:, subset] + gain[:, subset].T + apart
            if min(moves.min(), swaps.min()) > -tolerance:
                break
            if moves.min() <= swaps.min():
                changes = [divmod(int(moves.argmin()), moves.shape[1])]
            else:
                a, b = divmod(int(swaps.argmin()), len(members))
                changes = [(a, int(subset[b])), (b, int(subset[a]))]
            for g, target in changes:
                for s, sign in ((subset[g], -1), (target, 1)):
                    pull[:, s] += sign * overlap[g]
                    self._sizes[s] += sign
                subset[g] = target
        moved = np.zeros_like(pull)
        moved[everyone, subset] += 1
        moved[everyone, before] -= 1
        self.excess += shares.T @ moved
        self.subset[members] = subset
