"""Rows of a table as the writer's chunks. Their columns need no decoding, since they are Arrow already."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tfx_balance.arrays import ceil_div
from tfx_balance.artifact import files
from tfx_balance.records import encoding, tfrecords
from tfx_balance.records.slices import offsets_of

# The types of a feature's values.
INTEGER, FLOAT, TEXT = pa.int64(), pa.float32(), pa.large_binary()

# float32 holds every whole number up to here.
LARGEST_EXACT_FLOAT = 2**24
LARGEST_FLOAT = float(np.finfo(np.float32).max)

# What a feature adds to a record, besides its name and its values.
_FEATURE_BYTES = 10

# Each column of a chunk has a fixed cost, so the chunks of a wide table are larger.
_BYTES_BY_COLUMN = 16 << 10
_MOST_BYTES = 64 << 20


def chunk_bytes(columns: int) -> int:
    return max(tfrecords.CHUNK_BYTES, min(columns * _BYTES_BY_COLUMN, _MOST_BYTES))


@dataclasses.dataclass(frozen=True)
class TableChunk:
    batch: pa.RecordBatch
    source: str

    def checksum(self) -> int:
        digest = xxhash.xxh3_64(repr((self.batch.schema.names, self.batch.num_rows)).encode())
        for column in self.batch.columns:
            digest.update(str(column.type).encode())
            if pa.types.is_null(column.type):
                continue
            if column.null_count:
                digest.update(column.is_null().to_numpy(zero_copy_only=False).tobytes())
            digest.update(np.diff(offsets_of(column)).data)
            values = column.flatten()
            if values.type != TEXT:
                digest.update(values.to_numpy().data)
            elif len(values):
                ends = offsets_of(values)
                digest.update(np.diff(ends).data)
                digest.update(values.buffers()[2][ends[0] : ends[-1]])
        return digest.intdigest()

    def columns(self) -> list[pa.RecordBatch]:
        return [self.batch]

    def exact(self) -> dict[str, pa.Array]:
        return {}

    def records(self) -> pa.LargeBinaryArray:
        records = encoding.encode(self.batch)
        tfrecords.check_record_size(int(np.diff(offsets_of(records)).max()), self.source)
        return records


def chunks_of(batch: pa.RecordBatch, source: str) -> Iterator[TableChunk]:
    """`batch` has columns of INTEGER, FLOAT or TEXT, of large lists of these, or of type null."""
    if not batch.num_rows:
        return
    names = batch.schema.names
    rows = ceil_div(batch.num_rows, ceil_div(record_bytes(batch), chunk_bytes(len(names))))
    for first in range(0, batch.num_rows, rows):
        columns = [_as_lists(column) for column in batch.slice(first, rows).columns]
        yield TableChunk(pa.RecordBatch.from_arrays(columns, names), source)


def record_bytes(batch: pa.RecordBatch) -> int:
    """Roughly the bytes of all its rows as records."""
    return int(batch.nbytes + batch.num_rows * sum(len(name) + _FEATURE_BYTES for name in batch.schema.names))


def lists(lengths: np.ndarray, values: pa.Array, present: pa.Array | None = None) -> pa.Array:
    """Cuts the values into lists of these lengths. A list that is not `present` is null, and has length 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    buffers = [None if present is None else present.buffers()[1], pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.large_list(values.type), len(lengths), buffers, children=[values])


def without_nan(values: pa.Array) -> pa.Array:
    """A NaN is a missing value, and must not become the text "nan" or some integer."""
    return pc.if_else(pc.is_nan(values), None, values) if pa.types.is_floating(values.type) else values


def _as_lists(column: pa.Array) -> pa.Array:
    if column.null_count == len(column):
        return pa.nulls(len(column))
    if pa.types.is_large_list(column.type):
        return column
    if not column.null_count:
        return pa.LargeListArray.from_arrays(np.arange(len(column) + 1), column)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    return lists(present, column.drop_null(), pa.array(present))


@dataclasses.dataclass(frozen=True)
class SpilledPart:
    """Rows that wait in an Arrow file, where every worker can reach them.

    Attributes:
        floats: Columns to read as floats. Some rows of such a column may all have been whole numbers.
    """

    name: str
    size: int
    path: str
    floats: frozenset[str] = frozenset()

    def chunks(self) -> Iterator[TableChunk]:
        batch = pa.ipc.open_stream(files.read(self.path)).read_next_batch()
        names = batch.schema.names
        columns = [
            _as_floats(column) if name in self.floats else column
            for name, column in zip(names, batch.columns, strict=True)
        ]
        return chunks_of(pa.RecordBatch.from_arrays(columns, names), self.name)


def spill(batch: pa.RecordBatch, source: str, path: str) -> SpilledPart:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    files.write(path, sink.getvalue())
    return SpilledPart(source, record_bytes(batch), path)


def _as_floats(column: pa.Array) -> pa.Array:
    # By way of float64, so that a number is rounded as it is when it is parsed from text.
    for kind in (pa.float64(), FLOAT):
        if column.type == INTEGER or column.type == pa.float64():
            column = column.cast(kind, safe=False)
        elif column.type in (pa.large_list(INTEGER), pa.large_list(pa.float64())):
            column = column.cast(pa.large_list(kind), safe=False)
    return column
