"""From serialised records to their values: all features for the writer, and chosen ones for a reader.

Records in a layout that `parser` does not know are first written again by protobuf, which knows them all. Work and
memory follow the features that each record has, however many names there are.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Counts, Floats, Indices, pack, ranges, starts
from tfx_balance.errors import BalanceError
from tfx_balance.records.columns import LISTS_IN_A_GROUP, TYPES, Decoded, FeatureGroup, nested, unpack
from tfx_balance.records.parser import (
    ExampleParser,
    FeatureEntries,
    IrregularError,
    WrongTypeError,
    floats,
    integers,
    repeated,
    require,
)
from tfx_balance.records.slices import Lists, Slices, Values, at_every_byte, from_offsets
from tfx_balance.records.values import (
    NUMPY_TYPES,
    SEQUENCES,
    ValueType,
    mixed_types,
)

_Result = TypeVar("_Result")


def decode_values(records: pa.LargeBinaryArray, source: str) -> Decoded:
    """`source` names the records in a message."""
    try:
        groups, is_usual = _in_any_layout(_all_groups, Slices.padded(records))
    except WrongTypeError as error:
        raise mixed_types(
            f"in {source}, feature {error.name!r} holds {error.expected} in some and {error.found} in others"
        ) from None
    except IrregularError:
        raise not_examples(f"{source} holds records that are not tf.Example") from None
    # TFX's own decoder cuts a name short at a NUL, so no later component could read the feature.
    if odd := [name for group in groups for name in group.names if "\0" in name]:
        raise BalanceError(f"{source} has a feature whose name holds a NUL character: {odd[0]!r}. Rename it.")
    return Decoded(len(records), groups, is_usual)


def decode(records: Sequence[bytes], source: str) -> pa.RecordBatch:
    """The records as TFDV takes them: a column for each feature, and a struct of the feature lists."""
    decoded = decode_values(pa.array(records, pa.large_binary()), source)
    columns: dict[str, pa.Array] = {}
    sequences: dict[str, pa.Array] = {}
    for name, in_sequence in sorted(decoded.by_name):
        (sequences if in_sequence else columns)[name] = decoded.column(name, in_sequence)
    if sequences:
        columns[SEQUENCES] = pa.StructArray.from_arrays(list(sequences.values()), list(sequences))
    if not columns:
        return pa.RecordBatch.from_struct_array(pa.array([{}] * len(records), pa.struct([])))
    return pa.RecordBatch.from_pydict(columns)


def with_floats(records: pa.LargeBinaryArray, name: str, values: Floats) -> pa.LargeBinaryArray:
    """The records with new values of a feature of which each has one float."""

    def overwrite(copied: Slices) -> pa.LargeBinaryArray:
        entries = ExampleParser({name: "float32"}).features(copied)
        own = np.flatnonzero((entries.feature == 0) & (entries.values.end - entries.values.begin == 4))
        at_every_byte(copied.data, "<f4")[entries.values.begin[own]] = values[entries.record[own]]
        return from_offsets(np.append(0, copied.end), copied.data)

    return _in_any_layout(overwrite, Slices.padded(records))[0]


def not_examples(fault: str) -> BalanceError:
    return BalanceError(
        f"{fault}. ClassBalancer reads tf.Example and SequenceExample: convert them in ExampleGen or Transform."
    )


def _in_any_layout(read: Callable[[Slices], _Result], records: Slices) -> tuple[_Result, bool]:
    """Reads the records as they are or, if that fails, as protobuf writes them. Also says whether the first worked."""
    try:
        return read(records), True
    except IrregularError:
        pass
    # Protobuf takes a while to load, and most records never need it.
    from tfx_balance.records.example_message import written_again

    if None in (regular := list(map(written_again, records.to_objects()))):
        raise IrregularError
    return read(Slices.padded(pa.array(regular, pa.large_binary()))), False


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
        raise IrregularError from None
    order, sizes = _by_feature(entries.feature, entries.record, len(names)), np.bincount(entries.feature)
    first_entry = starts(sizes)
    first_step = None if entries.steps is None else starts(entries.steps)
    for value_type in dict.fromkeys(types):
        alike = np.flatnonzero([each == value_type for each in types])
        for members in (alike[some] for some in pack(sizes[alike], LISTS_IN_A_GROUP)):
            own = order.take(ranges(first_entry[members], sizes[members]))
            if entries.steps is None or first_step is None:
                lists = _arrow_lists(entries, own, value_type)
            else:
                steps = entries.steps[own]
                lists = nested(steps, _arrow_lists(entries, ranges(first_step[own], steps), value_type))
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
    require((keys[1:] != keys[:-1]) | (record[1:] != record[:-1]))
    return order


def _arrow_lists(entries: FeatureEntries, which: Indices, value_type: ValueType | None) -> pa.Array:
    if value_type is None:
        return pa.nulls(len(which))
    lists = _lists(entries.values.take(which), value_type, Slices.to_arrow)
    values = lists.values if value_type == "string" else pa.array(lists.values)
    return nested(lists.counts, values, entries.has_kind.take(which))


def _lists(values: Slices, value_type: ValueType, as_strings: Callable[[Slices], Values]) -> Lists:
    if value_type == "string":
        counts, strings = repeated(values)
        return Lists(as_strings(strings), counts)
    return floats(values) if value_type == "float32" else integers(values)


def columns_of(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array, bool]]:
    """Each feature's name and column, and whether it is a feature list."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_struct(column.type):
            for field, steps in zip(column.type, column.flatten(), strict=True):
                yield field.name, steps, True
        else:
            yield name, column, False


