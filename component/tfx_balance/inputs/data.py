"""`read` turns the sources into parts. `ClassBalancer`, `balance` and the command all get their input from it."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs import class_files, tfrecord_files
from tfx_balance.inputs.sources import Frame, Kind, Location, Sources
from tfx_balance.inputs.tables import arrow_files, arrow_types, frames, json_lines, pandas_metadata
from tfx_balance.inputs.tables.csv_files import CsvReader
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.rows import Rows
from tfx_balance.inputs.tables.typed import TablePart, Tables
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
        class_names: The name of each label, where the table has them, as a Hugging Face `ClassLabel` does.
    """

    splits: dict[str, list[Part]]
    spans: dict[str, list[int]]
    transform: str | None
    notes: list[str]
    class_names: dict[labels.Label, str] = dataclasses.field(default_factory=dict)

    def source_types(self, split: str) -> dict[str, set[str]]:
        """By column of a split's tables, what `arrow_types.source_type` says of it in any of them."""
        found: dict[str, set[str]] = {}
        for part in _one_of_each_schema(part for part in self.splits[split] if isinstance(part, TablePart)):
            for field in part.rows.schema:
                if field.name not in part.rules.options.exclude_columns:
                    found.setdefault(field.name, set()).add(arrow_types.source_type(field.type))
        return found

    @functools.cached_property
    def row_schema(self) -> pa.Schema:
        """The columns of all tables, each in one type. Refuses data that is no table."""
        fields: dict[str, pa.Field] = {}
        parts = [part for split in self.splits for part in self._tables(split)]
        schemas = []
        for part in _one_of_each_schema(parts):
            schemas.append(part.schema)
            for field in schemas[-1]:
                known = fields.get(field.name, field)
                common = arrow_types.common_type(known.type, field.type)
                if common is None and field.name in part.rules.options.text_columns:
                    common = pa.large_string()
                if common is None:
                    raise BalanceError(
                        f"Column {field.name!r} has the type {field.type} in {part.name}, and {known.type} before "
                        f"it. Give it one type, or name it in {arg('text_columns')} or {arg('exclude_columns')}."
                    )
                fields[field.name] = known.with_type(common)
        if any(part.name != parts[0].name or part.rows.is_several for part in parts):
            fields = {
                name: field.with_type(arrow_types.with_room(field.type)) for name, field in fields.items()
            }
        if not all(each.equals(schemas[0]) for each in schemas):
            return pandas_metadata.for_several(
                pa.schema(each.with_nullable(True) for each in fields.values()), schemas
            )
        return pa.schema(fields.values(), schemas[0].metadata if schemas else None)

    def rows(self, split: str) -> Iterator[pa.RecordBatch]:
        """The rows of a split's parts, in the same order, with `row_schema`. One batch is in memory at a time."""
        for part in self._tables(split):
            for batch in part.batches():
                own = dict(zip(batch.schema.names, batch.columns, strict=True))
                columns = []
                for field in self.row_schema:
                    try:
                        columns.append(
                            arrow_types.cast(own.get(field.name, pa.nulls(len(batch))), field.type)
                        )
                    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                        raise would_change(field.name, part.name, field.type) from None
                yield pa.RecordBatch.from_arrays(columns, schema=self.row_schema)

    def _tables(self, split: str) -> Iterator[TablePart]:
        for part in self.splits[split]:
            if not isinstance(part, TablePart):
                raise BalanceError(
                    f"The data is no table, but records or files, such as {part.name}. "
                    "Give CSV, JSON Lines, Parquet or Arrow files, or a table in memory."
                )
            yield part


def would_change(column: str, table: str, kind: object) -> BalanceError:
    return BalanceError(
        f"Column {column!r} of {table} has values that would change as {kind}, which it needs to be joined with the "
        f"other tables. Give it one type in all of them, or name it in {arg('exclude_columns')}."
    )


def _one_of_each_schema(parts: Iterable[TablePart]) -> Iterable[TablePart]:
    found: dict[bytes, TablePart] = {}
    for part in parts:
        found.setdefault(part.rows.serialised_schema, part)
    return found.values()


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

    csv_reader = CsvReader(rules, folder, progress)
    stretches = list(_stretches(sources, rules))
    in_tables = _read_tables(
        [each for each in stretches if each.kind is not Kind.TFRECORD], csv_reader, rules, folder
    )
    every = [rows for stretch in in_tables for rows in stretch]
    tables, next_rows = Tables(every, rules) if every else None, iter(in_tables)
    for split, span, kind, items in stretches:
        if kind is Kind.TFRECORD:
            add(split, span, tfrecord_files.parts([each.path for each in items]))
        elif tables and kind in (Kind.CSV, None):
            add(split, span, list(map(tables.part, next(next_rows))))
        elif tables:
            add(split, span, list(tables.parts(next(next_rows))))
    found.notes += csv_reader.notes
    old_labels = csv_reader.old_labels
    if tables and rules.options.rename_labels:
        old_labels |= tables.old_labels()
    found.class_names = _class_names(every, rules)
    for split, each in sources.splits.items():
        for location, classes in each.class_folders.items():
            add(split, location.span, class_files.parts(location.path, classes, settings.label_key))
    if unused := [old for old in rules.options.rename_labels or () if old not in old_labels]:
        found.notes.append(f"{arg('rename_labels')} names {labels.listed(unused)}, which no record has.")
    return found


