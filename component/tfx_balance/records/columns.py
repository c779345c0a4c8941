"""The features of a chunk of records, as the writer holds them: Arrow lists, several features to an array.

Both records and tables come to this form. One NumPy call then handles many features, and so releases the GIL for
long enough that other threads get work done.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Counts, Indices, Mask, ceil_div
from tfx_balance.records.slices import offsets_of, reduce_runs
from tfx_balance.records.values import FeatureProfile, ValueType

TYPES: dict[pa.DataType, ValueType] = {
    pa.int64(): "int64",
    pa.float32(): "float32",
    pa.large_binary(): "string",
}

# The arrays for a group of this many lists stay in the processor's cache.
LISTS_IN_A_GROUP = 1 << 16

# Lists of one value each share these offsets.
_COUNTING = pa.py_buffer(np.arange(2 * LISTS_IN_A_GROUP + 1))


class Stack(NamedTuple):
    """Columns of one type and length, end to end, so that one call handles them all."""

    names: list[str]
    values: pa.Array

    def columns(self) -> Iterator[tuple[str, pa.Array]]:
        rows = len(self.values) // len(self.names)
        return ((name, self.values.slice(i * rows, rows)) for i, name in enumerate(self.names))


def stacked(columns: Mapping[str, pa.Array], kind_of: Callable[[str, pa.Array], Hashable]) -> Iterator[Stack]:
    """Stacks the columns that are of one kind. Those without any value stay among themselves."""
    alike = collections.defaultdict[Hashable, list[str]](list)
    for name, column in columns.items():
        alike[kind_of(name, column), column.null_count == len(column)].append(name)
    for names in alike.values():
        step = ceil_div(LISTS_IN_A_GROUP, max(len(columns[names[0]]), 1))
        for some in (names[first : first + step] for first in range(0, len(names), step)):
            yield Stack(
                some, pa.concat_arrays([columns[name] for name in some]) if some[1:] else columns[some[0]]
            )


@dataclasses.dataclass(frozen=True)
class FeatureGroup:
    """The lists of some features of one type, feature after feature, for the records that have them.

    Attributes:
        sizes: By feature, the number of its lists.
        rows: By list, its record. None if every record has every feature.
        lists: Large lists of values or, `in_sequence`, of steps. Of type null where no list has a type.
        in_sequence: They are feature lists of SequenceExamples.
    """

    names: list[str]
    sizes: Counts
    rows: Indices | None
    lists: pa.Array
    in_sequence: bool = False

    @functools.cached_property
    def _edges(self) -> list[int]:
        return [0, *self.sizes.cumsum().tolist()]

    @functools.cached_property
    def singles(self) -> pa.Array | None:
        """All values, if every record has exactly one of every feature."""
        if self.rows is not None or self.in_sequence or pa.types.is_null(self.lists.type):
            return None
        offsets = offsets_of(self.lists)
        is_single = offsets[-1] - offsets[0] == len(self.lists) and (offsets[1:] != offsets[:-1]).all()
        return self.lists.values.slice(offsets[0], len(self.lists)) if is_single else None

    def features(self, first: int, stop: int) -> "FeatureGroup":
        own = slice(self._edges[first], self._edges[stop])
        rows = None if self.rows is None else self.rows[own]
        return FeatureGroup(
            self.names[first:stop], self.sizes[first:stop], rows, self.lists[own], self.in_sequence
        )

    def isolating(self, alone: Callable[[str], bool]) -> Iterator["FeatureGroup"]:
        """The group in parts, with each of these features in a part of its own."""
        cuts = {edge for i, name in enumerate(self.names) if alone(name) for edge in (i, i + 1)}
        edges = sorted({0, len(self.names), *cuts})
        return (
            iter([self]) if len(edges) == 2 else itertools.starmap(self.features, itertools.pairwise(edges))
        )

    def sum_by_record(self, by_list: Array, records: int) -> Array:
        if self.rows is None:
            return by_list if len(self.names) == 1 else by_list.reshape(-1, records).sum(axis=0)
        sums = np.zeros(records, by_list.dtype)
        np.add.at(sums, self.rows, by_list)
        return sums


@dataclasses.dataclass(frozen=True)
class Decoded:
    """All features of some records.

    Attributes:
        usual_layout: The records are laid out as protobuf's own writers do it, so all parsers read them alike.
    """

    num_rows: int
    groups: list[FeatureGroup]
    usual_layout: bool = True

    @classmethod
    def of(cls, table: pa.RecordBatch) -> "Decoded":
        """From columns that `as_lists` takes."""
        columns = dict(zip(table.schema.names, table.columns, strict=True))
        return cls.of_stacks(table.num_rows, stacked(columns, lambda _, column: column.type))

    @classmethod
    def of_stacks(cls, rows: int, stacks: Iterable[Stack]) -> "Decoded":
        return cls(
            rows,
            [
                FeatureGroup(names, np.full(len(names), rows), None, as_lists(values))
                for names, values in stacks
            ],
        )

    @functools.cached_property
    def by_name(self) -> dict[tuple[str, bool], tuple[FeatureGroup, int]]:
        """By a name and whether it is a feature list's: its group, and its number there."""
        return {(name, g.in_sequence): (g, i) for g in self.groups for i, name in enumerate(g.names)}

    def _feature(self, name: str, in_sequence: bool) -> FeatureGroup:
        if found := self.by_name.get((name, in_sequence)):
            return found[0].features(found[1], found[1] + 1)
        return FeatureGroup([name], np.array([self.num_rows]), None, pa.nulls(self.num_rows))

    def values(self, name: str, in_sequence: bool = False) -> tuple[Counts, pa.Array]:
        """How many values of a feature each record has, or how many steps of a feature list, and all of those."""
        feature = self._feature(name, in_sequence)
        lengths, values = unpack(feature.lists)
        return feature.sum_by_record(lengths, self.num_rows), values

    def column(self, name: str, in_sequence: bool = False) -> pa.Array:
        """A list for each record, or null where it lacks the feature."""
        feature = self._feature(name, in_sequence)
        if feature.rows is None:
            return feature.lists
        which = np.full(self.num_rows, -1)
        which[feature.rows] = np.arange(len(feature.lists))
        return feature.lists.take(pa.array(which, mask=which < 0))

    def profiles(self, labelled: Mask) -> Iterator[tuple[str, FeatureProfile]]:
        """What the labelled records hold under each name.

        An empty list has a type too. It must agree with the others, or no parser would read the records together.
        """
        records = int(np.count_nonzero(labelled))
        for group in self.groups:
            features = len(group.names)
            if (values := group.singles) is not None:
                by_name, present = group.sizes, [records] * features
                least = most = [min(records, 1)] * features
            else:
                lengths, values = unpack(group.lists)
                by_name = reduce_runs(np.add, lengths, group.sizes)
                present, least, most = _lengths_by_feature(group, lengths, labelled)
            lists = values if group.in_sequence and not pa.types.is_null(group.lists.type) else group.lists
            value_type = None if pa.types.is_null(lists.type) else TYPES[lists.type.value_type]
            bits = [64] * features
            if values.type == pa.int64():
                widest = reduce_runs(np.maximum, values.to_numpy().view(np.uint64), by_name)
                bits = [each.bit_length() for each in widest.tolist()]
            for i, name in enumerate(group.names):
                yield (
                    name,
                    FeatureProfile(value_type, present[i], least[i], most[i], group.in_sequence, bits[i]),
                )


