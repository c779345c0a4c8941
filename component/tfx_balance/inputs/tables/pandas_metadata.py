"""What other programs note in a table's schema: above all pandas' index, and Hugging Face's names of classes."""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

# What pandas calls an index that has no name.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")

# Spark, Avro and Iceberg note a schema of their own, and their readers trust it over the columns that are there.
_SECOND_SCHEMA = re.compile(rb"spark.*row\.metadata|(avro|iceberg)\.schema")

# Another program may have left anything under the key.
_UNREADABLE = (ValueError, LookupError, TypeError)


def _noted(schema: pa.Schema) -> Any:
    return json.loads((schema.metadata or {})[b"pandas"])


def _with_noted(schema: pa.Schema, noted: Any) -> pa.Schema:
    return schema.with_metadata({**(schema.metadata or {}), b"pandas": json.dumps(noted).encode()})


def index_columns(schema: pa.Schema) -> set[str]:
    """The columns in which pandas stored an index. As a feature, it would make every copy of a row unique."""
    found = set(filter(_UNNAMED_INDEX.fullmatch, schema.names))
    with contextlib.suppress(*_UNREADABLE):
        found.update(name for name in _noted(schema)["index_columns"] if isinstance(name, str))
    return found


def with_range_index(schema: pa.Schema, rows: int, is_alone: bool) -> tuple[pa.Schema, range | None]:
    """Adds a last column for an index of evenly spaced numbers, of which pandas stores only the range.

    This is for files alone. An Arrow table in memory keeps the range when it is sorted, and so would get wrong values.
    A range without a name is kept as pandas keeps it: from a file that `is_alone`, unless it only counts the rows.
    """
    with contextlib.suppress(*_UNREADABLE):
        (index,) = (noted := _noted(schema))["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        field = "__index_level_0__" if name is None and is_alone and values != range(rows) else name
        if isinstance(field, str) and field not in schema.names and len(values) == rows:
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            noted["columns"].append({"name": name, "field_name": field, **types})
            schema = schema.append(pa.field(field, pa.int64()))
            return _with_noted(schema, noted | {"index_columns": [field]}), values
    return schema, None


def for_several(schema: pa.Schema, sources: Sequence[pa.Schema]) -> pa.Schema:
    """Gives the schema that joins tables of different columns what pandas noted of those that are alike in all."""
    with contextlib.suppress(*_UNREADABLE):
        first, *others = map(_noted, sources)
        if all(each["index_columns"] == first["index_columns"] for each in others):
            alike = [each for each in first["columns"] if all(each in other["columns"] for other in others)]
            stored = {each for each in first["index_columns"] if isinstance(each, str)}
            if stored <= {each["field_name"] for each in alike}:
                return _with_noted(schema, first | {"columns": alike})
    return schema


def for_some_rows(schema: pa.Schema, made: Collection[str]) -> pa.Schema:
    """Drops what is noted of the columns that are made anew, and of an index that is stored only as a range."""
    if schema.metadata:
        schema = schema.with_metadata(
            {k: v for k, v in schema.metadata.items() if not _SECOND_SCHEMA.search(k)}
        )
    with contextlib.suppress(*_UNREADABLE):
        noted = _noted(schema)
        noted["index_columns"] = [each for each in noted["index_columns"] if isinstance(each, str)]
        if not {each["field_name"] for each in noted["columns"]}.issuperset(schema.names):
            # pandas would fail to turn a new column's name into a number or a tuple, like the others.
            noted["column_indexes"] = []
        noted["columns"] = [each for each in noted["columns"] if each["name"] not in made]
        return _with_noted(schema, noted)
    return schema


def class_names(schema: pa.Schema, column: str) -> list[str]:
    """The names of the numbers from 0 on, if the column is a `ClassLabel` of Hugging Face, or a list of them."""
    with contextlib.suppress(*_UNREADABLE, AttributeError):
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if feature["_type"] == "ClassLabel":
            return list(map(str, feature["names"]))
    return []
