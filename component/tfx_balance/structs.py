"""Sorting and summing small entries, held as NumPy structured arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, Mask

Entries = Array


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
    """An order that sorts by these columns. It is quick where the first settles nearly all, as a hash does."""
    order = np.argsort(first)
    opens = opens_run(first[order])
    if others and not opens.all():
        tied = np.flatnonzero(~opens | np.append(~opens[1:], False))
        differs = opens_run(*(column[order[tied]] for column in others)) & ~opens[tied]
        unsettled = tied[over_runs(np.logical_or, differs, opens[tied])] if differs.any() else tied[:0]
        places = order[unsettled]
        order[unsettled] = places[np.lexsort([column[places] for column in (*others[::-1], first)])]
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


def line_up(lengths: Counts, line: Indices, weights: Counts) -> Counts:
    """Puts items at the ends of their lines, in order, and returns where each begins. It adds to `lengths`.

    With lines of the lengths [0, 10], items of weight 2 for the lines [1, 0, 1] begin at [10, 0, 12].
    """
    order, begins = stable_order(line), lengths[line]
    begins[order] += sum_before(weights[order], opens_run(line[order]))
    np.add.at(lengths, line, weights)
    return begins


def totals(entries: Entries, by: Sequence[str]) -> Entries:
    """One entry for each value of the columns `by`, in order.

    It has the least of a column `earliest`, and the sum of any other.
    """
    if not len(entries):
        return entries
    keys = [entries[name] for name in by]
    entries = entries.take(stable_order(keys[0]) if len(by) == 1 and keys[0].min() >= 0 else order_by(*keys))
    first = np.flatnonzero(opens_run(*(entries[name] for name in by)))
    summed = entries.take(first)
    for name in set(entries.dtype.names or ()) - set(by):
        summed[name] = (np.minimum if name == "earliest" else np.add).reduceat(entries[name], first)
    return summed


def sum_by(keys: Indices, weights: Array, length: int) -> Counts:
    return np.bincount(keys, weights, length).astype(np.int64)


def add_pairs(table: Counts, rows: Indices, columns: Indices, weights: Array) -> None:
    """Adds each weight to its cell of the table."""
    np.add.at(
        table.reshape(-1), rows.astype(np.int64) * table.shape[1] + columns, weights.astype(table.dtype)
    )


def columns(entries: Entries) -> dict[str, Array]:
    return {name: entries[name] for name in entries.dtype.names or ()}
