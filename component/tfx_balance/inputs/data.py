"""`read` turns the sources into parts. `ClassBalancer`, `balance` and the command all get their input from it."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow as pa

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs import class_files, tfrecord_files
from tfx_balance.inputs.sources import Kind, Location, Sources
from tfx_balance.inputs.tables import arrow_types, frames, text_files
from tfx_balance.inputs.tables.chunks import TablePart
from tfx_balance.inputs.tables.csv_files import CsvReader
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.typed import Rows, TypedTables
from tfx_balance.planning.settings import Role, Settings, TableOptions, with_role
from tfx_balance.records.parts import Part

Progress = Callable[[str, int, int], None]


@dataclasses.dataclass
class InputData:
    """The data, ready for the engine. A table's parts, and their chunks, come in the order of its rows.

    Attributes:
        spans: By split, the span of each of `splits`.
        transform: As in `Sources`.
        notes: What was skipped, pooled or not found. They name arguments through `errors.arg`.
    """

    splits: dict[str, list[Part]]
    spans: dict[str, list[int]]
    transform: str | None
    notes: list[str]

    def source_types(self, split: str) -> dict[str, set[str]]:
        """By column of a split's tables, what `arrow_types.source_type` says of it in any of them."""
        found: dict[str, set[str]] = {}
        schemas = (part.schema for part in self.splits[split] if isinstance(part, TablePart))
        for schema, _ in itertools.groupby(schemas):
            for field in schema:
                found.setdefault(field.name, set()).add(arrow_types.source_type(field.type))
        return found

    def row_schema(self) -> pa.Schema:
        """The columns of all tables, each in a type that holds its values in all. Refuses data that is no table."""
        types: dict[str, pa.DataType] = {}
        parts = [part for split in self.splits for part in self._tables(split)]
        for part in parts:
            for field in part.schema:
                known = types.get(field.name, field.type)
                if (common := arrow_types.common_type(known, field.type)) is None:
                    raise BalanceError(
                        f"Column {field.name!r} has the type {field.type} in {part.name}, and {known} before it. "
                        f"Give it one type, or name it in {arg('exclude_columns')}."
                    )
                types[field.name] = common
        is_alike = all(part.schema.equals(parts[0].schema) for part in parts)
        return parts[0].schema if parts and is_alike else pa.schema(types)

    def rows(self, split: str) -> Iterator[pa.RecordBatch]:
        """The rows of a split's parts, in the same order, with `row_schema`. One batch is in memory at a time."""
        schema = self.row_schema()
        for batch in (batch for part in self._tables(split) for batch in part.batches()):
            own = dict(zip(batch.schema.names, batch.columns, strict=True))
            columns = [own.get(field.name, pa.nulls(batch.num_rows, field.type)) for field in schema]
            yield pa.RecordBatch.from_arrays(
                list(map(arrow_types.cast, columns, schema.types)), schema=schema
            )

    def _tables(self, split: str) -> Iterator[TablePart]:
        for part in self.splits[split]:
            if not isinstance(part, TablePart):
                raise BalanceError(
                    f"The data is no table, but records or files, such as {part.name}. "
                    "Give CSV, JSON Lines or Parquet files, or a table in memory."
                )
            yield part


def read(
    sources: Sources,
    settings: Settings,
    options: TableOptions | None = None,
    *,
    held_types: Mapping[str, str] | None = None,
    folder: str | None = None,
    progress: Progress | None = None,
) -> InputData:
    """Parses text and chooses the types of columns, but reads no TFRecord file and no file of a class folder.

    Args:
        held_types: The type that each feature had in the input of `previous`.
        folder: Where the rows of text files and of frames wait. Without one, they stay in memory.
    """
    rules = ColumnRules.of(settings, options or TableOptions(), held_types or {})
    _check_options_apply(sources, rules.options)
    found = InputData(
        {name: [] for name in sources.splits},
        {name: [] for name in sources.splits},
        sources.transform,
        [*sources.notes, *_notes_on_partitions(sources)],
    )

    def add(split: str, span: int, parts: Sequence[Part]) -> None:
        found.splits[split] += parts
        found.spans[split] += [span] * len(parts)

    old_labels: set[str] = set()
    for split, span, paths in _by_span(sources, Kind.TFRECORD):
        add(split, span, tfrecord_files.parts(paths))
    as_csv = (Kind.CSV, Kind.JSON_LINES) if rules.options.column_names else (Kind.CSV,)
    if groups := [group for kind in as_csv for group in _by_span(sources, kind)]:
        reader = CsvReader(rules, folder, progress)
        for (split, span, _), parts in zip(
            groups, reader.parts([paths for _, _, paths in groups]), strict=True
        ):
            add(split, span, parts)
        found.notes += reader.notes
        old_labels |= reader.old_labels
    if typed := list(_typed_rows(sources, rules, folder, with_json=Kind.JSON_LINES not in as_csv)):
        tables = TypedTables([rows for _, _, rows in typed], rules)
        for split, span, rows in typed:
            add(split, span, [tables.part(rows)])
        if rules.options.rename_labels:
            old_labels |= tables.old_labels()
    for split, each in sources.splits.items():
        for location, classes in each.class_folders.items():
            add(split, location.span, class_files.parts(location.path, classes, settings.label_key))
    if unused := [old for old in rules.options.rename_labels or () if old not in old_labels]:
        found.notes.append(f"{arg('rename_labels')} names {labels.listed(unused)}, which no record has.")
    return found


