"""Pool files: a stretch of whole blocks, and then the table of those blocks.

A split's pools lie end to end in order of stratum, and rows are counted over them all. Which rows a block
holds follows from the pools' sizes and block rows, so only where it lies has to be looked up.
"""

import dataclasses
from collections.abc import Sequence

import google_crc32c
import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Counts, Indices, ceil_div, groups, starts
from tfx_balance.artifact import blocks, files
from tfx_balance.artifact.damage import DamageError

# A block's bytes in the file, the checksum of those, and the length of its longest record.
TABLE_ENTRY = np.dtype([("size", "<u4"), ("crc32c", "<u4"), ("longest", "<u4")])

# A table entry, with the number of the block's file and its place there.
LOCATION = np.dtype([*TABLE_ENTRY.descr, ("file", "<u4"), ("offset", "<i8")])

# `read` inflates about this much at a time, so that a few rows from many blocks take little memory.
_PORTION_BYTES = 8 << 20

Frame = bytes | memoryview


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


def crc32c(data: bytes | memoryview) -> int:
    return int(google_crc32c.value(data))


def encode(records: pa.LargeBinaryArray, rows_by_block: Counts) -> tuple[bytes, PoolFile]:
    """The bytes of the file that holds these records, cut into blocks of these sizes, and its description."""
    rows_by_block = np.asarray(rows_by_block, np.int64)
    if rows_by_block.sum() != len(records) or not len(records) or not rows_by_block.all():
        raise ValueError(f"Blocks of {rows_by_block} rows cannot hold {len(records):,} records.")
    lengths = np.diff(blocks.offsets_of(records))
    frames = list(blocks.compress(records, rows_by_block))
    entries = np.empty(len(frames), TABLE_ENTRY)
    entries["size"], entries["crc32c"] = list(map(len, frames)), list(map(crc32c, frames))
    entries["longest"] = np.maximum.reduceat(lengths, starts(rows_by_block))
    table = entries.tobytes()
    data = b"".join([*frames, table])
    return data, PoolFile(len(records), len(data), len(frames), int(lengths.sum()), crc32c(table))


class StoredPools:
    """Reads rows of pools that lie end to end. It loads a file's table when it first needs it.

    The files of several splits can be given one after another, with their pools in the same order.
    """

    def __init__(
        self, paths: Sequence[str], files: Sequence[PoolFile], sizes: Counts, block_rows: Counts
    ) -> None:
        self._paths, self._files = list(paths), list(files)
        self._sizes, self._block_rows = np.asarray(sizes, np.int64), np.asarray(block_rows, np.int64)
        self._first_row = starts(self._sizes)
        self._first_block = starts(ceil_div(self._sizes, self._block_rows))
        self._first_block_of_file = starts(np.array([file.blocks for file in files], np.int64))
        self._tables: dict[int, Array] = {}

    def __len__(self) -> int:
        return int(self._sizes.sum())

    def find(self, rows: Indices) -> tuple[Indices, Indices]:
        """The block of each row, counted over all files, and the row's place in it."""
        pool = np.searchsorted(self._first_row, rows, side="right") - 1
        block, place = np.divmod(rows - self._first_row[pool], self._block_rows[pool])
        return self._first_block[pool] + block, place

    def rows_in(self, block_numbers: Indices) -> Counts:
        pool = np.searchsorted(self._first_block, block_numbers, side="right") - 1
        before = (block_numbers - self._first_block[pool]) * self._block_rows[pool]
        return np.minimum(self._block_rows[pool], self._sizes[pool] - before)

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
        """The frames of these blocks, checked. All their requests are made together."""
        paths = [self._paths[number] for number in locations["file"].tolist()]
        offsets = locations["offset"].tolist()
        frames = _read_ranges(list(zip(paths, offsets, locations["size"].tolist(), strict=True)))
        for wrong in np.flatnonzero(locations["crc32c"] != list(map(google_crc32c.value, frames))):
            raise DamageError(paths[wrong], f"fails its checksum at byte {offsets[wrong]:,}")
        return frames

    def read(self, rows: Indices) -> pa.LargeBinaryArray:
        """The records at these ascending rows."""
        if not len(rows):
            return pa.array([], pa.large_binary())
        block_of_row, places = self.find(np.asarray(rows, np.int64))
        opens = np.diff(block_of_row, prepend=-1) != 0
        frames = self.fetch(self.locate(block_of_row[opens]))
        portions = take(frames, np.cumsum(opens) - 1, places)
        return portions[0] if len(portions) == 1 else pa.concat_arrays(portions)

    def _load_tables(self, numbers: list[int]) -> None:
        ends = {n: self._files[n].blocks * TABLE_ENTRY.itemsize for n in numbers if not self._files[n].table}
        spans = [(self._paths[n], self._files[n].size - size, size) for n, size in ends.items()]
        fetched = dict(zip(ends, _read_ranges(spans), strict=True)) if spans else {}
        for number in numbers:
            data = self._files[number].table or fetched[number]
            if crc32c(data) != self._files[number].table_crc32c:
                raise DamageError(self._paths[number], "fails the checksum of its table")
            entries = np.frombuffer(data, TABLE_ENTRY)
            table = np.empty(len(entries), LOCATION)
            table[list(TABLE_ENTRY.names or ())] = entries
            table["file"], table["offset"] = number, starts(entries["size"])
            self._tables[number] = table


def take(frames: Sequence[Frame], frame_of: Indices, places: Indices) -> list[pa.LargeBinaryArray]:
    """Record `places[i]` of block `frames[frame_of[i]]`, in portions. Each frame is used, in order."""
    sizes = np.fromiter(map(blocks.inflated_size, frames), np.int64, len(frames))
    first_byte = starts(sizes)
    edges = np.append(np.flatnonzero(np.diff(first_byte // _PORTION_BYTES, prepend=-1)), len(frames))
    row_edges = np.searchsorted(frame_of, edges)
    portions = []
    for low, high, first, end in zip(edges, edges[1:], row_edges, row_edges[1:], strict=False):
        inflated = blocks.inflate(frames[low:high], int(sizes[low:high].sum()))
        block_starts = first_byte[frame_of[first:end]] - first_byte[low]
        portions.append(blocks.take(inflated, block_starts, places[first:end]))
    return portions


def _read_ranges(spans: list[tuple[str, int, int]]) -> list[Frame]:
    try:
        return list(files.read_ranges(spans))
    except (FileNotFoundError, EOFError):
        for path, end in {path: offset + size for path, offset, size in sorted(spans)}.items():
            if (found := files.size(path)) is None or found < end:
                raise DamageError(path, "is missing" if found is None else "was cut short") from None
        raise
