"""The bytes of TFRecord files: framing, checksums and compression, a chunk of records at a time.

TensorFlow's reader takes a GZIP file that was cut short for a whole one whenever the cut falls between two
records, and Beam's works record by record. Here the end of the compressed stream and every checksum must hold.
"""

import concurrent.futures
import functools
import io
import itertools
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from isal import igzip, isal_zlib

from tfx_balance.arrays import Array, Indices, pack
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_RECORD_BYTES
from tfx_balance.records import slices
from tfx_balance.records.slices import Slices, at_every_byte, offsets_of

# From 8 MiB on, Arrow gives memory back to the system at once, and getting it again costs more than filling it.
CHUNK_BYTES = 4 << 20

# Few enough that they are still in the CPU's cache when they are compressed.
_JOINED_BYTES = 1 << 20

_LEVEL, _LEAST_SAVING = 2, 0.05

HEADER_BYTES = 12
_FOOTER_BYTES = 4
_AROUND_BYTES = HEADER_BYTES + _FOOTER_BYTES
_length_at = struct.Struct("<Q").unpack_from
_GZIP_MAGIC = b"\x1f\x8b\x08"
_AS_GZIP = 16 + isal_zlib.MAX_WBITS

# A ZLIB stream opens with its method and window, and then flags that make the two bytes a multiple of 31.
_ZLIB_MAGIC = tuple(
    bytes([method, flags])
    for method in range(0x08, 0x80, 0x10)
    for flags in range(256)
    if (method << 8 | flags) % 31 == 0
)

# What may be a header: a length below 2 ** 32, and a checksum that is not 0.
_MAYBE_HEADER = re.compile(rb"(?=....\0\0\0\0(?!\0\0\0\0))", re.DOTALL)

# A place counts as the start of a record if headers follow one another from it for this many bytes.
_PROOF_BYTES = 1 << 20


class _CorruptError(Exception):
    """A checksum fails, or bytes follow the end."""


# What reading a file raises if it is cut short or corrupt.
FAULTS: Any = (_CorruptError, EOFError, igzip.BadGzipFile, isal_zlib.error)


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
            raise _CorruptError("bytes follow the end of its ZLIB stream")
        return b"".join(pieces)


def is_header(start: bytes) -> bool:
    """Whether these bytes open a record. A file that begins so is not compressed."""
    return _length_in(start) is not None


def inflated(raw: BinaryIO) -> Any:
    """A stream of the bytes that a plain, GZIP or ZLIB file holds."""
    start = raw.read(HEADER_BYTES)
    file = _Rejoined(start, raw)
    if is_header(start) or not start.startswith((_GZIP_MAGIC, *_ZLIB_MAGIC)):
        return io.BufferedReader(file)
    return igzip.IGzipFile(fileobj=file, mode="rb") if start.startswith(_GZIP_MAGIC) else _ZlibFile(file)


def begins_with_record(raw: BinaryIO) -> bool | None:
    """Whether the file, plain, GZIP or ZLIB, begins with a record's header. None if it holds nothing.

    A GZIP file too damaged to tell counts as one, so that reading it names the damage. The two bytes that open
    a ZLIB stream say too little for that.
    """
    file = inflated(raw)
    try:
        start = file.read(HEADER_BYTES)
    except FAULTS:
        return not isinstance(file, _ZlibFile)
    return is_header(start) if start else None


def unframe(pieces: Iterable[bytes], path: str) -> Iterator[pa.LargeBinaryArray]:
    """Yields the records in a file's inflated bytes, which may come in pieces of any length."""
    waiting, missing = [], 0
    for piece in pieces:
        waiting.append(piece)
        if (missing := missing - len(piece)) <= 0:
            records, rest, missing = _split(b"".join(waiting), path)
            waiting = [rest]
            if len(records):
                yield records
    if any(waiting):
        raise EOFError("it ends inside a record")


def next_record(read: Callable[[int, int], bytes], offset: int, size: int) -> int:
    """Where the first record from this offset on begins, in a plain file that `read(offset, length)` reads.

    If bytes inside a record pass for that, the stretch before ends inside a record, and so the read fails.
    """
    while 0 < offset < size:
        data = read(offset, min(2 * _PROOF_BYTES, size - offset))
        at = 0
        while (
            found := _MAYBE_HEADER.search(data, at, _PROOF_BYTES + HEADER_BYTES)
        ) and found.start() < _PROOF_BYTES:
            at = found.start()
            while (length := _length_in(data[at : at + HEADER_BYTES])) is not None:
                at += length + _AROUND_BYTES
            if (
                at > found.start()
                and at + HEADER_BYTES > len(data)
                and (offset + len(data) < size or offset + at == size)
            ):
                return offset + found.start()
            at = max(at, found.start() + 1)
        offset += _PROOF_BYTES
    return min(offset, size)


