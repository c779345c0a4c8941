"""Files in S3 and in Google Cloud Storage. A folder there is only a prefix that some names share."""

import collections
import contextlib
import functools
import gzip
import io
import mmap
import re
import shutil
import tempfile
import urllib.parse
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import obstore
import requests
import urllib3

from tfx_balance.errors import BalanceError
from tfx_balance.storage import buckets
from tfx_balance.storage.files import Buffer, Entry, Range, Store, visible

# At 30 ms a request, this many in flight allow 4,000 requests a second. Threads start only when needed.
_IN_FLIGHT = ThreadPoolExecutor(128, "tfx-balance-store")
_FIRST_PIECE = 256 << 10
_LARGEST_PIECE = 2 << 20
_MOST_AHEAD = 8 << 20
# What obstore says about a range past a file's end, and about a compressed object that Google's store sends whole.
_PAST_THE_END = re.compile(r"status code: 416|Wanted range|non-partial response")
_GZIP_ANSWER = re.compile(r"Header missing from response|non-partial response")


class _Answer(NamedTuple):
    data: memoryview
    file_size: int
    version: str | None


def _get(path: str, start: int = 0, **options: Any) -> _Answer:
    """`options` are obstore's. An object with `Content-Encoding: gzip` ignores them, and comes whole from `start`."""

    def unpacked() -> _Answer:
        content = _unpacked_content(path)
        return _Answer(content[start:], len(content), None)

    def ask(client: Any, key: str, options: Any = options) -> _Answer:
        try:
            answer = obstore.get(client, key, options=options)
        except obstore.exceptions.GenericError as error:
            if path.startswith("gs") and _GZIP_ANSWER.search(str(error)):
                return unpacked()
            found = ask(client, key, {"head": True}) if _PAST_THE_END.search(str(error)) else None
            if found and (found.data or found.file_size <= start):
                return found
            raise
        if path.startswith("gs") and answer.attributes.get("Content-Encoding") == "gzip":
            return unpacked()
        meta = answer.meta
        return _Answer(memoryview(answer.bytes()), meta["size"], meta["e_tag"])

    return buckets.request(path, ask)


def _fetch(path: str, offset: int, size: int) -> _Answer:
    return _get(path, offset, range=(offset, offset + size))


def _list(client: Any, key: str) -> dict[str, Any]:
    return {"objects": obstore.list(client, key).collect(), "common_prefixes": []}


