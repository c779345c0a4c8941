"""Tables whose columns have types already, such as Parquet files and frames: the feature that each column becomes."""

import abc
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import arrow_types, chunks, pandas_metadata
from tfx_balance.inputs.tables.arrow_types import is_list, is_string, plain
from tfx_balance.inputs.tables.chunks import FLOAT, INTEGER, LARGEST_EXACT_FLOAT, LARGEST_FLOAT, TEXT, Spilled
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.records.columns import nested


@dataclasses.dataclass(frozen=True)
class Rows(abc.ABC):
    """Some rows of a typed table, which one worker reads. The schema is serialised, as some types do not pickle."""

    name: str
    size: int
    serialised_schema: bytes

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.serialised_schema))

    def largest(self, column: str) -> float:
        """A bound on the size of a column's floats that costs no reading. Infinity if there is none."""
        return math.inf

    @abc.abstractmethod
    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns, in this order, some megabytes at a time."""


@dataclasses.dataclass(frozen=True)
class SpilledRows(Rows):
    """One batch of a frame or of a JSON Lines file."""

    spilled: Spilled

    @classmethod
    def of(cls, batch: pa.RecordBatch, name: str, folder: str | None) -> "SpilledRows":
        size = chunks.record_bytes(batch, arrow_types.decoded_bytes)
        return cls(name, size, batch.schema.serialize().to_pybytes(), Spilled.of(batch, folder))

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        batch = self.spilled.load()
        schema = pa.schema([batch.schema.field(name) for name in columns])
        yield pa.RecordBatch.from_arrays([batch[name] for name in columns], schema=schema)


def _small_batches(rows: Rows, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Cuts the batches until each is small even when its categories are spelt out."""
    most = 4 * chunks.chunk_bytes(len(columns))
    for whole in rows.read(columns):
        waiting = [whole]
        while waiting:
            batch = waiting.pop()
            if batch.num_rows > 1 and sum(map(arrow_types.decoded_bytes, batch.columns)) > most:
                waiting += [batch.slice(batch.num_rows // 2), batch.slice(0, batch.num_rows // 2)]
            elif batch.num_rows:
                yield batch


def _flat(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    fields = zip(batch.schema, batch.columns, strict=True)
    return dict(each for field, column in fields for each in arrow_types.flat_columns(field, column))


@dataclasses.dataclass(frozen=True)
class TypedPart:
    """`types` has the type of each feature's values, and `columns` the columns that hold those features.

    `for_deriving` has the excluded columns that `derive_fn` may read, each with INTEGER, float64 or TEXT.
    """

    rows: Rows
    columns: list[str]
    types: dict[str, pa.DataType]
    for_deriving: dict[str, pa.DataType]
    rules: ColumnRules

    @property
    def name(self) -> str:
        return self.rows.name

    @property
    def size(self) -> int:
        return self.rows.size

    @property
    def schema(self) -> pa.Schema:
        fields = [field for field in self.rows.schema if field.name not in self.rules.options.exclude_columns]
        return pa.schema(fields, self.rows.schema.metadata)

    def batches(self) -> Iterator[pa.RecordBatch]:
        return _small_batches(self.rows, self.schema.names)

    def chunks(self) -> Iterator[chunks.TableChunk]:
        for batch in _small_batches(self.rows, self.columns):
            flat = _flat(batch)
            columns = {name: plain(each) for name, each in flat.items() if name in self.types}
            features = {name: self._feature(name, column) for name, column in columns.items()}
            exact = {name: self._exact(name, column) for name, column in columns.items()}
            for name, kind in self.for_deriving.items():
                values = plain(flat[name]) if name in flat else pa.nulls(batch.num_rows)
                read = arrow_types.as_text if kind == TEXT else arrow_types.as_doubles
                exact[name] = values.cast(INTEGER, safe=False) if kind == INTEGER else read(values)
            yield from chunks.chunks_of(
                self.rules.with_joined_label(features, self.name),
                {name: column for name, column in exact.items() if column is not None},
                self.name,
            )

    def _feature(self, name: str, column: pa.Array) -> pa.Array:
        if is_string(column.type) and self.rules.holds_lists(name):
            column = self.rules.split(column)
        if not is_list(column.type):
            return self.rules.renamed(name, _converted(name, column, self.types[name], self.name))
        items = _converted(name, plain(column.flatten()), self.types[name], self.name)
        items = self.rules.renamed(name, items)
        if items.null_count and items.type == FLOAT:
            items = items.fill_null(np.nan)
        elif items.null_count:
            raise BalanceError(
                f"{self.name}: a list in column {name!r} has a missing item, which a record cannot hold. "
                "Fill it in, or remove it from the list."
            )
        present = column.is_valid().to_numpy(zero_copy_only=False)
        return nested(pc.list_value_length(column).fill_null(0).to_numpy(), items, present)

    def _exact(self, name: str, column: pa.Array) -> pa.Array | None:
        if name not in self.rules.keys:
            is_float = (
                self.types[name] == FLOAT and not is_list(column.type) and not self.rules.is_renamed(name)
            )
            if is_float and self.rules.derives and name not in self.rules.options.label_columns:
                return chunks.without_nan(arrow_types.as_doubles(column))
            return None
        if is_list(column.type):
            # ExampleGen's Parquet files have a list for every value. The writer refuses a key that has several.
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            if lengths.max() > 1:
                return None
            column = plain(column.flatten()).take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))
        return arrow_types.as_exact(column)


def _converted(name: str, values: pa.Array, kind: pa.DataType, source: str) -> pa.Array:
    if values.type == kind:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind)
    if kind != FLOAT:
        return arrow_types.as_text(values) if kind == TEXT else arrow_types.as_integers(values)
    doubles = arrow_types.as_doubles(values)
    floats = doubles.cast(FLOAT, safe=False)
    if pc.any(infinite := pc.is_inf(floats)).as_py():
        lost = doubles.filter(pc.and_(infinite, pc.is_finite(doubles)))
        if len(lost):
            raise BalanceError(
                f"{source}: column {name!r} holds {lost[0].as_py():g}, and float32 ends at {LARGEST_FLOAT:.1e}. "
                f"Scale the column, or name it in {arg('text_columns')}."
            )
    return floats


