"""CSV files as parts. Their text is parsed once, in threads, and the typed rows wait in Arrow files.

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
from tfx_balance.inputs.tables.text_files import Block, CsvFiles, Header, QuoteError, find_header
from tfx_balance.records.columns import nested
from tfx_balance.storage import files

# Each thread holds a block several times over, and one thread reads for all.
_MOST_THREADS = 8

# Beside a column's values, its cells wait under this prefix if they say more. No header can hold the character.
_CELLS = "\0"


@dataclasses.dataclass(frozen=True)
class CsvPart:
    """The rows of one block. `types` has the type of each feature's values, and of each column for `derive_fn`."""

    name: str
    size: int
    spilled: Spilled
    schema: pa.Schema
    types: Mapping[str, pa.DataType]
    rules: ColumnRules

    def chunks(self) -> Iterator[chunks.TableChunk]:
        stored, rules = self._load(), self.rules
        features, exact = {}, {}
        for name, kind in self.types.items():
            values = stored.get(name, stored[""])
            if name in rules.options.exclude_columns:
                exact[name] = _as_doubles(values) if kind == FLOAT else values.cast(kind)
                continue
            features[name] = values
            if kind == FLOAT:
                doubles = _as_doubles(values)
                features[name] = _as_floats(doubles)
                if rules.derives and doubles.type == pa.float64() and name not in rules.options.label_columns:
                    exact[name] = doubles
            if name in rules.keys and not rules.holds_lists(name):
                exact[name] = self._key(name, stored.get(_CELLS + name, stored[""]).cast(pa.string()), values)
        return chunks.chunks_of(rules.with_joined_label(features, self.name), exact, self.name)

    def _key(self, name: str, cells: pa.Array, values: pa.Array) -> pa.Array:
        """The cells' own text. "NA" is missing among numbers and times, but elsewhere it may be a country."""
        if self.types[name] != TEXT:
            cells = pc.replace_substring(pc.if_else(values.is_null(), None, cells), ",", ".")
        elif name == self.rules.time_key:
            cells = pc.if_else(csv_cells.is_missing(cells), None, cells)
        return cells.cast(TEXT)

    def batches(self) -> Iterator[pa.RecordBatch]:
        stored, arrays = self._load(), []
        for field in self.schema:
            values = stored.get(field.name, stored[""])
            if field.type == pa.string():
                values = stored.get(_CELLS + field.name, values)
            arrays.append(values.cast(field.type, safe=False))
        yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _load(self) -> dict[str, pa.Array]:
        """The stored columns by name. That of "" is null throughout, and stands in for one that is not there."""
        batch = self.spilled.load()
        return {"": pa.nulls(batch.num_rows), **dict(zip(batch.schema.names, batch.columns, strict=True))}


def _as_doubles(values: pa.Array) -> pa.Array:
    """A block's numbers may all have been whole."""
    is_list = pa.types.is_large_list(values.type)
    return values.cast(pa.large_list(pa.float64()) if is_list else pa.float64(), safe=False)


