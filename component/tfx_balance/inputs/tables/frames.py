"""Tables in memory: pandas and Polars frames, Arrow tables, and anything that gives an Arrow stream."""

import contextlib
import ctypes
import sys
from collections import Counter
from typing import Any

import pyarrow as pa

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import arrow_types, chunks
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.typed import SpilledRows

_NOT_ONE_TYPE = (pa.ArrowException, TypeError, OverflowError, UnicodeError)


def is_table(data: object) -> bool:
    return (
        isinstance(data, pa.Table | pa.RecordBatch | pa.RecordBatchReader)
        or is_from(data, "pandas", "DataFrame")
        or is_from(data, "polars", "DataFrame", "LazyFrame")
        or hasattr(data, "__arrow_c_stream__")
    )


def is_from(data: object, library: str, *classes: str) -> bool:
    """Like `isinstance`, without importing the library."""
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, name) for name in classes))


def rows(data: Any, name: str, rules: ColumnRules, folder: str | None) -> list[SpilledRows]:
    """The table in batches. With a `folder` they are written there, so that a part is small to send to a worker."""
    table = _from_pandas(data, name, rules) if is_from(data, "pandas", "DataFrame") else to_arrow(data, name)
    if not table.num_rows:
        raise BalanceError(f"There are no rows in {name}. Give a table that holds records.")
    step = max(
        table.num_rows * chunks.chunk_bytes(table.num_columns) // max(arrow_types.table_bytes(table), 1), 1
    )
    slices = (table.slice(first, step).combine_chunks() for first in range(0, table.num_rows, step))
    return [SpilledRows.of(batch, name, folder) for each in slices for batch in each.to_batches()]


def to_arrow(data: Any, name: str) -> pa.Table:
    """Takes whatever `is_table`, but a pandas frame. A stream is read to its end."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    try:
        if is_from(data, "polars", "DataFrame", "LazyFrame"):
            # Unlike its stream, this has no string views, which Arrow 10 lacks.
            return data.lazy().collect().to_arrow(compat_level=sys.modules["polars"].CompatLevel.oldest())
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
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    series = [(str(level), frame.index.get_level_values(level).to_series()) for level in levels]
    series += [(str(column), values) for column, values in frame.items()]
    if twice := [column for column, times in Counter(column for column, _ in series).items() if times > 1]:
        raise BalanceError(f"The column {labels.listed(twice)} is in {name} twice. Rename one.")
    index, columns = set(map(str, levels)), {}
    for column, values in series:
        if column in rules.options.exclude_columns:
            # Arrow may be unable to hold it. Unless `derive_fn` reads it, only its name is needed.
            # The stand-in is of lists, which `derive_fn` is never offered.
            columns[column] = pa.nulls(len(frame), pa.list_(pa.null()))
            if rules.derives:
                with contextlib.suppress(*_NOT_ONE_TYPE):
                    columns[column] = _from_series(values)
        elif column in rules.named or column not in index:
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
