"""CSV text in blocks of whole rows: its header, its delimiter and its quotes.

CSV parsers are lenient with quotes: they drop a stray one, or read on to the next and swallow the rows between. So
the quotes of a block are checked against the grammar here before any parser sees it.
"""

import csv
import dataclasses
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels, limits
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import opening
from tfx_balance.inputs.tables.options import ColumnRules, TableOptions
from tfx_balance.records.values import check_feature_count

_DELIMITERS = ",;\t|"
_MOST_LINES = 100
_MOST_CHARACTERS = 4 << 20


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
    """`quote` is empty where quotes are plain text."""

    delimiter: str
    quote: str

    def rows(self, lines: Iterable[str], *, as_written: bool = False) -> Iterator[Row]:
        """The rows that are not blank. For `as_written`, no space may come before a cell's opening quote."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_RECORD_BYTES))
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            skipinitialspace=not as_written or self.delimiter == " ",
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
        )
        last = 0
        for row in reader:
            first, last = last + 1, reader.line_num
            if any(cells := [cell.strip() for cell in row]):
                yield Row(first, last, row if as_written else cells)

    @property
    def escaped(self) -> str:
        """The delimiter in a pattern."""
        return f"\\x{ord(self.delimiter):02x}"

    @property
    def _opened(self) -> str:
        """A pattern for a quoted cell, up to its last quote."""
        return '"[^"]*(?:""[^"]*)*'.replace('"', self.quote)

    def _cells(self, strict: bool) -> tuple[str, str]:
        """Patterns for one cell, and for any number of cells with what ends each."""
        quote, ends = self.quote, f"{self.escaped}\r\n"
        if strict:
            cell = f"(?:{self._opened}{quote}|[^{quote}{ends}]*)"
        else:
            cell = f"(?: *{self._opened}{quote} *| *(?:[^{quote} {ends}][^{ends}]*)?)"
        return cell, f"(?:{cell}[{ends}])*"

    def closed(self, *, strict: bool = False) -> str:
        """A pattern for rows whose quotes are in order. If `strict`, a cell with a quote begins and ends with one."""
        cell, cells = self._cells(strict)
        return cells + cell

    def unclosed(self) -> str:
        """A pattern for rows that are in order, but end inside a quoted cell."""
        return f"{self._cells(False)[1]} *{self._opened}"

    def has_quotes(self, text: str) -> bool:
        return bool(self.quote) and self.quote in text

    def without_spaces_around_quotes(self, text: str) -> str:
        if self.delimiter == " ":
            return text
        return re.sub(f"(?<![^{self.escaped}\r\n]) *({self._opened}{self.quote}) *", r"\1", text)

    def pads(self, text: str) -> bool:
        """Whether each delimiter has a space beside it, as in `39, Private, 77516`."""
        bare = re.sub(self._opened + self.quote, "x", text) if self.quote else text
        return self.delimiter in bare and not re.search(rf"(?<![ \xa0]){self.escaped}\S", bare)


def matches(pattern: str, text: str) -> bool:
    """Like `re.fullmatch`, but many times as fast on long text, and without the GIL."""
    return bool(
        pc.match_substring_regex(pa.scalar(text.encode(), pa.large_binary()), f"^(?:{pattern})$").as_py()
    )


def lines_of(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")


@dataclasses.dataclass(frozen=True)
class Header:
    """How a file begins.

    Attributes:
        cells: The header's cell for each column, which is "" for one without a name.
        lines: How many come before the first row.
        names: A name of its own for each column.
        is_padded: The spaces around cells belong to the layout, and not to the text.
    """

    dialect: Dialect
    cells: tuple[str, ...]
    lines: int
    names: tuple[str, ...] = ()
    is_padded: bool = False

    @property
    def unnamed(self) -> set[str]:
        return {name for name, cell in zip(self.names, self.cells, strict=True) if not cell}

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
        dialect = self.header.dialect
        for path in self.paths:
            with opening.text(path, self.encoding) as stream:
                for _ in range(self.header.lines):
                    stream.readline()
                while text := opening.whole_lines(stream, self.block_size, path):
                    rest, is_closed = "", True
                    if dialect.has_quotes(text) and matches(dialect.unclosed(), text):
                        rest, is_closed = self._rest_of_row(stream)
                    text += rest
                    yield path, text if text.endswith("\n") else f"{text}\n", is_closed

    def _rest_of_row(self, stream: TextIO) -> tuple[str, bool]:
        lines, left = [], limits.MAX_RECORD_BYTES
        quote, unclosed = self.header.dialect.quote, re.compile(self.header.dialect.unclosed())
        while line := stream.readline(left):
            lines.append(line)
            left -= len(line)
            if quote in line and not unclosed.fullmatch(quote + line):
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
        dialect = Dialect(self.header.dialect.delimiter, quote="")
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
            if dialect.quote not in line:
                continue
            start, line = (start, dialect.quote + line) if inside else (number, line)
            inside = bool(unclosed.fullmatch(line))
            if not inside and not closed.fullmatch(line):
                break
        raise QuoteError(
            f"{self.place(start)}: a cell begins with a quote, but does not end with one. "
            "Put the whole cell in quotes, and double those inside it."
        )


def find_header(path: str, rules: ColumnRules) -> tuple[Header, bool]:
    """Returns the header, and whether a title above it was skipped.

    The header is the first row that names the label, and it also shows the delimiter. Where `derive_fn` makes the
    label, it is the first row.
    """
    options = rules.options
    lines = _first_lines(path, options)
    quote = options.quoting if isinstance(options.quoting, str) else '"' * (options.quoting is not False)
    dialects = [Dialect(each, quote) for each in options.delimiter or _DELIMITERS]
    # A delimiter that the lines do not hold would give the same rows as any other such.
    text = "".join(lines)
    dialects = [dialect for dialect in dialects if dialect.delimiter in text] or dialects[:1]
    if not any(dialects[0].rows(lines)):
        raise BalanceError(f"{path} is empty. Give a CSV file with a header and rows.")
    if options.column_names is None:
        header, has_title = _header_in_file(path, lines, dialects, rules)
    else:
        header, has_title = _header_from_names(path, lines, dialects, rules)
    rows = "".join(lines[header.lines - (options.skip_rows or 0) :])
    names = _names(header.cells, path, rules)
    return dataclasses.replace(header, names=names, is_padded=header.dialect.pads(rows)), has_title


def _names(cells: Sequence[str], path: str, rules: ColumnRules) -> tuple[str, ...]:
    """As in pandas, a column without a name is `Unnamed: 0`, and the second `score` is `score.1`.

    A name keeps the spaces around it only where an argument spells it with them.
    """
    given = {name.strip(): name for name in sorted(rules.named.union(rules.options.exclude_columns))}
    twice = sorted(name for name, times in Counter(cells).items() if name and times > 1)
    if twice and rules.options.column_names:
        raise BalanceError(f"{arg('column_names')} has {labels.listed(twice)} twice. Rename one.")
    if needed := [name for name in twice if given.get(name) in rules.keys | {rules.label_column}]:
        raise BalanceError(
            f"The header of {path} has {labels.listed(needed)} twice, so it is unclear which is meant. "
            f"Give all columns names of their own with {arg('column_names')}, and pass {arg('skip_rows', 1)}."
        )
    check_feature_count(len(set(cells).difference(["", *rules.options.exclude_columns])))
    names: dict[str, None] = {}
    taken, copies = set(cells), Counter[str]()
    for i, cell in enumerate(cells):
        name = stem = given.get(cell, cell) or f"Unnamed: {i}"
        while name in names or (name in taken and name != cell):
            copies[stem] += 1
            name = f"{stem}.{copies[stem]}"
        names[name] = None
    return tuple(names)


def _first_lines(path: str, options: TableOptions) -> list[str]:
    """Those that `skip_rows` skips are not among them."""
    lines: list[str] = []
    left = _MOST_CHARACTERS
    with opening.text(path, options.encoding) as stream:
        for _ in itertools.islice(stream, options.skip_rows or 0):
            pass
        while len(lines) < _MOST_LINES and (line := stream.readline(left)):
            lines.append(line)
            left -= len(line)
    # UTF-16 and binary files have zero bytes throughout. A stray one is refused later, with its line.
    if (text := "".join(lines)).count("\0") > len(text) // 20:
        raise opening.not_text(path, options.encoding)
    return [line.removeprefix("\ufeff").replace("\0", " ") for line in lines]


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _header_in_file(
    path: str, lines: list[str], dialects: list[Dialect], rules: ColumnRules
) -> tuple[Header, bool]:
    label, skipped = rules.label_column.strip(), rules.options.skip_rows or 0
    naming = {dialect: row for dialect in dialects if (row := _first_naming(dialect.rows(lines), label))}
    if rules.derives:
        # The label may be derived, and then its name can only be a value.
        naming = {each: row for each, row in naming.items() if not _rows_like(row, each, lines)}
        naming = naming or {each: row for each in dialects if (row := next(each.rows(lines), None))}
    if not naming:
        raise _no_label(path, lines, dialects, label)
    dialect, header = min(naming.items(), key=lambda each: (each[1].first_line, -len(each[1].cells)))
    # The label's name may be a value in a file without a header, and sorting a file moves its header down.
    if full := _rows_like(header, dialect, lines):
        raise BalanceError(
            f"{path}, line {skipped + full[0].first_line} looks like a row of data, but lies above line "
            f"{skipped + header.first_line}, which is the first to name {label!r}. If that is the header, move it "
            f"up or pass {arg('skip_rows', skipped + header.first_line - 1)}. If the file has no header, name its "
            f"columns with {arg('column_names')}."
        )
    has_title = any(dialect.rows(lines[: header.first_line - 1]))
    return Header(dialect, tuple(header.cells), skipped + header.last_line), has_title


def _rows_like(header: Row, dialect: Dialect, lines: list[str]) -> list[Row]:
    """The rows above a header that are as full as it is, and so are no titles."""
    above = dialect.rows(lines[: header.first_line - 1])
    return [row for row in above if _filled(row.cells) >= _filled(header.cells)]


def _first_naming(rows: Iterator[Row], label: str) -> Row | None:
    """A spreadsheet pads a title with empty cells, and the title may be the label's name."""
    naming = (row for row in rows if label in row.cells)
    first = next(naming, None)
    if first and len(first.cells) > 1 and not any(first.cells[1:]):
        return next(naming, first)
    return first


