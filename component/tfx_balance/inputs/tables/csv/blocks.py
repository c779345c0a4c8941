"""The text of CSV files, in blocks of whole rows, and what its quotes mean.

Parsers are lenient with quotes: they drop a stray one, or read on to the next and swallow the rows between. So the
quotes of a block are checked against the grammar here before any parser sees it.
"""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import limits
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import text_files

_OPENED = '"[^"]*(?:""[^"]*)*'


class QuoteError(BalanceError):
    """A fault that may only mean that the file's quotes are part of its text."""

    def __init__(self, fault: str) -> None:
        super().__init__(
            f"{fault} If the quotes in this file are part of its text, pass {arg('quoting', False)}."
        )


class Row(NamedTuple):
    """The trimmed cells of a row, and its lines, counted from 1."""

    first_line: int
    last_line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """The rows that are not blank."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_RECORD_BYTES))
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
        )
        last = 0
        for row in reader:
            first, last = last + 1, reader.line_num
            if any(cells := [cell.strip() for cell in row]):
                yield Row(first, last, cells)

    @property
    def escaped(self) -> str:
        """The delimiter in a pattern."""
        return f"\\x{ord(self.delimiter):02x}"

    def _cells(self, strict: bool) -> tuple[str, str]:
        """Patterns for one cell, and for any number of cells with what ends each."""
        ends = f"{self.escaped}\r\n"
        cell = (
            f'(?:{_OPENED}" *|[^"{ends}]*)' if strict else f'(?: *{_OPENED}" *| *(?:[^" {ends}][^{ends}]*)?)'
        )
        return cell, f"(?:{cell}[{ends}])*"

    def closed(self, *, strict: bool = False) -> str:
        """A pattern for rows whose quotes are in order. If `strict`, a cell with a quote begins with one."""
        cell, cells = self._cells(strict)
        return cells + cell

    def unclosed(self) -> str:
        """A pattern for rows that are in order, but end inside a quoted cell."""
        return f"{self._cells(False)[1]} *{_OPENED}"

    def ends_inside_quotes(self, text: str) -> bool:
        return self.quoting and '"' in text and matches(self.unclosed(), text)


def matches(pattern: str, text: str) -> bool:
    """Like `re.fullmatch`, but many times as fast on long text, and without the GIL."""
    return bool(
        pc.match_substring_regex(pa.scalar(text.encode(), pa.large_binary()), f"^(?:{pattern})$").as_py()
    )


def lines_of(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")


@dataclasses.dataclass(frozen=True)
class Header:
    """`cells` has the name of each column, or "" for one without. `lines` come before the first row."""

    dialect: Dialect
    cells: tuple[str, ...]
    lines: int

    @property
    def names(self) -> list[str]:
        """A column without a name is called as pandas calls it."""
        names, taken = [], set(self.cells)
        for i, name in enumerate(self.cells):
            if not name:
                name = f"Unnamed: {i}"
                while name in taken:
                    name += ".1"
            names.append(name)
        return names

    @property
    def least_cells(self) -> int:
        """A row may end after the last column that has a name."""
        return max(i for i, name in enumerate(self.cells, 1) if name)


@dataclasses.dataclass(frozen=True)
class CsvFiles:
    """Files with one header, which are read as one text. A block costs as much as some thousand rows do."""

    paths: list[str]
    encoding: str
    header: Header
    block_size: int

    def blocks(self) -> Iterator["Block"]:
        numbers, waiting, size = itertools.count(), list[tuple[str, str]](), 0
        for path, text, is_closed in self._texts():
            waiting.append((path, text))
            # A quote that is open at the end of a file must not be closed by the next file.
            if (size := size + len(text)) >= self.block_size or not is_closed:
                yield Block.of(self, next(numbers), waiting)
                waiting, size = [], 0
        if waiting:
            yield Block.of(self, next(numbers), waiting)

    def _texts(self) -> Iterator[tuple[str, str, bool]]:
        """Yields a path, some rows of that file, and whether their last quote is closed."""
        for path in self.paths:
            with text_files.opened(path, self.encoding) as stream:
                for _ in range(self.header.lines):
                    stream.readline()
                while text := text_files.whole_lines(stream, self.block_size, path):
                    rest, is_closed = "", True
                    if self.header.dialect.ends_inside_quotes(text):
                        rest, is_closed = self._rest_of_row(stream)
                    text += rest
                    yield path, text if text.endswith("\n") else f"{text}\n", is_closed

    def _rest_of_row(self, stream: TextIO) -> tuple[str, bool]:
        lines, left = [], limits.MAX_RECORD_BYTES
        unclosed = re.compile(self.header.dialect.unclosed())
        while line := stream.readline(left):
            lines.append(line)
            left -= len(line)
            if '"' in line and not unclosed.fullmatch(f'"{line}'):
                return "".join(lines), True
        return "".join(lines), False

    def place(self, block: int, line: int) -> str:
        """Names a line of a block for a message. Only now are the lines before it counted."""
        line += sum(_count_lines(each.text) for each in itertools.islice(self.blocks(), block))
        for path, texts in itertools.groupby(self._texts(), lambda each: each[0]):
            lines = 0
            for _, text, _ in texts:
                if line <= (lines := lines + _count_lines(text)):
                    return f"{path}, line {self.header.lines + line}"
            line -= lines
        return self.paths[-1]

    def without_quoting(self) -> "CsvFiles":
        dialect = Dialect(self.header.dialect.delimiter, quoting=False)
        return dataclasses.replace(self, header=dataclasses.replace(self.header, dialect=dialect))

    def has_quoted_cells(self) -> bool:
        """Whether any cell within one line is quoted as a program would quote it."""
        ends = f"[{self.header.dialect.escaped}\r\n]"
        pattern = f'(?s:.*{ends})? *"(?:[^"\r\n]|"")*" *(?s:{ends}.*)?'
        plain = self.without_quoting()
        whole = dataclasses.replace(plain, header=dataclasses.replace(plain.header, lines=0))
        return any(matches(pattern, block.text) for block in whole.blocks())


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


@dataclasses.dataclass(frozen=True)
class Block:
    """`name` names the block's files in a message."""

    files: CsvFiles
    number: int
    text: str
    name: str

    @classmethod
    def of(cls, files: CsvFiles, number: int, texts: list[tuple[str, str]]) -> "Block":
        first, last = texts[0][0], texts[-1][0]
        name = first if first == last else f"One of the files from {first} to {last}"
        return cls(files, number, "".join(text for _, text in texts), name)

    def place(self, line: int) -> str:
        return self.files.place(self.number, line)

    def check_quotes(self) -> None:
        dialect = self.files.header.dialect
        if matches(dialect.closed(), self.text):
            return
        start, inside = 0, False
        closed, unclosed = re.compile(dialect.closed()), re.compile(dialect.unclosed())
        for number, line in enumerate(lines_of(self.text), 1):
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