class _Origin(NamedTuple):
    """Where some values of a feature lie, and their type there."""

    rows: Rows
    column: str
    type: pa.DataType

    def values(self, name: str) -> Iterator[pa.Array]:
        return (plain(_flat(batch)[name]) for batch in _small_batches(self.rows, [self.column]))


class TypedTables:
    """Chooses the type of each feature over all rows at once, so that files and splits agree."""

    def __init__(self, every: Sequence[Rows], rules: ColumnRules) -> None:
        self._rules = rules
        self._origins: dict[str, list[_Origin]] = {}
        self._columns: dict[int, list[str]] = {}
        names: set[str] = set()
        schema, features = None, list[tuple[str, str, pa.DataType]]()
        for rows in every:
            if rows.serialised_schema != schema:
                schema, features = rows.serialised_schema, _features(rows, rules, names)
            self._columns[id(rows)] = list(dict.fromkeys(column for _, column, _ in features))
            for name, column, kind in features:
                self._origins.setdefault(name, []).append(_Origin(rows, column, kind))
        rules.check_columns(names, every[0].name)
        self._for_deriving: dict[str, pa.DataType] = {}
        for name in rules.options.exclude_columns if rules.derives else ():
            if origins := self._origins.pop(name, None):
                kinds = {arrow_types.feature_type(origin.type) for origin in origins}
                is_whole = kinds == {INTEGER} and all(origin.type != pa.uint64() for origin in origins)
                self._for_deriving[name] = TEXT if TEXT in kinds else INTEGER if is_whole else pa.float64()
        self._types = {name: self._choose(name, origins) for name, origins in self._origins.items()}

    def part(self, rows: Rows) -> TypedPart:
        return TypedPart(rows, self._columns[id(rows)], self._types, self._for_deriving, self._rules)

    def old_labels(self) -> set[str]:
        """The keys of `rename_labels` that some row has."""
        rules, name, found = self._rules, self._rules.label_key, set[str]()
        for origin in self._origins.get(name, ()):
            for column in origin.values(name):
                if is_string(column.type) and rules.holds_lists(name):
                    column = rules.split(column)
                found |= rules.old_labels_in(
                    _converted(name, _items(column), self._types[name], origin.rows.name)
                )
                if len(found) == len(rules.options.rename_labels or ()):
                    return found
        return found

    def _choose(self, name: str, origins: list[_Origin]) -> pa.DataType:
        rules, preferred = self._rules, self._rules.preferred_type(name)
        kinds = {arrow_types.feature_type(origin.type): origin.rows.name for origin in origins}
        kinds.pop(pa.null(), None)
        if rules.holds_lists(name) and all(is_string(origin.type) for origin in origins):
            split = (rules.split(cells) for origin in origins for cells in origin.values(name))
            most = (pc.max(pc.list_value_length(items)).as_py() for items in split)
            rules.check_separator(name, next((count for count in most if count > 1), 1))
        if preferred is TEXT or set(kinds) <= {TEXT}:
            return TEXT
        if TEXT in kinds:
            text = kinds.pop(TEXT)
            raise BalanceError(
                f"Column {name!r} holds text in {text}, and numbers in {kinds.popitem()[1]}. "
                f"Give it one type, or name it in {arg('text_columns')}."
            )
        if preferred is FLOAT:
            return FLOAT
        stored = [arrow_types.value_type(origin.type) for origin in origins]
        if set(kinds) == {INTEGER} and pa.uint64() not in stored:
            return INTEGER
        wants_integers = INTEGER in kinds or preferred is INTEGER or name == rules.id_key
        if not wants_integers and all(
            kind in (pa.float16(), FLOAT) or origin.rows.largest(name) <= LARGEST_EXACT_FLOAT
            for origin, kind in zip(origins, stored, strict=True)
        ):
            return FLOAT
        # pandas makes floats of any ids that have a gap, so whole numbers that float32 would change stay whole.
        largest = _largest_whole_number(name, origins)
        if largest is not None and largest < 2**63:
            return INTEGER if wants_integers or largest > LARGEST_EXACT_FLOAT else FLOAT
        has_every_digit = largest is not None and not any(map(pa.types.is_floating, stored))
        return TEXT if has_every_digit or name == rules.id_key else FLOAT


