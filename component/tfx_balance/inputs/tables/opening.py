"""Opens a table's file in any store: as text, which may be packed with GZIP or ZIP, or for reading at any place."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, TextIO

import pyarrow as pa
from isal import igzip, isal_zlib

from tfx_balance import labels, limits
from tfx_balance.errors import BalanceError, arg
from tfx_balance.storage import files

PARQUET_MAGIC = b"PAR1"

_DAMAGED: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error, zipfile.BadZipFile, zlib.error)
_BUFFER_BYTES = 1 << 20


@contextlib.contextmanager
def unpacked(path: str) -> Iterator[IO[bytes]]:
    """The bytes of a file, or of the one that is packed in it."""
    try:
        if path.lower().endswith(".zip"):
            with _only_member(path) as member:
                yield member
        else:
            with files.open_read(path) as stream:
                yield igzip.open(stream) if path.lower().endswith(".gz") else stream
    except _DAMAGED as error:
        raise BalanceError(f"{path} is truncated or corrupt: {error}. Restore it.") from None


def _only_member(path: str) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(io.BufferedReader(RandomAccess(path, files.size(path) or 0), _BUFFER_BYTES))
        names = [name for name in archive.namelist() if not name.endswith("/") and files.visible(name)]
        if len(names) == 1:
            return archive.open(names[0])
    except (RuntimeError, ValueError) as error:
        raise BalanceError(f"{path} cannot be unpacked: {error}. Give the table that is in it.") from None
    raise BalanceError(
        f"{path} holds {len(names):,} files, {labels.listed(names, 3)}. Unpack it, and give the tables among them."
    )


@contextlib.contextmanager
def text(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with unpacked(path) as stream:
            yield io.TextIOWrapper(stream, encoding, newline="")
    except UnicodeError:
        raise not_text(path, encoding) from None


def not_text(path: str, encoding: str) -> BalanceError:
    return BalanceError(
        f"{path} is no TFRecord, Parquet or Arrow file, and no {encoding.upper()} text. Save it as 'CSV UTF-8', "
        f"or name its encoding, as in {arg('encoding', 'cp1252')} or {arg('encoding', 'utf-16')}. If it is "
        "compressed, unpack it; only text in a file whose name ends in .gz or .zip is read as it is. Save a "
        "workbook as CSV, or load it into a DataFrame."
    )


def whole_lines(stream: TextIO, size: int, path: str) -> str:
    """The next `size` characters, and the rest of their last line."""
    lines = stream.read(size) + stream.readline(limits.MAX_RECORD_BYTES)
    if len(lines) >= size + limits.MAX_RECORD_BYTES:
        raise BalanceError(
            f"{path} has a line of more than {limits.MAX_RECORD_BYTES:,} characters, which is the "
            "limit for a record. Store such data in files of its own, and their paths in the table."
        )
    # Files that were joined repeat their byte-order mark.
    return lines.removeprefix("\ufeff").replace("\n\ufeff", "\n")


@contextlib.contextmanager
def for_arrow(path: str) -> Iterator["RandomAccess"]:
    """Arrow raises the same errors for a failed request, for damage, and for what it does not support."""
    if (size := files.size(path)) is None:
        raise BalanceError(f"{path} does not exist. Restore it.")
    source = RandomAccess(path, size)
    try:
        yield source
    except (pa.ArrowException, OSError, EOFError, ValueError, RuntimeError) as error:
        if source.failure is not None:
            raise source.failure from None
        length = min(len(PARQUET_MAGIC), size)
        start, end = files.read_ranges([(path, 0, length), (path, size - length, length)])
        if start == PARQUET_MAGIC and (end != start or size == length):
            raise BalanceError(f"{path} is truncated, or is no Parquet file. Restore it.") from None
        cause = labels.display(str(error).strip().partition("\n")[0].rstrip(".:"))
        raise BalanceError(
            f"Arrow {pa.__version__} cannot read {path}: {cause}. If the program that wrote the file can read it, "
            "write it again with plain types and default options, or use a newer pyarrow. If not, restore it."
        ) from None


class RandomAccess(io.RawIOBase):
    """A file of any scheme, as Arrow and `zipfile` read one. `failure` is the error of a request that failed."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self.size, self._at = path, size, 0
        self._whole = b""
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self.size}[whence]
        if self._at < 0:
            raise ValueError("it points to a place before its start")
        return self._at

    def read(self, size: int = -1) -> Any:
        left = max(self.size - self._at, 0)
        size = left if size < 0 else min(size, left)
        try:
            data = self._fetch(self._at, size)
        except OSError as error:
            self.failure = error
            raise
        self._at += size
        return data

    def _fetch(self, offset: int, size: int) -> bytes:
        if self.size > _BUFFER_BYTES:
            return files.read_ranges([(self._path, offset, size)])[0]
        # A small file takes one request, where Arrow would make one for each column.
        self._whole = self._whole or files.read_ranges([(self._path, 0, self.size)])[0]
        return self._whole[offset : offset + size]

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
