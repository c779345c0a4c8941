"""Files under a scheme that only TensorFlow knows: ram://, and any that a plug-in has added."""

import contextlib
import io
import uuid
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import tensorflow as tf

from tfx_balance.storage.files import Buffer, Entry, Range, Store, not_utf8, visible

_gfile = tf.io.gfile


@contextlib.contextmanager
def _python_errors(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.NotFoundError:
        raise FileNotFoundError(f"{path} does not exist.") from None
    except tf.errors.OpError as error:
        raise OSError(f"{path}: {error.message}") from None


def _is_only_a_prefix(path: str) -> bool:
    """ram:// takes the start of any name for a folder."""
    parent, _, name = path.rstrip("/").rpartition("/")
    return parent.startswith("ram://") and name not in _gfile.listdir(parent)


class _GFileStream(io.RawIOBase):
    def __init__(self, path: str, start: int) -> None:
        self._path = path
        with _python_errors(path):
            self._file = _gfile.GFile(path, "rb")
            self._file.seek(min(start, self._file.size()))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        with _python_errors(self._path):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class GFileStore(Store):
    def read(self, path: str) -> bytes:
        with _python_errors(path), _gfile.GFile(path, "rb") as file:
            return bytes(file.read())

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return [self.open_read(path, offset).read(size) for path, offset, size in ranges]

    def open_read(self, path: str, start: int) -> BinaryIO:
        return io.BufferedReader(_GFileStream(path, start))

    def write(self, path: str, data: Buffer) -> None:
        self.make_folder(path.rpartition("/")[0])
        # ram:// would add to an older file.
        with contextlib.suppress(FileNotFoundError), _python_errors(path):
            _gfile.remove(path)
        with _python_errors(path), _gfile.GFile(path, "wb") as file:
            file.write(bytes(data))

    def publish(self, path: str, data: Buffer, staging: str) -> None:
        attempt = f"{staging}/{uuid.uuid4().hex}"
        self.write(attempt, data)
        self.make_folder(path.rpartition("/")[0])
        with _python_errors(path):
            _gfile.rename(attempt, path, overwrite=True)

    def size(self, path: str) -> int | None:
        entry = self._entry(path, "")
        return None if entry is None or entry.is_folder else entry.size

    def is_folder(self, path: str) -> bool:
        entry = self._entry(path, "")
        return entry is not None and entry.is_folder

    def make_folder(self, folder: str) -> None:
        with _python_errors(folder):
            _gfile.makedirs(folder)

    def entries(self, folder: str, recursive: bool, prefix: str = "") -> Iterator[Entry]:
        folder = folder.removesuffix("/")
        if not self.is_folder(folder):
            raise FileNotFoundError(f"There is no folder {folder}.")
        try:
            with _python_errors(folder):
                names = [name.rstrip("/") for name in _gfile.listdir(folder)]
        except UnicodeDecodeError as error:
            raise not_utf8(folder, error.object) from None
        for name in names:
            if entry := self._entry(f"{folder}/{name}", prefix + name):
                yield entry
                if recursive and entry.is_folder and visible(name):
                    yield from self.entries(f"{folder}/{name}", True, f"{prefix}{name}/")

    def remove_tree(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError), _python_errors(folder):
            if self.is_folder(folder):
                _gfile.rmtree(folder)

    def _entry(self, path: str, name: str) -> Entry | None:
        # gfile.isdir alone would turn every error into False.
        with contextlib.suppress(FileNotFoundError), _python_errors(path):
            status = _gfile.stat(path)
            if status.is_directory:
                return None if _is_only_a_prefix(path) else Entry(name, 0, 0.0, True)
            return Entry(name, int(status.length), status.mtime_nsec / 1e9, False)
        return None
