"""File access through TensorFlow's file layer, so that every path may have a scheme such as gs://."""

import concurrent.futures
import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import tensorflow as tf

from tfx_balance.errors import BalanceError

gfile = tf.io.gfile

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREADS = 16

_LITTER = re.compile(
    r"(\.|~\$).*|.*(~|:Zone\.Identifier|_\$folder\$)|(eh)?thumbs\.db|desktop\.ini|Icon\r|__MACOSX|@eaDir"
    r"|\$RECYCLE\.BIN|System Volume Information|lost\+found|__pycache__|_SUCCESS|",
    re.IGNORECASE | re.DOTALL,
)


def read(path: str) -> bytes:
    with gfile.GFile(path, "rb") as file:
        return bytes(file.read())


def write(path: str, data: bytes) -> None:
    gfile.makedirs(path.rpartition("/")[0])
    with gfile.GFile(path, "wb") as file:
        file.write(data)


def size(path: str) -> int | None:
    """The file's length in bytes, or None if it is missing."""
    try:
        return int(gfile.stat(path).length)
    except tf.errors.NotFoundError:
        return None


@contextlib.contextmanager
def utf8_names(folder: str) -> Iterator[None]:
    """Explains the error that listing a folder gives when a name in it is not UTF-8."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise BalanceError(
            f"{folder} holds {error.object!r}, and TensorFlow opens only UTF-8 names. Rename it."
        ) from None


def names_in(folder: str) -> list[str]:
    """The sorted names in a folder. Object stores end those of folders with a slash, which is dropped."""
    with utf8_names(folder):
        return sorted(name.rstrip("/") for name in gfile.listdir(folder))


def visible_names_in(folder: str) -> list[str]:
    """Leaves out hidden files, and what operating systems and tools leave behind."""
    return [name for name in names_in(folder) if not _LITTER.fullmatch(name)]


def remove_tree(folder: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        if gfile.exists(folder):
            gfile.rmtree(folder)


def in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Maps in order, a few items at a time: on an object store, every small request takes a while."""
    items = iter(items)
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        while some := list(itertools.islice(items, _THREADS)):
            yield from pool.map(function, some)
