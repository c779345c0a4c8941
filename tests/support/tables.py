"""Reads parts back through tfx_bsl."""

from tfx_bsl.coders import example_coder


def decoded(records):
    return example_coder.ExamplesToRecordBatchDecoder().DecodeBatch(records.to_pylist())


def rows_of(parts):
    """Each record as a dict of lists. Also checks that a chunk's columns say what its records do."""
    rows = []
    for chunk in (chunk for part in parts for chunk in part.chunks()):
        found = [dict(sorted(row.items())) for row in decoded(chunk.records()).to_pylist()]
        assert found == [row for batch in chunk.columns() for row in batch.to_pylist()]
        rows += found
    return rows
