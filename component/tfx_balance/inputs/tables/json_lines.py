"""Files with one JSON object on each line, as typed rows.

Python's parser says what a block of lines holds, since it keeps every digit and names the line of a fault. Arrow's
is several times as fast, but left to itself it rounds long integers, respells dates and takes memory for any number
of names. So it gets only those blocks that fit the columns which Python's has found.
"""

import collections
import contextlib
import decimal
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables import opening
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.rows import SpilledRows, spill
from tfx_balance.inputs.tables.text_files import matches
from tfx_balance.records import tfrecords
from tfx_balance.records.values import check_feature_count

# The first columns are those of about this many characters.
_SAMPLE = 16 << 10

# Arrow's files hold no deeper types.
_DEEPEST = 30

_SPACE = re.compile(r"[ \t\r\n]*")
_OBJECTS = r"(?:(?:\{[^\n]*\})?[ \t\r]*\n)*"
_KINDS = {bool: "truth values", int: "numbers", float: "numbers", str: "text", list: "lists", dict: "objects"}


def rows(path: str, rules: ColumnRules, folder: str | None) -> list[SpilledRows]:
    return list(spill(_tables(path, rules), path, folder))


def _tables(path: str, rules: ColumnRules) -> Iterator[pa.Table]:
    line, schema = 1, None
    with opening.text(path, rules.options.encoding) as stream:
        while text := opening.whole_lines(stream, tfrecords.CHUNK_BYTES, path):
            if schema is None and (end := text.find("}\n", _SAMPLE)) > 0:
                with contextlib.suppress(BalanceError):
                    schema = _Block(path, line, rules).parse(text[: end + 1]).schema
            if schema is None or (table := _with_schema(text, schema)) is None:
                table = _Block(path, line, rules).parse(text)
                schema = table.schema
            _check_keys(table, rules, path)
            yield table
            line += text.count("\n")


def _with_schema(text: str, schema: pa.Schema) -> pa.Table | None:
    """None unless each line is an object that fits."""
    # Arrow silently stops at a stray bracket, so it must be seen to reach an empty object after the last line.
    text = f"\n{text}\n{{}}\n"
    if not matches(_OBJECTS, text):
        return None
    with contextlib.suppress(pa.ArrowException, UnicodeError):
        table = pyarrow.json.read_json(
            pa.BufferReader(data := text.encode()),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
        if len(table) == text.count("\n{") and all(each.null_count for each in table[-1:].columns):
            return table[:-1]
    return None


class _Block:
    """Turns some lines into columns."""

    def __init__(self, path: str, first_line: int, rules: ColumnRules) -> None:
        self._path, self._first_line, self._rules = path, first_line, rules

    def parse(self, text: str) -> pa.Table:
        decoder, objects, at = json.JSONDecoder(object_pairs_hook=_object), [], 0
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            try:
                found, end = decoder.raw_decode(text, at)
            except BalanceError as error:
                raise BalanceError(f"{self._place(text, at)} {error.message}") from None
            except (ValueError, RecursionError):
                found = None
            if not isinstance(found, dict):
                raise BalanceError(
                    f"{self._place(text, at)} is not one whole JSON object. Write one object on each line, or load "
                    "the file with pandas.read_json and give that DataFrame."
                )
            objects.append(found)
            at = end
        # A table needs a column to have rows.
        return pa.table(self._fields(objects, "", 0) or {self._rules.label_column: pa.nulls(len(objects))})

    def _place(self, text: str, at: int) -> str:
        line = self._first_line + text.count("\n", 0, at)
        return f"{self._path}, line {line}"

    def _fields(self, objects: list[Any], prefix: str, depth: int) -> dict[str, pa.Array]:
        """A column for each name. One that is excluded may hold anything."""
        having = collections.defaultdict[str, dict[int, Any]](dict)
        for row, each in enumerate(objects):
            for name, value in (each or {}).items():
                having[name][row] = value
        excluded, columns = self._rules.options.exclude_columns, {}
        check_feature_count(len(having) - len(excluded))
        for name, values in having.items():
            try:
                name.encode()
                column = self._column(list(values.values()), prefix + name, depth)
            except (BalanceError, UnicodeError) as error:
                if prefix + name in excluded:
                    column = pa.nulls(len(values), pa.list_(pa.null()))
                elif isinstance(error, UnicodeError):
                    raise self._unusable(prefix + name, "half of a Unicode character") from None
                else:
                    raise
            if len(values) < len(objects):
                which = np.full(len(objects), -1)
                which[list(values)] = np.arange(len(values))
                column = column.take(pa.array(which, mask=which < 0))
            columns[name] = column
        return columns

    def _column(self, values: list[Any], name: str, depth: int) -> pa.Array:
        types = set(map(type, values)) - {type(None)}
        if len(kinds := sorted({_KINDS[each] for each in types})) > 1:
            raise self._unusable(name, " and ".join(kinds))
        if depth > _DEEPEST:
            raise self._unusable(name, f"values that are nested over {_DEEPEST} deep")
        if types <= {str, bool}:
            return pa.array(values)
        if kinds == ["numbers"]:
            return self._numbers(values, name, is_whole=types == {int})
        missing = np.array([each is None for each in values])
        if types == {list}:
            items = self._column([item for each in values for item in each or ()], name, depth + 1)
            offsets = np.cumsum([0, *(len(each or ()) for each in values)])
            return pa.ListArray.from_arrays(pa.array(offsets, pa.int32(), np.append(missing, False)), items)
        if not (fields := self._fields(values, f"{name}.", depth + 1)):
            return pa.array(values, pa.struct([]))
        return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=pa.array(missing))

    def _numbers(self, values: list[Any], name: str, is_whole: bool) -> pa.Array:
        with contextlib.suppress(OverflowError, pa.ArrowInvalid):
            if not is_whole:
                return pa.array([each if each is None else float(each) for each in values], pa.float64())
            for kind in (pa.int64(), pa.uint64()):
                with contextlib.suppress(OverflowError, pa.ArrowInvalid):
                    return pa.array(values, kind)
            return pa.array(
                [each if each is None else decimal.Decimal(each) for each in values], pa.decimal128(38)
            )
        raise self._unusable(name, "an integer of over 38 digits")

    def _unusable(self, name: str, what: str) -> BalanceError:
        return BalanceError(
            f"{self._path}, from line {self._first_line} on: {labels.quoted(name)} holds {what}. Write it with one "
            f"type throughout, such as text, or name it in {arg('exclude_columns')}."
        )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise BalanceError(f"has {labels.quoted(name)} twice in one object. Write each name once.")
    return found


def _check_keys(table: pa.Table, rules: ColumnRules, path: str) -> None:
    """Whole numbers are doubles if one beside them has a point, which merges long ids."""
    for name in rules.keys.intersection(table.column_names) - {rules.time_key}:
        if table[name].type == pa.float64() and (pc.max(pc.abs(table[name])).as_py() or 0) >= 2**53:
            raise BalanceError(
                f"{path}: {name!r} holds numbers that are too long to be read exactly. Write them as strings."
            )
