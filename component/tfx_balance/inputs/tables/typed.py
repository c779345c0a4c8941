"""The one set of rules for all tables. Each kind gives `Rows` of Arrow columns, and these become features here."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.arrays import pack
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import arrow_types, chunks, pandas_metadata
from tfx_balance.inputs.tables.arrow_types import is_list, is_string, plain
from tfx_balance.inputs.tables.chunks import (
    FLOAT,
    INTEGER,
    LARGEST_EXACT_FLOAT,
    LARGEST_FLOAT,
    TEXT,
    TableChunk,
)
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.rows import WRITTEN, JoinedRows, Rows, in_small_batches
from tfx_balance.records.columns import Stack, nested, stacked
from tfx_balance.records.values import check_feature_count

# Files share a part up to about this size, and this number.
_SMALL_BYTES = 1 << 20
_MOST_JOINED = 128

# In place of the type of a feature that no record could hold, and that only tells rows apart.
_CONTENT = pa.null()

# Where a list only tells rows apart, these stand for a missing item.
_GAPS = {INTEGER: -(2**63), TEXT: b"\0"}


def _flat(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    fields = zip(batch.schema, batch.columns, strict=True)
    return dict(each for field, column in fields for each in arrow_types.flat_columns(field, column))


@dataclasses.dataclass(frozen=True)
class TablePart:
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
        """The table's own columns, without those that `exclude_columns` names."""
        own, excluded = self.rows.own_schema, set(self.rules.options.exclude_columns)
        return pa.schema([field for field in own if field.name not in excluded], own.metadata)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The rows of `chunks`, in the same order, with `schema`."""
        return in_small_batches(self.rows.read_own(self.schema.names))

    def chunks(self) -> Iterator[TableChunk]:
        return map(self.chunk_of, self.sources())

    def sources(self) -> Iterator[pa.RecordBatch]:
        """What each chunk is made from."""
        return in_small_batches(self.rows.read(self.columns))

    def chunk_of(self, batch: pa.RecordBatch) -> TableChunk:
        flat = _flat(batch)
        columns = {name: plain(each) for name, each in flat.items() if name in self.types}
        others = {name: column for name, column in columns.items() if name not in self.rules.named}
        named = {name: self._feature(name, column) for name, column in columns.items() if name not in others}
        features = [
            *map(self._features, stacked(others, self._rule_for)),
            *(Stack([name], each) for name, each in self.rules.with_joined_label(named, self.name).items()),
        ]
        exact = {
            name: self._exact(name, flat.get(WRITTEN + name, column))
            for name, column in columns.items()
            if self.rules.derives or name in self.rules.keys
        }
        for name, kind in self.for_deriving.items():
            values = plain(flat[name]) if name in flat else pa.nulls(batch.num_rows)
            read = arrow_types.as_text if kind == TEXT else arrow_types.as_doubles
            exact[name] = values.cast(INTEGER, safe=False) if kind == INTEGER else read(values)
        exact = {name: column for name, column in exact.items() if column is not None}
        return TableChunk(batch.num_rows, features, exact, self.name)

    def _rule_for(self, name: str, column: pa.Array) -> Hashable:
        """Of the columns that no argument names, those with equal results here become features in the same way."""
        kind = column.type
        return (kind.id, self.types[name].id) if arrow_types.is_simple(kind) else name

    def _features(self, stack: Stack) -> Stack:
        try:
            return Stack(stack.names, self._feature(stack.names[0], stack.values))
        except BalanceError:
            # The error should name the column that is at fault.
            for name, column in stack.columns():
                self._feature(name, column)
            raise

    def _feature(self, name: str, column: pa.Array) -> pa.Array:
        if self.types[name] == _CONTENT:
            return arrow_types.as_content(column)
        if self.rules.holds_lists(name) and is_string(column.type):
            column = self.rules.split(column)
        items = _converted(name, _items(column), self.types[name], self.name, self.rules)
        items = items if self.rows.is_renamed else self.rules.renamed(name, items)
        if not is_list(column.type):
            return items
        if items.null_count and (items.type == FLOAT or self.rules.is_only_content(name)):
            items = items.fill_null(_GAPS.get(items.type, np.nan))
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


def _converted(name: str, values: pa.Array, kind: pa.DataType, source: str, rules: ColumnRules) -> pa.Array:
    if values.type == kind:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind)
    if kind == INTEGER:
        return arrow_types.as_integers(values)
    if kind == TEXT:
        if not arrow_types.is_in_calendar(values) and not rules.is_only_content(name):
            raise BalanceError(
                f"{source}: column {name!r} holds a time that is over 30,000 years away, and has no date. "
                f"Check its unit, or name the column in {arg('exclude_columns')}."
            )
        return arrow_types.as_text(values)
    doubles = arrow_types.as_doubles(values)
    floats = doubles.cast(FLOAT, safe=False)
    if not rules.is_only_content(name) and np.isinf(floats.to_numpy(zero_copy_only=False)).any():
        lost = doubles.filter(pc.and_(pc.is_inf(floats), pc.is_finite(doubles)))
        if len(lost):
            raise BalanceError(
                f"{source}: column {name!r} holds {lost[0].as_py():g}, and float32 ends at {LARGEST_FLOAT:.1e}. "
                f"Scale the column, or name it in {arg('text_columns')}."
            )
    return floats


class _Origin(NamedTuple):
    """The rows of one schema that have a feature, the column that holds it, and its type there."""

    rows: list[Rows]
    column: str
    type: pa.DataType


class Tables:
    """Chooses the type of each feature over all rows at once, so that files and splits agree."""

    def __init__(self, every: Sequence[Rows], rules: ColumnRules) -> None:
        self._rules = rules
        self._origins: dict[str, list[_Origin]] = {}
        self._columns: dict[bytes, list[str]] = {}
        names, alike = set[str](), dict[bytes, list[Rows]]()
        for rows in every:
            alike.setdefault(rows.serialised_schema, []).append(rows)
        for schema, members in alike.items():
            features = _features(members[0], rules, names)
            self._columns[schema] = list(dict.fromkeys(column for _, column, _ in features))
            for name, column, kind in features:
                self._origins.setdefault(name, []).append(_Origin(members, column, kind))
            check_feature_count(len(self._origins) - len(rules.options.exclude_columns))
        rules.check_columns(names, every[0].name)
        self._for_deriving: dict[str, pa.DataType] = {}
        for name in rules.options.exclude_columns if rules.derives else ():
            if origins := self._origins.pop(name, None):
                kinds = {arrow_types.feature_type(origin.type) for origin in origins}
                is_whole = kinds == {INTEGER} and all(origin.type != pa.uint64() for origin in origins)
                self._for_deriving[name] = TEXT if TEXT in kinds else INTEGER if is_whole else pa.float64()
        self._types = {name: self._by_schema(name, origins) for name, origins in self._origins.items()}
        largest = self._largest_whole_numbers([name for name, kind in self._types.items() if kind is None])
        self._types |= {name: self._by_values(name, size) for name, size in largest.items()}

    def parts(self, files: Sequence[Rows]) -> Iterator[TablePart]:
        """Small files that follow each other share a part, if they are alike."""

        def layout(rows: Rows) -> object:
            # pandas notes each file's own number of rows in the metadata.
            is_small = rows.size < _SMALL_BYTES
            return (
                (self._columns[rows.serialised_schema], rows.schema.remove_metadata()) if is_small else None
            )

        for key, neighbours in itertools.groupby(files, layout):
            alike = list(neighbours)
            sizes = [max(rows.size, _SMALL_BYTES // _MOST_JOINED) if key else _SMALL_BYTES for rows in alike]
            for members in map(alike.__getitem__, pack(sizes, _SMALL_BYTES)):
                first, size = members[0], sum(rows.size for rows in members)
                name = f"One of the files from {first.name} to {members[-1].name}"
                yield self.part(
                    JoinedRows(name, size, first.serialised_schema, {}, members) if members[1:] else first
                )

    def part(self, rows: Rows) -> TablePart:
        return TablePart(
            rows, self._columns[rows.serialised_schema], self._types, self._for_deriving, self._rules
        )

    def old_labels(self) -> set[str]:
        """The keys of `rename_labels` that some row has, among those that are yet to be renamed."""
        rules, name, found = self._rules, self._rules.label_key, set[str]()
        for rows, column in self._values(name, lambda rows: not rows.is_renamed):
            if is_string(column.type) and rules.holds_lists(name):
                column = rules.split(column)
            found |= rules.old_labels_in(
                _converted(name, _items(column), self._types[name], rows.name, rules)
            )
            if len(found) == len(rules.options.rename_labels or ()):
                break
        return found

    def _values(self, name: str, wanted: Callable[[Rows], bool] = bool) -> Iterator[tuple[Rows, pa.Array]]:
        for origin in self._origins.get(name, ()):
            for rows in filter(wanted, origin.rows):
                yield from (
                    (rows, plain(_flat(each)[name])) for each in in_small_batches(rows.read([origin.column]))
                )

    def _by_schema(self, name: str, origins: list[_Origin]) -> pa.DataType | None:
        """The type of a feature, or None if that depends on the sizes of its numbers."""
        rules, preferred = self._rules, self._rules.preferred_type(name)
        kinds = {arrow_types.feature_type(origin.type): origin.rows[0].name for origin in origins}
        kinds.pop(pa.null(), None)
        if rules.holds_lists(name) and all(is_string(origin.type) for origin in origins):
            most = (
                pc.max(pc.list_value_length(rules.split(cells))).as_py() for _, cells in self._values(name)
            )
            rules.check_separator(name, next((count for count in most if count > 1), 1))
        if None in kinds:
            return _CONTENT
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
        bounds = (
            rows.bounds.get(name, math.inf)
            for origin, kind in zip(origins, stored, strict=True)
            if kind not in (pa.float16(), FLOAT)
            for rows in origin.rows
        )
        is_small = all(bound <= LARGEST_EXACT_FLOAT for bound in bounds)
        return FLOAT if is_small and not self._wants_integers(name) else None

    def _wants_integers(self, name: str) -> bool:
        kinds = [arrow_types.feature_type(origin.type) for origin in self._origins[name]]
        return INTEGER in kinds or self._rules.preferred_type(name) is INTEGER or name == self._rules.id_key

    def _by_values(self, name: str, largest: float | None) -> pa.DataType:
        # pandas makes floats of any ids that have a gap, so whole numbers that float32 would change stay whole.
        if largest is not None and largest < 2**63:
            return INTEGER if self._wants_integers(name) or largest > LARGEST_EXACT_FLOAT else FLOAT
        stored = (arrow_types.value_type(origin.type) for origin in self._origins[name])
        has_every_digit = largest is not None and not any(map(pa.types.is_floating, stored))
        return TEXT if has_every_digit or name == self._rules.id_key else FLOAT

    def _largest_whole_numbers(self, names: list[str]) -> dict[str, float | None]:
        """The largest size of each feature's numbers, or None unless int64 would keep their fractions and gaps.

        All features are read together, and each only until its first fraction.
        """
        whole = dict.fromkeys(names, 0.0)
        by_schema: dict[int, tuple[list[Rows], dict[str, str]]] = {}
        for name in names:
            for origin in self._origins[name]:
                by_schema.setdefault(id(origin.rows), (origin.rows, {}))[1][name] = origin.column
        for rows, columns in ((rows, columns) for alike, columns in by_schema.values() for rows in alike):
            wanted = list(dict.fromkeys(column for name, column in columns.items() if name in whole))
            for flat in map(_flat, in_small_batches(rows.read(wanted))) if wanted else ():
                for name in flat.keys() & whole.keys():
                    if (largest := _largest_whole_number(plain(flat[name]))) is None:
                        del whole[name]
                    else:
                        whole[name] = max(whole[name], largest)
                if whole.keys().isdisjoint(columns):
                    break
        return {name: whole.get(name) for name in names}


def _items(column: pa.Array) -> pa.Array:
    return plain(column.flatten()) if is_list(column.type) else column


def _largest_whole_number(column: pa.Array) -> float | None:
    numbers = arrow_types.as_doubles(_items(column)).to_numpy(zero_copy_only=False)
    gaps = np.isnan(numbers)
    numbers = numbers[~gaps]
    if (numbers != np.rint(numbers)).any() or (is_list(column.type) and gaps.any()):
        return None
    return float(np.abs(numbers).max(initial=0))


def _features(rows: Rows, rules: ColumnRules, names: set[str]) -> list[tuple[str, str, pa.DataType]]:
    """The name, the column and the type of each feature. Adds every name that an option may use to `names`."""
    schema, excluded = rows.schema, set(rules.options.exclude_columns)
    if rules.derives:
        # `derive_fn` may read an excluded column that has one plain value in each row.
        excluded -= {
            field.name
            for field in schema
            if arrow_types.feature_type(field.type) is not None
            and not is_list(arrow_types.plain_type(field.type))
        }
    left_out = excluded | (pandas_metadata.index_columns(schema) - rules.named)
    names.update(schema.names)
    found = []
    for field in (field for field in schema if field.name not in left_out):
        try:
            flat = list(arrow_types.flat_columns(field, pa.nulls(0, field.type)))
        except ImportError:
            raise _unusable(rows, field.name, "a type that only pandas can read", "Install pandas") from None
        names.update(name for name, _ in flat)
        found += [(name, field.name, column.type) for name, column in flat if name not in left_out]
    for listed in ([name for name in schema.names if name not in excluded], [name for name, _, _ in found]):
        if twice := [name for name, times in Counter(listed).items() if times > 1]:
            raise BalanceError(f"{rows.name} has the column {labels.listed(twice)} twice. Rename one.")
    for name, _, kind in found:
        if arrow_types.feature_type(kind) is None and not rules.is_only_content(name):
            fault = f"the type {kind}, which a record cannot hold"
            raise _unusable(rows, name, fault, "Turn it into numbers, text or flat lists of these")
    return found


def _unusable(rows: Rows, name: str, fault: str, way_out: str) -> BalanceError:
    return BalanceError(
        f"{rows.name}: column {name!r} has {fault}. {way_out}, or name it in {arg('exclude_columns')}."
    )
