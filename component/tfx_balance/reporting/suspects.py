"""Looks in a sample for columns that can leak: a group that nobody named, the label in disguise, or a row id.

Each test sorts the sample by one column, and counts how often neighbours differ in their class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance.arrays import Indices, Mask
from tfx_balance.records import decoding, fingerprints
from tfx_balance.records.columns import one_each
from tfx_balance.records.values import PATH_KEY

MOST_COLUMNS = 1_000

# A count below this proves nothing.
_ENOUGH = 20

# A column with fewer values is a category. Kappa is the part of all disagreement that an equal value removes.
_LEAST_GROUPS, _LEAST_KAPPA = 50, 0.3
_LEAST_DEVIATIONS = 4

# The part of the records on which a column may miss the label, and still give it away.
_HARDLY_EVER = 0.02

_LONGEST_ID = 64


class Suspects(NamedTuple):
    """Columns by what they look like.

    Attributes:
        records, columns: How many were examined.
        groups: Records that share a value agree on the label, as those of one patient do.
        labels: The values tell the class.
        marks: Having a value at all, or having none, tells one class.
        row_ids: Each record has a short value of its own, so that no record is a copy of another.
    """

    records: int
    columns: int
    groups: list[str]
    labels: list[str]
    marks: list[str]
    row_ids: list[str]


def find(
    records: pa.LargeBinaryArray, classes: Indices, names: Sequence[str], label_key: str, keys: set[str]
) -> Suspects:
    """Examines the features `names` of some records, which have these classes. `keys` are no part of their content."""
    batch = decoding.decode_values(records, "the sample")
    terms = fingerprints.terms_of(batch, label_key, False, keys)
    # Copies agree in every column, and already stay together. The order is random, also among equal values.
    _, rows = np.unique(terms.rest[0], return_index=True)
    found, classes = Suspects(len(records), len(names), [], [], [], []), classes[rows]
    for name in names:
        lengths, values = batch.values(name)
        if _marks_a_class(lengths[rows] > 0, classes):
            found.marks.append(name)
        # The path of a file in a class folder is known to hold the label.
        elif len(values) and lengths.max() == 1 and not (name == PATH_KEY and terms.path.any()):
            column = one_each(lengths, values)
            ranks, has_value = _ranks(column.take(rows))
            order = np.argsort(ranks, kind="stable")
            order = order[has_value[order]]
            if _is_a_group(ranks[order], classes[order]):
                found.groups.append(name)
            elif _tells_the_class(classes[order]):
                found.labels.append(name)
            if len(names) > 1 and len(order) == len(records) >= _ENOUGH and _is_a_row_id(column, ranks):
                found.row_ids.append(name)
    return found


def _ranks(column: pa.Array) -> tuple[Indices, Mask]:
    """Equal values get one rank, counted from 0."""
    ranks = pc.rank(column, sort_keys="ascending", tiebreaker="dense").to_numpy().astype(np.int64) - 1
    return ranks, ~column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _marks_a_class(present: Mask, classes: Indices) -> bool:
    """Whether the records with a value, or those without, are nearly all of one minority, and at least half of it."""
    sizes = np.bincount(classes)
    for side in (present, ~present):
        counts = np.bincount(classes[side], minlength=len(sizes))
        most, size = counts.max(), sizes[counts.argmax()]
        if most >= max(_ENOUGH, size / 2, (1 - _HARDLY_EVER) * side.sum()) and size < sizes.max():
            return True
    return False


def _is_a_group(ranks: Indices, classes: Indices) -> bool:
    """Whether a record agrees with one of the same value far more often than with one of a later value.

    An ordinary number, such as an age, is about as close to the one as to the other.
    """
    sizes = np.bincount(ranks)
    repeated = np.flatnonzero(ranks[:-1] == ranks[1:])
    if len(sizes) < max(_LEAST_GROUPS, 2 * len(np.unique(classes))) or len(repeated) < _ENOUGH:
        return False
    same, later = (
        np.count_nonzero(classes[repeated] != classes[(repeated + step) % len(ranks)])
        for step in (1, sizes[ranks[repeated]])
    )
    by_chance = (1 - np.bincount(classes)[classes[repeated]] / len(classes)).sum()
    # One value that most records have, such as 0, is no group, and its records would be compared among themselves.
    return bool(
        sizes.max() < len(ranks) / 10
        and later - same > _LEAST_KAPPA * by_chance
        and later - same > _LEAST_DEVIATIONS * np.sqrt(later + same)
    )


def _tells_the_class(classes: Indices) -> bool:
    """Whether the class changes hardly more often along the sorted values than it has to."""
    sizes = np.bincount(classes)
    needed, by_chance = np.count_nonzero(sizes) - 1, len(classes) - (sizes @ sizes) / max(len(classes), 1)
    changes = np.count_nonzero(np.diff(classes))
    return bool(by_chance - needed >= _ENOUGH and changes - needed <= _HARDLY_EVER * (by_chance - needed))


def _is_a_row_id(column: pa.Array, ranks: Indices) -> bool:
    """Measurements, sentences and images differ in every record too, but they are what a copy shares."""
    if ranks.max() + 1 < len(column) or pa.types.is_floating(column.type):
        return False
    return pa.types.is_integer(column.type) or (
        pc.max(pc.binary_length(column)).as_py() <= _LONGEST_ID
        and not pc.any(pc.match_substring(column, " ")).as_py()
    )
