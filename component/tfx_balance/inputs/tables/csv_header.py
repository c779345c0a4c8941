"""Finds a CSV file's delimiter and the names of its columns, from its first rows."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from tfx_balance import labels
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables import csv_text, table_chunks
from tfx_balance.inputs.tables.csv_text import CsvFile, Dialect
from tfx_balance.inputs.tables.table_options import TableOptions

_DELIMITERS = ",;\t|"
_ROWS_TO_HEADER = 50
_LINES_TO_READ = 1_000
_CHARACTERS_TO_READ = 4 << 20

_NUMBER = re.compile(r"[+-]?[\d.,]*\d")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')

# The first and the last line, and the cells.
Row = tuple[int, int, list[str]]


def describe(path: str, options: TableOptions, notes: list[str]) -> CsvFile:
    head = _head(path, options.encoding)
    dialects = [Dialect(delimiter, options.quoting is not False) for delimiter in _DELIMITERS]
    rows = {dialect: list(itertools.islice(dialect.rows(head), _ROWS_TO_HEADER)) for dialect in dialects}
    if not all(rows.values()):
        raise BalanceError(f"{path} is empty. Give a CSV file with a header and rows.")
    if options.column_names is None:
        if _JSON.match(head):
            raise BalanceError(
                f"{path} holds JSON, and no CSV. Load it with pandas.read_json, and give that DataFrame, "
                "or save it as CSV or Parquet."
            )
        dialect, (first, last, names) = _header(path, str(options.label_key), rows)
        _check_titles(path, [row for row in rows[dialect] if row[0] < first], names, notes)
        source = f"{path}, line {first}: the header"
    else:
        names, source = list(options.column_names), "column_names"
        dialect = _dialect_of_width(path, len(names), rows)
        last = _last_title_line(rows[dialect], len(names))
        if last:
            notes.append(f"What lies above the rows of {path}, up to line {last}, was skipped as a title.")
        if options.label_key not in names:
            raise BalanceError(
                f"column_names lacks {options.label_key!r}. Set label_key to one of its names."
            )
    if twice := sorted(name for name, times in Counter(names).items() if name and times > 1):
        raise BalanceError(f"{source} has {labels.listed(twice)} twice. Rename one.")
    options.check_names(names, path)
    while not names[-1]:
        names.pop()
    return CsvFile(path, options.encoding, dialect, names, last, table_chunks.chunk_bytes(len(names)))


def _head(path: str, encoding: str) -> str:
    lines: list[str] = []
    left = _CHARACTERS_TO_READ
    with csv_text.opened(path, encoding) as stream:
        while len(lines) < _LINES_TO_READ and (line := stream.readline(left)):
            lines.append(line)
            left -= len(line)
    head = "".join(lines).removeprefix("\ufeff")
    # UTF-16 and binary files have zero bytes throughout. A stray one is refused later, with its line.
    if head.count("\0") > len(head) // 20:
        raise csv_text.not_text(path, encoding)
    return head.replace("\0", " ")


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _header(path: str, label_key: str, rows: dict[Dialect, list[Row]]) -> tuple[Dialect, Row]:
    """The first of the widest rows that name the label. Titles come before it."""
    every = [(dialect, row) for dialect, each in rows.items() for row in each]
    if naming := [found for found in every if label_key in found[1][2]]:
        return max(naming, key=lambda found: _filled(found[1][2]))

    # With no name to go by, the delimiter is the one that most often gives the same width.
    widths = Counter((dialect, len(cells)) for dialect, (_, _, cells) in every if len(cells) > 1)
    dialect, width = max(widths, key=lambda key: (widths[key], key[1]), default=(every[0][0], 1))
    full = [row for row in rows[dialect] if len(row[2]) == width]
    (line, _, cells), *below = itertools.dropwhile(
        lambda row: _filled(row[2]) < 2 and row is not full[-1], full
    )
    recurs = any(cell and cell == other for row in below for cell, other in zip(cells, row[2], strict=True))
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas numbers the columns that have no name.
    numbered = len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))]
    repeated = any(row[2] == cells for row in below)
    if (numbers and not numbered) or (recurs and not numbered and not repeated):
        raise BalanceError(
            f"{path} has no column {label_key!r}, and its header seems to be missing: line {line} holds values. "
            f"Name its {width:,} columns in order with column_names. If that line is the header, set label_key to "
            "a name in it."
        )
    names = [cell[:60] for cell in cells if cell]
    raise BalanceError(
        f"{path} has no column {label_key!r}. Set label_key to one of {labels.listed(names, 40)}."
    )


def _check_titles(path: str, above: list[Row], names: list[str], notes: list[str]) -> None:
    """Sorting a file can move its header down among its rows."""
    alike = [
        row for row in above if _filled(row[2]) >= _filled(names) and any(map(_NUMBER.fullmatch, row[2]))
    ]
    if len(alike) > 1:
        raise BalanceError(
            f"{path}, line {alike[0][0]} looks like a row of data, but lies above the header. "
            "Move the header up, or remove what is above it."
        )
    if above:
        notes.append(
            f"What lies above the header of {path}, up to line {above[-1][1]}, was skipped as a title."
        )


def _last_title_line(rows: list[Row], width: int) -> int:
    """Where the titles end in a file that has no header, or 0. A title is one cell."""
    first_cells = [cells[0] for _, _, cells in rows if _filled(cells) > 1]
    of_numbers = bool(first_cells) and all(map(_NUMBER.fullmatch, first_cells))

    def is_title(row: Row) -> bool:
        first, *rest = row[2]
        # A spreadsheet pads a title with empty cells, and then only a column of numbers tells it from a row.
        # Among two columns, a lone cell may likewise be a row that lacks the other.
        if rest or width <= 2:
            return of_numbers and not any(rest) and not _NUMBER.fullmatch(first)
        return True

    return max((last for _, last, _ in itertools.takewhile(is_title, rows)), default=0)


def _dialect_of_width(path: str, width: int, rows: dict[Dialect, list[Row]]) -> Dialect:
    fitting = {
        dialect: sum(len(cells) >= width and not any(cells[width:]) for _, _, cells in each)
        for dialect, each in rows.items()
    }
    dialect = max(fitting, key=fitting.__getitem__)
    if not fitting[dialect]:
        line, _, cells = max((each[0] for each in rows.values()), key=lambda row: len(row[2]))
        raise BalanceError(
            f"column_names has {width:,} names, but {path}, line {line} has {len(cells):,} cells. Name each column."
        )
    return dialect
