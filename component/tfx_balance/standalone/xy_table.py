"""scikit-learn's X, y and groups as one table, which the engine can cut."""

import contextlib
import itertools
import pickle
import sys
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from scipy import sparse

from tfx_balance.arrays import Array, Keys
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables import arrow_types, frames
from tfx_balance.inputs.tables.options import JOINED_LABEL_KEY
from tfx_balance.labels import Label
from tfx_balance.records.columns import nested
from tfx_balance.strata import is_0_or_1

_LISTS = list | tuple | Set | np.ndarray
_BYTES_AT_A_TIME = 4 << 20


class XyTable(NamedTuple):
    """`label_columns` has the label of each column of y, if that is a matrix."""

    table: Any
    label_key: str
    group_key: str | None
    label: pa.Array
    label_columns: list[Label] | None


def build(x: Any, y: Any, groups: Any) -> XyTable:
    """A frame keeps its columns, and y and groups their names, so that the table is the one `balance` would get."""
    if y is None:
        raise BalanceError("Folds stratifies by y, and got none. Pass the labels, as in split(X, y).")
    label, label_columns = _label(y)
    in_groups = None if groups is None else _column("groups", groups)
    if in_groups is not None and arrow_types.is_list(in_groups.type):
        raise BalanceError(
            "groups has several values in a row. Give one, as pandas' groupby(...).ngroup() does."
        )
    if frames.is_from(x, "pandas", "DataFrame"):
        # The copy shares the frame's data. Its columns get plain names, also where they had several levels.
        table = x.copy(deep=False)
        table.columns = [str(column) for column in x.columns]
    elif frames.is_table(x) and not _is_series(x):
        table = frames.to_arrow(x, "X")
    else:
        table = pa.table({"row": _row_keys(x, y, len(label)).view(np.int64)})
    for name, column in (("y", label), ("groups", in_groups)):
        if column is not None and len(column) != len(table):
            raise BalanceError(
                f"X has {len(table):,} rows, but {name} has {len(column):,}. Give one for each row."
            )

    table, label_key = _with_column(table, _name(y, JOINED_LABEL_KEY if label_columns else "label"), label)
    group_key = None
    if in_groups is not None:
        name = _name(groups, "group")
        table, group_key = _with_column(table, f"{name}_" if name == label_key else name, in_groups)
    return XyTable(table, label_key, group_key, label, label_columns)


def _is_series(values: Any) -> bool:
    return any(frames.is_from(values, library, "Series") for library in ("pandas", "polars")) or isinstance(
        values, pa.Array | pa.ChunkedArray
    )


def _name(values: Any, otherwise: str) -> str:
    name = getattr(values, "name", None) if _is_series(values) else None
    return name if isinstance(name, str) and name else otherwise


def _with_column(table: Any, name: str, values: pa.Array) -> tuple[Any, str]:
    """The table may have the column already. If it has other values under that name, the new one gets another."""
    is_arrow = isinstance(table, pa.Table)
    names = table.column_names if is_arrow else list(table.columns)
    while name in names:
        own = table[name] if is_arrow else table.iloc[:, names.index(name)]
        with contextlib.suppress(BalanceError):
            own = _column(name, own)
            if own.equals(values) if own.type == values.type else own.to_pylist() == values.to_pylist():
                return table, name
        name += "_"
    if is_arrow:
        return table.append_column(name, values), name
    # A level of the index that has this name gives way to the column.
    table[name] = sys.modules["pandas"].arrays.ArrowExtensionArray(values)
    return table, name


def _column(name: str, values: Any) -> pa.Array:
    try:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if frames.is_from(values, "polars", "Series"):
            return frames.to_arrow(values.to_frame(), name).column(0).combine_chunks()
        if frames.is_from(values, "pandas", "MultiIndex"):
            values = values.to_frame()
        if frames.is_from(values, "pandas", "Series", "Index", "Categorical"):
            return _column(name, frames._from_series(sys.modules["pandas"].Series(values)))
        if not isinstance(values, list | tuple):
            values = np.asarray(values)
            values = values[:, 0] if values.shape[1:] == (1,) else values
            if values.ndim != 1:
                raise BalanceError(f"{name} has the shape {values.shape}. Give one value for each row.")
        if len(values) and isinstance(values[0], _LISTS):
            values = [sorted(each) if isinstance(each, Set) else each for each in values]
        return _column(name, pa.array(values, from_pandas=True))
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
        raise BalanceError(
            f"{name} does not hold one plain type: {error}. Give it numbers or text."
        ) from None


