"""From serialised records to their values: all features for the writer, and chosen ones for a reader.

Records in a layout that `parser` does not know are first written again by protobuf, which knows them all. Work and
memory follow the features that each record has, however many names there are.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Counts, Indices, Mask, pack, ranges, starts
from tfx_balance.errors import BalanceError
from tfx_balance.records import wire
from tfx_balance.records.lists import Lists, reduce_runs
from tfx_balance.records.parser import ExampleParser, FeatureEntries, WrongTypeError
from tfx_balance.records.slices import Slices, offsets_of
from tfx_balance.records.values import (
    NUMPY_TYPES,
    SEQUENCES,
    Seen,
    ValueType,
    check_feature_count,
    mixed_types,
)

TYPES: dict[pa.DataType, ValueType] = {
    pa.int64(): "int64",
    pa.float32(): "float32",
    pa.large_binary(): "string",
}

# The arrays for a group of this many lists stay in the processor's cache.
_LISTS_IN_A_GROUP = 1 << 15

_Result = TypeVar("_Result")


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
    """All features of some records."""

    num_rows: int
    groups: list[FeatureGroup]

    @functools.cached_property
    def by_name(self) -> dict[tuple[str, bool], tuple[FeatureGroup, int]]:
        """By a name and whether it is a feature list's: its group, and its number there."""
        return {(name, g.in_sequence): (g, i) for g in self.groups for i, name in enumerate(g.names)}


# A table gives a RecordBatch, with a column of large lists, or of type null, for each feature.
Batch: TypeAlias = Decoded | pa.RecordBatch


def decode_values(records: pa.LargeBinaryArray, source: str) -> Decoded:
    """`source` names the records in a message."""
    try:
        groups = _in_any_layout(_all_groups, Slices.padded(records))
    except WrongTypeError as error:
        raise mixed_types(
            f"in {source}, feature {error.name!r} holds {error.expected} in some and {error.found} in others"
        ) from None
    except wire.IrregularError:
        raise not_examples(f"{source} holds records that are not tf.Example") from None
    # TFX's own decoder cuts a name short at a NUL, so no later component could read the feature.
    if odd := [name for group in groups for name in group.names if "\0" in name]:
        raise BalanceError(f"{source} has a feature whose name holds a NUL character: {odd[0]!r}. Rename it.")
    return Decoded(len(records), groups)


def decode(records: Sequence[bytes], source: str) -> pa.RecordBatch:
    """The records as TFDV takes them: a column for each feature, and a struct of the feature lists."""
    decoded = decode_values(pa.array(records, pa.large_binary()), source)
    columns: dict[str, pa.Array] = {}
    sequences: dict[str, pa.Array] = {}
    for (name, in_sequence), (group, i) in sorted(decoded.by_name.items(), key=lambda item: item[0]):
        feature = group.features(i, i + 1)
        column = feature.lists
        if feature.rows is not None:
            which = np.full(len(records), -1)
            which[feature.rows] = np.arange(len(column))
            column = column.take(pa.array(which, mask=which < 0))
        (sequences if in_sequence else columns)[name] = column
    if sequences:
        columns[SEQUENCES] = pa.StructArray.from_arrays(list(sequences.values()), list(sequences))
    if not columns:
        return pa.RecordBatch.from_struct_array(pa.array([{}] * len(records), pa.struct([])))
    return pa.RecordBatch.from_pydict(columns)


def not_examples(fault: str) -> BalanceError:
    return BalanceError(
        f"{fault}. ClassBalancer reads tf.Example and SequenceExample: convert them in ExampleGen or Transform."
    )


def _in_any_layout(read: Callable[[Slices], _Result], records: Slices) -> _Result:
    """Reads the records as they are or, if that fails, as protobuf writes them."""
    try:
        return read(records)
    except wire.IrregularError:
        pass
    # Protobuf takes a while to load, and most records never need it.
    from tfx_balance.records.example_message import written_again

    if None in (regular := list(map(written_again, records.to_objects()))):
        raise wire.IrregularError
    return read(Slices.padded(pa.array(regular, pa.large_binary())))


def _all_groups(records: Slices) -> list[FeatureGroup]:
    groups: list[FeatureGroup] = []
    for find in (ExampleParser.features, ExampleParser.feature_lists):
        parser = ExampleParser(None)
        if len((entries := find(parser, records)).record):
            groups += _grouped(entries, parser, len(records))
    return groups


