"""Swaps multi-label records between parts until every label's count in every part is within its bounds.

Finding such a cut is NP-hard, so this is a local search. A count outside its bounds costs its weight times the
square of the excess, and a swap is made if it lowers the total. A count that stays outside gains weight, until
moving its error to another label or part pays: Morris's breakout method. All arithmetic is on integers.
"""

import collections
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfx_balance.arrays import Counts, Indices

# The last label is that of all records. Its counts are the parts' sizes, which outweigh everything else.
_SIZE, _SIZE_WEIGHT = -1, 1 << 40

# An exchange between two parts considers so many sets on each side, and ends at so many failures in a row.
_CANDIDATES, _FAILURES = 1024, 32

# The search ends after so many sweeps without a better result, or when its effort is spent. Effort is counted
# in array elements, not in seconds, so that the result is the same on every machine.
_PATIENCE, _MOST_EFFORT = 60, 3_000_000_000
_EFFORT_OF_EXCHANGE, _EFFORT_OF_TRIAL = 60_000, 4_000

# What a move adds to the giver's counts, and to the taker's.
_MOVE = np.array([[-1], [1]])


def swap_into_bounds(
    sets: sparse.csr_matrix, parts: list[sparse.csr_matrix], least: Counts, most: Counts
) -> list[sparse.csr_matrix]:
    """Returns the best cut found. Its sizes are always within their bounds.

    Args:
        sets: By set and label, 1 if the set has the label. Every set has the last label.
        parts: For each part, a row of its records by set.
        least, most: The bounds, by part and label.
    """
    search = _Search(sets, list(parts), least, most)
    best, best_error, waited = parts, search.error(), 0
    while best_error[0] or (best_error[1] and waited < _PATIENCE and search.effort < _MOST_EFFORT):
        search.sweep()
        waited += 1
        if (error := search.error()) < best_error:
            best, best_error, waited = list(search.parts), error, 0
    return best


def _excess(counts: Counts, least: Counts, most: Counts) -> Counts:
    """Positive above the bounds, and negative below."""
    return counts - np.minimum(np.maximum(counts, least), most)


class _Stock(NamedTuple):
    """Some sets of a part, and how many records it has of each."""

    sets: Indices
    records: Counts


class _Search:
    def __init__(
        self, sets: sparse.csr_matrix, parts: list[sparse.csr_matrix], least: Counts, most: Counts
    ) -> None:
        self.parts, self.effort = parts, 0
        self._sets, self._least, self._most = sets, least, most
        self._counts = (sparse.vstack(parts, format="csr") @ sets).toarray()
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
        for label, part in outside.tolist():
            if label != size and self.effort > _MOST_EFFORT:
                break
            if (pair := self._pair(label, part)) and pair not in tried:
                tried.add(pair)
                self._exchange(*pair)
        self._weights += _excess(self._counts, self._least, self._most) != 0

    def _pair(self, label: int, part: int) -> tuple[int, int] | None:
        """The part that should give a record with the label, and the one that should take it."""
        counts, least, most = self._counts[:, label], self._least[:, label], self._most[:, label]
        self.effort += _EFFORT_OF_TRIAL // 4 + len(counts)
        if least[part] <= counts[part] <= most[part]:
            return None
        gives = counts[part] > most[part]
        needy, able = (counts < least, counts < most) if gives else (counts > most, counts > least)
        # Partners take turns, since the sets of one may allow no swap.
        partners = np.flatnonzero(needy if needy.any() and self._sweeps % 2 else able)
        if not len(partners):
            return None
        partners = partners[np.argsort(np.abs(partners - part), kind="stable")]
        other = int(partners[(self._sweeps - 1) // 2 % len(partners)])
        return (part, other) if gives else (other, part)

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
                ([moved[n] for n in numbers], numbers, [0, len(numbers)]), self.parts[0].shape
            )
            self.parts[giver], self.parts[taker] = self.parts[giver] - change, self.parts[taker] + change

    def _candidates(self, part: int, costs: Counts, must_relieve: bool) -> _Stock:
        """The part's sets that cost least to move, cheapest first, and among equals in the order of their keys."""
        held = self.parts[part]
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
