"""The header of a CSV file is the first row that names the label. That row also shows the delimiter.

Where `derive_fn` makes the label, the header is the first row.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import text_files
from tfx_balance.inputs.tables.csv.blocks import Dialect, Header, Row
from tfx_balance.inputs.tables.options import ColumnRules, TableOptions

_DELIMITERS = ",;\t|"
_MOST_LINES = 100
_MOST_CHARACTERS = 4 << 20


def find(path: str, rules: ColumnRules) -> tuple[Header, bool]:
    """Returns the header, and whether a title above it was skipped."""
    options = rules.options
    lines = _first_lines(path, options)
    dialects = [Dialect(each, options.quoting is not False) for each in options.delimiter or _DELIMITERS]
    # A delimiter that the lines do not hold would give the same rows as any other such.
    text = "".join(lines)
    dialects = [dialect for dialect in dialects if dialect.delimiter in text] or dialects[:1]
    if not any(dialects[0].rows(lines)):
        raise BalanceError(f"{path} is empty. Give a CSV file with a header and rows.")
    if options.column_names is None:
        header, has_title = _in_file(path, lines, dialects, rules)
    else:
        header, has_title = _from_names(path, lines, dialects, rules)
    if twice := sorted(name for name, times in Counter(header.cells).items() if name and times > 1):
        source = f"The header of {path}" if options.column_names is None else arg("column_names")
        raise BalanceError(f"{source} has {labels.listed(twice)} twice. Rename one.")
    return header, has_title


def _first_lines(path: str, options: TableOptions) -> list[str]:
    """Those that `skip_rows` skips are not among them."""
    lines: list[str] = []
    left = _MOST_CHARACTERS
    with text_files.opened(path, options.encoding) as stream:
        for _ in itertools.islice(stream, options.skip_rows or 0):
            pass
        while len(lines) < _MOST_LINES and (line := stream.readline(left)):
            lines.append(line)
            left -= len(line)
    # UTF-16 and binary files have zero bytes throughout. A stray one is refused later, with its line.
    if (text := "".join(lines)).count("\0") > len(text) // 20:
        raise text_files.not_text(path, options.encoding)
    return [line.removeprefix("\ufeff").replace("\0", " ") for line in lines]


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _in_file(path: str, lines: list[str], dialects: list[Dialect], rules: ColumnRules) -> tuple[Header, bool]:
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


def _from_names(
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
