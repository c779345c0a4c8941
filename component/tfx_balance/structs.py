"""Sorting and summing small entries, held as NumPy structured arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, Mask

Entries = Array

_COMBINED_BY: dict[str, np.ufunc] = {"earliest": np.minimum, "latest": np.maximum}


def make(dtype: np.dtype, length: int, **columns: Any) -> Entries:
    """Entries with these columns, and zeros in the others."""
    entries = np.zeros(length, dtype)
    for name, column in columns.items():
        entries[name] = column
    return entries


def join(dtype: np.dtype, pieces: Iterable[Any]) -> Entries:
    """Concatenates arrays of entries, or their bytes."""
    return np.frombuffer(bytearray().join(pieces), dtype)


def order_by(first: Array, *others: Array) -> Indices:
    """The order that sorts by these columns. It is quick where the first has few ties, as a hash has."""
    order = np.argsort(first)
    if others and len(order):
        tied = ~opens_run(first[order])
        tied[:-1] |= tied[1:].copy()
        places = order[tied]
        order[tied] = places[np.lexsort([column[places] for column in (*others[::-1], first)])]
    return order


def stable_order(numbers: Indices) -> Indices:
    """Sorts numbers that are not negative. NumPy sorts 16 bits by radix, several times as fast as more."""
    small = len(numbers) and numbers.max() < 1 << 16
    return np.argsort(numbers.astype(np.uint16) if small else numbers, kind="stable")


def opens_run(*columns: Array) -> Mask:
    """Whether each entry differs from the one before in any of these columns."""
    opens = np.zeros(len(columns[0]), bool)
    opens[:1] = True
    for column in columns:
        opens[1:] |= column[1:] != column[:-1]
    return opens


def sum_before(weights: Counts, opens: Mask) -> Counts:
    """The sum of the earlier weights in each entry's run: [2, 3, 4] with one run of two gives [0, 2, 0]."""
    before = np.cumsum(weights, dtype=np.int64) - weights
    return before - np.maximum.accumulate(np.where(opens, before, 0))


def over_runs(combine: np.ufunc, values: Array, opens: Mask) -> Array:
    """For each entry, the combined values of its whole run."""
    return combine.reduceat(values, np.flatnonzero(opens))[np.cumsum(opens) - 1]


def differ_in_run(values: Array, opens: Mask) -> Mask:
    """For each entry, whether the values of its run are not all the same."""
    return over_runs(np.logical_or, opens_run(values) & ~opens, opens)


def sum_before_by(keys: Indices, weights: Counts, offsets: Counts | None = None) -> Counts:
    """The sum of the earlier weights with the same key. `offsets` starts the sums of the keys that occur, in order."""
    order = stable_order(keys)
    opens, before = opens_run(keys[order]), np.empty(len(keys), np.int64)
    before[order] = sum_before(weights[order], opens) + (
        0 if offsets is None else offsets[opens.cumsum() - 1]
    )
    return before


def totals(entries: Entries, by: Sequence[str]) -> Entries:
    """One entry for each value of the columns `by`, in order.

    It has the least of a column `earliest`, the greatest of a column `latest`, and the sum of any other.
    """
    if not len(entries):
        return entries
    keys = [entries[name] for name in by]
    entries = entries.take(stable_order(keys[0]) if len(by) == 1 and keys[0].min() >= 0 else order_by(*keys))
    first = np.flatnonzero(opens_run(*(entries[name] for name in by)))
    summed = entries.take(first)
    for name in set(entries.dtype.names or ()) - set(by):
        summed[name] = _COMBINED_BY.get(name, np.add).reduceat(entries[name], first)
    return summed


def as_table(entries: Entries, place: str, shape: tuple[int, ...]) -> Entries:
    """A table with each entry at the flat position in its column `place`, and zeros elsewhere."""
    table = np.zeros(shape, entries.dtype)
    table.ravel()[entries[place]] = entries
    return table


def sum_by(keys: Indices, weights: Array, length: int) -> Counts:
    return np.bincount(keys, weights, length).astype(np.int64)


def count_pairs(rows: Indices, columns: Indices, weights: Counts, shape: tuple[int, ...]) -> Counts:
    """A matrix of the summed weights of each (row, column)."""
    return sum_by(rows.astype(np.int64) * shape[1] + columns, weights, shape[0] * shape[1]).reshape(shape)


def columns(entries: Entries) -> dict[str, Array]:
    return {name: entries[name] for name in entries.dtype.names or ()}
