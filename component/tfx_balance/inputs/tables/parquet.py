"""Parquet files, a row group or a few at a time."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tfx_balance import labels
from tfx_balance.inputs.tables import arrow_types, chunks, pandas_metadata
from tfx_balance.inputs.tables.opening import RandomAccess, for_arrow
from tfx_balance.inputs.tables.rows import Rows
from tfx_balance.storage import files

_PART_BYTES = 16 << 20
_READ_BYTES = 1 << 20

# A repeated value takes almost no room in the file, but this much as a feature of a record.
_VALUE_BYTES = 16

# A batch has at most this many bytes even if every row holds the longest strings of its dictionaries.
_WORST_BATCH_BYTES = 64 << 20

# Strings that are stored as differences from each other have no dictionary that would bound their length.
_MOST_ROWS_OF_DIFFERENCES = 1024


@dataclasses.dataclass(frozen=True)
class ParquetRows(Rows):
    """Some row groups of a file.

    Attributes:
        partitions: The columns that are stored only in the names of the file's folders.
        ranges: The column that pandas stored only as a range, if there is one, with its values from these rows on.
    """

    row_groups: range
    partitions: Mapping[str, int | str | None]
    ranges: Mapping[str, range]

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(map(self.schema.field, columns))
        stored = [name for name in columns if name not in self.partitions and name not in self.ranges]
        with for_arrow(self.name) as source:
            file, first = _parquet_file(source), 0
            # One group at a time, since Arrow cannot read a batch of nested columns across two.
            for group in self.row_groups:
                for rows, found in _batches(source, file, group, stored):
                    arrays = [
                        found[field.name] if field.name in found else self._unstored(field, first, rows)
                        for field in schema
                    ]
                    yield pa.RecordBatch.from_arrays(arrays, schema=schema)
                    first += rows

    def _unstored(self, field: pa.Field, first: int, rows: int) -> pa.Array:
        if field.name in self.partitions:
            return pa.repeat(pa.scalar(self.partitions[field.name], field.type), rows)
        values = self.ranges[field.name]
        return pa.array(values[first] + values.step * np.arange(rows))


def _batches(
    source: RandomAccess, file: pq.ParquetFile, group: int, names: Sequence[str]
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """Yields a number of rows, and their columns.

    Where damage has made one column shorter, Arrow would drop the rest of the others, or read beyond its end.
    So each column is read by itself, and its rows are counted.
    """
    step, total = _rows_at_once(source, file, group, names), file.metadata.row_group(group).num_rows
    readers = {name: file.iter_batches(step, [group], [name], use_threads=False) for name in names}
    waiting = dict[str, pa.Array]()
    while total > 0:
        for name, reader in readers.items():
            if not len(waiting.get(name, ())):
                if (batch := next(reader, None)) is None:
                    raise ValueError(f"column {name!r} has fewer rows than the footer says")
                batch.validate(full=True)
                waiting[name] = batch[name]
        rows = min(step, total, *map(len, waiting.values()))
        yield rows, {name: column[:rows] for name, column in waiting.items()}
        waiting, total = {name: column[rows:] for name, column in waiting.items()}, total - rows
    if any(len(waiting[name]) or next(reader, None) for name, reader in readers.items()):
        raise ValueError("it has more rows than the footer says")


def rows(partitions_by_path: Mapping[str, Mapping[str, str | None]]) -> dict[str, list[ParquetRows]]:
    """The rows of each file, given the values of its folders' columns. These are integers if all can be."""
    texts = {
        name
        for partitions in partitions_by_path.values()
        for name, value in partitions.items()
        if value is not None and not _is_plain_integer(value)
    }

    return files.map_paths(
        lambda path: list(_rows_in(path, partitions_by_path[path], texts, len(partitions_by_path) == 1)),
        list(partitions_by_path),
    )


def _is_plain_integer(text: str) -> bool:
    return len(text) < 19 and bool(labels.WHOLE_NUMBER.fullmatch(text)) and str(int(text)) == text


