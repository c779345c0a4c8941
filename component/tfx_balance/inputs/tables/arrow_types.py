"""Arrow's many types, reduced to the numbers and the text that a record can hold."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance.arrays import Counts, Indices
from tfx_balance.inputs.tables.chunks import FLOAT, INTEGER, TEXT, without_nan
from tfx_balance.records.columns import nested
from tfx_balance.records.slices import reduce_runs

_TICKS_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


# Arrow can write the dates of the years -32,767 to 32,767.
_CALENDAR_DAYS = range(-12_687_428, 11_248_738)

# By the id of a type and some families, whether it is in one. A wide table asks this thousands of times a chunk.
_IS_IN: dict[tuple[int, tuple[str, ...]], bool] = {}


def _is(kind: pa.DataType, *families: str) -> bool:
    """Tests with `pa.types.is_<family>`. Older releases of Arrow lack some types, and their tests."""
    if (key := (kind.id, families)) not in _IS_IN:
        tests = (getattr(pa.types, f"is_{family}", None) for family in families)
        _IS_IN[key] = any(test(kind) for test in tests if test)
    return _IS_IN[key]


def is_list(kind: pa.DataType) -> bool:
    return _is(kind, "list", "large_list", "fixed_size_list", "list_view", "large_list_view")


def is_string(kind: pa.DataType) -> bool:
    return _is(plain_type(kind), "string", "large_string", "string_view")


def is_simple(kind: pa.DataType) -> bool:
    """Whether its `id` says all about the type."""
    return _is(
        kind, "null", "boolean", "integer", "floating", "string", "large_string", "binary", "large_binary"
    )


def _is_bytes(kind: pa.DataType) -> bool:
    return is_string(kind) or _is(kind, "binary", "large_binary", "fixed_size_binary", "binary_view")


def plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if _is(kind, "dictionary", "run_end_encoded") else kind


def value_type(kind: pa.DataType) -> pa.DataType:
    """The type of a column's values, or of the items if they are lists."""
    kind = plain_type(kind)
    return plain_type(kind.value_type) if is_list(kind) else kind


def source_type(kind: pa.DataType) -> str:
    """A word for a type that decides how a record spells the values, or how exact they are. Otherwise "plain".

    A timestamp becomes the text "2024-03-31 00:00:00", where its own CSV file may say "2024-03-31". So a column whose
    source type has changed may no longer match an earlier run's, or another split's.
    """
    kind = value_type(kind)
    if _is(kind, "timestamp"):
        return "timestamp with a zone" if kind.tz else "timestamp"
    if _is(kind, "decimal") and not kind.scale:
        return "plain"
    special = ("date", "time", "duration", "boolean", "decimal", "float32")
    return next((name for name in special if _is(kind, name)), "plain")


def feature_type(kind: pa.DataType) -> pa.DataType | None:
    """INTEGER, FLOAT, TEXT or null, by a column's type alone. None if no record can hold such values."""
    kind = value_type(kind)
    if _is(kind, "null"):
        return kind
    if _is(kind, "integer", "boolean"):
        return INTEGER
    if _is(kind, "floating", "decimal", "duration"):
        return FLOAT
    return TEXT if _is_bytes(kind) or _is(kind, "timestamp", "date", "time") else None


def plain(values: pa.Array) -> pa.Array:
    """Undoes the ways of storing values on which Arrow cannot compute. A duration becomes its seconds."""
    kind = values.type
    if _is(kind, "int64", "float32", "float64"):
        return values
    if isinstance(values, pa.ExtensionArray):
        return plain(values.storage)
    if _is(kind, "dictionary"):
        return plain(values.dictionary).take(values.indices)
    if _is(kind, "run_end_encoded"):
        return plain(pc.run_end_decode(values))
    if _is(kind, "string_view", "binary_view"):
        return values.cast(pa.large_string() if is_string(kind) else TEXT)
    if _is(kind, "float16"):
        return pa.array(values.to_numpy(zero_copy_only=False).astype(np.float32), from_pandas=True)
    if _is(kind, "duration"):
        return pc.divide(values.view(INTEGER).cast(pa.float64(), safe=False), _TICKS_IN_A_SECOND[kind.unit])
    return values


def as_doubles(values: pa.Array) -> pa.Array:
    """Takes `plain` numbers. Arrow 10 casts decimals inexactly, so they go by way of their digits."""
    if _is(values.type, "float64"):
        return values
    return (as_text(values) if _is(values.type, "decimal") else values).cast(pa.float64(), safe=False)


