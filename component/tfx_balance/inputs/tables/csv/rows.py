"""The cells of a block of CSV, as columns of text. No row and no value is lost without a refusal.

Arrow parses a tidy block. Python's slower parser takes any other, since it allows rows of different widths and
tells on which line each starts. Both give the same cells.
"""

import functools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables.csv.blocks import Block, Dialect, QuoteError, lines_of, matches
from tfx_balance.inputs.tables.options import ColumnRules

# With more different labels than this in a block, they may be measurements, and any number passes for one.
_FEW_LABELS = 30

# Arrow parses this much at a time, so that its cells are still in the processor's cache when it converts them.
_PARSED_BYTES = 512 << 10


def columns(block: Block, rules: ColumnRules) -> dict[str, pa.Array]:
    """The trimmed cells of each column, with null for an empty one."""
    header = block.files.header
    if (at := block.text.find("\0")) >= 0:
        place = block.place(sum(1 for _ in lines_of(block.text[: at + 1])))
        raise BalanceError(
            f"{place} holds a zero byte, as a damaged file does. Restore it, or remove the byte."
        )
    quoted = header.dialect.quoting and '"' in block.text
    found = None
    if not quoted or matches(header.dialect.closed(strict=True), block.text):
        found = _tidy_columns(block)
    else:
        block.check_quotes()
    if found is None:
        cells = list(zip(*(cells for _, cells in rows(block)), strict=True)) or [()] * len(header.cells)
        found = [_without_empty(pa.array(column, pa.string())) for column in cells]
    if quoted and not rules.options.quoting:
        label = header.cells.index(rules.label_column) if rules.label_column in header.cells else None
        _check_nothing_is_swallowed(block, found[: header.least_cells], label)
    return dict(zip(header.names, found, strict=True))


def rows(block: Block) -> Iterator[tuple[int, list[str]]]:
    """Yields the line and the cells of each row that is neither blank nor a repeat of the header."""
    header = block.files.header
    names, least = list(header.cells), header.least_cells
    for line, last, cells in header.dialect.rows(lines_of(block.text)):
        if len(cells) < least:
            fault = (
                f"has {len(cells)} of the {least} cells that a row needs. "
                "Complete the row, or remove it if it is a note."
            )
        elif len(cells) > len(names) and any(cells[least:]):
            fault = (
                f"has {len(cells):,} cells, but there are {len(names):,} columns. "
                f"Give each value a column, and quote values that hold {header.dialect.delimiter!r}."
            )
        else:
            if cells[:least] != names[:least]:
                yield line, cells[: len(names)] + [""] * (len(names) - len(cells))
            continue
        raise (BalanceError if line == last else QuoteError)(f"{block.place(line)} {fault}")


def _largest_row(data: bytes, dialect: Dialect) -> tuple[int, int]:
    """The most cells and the most bytes of a row. Every quote must open or close a cell, or be doubled in one."""
    text = np.frombuffer(data, np.uint8)
    signs = [sign for sign in b"\r" + b'"' * dialect.quoting if sign in data]
    marks = np.flatnonzero(
        functools.reduce(np.logical_or, (text == sign for sign in signs), text == ord("\n"))
    )
    is_quote = text[marks] == ord('"')
    is_outside = is_quote.cumsum() % 2 == 0
    # The delimiters from each mark to the next, and before the first.
    delimiters = np.add.reduceat(text == ord(dialect.delimiter), np.append(0, marks), dtype=np.int32)
    ends = np.flatnonzero(is_outside & ~is_quote)
    before_end = (delimiters * np.append(True, is_outside)).cumsum()[ends]
    return 1 + int(np.diff(before_end, prepend=0).max()), int(np.diff(marks[ends], prepend=-1).max())


