"""DataFrames and Arrow tables as parts."""

import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tfx_balance import labels
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables import table_chunks
from tfx_balance.inputs.tables.typed_tables import Conversion, column_of

_ROWS_TO_SCAN = 1 << 16


def is_table(data: object) -> bool:
    return _is_pandas(data) or isinstance(data, pa.Table | pa.RecordBatch)


def _is_pandas(data: object) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


@dataclasses.dataclass(frozen=True)
class MemoryTable:
    name: str
    table: pa.Table

    @classmethod
    def of(cls, data: Any, name: str) -> "MemoryTable":
        if _is_pandas(data):
            data = _from_pandas(data, name)
        elif isinstance(data, pa.RecordBatch):
            data = pa.Table.from_batches([data])
        if not data.num_rows:
            raise BalanceError(f"There are no rows in {name}. Give a table that holds records.")
        return cls(name, data)

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema

    def largest(self, column: str) -> float:
        return math.inf

    def read(self, column: str) -> Iterator[pa.Array]:
        for piece in column_of(self.table, column):
            for first in range(0, len(piece), _ROWS_TO_SCAN):
                yield piece.slice(first, _ROWS_TO_SCAN)

    def parts(self, conversion: Conversion, folder: str) -> Iterator[table_chunks.SpilledPart]:
        """Writes the rows to `folder`, so that a part is small to send to a worker."""
        table = self.table
        rows = max(table.num_rows * table_chunks.chunk_bytes(table.num_columns) // max(table.nbytes, 1), 1)
        for first in range(0, table.num_rows, rows):
            for number, batch in enumerate(table.slice(first, rows).combine_chunks().to_batches()):
                features = conversion.apply(batch, self.name)
                yield table_chunks.spill(features, self.name, f"{folder}/{first}-{number}.arrow")


def _from_pandas(frame: Any, name: str) -> pa.Table:
    """An index becomes a column if it has a name that no column has."""
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    names = [str(column) for column in frame.columns]
    if twice := [column for column, times in Counter(names).items() if times > 1]:
        raise BalanceError(f"The column {labels.listed(twice)} is in {name} twice. Rename one.")
    columns = []
    for column, (_, values) in zip(names, frame.items(), strict=True):
        try:
            if values.dtype == object and any(
                isinstance(value, set | frozenset) for value in values.dropna().head(1)
            ):
                # The order of a set differs from one process to the next.
                values = values.map(sorted, na_action="ignore")
            columns.append(pa.array(values, from_pandas=True))
        except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
            raise BalanceError(
                f"Column {column!r} of {name} does not hold one plain type: {error}. "
                "Give it one, for instance with astype(str)."
            ) from None
    return pa.table(columns, names)
