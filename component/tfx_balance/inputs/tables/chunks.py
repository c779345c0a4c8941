"""Rows of a table as the writer's chunks. Their columns need no decoding, since they are Arrow already."""

import dataclasses
import uuid
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tfx_balance.arrays import ceil_div
from tfx_balance.records import encoding, tfrecords
from tfx_balance.records.columns import Decoded, Stack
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
_BYTES_BY_COLUMN = 64 << 10
_MOST_BYTES = 64 << 20


def chunk_bytes(columns: int) -> int:
    return max(int(_CHUNK_FACTOR * tfrecords.CHUNK_BYTES), min(columns * _BYTES_BY_COLUMN, _MOST_BYTES))


@dataclasses.dataclass(frozen=True)
class TableChunk:
    """Each feature is of INTEGER, FLOAT or TEXT, of large lists of these, or of type null."""

    rows: int
    features: list[Stack]
    exact_columns: dict[str, pa.Array]
    source: str

    def checksum(self) -> int:
        names = ([each.names for each in self.features], list(self.exact_columns), self.rows)
        digest = xxhash.xxh3_64(repr(names).encode())
        for column in (*(each.values for each in self.features), *self.exact_columns.values()):
            _add_to_digest(digest, column)
        return digest.intdigest()

    def columns(self) -> Decoded:
        return Decoded.of_stacks(self.rows, self.features)

    def exact(self) -> dict[str, pa.Array]:
        return self.exact_columns

    def records(self) -> Iterator[pa.LargeBinaryArray]:
        """In pieces, since the names in each record can take many times the room of the values."""
        batch = pa.RecordBatch.from_pydict(
            dict(column for each in self.features for column in each.columns())
        )
        size = sum(each.values.nbytes for each in self.features) + self.rows * name_bytes(batch.schema.names)
        step = ceil_div(self.rows, ceil_div(size, chunk_bytes(batch.num_columns)))
        for first in range(0, self.rows, step):
            records = encoding.encode(batch.slice(first, step))
            tfrecords.check_record_size(int(np.diff(offsets_of(records)).max()), self.source)
            yield records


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


def name_bytes(names: Sequence[str]) -> int:
    """Roughly what a record with these features takes beside their values."""
    return sum(map(len, names)) + _FEATURE_BYTES * len(names)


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
