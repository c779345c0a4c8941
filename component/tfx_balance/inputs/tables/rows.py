"""What each kind of table gives: `Rows` of Arrow columns, in batches that are about as large as a chunk."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import pyarrow as pa

from tfx_balance.arrays import ceil_div
from tfx_balance.inputs.tables import arrow_types, chunks
from tfx_balance.inputs.tables.chunks import (
    Spilled,
)

# Beside a column of keys, `Rows.read` may give its text under this prefix. No header can hold the character.
WRITTEN = "\0"


@dataclasses.dataclass(frozen=True)
class Rows(abc.ABC):
    """Some rows of a table, which one worker reads. The schema is serialised, as some types do not pickle.

    Attributes:
        bounds: For the columns where it is known without reading, how large their floats are at most.
        is_renamed: `rename_labels` has been applied, as it must be before the type of a label in text is known.
        is_several: The rows are those of several files.
    """

    name: str
    size: int
    serialised_schema: bytes
    bounds: Mapping[str, float]

    is_renamed: ClassVar[bool] = False
    is_several: ClassVar[bool] = False

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.serialised_schema))

    @abc.abstractmethod
    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns, in this order, some megabytes at a time."""

    @property
    def own_schema(self) -> pa.Schema:
        """The columns as they are handed back."""
        return self.schema

    def read_own(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self.read(columns)


@dataclasses.dataclass(frozen=True)
class SpilledRows(Rows):
    """One batch that waits in a file of its own, or in memory."""

    spilled: Spilled

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from pa.Table.from_batches([self.spilled.load()]).select(columns).to_batches()


@dataclasses.dataclass(frozen=True)
class JoinedRows(Rows):
    """Small files with the same columns. They share a chunk, which costs as much as some thousand rows do."""

    members: list[Rows]

    is_several = True

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return joined(self.read_own(columns))

    def read_own(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (batch for rows in self.members for batch in rows.read(columns))


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same rows, in batches that fill a chunk."""
    for table, _ in _gathered(pa.Table.from_batches([batch]) for batch in batches):
        # Arrow cannot join every type, such as categories that outgrow their one byte.
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            table = table.combine_chunks()
        yield from table.to_batches()


def _gathered(tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, int]]:
    """Joins neighbours of one schema until they fill a chunk. Yields each result with its bytes."""
    waiting, size = list[pa.Table](), 0
    for table in (each for each in tables if each.num_rows):
        if waiting and (size >= chunks.chunk_bytes(table.num_columns) or table.schema != waiting[0].schema):
            yield pa.concat_tables(waiting), size
            waiting, size = [], 0
        waiting.append(table)
        size += arrow_types.table_bytes(table)
    if waiting:
        yield pa.concat_tables(waiting), size


def spill(tables: Iterable[pa.Table], name: str, folder: str | None) -> Iterator[SpilledRows]:
    """Cuts large tables and joins small ones, so that each batch fills about a chunk."""
    for table, size in _gathered(tables):
        schema = table.schema.serialize().to_pybytes()
        step = ceil_div(table.num_rows, max(size // chunks.chunk_bytes(table.num_columns), 1))
        for first in range(0, table.num_rows, step):
            for batch in table.slice(first, step).combine_chunks().to_batches():
                yield SpilledRows(name, record_bytes(batch), schema, {}, Spilled.of(batch, folder))


def record_bytes(batch: pa.RecordBatch) -> int:
    """Roughly the bytes of all its rows as records."""
    return arrow_types.table_bytes(batch) + batch.num_rows * chunks.name_bytes(batch.schema.names)


def in_small_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cuts the batches until each is small even when its categories are spelt out."""
    for whole in batches:
        waiting, most = [whole], 4 * chunks.chunk_bytes(whole.num_columns)
        while waiting:
            batch = waiting.pop()
            if batch.num_rows > 1 and arrow_types.table_bytes(batch) > most:
                waiting += [batch.slice(batch.num_rows // 2), batch.slice(0, batch.num_rows // 2)]
            elif batch.num_rows:
                yield batch
