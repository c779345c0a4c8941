"""Tables in memory: pandas and Polars frames, Hugging Face datasets, and whatever gives Arrow batches."""

import contextlib
import ctypes
import dataclasses
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import arrow_types
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.rows import Rows, spill

_NOT_ONE_TYPE = (pa.ArrowException, TypeError, OverflowError, UnicodeError)

# A `Dataset` is read this many rows at a time, or this many if they hold files.
_DATASET_ROWS = 2000
_MEDIA_ROWS = 100


def is_table(data: object) -> bool:
    return (
        isinstance(data, pa.Table | pa.RecordBatch | pa.RecordBatchReader)
        or is_from(data, "pandas", "DataFrame")
        or is_from(data, "polars", "DataFrame", "LazyFrame")
        or is_from(data, "datasets", "Dataset")
        or hasattr(data, "__arrow_c_stream__")
    )


def is_from(data: object, library: str, *classes: str) -> bool:
    """Like `isinstance`, without importing the library."""
    module = sys.modules.get(library)
    # A module of the user's own may be called "datasets" too.
    found = (getattr(module, name, None) for name in classes)
    return isinstance(data, tuple(each for each in found if isinstance(each, type)))


def rows(data: Any, name: str, rules: ColumnRules, folder: str | None) -> Sequence[Rows]:
    """The table in batches. With a `folder` they are written there, so that a part is small to send to a worker."""
    tables: Iterable[pa.Table]
    if is_from(data, "datasets", "Dataset"):
        pieces = _DatasetRows.of(data, name, rules)
        if folder is None and pieces and pieces[0].media:
            return pieces
        tables = (each.table() for each in pieces)
    elif is_from(data, "polars", "DataFrame", "LazyFrame"):
        tables = [_from_polars(data, name, rules.options.exclude_columns)]
    else:
        tables = [
            _from_pandas(data, name, rules) if is_from(data, "pandas", "DataFrame") else to_arrow(data, name)
        ]
    if not (found := list(spill(tables, name, folder))):
        raise BalanceError(f"There are no rows in {name}. Give a table that holds records.")
    return found


def _stand_in(rows: int) -> pa.Array:
    """For an excluded column that Arrow may be unable to hold. It is of lists, which `derive_fn` is never offered."""
    return pa.nulls(rows, pa.list_(pa.null()))


@dataclasses.dataclass(frozen=True)
class _DatasetRows(Rows):
    """Some of the selected rows of a `Dataset`. Its images may not fit into memory, so they are read when needed.

    Attributes:
        media: The columns that hold images, sounds or other files, each as its bytes or only as a path.
    """

    dataset: Any
    positions: slice
    media: list[str]
    excluded: Sequence[str]

    @classmethod
    def of(cls, dataset: Any, name: str, rules: ColumnRules) -> list["_DatasetRows"]:
        media = [each.name for each in dataset.features.arrow_schema if "struct<bytes: " in str(each.type)]
        step = _MEDIA_ROWS if media else _DATASET_ROWS
        first = cls(
            name, 0, b"", {}, dataset.with_format("arrow"), slice(step), media, rules.options.exclude_columns
        )
        table = first.table()
        first = dataclasses.replace(
            first,
            size=arrow_types.table_bytes(table),
            serialised_schema=table.schema.serialize().to_pybytes(),
        )
        return [
            dataclasses.replace(first, positions=slice(at, at + step)) for at in range(0, len(dataset), step)
        ]

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from self.table().select(columns).combine_chunks().to_batches()

    def table(self) -> pa.Table:
        embed, features = sys.modules["datasets"].table.embed_array_storage, self.dataset.features
        # After `shuffle` or `filter`, each row comes as a chunk of its own.
        table = self.dataset[self.positions].combine_chunks()
        columns = {name: table[name] for name in table.column_names}
        for name in self.media:
            try:
                is_read = name not in self.excluded and len(table)
                columns[name] = (
                    embed(table[name].combine_chunks(), features[name]) if is_read else _stand_in(len(table))
                )
            except OSError as error:
                raise BalanceError(
                    f"Column {name!r} of {self.name} names a file that cannot be read: {error}. "
                    f"Restore it, or name the column in {arg('exclude_columns')}."
                ) from None
        return pa.table(columns, metadata=features.arrow_schema.metadata)


