"""Cuts whole groups into subsets.

A group has records of several classes, and is cut with its rarest one, its home, in that class's sequence. The
rarest classes go first, and the others make up for what those groups brought them. So the cut is as stable as
that of single records, and most exact where that matters most. With few groups, a search then improves it.
"""

import numpy as np
from scipy import sparse

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices, Keys, owners
from tfx_balance.planning import group_search, splits
from tfx_balance.planning.splits import NOT_PLACED, TIERS, Subsets, TieredCut

# The search moves more groups than a little growth does, so it stops well short of the 10,000 units from
# which stability is promised.
MOST_SEARCHED = 4096

_LARGE_SHARE = 0.01


def cut_groups(
    counts: sparse.csr_matrix, placed: Indices, subsets: Subsets, group_keys: Keys, class_keys: Keys
) -> Indices:
    """Returns the subset of each group.

    Args:
        counts: By group and class, the records. Every group has some.
        placed: The subset that `previous` gave each group, or `NOT_PLACED`.
    """
    totals = np.asarray(counts.sum(axis=0)).ravel()
    # Classes within a factor of 4 count as equally rare, so that a little growth seldom changes a home.
    rarity = np.frexp(totals)[1] // 2
    precedence = np.argsort(np.lexsort((class_keys, rarity))).astype(np.int32)[counts.indices]
    group_of = owners(np.diff(counts.indptr))
    at_home = precedence == np.minimum.reduceat(precedence, counts.indptr[:-1])[group_of]
    home, weight = counts.indices[at_home].astype(np.int64), counts.data[at_home]

    targets, subset = subsets.targets(totals, class_keys), placed.copy()
    held = _held(counts, np.flatnonzero(placed != NOT_PLACED), subset, len(subsets))
    fixed = held.sum(axis=1)
    free = np.flatnonzero(placed == NOT_PLACED)
    free = free[np.argsort(group_keys[free])]
    for level in np.unique(rarity[home[free]]):
        groups = free[rarity[home[free]] == level]
        subset[groups] = _cut_at_home(home[groups], weight[groups], subsets, targets, held, fixed, class_keys)
        held += _held(counts, groups, subset, len(subsets))
    if 0 < len(free) <= MOST_SEARCHED:
        return group_search.improved(counts, subset, placed, subsets.shares, group_keys)
    return subset


def _held(counts: sparse.csr_matrix, groups: Indices, subset: Indices, subsets: int) -> Counts:
    """By class and subset, the records of these groups."""
    pairs = counts[groups].tocoo()
    return structs.count_pairs(pairs.col, subset[groups][pairs.row], pairs.data, (counts.shape[1], subsets))


def _cut_at_home(
    home: Indices,
    weight: Counts,
    subsets: Subsets,
    targets: Counts,
    held: Counts,
    fixed: Counts,
    keys: Keys,
) -> Indices:
    """Cuts groups that come in their random order. `fixed` counts, by class, what `previous` placed."""
    totals, at_home = targets.sum(axis=1), np.bincount(home, weight, len(keys)).astype(np.int64)
    # A class's few groups at home cannot make up for many others without swinging far whenever those change.
    few = (2 * at_home < totals - fixed)[:, None]
    targets, held = np.where(few, subsets.targets(at_home, keys), targets), held * ~few
    # Groups grow from day to day, and a change of tier can move one. So only the very large get a tier of their own.
    is_large = (splits.tier_of(weight) == 0) & (weight > _LARGE_SHARE * totals[home])
    tier = np.where(is_large, 0, TIERS - 1)
    before = structs.sum_before_by(home * TIERS + tier, weight)
    cut = TieredCut(subsets, targets, structs.count_pairs(home, tier, weight, (len(keys), TIERS)), keys)
    subset = np.full(len(home), NOT_PLACED)
    for _ in range(TIERS):
        done = subset != NOT_PLACED
        cut = cut.with_next_tier(
            held + structs.count_pairs(home[done], subset[done], weight[done], held.shape)
        )
        subset = cut.subset_of(home, tier, before, weight)
    return subset