class _Stretch(NamedTuple):
    """Files of one kind that follow each other, or tables in memory. Small files share a part only within one."""

    split: str
    span: int
    kind: Kind | None
    items: list[Any]


def _stretches(sources: Sources, rules: ColumnRules) -> Iterator[_Stretch]:
    def key(item: Location | Frame) -> tuple[int, Kind | None]:
        if isinstance(item, Frame):
            return 0, None
        # The first cell of a CSV file without a header may be JSON.
        return (
            item.span,
            Kind.CSV if item.kind is Kind.JSON_LINES and rules.options.column_names else item.kind,
        )

    for name, split in sources.splits.items():
        for (span, kind), items in itertools.groupby(split.items, key):
            yield _Stretch(name, span, kind, list(items))


def _read_tables(
    stretches: list[_Stretch], csv_reader: CsvReader, rules: ColumnRules, folder: str | None
) -> list[Sequence[Rows]]:
    """The typed rows of each stretch."""
    in_csv = [[each.path for each in stretch.items] for stretch in stretches if stretch.kind is Kind.CSV]
    from_csv = iter(csv_reader.rows(in_csv) if in_csv else ())
    if in_parquet := [
        each for stretch in stretches if stretch.kind is Kind.PARQUET for each in stretch.items
    ]:
        # Arrow's reader of Parquet takes a while to import, so only such files do that.
        from tfx_balance.inputs.tables import parquet

        from_parquet = parquet.rows({each.path: each.partitions for each in in_parquet})
    readers: dict[Kind | None, Callable[[Any], Sequence[Rows]]] = {
        None: lambda frame: frames.rows(frame.table, frame.name, rules, folder),
        Kind.ARROW: lambda file: arrow_files.rows(file.path, folder),
        Kind.JSON_LINES: lambda file: json_lines.rows(file.path, rules, folder),
        Kind.PARQUET: lambda file: from_parquet[file.path],
    }
    return [
        next(from_csv) if kind is Kind.CSV else [rows for item in items for rows in readers[kind](item)]
        for _, _, kind, items in stretches
    ]


def _class_names(every: Sequence[Rows], rules: ColumnRules) -> dict[labels.Label, str]:
    known, source = list[str](), ""
    for rows in {rows.serialised_schema: rows for rows in every}.values():
        names = pandas_metadata.class_names(rows.schema, rules.label_key)
        if any(one != other for one, other in zip(names, known, strict=False)):
            raise BalanceError(
                f"The numbers in {rules.label_key!r} stand for {labels.listed(known)} in {source}, but for "
                f"{labels.listed(names)} in {rows.name}. Number the classes alike in all tables."
            )
        if len(names) > len(known):
            known, source = names, rows.name
    return {} if rules.options.rename_labels else dict(enumerate(known))


def _of_kind(sources: Sources, *kinds: Kind) -> list[Location]:
    return [each for split in sources.splits.values() for each in split.files(*kinds)]


def _notes_on_partitions(sources: Sources) -> list[str]:
    """Partitions become columns only for Parquet files, and only below the folder or the pattern that was given."""
    unread = {
        name for each in _of_kind(sources, Kind.ARROW, Kind.CSV, Kind.JSON_LINES) for name in each.partitions
    }
    listed = {each.path.rpartition("/")[0] for each in _of_kind(sources, *Kind) if each.path == each.base}
    values = {pair for folder in listed for pair in re.findall(r"([^/=]+)=([^/]*)", folder)}
    unread |= {name for name, times in collections.Counter(name for name, _ in values).items() if times > 1}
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
            applies, what = (
                has_text or has_frames or bool(_of_kind(sources, Kind.ARROW, Kind.PARQUET)),
                "tables",
            )
        if not applies and name == "label_columns":
            raise BalanceError(f"{arg('label_key')} can be a list only for a table. Name one feature.")
        if not applies:
            raise BalanceError(f"{arg(name)} applies to {what}, and the data has none. Leave it out.")
    if sources.options.include and not any(split.class_folders for split in sources.splits.values()):
        raise BalanceError(
            f"{arg('include')} applies to class folders, and the data has none. Choose files by a pattern."
        )