def _items(column: pa.Array) -> pa.Array:
    return plain(column.flatten()) if is_list(column.type) else column


def _largest_whole_number(name: str, origins: list[_Origin]) -> float | None:
    """The largest size of a feature's numbers, or None unless int64 would keep their fractions and gaps."""
    largest = 0.0
    for column in (column for origin in origins for column in origin.values(name)):
        numbers = arrow_types.as_doubles(_items(column)).to_numpy(zero_copy_only=False)
        gaps = np.isnan(numbers)
        numbers = numbers[~gaps]
        if (numbers != np.rint(numbers)).any() or (is_list(column.type) and gaps.any()):
            return None
        largest = max(largest, np.abs(numbers).max(initial=0))
    return largest


def _features(rows: Rows, rules: ColumnRules, names: set[str]) -> list[tuple[str, str, pa.DataType]]:
    """The name, the column and the type of each feature. Adds every name that an option may use to `names`."""
    excluded = set(rules.options.exclude_columns)
    if rules.derives:
        # `derive_fn` may read an excluded column that has one plain value in each row.
        excluded -= {
            field.name
            for field in rows.schema
            if arrow_types.feature_type(field.type) is not None
            and not is_list(arrow_types.plain_type(field.type))
        }
    left_out = excluded | (pandas_metadata.index_columns(rows.schema) - rules.named)
    names.update(rows.schema.names)
    found = []
    for field in (field for field in rows.schema if field.name not in left_out):
        try:
            flat = list(arrow_types.flat_columns(field, pa.nulls(0, field.type)))
        except ImportError:
            raise _unusable(rows, field.name, "a type that only pandas can read", "Install pandas") from None
        names.update(name for name, _ in flat)
        found += [(name, field.name, column.type) for name, column in flat if name not in left_out]
    for listed in (rows.schema.names, [name for name, _, _ in found]):
        if twice := [name for name, times in Counter(listed).items() if times > 1]:
            raise BalanceError(f"{rows.name} has the column {labels.listed(twice)} twice. Rename one.")
    for name, _, kind in found:
        if arrow_types.feature_type(kind) is None:
            fault = f"the type {kind}, which a record cannot hold"
            raise _unusable(rows, name, fault, "Turn it into numbers, text or flat lists of these")
    return found


def _unusable(rows: Rows, name: str, fault: str, way_out: str) -> BalanceError:
    return BalanceError(
        f"{rows.name}: column {name!r} has {fault}. {way_out}, or name it in {arg('exclude_columns')}."
    )
