"""Cuts multi-label records into parts, splits or folds, so that each label gets its share of every part.

Records with the same set of labels are interchangeable here, so all the work is on counts by set and part:

1. Each set is cut at the ratios, and rounded up or down as its key says. That depends on nothing but the set.
2. Where a label's roundings add up to too much, they are all nudged down, which changes only those that were
   nearest to going the other way. Like the first step, this changes little when the data changes little.
3. `label_swaps` removes the last few records of error.

For example, take {A} x 3, {B} x 3 and {A, B} x 1 at 1:1. If the keys round all three up, the first part gets
2, 2 and 1 records. That is 3 of each label's 4, so the result has 1, 1 and 1 there, or else 2, 2 and 0.

Folds that are cut on different machines must fit together, so no step uses BLAS, whose sums vary.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from scipy import sparse

from tfx_balance.arrays import Counts, Floats, Keys
from tfx_balance.planning.label_swaps import swap_into_bounds

# Roundings work in whole numbers of this fraction of a record.
_ONE = 1 << 20

# The nudging gets fewer rounds where labels of sets, times parts, times rounds would pass the second number.
_ROUNDS, _MOST_NUDGES = 40, 2_000_000_000

# A share that is this near a whole number is that number.
_TOLERANCE = 1e-6


def cut_label_sets(
    sets: sparse.csr_matrix, free: Counts, placed: sparse.csr_matrix, ratios: Sequence[Fraction], keys: Keys
) -> sparse.csr_matrix:
    """Returns, by set and part, how many of the set's free records go there.

    Together with the placed records, every part's size is its share, rounded up or down. So is every label's
    count, as far as a search of bounded length can make it so. Where the placed records alone pass a share,
    the other parts divide the rest. The same arguments always give the same result.

    Args:
        sets: By set and label, 1 if the set has the label. A set may be empty.
        free: By set, the records to cut.
        placed: By set and part, the records that already have a part.
        ratios: By part.
        keys: By set, a hash of its labels.
    """
    shares = np.array([float(ratio / sum(ratios)) for ratio in ratios])
    free, placed = np.asarray(free, np.int64), sparse.csr_matrix(placed, dtype=np.int64)
    # A part's size is the count of one more label, which every set has.
    sets = sparse.hstack([sets, np.ones((len(free), 1), np.int64)], format="csr", dtype=np.int64)

    placed_labels = sparse.csr_matrix(sets.T @ placed)
    level = _levels(sets.T @ free, placed_labels, shares)
    ideal = np.maximum(np.outer(shares, level) - placed_labels.T.toarray(), 0)
    rounded = _round(sets, free, placed, shares, keys, ideal)
    least, most = np.floor(ideal + _TOLERANCE), np.ceil(ideal - _TOLERANCE)
    by_part = swap_into_bounds(sets, rounded, least.astype(np.int64), most.astype(np.int64))
    return sparse.csr_matrix(sparse.vstack(by_part).T)


def _levels(free: Counts, placed: sparse.csr_matrix, shares: Floats) -> Floats:
    """By row, the level at which parts that are filled up to level x share take all its free records.

    With 4 free records and 6, 0, 0 placed in three equal parts it is 6: the last two are filled up to 2.
    """
    entries, rows = placed.tocoo(), len(free)
    overfull = np.zeros(entries.nnz, bool)
    while True:
        records = free + np.bincount(entries.row, entries.data * ~overfull, rows)
        room = 1 - np.bincount(entries.row, shares[entries.col] * overfull, rows)
        level: Floats = records / np.maximum(room, shares.min())
        more = ~overfull & (entries.data > level[entries.row] * shares[entries.col] + _TOLERANCE)
        if not more.any():
            return level
        overfull |= more


def _round(
    sets: sparse.csr_matrix,
    free: Counts,
    placed: sparse.csr_matrix,
    shares: Floats,
    keys: Keys,
    ideal: Floats,
) -> list[sparse.csr_matrix]:
    """For each part, a row of its records by set. It rounds where each part ends, so a set's counts add up."""
    level, placed_by_part = _levels(free, placed, shares), placed.T.tocsr()
    offsets = (keys % np.uint64(_ONE)).astype(np.int64)
    rounds = min(_ROUNDS, _MOST_NUDGES // (max(sets.nnz, 1) * len(shares)))
    # A set moves by the nudges of all its labels. Dividing by this keeps them from overshooting together.
    damping = np.maximum(sets.T @ (np.diff(sets.indptr) * (free > 0)), 1)
    exact, targets = np.zeros(len(free)), np.rint(ideal.cumsum(axis=0) * _ONE).astype(np.int64)
    start, parts = np.zeros_like(free), []
    for part, share in enumerate(shares[:-1]):
        exact += np.maximum(level * share - placed_by_part[part].toarray()[0], 0)
        unrounded = np.rint(exact * _ONE).astype(np.int64) + offsets
        nudges, end = np.zeros(sets.shape[1], np.int64), np.clip(unrounded // _ONE, start, free)
        for done in range(rounds):
            # Roundings move in jumps, so ever smaller steps let them settle.
            nudges += (targets[part] - _ONE * (sets.T @ end)) * (rounds - done) // (rounds * damping)
            end = np.clip((unrounded + sets @ nudges) // _ONE, start, free)
        parts.append(sparse.csr_matrix(end - start))
        start = end
    return [*parts, sparse.csr_matrix(free - start)]
