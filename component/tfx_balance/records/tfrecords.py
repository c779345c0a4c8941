"""Reads and writes TFRecord files, a chunk of records at a time.

TensorFlow's reader takes a GZIP file that was cut short for a whole one whenever the cut falls between two
records, and Beam's works record by record. Here the end of the compressed stream and every checksum must hold.
"""

import contextlib
import functools
import io
import itertools
import re
import struct
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from isal import igzip, isal_zlib

from tfx_balance.arrays import Array, Indices, pack
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_RECORD_BYTES
from tfx_balance.records import slices
from tfx_balance.records.slices import Slices, at_every_byte, offsets_of

# From 8 MiB on, Arrow gives memory back to the system at once, and getting it again costs more than filling it.
CHUNK_BYTES = 4 << 20

# Few enough that they are still in the CPU's cache when they are compressed.
_JOINED_BYTES = 1 << 20

_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_AROUND_BYTES = _HEADER_BYTES + _FOOTER_BYTES
_length_at = struct.Struct("<Q").unpack_from
_GZIP_MAGIC = b"\x1f\x8b\x08"
_AS_GZIP = 16 + isal_zlib.MAX_WBITS
_ZLIB_MAGIC = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")

# What may be a header: a length below 2 ** 32, and a checksum that is not 0.
_MAYBE_HEADER = re.compile(rb"(?=....\0\0\0\0(?!\0\0\0\0))", re.DOTALL)

# A place counts as the start of a record if headers follow one another from it for this many bytes.
_PROOF_BYTES = 1 << 20


class _DamageError(Exception):
    """A checksum fails."""


_DAMAGE: Any = (_DamageError, EOFError, igzip.BadGzipFile, isal_zlib.error)


class Stretch(NamedTuple):
    """The bytes from `start` to `end` of a plain file that has `size`."""

    start: int
    end: int
    size: int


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


class _Rejoined(io.RawIOBase):
    """A stream whose first bytes have been read already, so that a store is not asked for them twice."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        done = self._start.readinto(buffer)
        return int(done + self._rest.readinto(memoryview(buffer)[done:]))  # type: ignore[attr-defined]


class _ZlibFile:
    def __init__(self, file: Any) -> None:
        self._file, self._inflater = file, isal_zlib.decompressobj()

    def read(self, size: int) -> bytes:
        pieces = []
        while size and not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._file.read(_JOINED_BYTES)
            pieces.append(self._inflater.decompress(data, size))
            size -= len(pieces[-1])
            if not data and not pieces[-1] and not self._inflater.eof:
                raise EOFError("its ZLIB stream has no end")
        if self._inflater.eof and (self._inflater.unused_data or self._file.read(1)):
            raise _DamageError("bytes follow the end of its ZLIB stream")
        return b"".join(pieces)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    """The file's bytes, inflated if they are compressed."""
    with files.open_read(path) as raw:
        start = raw.read(_HEADER_BYTES)
        if not start and path.endswith(".gz"):
            raise EOFError("it has 0 bytes")
        file = _Rejoined(start, raw)
        if _length_in(start) is not None or not start.startswith((_GZIP_MAGIC, *_ZLIB_MAGIC)):
            yield io.BufferedReader(file)
        elif start.startswith(_GZIP_MAGIC):
            with igzip.IGzipFile(fileobj=file, mode="rb") as inflated:
                yield inflated
        else:
            yield _ZlibFile(file)


def is_plain(path: str) -> bool:
    """Whether a file of at least a header's length begins with one, and so is not compressed."""
    return _length_in(files.read_ranges([(path, 0, _HEADER_BYTES)])[0]) is not None


def starts_like_tfrecords(path: str) -> bool | None:
    """Whether the file, plain, GZIP or ZLIB, begins with a record's header. None if it holds nothing.

    A GZIP file too damaged to tell counts as one, so that reading it names the damage. The two bytes that open
    a ZLIB stream say too little for that.
    """
    file = None
    try:
        with _opened(path) as file:
            start = file.read(_HEADER_BYTES)
    except _DAMAGE:
        return not isinstance(file, _ZlibFile)
    return _length_in(start) is not None if start else None


def read(path: str, stretch: Stretch | None = None) -> Iterator[pa.LargeBinaryArray]:
    """Yields the records of a file, or those that begin in a stretch of it, about `CHUNK_BYTES` at a time."""
    try:
        if stretch is None:
            with _opened(path) as file:
                yield from _chunks(file, path, sys.maxsize)
        else:
            start, end = (_next_record(path, at, stretch.size) for at in (stretch.start, stretch.end))
            with files.open_read(path, start) as file:
                yield from _chunks(file, path, end - start)
    except _DAMAGE as error:
        hint = (
            " If its records hold TFRecord files of their own, compress it, so that it is read in one piece."
        )
        raise BalanceError(
            f"{path} is truncated, corrupt or no TFRecord file: {error}. Restore it, or write it again."
            + hint * (stretch is not None)
        ) from None


