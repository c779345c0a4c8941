"""Records as Arrow columns, and what those say of the features."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Counts, Mask
from tfx_balance.errors import BalanceError
from tfx_balance.records import wire
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices, offsets_of
from tfx_balance.records.values import SEQUENCES, Seen, ValueType, mixed_types

TYPES: dict[pa.DataType, ValueType] = {
    pa.int64(): "int64",
    pa.float32(): "float32",
    pa.large_binary(): "string",
}

_SHOWING_RECORDS = 32
_LEAST_FEATURE_BYTES = 4


def decode(records: Sequence[bytes], source: str) -> pa.RecordBatch:
    """One column of lists for each feature. A tf.Example parses as a SequenceExample that has only a context."""
    # Tables need no decoder, and it takes a while to load.
    from tfx_bsl.coders import sequence_example_coder

    try:
        batch = sequence_example_coder.SequenceExamplesToRecordBatchDecoder(SEQUENCES).DecodeBatch(records)
    except (RuntimeError, UnicodeDecodeError) as error:
        if "wrong type" in str(error):
            raise mixed_types(f"in {source}, {str(error).partition(': ')[2]}") from None
        raise not_examples(f"{source} holds records that are not tf.Example") from None
    _check_names(batch, records, source)
    return batch


def decode_values(records: pa.LargeBinaryArray, source: str) -> pa.RecordBatch:
    """As `decode`, except that a missing feature may come as an empty list.

    It is several times as fast where the first few records show all features, as they do in most data.
    """
    first = decode(records[:_SHOWING_RECORDS].to_pylist(), source)
    offsets = offsets_of(records)
    is_dense = first.num_columns * len(records) * _LEAST_FEATURE_BYTES <= offsets[-1] - offsets[0]
    if len(records) <= _SHOWING_RECORDS:
        return first
    if is_dense and first.num_columns and SEQUENCES not in first.schema.names:
        types = {
            name: None if pa.types.is_null(column.type) else TYPES[column.type.value_type]
            for name, column, _ in columns_of(first)
        }
        with contextlib.suppress(wire.IrregularError):
            parsed = _parser(tuple(sorted(types.items()))).parse(Slices.padded(records))
            columns = [_column(parsed[name]) if types[name] else pa.nulls(len(records)) for name in types]
            return pa.RecordBatch.from_arrays(columns, list(types))
    return decode(records.to_numpy(zero_copy_only=False).tolist(), source)


@functools.lru_cache(maxsize=1)
def _parser(types: tuple[tuple[str, ValueType | None], ...]) -> wire.Parser:
    """A parser gets faster as it comes to know the records."""
    return wire.Parser(dict(types), whole=True, copy_strings=Slices.to_arrow)


def _column(lists: Lists) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(np.append(0, lists.counts.cumsum()), lists.values)


def _check_names(batch: pa.RecordBatch, records: Sequence[bytes], source: str) -> None:
    """The decoder cuts a name short at a NUL. Such a name is in no record as a whole key, with its length."""
    for name, column, _ in columns_of(batch):
        key = name.encode()
        key = bytes([0x0A, len(key)]) + key if len(key) < 128 else key
        if column.null_count < len(column):
            first = column.is_valid().index(True).as_py() if column.null_count else 0
            if key not in records[first]:
                raise BalanceError(
                    f"{source} has a feature whose name holds a NUL character after {name!r}. Rename it."
                )


def not_examples(fault: str) -> BalanceError:
    return BalanceError(
        f"{fault}. ClassBalancer reads tf.Example and SequenceExample: convert them in ExampleGen or Transform."
    )


def columns_of(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array, bool]]:
    """Each feature's name and column, and whether it is a feature list."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_struct(column.type):
            for field, steps in zip(column.type, column.flatten(), strict=True):
                yield field.name, steps, True
        else:
            yield name, column, False


def unpack(column: pa.Array) -> tuple[Counts, pa.Array]:
    """The length of each list, and all their values."""
    if pa.types.is_null(column.type):
        return np.zeros(len(column), np.int64), pa.array([], pa.int64())
    offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)
    return offsets[1:] - offsets[:-1], column.values.slice(offsets[0], offsets[-1] - offsets[0])


def values_of(batch: pa.RecordBatch, name: str) -> tuple[Counts, pa.Array]:
    place = batch.schema.get_field_index(name)
    return unpack(batch.column(place) if place >= 0 else pa.nulls(batch.num_rows))


def see_features(batch: pa.RecordBatch, labelled: Mask) -> Iterator[tuple[str, Seen]]:
    """An empty list has a type too, which must agree with the others, or no parser would read them together."""
    for name, column, in_sequence in columns_of(batch):
        lengths, values = unpack(column)
        lists = values if in_sequence and not pa.types.is_null(column.type) else column
        lengths = lengths[labelled & (lengths > 0)]
        least, most = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        value_type = None if pa.types.is_null(lists.type) else TYPES[lists.type.value_type]
        bits = 64
        if values.type == pa.int64():
            bits = int(values.to_numpy().view(np.uint64).max(initial=0)).bit_length()
        yield name, Seen(value_type, len(lengths), least, most, in_sequence, bits)


def add_seen(features: dict[str, Seen], name: str, new: Seen) -> None:
    old = features.setdefault(name, new)
    if old is new:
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
