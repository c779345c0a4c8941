"""What every kind of store can do."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, Protocol, TypeAlias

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


class Store(Protocol):
    """The functions of `files` with the same names say what each method promises.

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
