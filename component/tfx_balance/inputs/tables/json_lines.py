"""JSON Lines files, which have one object on each line. Arrow parses them, some megabytes at a time."""

import json
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tfx_balance import labels
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables import text_files
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.typed import SpilledRows
from tfx_balance.records import tfrecords


def rows(path: str, rules: ColumnRules, folder: str | None) -> Iterator[SpilledRows]:
    with text_files.opened(path, rules.options.encoding) as stream:
        line = 1
        while text := text_files.whole_lines(stream, tfrecords.CHUNK_BYTES, path):
            if not text.isspace():
                table = _parse(text, path, line)
                _check_keys(table, rules, path)
                yield from (SpilledRows.of(batch, path, folder) for batch in table.to_batches())
            line += text.count("\n")


def _parse(text: str, path: str, first_line: int) -> pa.Table:
    data = text.encode()

    def read(schema: pa.Schema | None) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )

    try:
        table = read(None)
        # Arrow takes text for times if all of a block looks so, and would then respell it.
        as_written = pa.schema(_without_times(pa.struct(table.schema)))
        return table if as_written == table.schema else read(as_written)
    except pa.ArrowException as error:
        for number, line in enumerate(text.split("\n"), first_line):
            if line.strip() and not _is_object(line):
                raise BalanceError(
                    f"{path}, line {number} is not one whole JSON object. Write one object on each line, or load "
                    "the file with pandas.read_json and give that DataFrame."
                ) from None
        raise BalanceError(
            f"{path}, from line {first_line} on: {labels.display(str(error))}. "
            "Write each name once in an object, and with one type throughout."
        ) from None


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _check_keys(table: pa.Table, rules: ColumnRules, path: str) -> None:
    """Arrow reads whole numbers as doubles if one beside them is no int64, which merges long ids."""
    for name in rules.keys.intersection(table.column_names) - {rules.time_key}:
        if table[name].type == pa.float64() and (pc.max(pc.abs(table[name])).as_py() or 0) >= 2**53:
            raise BalanceError(
                f"{path}: {name!r} holds numbers that are too long to be read exactly. Write them as strings."
            )