def _grouped(entries: FeatureEntries, parser: ExampleParser, records: int) -> Iterator[FeatureGroup]:
    """Sorts the entries by feature, and reads the values of several features of one type at a time."""
    try:
        names, types = [name.decode() for name in parser.numbers], parser.types()
    except UnicodeDecodeError:
        raise wire.IrregularError from None
    order, sizes = _by_feature(entries.feature, entries.record, len(names)), np.bincount(entries.feature)
    first_entry = starts(sizes)
    first_step = None if entries.steps is None else starts(entries.steps)
    for value_type in dict.fromkeys(types):
        alike = np.flatnonzero([each == value_type for each in types])
        for members in (alike[some] for some in pack(sizes[alike], _LISTS_IN_A_GROUP)):
            own = order.take(ranges(first_entry[members], sizes[members]))
            if entries.steps is None or first_step is None:
                lists = _arrow_lists(entries, own, value_type)
            else:
                steps = entries.steps[own]
                lists = _nested(steps, _arrow_lists(entries, ranges(first_step[own], steps), value_type))
            rows = None if len(own) == len(members) * records else entries.record.take(own)
            yield FeatureGroup(
                [names[i] for i in members], sizes[members], rows, lists, first_step is not None
            )


def _by_feature(feature: Indices, record: Indices, features: int) -> Indices:
    """The order of the entries by feature and then by record. Protobuf decides where a record has a name twice."""
    # Keys of one or two bytes are sorted in linear time.
    keys = feature.astype(np.min_scalar_type(features))
    order = np.argsort(keys, kind="stable")
    keys, record = keys.take(order), record.take(order)
    wire.require((keys[1:] != keys[:-1]) | (record[1:] != record[:-1]))
    return order


def _arrow_lists(entries: FeatureEntries, which: Indices, value_type: ValueType | None) -> pa.Array:
    if value_type is None:
        return pa.nulls(len(which))
    if value_type == "string":
        counts, strings = wire.repeated(entries.values.take(which))
        return _nested(counts, strings.to_arrow(), entries.has_kind.take(which))
    lists = _numpy_lists(entries.values.take(which), value_type)
    return _nested(lists.counts, pa.array(lists.values), entries.has_kind.take(which))


def _nested(counts: Counts, values: pa.Array, valid: Mask | None = None) -> pa.LargeListArray:
    validity = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(np.append(0, counts.cumsum()))]
    return pa.Array.from_buffers(pa.large_list(values.type), len(counts), buffers, children=[values])


def _numpy_lists(values: Slices, value_type: ValueType) -> Lists:
    if value_type == "string":
        counts, strings = wire.repeated(values)
        return Lists(strings.to_objects(), counts)
    return wire.floats(values) if value_type == "float32" else wire.integers(values)


def groups_of(batch: Batch) -> list[FeatureGroup]:
    if isinstance(batch, Decoded):
        return batch.groups
    sizes = np.array([batch.num_rows])
    return [
        FeatureGroup([name], sizes, None, column, in_sequence)
        for name, column, in_sequence in columns_of(batch)
    ]


