"""From the sources of `balance` to the parts of each split."""

from collections.abc import Callable

from tfx_balance.errors import BalanceError
from tfx_balance.inputs import tfrecord_files
from tfx_balance.inputs.folders import folder_files
from tfx_balance.inputs.sources import Sources
from tfx_balance.inputs.tables import parquet_files
from tfx_balance.inputs.tables.csv_files import CsvReader
from tfx_balance.inputs.tables.parquet_files import ParquetTable
from tfx_balance.inputs.tables.table_options import TableOptions
from tfx_balance.inputs.tables.typed_tables import Conversion
from tfx_balance.records.parts import Part

_CSV_ONLY = ("column_names", "encoding", "quoting")
_TABLES_ONLY = ("text_columns", "list_columns", "list_separator", "rename_labels")


def parts_of(
    sources: Sources, options: TableOptions, folder: str, progress: Callable[[str, int, int], None] | None
) -> dict[str, list[Part]]:
    """`folder` gets the rows of CSV files and of tables in memory. A column has one type in all splits."""
    _check_options_apply(sources, options)
    splits = sources.splits.values()
    csv_paths = [path for split in splits for path in split.csv]
    csv = CsvReader(options, f"{folder}/csv", sources.notes, progress).parts(csv_paths) if csv_paths else {}
    parquet = {path: ParquetTable.open(path) for split in splits for path in split.parquet}
    sources.notes += parquet_files.notes_on(parquet.values())
    conversion = Conversion.choose(
        [*parquet.values(), *(t for split in splits for t in split.tables)], options
    )

    parts: dict[str, list[Part]] = {}
    for name, split in sources.splits.items():
        found = parts[name] = tfrecord_files.parts(split.records)
        for path in split.csv:
            found += csv[path]
        for path in split.parquet:
            found += parquet[path].parts(conversion)
        for number, table in enumerate(split.tables):
            found += table.parts(conversion, f"{folder}/table-{len(parts)}-{number}")
        for path, classes in split.class_folders.items():
            found += folder_files.parts(path, classes, sources.options.label_key)
    return parts


def _check_options_apply(sources: Sources, options: TableOptions) -> None:
    splits, defaults = sources.splits.values(), TableOptions()
    has_csv = any(split.csv for split in splits)
    has_tables = has_csv or any(split.parquet or split.tables for split in splits)
    for names, present, what in ((_CSV_ONLY, has_csv, "CSV files"), (_TABLES_ONLY, has_tables, "tables")):
        for name in () if present else names:
            value = getattr(options, name)
            if (value or value is False) and value != getattr(defaults, name):
                raise BalanceError(f"{name} applies to {what}, and the data has none. Leave it out.")
    if sources.options.include and not any(split.class_folders for split in splits):
        raise BalanceError(
            "include applies to class folders, and the data has none. Choose files by a pattern."
        )
