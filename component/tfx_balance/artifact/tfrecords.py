"""Reads and writes TFRecord files, a chunk of records at a time.

TensorFlow's reader takes a GZIP file that was cut short for a whole one whenever the cut falls between two
records, and Beam's works record by record. Here the gzip trailer and every checksum must hold.
"""

import contextlib
import functools
import io
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from isal import igzip, isal_zlib

from tfx_balance.arrays import Array
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_RECORD_BYTES

CHUNK_BYTES = 8 << 20

# Few enough that small records are still in the CPU's cache when they are compressed.
_JOINED_FRAMES = 2048

_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_DAMAGE: Any = (EOFError, OSError, isal_zlib.error)
_GZIP_MAGIC = b"\x1f\x8b\x08"


def _checksums(items: Sequence[bytes]) -> Array:
    crc = np.fromiter(map(google_crc32c.value, items), "<u4", len(items))
    return (crc >> 15 | crc << 17) + np.uint32(0xA282EAD8)


@functools.lru_cache(maxsize=1 << 16)
def _header(length: int) -> bytes:
    encoded = length.to_bytes(8, "little")
    return encoded + _checksums([encoded]).tobytes()


def _length_in(header: bytes) -> int | None:
    """None if these bytes are no record's header."""
    length = int.from_bytes(header[:8], "little")
    return length if header == _header(length) else None


class _File(files.gfile.GFile):
    def readinto(self, buffer: memoryview) -> int:
        """ISA-L's gzip reader needs this, and GFile lacks it."""
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    with _File(path, "rb") as file:
        start = file.read(_HEADER_BYTES)
        file.seek(0)
        if not start and path.endswith(".gz"):
            raise EOFError("it has 0 bytes")
        if start.startswith(_GZIP_MAGIC) and _length_in(start) is None:
            with igzip.IGzipFile(fileobj=file, mode="rb") as inflated:
                yield inflated
        else:
            yield file


def starts_like_tfrecords(path: str) -> bool | None:
    """Whether the file, plain or GZIP, begins with a record's header. None if it holds nothing.

    A GZIP file too damaged to tell counts as one, so that reading it names the damage.
    """
    try:
        with _opened(path) as file:
            start = file.read(_HEADER_BYTES)
    except _DAMAGE:
        return True
    return _length_in(start) is not None if start else None


def read(path: str) -> Iterator[list[bytes]]:
    """Yields the records of a plain or GZIP file, about `CHUNK_BYTES` at a time."""
    try:
        with _opened(path) as file:
            rest, needed = b"", 0
            while data := file.read(max(CHUNK_BYTES, needed)):
                records, rest, needed = _split(rest + data, path)
                if records:
                    yield records
            if rest:
                raise EOFError("it ends inside a record")
    except _DAMAGE as error:
        raise BalanceError(
            f"{path} is truncated, corrupt or no TFRecord file: {error}. Restore it, or write it again."
        ) from None


def _split(data: bytes, path: str) -> tuple[list[bytes], bytes, int]:
    """Returns the whole records, the bytes after them, and how many more the next record needs."""
    records: list[bytes] = []
    lengths: dict[bytes, int] = {}
    at, end, size = 0, 0, len(data)
    while (start := at + _HEADER_BYTES) <= size:
        if (length := lengths.get(header := data[at:start])) is None:
            if (length := _length_in(header)) is None:
                raise OSError("a record's length fails its checksum")
            check_record_size(length, path)
            lengths[header] = length
        if (end := start + length + _FOOTER_BYTES) > size:
            break
        records.append(data[start : start + length])
        at = end
    ends = np.cumsum(np.fromiter(map(len, records), np.int64, len(records)) + _HEADER_BYTES + _FOOTER_BYTES)
    footers = np.frombuffer(data, np.uint8)[ends[:, None] + np.arange(-_FOOTER_BYTES, 0)]
    if footers.tobytes() != _checksums(records).tobytes():
        raise OSError("a record fails its checksum")
    return records, data[at:], end - size


def check_record_size(length: int, path: str) -> None:
    if length > MAX_RECORD_BYTES:
        raise BalanceError(
            f"{path} holds a record of {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}. "
            "Store such data in files of its own, and their paths in the records."
        )


def frame(records: Sequence[bytes]) -> list[bytes]:
    """Wraps each record in its length and checksums. A record that repeats need be framed only once."""
    headers = {length: _header(length) for length in set(map(len, records))}
    footers = _checksums(records).view(f"V{_FOOTER_BYTES}").tolist()
    return [headers[len(record)] + record + footer for record, footer in zip(records, footers, strict=True)]


def compress(frames: Sequence[bytes]) -> bytes:
    """The bytes of a GZIP TFRecord file. They hold no time stamp."""
    buffer = io.BytesIO()
    with igzip.IGzipFile(fileobj=buffer, mode="wb", compresslevel=2, mtime=0) as file:
        for first in range(0, len(frames), _JOINED_FRAMES):
            file.write(b"".join(frames[first : first + _JOINED_FRAMES]))
    return buffer.getvalue()
