"""What every kind of store can do."""

import abc
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, TypeAlias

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


class Store(abc.ABC):
    """The functions of `artifact.files` with the same names say what each method promises."""

    @abc.abstractmethod
    def read(self, path: str) -> bytes: ...

    @abc.abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Reads each range as it is given. One that passes the end of its file comes back short."""

    @abc.abstractmethod
    def open_read(self, path: str, start: int) -> BinaryIO: ...

    @abc.abstractmethod
    def write(self, path: str, data: Buffer) -> None: ...

    @abc.abstractmethod
    def publish(self, path: str, data: Buffer, staging: str) -> None: ...

    @abc.abstractmethod
    def size(self, path: str) -> int | None: ...

    @abc.abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abc.abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abc.abstractmethod
    def entries(self, folder: str, recursive: bool) -> Iterable[Entry]:
        """In any order."""

    @abc.abstractmethod
    def remove_tree(self, folder: str) -> None: ...