def _split(data: bytes, path: str) -> tuple[pa.LargeBinaryArray, bytes, int]:
    """Returns the whole records, the bytes after them, and how many more the next record needs."""
    at, last, found = 0, len(data) - HEADER_BYTES, []
    while at <= last:
        found.append(at)
        at += _length_at(data, at)[0] + _AROUND_BYTES
    if not found:
        return pa.array([], pa.large_binary()), data, 0
    array, headers = np.frombuffer(data, np.uint8), np.array(found)
    lengths = at_every_byte(array, "<u8")[headers]
    if at_every_byte(array, f"V{HEADER_BYTES}")[headers].tobytes() != _headers(lengths).tobytes():
        raise _CorruptError("a record's length fails its checksum")
    check_record_size(int(lengths.max()), path)

    whole = len(found) - (at > len(data))
    begin = headers[:whole] + HEADER_BYTES
    end = begin + lengths[:whole].astype(np.int64)
    records = Slices(array, begin, end).to_arrow()
    if (at_every_byte(array, "<u4")[end] != _footers(records)).any():
        raise _CorruptError("a record fails its checksum")
    return records, data[found[-1] if whole < len(found) else at :], max(at - len(data), 0)


def _headers(lengths: Array) -> Array:
    distinct = pa.array(lengths).dictionary_encode()
    headers = b"".join(map(_header, distinct.dictionary.to_numpy().tolist()))
    return np.frombuffer(headers, f"V{HEADER_BYTES}").take(distinct.indices.to_numpy())


def _footers(records: pa.LargeBinaryArray) -> Array:
    parts = pack(np.diff(offsets_of(records)), _JOINED_BYTES)
    each = (_checksums(records[some].to_numpy(zero_copy_only=False)) for some in parts)
    return np.concatenate([np.empty(0, "<u4"), *each])


def check_record_size(length: int, path: str) -> None:
    if length > MAX_RECORD_BYTES:
        raise BalanceError(
            f"{path} holds a record of {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}. "
            "Store such data in files of its own, and their paths in the records."
        )


def framed(records: pa.LargeBinaryArray | Sequence[bytes], order: Indices | None = None) -> Iterator[Array]:
    """Yields the bytes of a plain TFRecord file, in pieces. `order` may name a record many times."""
    records = records if isinstance(records, pa.Array) else pa.array(records, pa.large_binary())
    lengths, nothing = np.diff(offsets_of(records)), pa.scalar(b"", pa.large_binary())
    order = np.arange(len(records)) if order is None else order
    headers, footers = _headers(lengths), _footers(records)
    for own in (order[some] for some in pack(lengths[order] + _AROUND_BYTES, _JOINED_BYTES)):
        parts = _as_binary(headers.take(own)), records.take(own), _as_binary(footers.take(own))
        yield slices.bytes_of(pc.binary_join_element_wise(*parts, nothing))


def _as_binary(items: Array) -> pa.LargeBinaryArray:
    return slices.from_offsets(np.arange(len(items) + 1) * items.itemsize, items.view(np.uint8))


def compress(records: pa.LargeBinaryArray | Sequence[bytes], order: Indices | None = None) -> Array:
    """The same as a GZIP file, with no time stamp. Another thread deflates each piece while the next is framed."""
    rest = framed(records, order)
    first = list(itertools.islice(rest, 1))
    deflater = _deflater(first[0][:_JOINED_BYTES].data if first else b"")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        pieces: list[concurrent.futures.Future[bytes]] = []
        for piece in itertools.chain(first, rest):
            concurrent.futures.wait(pieces[-2:-1])
            pieces.append(thread.submit(deflater.compress, piece))
    return slices.join([*(piece.result() for piece in pieces), deflater.flush()])


def _deflater(start: Any) -> Any:
    """Bytes that hardly shrink, such as those of JPEG files, are stored as they are. They inflate ten times as fast."""
    shrinks = len(isal_zlib.compress(start, _LEVEL)) < (1 - _LEAST_SAVING) * len(start)
    # ISA-L has no level that only stores.
    return isal_zlib.compressobj(_LEVEL, wbits=_AS_GZIP) if shrinks else zlib.compressobj(0, wbits=_AS_GZIP)
