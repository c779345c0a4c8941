"""Assigns whole groups to splits, as near to the ratios as a local search gets.

The distance is the sum, over classes and splits, of (share of the class in the split - ratio) squared.
Every class therefore counts alike, however rare it is.
"""

import numpy as np
from scipy import sparse

from tfx_balance import randomness
from tfx_balance.arrays import Array, ceil_div

# The search compares all pairs within sets of this many groups.
_SET_SIZE = 256
# The search visits about this many sets. Few groups leave room for several fresh starts.
_SET_VISITS = 64
_PASSES = 4


def assign_groups(group: Array, position: Array, counts: Array, ratios: Array, key: Array) -> Array:
    """Returns the split of each group. No split stays empty while there are enough groups.

    Args:
        group, position, counts: `counts[i]` records of the class at `position[i]` are in `group[i]`.
            Groups are numbered from 0 without gaps.
        ratios: The share of each split.
        key: Decides among equally good answers.
    """
    shares = sparse.csr_matrix((counts / np.bincount(position, counts)[position], (group, position)))
    sets = ceil_div(shares.shape[0], _SET_SIZE)
    attempts = []
    for attempt in range(max(_SET_VISITS // (_PASSES * sets), 1)):
        search = _Search(shares, ratios, randomness.derive(key, attempt), largest_first=attempt % 2 == 0)
        for number in range(_PASSES if sets > 1 else 1):
            order = _random_order(shares.shape[0], randomness.derive(key, attempt, number))
            for members in np.array_split(order, sets)[:_SET_VISITS]:
                search.improve(members)
        attempts.append((float((search.excess**2).sum()), attempt, search.split))
    return min(attempts)[2]


def _random_order(size: int, key: Array) -> Array:
    return randomness.permutations(np.array([size]), key)


class _Search:
    """One assignment. `excess[c, s]` is the share of class c in split s, minus that split's ratio."""

    def __init__(self, shares: sparse.csr_matrix, ratios: Array, key: Array, largest_first: bool) -> None:
        self._shares = shares
        weight = np.asarray(shares.multiply(shares).sum(axis=1)).ravel()
        order = _random_order(len(weight), key)
        if largest_first:
            order = order[np.argsort(-weight[order], kind="stable")]
        # Deal as seats are dealt by Sainte-Laguë's method. Filling the emptiest split instead would leave
        # a small split only the smallest groups, which are seldom typical.
        held = np.zeros((shares.shape[1], len(ratios)))
        self.split = np.empty(len(weight), np.int64)
        self._sizes = np.zeros(len(ratios), np.int64)
        for dealt, g in enumerate(order.tolist()):
            entries = slice(shares.indptr[g], shares.indptr[g + 1])
            classes, values = shares.indices[entries], shares.data[entries]
            cost = (values @ held[classes] + weight[g] / 2) / ratios
            if len(order) - dealt <= len(ratios) - np.count_nonzero(self._sizes):
                cost[self._sizes > 0] = np.inf
            self.split[g] = chosen = cost.argmin()
            held[classes, chosen] += values
            self._sizes[chosen] += 1
        self.excess = held - ratios

    def improve(self, members: Array) -> None:
        """Moves one of these groups, or swaps two, for as long as that lowers the distance."""
        shares = self._shares[members]
        overlap = (shares @ shares.T).toarray()
        weight = overlap.diagonal()
        apart = weight[:, None] + weight - 2 * overlap
        pull = shares @ self.excess
        before, split = self.split[members], self.split[members]
        everyone = np.arange(len(members))
        tolerance = 1e-9 * weight.min() + 1e-18
        for _ in range(2 * len(members)):
            # Half the change in distance, for each possible move and swap.
            gain = pull - pull[everyone, split][:, None]
            moves = np.where(self._sizes[split][:, None] > 1, gain + weight[:, None], np.inf)
            swaps = gain[:, split] + gain[:, split].T + apart
            if min(moves.min(), swaps.min()) > -tolerance:
                break
            if moves.min() <= swaps.min():
                changes = [divmod(int(moves.argmin()), moves.shape[1])]
            else:
                a, b = divmod(int(swaps.argmin()), len(members))
                changes = [(a, int(split[b])), (b, int(split[a]))]
            for g, target in changes:
                for s, sign in ((split[g], -1), (target, 1)):
                    pull[:, s] += sign * overlap[g]
                    self._sizes[s] += sign
                split[g] = target
        moved = np.zeros_like(pull)
        moved[everyone, split] += 1
        moved[everyone, before] -= 1
        self.excess += shares.T @ moved
        self.split[members] = split