def _rows_in(
    path: str, in_folders: Mapping[str, str | None], texts: set[str], is_alone: bool
) -> Iterator[ParquetRows]:
    with for_arrow(path) as source:
        file = _parquet_file(source)
        schema, metadata = file.schema_arrow, file.metadata
        arrow_types.check_names(pa.struct(schema))
        _check_footer(metadata, source.size)
        partitions: dict[str, int | str | None] = {}
        for name, value in in_folders.items():
            if name not in schema.names:
                partitions[name] = value if value is None or name in texts else int(value)
                schema = schema.append(pa.field(name, pa.string() if name in texts else pa.int64()))
        schema, index = pandas_metadata.with_range_index(schema, metadata.num_rows, is_alone)
        ranges = {schema.names[-1]: index} if index else {}
        stored_schema = schema.serialize().to_pybytes()
        first, size, groups = 0, 0, [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        for end, group in enumerate(groups, 1):
            size += sum(map(_record_bytes, _column_chunks(group)))
            if size >= _PART_BYTES or end == len(groups):
                if count := sum(each.num_rows for each in groups[first:end]):
                    bounds = _bounds(groups[first:end])
                    yield ParquetRows(
                        path, size, stored_schema, bounds, range(first, end), partitions, ranges
                    )
                    ranges = {name: values[count:] for name, values in ranges.items()}
                first, size = end, 0


class _Unread(RandomAccess):
    def read(self, size: int = -1) -> Any:
        raise _FooterPassed


class _FooterPassed(Exception):
    """Arrow has accepted what the footer says of a row group, and asks for its pages."""


def _check_footer(metadata: pq.FileMetaData, size: int) -> None:
    """Arrow aborts the process when it is asked about a column whose entry is damaged, but raises when it reads one.

    So it starts to read each group here, from a file that stops it at the first byte.
    """
    groups = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
    if sum(groups) != metadata.num_rows or min(groups, default=0) < 0:
        raise ValueError("the numbers of rows in its footer do not add up")
    file = pq.ParquetFile(_Unread("", size), metadata=metadata, buffer_size=64, pre_buffer=False)
    for group in range(len(groups)):
        with contextlib.suppress(_FooterPassed):
            next(file.iter_batches(1, [group], use_threads=False), None)


def _column_chunks(group: pq.RowGroupMetaData) -> list[pq.ColumnChunkMetaData]:
    return [group.column(i) for i in range(group.num_columns)]


def _record_bytes(column: pq.ColumnChunkMetaData) -> int:
    return int(column.total_uncompressed_size + _VALUE_BYTES * column.num_values)


def _bounds(groups: Sequence[pq.RowGroupMetaData]) -> dict[str, float]:
    """The largest size of the numbers in each column of doubles. Arrow fails on the statistics of some others."""
    bounds: dict[str, float] = {}
    for column in (
        each for group in groups for each in _column_chunks(group) if each.physical_type == "DOUBLE"
    ):
        known = column.statistics
        largest = abs(known.min) + abs(known.max) if known is not None and known.has_min_max else math.inf
        name = column.path_in_schema
        bounds[name] = math.inf if math.isnan(largest) else max(bounds.get(name, 0), largest)
    return bounds


def _rows_at_once(source: RandomAccess, file: pq.ParquetFile, number: int, names: Sequence[str]) -> int:
    """As many rows of a group as fill a chunk. Its stored size tells too little where rows share long strings."""
    group = file.metadata.row_group(number)
    wanted, inside = set(names), tuple(f"{name}." for name in names)
    columns = {
        i: column
        for i, column in enumerate(_column_chunks(group))
        if column.path_in_schema in wanted or column.path_in_schema.startswith(inside)
    }
    size = max(sum(map(_record_bytes, columns.values())), _VALUE_BYTES * group.num_rows, 1)
    rows = group.num_rows * chunks.chunk_bytes(len(columns)) // size
    if any("DELTA_BYTE_ARRAY" in column.encodings for column in columns.values()):
        rows = min(rows, _MOST_ROWS_OF_DIFFERENCES)
    worst = 1
    for i, column in columns.items():
        if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
            worst += file.metadata.schema.column(i).length * column.num_values
        elif column.physical_type == "BYTE_ARRAY" and any("DICTIONARY" in each for each in column.encodings):
            worst += _longest_shared(source, file, number, i) * column.num_values
    return int(max(min(rows, group.num_rows * _WORST_BATCH_BYTES // worst), 1))


def _longest_shared(source: RandomAccess, file: pq.ParquetFile, group: int, column: int) -> int:
    """The longest string of a column's dictionary. Read as a category, the first value brings all of that."""
    reader = _parquet_file(source, metadata=file.metadata, read_dictionary=[column]).reader
    # The first rows may hold only empty lists.
    for rows in (1, 1024, file.metadata.row_group(group).num_rows):
        for first in itertools.islice(
            reader.iter_batches(max(rows, 1), [group], [column], use_threads=False), 1
        ):
            if longest := _longest_entry(first.column(0)):
                return longest
    return 0


def _longest_entry(column: pa.Array) -> int:
    if isinstance(column, pa.ExtensionArray):
        return _longest_entry(column.storage)
    if pa.types.is_dictionary(column.type):
        return int(pc.max(pc.binary_length(column.dictionary)).as_py() or 0)
    if pa.types.is_struct(column.type):
        return max(map(_longest_entry, column.flatten()), default=0)
    return _longest_entry(column.values) if pa.types.is_nested(column.type) else 0


def _parquet_file(source: RandomAccess, **options: Any) -> pq.ParquetFile:
    # As nanoseconds, Spark's times would wrap around after the year 2262.
    return pq.ParquetFile(
        source, buffer_size=_READ_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us", **options
    )
