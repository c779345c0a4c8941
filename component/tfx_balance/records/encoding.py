"""Serialises columns of lists as tf.Example records, with no Python work for each row.

On the wire, a feature is a prefix followed by its values, and the prefix depends only on the feature's name and on
how many bytes the values take. So prefixes are made once for each length that occurs, and Arrow joins the parts.
The column `n` = [[5], [300], None] has these:

    values     prefix                                  bytes of the values
    [5]        0a 0a  0a 01 'n'  12 05  1a 03  0a 01   05
    [300]      0a 0b  0a 01 'n'  12 06  1a 04  0a 02   ac 02
    None       0a 05  0a 01 'n'  12 00
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance.arrays import Array, Counts
from tfx_balance.records.columns import as_lists
from tfx_balance.records.slices import from_offsets, offsets_of

# The field of tf.train.Feature that holds each type.
_FIELDS = {pa.large_binary(): 1, pa.float32(): 2, pa.int64(): 3}

# In place of a length.
_MISSING = -1


class _FixedWidth(NamedTuple):
    """A part of the same length in every record: one prefix, and the bytes of the values as (rows, length)."""

    prefix: bytes
    values: Array


# Some of the bytes of each record.
_Part: TypeAlias = _FixedWidth | pa.Array


def encode(batch: pa.RecordBatch) -> pa.LargeBinaryArray:
    """One record for each row, with its features in order of name.

    The columns are such as `as_lists` takes. A null becomes a feature of no kind, as in CsvExampleGen, for which a
    parser gives its default.
    """
    return _join(_features_field(batch, keep_nulls=True))


def append(records: pa.LargeBinaryArray, batch: pa.RecordBatch) -> pa.LargeBinaryArray:
    """Each record's own bytes, and then the features of its row. A null adds nothing.

    These are a second `features` field, or `context` in a SequenceExample, which parsers merge with the first.
    """
    if not len(records) or not batch.num_columns:
        return records
    return _join([records, *_features_field(batch, keep_nulls=False)])


def _features_field(batch: pa.RecordBatch, keep_nulls: bool) -> list[_Part]:
    columns = sorted(zip(batch.schema.names, batch.columns, strict=True), key=lambda column: column[0])
    parts = [part for name, column in columns for part in _feature(name.encode(), column, keep_nulls)]
    sizes = np.zeros(batch.num_rows, np.int64)
    sizes += sum(len(part.prefix) + part.values.shape[1] for part in parts if isinstance(part, _FixedWidth))
    for part in parts:
        if not isinstance(part, _FixedWidth):
            sizes += np.diff(offsets_of(part))
    return [*_prefixed(sizes, functools.partial(_opening, 1), None), *parts]


def _feature(name: bytes, column: pa.Array, keep_nulls: bool) -> list[_Part]:
    def prefix(length: int) -> bytes:
        if length == _MISSING:
            return _prefix(name, None, 0) if keep_nulls else b""
        return _prefix(name, _FIELDS[column.type.value_type], length)

    column = as_lists(column)
    if pa.types.is_null(column.type):
        return [_FixedWidth(prefix(_MISSING), np.empty((len(column), 0), np.uint8))]
    offsets = offsets_of(column)
    ends, data = _wire_values(column.values[offsets[0] : offsets[-1]], offsets - offsets[0])
    lengths = np.diff(ends)
    if column.null_count:
        lengths[column.is_null().to_numpy(zero_copy_only=False)] = _MISSING
    return _prefixed(lengths, prefix, from_offsets(ends, data))


def _wire_values(values: pa.Array, offsets: Counts) -> tuple[Counts, Array]:
    """The values as they are on the wire, and `offsets` counted in those bytes."""
    if values.type == pa.float32() or not len(values):
        return 4 * offsets, values.to_numpy(zero_copy_only=False).astype("<f4", copy=False).view(np.uint8)
    if values.type == pa.int64():
        each = _varints(values.to_numpy())
    else:
        each = _join(_prefixed(np.diff(offsets_of(values)), functools.partial(_opening, 1), values))
    return offsets_of(each)[offsets], np.frombuffer(each.buffers()[2], np.uint8)


def _varints(numbers: Array) -> pa.Array:
    """Seven bits to a byte, lowest first. The top bit of a byte says that another follows."""
    low, high = int(numbers.min()), int(numbers.max())
    if low >= 0 and high < 0x80:
        return from_offsets(np.arange(len(numbers) + 1), numbers.astype(np.uint8))
    if high - low < len(numbers) // 2:
        return _varints(low + np.arange(high - low + 1)).take(numbers - low)
    rest = numbers.view(np.uint64)
    width = len(_varint(int(rest.max())))
    padded = np.empty((len(rest), width), np.uint8)
    lengths = np.ones(len(rest), np.uint8)
    for place in range(width):
        byte, rest = rest.astype(np.uint8), rest >> np.uint64(7)
        more = (rest != 0).view(np.uint8)
        padded[:, place] = byte | more << 7
        lengths += more
    # Each row is cut into a number and its padding, and only the numbers are taken.
    cuts = np.repeat(np.arange(len(rest) + 1) * width, 2)[:-1]
    cuts[1::2] += lengths
    return from_offsets(cuts, padded.ravel()).take(np.arange(0, 2 * len(rest), 2))


def _prefixed(lengths: Counts, prefix: Callable[[int], bytes], values: pa.Array | None) -> list[_Part]:
    """The parts that put `prefix(lengths[i])` before each value."""
    if (length := int(lengths[0])) == lengths.min() == lengths.max():
        data = np.empty(0, np.uint8)
        if values is not None and length > 0:
            data = np.frombuffer(values.buffers()[2], np.uint8, len(values) * length, offsets_of(values)[0])
        return [_FixedWidth(prefix(length), data.reshape(len(lengths), -1))]
    distinct = pa.array(lengths).dictionary_encode()
    prefixes = pa.array(map(prefix, distinct.dictionary.to_numpy().tolist()), pa.large_binary())
    return [prefixes.take(distinct.indices), *([] if values is None else [values])]


def _join(parts: list[_Part]) -> pa.Array:
    arrays = list(_merge_fixed(parts))
    if len(arrays) == 1:
        return arrays[0]
    return pc.binary_join_element_wise(*arrays, pa.scalar(b"", pa.large_binary()))


def _merge_fixed(parts: list[_Part]) -> Iterator[pa.Array]:
    """Neighbours of fixed width are filled into one matrix, which costs far less than joining them."""
    for fixed, neighbours in itertools.groupby(parts, lambda part: isinstance(part, _FixedWidth)):
        run = list(neighbours)
        if not fixed:
            yield from run
            continue
        template = b"".join(prefix + bytes(values.shape[1]) for prefix, values in run)
        matrix = np.tile(np.frombuffer(template, np.uint8), (len(run[0].values), 1))
        end = 0
        for prefix, values in run:
            width = values.shape[1]
            end += len(prefix) + width
            if width:
                whole = f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"
                matrix[:, end - width : end].view(whole)[:] = values.view(whole)
        yield from_offsets(np.arange(len(matrix) + 1) * len(template), matrix.ravel())


def _prefix(name: bytes, field: int | None, length: int) -> bytes:
    """All of an entry of `Features.feature` but its last `length` bytes, which are the values."""
    prefix = b""
    if field:
        # Numbers are packed into one field, whereas each string has brought its own.
        prefix = _opening(1, length) if length and field != _FIELDS[pa.large_binary()] else b""
        prefix = _opening(field, len(prefix) + length) + prefix
    prefix = _opening(1, len(name)) + name + _opening(2, len(prefix) + length) + prefix
    return _opening(1, len(prefix) + length) + prefix


@functools.lru_cache(maxsize=1 << 14)
def _opening(field: int, length: int) -> bytes:
    """What comes before the `length` bytes of a field."""
    return bytes([field << 3 | 2]) + _varint(length)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
