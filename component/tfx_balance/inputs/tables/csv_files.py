"""CSV files as parts. Their text is parsed once, in threads, and the typed rows wait in Arrow files.

A column's type is known only when every file has been read. A passage is parsed again if it was stored in a type
from which that one cannot be had, as when a later passage shows that its numbers are codes.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables import csv_columns, csv_header, csv_rows, table_chunks
from tfx_balance.inputs.tables.csv_columns import Seen
from tfx_balance.inputs.tables.csv_text import CsvFile, Dialect, Passage, QuoteError
from tfx_balance.inputs.tables.table_chunks import FLOAT, INTEGER, LARGEST_FLOAT, TEXT, SpilledPart
from tfx_balance.inputs.tables.table_options import TableOptions

# Each thread holds a passage several times over, and one thread reads for all.
_MOST_THREADS = 8


class _Stored(NamedTuple):
    """One passage, parsed. `types` are those of the values that it stored, by column."""

    file: CsvFile
    number: int
    part: SpilledPart | None
    types: dict[str, pa.DataType]


@dataclasses.dataclass
class _Column:
    """`places` has the file and the number of the passage that holds each of `seen.examples`."""

    seen: Seen = dataclasses.field(default_factory=Seen)
    places: dict[str, tuple[CsvFile, int]] = dataclasses.field(default_factory=dict)
    most_items: int = 0

    def add(self, later: "_Column") -> None:
        self.seen.add(later.seen)
        self.places = later.places | self.places
        self.most_items = max(self.most_items, later.most_items)


_Columns = dict[str, _Column]


@dataclasses.dataclass
class CsvReader:
    """Reads files that have the same columns. `folder` gets the typed rows, and `notes` what was left out."""

    options: TableOptions
    folder: str
    notes: list[str]
    progress: Callable[[str, int, int], None] | None = None

    def parts(self, paths: Sequence[str]) -> dict[str, list[SpilledPart]]:
        described = [csv_header.describe(path, self.options, self.notes) for path in paths]
        for file in described[1:]:
            _check_same_columns(described[0], file)
        self._numbers = {path: number for number, path in enumerate(paths)}
        self._sizes = list(
            itertools.accumulate((size or 0 for size in files.in_threads(files.size, paths)), initial=0)
        )

        stored: dict[str, list[_Stored]] = {}
        columns: _Columns = collections.defaultdict(_Column)
        for file in described:
            stored[file.path], found = self._read_file(file)
            if found.pop("", None):
                self.notes.append(
                    f"The first column of {file.path} has no name, and was skipped as row numbers."
                )
            for name, column in found.items():
                columns[name].add(column)

        if not any(each.part for passages in stored.values() for each in passages):
            raise BalanceError(f"{paths[0]} has a header but no rows. Give a file that holds records.")

        types = {name: self._decide(name, column) for name, column in columns.items()}
        floats = frozenset(name for name, kind in types.items() if kind == FLOAT)
        return {
            path: [dataclasses.replace(e.part, floats=floats) for e in self._mended(each, types) if e.part]
            for path, each in stored.items()
        }

    def _read_file(self, file: CsvFile) -> tuple[list[_Stored], _Columns]:
        try:
            return self._read_passages(file)
        except QuoteError as error:
            # Text between tabs is often not quoted at all, and then a quote is a character like any other.
            if self.options.quoting or file.dialect.delimiter != "\t" or file.has_quoted_cells():
                raise
            try:
                return self._read_passages(dataclasses.replace(file, dialect=Dialect("\t", quoting=False)))
            except BalanceError:
                raise error from None

    def _read_passages(self, file: CsvFile) -> tuple[list[_Stored], _Columns]:
        stored = []
        columns: _Columns = collections.defaultdict(_Column)
        number = self._numbers[file.path]
        before, after = self._sizes[number : number + 2]
        for passage, found in _in_threads(functools.partial(self._store, types={}), file.passages()):
            stored.append(passage)
            for name, column in found.items():
                columns[name].add(column)
            if self.progress:
                done = min(before + len(stored) * file.passage_size, after)
                self.progress("Reading the CSV text", done, self._sizes[-1])
        return stored, columns

    def _store(self, passage: Passage, types: Mapping[str, pa.DataType]) -> tuple[_Stored, _Columns]:
        cells = csv_rows.columns(passage, self.options)
        found = {}
        if (row_numbers := cells.pop("", None)) is not None and row_numbers.null_count < len(row_numbers):
            found[""] = _Column()
        arrays, stored_types = {}, {}
        for name, column in cells.items():
            kind = TEXT if name in self.options.text_columns else types.get(name)
            arrays[name], found[name] = self._read_column(passage, name, column, kind)
            stored_types[name] = getattr(arrays[name].type, "value_type", arrays[name].type)
        batch, file, part = pa.RecordBatch.from_pydict(arrays), passage.file, None
        if batch.num_rows:
            path = f"{self.folder}/{self._numbers[file.path]}-{passage.number}.arrow"
            part = table_chunks.spill(batch, file.path, path)
        return _Stored(file, passage.number, part, stored_types), found

    def _read_column(
        self, passage: Passage, name: str, cells: pa.Array, kind: pa.DataType | None
    ) -> tuple[pa.Array, _Column]:
        delimiter, most_items = passage.file.dialect.delimiter, 0
        if self.options.holds_lists(name):
            split = self.options.split(cells)
            lengths = pc.list_value_length(split).to_numpy()
            items, seen = csv_columns.read(self.options.renamed(name, split.flatten()), delimiter, kind)
            if seen.counts["missing"]:
                seen.examples[csv_columns.GAP] = seen.examples["missing"]
            values, most_items = table_chunks.lists(lengths, items), int(lengths.max(initial=0))
        else:
            values, seen = csv_columns.read(self.options.renamed(name, cells), delimiter, kind)
        return values, _Column(seen, dict.fromkeys(seen.examples, (passage.file, passage.number)), most_items)

    def _decide(self, name: str, column: _Column) -> pa.DataType:
        kind, faults = (TEXT, set()) if name in self.options.text_columns else column.seen.decide()
        if self.options.holds_lists(name):
            self.options.check_separator(name, column.most_items)
        if not faults:
            return kind
        order = {fault: (self._numbers[file.path], number) for fault, (file, number) in column.places.items()}
        first = min(order[fault] for fault in faults)
        cells = {column.seen.examples[fault]: fault for fault in sorted(faults) if order[fault] == first}
        place, cell = self._locate(*column.places[next(iter(cells.values()))], name, list(cells))
        fault, way_out = {
            csv_columns.HUGE: (f"is beyond float32, which ends at {LARGEST_FLOAT:.1e}", "Scale the column"),
            csv_columns.GAP: ("leaves a gap in a list", "Fill it in"),
        }.get(cells[cell], ("is not plainly one", "Write numbers like -1234.5"))
        as_list = "," in cell and not self.options.holds_lists(name)
        raise BalanceError(
            f"{place}: column {name!r} holds numbers, but {cell[:60]!r} {fault}. {way_out}, or name the column in "
            "text_columns to keep it as text."
            + " If its cells are lists, name it in list_columns or, for the label, pass multi_label=True."
            * as_list
        )

    def _locate(self, file: CsvFile, number: int, name: str, wanted: list[str]) -> tuple[str, str]:
        """The first place in a passage where the column holds one of the wanted values, and that value."""
        passage = next(itertools.islice(file.passages(), number, None))
        column = file.names.index(name)
        lines, cells = zip(*((line, row[column]) for line, row in csv_rows.rows(passage)), strict=True)
        values = pa.array(cells, pa.string())
        if self.options.holds_lists(name):
            split = self.options.split(values)
            values, lines = (
                split.flatten(),
                tuple(lines[row] for row in pc.list_parent_indices(split).to_pylist()),
            )
        values = self.options.renamed(name, values)
        first = pc.index(pc.is_in(values, value_set=pa.array(wanted)), True).as_py()
        return passage.place(lines[first]), values[first].as_py()

    def _mended(self, stored: list[_Stored], types: dict[str, pa.DataType]) -> list[_Stored]:
        def fits(name: str, kind: pa.DataType) -> bool:
            if pa.types.is_null(kind):
                return not self.options.holds_lists(name)
            return bool(kind == types[name] or (kind == INTEGER and types[name] == FLOAT))

        if unfit := {each.number for each in stored if not all(itertools.starmap(fits, each.types.items()))}:
            passages = itertools.islice(stored[0].file.passages(), max(unfit) + 1)
            again = (passage for passage in passages if passage.number in unfit)
            for mended, _ in _in_threads(functools.partial(self._store, types=types), again):
                stored[mended.number] = mended
        return stored


def _check_same_columns(first: CsvFile, other: CsvFile) -> None:
    for has, lacks in ((first, other), (other, first)):
        if only := sorted(set(has.names) - set(lacks.names) - {""}):
            raise BalanceError(
                f"{has.path} has the column {labels.listed(only)}, which {lacks.path} lacks. "
                "Give files that have the same columns."
            )


def _in_threads(
    store: Callable[[Passage], tuple[_Stored, _Columns]], passages: Iterable[Passage]
) -> Iterator[tuple[_Stored, _Columns]]:
    return files.in_threads(store, passages, min(pa.cpu_count(), _MOST_THREADS))
