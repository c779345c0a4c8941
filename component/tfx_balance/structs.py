"""Sorting and summing small entries, held as NumPy structured arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, Mask

Entries = Array


def make(dtype: np.dtype, length: int, **columns: Any) -> Entries:
    """Entries with these columns, and zeros in the others. Columns that the dtype lacks are left out."""
    entries = np.zeros(length, dtype)
    for name in columns.keys() & set(dtype.names or ()):
        entries[name] = columns[name]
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


def totals(entries: Entries, by: Sequence[str], least: Sequence[str] = ()) -> Entries:
    """One entry for each value of the columns `by`, in order, with the minimum of `least` and the sum of the rest."""
    if not len(entries):
        return entries
    entries = entries.take(np.lexsort([entries[name] for name in by[::-1]]))
    first = np.flatnonzero(opens_run(*(entries[name] for name in by)))
    summed = entries.take(first)
    for name in set(entries.dtype.names or ()) - set(by):
        summed[name] = (np.minimum if name in least else np.add).reduceat(entries[name], first)
    return summed


def count_pairs(rows: Indices, columns: Indices, weights: Counts, shape: tuple[int, ...]) -> Counts:
    """A matrix of the summed weights of each (row, column)."""
    flat = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(flat, weights, shape[0] * shape[1]).astype(np.int64).reshape(shape)


def columns(entries: Entries) -> dict[str, Array]:
    return {name: entries[name] for name in entries.dtype.names or ()}