def as_integers(values: pa.Array) -> pa.Array:
    """Takes `plain` numbers that are whole, and fit."""
    if _is(values.type, "decimal"):
        return pa.array([value if value is None else int(value) for value in values.to_pylist()], INTEGER)
    return without_nan(values).cast(INTEGER, safe=False)


def as_text(values: pa.Array) -> pa.Array:
    """Takes any `plain` values that are no lists."""
    kind = values.type
    if _is(kind, "timestamp"):
        # Without its zone a time is in UTC. Zeros after the point go, so that the unit makes no difference.
        values = values.cast(pa.timestamp(kind.unit)).cast(pa.string())
        if kind.unit != "s":
            values = pc.ascii_rtrim(pc.ascii_rtrim(values, "0"), ".")
        if kind.tz:
            values = pc.binary_join_element_wise(values, "Z", "")
    elif _is(kind, "decimal"):
        values = pa.array([None if each is None else f"{each:f}" for each in values.to_pylist()], pa.string())
    elif not _is_bytes(kind):
        values = without_nan(values).cast(pa.string())
    return values.cast(TEXT)


def is_in_calendar(values: pa.Array) -> bool:
    """Whether `as_text` can spell all of these `plain` values. Only a date or a timestamp can be too far away."""
    kind = values.type
    if not _is(kind, "timestamp", "date") or values.null_count == len(values):
        return True
    per_day = 1 if _is(kind, "date32") else 86_400 * _TICKS_IN_A_SECOND[getattr(kind, "unit", "ms")]
    ends = pc.min_max(values.view(pa.int32() if _is(kind, "date32") else INTEGER)).as_py()
    return all(end // per_day in _CALENDAR_DAYS for end in ends.values())


def as_content(values: pa.Array) -> pa.Array:
    """Text for values of any type, which is equal where they are, whatever type their batch has."""

    def normal(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: normal(each) for name, each in sorted(value.items()) if each is not None}
        if isinstance(value, list | tuple):
            return list(map(normal, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return pa.array([each if each is None else repr(normal(each)) for each in values.to_pylist()], TEXT)


def as_exact(values: pa.Array) -> pa.Array:
    """Takes `plain` values, and gives int64, float64 or text, whichever loses nothing of their type."""
    if _is(values.type, "floating"):
        return without_nan(values.cast(pa.float64()))
    if _is(values.type, "integer", "boolean") and values.type != pa.uint64():
        return values.cast(INTEGER)
    return as_text(values)


def table_bytes(table: pa.Table | pa.RecordBatch) -> int:
    """Roughly the bytes of the `plain` values. Those of a category or a view can be far more than it stores.

    A number counts as 8 bytes, which it takes as a feature however small its type.
    """
    others = [i for i, kind in enumerate(table.schema.types) if not _is(kind, "primitive", "null")]
    arrays = (each for column in map(table.column, others) for each in getattr(column, "chunks", [column]))
    return int(8 * table.num_rows * (table.num_columns - len(others)) + sum(map(_decoded_bytes, arrays)))


def _decoded_bytes(values: pa.Array) -> int:
    if _is(values.type, "string", "large_string", "binary", "large_binary"):
        return int(values.nbytes) if len(values) else 0
    return int(np.sum(np.broadcast_to(row_bytes(values), len(values))))


def row_bytes(values: pa.Array) -> Counts | int:
    """Roughly the bytes of each `plain` value, or one number if all have the same."""
    kind = values.type
    if not len(values):
        return 0
    if isinstance(values, pa.ExtensionArray):
        return row_bytes(values.storage)
    if _is(kind, "struct"):
        return sum(map(row_bytes, values.flatten()))
    if is_list(kind):
        lengths, items = _numbers(pc.list_value_length(values)), row_bytes(values.flatten())
        return 8 + (lengths * items if isinstance(items, int) else reduce_runs(np.add, items, lengths))
    if _is(kind, "dictionary") and _is_bytes(kind.value_type):
        return 8 + _numbers(pc.binary_length(plain(values.dictionary)).take(values.indices))
    if _is(kind, "string_view", "binary_view"):
        # Each view has 16 bytes, and the first 4 are the length.
        views = np.frombuffer(values.buffers()[1], np.uint32, 4 * len(values), 16 * values.offset)
        return 8 + views[::4] * _numbers(values.is_valid())
    if _is(kind, "string", "large_string", "binary", "large_binary"):
        return 8 + _numbers(pc.binary_length(values))
    return int(values.nbytes) // len(values)


def _numbers(values: pa.Array) -> Counts:
    return np.asarray(values.cast(INTEGER).fill_null(0))


def take(batch: pa.RecordBatch, rows: Indices) -> pa.RecordBatch:
    # Arrow cannot take from string views or run-end encoded columns, and Arrow 10 loses the values of intervals.
    if "month_day_nano" not in str(pa.struct(batch.schema)):
        with contextlib.suppress(pa.ArrowNotImplementedError):
            return batch.take(rows)
    if batch.num_columns > 1:
        columns = [take(pa.record_batch([each], [""]), rows)[0] for each in batch.columns]
    else:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        columns = [pa.concat_arrays([batch[0].slice(run[0], len(run)) for run in runs])]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def check_names(kind: pa.DataType) -> None:
    """Raises `UnicodeError` if damage has left the name of a field that is no text."""
    for field in kind if _is(kind, "struct") else [kind.value_field] if is_list(kind) else ():
        field.name.encode()
        check_names(field.type)


def flat_columns(field: pa.Field, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """The features of one column: the field `bytes` of a struct `image` is `image.bytes`."""
    if (field.metadata or isinstance(column, pa.ExtensionArray)) and (
        text := _pandas_text(field, column)
    ) is not None:
        yield field.name, text
    elif _is(column.type, "struct"):
        for inner, values in zip(column.type, column.flatten(), strict=True):
            yield from flat_columns(inner.with_name(f"{field.name}.{inner.name}"), values)
    else:
        yield field.name, column


def _pandas_text(field: pa.Field, column: pa.Array) -> pa.Array | None:
    """The periods or intervals of pandas as it prints them, or None for any other column.

    Where pandas has not told Arrow of these types, a file gives their storage, and their name in the metadata.
    """
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", metadata.get(b"ARROW:extension:name", b"").decode("latin-1"))
    if name not in ("pandas.period", "pandas.interval"):
        return None
    import pandas as pd

    if isinstance(column, pa.ExtensionArray):
        details, column = json.loads(field.type.__arrow_ext_serialize__()), column.storage
    else:
        details = json.loads(metadata[b"ARROW:extension:metadata"])

    def text(value: Any) -> str:
        if name == "pandas.period":
            return str(pd.Period(ordinal=value, freq=details["freq"]))
        # pandas takes only its own types of times as the ends.
        return str(pd.Interval(*pd.Index([value["left"], value["right"]]).tolist(), details["closed"]))

    return pa.array([None if value is None else text(value) for value in column.to_pylist()], pa.string())


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type that is likeliest to hold the values of both, or None if they are of different kinds."""
    if one == other or _is(other, "null"):
        return one
    if _is(one, "null"):
        return other

    def both(*families: str) -> bool:
        return _is(one, *families) and _is(other, *families)

    if both("dictionary") and (one.value_type, one.ordered) == (other.value_type, other.ordered):
        return with_room(one)
    one, other = plain_type(one), plain_type(other)
    if is_list(one) and is_list(other):
        items = common_type(one.value_type, other.value_type)
        return None if items is None else pa.large_list(items)
    if both("struct"):
        fields = {field.name: field.type for field in one}
        fields |= {each.name: common_type(fields.get(each.name, each.type), each.type) for each in other}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    if both("integer", "floating"):
        kind = pa.from_numpy_dtype(np.promote_types(one.to_pandas_dtype(), other.to_pandas_dtype()))
        # NumPy would make floats of int64 and uint64.
        return pa.uint64() if both("integer") and _is(kind, "floating") else kind
    if both("integer", "decimal"):
        return pa.decimal128(38, max(getattr(kind, "scale", 0) for kind in (one, other)))
    if both("duration") or (both("timestamp") and one.tz == other.tz):
        return max(one, other, key=lambda kind: _TICKS_IN_A_SECOND[kind.unit])
    if _is_bytes(one) and _is_bytes(other):
        return pa.large_string() if is_string(one) and is_string(other) else TEXT
    return one if one == other else None


def with_room(kind: pa.DataType) -> pa.DataType:
    """pandas numbers up to 127 categories in one byte, which is too little for those of several tables."""
    is_narrow = _is(kind, "dictionary") and kind.index_type.bit_width < 32
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if is_narrow else kind


def cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """`kind` is a `common_type` of the values' own and another. Raises `ArrowInvalid` if a value would change."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if _is(kind, "dictionary"):
        indices = values.indices.cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(indices, values.dictionary, ordered=kind.ordered)
    values = values if _is(values.type, "duration") else plain(values)
    if is_list(kind):
        present = values.is_valid().to_numpy(zero_copy_only=False)
        return nested(
            _numbers(pc.list_value_length(values)), cast(values.flatten(), kind.value_type), present
        )
    if _is(kind, "struct"):
        own = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
        fields = [cast(own.get(field.name, pa.nulls(len(values))), field.type) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=values.is_null())
    return values.cast(kind)