def _by_span(sources: Sources, kind: Kind) -> Iterator[tuple[str, int, list[str]]]:
    """Yields a split, a span and its files of this kind. Small files share a part only within one such list."""
    for name, split in sources.splits.items():
        for span, found in itertools.groupby(split.files[kind], lambda each: each.span):
            yield name, span, [each.path for each in found]


def _of_kind(sources: Sources, *kinds: Kind) -> list[Location]:
    return [each for split in sources.splits.values() for kind in kinds for each in split.files[kind]]


def _typed_rows(
    sources: Sources, rules: ColumnRules, folder: str | None, with_json: bool
) -> Iterator[tuple[str, int, Rows]]:
    """Arrow's reader of Parquet takes a while to import, so only such files do that."""
    if in_parquet := _of_kind(sources, Kind.PARQUET):
        from tfx_balance.inputs.tables import parquet

        rows = parquet.rows({each.path: each.partitions for each in in_parquet})
        for split, span, paths in _by_span(sources, Kind.PARQUET):
            yield from ((split, span, each) for path in paths for each in rows[path])
    for split, span, paths in _by_span(sources, Kind.JSON_LINES) if with_json else ():
        yield from (
            (split, span, each) for path in paths for each in text_files.json_rows(path, rules, folder)
        )
    for split, found in sources.splits.items():
        for name, table in found.frames:
            yield from ((split, 0, each) for each in frames.rows(table, name, rules, folder))


def _notes_on_partitions(sources: Sources) -> list[str]:
    """Partitions become columns only for Parquet files, and only below the folder or the pattern that was given."""
    unread = {name for each in _of_kind(sources, Kind.CSV, Kind.JSON_LINES) for name in each.partitions}
    listed = {each.path.rpartition("/")[0] for each in _of_kind(sources, *Kind) if each.path == each.base}
    values = {pair for folder in listed for pair in re.findall(r"([^/=]+)=([^/]*)", folder)}
    names = [name for name, _ in values]
    unread |= {name for name in set(names) if names.count(name) > 1}
    if not unread:
        return []
    return [
        f"The names of folders hold the column {labels.listed(sorted(unread))}, which was not read from them. "
        "That is done only for Parquet files, when their whole folder or a pattern is given."
    ]


def _check_options_apply(sources: Sources, options: TableOptions) -> None:
    has_text = bool(_of_kind(sources, Kind.CSV, Kind.JSON_LINES))
    has_csv = has_text if options.column_names else bool(_of_kind(sources, Kind.CSV))
    has_frames = any(split.frames for split in sources.splits.values())
    for name in options.given():
        if name in with_role(Role.FOR_CSV) or name == "encoding":
            applies, what = has_text if name == "encoding" else has_csv, "CSV files"
        else:
            applies, what = has_text or has_frames or bool(_of_kind(sources, Kind.PARQUET)), "tables"
        if not applies and name == "label_columns":
            raise BalanceError(f"{arg('label_key')} can be a list only for a table. Name one feature.")
        if not applies:
            raise BalanceError(f"{arg(name)} applies to {what}, and the data has none. Leave it out.")
    if sources.options.include and not any(split.class_folders for split in sources.splits.values()):
        raise BalanceError(
            f"{arg('include')} applies to class folders, and the data has none. Choose files by a pattern."
        )
