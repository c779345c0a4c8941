"""The cells of a passage of CSV, as columns of text. No row and no value is lost without a refusal.

Arrow parses a tidy passage. Python's slower parser takes any other, since it allows rows of different widths and
tells on which line each starts. Both give the same cells.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables import csv_text
from tfx_balance.inputs.tables.csv_text import Passage, QuoteError
from tfx_balance.inputs.tables.table_options import TableOptions

_ROW_NUMBER = r"\d+"

# With more different labels than this in a passage, they may be measurements, and any number passes for one.
_FEW_LABELS = 30


def columns(passage: Passage, options: TableOptions) -> dict[str, pa.Array]:
    """The trimmed cells of each named column, with null for an empty one. Row numbers go under the name ""."""
    dialect, names = passage.file.dialect, passage.file.names
    if (at := passage.text.find("\0")) >= 0:
        place = passage.place(passage.text.count("\n", 0, at) + 1)
        raise BalanceError(
            f"{place} holds a zero byte, as a damaged file does. Restore it, or remove the byte."
        )
    quoted = dialect.quoting and '"' in passage.text
    found = None
    if not quoted or csv_text.matches(dialect.closed(spaces=False), passage.text):
        found = _tidy_columns(passage)
    else:
        passage.check_quotes()
    if found is None:
        cells = list(zip(*(cells for _, cells in rows(passage)), strict=True)) or [()] * len(names)
        found = [_without_empty(pa.array(column, pa.string())) for column in cells]
    if quoted and not options.quoting:
        _check_nothing_is_swallowed(passage, found, names.index(str(options.label_key)))
    return {name: column for i, (name, column) in enumerate(zip(names, found, strict=True)) if name or not i}


def rows(passage: Passage) -> Iterator[tuple[int, list[str]]]:
    """Yields the line and the cells of each row that is neither blank nor a repeat of the header."""
    names, delimiter = passage.file.names, passage.file.dialect.delimiter
    unnamed = [i for i, name in enumerate(names) if not name]
    for line, last, cells in passage.file.dialect.rows(passage.text):
        if len(cells) < len(names):
            fault = (
                f"has {len(cells)} of the {len(names)} cells that a row needs. "
                "Complete the row, or remove it if it is a note."
            )
        elif cells[: len(names)] == names:
            continue
        elif any(cells[len(names) :]) or any(
            cells[i] and (i or not re.fullmatch(_ROW_NUMBER, cells[i], re.ASCII)) for i in unnamed
        ):
            fault = (
                "has a value in a column without a name. Name the column or remove it, "
                f"and quote values that hold {delimiter!r}."
            )
        else:
            yield line, cells[: len(names)]
            continue
        raise (BalanceError if line == last else QuoteError)(f"{passage.place(line)} {fault}")


def _tidy_columns(passage: Passage) -> list[pa.Array] | None:
    """None if a row is faulty, or is one to leave out."""
    dialect, names = passage.file.dialect, passage.file.names
    data = passage.text.encode()
    try:
        # Unlike read_csv, this sets up no signal handler, for which Arrow 10 walks all of Python's objects.
        table = csv.open_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, autogenerate_column_names=True),
            csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=dialect.quoting and '"', newlines_in_values=True
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types={f"f{i}": pa.string() for i in range(len(names))},
                null_values=[""],
                strings_can_be_null=True,
            ),
        ).read_all()
    except pa.ArrowInvalid:
        return None
    if table.num_columns < len(names) or any(c.null_count < len(c) for c in table.columns[len(names) :]):
        return None
    whole = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns[: len(names)]]
    found = [_trimmed(column) for column in whole]

    for i, (name, column) in enumerate(zip(names, found, strict=True)):
        stray = not name and column.null_count < len(column)
        if stray and (i or not pc.all(pc.match_substring_regex(column, f"^{_ROW_NUMBER}$")).as_py()):
            return None
    # A blank row is empty in every column, and a repeated header has every column's name.
    blank = header = np.ones(table.num_rows, bool)
    for name, column in zip(names, found, strict=True):
        blank = blank & column.is_null().to_numpy(zero_copy_only=False)
        header = header & pc.equal(column.fill_null(""), name).to_numpy(zero_copy_only=False)
        if not (blank.any() or header.any()):
            return found
    return None


def _lowest_byte(column: pa.Array) -> int:
    """Bytes beyond ASCII count as negative."""
    return int(np.frombuffer(column.buffers()[2] or b"", np.int8).min(initial=127))


def _trimmed(column: pa.Array) -> pa.Array:
    return column if _lowest_byte(column) > ord(" ") else _without_empty(pc.utf8_trim_whitespace(column))


def _without_empty(column: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(column, ""), None, column)


def _check_nothing_is_swallowed(passage: Passage, found: list[pa.Array], label: int) -> None:
    """Two stray quotes make one well-formed cell of the rows between them.

    Such a cell is known by this: without the quotes, each of its lines would be a whole row, with a label.
    """
    delimiter = passage.file.dialect.delimiter
    pattern = f"(?s)[\r\n].*[{delimiter}]|[{delimiter}].*[\r\n]"
    suspects = [
        pc.indices_nonzero(pc.match_substring_regex(column, pattern).fill_null(False))
        for column in found
        if _lowest_byte(column) < ord(" ")
    ]
    if not sum(map(len, suspects)):
        return
    numbers = np.unique(pa.concat_arrays(suspects).to_numpy())
    known = set(found[label].unique().to_pylist())
    taken = [column.take(numbers).fill_null("").to_pylist() for column in found]
    for number, cells in zip(numbers, zip(*taken, strict=True), strict=True):
        lines = [line.split(delimiter) for line in re.split("[\r\n]+", delimiter.join(cells))]
        if any(len(line) < len(found) or any(line[len(found) :]) for line in lines):
            continue
        strange = [line[label].strip() for line in lines if line[label].strip() not in known]
        if len(known) > _FEW_LABELS:
            strange = [cell for cell in strange if not re.fullmatch(r"[\d.,+-]+", cell)]
        if delimiter == "\t" or 2 * len(strange) < len(lines):
            line = next(line for i, (line, _) in enumerate(rows(passage)) if i == number)
            raise QuoteError(
                f"{passage.place(line)}: a quote opens a cell that runs over {len(lines):,} lines, and each looks "
                "like a row of its own. Mend the quotes. If it is one cell, pass quoting=True."
            )
