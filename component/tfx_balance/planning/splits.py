"""How many records of each class go into each new split."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tfx_balance.arrays import Array, starts


def cut_by_ratios(counts: Array, ratios: Sequence[Fraction]) -> Array:
    """Cuts each class by largest remainder. Returns an array of shape (splits, classes).

    A class with at least as many records as there are splits is in every split. A smaller one puts one
    record into each of the largest splits. Ties go to the split that is furthest behind over all classes.
    """
    scale = math.lcm(*(ratio.denominator for ratio in ratios))
    weights = [int(ratio * scale) for ratio in ratios]
    whole, splits = sum(weights), range(len(weights))
    behind = [0] * len(weights)
    cuts = []
    for count in counts.tolist():
        if count < len(weights):
            sizes = [0] * len(weights)
            claims = [(weights[s], behind[s]) for s in splits]
        else:
            sizes = [count * weight // whole for weight in weights]
            claims = [(count * weights[s] % whole, behind[s]) for s in splits]
        for s in sorted(splits, key=claims.__getitem__, reverse=True)[: count - sum(sizes)]:
            sizes[s] += 1
        while count >= len(weights) and 0 in sizes:
            _, giver = max((sizes[s] * whole - count * weights[s], s) for s in splits if sizes[s] > 1)
            sizes[giver] -= 1
            sizes[sizes.index(0)] = 1
        behind = [behind[s] + count * weights[s] - sizes[s] * whole for s in splits]
        cuts.append(sizes)
    return np.array(cuts, np.int64).T


def cut_fold(counts: Array, fold: int, folds: int) -> tuple[Array, Array]:
    """Returns, for each class, the size of this fold and the number of records in folds up to and with it.

    The odd records are dealt to the folds in turn across classes, so fold sizes differ by at most 1.
    """
    first = starts(counts)

    def in_folds_below(limit: int) -> Array:
        def dealt(records: Array) -> Array:
            return records // folds * limit + np.minimum(records % folds, limit)

        return dealt(first + counts) - dealt(first)

    return in_folds_below(fold + 1) - in_folds_below(fold), in_folds_below(fold + 1)
