"""Tables whose columns have types already, from pandas, Arrow or Parquet: the feature that each column becomes."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables.table_chunks import (
    FLOAT,
    INTEGER,
    LARGEST_EXACT_FLOAT,
    LARGEST_FLOAT,
    TEXT,
    lists,
    without_nan,
)
from tfx_balance.inputs.tables.table_options import TableOptions

# What pandas calls an index that has no name.
_ROW_NUMBERS = re.compile(r"__index_level_\d+__")


class TypedTable(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def schema(self) -> pa.Schema: ...

    def largest(self, column: str) -> float:
        """A bound on the size of the column's numbers that costs no reading. Infinity if there is none."""

    def read(self, column: str) -> Iterable[pa.Array]:
        """One column, some rows at a time."""


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The type of each feature's values. It is chosen over all tables at once, so that they agree."""

    types: dict[str, pa.DataType]
    options: TableOptions

    @classmethod
    def choose(cls, tables: Sequence[TypedTable], options: TableOptions) -> "Conversion":
        found: dict[str, list[tuple[TypedTable, pa.DataType]]] = {}
        for table in tables:
            fields = list(_columns(table.schema.empty_table()))
            if twice := [name for name, times in Counter(name for name, _ in fields).items() if times > 1]:
                raise BalanceError(f"{table.name} has the column {labels.listed(twice)} twice. Rename one.")
            options.check_names([name for name, _ in fields], table.name)
            for name, column in fields:
                found.setdefault(name, []).append((table, column.type))
        return cls({name: _feature_type(name, each, options) for name, each in found.items()}, options)

    def apply(self, batch: pa.RecordBatch, source: str) -> pa.RecordBatch:
        """Returns the rows as `table_chunks.chunks_of` takes them."""
        columns = dict(_columns(pa.Table.from_batches([batch])))
        converted = [self._column(name, column.chunk(0), source) for name, column in columns.items()]
        return pa.RecordBatch.from_arrays(converted, list(columns))

    def _column(self, name: str, column: pa.Array, source: str) -> pa.Array:
        column = _plain(column)
        if _is_string(column.type) and self.options.holds_lists(name):
            column = self.options.split(column)
        if not _is_list(column.type):
            return self.options.renamed(name, self._values(name, column, source))
        values = self.options.renamed(name, self._values(name, _plain(column.flatten()), source))
        if values.null_count and values.type == FLOAT:
            values = values.fill_null(np.nan)
        elif values.null_count:
            raise BalanceError(
                f"{source}: a list in column {name!r} has a missing item, which a record cannot hold. "
                "Fill it in, or remove it from the list."
            )
        present = column.is_valid().to_numpy(zero_copy_only=False)
        return lists(pc.list_value_length(column).fill_null(0).to_numpy(), values, pa.array(present))

    def _values(self, name: str, values: pa.Array, source: str) -> pa.Array:
        kind = self.types[name]
        if pa.types.is_null(values.type):
            return pa.nulls(len(values), kind)
        if kind == TEXT:
            return _as_text(without_nan(values))
        if values.type == kind:
            return values
        if kind == FLOAT:
            return _as_floats(name, values.cast(pa.float64(), safe=False), source)
        return without_nan(values).cast(INTEGER, safe=False)