def _pieces(file: Any, length: int) -> Generator[bytes, None, None]:
    """Another thread reads and inflates the next piece meanwhile, unless the file is too small to be worth one."""
    sizes = (min(CHUNK_BYTES, length - done) for done in range(0, length, CHUNK_BYTES))
    yield (first := file.read(next(sizes, 0)))
    if len(first) == CHUNK_BYTES:
        yield from files.in_threads(file.read, sizes, 1)


def _chunks(file: Any, path: str, length: int) -> Iterator[pa.LargeBinaryArray]:
    waiting, missing = [], 0
    with contextlib.closing(_pieces(file, length)) as pieces:
        for piece in itertools.takewhile(len, pieces):
            waiting.append(piece)
            if (missing := missing - len(piece)) <= 0:
                records, rest, missing = _split(b"".join(waiting), path)
                waiting = [rest]
                if len(records):
                    yield records
    if any(waiting):
        raise EOFError("it ends inside a record")


def _next_record(path: str, offset: int, size: int) -> int:
    """Where the first record from this offset on begins.

    If bytes inside a record pass for that, the stretch before ends inside a record, and so the read fails.
    """
    while 0 < offset < size:
        data = files.read_ranges([(path, offset, min(2 * _PROOF_BYTES, size - offset))])[0]
        at = 0
        while (
            found := _MAYBE_HEADER.search(data, at, _PROOF_BYTES + _HEADER_BYTES)
        ) and found.start() < _PROOF_BYTES:
            at = found.start()
            while (length := _length_in(data[at : at + _HEADER_BYTES])) is not None:
                at += length + _AROUND_BYTES
            if (
                at > found.start()
                and at + _HEADER_BYTES > len(data)
                and (offset + len(data) < size or offset + at == size)
            ):
                return offset + found.start()
            at = max(at, found.start() + 1)
        offset += _PROOF_BYTES
    return min(offset, size)


def _split(data: bytes, path: str) -> tuple[pa.LargeBinaryArray, bytes, int]:
    """Returns the whole records, the bytes after them, and how many more the next record needs."""
    at, last, found = 0, len(data) - _HEADER_BYTES, []
    while at <= last:
        found.append(at)
        at += _length_at(data, at)[0] + _AROUND_BYTES
    if not found:
        return pa.array([], pa.large_binary()), data, 0
    array, headers = np.frombuffer(data, np.uint8), np.array(found)
    lengths = at_every_byte(array, "<u8")[headers]
    if at_every_byte(array, f"V{_HEADER_BYTES}")[headers].tobytes() != _headers(lengths).tobytes():
        raise _DamageError("a record's length fails its checksum")
    check_record_size(int(lengths.max()), path)

    whole = len(found) - (at > len(data))
    begin = headers[:whole] + _HEADER_BYTES
    end = begin + lengths[:whole].astype(np.int64)
    records = Slices(array, begin, end).to_arrow()
    if (at_every_byte(array, "<u4")[end] != _footers(records)).any():
        raise _DamageError("a record fails its checksum")
    return records, data[found[-1] if whole < len(found) else at :], max(at - len(data), 0)


def _headers(lengths: Array) -> Array:
    distinct, which = np.unique(lengths, return_inverse=True)
    return np.frombuffer(b"".join(map(_header, distinct.tolist())), f"V{_HEADER_BYTES}").take(which)


def _footers(records: pa.LargeBinaryArray) -> Array:
    return _checksums(records.to_numpy(zero_copy_only=False))


def check_record_size(length: int, path: str) -> None:
    if length > MAX_RECORD_BYTES:
        raise BalanceError(
            f"{path} holds a record of {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}. "
            "Store such data in files of its own, and their paths in the records."
        )


def frame(records: pa.LargeBinaryArray | Sequence[bytes]) -> pa.LargeBinaryArray:
    """Wraps each record in its length and checksums."""
    records = records if isinstance(records, pa.Array) else pa.array(records, pa.large_binary())
    lengths, nothing = np.diff(offsets_of(records)), pa.scalar(b"", pa.large_binary())
    return slices.concatenate(
        [
            pc.binary_join_element_wise(
                _as_binary(_headers(lengths[some])),
                records[some],
                _as_binary(_footers(records[some])),
                nothing,
            )
            for some in pack(lengths, _JOINED_BYTES)
        ]
    )


def _as_binary(items: Array) -> pa.LargeBinaryArray:
    return slices.from_lengths(np.full(len(items), items.itemsize), items.view(np.uint8))


def compress(frames: pa.LargeBinaryArray, order: Indices | None = None) -> Array:
    """The bytes of a GZIP TFRecord file, with no time stamp. `order` may name a frame many times."""
    order = np.arange(len(frames)) if order is None else order
    deflater = isal_zlib.compressobj(level=2, wbits=_AS_GZIP)
    pieces = [
        deflater.compress(slices.bytes_of(frames.take(order[some])))
        for some in pack(np.diff(offsets_of(frames))[order], _JOINED_BYTES)
    ]
    return slices.join([*pieces, deflater.flush()])
