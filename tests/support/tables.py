"""Reads data as `balance` does, and its parts back through protobuf."""

import pickle

import pyarrow as pa

from tfx_balance.inputs import data
from tfx_balance.records.example_message import Example
from tfx_balance.standalone.call import Call


def read_data(given, folder=None, label_key="label", held_types=None, **options):
    call = Call.of(given, label_key, **options)
    return data.read(
        call.sources, call.settings, call.tables, held_types=held_types, folder=folder and str(folder)
    )


def decoded(records):
    """Each record as a dict of lists, with None for a feature that has no type."""
    features = (sorted(Example.FromString(each).features.feature.items()) for each in records.to_pylist())
    return [
        {
            name: list(getattr(each, kind).value) if (kind := each.WhichOneof("kind")) else None
            for name, each in row
        }
        for row in features
    ]


def chunks_in(found):
    """The chunks of all splits, from parts that were sent to a worker."""
    parts = pickle.loads(pickle.dumps([part for each in found.splits.values() for part in each]))
    return [chunk for part in parts for chunk in part.chunks()]


def records_in(chunk):
    return pa.concat_arrays(list(chunk.records()))


def columns_in(chunk):
    """Each record of a chunk as a dict of lists, taken from its columns."""
    found = chunk.columns()
    return pa.table({name: found.column(name) for name, _ in sorted(found.by_name)}).to_pylist()


def rows_of(found):
    """Each record as a dict of lists. Also checks that a chunk's columns say what its records do."""
    rows = []
    for chunk in chunks_in(found):
        records = decoded(records_in(chunk))
        columns = columns_in(chunk)
        assert repr(records) == repr(columns)
        rows += records
    return rows


def exact_of(found, name):
    return [value for chunk in chunks_in(found) for value in chunk.exact()[name].to_pylist()]


def own_rows(found):
    """The rows as their tables hold them."""
    return [row for split in found.splits for batch in found.rows(split) for row in batch.to_pylist()]
