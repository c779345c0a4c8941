"""Blocks: runs of one pool's records that are compressed and fetched together.

A block is one Zstandard frame. For n records it holds n + 1 uint32 offsets, counted from its own start, and
then the records. So b"ab" and b"c" are stored as the offsets 12, 14, 15 and then b"abc".
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import zstandard

from tfx_balance.arrays import Counts, Indices, ceil_div, owners, pack, ranges, starts
from tfx_balance.records.slices import PADDING_BYTES, Slices, at_every_byte, offsets_of

OFFSET_BYTES = 4

# Against level 1, blocks are up to a fifth larger, and inflate 1.2 to 4 times as fast.
_LEVEL = -1

# Blocks are joined and inflated in one call, but only so many that the copy stays in the processor's cache.
_JOINED_BYTES = 512 << 10

Frame = bytes


class Blocks:
    """Numbers the rows and the blocks of pools that lie end to end.

    Pools of 5 and 2 rows, in blocks of 2 and 4, have the blocks [0, 1], [2, 3], [4] and [5, 6].
    """

    def __init__(self, sizes: Counts, block_rows: Counts) -> None:
        self._sizes, self._block_rows = np.asarray(sizes, np.int64), np.asarray(block_rows, np.int64)
        blocks = ceil_div(self._sizes, self._block_rows)
        self._first_row, self.first_block = starts(self._sizes), starts(blocks)
        self.rows, self.count = int(self._sizes.sum()), int(blocks.sum())

    def find(self, rows: Indices) -> tuple[Indices, Indices]:
        """The block of each row, and the row's number in it."""
        pool = np.searchsorted(self._first_row, rows, side="right") - 1
        block, within = np.divmod(rows - self._first_row[pool], self._block_rows[pool])
        return self.first_block[pool] + block, within

    def pool_of(self, blocks: Indices) -> Indices:
        return np.searchsorted(self.first_block, blocks, side="right") - 1

    def rows_of(self, blocks: Indices) -> tuple[Indices, Counts]:
        """The first row of each block, and how many it has."""
        pool = self.pool_of(blocks)
        before = (blocks - self.first_block[pool]) * self._block_rows[pool]
        return self._first_row[pool] + before, np.minimum(self._block_rows[pool], self._sizes[pool] - before)


def choose_block_rows(pool_sizes: Counts, record_bytes: Counts) -> Counts:
    """How many records of each stratum go into one block, given their mean size.

    A pool gets at least 32 blocks, so that shuffling by block mixes it well. A streaming reader has a few
    hundred blocks open at once, and a few of every pool. So a split gets some thousands of blocks, and they
    shrink as pools multiply. Below 2 kB, though, a block would cost more in its table and in requests than it saves.
    """
    record_bytes = np.maximum(record_bytes, 1)
    most_bytes = np.clip((16 << 20) // max(np.count_nonzero(pool_sizes), 1), 16 << 10, 128 << 10)
    most_bytes = min(most_bytes, int(pool_sizes @ record_bytes) // 4096)
    rows = np.maximum(np.minimum(pool_sizes // 32, most_bytes // record_bytes), (2 << 10) // record_bytes)
    return np.clip(rows, 1, 256)


def compress(records: pa.LargeBinaryArray, rows_by_block: Counts) -> Iterator[bytes]:
    """Yields the frame of each block."""
    offsets, first = offsets_of(records), starts(rows_by_block)
    entries = rows_by_block + 1
    shift = OFFSET_BYTES * entries - offsets[first]
    headers = (offsets[ranges(first, entries)] + shift[owners(entries)]).astype("<u4").data
    data = memoryview(records.buffers()[2] or b"")
    compressor = zstandard.ZstdCompressor(level=_LEVEL)
    bounds = (starts(entries), np.cumsum(entries), offsets[first], offsets[first + rows_by_block])
    for header, header_end, start, end in np.column_stack(bounds).tolist():
        yield compressor.compress(b"".join((headers[header:header_end], data[start:end])))


def inflate(
    frames: Sequence[Frame], frame_of: Indices, row_in_block: Indices, most_bytes: int
) -> Iterator[Slices]:
    """Yields record `row_in_block[i]` of block `frames[frame_of[i]]` for every i, where `frame_of` ascends.

    About `most_bytes` are inflated at a time, and meanwhile other threads can run.
    """
    sizes = np.fromiter(map(zstandard.frame_content_size, frames), np.int64, len(frames))
    first_byte = starts(sizes)
    decompressor = zstandard.ZstdDecompressor()
    for some in pack(sizes, most_bytes):
        data = np.empty(sizes[some].sum() + PADDING_BYTES, np.uint8)
        data[-PADDING_BYTES:] = 0
        _inflate_into(data.data, frames[some], sizes[some], decompressor)
        first, end = frame_of.searchsorted([some.start, some.stop])
        block_start = first_byte[frame_of[first:end]] - first_byte[some.start]
        offsets, entry = at_every_byte(data, "<u4"), block_start + OFFSET_BYTES * row_in_block[first:end]
        yield Slices(data, block_start + offsets[entry], block_start + offsets[entry + OFFSET_BYTES])


def _inflate_into(
    data: memoryview, frames: Sequence[Frame], sizes: Counts, decompressor: zstandard.ZstdDecompressor
) -> None:
    first_byte = starts(sizes)
    for some in pack(list(map(len, frames)), _JOINED_BYTES):
        joined = decompressor.stream_reader(b"".join(frames[some]), read_across_frames=True)
        joined.readinto(data[first_byte[some.start] :])
