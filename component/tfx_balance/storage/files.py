"""Files by path, wherever they lie. The libraries that a scheme needs are imported when a path first has it.

On every scheme, a missing file is a FileNotFoundError, and any other failure an OSError that names the path.
A path has / between its parts, on Windows too. `as_path` makes it so, wherever one comes from the user.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import errno
import fnmatch
import itertools
import operator
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Protocol, TypeAlias, TypeVar

from tfx_balance import extras
from tfx_balance.errors import BalanceError

Buffer: TypeAlias = Any
"""Anything with the buffer protocol, for which Python 3.10 has no type."""

Range: TypeAlias = tuple[str, int, int]
"""A path, an offset and a size."""

_LITTER = re.compile(
    r"(\.|~\$).*|.*(~|:Zone\.Identifier|_\$folder\$)|(eh)?thumbs\.db|desktop\.ini|Icon\r|__MACOSX|@eaDir"
    r"|\$RECYCLE\.BIN|System Volume Information|lost\+found|__pycache__|_SUCCESS|",
    re.IGNORECASE | re.DOTALL,
)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREADS = 16
# A single letter is a drive, as in C://data.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_WILDCARD = re.compile(r"[*?[]")


@dataclasses.dataclass(frozen=True, order=True)
class Entry:
    """A file or a folder in a listing. A folder's size and time are 0."""

    name: str
    """Relative to the folder that was listed, with / between its parts."""
    size: int
    modified: float
    """Seconds since 1970."""
    is_folder: bool


def visible(name: str) -> bool:
    """False for hidden files, for what operating systems and tools leave behind, and for all inside those."""
    return not any(_LITTER.fullmatch(part) for part in name.split("/"))


def not_utf8(folder: str, name: bytes) -> BalanceError:
    return BalanceError(f"{folder} holds {name!r}, and TensorFlow opens only UTF-8 names. Rename it.")


class Store(Protocol):
    """What every kind of store can do. The functions below, of the same names, say what each method promises.

    They also sort the entries, and refuse a range that comes back short because it passes the end of its file.
    """

    def read(self, path: str) -> bytes: ...
    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]: ...
    def open_read(self, path: str, start: int) -> BinaryIO: ...
    def write(self, path: str, data: Buffer) -> None: ...
    def publish(self, path: str, data: Buffer, staging: str) -> None: ...
    def size(self, path: str) -> int | None: ...
    def is_folder(self, path: str) -> bool: ...
    def make_folder(self, folder: str) -> None: ...
    def entries(self, folder: str, recursive: bool) -> Iterable[Entry]: ...
    def remove_tree(self, folder: str) -> None: ...


_STORES: dict[str, Store] = {}


def _store(path: str) -> Store:
    scheme = match[1] if (match := _SCHEME.match(path)) else "file"
    if scheme not in _STORES:
        _STORES.setdefault(scheme, _new_store(scheme, "/".join(path.split("/")[:3])))
    return _STORES[scheme]


def _new_store(scheme: str, root: str) -> Store:
    if scheme == "file":
        return LocalStore()
    if scheme in ("s3", "gs"):
        extras.require("stores", root)
        from tfx_balance.storage.objects import ObjectStore

        return ObjectStore()
    # A plug-in imports TensorFlow to add its scheme, so without TensorFlow there is none to look for.
    tf = sys.modules.get("tensorflow")
    if scheme != "ram" and not (tf and scheme in tf.io.gfile.get_registered_schemes()):
        raise OSError(
            f"{root} cannot be reached, because no file system here knows {scheme}://. Copy or mount the files at a "
            "local path, or use s3:// or gs://."
        )
    extras.require("tfx", root, only="tensorflow")
    from tfx_balance.storage.gfile import GFileStore

    return GFileStore()


def is_local(path: str) -> bool:
    """Whether the path has no scheme, so that Python's own `open` takes it."""
    return _SCHEME.match(path) is None


def as_path(path: str | os.PathLike[str]) -> str:
    """The path as text, with / in place of the backslashes of Windows."""
    text = os.fspath(path)
    return text.replace(os.sep, "/") if is_local(text) else text


def absolute(path: str) -> str:
    return as_path(os.path.abspath(_plain(path))) if is_local(path) else path


def real(path: str) -> str:
    """The absolute path, with links followed."""
    return as_path(os.path.realpath(_plain(path))) if is_local(path) else path


def read(path: str) -> bytes:
    return _store(path).read(path)


def open_read(path: str, start: int = 0) -> BinaryIO:
    """A stream for reading in order, from byte `start`. Its `read` and `readinto` are short only at the end."""
    return _store(path).open_read(path, start)


def read_ranges(ranges: Sequence[Range]) -> list[bytes]:
    """The bytes of each (path, offset, size), and no others. Raises EOFError if a file is too short."""
    wanted = [each for each in ranges if each[2]]
    stores = {path: _store(path) for path in {each[0] for each in wanted}}
    fetched: list[bytes] = []
    for store, in_store in itertools.groupby(wanted, lambda each: stores[each[0]]):
        fetched += store.read_ranges(list(in_store))
    for (path, offset, length), data in zip(wanted, fetched, strict=True):
        if len(data) != length:
            raise EOFError(f"{path} ends before byte {offset + length:,}. It was cut short or replaced.")
    fetched.reverse()
    return [fetched.pop() if each[2] else b"" for each in ranges]


