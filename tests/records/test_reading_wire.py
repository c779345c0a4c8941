"""The quick way of parsing records, against protobuf's."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.records import record
from tfx_balance import BalanceError
from tfx_balance.records import decoding, wire
from tfx_balance.records.decoder import Decoder
from tfx_balance.records.slices import Slices

TYPES = {"i": "int64", "ii": "int64", "f": "float32", "s": "string", "é" * 70: "string"}
VALUES = {
    "int64": st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**22) | st.integers(0, 200),
    "float32": st.floats(width=32, allow_nan=False),
    "string": st.binary(max_size=4) | st.sampled_from([bytes(127), b"\xff" * 128, b"\n" * 17_000]),
}
FEATURES = st.fixed_dictionaries(
    {},
    optional={name: st.lists(VALUES[kind], max_size=4) for name, kind in {**TYPES, "other": "int64"}.items()},
)


def field(tag, body):
    length, head = len(body), bytes([tag])
    while length > 127:
        head, length = head + bytes([length & 127 | 128]), length >> 7
    return head + bytes([length]) + body


def entry(name, values):
    feature = tf.train.Example.FromString(record(x=values)).features.feature["x"]
    return field(0x0A, field(0x0A, name.encode()) + field(0x12, feature.SerializeToString()))


def slices(records):
    return Slices.padded(pa.array(records, pa.large_binary()))


def by_record(parsed):
    return {
        name: [each.tolist() for each in np.split(f.values, f.counts.cumsum()[:-1])]
        for name, f in parsed.items()
    }


@given(st.lists(FEATURES.flatmap(lambda each: st.permutations(list(each.items()))), min_size=1, max_size=6))
def test_any_features_in_any_order_parse_as_they_were_written(written):
    records = [field(0x0A, b"".join(entry(*feature) for feature in features)) for features in written]
    expected = {name: [dict(features).get(name, []) for features in written] for name in TYPES}
    parser = wire.Parser(TYPES)
    assert by_record(parser.parse(slices(records))) == expected
    # The parser has now met the first record's features, and takes its short cut where others are like them.
    assert by_record(parser.parse(slices(records))) == expected
    assert by_record(parser.parse(slices(records[:1] * 3))) == {
        name: each[:1] * 3 for name, each in expected.items()
    }
    assert by_record(Decoder(TYPES).decode_any_layout(records)) == expected


def with_i(feature):
    return field(0x0A, field(0x0A, field(0x0A, b"i") + field(0x12, feature)))


@pytest.mark.parametrize(
    "odd",
    [
        with_i(field(0x1A, b"\x08\x05\x08\x06")),
        with_i(field(0x1A, field(0x0A, b"\x05") + field(0x0A, b"\x06"))),
        field(0x0A, field(0x0A, field(0x12, field(0x1A, field(0x0A, b"\x05\x06"))) + field(0x0A, b"i"))),
        record(i=1) + record(i=[5, 6]),
        record(i=[5, 6]) + b"\x18\x01",
        record(i=[5, 6], s=[b""] * 1000),
    ],
    ids=["unpacked", "packed twice", "name last", "two joined", "unknown field", "many strings"],
)
def test_other_layouts_are_left_to_the_library(odd):
    records = slices([record(i=7), odd])
    with pytest.raises(wire.IrregularError):
        wire.Parser(TYPES).parse(records)
    assert by_record(Decoder(TYPES).decode(records))["i"] == [[7], [5, 6]]


def test_the_last_of_two_features_with_one_name_counts():
    records = slices(
        [field(0x0A, entry("i", [1]) + entry("i", [2, 3])), field(0x0A, entry("i", [1]) + entry("i", []))]
    )
    assert by_record(wire.Parser(TYPES).parse(records))["i"] == [[2, 3], []]


def test_more_different_heads_than_the_parser_remembers():
    types = {f"{'n' * (i % 70)}{i}": "int64" for i in range(150)}
    written = [{name: [i] * ((i + n) % 45) for i, name in enumerate(types)} for n in range(45)]
    records, parser = slices([record(**features) for features in written]), wire.Parser(types)
    for _ in range(2):
        assert by_record(parser.parse(records)) == {name: [f[name] for f in written] for name in types}


def test_integers_of_every_width_in_lists_that_are_decoded_in_several_parts():
    rng = np.random.default_rng(0)
    values = rng.integers(-(2**63), 2**63, 100_000) >> rng.integers(0, 64, 100_000)
    lists = [each.tolist() for each in np.split(values, np.sort(rng.integers(0, len(values), 3000)))]
    assert by_record(wire.Parser(TYPES).parse(slices([record(i=each) for each in lists])))["i"] == lists


def outcome(decode):
    try:
        batch = decode()
    except BalanceError:
        return None
    found = {name: [repr(each or []) for each in column] for name, column in batch.to_pydict().items()}
    return {name: column for name, column in found.items() if set(column) != {"[]"}}


@settings(max_examples=300)
@given(st.lists(FEATURES, min_size=1, max_size=3), st.integers(0, 150), st.none() | st.integers(0, 255))
def test_the_writers_quick_decoding_gives_the_librarys_values_or_its_refusal(written, position, byte):
    usual = record(i=[1, 300], ii=2, f=[0.5, 2.0], s=[b"a", b"bc"], **{"é" * 70: b""})
    records = [field(0x0A, b"".join(entry(*feature) for feature in each.items())) for each in written]
    if byte is not None:
        records[0] = usual[:position] + bytes([byte]) + usual[position + 1 :]
    records = [usual] * 40 + records
    quick = outcome(lambda: decoding.decode_values(pa.array(records, pa.large_binary()), "test"))
    assert quick == outcome(lambda: decoding.decode(records, "test"))


def test_the_writer_sees_a_type_that_only_late_empty_lists_have():
    records = [record(i=[], f=0.5)] * 40 + [with_i(field(0x1A, b""))] * 2
    batch = decoding.decode_values(pa.array(records, pa.large_binary()), "test")
    assert batch.schema.field("i").type == pa.large_list(pa.int64())
    untyped = decoding.decode_values(pa.array(records[:40], pa.large_binary()), "test")
    assert untyped.schema.field("i").type == pa.null()
