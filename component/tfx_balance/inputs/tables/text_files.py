"""Text files in blocks of whole rows: the header and the quotes of CSV, and the objects of JSON Lines.

CSV parsers are lenient with quotes: they drop a stray one, or read on to the next and swallow the rows between. So
the quotes of a block are checked against the grammar here before any parser sees it.
"""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from isal import igzip, isal_zlib

from tfx_balance import labels, limits
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables.options import ColumnRules, TableOptions
from tfx_balance.inputs.tables.typed import SpilledRows
from tfx_balance.records import tfrecords
from tfx_balance.storage import files

_DAMAGED_GZIP: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error)

_OPENED = '"[^"]*(?:""[^"]*)*'

_DELIMITERS = ",;\t|"
_MOST_LINES = 100
_MOST_CHARACTERS = 4 << 20


@contextlib.contextmanager
def _opened(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with files.open_read(path) as stream:
            binary = igzip.open(stream) if path.lower().endswith(".gz") else stream
            yield io.TextIOWrapper(binary, encoding, newline="")
    except UnicodeError:
        raise _not_text(path, encoding) from None
    except _DAMAGED_GZIP as error:
        raise BalanceError(f"{path} is truncated or corrupt: {error}. Restore it.") from None


def _not_text(path: str, encoding: str) -> BalanceError:
    return BalanceError(
        f"{path} is no TFRecord or Parquet file, and no {encoding.upper()} text. Save it as 'CSV UTF-8', "
        f"or name its encoding, as in {arg('encoding', 'cp1252')} or {arg('encoding', 'utf-16')}. If it is "
        "compressed, unpack it, or use GZIP and end its name in .gz. Save a workbook or a Feather file as CSV or "
        "Parquet, or load it into a DataFrame."
    )


def _whole_lines(stream: TextIO, size: int, path: str) -> str:
    """The next `size` characters, and the rest of their last line."""
    text = stream.read(size) + stream.readline(limits.MAX_RECORD_BYTES)
    if len(text) >= size + limits.MAX_RECORD_BYTES:
        raise BalanceError(
            f"{path} has a line of more than {limits.MAX_RECORD_BYTES:,} characters, which is the "
            "limit for a record. Store such data in files of its own, and their paths in the table."
        )
    # Files that were joined repeat their byte-order mark.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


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
            with _opened(path, self.encoding) as stream:
                for _ in range(self.header.lines):
                    stream.readline()
                while text := _whole_lines(stream, self.block_size, path):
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


def find_header(path: str, rules: ColumnRules) -> tuple[Header, bool]:
    """Returns the header, and whether a title above it was skipped.

    The header is the first row that names the label, and it also shows the delimiter. Where `derive_fn` makes the
    label, it is the first row.
    """
    options = rules.options
    lines = _first_lines(path, options)
    dialects = [Dialect(each, options.quoting is not False) for each in options.delimiter or _DELIMITERS]
    # A delimiter that the lines do not hold would give the same rows as any other such.
    text = "".join(lines)
    dialects = [dialect for dialect in dialects if dialect.delimiter in text] or dialects[:1]
    if not any(dialects[0].rows(lines)):
        raise BalanceError(f"{path} is empty. Give a CSV file with a header and rows.")
    if options.column_names is None:
        header, has_title = _header_in_file(path, lines, dialects, rules)
    else:
        header, has_title = _header_from_names(path, lines, dialects, rules)
    if twice := sorted(name for name, times in Counter(header.cells).items() if name and times > 1):
        source = f"The header of {path}" if options.column_names is None else arg("column_names")
        raise BalanceError(f"{source} has {labels.listed(twice)} twice. Rename one.")
    return header, has_title


def _first_lines(path: str, options: TableOptions) -> list[str]:
    """Those that `skip_rows` skips are not among them."""
    lines: list[str] = []
    left = _MOST_CHARACTERS
    with _opened(path, options.encoding) as stream:
        for _ in itertools.islice(stream, options.skip_rows or 0):
            pass
        while len(lines) < _MOST_LINES and (line := stream.readline(left)):
            lines.append(line)
            left -= len(line)
    # UTF-16 and binary files have zero bytes throughout. A stray one is refused later, with its line.
    if (text := "".join(lines)).count("\0") > len(text) // 20:
        raise _not_text(path, options.encoding)
    return [line.removeprefix("\ufeff").replace("\0", " ") for line in lines]


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _header_in_file(
    path: str, lines: list[str], dialects: list[Dialect], rules: ColumnRules
) -> tuple[Header, bool]:
    label, skipped = rules.label_column, rules.options.skip_rows or 0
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


def json_rows(path: str, rules: ColumnRules, folder: str | None) -> Iterator[SpilledRows]:
    """The rows of a file with one JSON object on each line. Arrow parses some megabytes at a time."""
    with _opened(path, rules.options.encoding) as stream:
        line = 1
        while text := _whole_lines(stream, tfrecords.CHUNK_BYTES, path):
            if not text.isspace():
                table = _parse_json(text, path, line)
                _check_json_keys(table, rules, path)
                yield from (SpilledRows.of(batch, path, folder) for batch in table.to_batches())
            line += text.count("\n")


def _parse_json(text: str, path: str, first_line: int) -> pa.Table:
    data = text.encode()

    def read(schema: pa.Schema | None) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )

    try:
        table = read(None)
        # Arrow takes text for times if all of a block looks so, and would then respell it.
        as_written = pa.schema(_without_times(pa.struct(table.schema)))
        return table if as_written == table.schema else read(as_written)
    except pa.ArrowException as error:
        for number, line in enumerate(text.split("\n"), first_line):
            if line.strip() and not _is_object(line):
                raise BalanceError(
                    f"{path}, line {number} is not one whole JSON object. Write one object on each line, or load "
                    "the file with pandas.read_json and give that DataFrame."
                ) from None
        raise BalanceError(
            f"{path}, from line {first_line} on: {labels.display(str(error))}. "
            "Write each name once in an object, and with one type throughout."
        ) from None


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _check_json_keys(table: pa.Table, rules: ColumnRules, path: str) -> None:
    """Arrow reads whole numbers as doubles if one beside them is no int64, which merges long ids."""
    for name in rules.keys.intersection(table.column_names) - {rules.time_key}:
        if table[name].type == pa.float64() and (pc.max(pc.abs(table[name])).as_py() or 0) >= 2**53:
            raise BalanceError(
                f"{path}: {name!r} holds numbers that are too long to be read exactly. Write them as strings."
            )
