"""Reads and writes TFRecord files, a chunk of records at a time.

TensorFlow's reader takes a GZIP file that was cut short for a whole one whenever the cut falls between two
records, and Beam's works record by record. Here the gzip trailer and every checksum must hold.
"""

import contextlib
import struct
from collections.abc import Iterable, Iterator
from typing import IO

import google_crc32c
from isal import igzip, isal_zlib

from tfx_balance import files
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_RECORD_BYTES

CHUNK_BYTES = 8 << 20

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_GZIP_MAGIC = b"\x1f\x8b"


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_header(data: bytes) -> bool:
    return len(data) == _HEADER.size and _HEADER.unpack(data)[1] == _checksum(data[:8])


class _File(files.gfile.GFile):  # type: ignore[name-defined]
    def readinto(self, buffer: memoryview) -> int:
        """ISA-L's gzip reader needs this, and GFile lacks it."""
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    with _File(path, "rb") as file:
        start = file.read(_HEADER.size)
        file.seek(0)
        if not start and path.endswith(".gz"):
            raise EOFError("it has 0 bytes")
        if start.startswith(_GZIP_MAGIC) and not _is_header(start):
            with igzip.IGzipFile(fileobj=file, mode="rb") as inflated:
                yield inflated
        else:
            yield file


def starts_like_tfrecords(path: str) -> bool | None:
    """Whether the file, plain or GZIP, begins with a record's header. None if it holds nothing."""
    try:
        with _opened(path) as file:
            start = file.read(_HEADER.size)
    except (EOFError, OSError, isal_zlib.error):
        return False
    return _is_header(start) if start else None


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
    except (EOFError, OSError, isal_zlib.error) as error:
        raise BalanceError(
            f"{path} is truncated, corrupt or no TFRecord file: {error}. Restore it, or write it again."
        ) from None


def _split(data: bytes, path: str) -> tuple[list[bytes], bytes, int]:
    """Returns the whole records, the bytes after them, and how many more the next record needs."""
    records: list[bytes] = []
    lengths: dict[bytes, int] = {}
    at = needed = 0
    while len(header := data[at : at + _HEADER.size]) == _HEADER.size:
        if (length := lengths.get(header)) is None:
            if not _is_header(header):
                raise OSError("a record's length fails its checksum")
            length = lengths[header] = _HEADER.unpack(header)[0]
            check_record_size(length, path)
        end = at + _HEADER.size + length
        if (needed := end + _FOOTER.size - len(data)) > 0:
            break
        records.append(data[end - length : end])
        if _checksum(records[-1]) != _FOOTER.unpack_from(data, end)[0]:
            raise OSError("a record fails its checksum")
        at = end + _FOOTER.size
    return records, data[at:], needed


def check_record_size(length: int, path: str) -> None:
    if length > MAX_RECORD_BYTES:
        raise BalanceError(
            f"{path} holds a record of {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}. "
            "Store such data in files of its own, and their paths in the records."
        )


def frame(records: Iterable[bytes]) -> list[bytes]:
    """Wraps each record in its length and checksums. A record that repeats need be framed only once."""
    headers: dict[int, bytes] = {}
    frames = []
    for record in records:
        if (header := headers.get(length := len(record))) is None:
            header = headers[length] = _HEADER.pack(length, _checksum(length.to_bytes(8, "little")))
        frames.append(header + record + _FOOTER.pack(_checksum(record)))
    return frames


def compress(frames: Iterable[bytes]) -> bytes:
    """The bytes of a GZIP TFRecord file. They hold no time, so a retried task writes the same ones."""
    return bytes(igzip.compress(b"".join(frames), compresslevel=2, mtime=0))