def _no_label(path: str, lines: list[str], dialects: list[Dialect], label: str) -> BalanceError:
    """Shows the row that is most like a header: the first of the width that most rows have."""
    rows = [(dialect, row) for dialect in dialects for row in dialect.rows(lines)]
    widths = Counter((dialect, _filled(row.cells)) for dialect, row in rows)
    usual = max(widths, key=lambda key: (key[1] > 1, widths[key] * key[1]))
    row = next(row for dialect, row in rows if dialect == usual[0] and _filled(row.cells) >= usual[1])
    return BalanceError(
        f"{path} has no column {label!r}. Set {arg('label_key')} to one of "
        f"{labels.listed([cell[:60] for cell in row.cells if cell], 40)}. If these are not the names of its "
        f"columns, give those with {arg('column_names')}, or pass {arg('delimiter')} or {arg('skip_rows')}."
    )


def _header_from_names(
    path: str, lines: list[str], dialects: list[Dialect], rules: ColumnRules
) -> tuple[Header, bool]:
    """The delimiter is the one that gives a cell for each name."""
    names, skipped = tuple(rules.options.column_names or ()), rules.options.skip_rows or 0
    if rules.label_column not in names and not (rules.derives and any(names)):
        raise BalanceError(
            f"{arg('column_names')} lacks {rules.label_column!r}. Set {arg('label_key')} to one of its names."
        )

    def fits(row: Row) -> bool:
        return len(row.cells) >= len(names) and not any(row.cells[len(names) :])

    rows = {dialect: list(dialect.rows(lines)) for dialect in dialects}
    dialect = max(dialects, key=lambda each: sum(map(fits, rows[each])))
    if not any(map(fits, rows[dialect])):
        widest = max((row for each in rows.values() for row in each[:1]), key=lambda row: len(row.cells))
        raise BalanceError(
            f"{arg('column_names')} has {len(names):,} names, but {path}, line {skipped + widest.first_line} has "
            f"{len(widest.cells):,} cells. Name each column, or pass {arg('delimiter')}."
        )
    # Among two columns, a lone cell may as well be a row that lacks the other.
    titles = list(itertools.takewhile(lambda row: len(row.cells) == 1 and len(names) > 2, rows[dialect]))
    first, above = rows[dialect][len(titles)], titles[-1].last_line if titles else 0
    named = [cell.lower() == name.lower() for cell, name in zip(first.cells, names, strict=False) if cell]
    if rules.options.skip_rows is None and any(named):
        if not all(named):
            raise BalanceError(
                f"{path}, line {first.first_line} has some of the names in {arg('column_names')}. Pass "
                f"{arg('skip_rows', first.last_line)} if it is a header, or {arg('skip_rows', 0)} if it is a row."
            )
        above = first.last_line
    return Header(dialect, names, skipped + above), bool(titles)