def _from_polars(frame: Any, name: str, excluded: Sequence[str] = ()) -> pa.Table:
    polars, frame = sys.modules["polars"], frame.lazy().collect()
    for column, kind in frame.schema.items():
        is_wide = "Int128" in str(kind)
        if column in excluded and (is_wide or kind == polars.Object):
            frame = frame.with_columns(polars.lit(None, polars.List(polars.Int8)).alias(column))
        elif is_wide and kind.is_integer():
            # Arrow has no such integers, and its decimals are a digit shorter.
            whole = frame[column].cast(polars.Decimal(38, 0), strict=False)
            fits = whole.null_count() == frame[column].null_count()
            frame = frame.with_columns(whole if fits else frame[column].cast(polars.String))
        elif is_wide or kind == polars.Object:
            raise BalanceError(
                f"Column {column!r} of {name} has the type {kind}, whose values cannot be compared. "
                f"Give it a plain type, or name it in {arg('exclude_columns')}."
            )
    # Unlike its stream, this has no string views, which Arrow 10 lacks.
    return frame.to_arrow(compat_level=polars.CompatLevel.oldest())


def to_arrow(data: Any, name: str) -> pa.Table:
    """Takes whatever `is_table`, but a pandas frame or a `Dataset`. A stream is read to its end."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    try:
        if is_from(data, "polars", "DataFrame", "LazyFrame"):
            return _from_polars(data, name)
        return (data if isinstance(data, pa.RecordBatchReader) else _reader(data)).read_all()
    except pa.ArrowException as error:
        raise BalanceError(
            f"{name} is of type {type(data).__name__}, which Arrow {pa.__version__} cannot read as a table: "
            f"{error}. Give a DataFrame, or save the data as Parquet."
        ) from None


def _reader(data: Any) -> pa.RecordBatchReader:
    if hasattr(pa.RecordBatchReader, "from_stream"):
        return pa.RecordBatchReader.from_stream(data)
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = data.__arrow_c_stream__()
    stream = address_in(capsule, b"arrow_array_stream")
    # Arrow 10 aborts the process on a stream with a type that it lacks, but raises on the schema alone. In the C
    # interface, a stream begins with the function that fills in its schema, which is nine words long.
    get_schema = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p).from_address(stream)
    schema = (ctypes.c_int64 * 9)()
    get_schema(stream, ctypes.addressof(schema))
    pa.Schema._import_from_c(ctypes.addressof(schema))
    return pa.RecordBatchReader._import_from_c(stream)


def _from_pandas(frame: Any, name: str, rules: ColumnRules) -> pa.Table:
    """An index becomes a column only if an argument names it."""
    series = [
        (str(level), frame.index.get_level_values(i).to_series())
        for i, level in enumerate(frame.index.names)
        if level is not None and level not in frame.columns
    ]
    excluded, columns = rules.options.exclude_columns, {}
    series = [(level, values) for level, values in series if level in rules.named or level in excluded]
    series += [(str(column), values) for column, values in frame.items()]
    times = Counter(column for column, _ in series if column not in excluded)
    if twice := [column for column in times if times[column] > 1]:
        raise BalanceError(f"The column {labels.listed(twice)} is in {name} twice. Rename one.")
    for column, values in series:
        if column in excluded:
            columns[column] = _stand_in(len(frame))
            if rules.derives:
                with contextlib.suppress(*_NOT_ONE_TYPE):
                    columns[column] = _from_series(values)
        else:
            try:
                columns[column] = _from_series(values)
            except _NOT_ONE_TYPE as error:
                raise BalanceError(
                    f"Column {column!r} of {name} does not hold one plain type: {error}. Give it one, for "
                    f"instance with astype(str), or name it in {arg('exclude_columns')}."
                ) from None
    return pa.table(columns)


def _from_series(values: Any) -> pa.Array:
    pd = sys.modules["pandas"]
    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    elif isinstance(values.dtype, pd.CategoricalDtype):
        # `pd.cut` and `pd.qcut` give categories of intervals.
        if isinstance(values.cat.categories, pd.IntervalIndex | pd.PeriodIndex):
            values = values.cat.rename_categories(str)
    elif values.dtype == object and any(
        isinstance(each, set | frozenset) for each in values.dropna().head(1)
    ):
        # The order of a set differs from one process to the next.
        values = values.map(sorted, na_action="ignore")
    return pa.array(values, from_pandas=True)