def columns_of(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array, bool]]:
    """Each feature's name and column, and whether it is a feature list."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_struct(column.type):
            for field, steps in zip(column.type, column.flatten(), strict=True):
                yield field.name, steps, True
        else:
            yield name, column, False


def unpack(lists: pa.Array) -> tuple[Counts, pa.Array]:
    """The length of each list, and all their values."""
    if pa.types.is_null(lists.type):
        return np.zeros(len(lists), np.int64), pa.array([], pa.int64())
    offsets = offsets_of(lists)
    return offsets[1:] - offsets[:-1], lists.values.slice(offsets[0], offsets[-1] - offsets[0])


def values_of(batch: Batch, name: str, in_sequence: bool = False) -> tuple[Counts, pa.Array]:
    """How many values of a feature each record has, or how many steps of a feature list, and all of those."""
    if not isinstance(batch, Decoded):
        place = batch.schema.get_field_index(name)
        return unpack(batch.column(place) if place >= 0 else pa.nulls(batch.num_rows))
    if (name, in_sequence) not in batch.by_name:
        return unpack(pa.nulls(batch.num_rows))
    group, i = batch.by_name[name, in_sequence]
    feature = group.features(i, i + 1)
    lengths, values = unpack(feature.lists)
    return feature.sum_by_record(lengths, batch.num_rows), values


def steps_of(batch: Decoded, name: str, value_type: ValueType) -> tuple[Counts, Lists]:
    """How many steps of a feature list each record has, and the values of all those steps."""
    steps, lists = values_of(batch, name, in_sequence=True)
    counts, values = unpack(lists if len(lists) else pa.nulls(0))
    if len(values) and TYPES[values.type] != value_type:
        raise _misfit(name, value_type, TYPES[values.type])
    return steps, Lists(values.to_numpy(zero_copy_only=False).astype(NUMPY_TYPES[value_type]), counts)


def see_features(batch: Batch, labelled: Mask) -> Iterator[tuple[str, Seen]]:
    """An empty list has a type too, which must agree with the others, or no parser would read them together."""
    for group in groups_of(batch):
        lengths, values = unpack(group.lists)
        lists = values if group.in_sequence and not pa.types.is_null(group.lists.type) else group.lists
        value_type = None if pa.types.is_null(lists.type) else TYPES[lists.type.value_type]
        bits = [64] * len(group.names)
        if values.type == pa.int64():
            by_name = reduce_runs(np.add, lengths, group.sizes)
            widest = reduce_runs(np.maximum, values.to_numpy().view(np.uint64), by_name)
            bits = [each.bit_length() for each in widest.tolist()]
        counted = (np.tile(labelled, len(group.names)) if group.rows is None else labelled[group.rows]) & (
            lengths > 0
        )
        present = reduce_runs(np.add, counted.astype(np.int64), group.sizes)
        least, most = (
            reduce_runs(end, lengths[counted], present).tolist() for end in (np.minimum, np.maximum)
        )
        for i, (name, records) in enumerate(zip(group.names, present.tolist(), strict=True)):
            yield name, Seen(value_type, records, least[i], most[i], group.in_sequence, bits[i])


def add_seen(features: dict[str, Seen], name: str, new: Seen) -> None:
    old = features.setdefault(name, new)
    if old is new:
        check_feature_count(len(features))
        return
    if old.in_sequence != new.in_sequence:
        raise BalanceError(
            f"{name!r} is both a feature of the context and a feature list. Rename one of them."
        )
    if old.type and new.type and old.type != new.type:
        raise mixed_types(f"feature {name!r} holds {old.type} in some and {new.type} in others")
    least = min(old.least, new.least) if old.present and new.present else old.least + new.least
    most, bits = max(old.most, new.most), max(old.bits, new.bits)
    features[name] = Seen(old.type or new.type, old.present + new.present, least, most, old.in_sequence, bits)


class SparseLists(NamedTuple):
    """The lists that are not empty, in the order of the records, with the record and the column of each."""

    record: Indices
    column: Indices
    lists: Lists


class Decoder:
    """Reads chosen features of tf.Examples, or of the context of SequenceExamples. Threads may share it.

    Features are asked for in sets of one type, since each set is read in one go.

    Args:
        dense: Sets that give one list for each record and feature, record by record. No name may be in two.
        sparse: Sets that give `SparseLists`, whose columns are numbered as the set's names are.
    """

    def __init__(
        self, types: Mapping[str, ValueType], dense: Sequence[Sequence[str]], sparse: Sequence[Sequence[str]]
    ) -> None:
        numbers = {name: i for i, name in enumerate(dict.fromkeys(itertools.chain(*dense, *sparse)))}
        self._parser, self._lock = ExampleParser({name: types[name] for name in numbers}), threading.Lock()
        self._width = sum(map(len, dense))
        self._dense = [(types[each[0]], slice(numbers[each[0]], numbers[each[-1]] + 1)) for each in dense]
        self._sparse: list[tuple[ValueType, Indices]] = []
        for each in sparse:
            column_of = np.full(len(numbers) + 1, -1)
            column_of[[numbers[name] for name in each]] = np.arange(len(each))
            self._sparse.append((types[each[0]], column_of))

    def decode(self, records: Slices) -> tuple[list[Lists], list[SparseLists]]:
        if not self._dense and not self._sparse:
            return [], []
        try:
            return _in_any_layout(self._decode, records)
        except WrongTypeError as error:
            raise _misfit(error.name, error.expected, error.found) from None
        except wire.IrregularError:
            raise not_examples("The artifact holds records that are not tf.Example") from None

    def _decode(self, records: Slices) -> tuple[list[Lists], list[SparseLists]]:
        with self._lock:
            entries = self._parser.features(records)
        # A matrix of records by dense features, with one more column that takes all other entries.
        begin, end = np.zeros((2, len(records), self._width + 1), np.int64)
        position = entries.record * (self._width + 1) + np.minimum(entries.feature, self._width)
        begin.ravel()[position], end.ravel()[position] = entries.values.begin, entries.values.end
        dense = [
            _numpy_lists(Slices(records.data, begin[:, own].ravel(), end[:, own].ravel()), value_type)
            for value_type, own in self._dense
        ]
        return dense, [_sparse_lists(entries, *each) for each in self._sparse]


def _sparse_lists(entries: FeatureEntries, value_type: ValueType, column_of: Indices) -> SparseLists:
    column = column_of.take(entries.feature)
    own = (column >= 0).nonzero()[0]
    _by_feature(column.take(own), entries.record.take(own), len(column_of))
    own = own[entries.values.begin.take(own) < entries.values.end.take(own)]
    return SparseLists(
        entries.record.take(own), column.take(own), _numpy_lists(entries.values.take(own), value_type)
    )


def _misfit(name: str, expected: ValueType, found: ValueType) -> BalanceError:
    return BalanceError(
        f"The records do not fit the feature spec: {name!r} holds {found}, and not {expected}. "
        "ClassSummary.spec() gives one that fits."
    )