def _tidy_columns(block: Block) -> list[pa.Array] | None:
    """None if a row is faulty, or is one to leave out."""
    header, data = block.files.header, block.text.encode()
    dialect, least = header.dialect, header.least_cells
    # Arrow 10 writes beyond its buffer when a row has more cells than it expects, so it is told of the widest.
    width, longest = _largest_row(data, dialect)
    # Only Python's parser takes several spaces for one delimiter.
    if not least <= width <= len(header.cells) + 1 or dialect.delimiter == " ":
        return None
    # Arrow drops the "\n" of a "\r\n" that lies across two of its blocks, even inside quotes.
    block_size = max(_PARSED_BYTES, 2 * longest)
    if dialect.quoting and b'"' in data and b"\r\n" in data:
        block_size = len(data) + 1
    numbers = [str(i) for i in range(width)]
    try:
        # Unlike read_csv, this sets up no signal handler, for which Arrow 10 walks all of Python's objects.
        table = csv.open_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=block_size, column_names=numbers),
            csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=dialect.quoting and '"', newlines_in_values=True
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(numbers, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        ).read_all()
    except pa.ArrowInvalid:
        return None
    if width > len(header.cells) and any(each.null_count < len(each) for each in table.columns[least:]):
        return None
    whole = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
    found = [_trimmed(column) for column in whole[: len(header.cells)]]
    found += [pa.nulls(table.num_rows, pa.string())] * (len(header.cells) - len(found))

    # A blank row is empty in every column, and a repeated header has every column's name.
    blank = repeat = np.ones(table.num_rows, bool)
    for name, column in zip(header.cells[:least], found, strict=False):
        blank = blank & column.is_null().to_numpy(zero_copy_only=False)
        repeat = repeat & pc.equal(column.fill_null(""), name).to_numpy(zero_copy_only=False)
        if not (blank.any() or repeat.any()):
            return found
    return None


def _lowest_byte(column: pa.Array) -> int:
    """Bytes beyond ASCII count as negative."""
    return int(np.frombuffer(column.buffers()[2] or b"", np.int8).min(initial=127))


def _trimmed(column: pa.Array) -> pa.Array:
    return column if _lowest_byte(column) > ord(" ") else _without_empty(pc.utf8_trim_whitespace(column))


def _without_empty(column: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(column, ""), None, column)


def _check_nothing_is_swallowed(block: Block, found: list[pa.Array], label: int | None) -> None:
    """Two stray quotes make one well-formed cell of the rows between them.

    Such a cell is known by this: without the quotes, each of its lines would be a whole row, with a label
    if the table has one.
    """
    delimiter = block.files.header.dialect.delimiter
    escaped = block.files.header.dialect.escaped
    pattern = f"(?s)[\r\n].*{escaped}|{escaped}.*[\r\n]"
    suspects = [
        pc.indices_nonzero(pc.match_substring_regex(column, pattern).fill_null(False))
        for column in found
        if _lowest_byte(column) < ord(" ")
    ]
    if not sum(map(len, suspects)):
        return
    numbers = np.unique(pa.concat_arrays(suspects).to_numpy())
    known = set() if label is None else set(found[label].unique().to_pylist())
    taken = [column.take(numbers).fill_null("").to_pylist() for column in found]
    for number, cells in zip(numbers, zip(*taken, strict=True), strict=True):
        lines = [line.split(delimiter) for line in re.split("[\r\n]+", delimiter.join(cells))]
        if any(len(line) < len(found) or any(line[len(found) :]) for line in lines):
            continue
        strange = [] if label is None else [line[label].strip() for line in lines]
        strange = [cell for cell in strange if cell not in known]
        if len(known) > _FEW_LABELS:
            strange = [cell for cell in strange if not re.fullmatch(r"[\d.,+-]+", cell)]
        if delimiter == "\t" or 2 * len(strange) < len(lines):
            line = next(line for i, (line, _) in enumerate(rows(block)) if i == number)
            raise QuoteError(
                f"{block.place(line)}: a quote opens a cell that runs over {len(lines):,} lines, and each looks "
                f"like a row of its own. Mend the quotes. If it is one cell, pass {arg('quoting', True)}."
            )