def write(path: str, data: Buffer) -> None:
    """Makes the folders that the file needs."""
    _store(path).write(path, data)


def publish(path: str, data: Buffer, staging: str) -> None:
    """Writes a file that appears whole or not at all, also when several attempts write it at once.

    Unfinished attempts stay in the folder `staging`, which must be on the same file system as the file.
    """
    _store(path).publish(path, data, staging)


def size(path: str) -> int | None:
    """The file's length in bytes, or None if there is no such file."""
    return _store(path).size(path)


def is_folder(path: str) -> bool:
    return _store(path).is_folder(path)


def exists(path: str) -> bool:
    """Whether there is such a file or folder."""
    return size(path) is not None or is_folder(path)


def make_folder(folder: str) -> None:
    """Only a folder that may stay empty needs this."""
    _store(folder).make_folder(folder)


def entries(folder: str, recursive: bool = False) -> list[Entry]:
    """The files and folders in a folder, sorted by name. A recursive listing enters only `visible` folders."""
    return sorted(_store(folder).entries(folder, recursive), key=lambda entry: entry.name)


def glob(pattern: str) -> list[str]:
    """The sorted files and folders that match. The wildcards are *, ? and [], and none matches a slash."""
    wildcard = _WILDCARD.search(pattern)
    if wildcard is None:
        return [pattern] if exists(pattern) else []
    fixed = pattern[: pattern.rfind("/", 0, wildcard.start()) + 1]
    parts = [part for part in pattern[len(fixed) :].split("/") if part]
    return sorted(_matches(fixed, parts, pattern.endswith("/")))


def _matches(folder: str, parts: list[str], folders_only: bool) -> list[str]:
    """`folder` is empty or ends with a slash, and is no pattern, whatever characters it has."""
    try:
        listed = entries(folder)
    except FileNotFoundError:
        return []
    part, *rest = parts
    found = [entry for entry in listed if fnmatch.fnmatchcase(entry.name, part.replace("[^", "[!"))]
    if not rest:
        return [folder + entry.name for entry in found if entry.is_folder or not folders_only]
    inner = [f"{folder}{entry.name}/" for entry in found if entry.is_folder]
    return list(itertools.chain(*in_threads(lambda path: _matches(path, rest, folders_only), inner)))


def remove_tree(folder: str) -> None:
    """A folder that is missing is no error."""
    _store(folder).remove_tree(folder)


def in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = _THREADS
) -> Generator[_Result, None, None]:
    """Maps in order, and works ahead by one item for each thread. One or two items are not worth a thread."""
    rest = iter(items)
    first = collections.deque(itertools.islice(rest, 3))
    if len(first) < 3:
        yield from map(function, first)
        return
    pending: collections.deque[concurrent.futures.Future[_Result]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        # The first items are taken out, so that their memory is freed like that of the others.
        for item in itertools.chain((first.popleft() for _ in range(3)), rest):
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_paths(function: Callable[[str], _Result], paths: Sequence[str]) -> dict[str, _Result]:
    """The result for each path. Threads hide the wait for a store, but only slow down small reads from a disk."""
    results = map(function, paths) if all(map(is_local, paths)) else in_threads(function, paths)
    return dict(zip(paths, results, strict=True))


@contextlib.contextmanager
def utf8_names(folder: str) -> Iterator[None]:
    """Explains the error that TensorFlow's listing of a folder gives when a name in it is not UTF-8."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise not_utf8(folder, error.object) from None


def _plain(path: str) -> str:
    path = path.removeprefix("file://") or "."
    # D: is D:/ without its last slash, but Windows would take it for the current folder on that drive.
    return path if os.path.splitdrive(path)[1] else f"{path}/"


def _status(path: str) -> os.stat_result | None:
    """None if there is nothing at the path. `os.path.exists` would take a refusal for that too."""
    try:
        return os.stat(_plain(path))
    except OSError as error:
        # Windows calls a name invalid if no file can have it, such as the pattern *.csv.
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
            return None
        raise


class LocalStore(Store):
    """Files on this machine, with a plain path or file://."""

    def read(self, path: str) -> bytes:
        with open(_plain(path), "rb") as file:
            return file.read()

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        found = []
        for path, in_file in itertools.groupby(ranges, operator.itemgetter(0)):
            with open(_plain(path), "rb", buffering=0) as file:
                for _, offset, size in in_file:
                    file.seek(offset)
                    data = file.read(size)
                    while len(data) < size and (more := file.read(size - len(data))):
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
        status = _status(path)
        return None if status is None or stat.S_ISDIR(status.st_mode) else status.st_size

    def is_folder(self, path: str) -> bool:
        status = _status(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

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
    target = real(folder)
    if target in above:
        raise BalanceError(f"{as_path(folder)} is a link to {target}, which holds it. Remove the link.")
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
                yield from _walk(item.path, f"{prefix}{item.name}/", True, (*above, target))
        else:
            # A broken link is listed, so that whoever needs it gets an error with its name.
            status = item.stat(follow_symlinks=item.is_file())
            yield Entry(prefix + item.name, status.st_size, status.st_mtime, False)