def _label(y: Any) -> tuple[pa.Array, list[Label] | None]:
    """The label of each row and, where y is a matrix of 0s and 1s, the label of each of its columns."""
    if isinstance(y, list | tuple):
        # As in scikit-learn, lists of one length that hold only 0 and 1 are the rows of a matrix.
        rows = all(isinstance(each, list | tuple | np.ndarray) and len(each) == len(y[0]) > 1 for each in y)
        y = np.array(y) if y and rows and np.all(is_0_or_1(np.array(y))) else y
    shape: tuple[int, ...] = getattr(y, "shape", ())
    if len(shape) != 2 or shape[1] < 2:
        return _column("y", y.toarray() if sparse.issparse(y) else y), None

    names = getattr(y, "column_names" if isinstance(y, pa.Table) else "columns", None)
    columns: list[Label] = [*range(shape[1])] if names is None else [*map(str, names)]
    values = y if sparse.issparse(y) else np.asarray(y)
    if sparse.issparse(y) or np.all(is_0_or_1(values)):
        matrix = _canonical(values if sparse.issparse(y) else values == 1)
        if (matrix.data == 1).all():
            return nested(np.diff(matrix.indptr), pa.array(columns).take(matrix.indices)), columns
    raise BalanceError(
        f"y has {shape[1]:,} columns, so it must hold only 0 and 1, for whether a row has each label. "
        "To stratify by several targets, join them into one label."
    )


def _canonical(matrix: Any) -> sparse.csr_matrix:
    """A copy in which equal rows are stored alike."""
    matrix = sparse.csr_matrix(matrix, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _row_keys(x: Any, y: Any, rows: int) -> Keys:
    """A hash of each row, which is all that the cut needs of it.

    Callers pass zeros or y itself where they have no X, as XGBoost does. Then only its position tells a row apart.
    """
    keys = np.arange(rows, dtype=np.uint64) if x is None else _hashes(x)
    is_y = x is y
    # Records and pandas' NA cannot be compared.
    with contextlib.suppress(TypeError, ValueError):
        if not sparse.issparse(x) and getattr(x, "shape", 0) == getattr(y, "shape", 1):
            is_y |= np.array_equal(x, y)
    return np.arange(len(keys), dtype=np.uint64) if is_y or (keys == keys[:1]).all() else keys


def _hashes(x: Any) -> Keys:
    if sparse.issparse(x):
        matrix = _canonical(x)
        entries = np.rec.fromarrays([matrix.indices.astype(np.int64), matrix.data]).view(np.uint8, np.ndarray)
        ends = itertools.pairwise((matrix.indptr.astype(np.int64) * (8 + matrix.data.itemsize)).tolist())
        return np.fromiter((xxhash.xxh3_64_intdigest(entries[a:b].data) for a, b in ends), np.uint64)
    if isinstance(x, str | bytes | Mapping | Set) or not hasattr(x, "__len__"):
        raise BalanceError(
            f"X is of type {type(x).__name__}. Give a frame, an array, a sparse matrix or a list."
        )
    x = np.asarray(x) if hasattr(x, "__array__") else x
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "biufc":
        return np.fromiter((xxhash.xxh3_64_intdigest(_as_bytes(x[i])) for i in range(len(x))), np.uint64)
    step = max(_BYTES_AT_A_TIME * len(x) // max(x.nbytes, 1), 1)
    blocks = (_normalised(x[first : first + step]) for first in range(0, len(x), step))
    rows = (row for block in blocks for row in block.reshape(len(block), -1))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64)


def _normalised(numbers: Array) -> Array:
    """Equal numbers get equal bytes: 0.0 and -0.0, and every NaN."""
    if numbers.dtype.kind == "f":
        numbers = np.where(np.isnan(numbers), np.nan, numbers + 0.0).astype(np.float64)
    return np.ascontiguousarray(numbers)


def _as_bytes(row: Any) -> bytes:
    """Equal rows give equal bytes in every process. Pickle alone would not, as it notes which items are one object."""
    if isinstance(row, str):
        return row.encode("utf-8", "surrogatepass")
    if isinstance(row, np.generic):
        row = row.item()
    if row is None or isinstance(row, bytes | int | float):
        return repr(row + 0.0 if isinstance(row, float) else row).encode()
    if hasattr(row, "__array__") or hasattr(row, "__array_interface__"):
        row = np.asarray(row)
        if row.dtype.kind in "biufc":
            return repr(row.shape).encode() + _normalised(row).tobytes()
        row = row.tolist()
    if isinstance(row, Mapping | Set):
        return repr(sorted(map(_as_bytes, row.items() if isinstance(row, Mapping) else row))).encode()
    return repr([*map(_as_bytes, row)]).encode() if isinstance(row, list | tuple) else pickle.dumps(row, 4)