class _ReadAhead(io.RawIOBase):
    """Fetches ahead, but never more than has been read, so that a reader who stops early wastes little."""

    def __init__(self, path: str, start: int) -> None:
        self._path, self._start = path, start
        self._ahead: collections.deque[Future[_Answer]] = collections.deque()
        first = _fetch(path, start, _FIRST_PIECE)
        self._data, self._size, self._version = first.data, first.file_size, first.version
        self._arrived = self._asked = start + len(first.data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        if not self._data and self._arrived < self._size:
            buckets.refuse_if_forked(self._path)
            window = min(self._arrived - self._start, _MOST_AHEAD)
            while self._asked < min(self._arrived + window, self._size):
                size = min(window, _LARGEST_PIECE, self._size - self._asked)
                self._ahead.append(_IN_FLIGHT.submit(_fetch, self._path, self._asked, size))
                self._asked += size
            piece = self._ahead[0].result()
            if (piece.file_size, piece.version) != (self._size, self._version):
                raise OSError(f"{self._path} was replaced while it was being read.")
            self._ahead.popleft()
            self._data = piece.data
            self._arrived += len(piece.data)
        count = min(len(buffer), len(self._data))
        buffer[:count] = self._data[:count]
        self._data = self._data[count:]
        return count

    def close(self) -> None:
        while self._ahead:
            self._ahead.pop().cancel()
        super().close()


class ObjectStore(Store):
    def read(self, path: str) -> bytes:
        return bytes(_get(path).data)

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        buckets.refuse_if_forked(ranges[0][0])
        return list(_IN_FLIGHT.map(lambda wanted: bytes(_fetch(*wanted).data[: wanted[2]]), ranges))

    def open_read(self, path: str, start: int) -> BinaryIO:
        return io.BufferedReader(_ReadAhead(path, start))

    def write(self, path: str, data: Buffer) -> None:
        # One request, because an upload in parts leaves them behind, and billed, when its worker is killed.
        body = data if isinstance(data, bytes) else bytes(memoryview(data))
        buckets.request(path, functools.partial(obstore.put, file=body, use_multipart=False), len(body))

    def publish(self, path: str, data: Buffer, staging: str) -> None:
        self.write(path, data)

    def size(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return _get(path, head=True).file_size if buckets.key_of(path) else None
        return None

    def is_folder(self, path: str) -> bool:
        return buckets.request(
            path, lambda client, key: any(obstore.list(client, key, chunk_size=1)) or not key
        )

    def make_folder(self, folder: str) -> None:
        """A folder exists once a file is in it."""

    def entries(self, folder: str, recursive: bool) -> Iterable[Entry]:
        key = buckets.key_of(folder)
        listing: Any = buckets.request(folder, _list if recursive else obstore.list_with_delimiter)
        objects, prefixes = listing["objects"], listing["common_prefixes"]
        if key and not objects and not prefixes:
            raise FileNotFoundError(f"There is no folder {folder}.")

        # TensorFlow and cloud consoles mark a folder with an empty object whose name ends with a slash.
        # obstore drops that slash, so the mark comes under the name of its folder.
        skip = len(key) + 1 if key else 0
        found = {
            name: Entry(name, each["size"], each["last_modified"].timestamp(), False)
            for each in objects
            if (name := each["path"][skip:])
        }
        folders = {prefix[skip:] for prefix in prefixes}
        for name in found:
            while (name := name.rpartition("/")[0]) and name not in folders:
                folders.add(name)
        if recursive:
            folders |= self._marks(folder, [name for name in found.keys() - folders if not found[name].size])
        found.update((name, Entry(name, 0, 0.0, True)) for name in folders if name)
        return [entry for name, entry in found.items() if "/" not in name or visible(name.rpartition("/")[0])]

    def _marks(self, folder: str, empty: list[str]) -> set[str]:
        """Which of these empty objects are no files, but the marks of empty folders."""

        def folders_in(parent: str) -> list[str]:
            inside = self.entries(f"{folder}/{parent}", False)
            return [f"{parent}/{entry.name}".lstrip("/") for entry in inside if entry.is_folder]

        parents = {name.rpartition("/")[0] for name in empty if visible(name)}
        return set().union(*_IN_FLIGHT.map(folders_in, parents))

    def remove_tree(self, folder: str) -> None:
        if not buckets.key_of(folder):
            raise BalanceError(f"{folder} is a whole bucket. Use a folder in it.")

        def remove(names: list[str]) -> None:
            # A name may be gone already, or be a folder's mark, which obstore cannot remove.
            with contextlib.suppress(FileNotFoundError):
                buckets.request(folder, lambda client, _: obstore.delete(client, names))

        def remove_pages(client: Any, key: str) -> None:
            # S3 removes a thousand files in one request, and Google's store one.
            step = 1000 if folder.startswith("s3") else 1
            for page in obstore.list(client, key, chunk_size=10_000):
                # The folder's own mark comes under its key, which may also be the name of a file beside it.
                names = [each["path"] for each in page if each["path"] != key]
                list(_IN_FLIGHT.map(remove, (names[i : i + step] for i in range(0, len(names), step))))

        buckets.request(folder, remove_pages)


def _unpacked_content(path: str) -> memoryview:
    """What was uploaded to Google's store with `Content-Encoding: gzip`, as `gcloud storage cp -Z` does.

    The store sends such an object whole, whatever range is asked for, and without the length that obstore needs. So it
    is unpacked into a temporary file, which serves the ranges. A name that ends in .gz stays compressed, because its
    readers expect that.
    """
    try:
        return _download(path, _send("HEAD", path).headers["x-goog-generation"])
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise ConnectionError(str(error)) from error
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(f"{path} has Content-Encoding: gzip, and unpacking it failed: {error}") from error


def _send(method: str, path: str, **options: Any) -> requests.Response:
    settings = buckets.settings(path)
    url = f"{settings['base_url']}/{path.split('/')[2]}/{urllib.parse.quote(buckets.key_of(path))}"
    token = {} if settings.get("skip_signature") else {"Authorization": f"Bearer {settings['bearer_token']}"}
    answer = requests.request(
        method, url, headers={"Accept-Encoding": "gzip", **token}, timeout=30, **options
    )
    answer.raise_for_status()
    return answer


@functools.lru_cache(16)
def _download(path: str, generation: str) -> memoryview:
    with _send("GET", path, params={"generation": generation}, stream=True) as answer:
        answer.raw.enforce_content_length = True
        unpack = answer.headers.get("Content-Encoding") == "gzip" and not path.lower().endswith(".gz")
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(gzip.GzipFile(fileobj=answer.raw) if unpack else answer.raw, file)
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")
