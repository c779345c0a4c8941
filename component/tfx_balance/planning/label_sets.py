"""Cuts multi-label records into folds, so that each label gets its share of every fold.

Records with the same set of labels are interchangeable here, so all the work is on counts by set and fold:

1. Each set is cut at the ratios, and rounded up or down as its key says. That depends on nothing but the set.
2. Where a label's roundings add up to too much, they are all nudged down, which changes only those that were
   nearest to going the other way. Like the first step, this changes little when the data changes little.
3. Records are swapped between folds, which removes the last few records of error.

For example, take {A} x 3, {B} x 3 and {A, B} x 1 at 1:1. If the keys round all three up, the first fold gets
2, 2 and 1 records. That is 3 of each label's 4, so the result has 1, 1 and 1 there, or else 2, 2 and 0.

Folds that are cut on different machines must fit together, so no step uses BLAS, whose sums vary.
"""

import collections
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfx_balance.arrays import Counts, Floats, Indices, Keys

# Roundings work in whole numbers of this fraction of a record.
_ONE = 1 << 20

# The nudging gets fewer rounds where labels of sets, times folds, times rounds would pass the second number.
_ROUNDS, _MOST_NUDGES = 40, 2_000_000_000

# A share that is this near a whole number is that number.
_TOLERANCE = 1e-6


# The last label is that of all records. Its counts are the folds' sizes, which outweigh everything else.
_SIZE, _SIZE_WEIGHT = -1, 1 << 40

# An exchange between two folds considers so many sets on each side, and ends at so many failures in a row.
_CANDIDATES, _FAILURES = 1024, 32

# The search ends after so many sweeps without a better result, or when its effort is spent. Effort is counted
# in array elements, not in seconds, so that the result is the same on every machine.
_PATIENCE, _MOST_EFFORT = 60, 3_000_000_000
_EFFORT_OF_EXCHANGE, _EFFORT_OF_TRIAL = 60_000, 4_000

# What a move adds to the giver's counts, and to the taker's.
_MOVE = np.array([[-1], [1]])


def cut_label_sets(
    sets: sparse.csr_matrix, free: Counts, placed: sparse.csr_matrix, ratios: Sequence[Fraction], keys: Keys
) -> sparse.csr_matrix:
    """Returns, by set and fold, how many of the set's free records go there.

    Together with the placed records, every fold's size is its share, rounded up or down. So is every label's
    count, as far as a search of bounded length can make it so. Where the placed records alone pass a share,
    the other folds divide the rest. The same arguments always give the same result.

    Args:
        sets: By set and label, 1 if the set has the label. A set may be empty.
        free: By set, the records to cut.
        placed: By set and fold, the records that already have a fold.
        ratios: By fold.
        keys: By set, a hash of its labels.
    """
    shares = np.array([float(ratio / sum(ratios)) for ratio in ratios])
    free, placed = np.asarray(free, np.int64), sparse.csr_matrix(placed, dtype=np.int64)
    # A fold's size is the count of one more label, which every set has.
    sets = sparse.hstack([sets, np.ones((len(free), 1), np.int64)], format="csr", dtype=np.int64)

    free_labels, placed_labels = sets.T @ free, sparse.csr_matrix(sets.T @ placed)
    level, held = _levels(free_labels, placed_labels, shares), placed_labels.T.toarray()
    ideal = np.maximum(np.outer(shares, level) - held, 0)
    rounded = _round(sets, free, placed, shares, keys, ideal)
    least, most = np.floor(ideal + _TOLERANCE), np.ceil(ideal - _TOLERANCE)
    # Like a class, a label with a free record for each fold that lacks it is to be in every fold.
    is_due = (held == 0) & (least == 0) & (free_labels >= (held == 0).sum(axis=0))
    # The search ends only once the sizes are within their bounds, so those must stay possible.
    is_due[:, _SIZE] = False
    least, most = least + is_due, np.maximum(most, is_due)
    excess = np.maximum(least.sum(axis=0) - free_labels, 0)
    least[least.argmax(axis=0), np.arange(least.shape[1])] -= excess
    by_fold = _swap_into_bounds(sets, rounded, least.astype(np.int64), most.astype(np.int64))
    return sparse.csr_matrix(sparse.vstack(by_fold).T)


