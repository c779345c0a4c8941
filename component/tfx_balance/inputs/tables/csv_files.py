"""CSV files as typed rows. Their text is parsed once, in threads, and the rows wait in Arrow files.

A column's type is known only when every file has been read. A block is parsed again if it was stored in a type
from which that one cannot be had, as when a later block shows that its numbers are codes.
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
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import chunks, csv_cells
from tfx_balance.inputs.tables.chunks import FLOAT, INTEGER, LARGEST_FLOAT, TEXT, Spilled
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.rows import WRITTEN, SpilledRows, record_bytes
from tfx_balance.inputs.tables.text_files import Block, CsvFiles, Header, QuoteError, find_header
from tfx_balance.records.columns import nested
from tfx_balance.storage import files

# Each thread holds a block several times over, and one thread reads for all.
_MOST_THREADS = 8

# By what is in the way of a column of numbers, the fault and its remedy.
_FAULTS = {
    csv_cells.HUGE: (f"is beyond float32, which ends at {LARGEST_FLOAT:.1e}", "Scale the column"),
    csv_cells.GAP: ("leaves a gap in a list", "Fill it in"),
    csv_cells.NONE: (
        "may be a class or a missing label",
        f"If it is missing, rename it, as in {arg('rename_labels', {'none': 'NA'})}",
    ),
    "code": (
        f"would lose its leading zero, since the column held numbers in {arg('previous')}",
        "Remove the zero if it means nothing",
    ),
}


@dataclasses.dataclass(frozen=True)
class CsvRows(SpilledRows):
    """One block. `schema` has its columns as the records get them: trimmed, cut into lists and renamed.

    A record spells True as the file does, so that column is text here, and one of truth values in `own_schema`.
    """

    serialised_own_schema: bytes
    keys: frozenset[str]
    time_key: str | None

    is_renamed = True

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        stored, schema, found = self._load(), self.schema, {}
        for name in columns:
            kind = schema.field(name).type
            found[name] = values = _without_negative_zero(_cast(stored.get(name, stored[""]), kind))
            if name in self.keys:
                # "NA" is missing among numbers and times, but elsewhere it may be a country.
                cells = csv_cells.trimmed(stored.get(WRITTEN + name, stored[""]).cast(pa.string()))
                if kind != TEXT:
                    cells = pc.replace_substring(pc.if_else(values.is_null(), None, cells), ",", ".")
                elif name == self.time_key:
                    cells = pc.if_else(csv_cells.is_missing(cells), None, cells)
                found[WRITTEN + name] = cells
        yield pa.RecordBatch.from_pydict(found)

    def read_own(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        stored, schema, found = self._load(), self.own_schema, {}
        for name in columns:
            kind, values = schema.field(name).type, stored.get(name, stored[""])
            if kind == pa.string():
                values = stored.get(WRITTEN + name, values)
            elif kind == pa.bool_():
                which = pc.index_in(values.cast(TEXT), pa.array(csv_cells.TRUTH, TEXT))
                values = pa.array(csv_cells.TRUTH.values()).take(which)
            found[name] = _cast(values, kind)
        yield pa.RecordBatch.from_pydict(found)

    @property
    def own_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.serialised_own_schema))

    def _load(self) -> dict[str, pa.Array]:
        """The stored columns by name. That of "" is null throughout, and stands in for one that is not there."""
        batch = self.spilled.load()
        return {"": pa.nulls(batch.num_rows), **dict(zip(batch.schema.names, batch.columns, strict=True))}


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """A block's cells may all have been empty, or its numbers all whole."""
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    return values if values.type == kind else values.cast(kind, safe=False)


def _without_negative_zero(values: pa.Array) -> pa.Array:
    """Adding 0 turns -0.0 into 0.0, which is what it becomes in a block of whole numbers."""
    if pa.types.is_large_list(values.type):
        return nested(pc.list_value_length(values).to_numpy(), _without_negative_zero(values.flatten()))
    return pc.add(values, 0.0) if values.type == pa.float64() else values


class _Place(NamedTuple):
    """A block, without its text."""

    files: CsvFiles
    number: int