def _columns(table: pa.Table) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """The field `bytes` of a struct `image` is the column `image.bytes`."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not _ROW_NUMBERS.fullmatch(name):
            yield name, column


def _feature_type(
    name: str, found: list[tuple[TypedTable, pa.DataType]], options: TableOptions
) -> pa.DataType:
    kinds = {_natural_type(name, kind, table.name): table for table, kind in found}
    kinds.pop(pa.null(), None)
    if options.holds_lists(name) and all(_is_string(_plain_type(kind)) for _, kind in found):
        split = (
            options.split(_plain(cells)) for table, _ in found for cells in table.read(name) if len(cells)
        )
        most = (pc.max(pc.list_value_length(items)).as_py() for items in split)
        options.check_separator(name, next((count for count in most if count > 1), 1))
    if name in options.text_columns or set(kinds) <= {TEXT}:
        return TEXT
    if TEXT in kinds:
        text = kinds.pop(TEXT)
        raise BalanceError(
            f"Column {name!r} holds text in {text.name}, and numbers in {kinds.popitem()[1].name}. "
            "Give it one type, or name it in text_columns."
        )
    if set(kinds) == {INTEGER} and all(_value_type(kind) != pa.uint64() for _, kind in found):
        return INTEGER
    if set(kinds) == {FLOAT} and all(
        _value_type(kind) in (pa.float16(), FLOAT) or table.largest(name) <= LARGEST_EXACT_FLOAT
        for table, kind in found
    ):
        return FLOAT
    return _type_by_values(name, [table for table, _ in found], has_integers=INTEGER in kinds)


def _type_by_values(name: str, tables: list[TypedTable], has_integers: bool) -> pa.DataType:
    """Whole numbers that float32 would change stay whole. pandas makes floats of any ids that have a gap."""
    largest, exact = 0.0, True
    for table in tables:
        for column in table.read(name):
            values = _plain(column.flatten() if _is_list(column.type) else column)
            exact &= not pa.types.is_floating(values.type)
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            gaps = np.isnan(numbers)
            numbers = numbers[~gaps]
            if (numbers != np.rint(numbers)).any() or (_is_list(column.type) and gaps.any()):
                return FLOAT
            largest = max(largest, np.abs(numbers).max(initial=0))
    if largest >= 2**63:
        return TEXT if exact else FLOAT
    return INTEGER if has_integers or largest > LARGEST_EXACT_FLOAT else FLOAT


def _natural_type(name: str, column_type: pa.DataType, source: str) -> pa.DataType:
    kind, types = _value_type(column_type), pa.types
    if types.is_null(kind):
        return kind
    if types.is_integer(kind) or types.is_boolean(kind):
        return INTEGER
    if types.is_floating(kind) or types.is_decimal(kind):
        return FLOAT
    if (
        _is_string(kind)
        or _is_binary(kind)
        or types.is_timestamp(kind)
        or types.is_date(kind)
        or types.is_time(kind)
    ):
        return TEXT
    raise BalanceError(
        f"{source}: column {name!r} has the type {column_type}, which a record cannot hold. "
        "Turn it into numbers, text or flat lists of these, or leave it out."
    )


def _as_text(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_timestamp(kind):
        # Without its zone a time is in UTC. Zeros after the point go, so that the unit makes no difference.
        values = values.cast(pa.timestamp(kind.unit)).cast(pa.string())
        if kind.unit != "s":
            values = pc.ascii_rtrim(pc.ascii_rtrim(values, "0"), ".")
        if kind.tz:
            values = pc.binary_join_element_wise(values, "Z", "")
    elif pa.types.is_decimal(kind):
        values = pa.array(
            [None if value is None else str(value) for value in values.to_pylist()], pa.string()
        )
    elif not (_is_string(kind) or _is_binary(kind)):
        values = values.cast(pa.string())
    return values.cast(TEXT)


def _as_floats(name: str, doubles: pa.Array, source: str) -> pa.Array:
    floats = doubles.cast(FLOAT, safe=False)
    if pc.any(infinite := pc.is_inf(floats)).as_py():
        lost = doubles.filter(pc.and_(infinite, pc.is_finite(doubles)))
        if len(lost):
            raise BalanceError(
                f"{source}: column {name!r} holds {lost[0].as_py():g}, and float32 ends at {LARGEST_FLOAT:.1e}. "
                "Scale the column, or name it in text_columns."
            )
    return floats


def _plain(values: pa.Array) -> pa.Array:
    """Undoes the ways of storing values on which Arrow cannot compute."""
    if isinstance(values, pa.ExtensionArray):
        return _plain(values.storage)
    if pa.types.is_dictionary(values.type):
        return _plain(values.dictionary_decode())
    if pa.types.is_float16(values.type):
        return pa.array(values.to_numpy(zero_copy_only=False).astype(np.float32), from_pandas=True)
    return values


def _plain_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _value_type(kind: pa.DataType) -> pa.DataType:
    if getattr(kind, "extension_name", "").startswith(("arrow.", "datasets.")):
        kind = kind.storage_type
    return _plain_type(kind.value_type if _is_list(kind) else kind)


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_string(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_binary(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)
    )


def column_of(batch: pa.RecordBatch | pa.Table, name: str) -> list[pa.Array]:
    """The pieces of one column, which may be a field of a struct."""
    table = batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch])
    return list((table[name] if name in table.column_names else dict(_columns(table))[name]).chunks)
