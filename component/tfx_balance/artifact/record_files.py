"""Reads TFRecord files by path, whole or a stretch at a time."""

import contextlib
import itertools
import sys
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from tfx_balance.errors import BalanceError
from tfx_balance.records import tfrecords
from tfx_balance.storage import files


class Stretch(NamedTuple):
    """The bytes from `start` to `end` of a plain file that has `size`."""

    start: int
    end: int
    size: int


def is_plain(path: str) -> bool:
    """Whether a file of at least a header's length is not compressed."""
    return tfrecords.is_header(files.read_ranges([(path, 0, tfrecords.HEADER_BYTES)])[0])


def starts_like_tfrecords(path: str) -> bool | None:
    """None if the file holds nothing. A damaged GZIP file counts, so that reading it names the damage."""
    with files.open_read(path) as raw:
        begins = tfrecords.begins_with_record(raw)
    return True if begins is None and _is_empty_gzip(path) else begins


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


def _between_records(path: str, stretch: Stretch) -> tuple[int, int]:
    def read_range(offset: int, length: int) -> bytes:
        return files.read_ranges([(path, offset, length)])[0]

    start, end = (tfrecords.next_record(read_range, at, stretch.size) for at in (stretch.start, stretch.end))
    return start, end


def _read_ahead(file: Any, length: int) -> Generator[bytes, None, None]:
    """Another thread reads and inflates the next chunk meanwhile, unless the file is too small to be worth one."""
    most = tfrecords.CHUNK_BYTES
    sizes = (min(most, length - done) for done in range(0, length, most))
    yield (first := file.read(next(sizes, 0)))
    if len(first) == most:
        yield from files.in_threads(file.read, sizes, 1)
