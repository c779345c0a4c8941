"""The text of a CSV file, in passages of whole rows, and what its quotes mean.

Parsers are lenient with quotes: they drop a stray one, or read on to the next and swallow the rows between. So the
quotes of a passage are checked against the grammar here before any parser sees it.
"""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from isal import igzip, isal_zlib

from tfx_balance import limits
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError

_DAMAGED_GZIP: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error)

_OPENED = '"[^"]*(?:""[^"]*)*'


class QuoteError(BalanceError):
    """A fault that may only mean that the file's quotes are part of its text."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} If the quotes in this file are part of its text, pass quoting=False.")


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
        "or name its encoding, as in encoding='cp1252' or encoding='utf-16'. If it is compressed, "
        "unpack it, or use GZIP and end its name in .gz."
    )


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool

    def rows(self, text: str) -> Iterator[tuple[int, int, list[str]]]:
        """Yields the first and the last line, counted from 1, and the trimmed cells of each row that is not blank."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_RECORD_BYTES))
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
        )
        last = 0
        for row in reader:
            first, last = last + 1, reader.line_num
            if any(cells := [cell.strip() for cell in row]):
                yield first, last, cells

    def _cells(self, before_quote: str) -> tuple[str, str]:
        """Patterns for one cell, and for any number of cells with what ends each."""
        ends = f"{self.delimiter}\r\n"
        cell = f'(?:{before_quote}{_OPENED}" *| *(?:[^" {ends}][^{ends}]*)?)'
        return cell, f"(?:{cell}[{ends}])*"

    def closed(self, *, spaces: bool = True) -> str:
        """A pattern for rows whose quotes are in order. `spaces` allows those before an opening quote."""
        cell, cells = self._cells(" *" if spaces else "")
        return cells + cell

    def unclosed(self) -> str:
        """A pattern for rows that are in order, but end inside a quoted cell."""
        return f"{self._cells(' *')[1]} *{_OPENED}"


def matches(pattern: str, text: str) -> bool:
    """Like `re.fullmatch`, but many times as fast on long text, and without the GIL."""
    return bool(
        pc.match_substring_regex(pa.scalar(text.encode(), pa.large_binary()), f"^(?:{pattern})$").as_py()
    )


@dataclasses.dataclass(frozen=True)
class CsvFile:
    """`names` has one for each column, and "" for a column without. `header_lines` come before the rows."""

    path: str
    encoding: str
    dialect: Dialect
    names: list[str]
    header_lines: int
    passage_size: int

    def passages(self) -> Iterator["Passage"]:
        with opened(self.path, self.encoding) as stream:
            for _ in range(self.header_lines):
                stream.readline()
            for number in itertools.count():
                if not (text := stream.read(self.passage_size) + stream.readline(limits.MAX_RECORD_BYTES)):
                    return
                if len(text) >= self.passage_size + limits.MAX_RECORD_BYTES:
                    raise BalanceError(
                        f"{self.path} has a line of more than {limits.MAX_RECORD_BYTES:,} characters, which is the "
                        "limit for a record. Store such data in files of its own, and their paths in the table."
                    )
                # Files that were joined repeat their byte-order mark.
                text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                if self.dialect.quoting and '"' in text and matches(self.dialect.unclosed(), text):
                    text += self._rest_of_row(stream)
                yield Passage(self, number, text)

    def _rest_of_row(self, stream: TextIO) -> str:
        lines, left = [], limits.MAX_RECORD_BYTES
        unclosed = re.compile(self.dialect.unclosed())
        while line := stream.readline(left):
            lines.append(line)
            left -= len(line)
            if '"' in line and not unclosed.fullmatch(f'"{line}'):
                break
        return "".join(lines)

    def has_quoted_cells(self) -> bool:
        """Whether any cell within one line is quoted as a program would quote it."""
        ends = f"[{self.dialect.delimiter}\r\n]"
        pattern = f'(?s:.*{ends})? *"(?:[^"\r\n]|"")*" *(?s:{ends}.*)?'
        whole = dataclasses.replace(self, dialect=Dialect(self.dialect.delimiter, False), header_lines=0)
        return any(matches(pattern, passage.text) for passage in whole.passages())


@dataclasses.dataclass(frozen=True)
class Passage:
    file: CsvFile
    number: int
    text: str

    def place(self, line: int) -> str:
        """Names a line of the passage for a message. Only now are the lines before it counted."""
        line += self.file.header_lines
        for earlier in itertools.islice(self.file.passages(), self.number):
            line += earlier.text.count("\n") + earlier.text.count("\r") - earlier.text.count("\r\n")
        return f"{self.file.path}, line {line}"

    def check_quotes(self) -> None:
        dialect = self.file.dialect
        if matches(dialect.closed(), self.text):
            return
        closed, unclosed = re.compile(dialect.closed()), re.compile(dialect.unclosed())
        start, inside = 0, False
        for number, line in enumerate(io.StringIO(self.text, newline=""), 1):
            if '"' not in line:
                continue
            start, line = (start, f'"{line}') if inside else (number, line)
            inside = bool(unclosed.fullmatch(line))
            if not inside and not closed.fullmatch(line):
                break
        raise QuoteError(
            f"{self.place(start)}: a cell begins with a quote, but does not end with one. "
            "Put the whole cell in quotes, and double those inside it."
        )