def _as_floats(doubles: pa.Array) -> pa.Array:
    if pa.types.is_large_list(doubles.type):
        return nested(pc.list_value_length(doubles).to_numpy(), _as_floats(doubles.flatten()))
    # Adding 0 turns -0.0 into 0.0, which is what it becomes among whole numbers.
    return pc.add(doubles.cast(FLOAT, safe=False), pa.scalar(0, FLOAT))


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

    def parts(self, groups: Sequence[Sequence[str]]) -> list[list[CsvPart]]:
        """The parts of each group of files. A column has one type in all of them."""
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
        excluded = set(self._rules.options.exclude_columns)
        unnamed = set(self._columns).difference(headers[paths[0]].cells, self._rules.named, excluded)
        types = {name: self._decide(name, name in unnamed or name in excluded) for name in self._columns}
        schema = pa.schema(
            [(name, self._own_type(name, kind)) for name, kind in types.items() if name not in excluded]
        )
        features = {name: kind for name, kind in types.items() if name not in unnamed}
        if unnamed:
            self.notes.append(
                "These columns have no name, so they were taken for an index or for remarks, and are no features: "
                f"{labels.listed(sorted(unnamed))}."
            )
        self.old_labels = self._columns[self._rules.label_column].old_labels
        return [
            [
                CsvPart(block.name, block.size, block.spilled, schema, features, self._rules)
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
        for path in {each: path for path, each in reversed(headers.items())}.values():
            for has, lacks in ((first, path), (path, first)):
                if only := sorted(set(headers[has].cells) - set(headers[lacks].cells) - {""}):
                    raise BalanceError(
                        f"{has} has the column {labels.listed(only)}, which {lacks} lacks. "
                        "Give files that have the same columns."
                    )
        self._rules.check_columns(headers[first].names, first)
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
        rules, named = self._rules, set(block.files.header.cells)
        arrays, found, verbatim = {}, {}, {}
        for name, cells in csv_cells.cells_of(block, rules).items():
            is_unused = name in rules.options.exclude_columns and not rules.derives
            if is_unused or (name not in named and cells.null_count == len(cells)):
                continue
            kind = TEXT if rules.preferred_type(name) is TEXT else types.get(name)
            arrays[name], found[name] = self._read_column(block, name, cells, kind)
            if name in rules.keys or rules.holds_lists(name) or rules.is_renamed(name):
                verbatim[_CELLS + name] = cells
        batch = pa.RecordBatch.from_pydict(arrays | verbatim)
        spilled = Spilled.of(batch, self._folder) if batch.num_rows else None
        stored = {name: getattr(each.type, "value_type", each.type) for name, each in arrays.items()}
        place = _Place(block.files, block.number)
        return _Parsed(place, block.name, chunks.record_bytes(batch), spilled, stored), found

    def _read_column(
        self, block: Block, name: str, cells: pa.Array, kind: pa.DataType | None
    ) -> tuple[pa.Array, _Column]:
        rules, column = self._rules, _Column()
        split = rules.split(cells) if rules.holds_lists(name) else None
        items = cells if split is None else split.flatten()
        if rules.is_renamed(name):
            column.old_labels = rules.old_labels_in(items)
        delimiter = block.files.header.dialect.delimiter
        values, profile = csv_cells.read_values(rules.renamed(name, items), delimiter, kind)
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
        if faults:
            # Keys are compared by their text, so it does not matter which numbers they might be.
            if name in rules.keys or is_no_feature:
                return TEXT
            raise self._not_a_number(name, faults)
        if name == rules.id_key and kind == FLOAT:
            return TEXT if column.profile.fractions else INTEGER
        return kind

    def _own_type(self, name: str, kind: pa.DataType) -> pa.DataType:
        """The type in which a column is given back: as numbers, unless that would change what its cells say."""
        rules = self._rules
        is_name = name in rules.keys and name != rules.time_key
        is_changed = rules.holds_lists(name) or rules.is_renamed(name)
        is_plain = kind == INTEGER and set(self._columns[name].profile.counts) == {"integer"}
        if kind == TEXT or is_changed or (is_name and not is_plain):
            return pa.string()
        return csv_cells.stored_type(kind)

    def _not_a_number(self, name: str, faults: set[str]) -> BalanceError:
        column = self._columns[name]
        first = next(place for form, place in column.places.items() if form in faults)
        cells = {
            column.profile.examples[each]: each for each in sorted(faults) if column.places[each] == first
        }
        place, cell = self._locate(first, name, list(cells))
        fault, way_out = {
            csv_cells.HUGE: (f"is beyond float32, which ends at {LARGEST_FLOAT:.1e}", "Scale the column"),
            csv_cells.GAP: ("leaves a gap in a list", "Fill it in"),
        }.get(cells[cell], ("is not plainly one", "Correct it to a number like -1234.5"))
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
        values = pa.array(cells, pa.string())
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
