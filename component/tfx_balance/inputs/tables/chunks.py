"""Rows of a table as the writer's chunks. Their columns need no decoding, since they are Arrow already."""

import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tfx_balance.arrays import ceil_div
from tfx_balance.records import encoding, tfrecords
from tfx_balance.records.columns import Decoded
from tfx_balance.records.slices import offsets_of
from tfx_balance.storage import files

# The types of a feature's values.
INTEGER, FLOAT, TEXT = pa.int64(), pa.float32(), pa.large_binary()

# float32 holds every whole number up to here.
LARGEST_EXACT_FLOAT = 2**24
LARGEST_FLOAT = float(np.finfo(np.float32).max)

# What a feature adds to a record, besides its name and its values.
_FEATURE_BYTES = 10

# Each column of a chunk has a fixed cost, so tables have larger chunks than records, and wide ones the largest.
_CHUNK_FACTOR = 1.75
_BYTES_BY_COLUMN = 16 << 10
_MOST_BYTES = 64 << 20


def chunk_bytes(columns: int) -> int:
    return max(int(_CHUNK_FACTOR * tfrecords.CHUNK_BYTES), min(columns * _BYTES_BY_COLUMN, _MOST_BYTES))


@dataclasses.dataclass(frozen=True)
class TableChunk:
    batch: pa.RecordBatch
    exact_columns: dict[str, pa.Array]
    source: str

    def checksum(self) -> int:
        names = (self.batch.schema.names, list(self.exact_columns), self.batch.num_rows)
        digest = xxhash.xxh3_64(repr(names).encode())
        for column in (*self.batch.columns, *self.exact_columns.values()):
            _add_to_digest(digest, column)
        return digest.intdigest()

    def columns(self) -> Decoded:
        return Decoded.of(self.batch)

    def exact(self) -> dict[str, pa.Array]:
        return self.exact_columns

    def records(self) -> pa.LargeBinaryArray:
        records = encoding.encode(self.batch)
        tfrecords.check_record_size(int(np.diff(offsets_of(records)).max()), self.source)
        return records


def _add_to_digest(digest: xxhash.xxh3_64, column: pa.Array) -> None:
    digest.update(str(column.type).encode())
    if column.null_count:
        digest.update(column.is_null().to_numpy(zero_copy_only=False).tobytes())
        column = column.drop_null()
    if not len(column):
        return
    if column.type == TEXT:
        ends = offsets_of(column)
        digest.update(np.diff(ends).data)
        digest.update(column.buffers()[2][ends[0] : ends[-1]])
    elif pa.types.is_large_list(column.type):
        digest.update(np.diff(offsets_of(column)).data)
        _add_to_digest(digest, column.flatten())
    else:
        digest.update(column.to_numpy().data)


def chunks_of(
    features: Mapping[str, pa.Array], exact: Mapping[str, pa.Array], source: str
) -> Iterator[TableChunk]:
    """Each feature is of INTEGER, FLOAT or TEXT, of large lists of these, or of type null."""
    batch = pa.RecordBatch.from_pydict(features)
    if not batch.num_rows:
        return
    rows = ceil_div(batch.num_rows, ceil_div(record_bytes(batch), chunk_bytes(len(features))))
    for first in range(0, batch.num_rows, rows):
        exact_columns = {name: column.slice(first, rows) for name, column in exact.items()}
        yield TableChunk(batch.slice(first, rows), exact_columns, source)


def record_bytes(
    batch: pa.RecordBatch, bytes_of: Callable[[pa.Array], int] = lambda each: each.nbytes
) -> int:
    """Roughly the bytes of all its rows as records."""
    names = sum(len(name) + _FEATURE_BYTES for name in batch.schema.names)
    return int(sum(map(bytes_of, batch.columns)) + batch.num_rows * names)


def without_nan(values: pa.Array) -> pa.Array:
    """A NaN is a missing value, and must not become the text "nan" or some integer."""
    return pc.if_else(pc.is_nan(values), None, values) if pa.types.is_floating(values.type) else values


@dataclasses.dataclass(frozen=True)
class Spilled:
    """Rows that wait until they are needed: in an Arrow file that every worker can reach, or else in memory."""

    place: str | pa.RecordBatch

    @classmethod
    def of(cls, batch: pa.RecordBatch, folder: str | None) -> "Spilled":
        if folder is None:
            return cls(batch)
        # A buffer that grew as it was written would be copied several times over.
        _write(size := pa.MockOutputStream(), batch)
        _write(pa.FixedSizeBufferWriter(data := pa.allocate_buffer(size.size())), batch)
        files.write(path := f"{folder}/{uuid.uuid4().hex}.arrow", data)
        return cls(path)

    def load(self) -> pa.RecordBatch:
        if isinstance(self.place, str):
            return pa.ipc.open_stream(files.read(self.place)).read_next_batch()
        return self.place


def _write(sink: pa.NativeFile, batch: pa.RecordBatch) -> None:
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
