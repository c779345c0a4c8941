"""TFRecord files by path: recognising them, dividing them into parts, and reading those."""

import contextlib
import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from tfx_balance.errors import BalanceError
from tfx_balance.records import tfrecords
from tfx_balance.records.parts import Part, RecordChunk
from tfx_balance.storage import files

# A file that is not compressed is read by one worker for each stretch of this many bytes.
STRETCH_BYTES = 64 << 20

TFRECORD_NAME = re.compile(r"[._]tfrec(ords?)?(-\d+(-of-\d+)?)?(\.(gz|z|zz|zlib))?$", re.IGNORECASE)
GZIP_MAGIC = b"\x1f\x8b"


class Stretch(NamedTuple):
    """The bytes from `start` to `end` of a plain file that has `size`."""

    start: int
    end: int
    size: int


@dataclasses.dataclass(frozen=True)
class TFRecordPart:
    """A whole file, or the records that begin within a stretch of its bytes."""

    name: str
    size: int
    stretch: Stretch | None = None

    def chunks(self) -> Iterator[RecordChunk]:
        return (RecordChunk(records, self.name) for records in read(self.name, self.stretch))


def parts(paths: Sequence[str]) -> list[Part]:
    """The files may be plain, GZIP or ZLIB, and hold tf.Example or SequenceExample records."""
    return list(itertools.chain.from_iterable(files.in_threads(_parts_of, paths)))


def _parts_of(path: str) -> list[TFRecordPart]:
    if (size := files.size(path)) is None:
        raise BalanceError(f"{path} is missing, or is a folder. Give TFRecord files.")
    if size < 2 * STRETCH_BYTES or not tfrecords.is_header(_read_range(path, 0, tfrecords.HEADER_BYTES)):
        return [TFRecordPart(path, size)]
    edges = [*range(0, size - STRETCH_BYTES + 1, STRETCH_BYTES), size]
    return [
        TFRecordPart(path, high - low, Stretch(low, high, size)) for low, high in itertools.pairwise(edges)
    ]


def may_hold_records(path: str, start: bytes) -> bool:
    """Whether `holds_records` is worth a second request: the file starts like GZIP, ZLIB or a record's length."""
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2], "big") % 31 == 0
    is_plain = not start or start[4:8] == bytes(4)
    return is_zlib or is_plain or start.startswith(GZIP_MAGIC) or bool(TFRECORD_NAME.search(path))


def holds_records(path: str) -> bool | None:
    """None for an empty file. A damaged file counts if it is GZIP or is named so, and reading it names the damage."""
    with files.open_read(path) as raw:
        begins = tfrecords.begins_with_record(raw)
    if begins is None:
        return True if _is_empty_gzip(path) else None
    return begins or bool(TFRECORD_NAME.search(path))


def read(path: str, stretch: Stretch | None = None) -> Iterator[pa.LargeBinaryArray]:
    """Yields the records of a file, or those that begin in a stretch of it, some megabytes at a time."""
    try:
        start, end = _between_records(path, stretch) if stretch else (0, sys.maxsize)
        with (
            files.open_read(path, start) as raw,
            contextlib.closing(_read_ahead(raw if stretch else tfrecords.inflated(raw), end - start)) as data,
        ):
            if not (first := next(data)) and _is_empty_gzip(path):
                raise EOFError("it has 0 bytes")
            yield from tfrecords.unframe(itertools.takewhile(len, itertools.chain([first], data)), path)
    except tfrecords.FAULTS as error:
        hint = (
            " If its records hold TFRecord files of their own, compress it, so that it is read in one piece."
        )
        raise BalanceError(
            f"{path} is truncated, corrupt or no TFRecord file: {error}. Restore it, or write it again."
            + hint * (stretch is not None)
        ) from None


def _is_empty_gzip(path: str) -> bool:
    """Even a GZIP file of no records has some bytes, so this one was cut short."""
    return path.endswith(".gz") and files.size(path) == 0


def _read_range(path: str, offset: int, length: int) -> bytes:
    return files.read_ranges([(path, offset, length)])[0]


def _between_records(path: str, stretch: Stretch) -> tuple[int, int]:
    read_range = functools.partial(_read_range, path)
    start, end = (tfrecords.next_record(read_range, at, stretch.size) for at in (stretch.start, stretch.end))
    return start, end


def _read_ahead(file: Any, length: int) -> Generator[bytes, None, None]:
    """Another thread reads and inflates the next chunk meanwhile, unless the file is too small to be worth one."""
    most = tfrecords.CHUNK_BYTES
    sizes = (min(most, length - done) for done in range(0, length, most))
    yield (first := file.read(next(sizes, 0)))
    if len(first) == most:
        yield from files.in_threads(file.read, sizes, 1)
