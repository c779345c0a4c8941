"""What pandas notes in the schema of an Arrow table or a Parquet file, above all of its index."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

import pyarrow as pa

# What pandas calls an index that has no name.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")

# Another program may have left anything under the key.
_UNREADABLE = (ValueError, LookupError, TypeError)


def _noted(schema: pa.Schema) -> Any:
    return json.loads((schema.metadata or {})[b"pandas"])


def _with_noted(schema: pa.Schema, noted: Any) -> pa.Schema:
    return schema.with_metadata({**schema.metadata, b"pandas": json.dumps(noted).encode()})


def index_columns(schema: pa.Schema) -> set[str]:
    """The columns in which pandas stored an index. As a feature, it would make every copy of a row unique."""
    found = set(filter(_UNNAMED_INDEX.fullmatch, schema.names))
    with contextlib.suppress(*_UNREADABLE):
        found.update(name for name in _noted(schema)["index_columns"] if isinstance(name, str))
    return found


def with_range_index(schema: pa.Schema, rows: int) -> tuple[pa.Schema, range | None]:
    """Adds a last column for a named index of evenly spaced numbers, of which pandas stores only the range.

    This is for files alone. An Arrow table in memory keeps the range when it is sorted, and so would get wrong values.
    """
    with contextlib.suppress(*_UNREADABLE):
        (index,) = (noted := _noted(schema))["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        if isinstance(name, str) and name not in schema.names and len(values) == rows:
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            noted["columns"].append({"name": name, "field_name": name, **types})
            return _with_noted(
                schema.append(pa.field(name, pa.int64())), noted | {"index_columns": [name]}
            ), values
    return schema, None


def for_some_rows(schema: pa.Schema, replaced: Collection[str]) -> pa.Schema:
    """Drops what is noted of columns that are replaced, and of an index that is stored only as a range."""
    with contextlib.suppress(*_UNREADABLE):
        noted = _noted(schema)
        noted["index_columns"] = [each for each in noted["index_columns"] if isinstance(each, str)]
        noted["columns"] = [each for each in noted["columns"] if each["name"] not in replaced]
        return _with_noted(schema, noted)
    return schema
