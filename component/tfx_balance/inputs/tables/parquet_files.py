"""Parquet files as parts, a row group or a few at a time."""

import contextlib
import dataclasses
import functools
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tfx_balance import labels
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables import table_chunks
from tfx_balance.inputs.tables.table_options import TableOptions
from tfx_balance.inputs.tables.typed_tables import Conversion, column_of
from tfx_balance.records.parts import Part

_PART_BYTES = 16 << 20
_READ_BYTES = 1 << 20
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")


def parts(paths: Sequence[str]) -> list[Part]:
    """Each row is a record, and each column a feature."""
    tables = list(files.in_threads(ParquetTable.open, paths))
    conversion = Conversion.choose(tables, TableOptions())
    return [part for table in tables for part in table.parts(conversion)]


def notes_on(tables: Iterable["ParquetTable"]) -> list[str]:
    """Spark and pandas keep a column by which they partition only in the names of folders."""
    keys = {
        key for table in tables for key in _PARTITION.findall(table.name) if key not in table.schema.names
    }
    if not keys:
        return []
    return [
        f"The column {labels.listed(sorted(keys))} is only in the names of folders, and was not read. To keep it, "
        "load the whole folder with pandas.read_parquet, and give that DataFrame or save it as one file."
    ]


@dataclasses.dataclass(frozen=True)
class ParquetTable:
    name: str
    schema: pa.Schema
    metadata: pq.FileMetaData

    @classmethod
    def open(cls, path: str) -> "ParquetTable":
        with _opened(path) as file:
            return cls(path, file.schema_arrow, file.metadata)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {self.metadata.schema.column(i).path: i for i in range(self.metadata.num_columns)}

    def largest(self, column: str) -> float:
        if column not in self._numbers:
            return math.inf
        largest = 0.0
        for group in range(self.metadata.num_row_groups):
            known = self.metadata.row_group(group).column(self._numbers[column]).statistics
            if known is None or not known.has_min_max or not isinstance(known.max, float):
                return math.inf
            largest = max(largest, abs(known.min), abs(known.max))
        return largest

    def read(self, column: str) -> Iterator[pa.Array]:
        with _opened(self.name) as file:
            for batch in file.iter_batches(8192, columns=[column], use_threads=False):
                yield from column_of(batch, column)

    def parts(self, conversion: Conversion) -> Iterator["ParquetPart"]:
        first = size = rows = 0
        for number in range(self.metadata.num_row_groups):
            group = self.metadata.row_group(number)
            # Repeated values take little room in the file, but each is a feature in a record.
            size += group.total_byte_size + 16 * group.num_rows * group.num_columns
            rows += group.num_rows
            if rows and (size >= _PART_BYTES or number == self.metadata.num_row_groups - 1):
                at_once = max(rows * table_chunks.chunk_bytes(group.num_columns) // size, 1)
                yield ParquetPart(self.name, size, range(first, number + 1), at_once, conversion)
                first, size, rows = number + 1, 0, 0


@dataclasses.dataclass(frozen=True)
class ParquetPart:
    name: str
    size: int
    row_groups: range
    rows_at_once: int
    conversion: Conversion

    def chunks(self) -> Iterator[table_chunks.TableChunk]:
        with _opened(self.name) as file:
            # One group at a time, since Arrow cannot read a batch of nested columns across two.
            for group in self.row_groups:
                for batch in file.iter_batches(self.rows_at_once, [group], use_threads=False):
                    yield from table_chunks.chunks_of(self.conversion.apply(batch, self.name), self.name)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    if (size := files.size(path)) is None:
        raise BalanceError(f"{path} does not exist. Restore it.")
    try:
        yield pq.ParquetFile(_RandomAccess(path, size), buffer_size=_READ_BYTES)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise BalanceError(
            f"{path} is truncated, corrupt or no Parquet file: {str(error).strip().rstrip('.')}. "
            "Restore it, or write it again."
        ) from None


class _RandomAccess(io.RawIOBase):
    """A file of any scheme, as Arrow reads one."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._at = path, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        left = max(self._size - self._at, 0)
        size = left if size < 0 else min(size, left)
        data = files.read_ranges([(self._path, self._at, size)])[0]
        self._at += size
        return data
