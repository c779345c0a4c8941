"""Columns of features as the writer's chunks."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import columns_in, decoded, records_in
from tfx_balance.inputs.tables.chunks import TableChunk
from tfx_balance.records.columns import Stack, stacked

VALUES = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.int64(), st.integers(126, 129)),
    (pa.int64(), st.integers(-1, 1)),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.large_binary(), st.binary(max_size=3) | st.sampled_from([b"x" * 120, b"y" * 17_000])),
    (pa.large_binary(), st.binary(min_size=2, max_size=2)),
]


@st.composite
def batches(draw):
    rows = draw(st.integers(1, 12))
    columns = {}
    for name in draw(st.lists(st.sampled_from(["a", "b", "é", "n" * 130, "z"]), min_size=1, unique=True)):
        kind, values = draw(st.sampled_from(VALUES))
        if draw(st.booleans()):
            kind, values = pa.large_list(kind), st.lists(values, max_size=3)
        if draw(st.booleans()):
            values |= st.none()
        columns[name] = pa.array(draw(st.lists(values, min_size=rows, max_size=rows)), kind)
    return pa.RecordBatch.from_pydict(columns).slice(draw(st.integers(0, rows - 1)))


@given(batches())
def test_columns_are_what_protobuf_decodes_from_the_records(batch):
    stacks = stacked(dict(zip(batch.schema.names, batch.columns, strict=True)), lambda _, column: column.type)
    chunk = TableChunk(batch.num_rows, list(stacks), {}, "table")
    expected = [
        {name: value if value is None or isinstance(value, list) else [value] for name, value in row.items()}
        for row in batch.to_pylist()
    ]
    assert decoded(records_in(chunk)) == columns_in(chunk) == expected


def test_the_checksum_follows_values_order_and_gaps():
    def checksum(values, name="a", **exact):
        return TableChunk(2, [Stack([name], values)], exact, "t").checksum()

    text = [pa.array(each, pa.large_binary()) for each in (["ab", "c"], ["a", "bc"], ["ab", "d"])]
    lists = [pa.array(each, pa.large_list(pa.int64())) for each in ([[1, 2], []], [[1, 2], None])]
    numbers = [pa.array(each) for each in ([1, 2], [2, 1], [1, None], [None, 1])]
    found = [checksum(each) for each in (*numbers, *text, *lists)]
    assert len({*found, checksum(numbers[0], "b")}) == 10
    assert checksum(pa.array([0, 1, 2])[1:]) == found[0]

    assert (
        len({found[0], *(checksum(numbers[0], a=pa.array(each)) for each in ([1.0, 2.0], [1.0, 2.00000001]))})
        == 3
    )
