"""Blocks: runs of one pool's records that are compressed and fetched together.

A block is one Zstandard frame. For n records it holds n + 1 uint32 offsets, counted from its own start, and
then the records. So b"ab" and b"c" are stored as the offsets 12, 14, 15 and then b"abc".
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import zstandard

from tfx_balance.arrays import Array, Counts, Indices, owners, ranges, starts

OFFSET_BYTES = 4


def choose_block_rows(pool_sizes: Counts, record_bytes: Counts) -> Counts:
    """How many records of each stratum go into one block, given their mean size.

    A pool gets at least 32 blocks, so that shuffling by block mixes it well. A streaming reader needs a
    few blocks of every pool at once, so blocks shrink as pools multiply. Below 2 kB, though, a block would
    cost more in its table and in requests than it saves.
    """
    record_bytes = np.maximum(record_bytes, 1)
    most_bytes = np.clip((16 << 20) // max(np.count_nonzero(pool_sizes), 1), 16 << 10, 128 << 10)
    rows = np.maximum(np.minimum(pool_sizes // 32, most_bytes // record_bytes), (2 << 10) // record_bytes)
    return np.clip(rows, 1, 256)


def offsets_of(records: pa.LargeBinaryArray) -> Indices:
    """Where each record begins in the array's data buffer, and then where the last one ends."""
    return np.frombuffer(records.buffers()[1], np.int64, len(records) + 1, 8 * records.offset)


def compress(records: pa.LargeBinaryArray, rows_by_block: Counts) -> Iterator[bytes]:
    """Yields the frame of each block."""
    offsets, first = offsets_of(records), starts(rows_by_block)
    entries = rows_by_block + 1
    shift = OFFSET_BYTES * entries - offsets[first]
    headers = (offsets[ranges(first, entries)] + shift[owners(entries)]).astype("<u4").data
    data = memoryview(records.buffers()[2] or b"")
    compressor = zstandard.ZstdCompressor(level=1)
    spans = (starts(entries), np.cumsum(entries), offsets[first], offsets[first + rows_by_block])
    for header, header_end, start, end in np.column_stack(spans).tolist():
        yield compressor.compress(b"".join((headers[header:header_end], data[start:end])))


def inflate(frames: Sequence[bytes | memoryview], inflated_bytes: int) -> Array:
    """These blocks end to end, as bytes. It is one call for them all, during which other threads can run."""
    inflated = np.empty(inflated_bytes, np.uint8)
    zstandard.ZstdDecompressor().stream_reader(b"".join(frames), read_across_frames=True).readinto(
        inflated.data
    )
    return inflated


def inflated_size(frame: bytes | memoryview) -> int:
    return zstandard.frame_content_size(frame)


def take(inflated: Array, block_starts: Indices, places: Indices) -> pa.LargeBinaryArray:
    """Copies out record `places[i]` of the block that begins at `block_starts[i]`, for every i."""
    # A uint32 at every byte, since a block can begin anywhere.
    numbers: Array = np.ndarray(len(inflated) - OFFSET_BYTES + 1, "<u4", inflated, strides=(1,))
    entry = block_starts + OFFSET_BYTES * places
    bounds = np.empty(2 * len(places), np.int64)
    bounds[0::2] = block_starts + numbers[entry]
    bounds[1::2] = block_starts + numbers[entry + OFFSET_BYTES]
    # Seen through these bounds, every second value is a record, and the others are what lies between.
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(inflated)]
    with_gaps = pa.LargeBinaryArray.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
    return with_gaps.take(np.arange(0, len(bounds), 2))