def _levels(free: Counts, placed: sparse.csr_matrix, shares: Floats) -> Floats:
    """By row, the level at which folds that are filled up to level x share take all its free records.

    With 4 free records and 6, 0, 0 placed in three equal folds it is 6: the last two are filled up to 2.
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
    """For each fold, a row of its records by set. It rounds where each fold ends, so a set's counts add up."""
    level, placed_by_fold = _levels(free, placed, shares), placed.T.tocsr()
    offsets = (keys % np.uint64(_ONE)).astype(np.int64)
    rounds = min(_ROUNDS, _MOST_NUDGES // (max(sets.nnz, 1) * len(shares)))
    # A set moves by the nudges of all its labels. Dividing by this keeps them from overshooting together.
    damping = np.maximum(sets.T @ (np.diff(sets.indptr) * (free > 0)), 1)
    exact, targets = np.zeros(len(free)), np.rint(ideal.cumsum(axis=0) * _ONE).astype(np.int64)
    start, folds = np.zeros_like(free), []
    for fold, share in enumerate(shares[:-1]):
        exact += np.maximum(level * share - placed_by_fold[fold].toarray()[0], 0)
        unrounded = np.rint(exact * _ONE).astype(np.int64) + offsets
        nudges, end = np.zeros(sets.shape[1], np.int64), np.clip(unrounded // _ONE, start, free)
        for done in range(rounds):
            # Roundings move in jumps, so ever smaller steps let them settle.
            nudges += (targets[fold] - _ONE * (sets.T @ end)) * (rounds - done) // (rounds * damping)
            end = np.clip((unrounded + sets @ nudges) // _ONE, start, free)
        folds.append(sparse.csr_matrix(end - start))
        start = end
    return [*folds, sparse.csr_matrix(free - start)]


def _swap_into_bounds(
    sets: sparse.csr_matrix, folds: list[sparse.csr_matrix], least: Counts, most: Counts
) -> list[sparse.csr_matrix]:
    """Swaps records until every label's count in every fold is within its bounds. The folds' sizes always are.

    Finding such a cut is NP-hard, so this is a local search, which returns the best that it found. A count outside
    its bounds costs its weight times the square of the excess, and a swap is made if it lowers the total. A count
    that stays outside gains weight, until moving its error to another label or fold pays: Morris's breakout method.
    All arithmetic is on integers.

    Args:
        sets: By set and label, 1 if the set has the label. Every set has the last label.
        folds: For each fold, a row of its records by set.
        least, most: The bounds, by fold and label.
    """
    search = _Search(sets, list(folds), least, most)
    best, best_error, waited = folds, search.error(), 0
    while best_error[0] or (best_error[1] and waited < _PATIENCE and search.effort < _MOST_EFFORT):
        search.sweep()
        waited += 1
        if (error := search.error()) < best_error:
            best, best_error, waited = list(search.folds), error, 0
    return best


def _excess(counts: Counts, least: Counts, most: Counts) -> Counts:
    """Positive above the bounds, and negative below."""
    return counts - np.minimum(np.maximum(counts, least), most)


class _Stock(NamedTuple):
    """Some sets of a fold, and how many records it has of each."""

    sets: Indices
    records: Counts


class _Search:
    def __init__(
        self, sets: sparse.csr_matrix, folds: list[sparse.csr_matrix], least: Counts, most: Counts
    ) -> None:
        self.folds, self.effort = folds, 0
        self._sets, self._least, self._most = sets, least, most
        self._counts = (sparse.vstack(folds, format="csr") @ sets).toarray()
        self._weights = np.ones_like(self._counts)
        self._weights[:, _SIZE] = _SIZE_WEIGHT
        self._sweeps = 0

    def error(self) -> tuple[int, int]:
        """The squared excess of the sizes, and that of the labels."""
        squares = _excess(self._counts, self._least, self._most) ** 2
        return int(squares[:, _SIZE].sum()), int(squares[:, :_SIZE].sum())

    def sweep(self) -> None:
        """Tries one exchange for each count that is out of bounds, sizes first."""
        self._sweeps += 1
        self.effort += self._counts.size
        size, tried = self._counts.shape[1] - 1, set()
        outside = np.argwhere(_excess(self._counts, self._least, self._most).T)[::-1]
        for label, fold in outside.tolist():
            if label != size and self.effort > _MOST_EFFORT:
                break
            if (pair := self._pair(label, fold)) and pair not in tried:
                tried.add(pair)
                self._exchange(*pair)
        self._weights += _excess(self._counts, self._least, self._most) != 0

    def _pair(self, label: int, fold: int) -> tuple[int, int] | None:
        """The fold that should give a record with the label, and the one that should take it."""
        counts, least, most = self._counts[:, label], self._least[:, label], self._most[:, label]
        self.effort += _EFFORT_OF_TRIAL // 4 + len(counts)
        if least[fold] <= counts[fold] <= most[fold]:
            return None
        gives = counts[fold] > most[fold]
        needy, able = (counts < least, counts < most) if gives else (counts > most, counts > least)
        # Partners take turns, since the sets of one may allow no swap.
        partners = np.flatnonzero(needy if needy.any() and self._sweeps % 2 else able)
        if not len(partners):
            return None
        partners = partners[np.argsort(np.abs(partners - fold), kind="stable")]
        other = int(partners[(self._sweeps - 1) // 2 % len(partners)])
        return (fold, other) if gives else (other, fold)

    def _move_costs(self, giver: int, taker: int, labels: Indices | slice) -> Counts:
        """For each of these labels, how the total changes if one record with it moves."""
        cells = np.array([[giver], [taker]]) if isinstance(labels, np.ndarray) else [giver, taker], labels
        counts, least, most = self._counts[cells], self._least[cells], self._most[cells]
        change = _excess(counts + _MOVE, least, most) ** 2 - _excess(counts, least, most) ** 2
        return np.asarray((change * self._weights[cells]).sum(axis=0))

    def _exchange(self, giver: int, taker: int) -> None:
        """Moves records that relieve some label, each against the record, if any, that best comes back."""
        there, back = self._move_costs(giver, taker, slice(None)), self._move_costs(taker, giver, slice(None))
        offered, returned = self._candidates(giver, there, True), self._candidates(taker, back, False)
        returnable, stock = self._sets[returned.sets], returned.records
        moved: collections.Counter[int] = collections.Counter()

        def move(number: int, source: int, target: int) -> None:
            labels = self._labels(number)
            self._counts[source, labels] -= 1
            self._counts[target, labels] += 1
            there[labels], back[labels] = (
                self._move_costs(*way, labels) for way in ((giver, taker), (taker, giver))
            )
            moved[number] += 1 if source == giver else -1
            self.effort += _EFFORT_OF_TRIAL

        failures = 0
        for number, records in zip(offered.sets.tolist(), offered.records.tolist(), strict=True):
            labels = self._labels(number)
            for _ in range(records):
                if (costs := there[labels]).min() >= 0:
                    break
                self.effort += _EFFORT_OF_TRIAL + returnable.nnz // 8
                # For a label that both records have, the second move undoes the first.
                saved, back[labels] = back[labels], -costs
                # The first choice is that no record comes back.
                choices = np.concatenate([[0], (returnable @ back) * (stock > 0)])
                back[labels] = saved
                choice = int(choices.argmin())
                if costs.sum() + choices[choice] >= 0:
                    failures += 1
                    break
                failures = 0
                move(number, giver, taker)
                if choice:
                    stock[choice - 1] -= 1
                    move(int(returned.sets[choice - 1]), taker, giver)
            if failures == _FAILURES:
                break
        if moved:
            numbers = sorted(moved)
            change = sparse.csr_matrix(
                ([moved[n] for n in numbers], numbers, [0, len(numbers)]), self.folds[0].shape
            )
            self.folds[giver], self.folds[taker] = self.folds[giver] - change, self.folds[taker] + change

    def _candidates(self, fold: int, costs: Counts, must_relieve: bool) -> _Stock:
        """The fold's sets that cost least to move, cheapest first, and among equals in the order of their keys."""
        held = self.folds[fold]
        labels = self._sets[held.indices]
        self.effort += _EFFORT_OF_EXCHANGE // 2 + labels.nnz + len(costs)
        cost = labels @ costs
        chosen = np.flatnonzero(labels @ (costs < 0)) if must_relieve else np.arange(len(cost))
        if len(chosen) > _CANDIDATES:
            chosen = chosen[cost[chosen] <= np.partition(cost[chosen], _CANDIDATES)[_CANDIDATES]]
        chosen = chosen[np.argsort(cost[chosen], kind="stable")[:_CANDIDATES]]
        return _Stock(held.indices[chosen], held.data[chosen])

    def _labels(self, number: int) -> Indices:
        return np.asarray(self._sets.indices[self._sets.indptr[number] : self._sets.indptr[number + 1]])
