"""Arrow's many types, reduced to the numbers and the text that a record can hold."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance.inputs.tables.chunks import FLOAT, INTEGER, TEXT, without_nan

_TICKS_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _is(kind: pa.DataType, *families: str) -> bool:
    """Tests with `pa.types.is_<family>`. Older releases of Arrow lack some types, and their tests."""
    return any(test(kind) for family in families if (test := getattr(pa.types, f"is_{family}", None)))


def is_list(kind: pa.DataType) -> bool:
    return _is(kind, "list", "large_list", "fixed_size_list", "list_view", "large_list_view")


def is_string(kind: pa.DataType) -> bool:
    return _is(plain_type(kind), "string", "large_string", "string_view")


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


def as_exact(values: pa.Array) -> pa.Array:
    """Takes `plain` values, and gives int64, float64 or text, whichever loses nothing of their type."""
    if _is(values.type, "floating"):
        return without_nan(values.cast(pa.float64()))
    if _is(values.type, "integer", "boolean") and values.type != pa.uint64():
        return values.cast(INTEGER)
    return as_text(values)


def table_bytes(table: pa.Table) -> int:
    """Some versions of Arrow cannot give the `nbytes` of a view."""
    return sum(decoded_bytes(chunk) for column in table.columns for chunk in column.chunks)


def decoded_bytes(values: pa.Array) -> int:
    """Roughly the bytes of the `plain` values. Those of a category or a view can be far more than it stores."""
    kind = values.type
    if not len(values):
        return 0
    if isinstance(values, pa.ExtensionArray):
        return decoded_bytes(values.storage)
    if _is(kind, "struct"):
        return sum(map(decoded_bytes, values.flatten()))
    if is_list(kind):
        return 8 * len(values) + decoded_bytes(values.flatten())
    if _is(kind, "dictionary") and _is_bytes(kind.value_type):
        lengths = pc.binary_length(plain(values.dictionary)).take(values.indices)
        return 8 * len(values) + (pc.sum(lengths).as_py() or 0)
    if _is(kind, "string_view", "binary_view"):
        # Each view has 16 bytes, and the first 4 are the length.
        views = np.frombuffer(values.buffers()[1], np.uint32, 4 * len(values), 16 * values.offset)
        return 8 * len(values) + int(views[::4][values.is_valid().to_numpy(zero_copy_only=False)].sum())
    return int(values.nbytes)


def flat_columns(field: pa.Field, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """The features of one column: the field `bytes` of a struct `image` is `image.bytes`."""
    if (text := _pandas_text(field, column)) is not None:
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
        return str(pd.Interval(value["left"], value["right"], details["closed"]))

    return pa.array([None if value is None else text(value) for value in column.to_pylist()], pa.string())


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """A type that holds the values of both, or None."""
    if one == other or _is(other, "null"):
        return one
    if _is(one, "null"):
        return other
    one, other = plain_type(one), plain_type(other)
    if is_list(one) and is_list(other):
        items = common_type(one.value_type, other.value_type)
        return None if items is None else pa.large_list(items)
    if all(_is(kind, "integer", "floating") for kind in (one, other)):
        return pa.from_numpy_dtype(np.promote_types(one.to_pandas_dtype(), other.to_pandas_dtype()))
    if _is(one, "timestamp") and _is(other, "timestamp") and one.tz == other.tz:
        return max(one, other, key=lambda kind: _TICKS_IN_A_SECOND[kind.unit])
    if any(map(is_string, (one, other))) and not any(_is(kind, "nested") for kind in (one, other)):
        return pa.large_string()
    return one if one == other else None


def cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """`kind` is the values' own type, or a `common_type` of that and another."""
    if values.type == kind:
        return values
    return pa.nulls(len(values), kind) if _is(values.type, "null") else plain(values).cast(kind, safe=False)