def _lengths_by_feature(group: FeatureGroup, lengths: Counts, labelled: Mask) -> list[list[int]]:
    """How many labelled records have a value, and the least and the most values among those."""
    counted = np.tile(labelled, len(group.names)) if group.rows is None else labelled[group.rows]
    counted &= lengths > 0
    present = group.sizes
    if not counted.all():
        lengths, present = lengths[counted], reduce_runs(np.add, counted.astype(np.int64), present)
    return [
        present.tolist(),
        *(reduce_runs(end, lengths, present).tolist() for end in (np.minimum, np.maximum)),
    ]


def nested(counts: Counts, values: pa.Array, valid: Mask | None = None) -> pa.LargeListArray:
    """Cuts the values into lists of these lengths. A list that is not `valid` is null, and has length 0."""
    validity = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    buffers = [validity, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.large_list(values.type), len(counts), buffers, children=[values])


def as_lists(column: pa.Array) -> pa.Array:
    """From int64, float32 or large_binary, or large lists of these. A column of nulls alone gets the type null."""
    if column.null_count == len(column):
        return pa.nulls(len(column))
    if pa.types.is_large_list(column.type):
        return column
    if column.null_count:
        present = column.is_valid().to_numpy(zero_copy_only=False)
        return nested(present, column.drop_null(), present)
    offsets = _COUNTING if len(column) <= 2 * LISTS_IN_A_GROUP else pa.py_buffer(np.arange(len(column) + 1))
    return pa.Array.from_buffers(pa.large_list(column.type), len(column), [None, offsets], children=[column])


def unpack(lists: pa.Array) -> tuple[Counts, pa.Array]:
    """The length of each list, and all their values."""
    if pa.types.is_null(lists.type):
        return np.zeros(len(lists), np.int64), pa.array([], pa.int64())
    offsets = offsets_of(lists)
    return offsets[1:] - offsets[:-1], lists.values.slice(offsets[0], offsets[-1] - offsets[0])


def one_each(lengths: Counts, values: pa.Array) -> pa.Array:
    """Of what `unpack` gives, each record's value, or null where it has none or several."""
    return values if (lengths == 1).all() else values.take(pa.array(lengths.cumsum() - 1, mask=lengths != 1))