@dataclasses.dataclass
class _Column:
    """What a column holds. `places` has the block of each of `profile.examples`, in the order of reading."""

    profile: csv_cells.Profile = dataclasses.field(default_factory=csv_cells.Profile)
    places: dict[str, _Place] = dataclasses.field(default_factory=dict)
    most_items: int = 0
    old_labels: set[str] = dataclasses.field(default_factory=set)

    def add(self, later: "_Column") -> None:
        self.profile.add(later.profile)
        self.places |= {form: place for form, place in later.places.items() if form not in self.places}
        self.most_items = max(self.most_items, later.most_items)
        self.old_labels |= later.old_labels


class _Parsed(NamedTuple):
    """One block. `types` are those of the values that it stored, and `spilled` is None if it has no rows."""

    place: _Place
    name: str
    size: int
    spilled: Spilled | None
    types: dict[str, pa.DataType]


class CsvReader:
    """Reads files that have the same columns.

    Attributes:
        notes: What was left out.
        old_labels: The keys of `rename_labels` that some row has.
    """

    def __init__(
        self, rules: ColumnRules, folder: str | None, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        self._rules, self._folder, self._progress = rules, folder, progress
        self._columns: dict[str, _Column] = collections.defaultdict(_Column)
        self._done = self._total = 0
        self.notes: list[str] = []
        self.old_labels: set[str] = set()

    def rows(self, groups: Sequence[Sequence[str]]) -> list[list[CsvRows]]:
        """The rows of each group of files. A column has one type in all of them."""
        paths = [path for group in groups for path in group]
        headers = self._headers(paths)
        if self._progress:
            self._total = sum(size or 0 for size in files.map_paths(files.size, paths).values())
        parsed = [
            [
                self._read(
                    CsvFiles(
                        list(run), self._rules.options.encoding, same, chunks.chunk_bytes(len(same.cells))
                    )
                )
                for same, run in itertools.groupby(group, headers.__getitem__)
            ]
            for group in groups
        ]
        if not any(block.spilled for group in parsed for blocks in group for block in blocks):
            raise BalanceError(f"{paths[0]} has a header but no rows. Give a file that holds records.")
        rules, excluded = self._rules, set(self._rules.options.exclude_columns)
        unnamed = set().union(*(each.unnamed for each in set(headers.values()))) & set(self._columns)
        unnamed -= rules.named | excluded
        types = {name: self._decide(name, name in unnamed or name in excluded) for name in self._columns}
        unread = {name: pa.null() for name in headers[paths[0]].names if name in rules.named | excluded}
        read = {name: self._read_type(name, kind) for name, kind in types.items() if name not in unnamed}
        schema = pa.schema(unread | read).serialize().to_pybytes()
        own = pa.schema({name: self._own_type(name, kind) for name, kind in types.items()})
        # Whole numbers that float32 would change are integers by now.
        bounds = {name: 0.0 for name, kind in read.items() if kind != INTEGER}
        keys = frozenset(name for name in rules.keys if not rules.holds_lists(name))
        shared = own.serialize().to_pybytes(), keys, rules.time_key
        if unnamed:
            self.notes.append(
                "These columns have no name, so they were taken for an index or for remarks, and are no features: "
                f"{labels.listed(sorted(unnamed))}."
            )
        self.old_labels = self._columns[rules.label_column].old_labels
        return [
            [
                CsvRows(block.name, block.size, schema, bounds, block.spilled, *shared)
                for blocks in group
                for block in self._in_types(blocks, types)
                if block.spilled
            ]
            for group in parsed
        ]

    def _headers(self, paths: Sequence[str]) -> dict[str, Header]:
        found = files.map_paths(lambda path: find_header(path, self._rules), paths)
        headers = {path: each for path, (each, _) in found.items()}
        if titled := [path for path, (_, has_title) in found.items() if has_title]:
            self.notes.append(
                f"What lies above the table was skipped as a title in {labels.listed(titled, 3)}."
            )
        first = paths[0]
        named = {each: set(each.names) - each.unnamed for each in set(headers.values())}
        for path in {each: path for path, each in reversed(headers.items())}.values():
            for has, lacks in ((first, path), (path, first)):
                if only := sorted(named[headers[has]] - named[headers[lacks]]):
                    raise BalanceError(
                        f"{has} has the column {labels.listed(only)}, which {lacks} lacks. "
                        "Give files that have the same columns."
                    )
        self._rules.check_columns(headers[first].names, first)
        pairs = zip(headers[first].names, headers[first].cells, strict=True)
        if again := [name for name, cell in pairs if cell and name.strip() != cell.strip()]:
            self.notes.append(f"Columns that repeat the name of another are called {labels.listed(again)}.")
        return headers

    def _read(self, csv: CsvFiles) -> list[_Parsed]:
        try:
            return self._read_blocks(csv)
        except QuoteError as error:
            # Text between tabs is often not quoted at all, and then a quote is a character like any other.
            if self._rules.options.quoting or csv.header.dialect.delimiter != "\t" or csv.has_quoted_cells():
                raise
            try:
                return self._read_blocks(csv.without_quoting())
            except BalanceError:
                raise error from None

    def _read_blocks(self, csv: CsvFiles) -> list[_Parsed]:
        """`self._columns` changes only once all blocks have been read."""
        parsed, found = [], collections.defaultdict[str, _Column](_Column)
        for block, in_block in self._parse_all(csv.blocks(), {}):
            parsed.append(block)
            for name, column in in_block.items():
                found[name].add(column)
            if self._progress:
                self._done = min(self._done + csv.block_size, self._total)
                self._progress("Reading the CSV text", self._done, self._total)
        for name, column in found.items():
            self._columns[name].add(column)
        return parsed

    def _parse_all(
        self, blocks: Iterable[Block], types: Mapping[str, pa.DataType]
    ) -> Iterator[tuple[_Parsed, dict[str, _Column]]]:
        parse = functools.partial(self._parse, types=types)
        return files.in_threads(parse, blocks, min(pa.cpu_count(), _MOST_THREADS))

    def _parse(self, block: Block, types: Mapping[str, pa.DataType]) -> tuple[_Parsed, dict[str, _Column]]:
        rules, unnamed = self._rules, block.files.header.unnamed
        arrays, found, verbatim = {}, {}, {}
        for name, (cells, written) in csv_cells.cells_of(block, rules).items():
            is_unused = name in rules.options.exclude_columns and not rules.derives
            if is_unused or (name in unnamed and cells.null_count == len(cells)):
                continue
            kind = TEXT if rules.preferred_type(name) is TEXT else types.get(name)
            arrays[name], found[name] = self._read_column(block, name, cells, kind)
            is_trimmed = written is not cells and arrays[name].type in (TEXT, pa.null())
            if is_trimmed or name in rules.keys or rules.holds_lists(name) or rules.is_renamed(name):
                verbatim[WRITTEN + name] = written
        batch = pa.RecordBatch.from_pydict(arrays | verbatim)
        spilled = Spilled.of(batch, self._folder) if batch.num_rows else None
        stored = {name: getattr(each.type, "value_type", each.type) for name, each in arrays.items()}
        place = _Place(block.files, block.number)
        return _Parsed(place, block.name, record_bytes(batch), spilled, stored), found

    def _read_column(
        self, block: Block, name: str, cells: pa.Array, kind: pa.DataType | None
    ) -> tuple[pa.Array, _Column]:
        rules, column = self._rules, _Column()
        split = rules.split(cells) if rules.holds_lists(name) else None
        items = cells if split is None else split.flatten()
        if rules.is_renamed(name):
            column.old_labels = rules.old_labels_in(items)
        delimiter = block.files.header.dialect.delimiter
        values, profile = csv_cells.read_values(items := rules.renamed(name, items), delimiter, kind)
        is_class = name == rules.label_key and rules.has_classes
        if is_class and len(nones := items.filter(pc.equal(pc.ascii_lower(items), "none"))):
            profile.examples[csv_cells.NONE] = nones[0].as_py()
        if split is not None:
            if profile.counts["missing"]:
                profile.examples[csv_cells.GAP] = profile.examples["missing"]
            lengths = pc.list_value_length(split).to_numpy()
            values, column.most_items = nested(lengths, values), int(lengths.max(initial=0))
        column.profile, column.places = (
            profile,
            dict.fromkeys(profile.examples, _Place(block.files, block.number)),
        )
        return values, column

    def _decide(self, name: str, is_no_feature: bool) -> pa.DataType:
        rules, column = self._rules, self._columns[name]
        kind, faults = column.profile.decide(rules.preferred_type(name))
        if rules.holds_lists(name):
            rules.check_separator(name, column.most_items)
        if faults - ({csv_cells.HUGE} if rules.is_only_content(name) else set()):
            # Keys are compared by their text, so it does not matter which numbers they might be.
            if name in rules.keys or is_no_feature:
                return TEXT
            raise self._not_a_number(name, faults)
        return TEXT if name == rules.id_key and column.profile.fractions else kind

    def _read_type(self, name: str, kind: pa.DataType) -> pa.DataType:
        if self._rules.holds_lists(name):
            return pa.large_list(csv_cells.stored_type(kind))
        # A column without any cell fits whatever other tables hold in it.
        is_empty = not self._columns[name].profile.counts and name not in self._rules.options.exclude_columns
        return csv_cells.stored_type(None if is_empty else kind)

    def _own_type(self, name: str, kind: pa.DataType) -> pa.DataType:
        """The type in which a column is given back: that which pandas reads, unless it would change a value."""
        rules, profile = self._rules, self._columns[name].profile
        forms = {form for form, cells in profile.counts.items() if cells} - {"missing"}
        if rules.holds_lists(name) or rules.is_renamed(name):
            return pa.string()
        if not profile.counts:
            return pa.null()
        if kind == TEXT:
            is_truth = forms and profile.only_truth and name not in rules.options.text_columns
            return pa.bool_() if is_truth else pa.string()
        is_double = forms != {"integer"} and profile.largest < 2**53
        return pa.float64() if is_double else csv_cells.stored_type(kind)

    def _not_a_number(self, name: str, faults: set[str]) -> BalanceError:
        column = self._columns[name]
        first = next(place for form, place in column.places.items() if form in faults)
        cells = {
            column.profile.examples[each]: each for each in sorted(faults) if column.places[each] == first
        }
        place, cell = self._locate(first, name, list(cells))
        fault, way_out = _FAULTS.get(
            cells[cell], ("is not plainly one", "Correct it to a number like -1234.5")
        )
        message = (
            f"{place}: column {name!r} holds numbers, but {cell[:60]!r} {fault}. {way_out}. If the column is "
            f"meant to be text, name it in {arg('text_columns')}."
        )
        if "," in cell and not self._rules.holds_lists(name):
            message += (
                f" If its cells are lists, name it in {arg('list_columns')} or, for the label, "
                f"pass {arg('multi_label', True)}."
            )
        return BalanceError(message)

    def _locate(self, place: _Place, name: str, wanted: list[str]) -> tuple[str, str]:
        """The first line of a block where the column holds one of the wanted values, and that value."""
        block = next(itertools.islice(place.files.blocks(), place.number, None))
        column = place.files.header.names.index(name)
        lines, cells = zip(*((line, row[column]) for line, row in csv_cells.rows_of(block)), strict=True)
        values = pc.utf8_trim_whitespace(pa.array(cells, pa.string()))
        if self._rules.holds_lists(name):
            split = self._rules.split(values)
            values = split.flatten()
            lines = tuple(lines[row] for row in pc.list_parent_indices(split).to_pylist())
        values = self._rules.renamed(name, values)
        first = pc.index(pc.is_in(values, value_set=pa.array(wanted)), True).as_py()
        return block.place(lines[first]), values[first].as_py()

    def _in_types(self, parsed: list[_Parsed], types: dict[str, pa.DataType]) -> list[_Parsed]:
        """Parses those blocks again from whose values these types cannot be had."""

        def fits(name: str, kind: pa.DataType) -> bool:
            if pa.types.is_null(kind):
                return not self._rules.holds_lists(name)
            return bool(
                kind == csv_cells.stored_type(types[name]) or (kind == INTEGER and types[name] == FLOAT)
            )

        if unfit := {
            i for i, each in enumerate(parsed) if not all(itertools.starmap(fits, each.types.items()))
        }:
            blocks = itertools.islice(parsed[0].place.files.blocks(), max(unfit) + 1)
            for again, _ in self._parse_all((block for block in blocks if block.number in unfit), types):
                parsed[again.place.number] = again
        return parsed
