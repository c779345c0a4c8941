"""The features of a chunk of records, as the writer holds them: Arrow lists, several features to an array.

Both records and tables come to this form. One NumPy call then handles many features, and so releases the GIL for
long enough that other threads get work done.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Counts, Indices, Mask, pack
from tfx_balance.records.slices import offsets_of, reduce_runs
from tfx_balance.records.values import FeatureProfile, ValueType

TYPES: dict[pa.DataType, ValueType] = {
    pa.int64(): "int64",
    pa.float32(): "float32",
    pa.large_binary(): "string",
}

# The arrays for a group of this many lists stay in the processor's cache.
LISTS_IN_A_GROUP = 1 << 16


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
        rows, alike = table.num_rows, collections.defaultdict[pa.DataType, dict[str, pa.Array]](dict)
        for name, column in zip(table.schema.names, table.columns, strict=True):
            values = pa.nulls(rows) if column.null_count == rows else column
            alike[values.type][name] = values
        groups = []
        for columns in alike.values():
            names, arrays, sizes = list(columns), list(columns.values()), np.full(len(columns), rows)
            for some in pack(sizes, LISTS_IN_A_GROUP):
                lists = as_lists(pa.concat_arrays(arrays[some]))
                groups.append(FeatureGroup(names[some], sizes[some], None, lists))
        return cls(rows, groups)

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
        for group in self.groups:
            lengths, values = unpack(group.lists)
            lists = values if group.in_sequence and not pa.types.is_null(group.lists.type) else group.lists
            value_type = None if pa.types.is_null(lists.type) else TYPES[lists.type.value_type]
            bits = [64] * len(group.names)
            if values.type == pa.int64():
                by_name = reduce_runs(np.add, lengths, group.sizes)
                widest = reduce_runs(np.maximum, values.to_numpy().view(np.uint64), by_name)
                bits = [each.bit_length() for each in widest.tolist()]
            counted = np.tile(labelled, len(group.names)) if group.rows is None else labelled[group.rows]
            counted &= lengths > 0
            present = group.sizes
            if not counted.all():
                lengths, present = lengths[counted], reduce_runs(np.add, counted.astype(np.int64), present)
            least, most = (reduce_runs(end, lengths, present).tolist() for end in (np.minimum, np.maximum))
            for i, (name, records) in enumerate(zip(group.names, present.tolist(), strict=True)):
                yield name, FeatureProfile(value_type, records, least[i], most[i], group.in_sequence, bits[i])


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
    buffers = [None, pa.py_buffer(np.arange(len(column) + 1))]
    return pa.Array.from_buffers(pa.large_list(column.type), len(column), buffers, children=[column])


def unpack(lists: pa.Array) -> tuple[Counts, pa.Array]:
    """The length of each list, and all their values."""
    if pa.types.is_null(lists.type):
        return np.zeros(len(lists), np.int64), pa.array([], pa.int64())
    offsets = offsets_of(lists)
    return offsets[1:] - offsets[:-1], lists.values.slice(offsets[0], offsets[-1] - offsets[0])


def one_each(lengths: Counts, values: pa.Array) -> pa.Array:
    """Of what `unpack` gives, each record's value, or null where it has none or several."""
    return values if (lengths == 1).all() else values.take(pa.array(lengths.cumsum() - 1, mask=lengths != 1))
