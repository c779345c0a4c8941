"""Turns a CSV file, as spreadsheets save it, into tf.Example records."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tfx_balance import labels, limits
from tfx_balance.artifact import tfrecords
from tfx_balance.cli.csv_columns import Column
from tfx_balance.errors import BalanceError

_DELIMITERS = ",;\t|"
_ROWS_TO_HEADER = 50

Row = tuple[int, list[str]]


def _rows(path: Path, delimiter: str, strict: bool = True) -> Iterator[Row]:
    """Yields the line number and the trimmed cells of each row that is not blank."""
    csv.field_size_limit(limits.MAX_RECORD_BYTES)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except UnicodeDecodeError:
            raise BalanceError(
                f"{path} is neither UTF-8 text nor a TFRecord file. Save it as 'CSV UTF-8'."
            ) from None
        except csv.Error as error:
            raise BalanceError(
                f"{path}, line {reader.line_num}: {error}. Mend it, or save it as 'CSV UTF-8'."
            ) from None


def _find_header(path: Path, label_key: str) -> tuple[str, Row]:
    """The delimiter and the header: the first of the widest rows that name the label. Titles come before it."""
    rows = [(d, row) for d in _DELIMITERS for row in itertools.islice(_rows(path, d, False), _ROWS_TO_HEADER)]
    if not rows:
        raise BalanceError(f"{path} is empty. Give a CSV file with a header and rows.")
    naming = [found for found in rows if label_key in found[1][1]]
    delimiter, (line, cells) = max(naming or rows, key=lambda found: sum(map(bool, found[1][1])))
    if not naming:
        raise BalanceError(
            f"{path} has no column {label_key!r}. Set --label to one of {labels.listed(cells, 40)}."
        )
    names = [name for name in cells if name]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise BalanceError(f"{path}, line {line}: the header has {labels.listed(twice)} twice. Rename one.")
    return delimiter, (line, cells)


def _body(path: Path, delimiter: str, header: Row) -> Iterator[Row]:
    """The rows under the header, with one cell for each named column."""
    header_line, names = header
    named = [i for i, name in enumerate(names) if name]
    for line, cells in _rows(path, delimiter):
        # Files that were joined repeat their header.
        if line <= header_line or [cell.lstrip("\ufeff") for cell in cells] == names:
            continue
        if len(cells) <= named[-1]:
            raise BalanceError(
                f"{path}, line {line} has {len(cells)} cells, and the header has {named[-1] + 1}. "
                "Complete the row, or remove it if it is a note."
            )
        values = [cells[i] for i in named]
        if sum(map(bool, cells)) > sum(map(bool, values)):
            raise BalanceError(
                f"{path}, line {line} has a value in a column without a name. Name the column or remove it, "
                f"and quote values that hold {delimiter!r}."
            )
        yield line, values


def read(path: Path, label_key: str, text_columns: Sequence[str]) -> Iterator[list[bytes]]:
    """Yields chunks of records. A first pass finds each column's type, so memory stays flat."""
    delimiter, header = _find_header(path, label_key)
    columns = [Column(name, path, delimiter) for name in header[1] if name]
    if unknown := sorted(set(text_columns) - {column.name for column in columns}):
        raise BalanceError(
            f"--text names {labels.listed(unknown)}, which {path} does not have. Check the name."
        )
    line = 0
    for line, cells in _body(path, delimiter, header):
        for column, cell in zip(columns, cells, strict=True):
            column.see(cell, line)
    if not line:
        raise BalanceError(f"{path} has a header but no rows. Give a file that holds records.")
    writers = [column.writer(as_text=column.name in text_columns) for column in columns]

    chunk, size = [], 0
    for _, cells in _body(path, delimiter, header):
        example = tf.train.Example()
        for column, write, cell in zip(columns, writers, cells, strict=True):
            write(example.features.feature[column.name], cell)
        chunk.append(example.SerializeToString(deterministic=True))
        if (size := size + len(chunk[-1])) >= tfrecords.CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk
