"""Files on this machine, with a plain path or file://."""

import contextlib
import itertools
import operator
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from tfx_balance.errors import BalanceError
from tfx_balance.storage.store import Buffer, Entry, Range, Store, not_utf8, visible


def _plain(path: str) -> str:
    return path.removeprefix("file://") or "."


class LocalStore(Store):
    def read(self, path: str) -> bytes:
        with open(_plain(path), "rb") as file:
            return file.read()

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        found = []
        for path, in_file in itertools.groupby(ranges, operator.itemgetter(0)):
            with open(_plain(path), "rb", buffering=0) as file:
                handle = file.fileno()
                for _, offset, size in in_file:
                    data = os.pread(handle, size, offset)
                    while len(data) < size and (
                        more := os.pread(handle, size - len(data), offset + len(data))
                    ):
                        data += more
                    found.append(data)
        return found

    def open_read(self, path: str, start: int) -> BinaryIO:
        file = open(_plain(path), "rb")  # noqa: SIM115
        if start:
            file.seek(start)
        return file

    def write(self, path: str, data: Buffer) -> None:
        self.make_folder(os.path.dirname(path))
        with open(_plain(path), "wb") as file:
            file.write(data)

    def publish(self, path: str, data: Buffer, staging: str) -> None:
        attempt = f"{staging}/{os.urandom(16).hex()}"
        self.write(attempt, data)
        self.make_folder(os.path.dirname(path))
        os.replace(_plain(attempt), _plain(path))

    def size(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(_plain(path))
            return None if stat.S_ISDIR(status.st_mode) else status.st_size
        return None

    def is_folder(self, path: str) -> bool:
        # os.path.isdir would turn a refusal into False.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return stat.S_ISDIR(os.stat(_plain(path)).st_mode)
        return False

    def make_folder(self, folder: str) -> None:
        os.makedirs(_plain(folder), exist_ok=True)

    def entries(self, folder: str, recursive: bool) -> Iterator[Entry]:
        if self.size(folder) is not None:
            raise FileNotFoundError(f"{folder} is a file, not a folder.")
        return _walk(_plain(folder), "", recursive, ())

    def remove_tree(self, folder: str) -> None:
        if os.path.islink(_plain(folder)) or self.size(folder) is not None:
            os.remove(_plain(folder))
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(_plain(folder))


def _walk(folder: str, prefix: str, recursive: bool, above: tuple[str, ...]) -> Iterator[Entry]:
    """Follows links. `above` holds the real paths of the folders that the walk is inside."""
    real = os.path.realpath(folder)
    if real in above:
        raise BalanceError(f"{folder} is a link to {real}, which holds it. Remove the link.")
    with os.scandir(folder) as listing:
        items = list(listing)
    for item in items:
        try:
            item.name.encode()
        except UnicodeEncodeError:
            raise not_utf8(folder, os.fsencode(item.name)) from None
        if item.is_dir():
            yield Entry(prefix + item.name, 0, 0.0, True)
            if recursive and visible(item.name):
                yield from _walk(item.path, f"{prefix}{item.name}/", True, (*above, real))
        else:
            # A broken link is listed, so that whoever needs it gets an error with its name.
            status = item.stat(follow_symlinks=item.is_file())
            yield Entry(prefix + item.name, status.st_size, status.st_mtime, False)