def steps_of(batch: Decoded, name: str, value_type: ValueType) -> tuple[Counts, Lists]:
    """How many steps of a feature list each record has, and the values of all those steps."""
    steps, lists = batch.values(name, in_sequence=True)
    counts, values = unpack(lists if len(lists) else pa.nulls(0))
    if len(values) and TYPES[values.type] != value_type:
        raise _misfit(name, value_type, TYPES[values.type])
    return steps, Lists(values.to_numpy(zero_copy_only=False).astype(NUMPY_TYPES[value_type]), counts)


class SparseLists(NamedTuple):
    """The lists that are not empty, in the order of the records, with the record and the column of each."""

    record: Indices
    column: Indices
    lists: Lists


class Decoder:
    """Reads chosen features of tf.Examples, or of the context of SequenceExamples. Threads may share it.

    Features are asked for in sets of one type, since each set is read in one go.

    Args:
        dense: Sets that give one list for each record and feature, record by record. No name may be in two. Their
            strings are `bytes` objects.
        sparse: Sets that give `SparseLists`, whose columns are numbered as the set's names are. Their strings stay
            in Arrow, where a short one takes a fifth of the room.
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
            column_of = np.full(len(numbers) + 1, -1, np.int32)
            column_of[[numbers[name] for name in each]] = np.arange(len(each))
            self._sparse.append((types[each[0]], column_of))
        self._is_sparse = np.any([column_of >= 0 for _, column_of in self._sparse], axis=0)

    def decode(self, records: Slices) -> tuple[list[Lists], list[SparseLists]]:
        if not self._dense and not self._sparse:
            return [], []
        try:
            return _in_any_layout(self._decode, records)[0]
        except WrongTypeError as error:
            raise _misfit(error.name, error.expected, error.found) from None
        except IrregularError:
            raise not_examples("The artifact holds records that are not tf.Example") from None

    def _decode(self, records: Slices) -> tuple[list[Lists], list[SparseLists]]:
        with self._lock:
            entries = self._parser.features(records)
        return self._dense_lists(entries, len(records)), self._sparse_lists(entries)

    def _dense_lists(self, entries: FeatureEntries, records: int) -> list[Lists]:
        if not self._dense:
            return []
        # A matrix of records by dense features, with one more column that takes all other entries.
        begin, end = np.zeros((2, records, self._width + 1), np.int64)
        position = entries.record * (self._width + 1) + np.minimum(entries.feature, self._width)
        begin.ravel()[position], end.ravel()[position] = entries.values.begin, entries.values.end
        return [
            _lists(
                Slices(entries.values.data, begin[:, own].ravel(), end[:, own].ravel()),
                kind,
                Slices.to_objects,
            )
            for kind, own in self._dense
        ]

    def _sparse_lists(self, entries: FeatureEntries) -> list[SparseLists]:
        if not self._sparse:
            return []
        wanted, found = self._is_sparse.take(entries.feature), []
        own = slice(None) if wanted.all() else wanted.nonzero()[0]
        _by_feature(entries.feature[own], entries.record[own], len(self._is_sparse))
        filled = (wanted & (entries.values.begin < entries.values.end)).nonzero()[0]
        feature = entries.feature.take(filled)
        for value_type, column_of in self._sparse:
            column = column_of.take(feature)
            members = (column >= 0).nonzero()[0]
            which = filled.take(members)
            lists = _lists(entries.values.take(which), value_type, Slices.to_arrow)
            found.append(SparseLists(entries.record.take(which), column.take(members), lists))
        return found


def _misfit(name: str, expected: ValueType, found: ValueType) -> BalanceError:
    return BalanceError(
        f"The records do not fit the feature spec: {name!r} holds {found}, and not {expected}. "
        "ClassSummary.spec() gives one that fits."
    )
