"""Pool files: compressed blocks of one class each, and the index that locates them."""

import struct
from collections.abc import Collection, Iterable

import google_crc32c
import numpy as np
import zstandard

from tfx_balance.arrays import Array

# One entry for each block, in order of class and then of pool row.
INDEX_ENTRY = np.dtype(
    [
        ("class", "<u4"),
        ("records", "<u4"),
        ("file", "<u4"),
        ("offset", "<u8"),
        ("size", "<u4"),
        ("crc32c", "<u4"),
        ("longest", "<u4"),
    ]
)

_BOUNDS = struct.Struct("<II")


def choose_block_rows(pool_sizes: Array, record_bytes: Array) -> Array:
    """How many records of each class go into one block, given their mean size.

    A pool gets at least 32 blocks, so that shuffling by block mixes it well. A streaming reader needs a
    few blocks of every class at once, so blocks shrink as classes multiply. Below 2 kB, though, a block
    would cost more in the index and in requests than it saves.
    """
    most_bytes = np.clip((32 << 20) // len(pool_sizes), 16 << 10, 64 << 10)
    rows = np.maximum(np.minimum(pool_sizes // 32, most_bytes // record_bytes), (2 << 10) // record_bytes)
    return np.clip(rows, 1, 256)


def encode_file(number: int, blocks: Iterable[tuple[int, Collection[bytes]]]) -> tuple[bytes, Array]:
    """Turns (class, records) pairs into the bytes of pool file `number` and its index entries."""
    compressor = zstandard.ZstdCompressor(level=3)
    frames, entries, offset = [], [], 0
    for position, records in blocks:
        lengths = [len(record) for record in records]
        bounds = np.cumsum([4 * (len(records) + 1), *lengths]).astype("<u4")
        frame = compressor.compress(b"".join([bounds.tobytes(), *records]))
        crc = google_crc32c.value(frame)
        entries.append((position, len(records), number, offset, len(frame), crc, max(lengths)))
        frames.append(frame)
        offset += len(frame)
    return b"".join(frames), np.array(entries, INDEX_ENTRY)


class BlockDecoder:
    """Takes records out of blocks. Not for use by two threads at once."""

    def __init__(self) -> None:
        self._decompress = zstandard.ZstdDecompressor().decompress

    def records(self, frame: bytes, crc32c: int, rows: Iterable[int]) -> list[bytes] | None:
        """These rows of the block, or None if the block is damaged."""
        if google_crc32c.value(frame) != crc32c:
            return None
        block, bounds = self._decompress(frame), _BOUNDS.unpack_from
        return [block[slice(*bounds(block, 4 * row))] for row in rows]
