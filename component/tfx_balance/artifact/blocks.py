"""Pool files, and their blocks: runs of one pool's records that are compressed and fetched together.

A block is one Zstandard frame. For n records it holds n + 1 uint32 offsets, counted from its own start, and
then the records. So b"ab" and b"c" are stored as the offsets 12, 14, 15 and then b"abc".

A pool file is a stretch of whole blocks, and then the table of those blocks. A split's pools lie end to end in order
of stratum, and rows are counted over them all. Which rows a block holds follows from the pools' sizes and block rows,
so only where it lies has to be looked up.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import google_crc32c
import numpy as np
import pyarrow as pa
import zstandard

from tfx_balance.arrays import Array, Counts, Indices, ceil_div, groups, owners, pack, ranges, starts
from tfx_balance.artifact.damage import DamageError
from tfx_balance.records import slices
from tfx_balance.records.slices import PADDING_BYTES, Slices, at_every_byte, offsets_of
from tfx_balance.storage import files

OFFSET_BYTES = 4

# Against level 1, blocks are up to a fifth larger, and inflate 1.2 to 4 times as fast.
_LEVEL = -1

# Blocks are joined and inflated in one call, but only so many that the copy stays in the processor's cache.
_JOINED_BYTES = 512 << 10

Frame = bytes

# A block's bytes in the file, and the checksum of those.
TABLE_ENTRY = np.dtype([("size", "<u4"), ("crc32c", "<u4")])

# A table entry, with the number of the block's file and its offset there.
LOCATION = np.dtype([*TABLE_ENTRY.descr, ("file", "<u4"), ("offset", "<i8")])

# About this much is inflated or compressed at a time. It stays in the cache, and needs no fresh memory.
_INFLATED_BYTES = 2 << 20

# Beyond this size, several requests at once are faster than one.
_REQUEST_BYTES = 8 << 20

crc32c: Callable[[bytes], int] = google_crc32c.value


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


@dataclasses.dataclass(frozen=True)
class PoolFile:
    """What the manifest says of one pool file.

    Attributes:
        rows, blocks: How many it holds.
        size: Its length in bytes.
        record_bytes: The total length of its records. For format 1, an upper bound.
        table_crc32c: The checksum of its table, which holds the checksums of its blocks.
        table: Only for format 1, whose files end without one.
    """

    rows: int
    size: int
    blocks: int
    record_bytes: int
    table_crc32c: int
    table: bytes | None = dataclasses.field(default=None, repr=False)


def encode(records: pa.LargeBinaryArray, order: Indices, rows_by_block: Counts) -> tuple[Array, PoolFile]:
    """The bytes of the file that holds the records in this order, in blocks of these sizes, and its description."""
    if not 0 < len(order) == rows_by_block.sum() or not rows_by_block.all():
        raise ValueError(f"Blocks of {rows_by_block} rows cannot hold {len(order):,} records.")
    edges = np.append(0, rows_by_block.cumsum())
    block_bytes = np.add.reduceat(np.diff(offsets_of(records))[order], edges[:-1])

    def frames_of(some: slice) -> list[bytes]:
        return list(compress(records.take(order[edges[some.start] : edges[some.stop]]), rows_by_block[some]))

    frames = [*itertools.chain(*files.in_threads(frames_of, pack(block_bytes, _INFLATED_BYTES), 2))]
    entries = np.empty(len(frames), TABLE_ENTRY)
    entries["size"], entries["crc32c"] = list(map(len, frames)), list(map(crc32c, frames))
    table = entries.tobytes()
    data = slices.join([*frames, table])
    return data, PoolFile(len(order), len(data), len(frames), int(block_bytes.sum()), crc32c(table))


class StoredPools:
    """Reads rows of pools that lie end to end. It loads a file's table when it first needs it.

    The files of several splits can be given one after another, with their pools in the same order.
    """

    def __init__(
        self, paths: Sequence[str], files: Sequence[PoolFile], sizes: Counts, block_rows: Counts
    ) -> None:
        self._paths, self._files = list(paths), list(files)
        self.blocks = Blocks(sizes, block_rows)
        self._first_block_of_file = starts(np.array([file.blocks for file in files], np.int64))
        self._tables: dict[int, Array] = {}

    def __len__(self) -> int:
        return self.blocks.rows

    def locate(self, block_numbers: Indices) -> Array:
        """The `LOCATION` of each block."""
        file_of = np.searchsorted(self._first_block_of_file, block_numbers, side="right") - 1
        by_file = dict(groups(file_of))
        self._load_tables([number for number in by_file if number not in self._tables])
        found = np.empty(len(block_numbers), LOCATION)
        for number, members in by_file.items():
            found[members] = self._tables[number][block_numbers[members] - self._first_block_of_file[number]]
        return found

    def fetch(self, locations: Array) -> list[Frame]:
        """The frames of these blocks, checked. Neighbours share a request, and all requests are made together."""
        if not len(locations):
            return []
        file, begin, sizes = locations["file"], locations["offset"], locations["size"].astype(np.int64)
        opens = np.ones(len(file), bool)
        opens[1:] = (file[1:] != file[:-1]) | (begin[1:] != (begin + sizes)[:-1])
        opens[[some.start for some in pack(sizes, _REQUEST_BYTES)]] = True
        first, request = opens.nonzero()[0], opens.cumsum() - 1
        paths = map(self._paths.__getitem__, file[first].tolist())
        lengths = np.add.reduceat(sizes, first).tolist()
        fetched = _read_ranges(list(zip(paths, begin[first].tolist(), lengths, strict=True)))
        within = begin - begin[first][request]
        bounds = zip(request.tolist(), within.tolist(), (within + sizes).tolist(), strict=True)
        frames = [fetched[number][low:high] for number, low, high in bounds]
        for wrong in np.flatnonzero(locations["crc32c"] != np.fromiter(map(crc32c, frames), np.uint32)):
            raise DamageError(self._paths[file[wrong]], f"fails its checksum at byte {begin[wrong]:,}")
        return frames

    def read(self, rows: Indices) -> pa.LargeBinaryArray:
        """The records at these ascending rows."""
        block_of_row, row_in_block = self.blocks.find(np.asarray(rows, np.int64))
        opens = np.diff(block_of_row, prepend=-1) != 0
        frames = self.fetch(self.locate(block_of_row[opens]))
        inflated = inflate(frames, np.cumsum(opens) - 1, row_in_block, _INFLATED_BYTES)
        return slices.concatenate([records.to_arrow() for records in inflated])

    def _load_tables(self, numbers: list[int]) -> None:
        ends = {n: self._files[n].blocks * TABLE_ENTRY.itemsize for n in numbers if not self._files[n].table}
        ranges = [(self._paths[n], self._files[n].size - size, size) for n, size in ends.items()]
        fetched = dict(zip(ends, _read_ranges(ranges), strict=True)) if ranges else {}
        for number in numbers:
            data = self._files[number].table or fetched[number]
            if crc32c(data) != self._files[number].table_crc32c:
                raise DamageError(self._paths[number], "fails the checksum of its table")
            entries = np.frombuffer(data, TABLE_ENTRY)
            table = np.empty(len(entries), LOCATION)
            table[list(TABLE_ENTRY.names or ())] = entries
            table["file"], table["offset"] = number, starts(entries["size"])
            self._tables[number] = table


def _read_ranges(ranges: list[files.Range]) -> list[Frame]:
    try:
        return files.read_ranges(ranges)
    except (FileNotFoundError, EOFError):
        for path, end in {path: offset + size for path, offset, size in sorted(ranges)}.items():
            if (found := files.size(path)) is None or found < end:
                raise DamageError(path, "is missing" if found is None else "was cut short") from None
        raise
