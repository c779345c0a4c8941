"""The text of a CSV or JSON Lines file."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, TextIO

from isal import igzip, isal_zlib

from tfx_balance import limits
from tfx_balance.errors import BalanceError, arg
from tfx_balance.storage import files

_DAMAGED_GZIP: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error)


@contextlib.contextmanager
def opened(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with files.open_read(path) as stream:
            binary = igzip.open(stream) if path.lower().endswith(".gz") else stream
            yield io.TextIOWrapper(binary, encoding, newline="")
    except UnicodeError:
        raise not_text(path, encoding) from None
    except _DAMAGED_GZIP as error:
        raise BalanceError(f"{path} is truncated or corrupt: {error}. Restore it.") from None


def not_text(path: str, encoding: str) -> BalanceError:
    return BalanceError(
        f"{path} is no TFRecord or Parquet file, and no {encoding.upper()} text. Save it as 'CSV UTF-8', "
        f"or name its encoding, as in {arg('encoding', 'cp1252')} or {arg('encoding', 'utf-16')}. If it is "
        "compressed, unpack it, or use GZIP and end its name in .gz. Save a workbook or a Feather file as CSV or "
        "Parquet, or load it into a DataFrame."
    )


def whole_lines(stream: TextIO, size: int, path: str) -> str:
    """The next `size` characters, and the rest of their last line."""
    text = stream.read(size) + stream.readline(limits.MAX_RECORD_BYTES)
    if len(text) >= size + limits.MAX_RECORD_BYTES:
        raise BalanceError(
            f"{path} has a line of more than {limits.MAX_RECORD_BYTES:,} characters, which is the "
            "limit for a record. Store such data in files of its own, and their paths in the table."
        )
    # Files that were joined repeat their byte-order mark.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
