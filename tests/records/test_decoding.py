"""The decoder, against protobuf."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError

from tests.support.records import record
from tests.support.wire import TYPES, field, mutated, random_records, values_in
from tfx_balance import BalanceError
from tfx_balance.limits import MAX_FEATURES
from tfx_balance.records import decoding, encoding, fingerprints
from tfx_balance.records.example_message import SequenceExample
from tfx_balance.records.slices import Slices
from tfx_balance.records.values import SEQUENCES, FeatureProfile, add_profile


@pytest.fixture
def without_protobuf(monkeypatch):
    """The records must need no fallback."""
    monkeypatch.setattr(decoding, "_in_any_layout", lambda read, records: (read(records), True))


def binary(records):
    return pa.array(records, pa.large_binary())


def by_protobuf(records):
    """By name, each record's values or steps. None if a record is malformed, or the records disagree on a type."""
    columns, kinds = {}, set()
    for i, each in enumerate(records):
        try:
            if (message := SequenceExample()).ParseFromString(each) < len(each):
                return None
        except (DecodeError, UnicodeDecodeError):
            return None
        for name, feature in message.context.feature.items():
            columns.setdefault((name, False), [None] * len(records))[i] = values_in(feature)
            kinds.add((name, False, feature.WhichOneof("kind")))
        for name, steps in message.feature_lists.feature_list.items():
            columns.setdefault((name, True), [None] * len(records))[i] = list(map(values_in, steps.feature))
            kinds |= {(name, True, step.WhichOneof("kind")) for step in steps.feature}
    typed = [each[:2] for each in kinds if each[2]]
    return None if len(set(typed)) < len(typed) or any("\0" in name for name, _ in columns) else columns


def by_the_writer(records):
    try:
        batch = decoding.decode(records, "test")
    except BalanceError:
        return None
    return {
        (name, in_sequence): column.to_pylist() for name, column, in_sequence in decoding.columns_of(batch)
    }


def same(ours, theirs):
    """By their texts, in which NaN equals NaN."""
    return repr(ours and sorted(ours.items())) == repr(theirs and sorted(theirs.items()))


def split(lists):
    return [each.tolist() for each in np.split(lists.values, lists.counts.cumsum())[:-1]]


def reader_of(types):
    """Reads each feature both as dense and as sparse, and gives each record's values."""
    sets = [[name for name in types if types[name] == each] for each in dict.fromkeys(types.values())]
    decoder = decoding.Decoder(types, sets, sets)

    def read(records):
        columns = {}
        for names, dense, sparse in zip(sets, *decoder.decode(Slices.padded(binary(records))), strict=True):
            lists, scattered = split(dense), [[] for _ in dense.counts]
            for cell, values in zip(
                sparse.record * len(names) + sparse.column, split(sparse.lists), strict=True
            ):
                scattered[cell] = values
            assert repr(scattered) == repr(lists)
            columns |= {name: lists[i :: len(names)] for i, name in enumerate(names)}
        return columns

    return read


def wanted(columns, names, records):
    return {name: [each or [] for each in columns.get((name, False), [None] * records)] for name in names}


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("count", [1, 15, 16, 700])
def test_what_real_writers_give_is_read_without_protobuf(without_protobuf, count, sequences):
    rng = np.random.default_rng(count)
    some = {name: TYPES[name] for name in ("s", "i")}
    readers = [(types, reader_of(types)) for types in (TYPES, some)]
    # The second time, the readers know the prefixes.
    for _ in range(2):
        records = random_records(rng, count, sequences)
        expected = by_protobuf(records)
        assert by_the_writer(records) == expected
        for types, read in readers:
            assert read(records) == wanted(expected, types, count)


@pytest.mark.filterwarnings("ignore:Unexpected end-group tag")
@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_record_gives_protobufs_values_or_a_refusal_where_it_refuses(seed):
    rng, read = np.random.default_rng(seed), reader_of(TYPES)
    usual = record(i=[1, 300, -1], ii=2, f=[0.5, 2.0], s=[b"a", b"bc"])
    pool = [usual] * 20 + [each for each in random_records(rng, 200, sequences=True) if len(each) < 150]
    for _ in range(150):
        intact = pool[rng.integers(len(pool))]
        records = [intact] * rng.choice([0, 2]) + [mutated(intact, rng)] * rng.choice([1, 17])
        expected = by_protobuf(records)
        assert same(by_the_writer(records), expected), records[-1]
        # A reader checks only what it reads, since the writer has checked the rest.
        try:
            columns = read(records)
        except BalanceError as error:
            assert expected is None or "do not fit the feature spec" in str(error), records[-1]
        else:
            assert expected is None or same(columns, wanted(expected, TYPES, len(records))), records[-1]


def with_i(feature):
    return field(0x0A, field(0x0A, field(0x0A, b"i") + field(0x12, feature)))


@pytest.mark.parametrize(
    "odd",
    [
        with_i(field(0x1A, b"\x08\x05\x08\x06")),
        with_i(field(0x1A, field(0x0A, b"\x05") + field(0x0A, b"\x06"))),
        field(0x0A, field(0x0A, field(0x12, field(0x1A, field(0x0A, b"\x05\x06"))) + field(0x0A, b"i"))),
        record(i=1) + record(i=[5, 6]),
        record(i="text") + record(i=[5, 6]),
        record(i=[5, 6]) + b"\x18\x01",
    ],
    ids=["unpacked", "packed twice", "name last", "name twice", "name with two types", "unknown field"],
)
def test_other_layouts_are_read_too(odd):
    assert reader_of(TYPES)([record(i=7), odd])["i"] == [[7], [5, 6]]
    assert by_the_writer([record(i=7), odd]) == {("i", False): [[7], [5, 6]]}


@pytest.mark.parametrize("sequences", [False, True])
def test_appended_features_are_read_without_protobuf(without_protobuf, sequences):
    records = random_records(np.random.default_rng(0), 20, sequences)
    added = {"w": [[0.5], None] * 10, "tag": [[b"a", b"b"], []] * 10}
    longer = binary([b"cut off", *records])[1:]
    for (name, lists), value_type in zip(added.items(), (pa.float32(), pa.large_binary()), strict=True):
        columns = {name: pa.array(lists, pa.large_list(value_type)), "nothing": pa.nulls(20)}
        longer = encoding.append(longer, pa.RecordBatch.from_pydict(columns))
    longer = longer.to_pylist()
    assert all(map(bytes.startswith, longer, records))
    expected = by_protobuf(records) | {(name, False): lists for name, lists in added.items()}
    assert by_the_writer(longer) == by_protobuf(longer) == expected


def test_long_lists_of_strings_and_many_prefixes(without_protobuf):
    types = {f"{'n' * (i % 70)}{i}": "int64" for i in range(150)}
    written = [{name: [i] * ((i + n) % 45) for i, name in enumerate(types)} for n in range(45)]
    records, read = [record(**features) for features in written], reader_of(types)
    for _ in range(2):
        assert read(records) == {name: [f[name] for f in written] for name in types}
    words = [[b"%d" % i for i in range(n)] for n in (*range(40), 20_000)]
    assert reader_of(TYPES)([record(s=each) for each in words])["s"] == words


@pytest.mark.parametrize("edge", [1 << 7, 1 << 14])
def test_entries_around_a_change_in_the_width_of_their_lengths(without_protobuf, edge):
    """The second reading finds the prefixes that the first has seen. The names differ only at their ends."""
    types = {"long name, first": "string", "long name, other": "string", "long name, again": "int64"}
    written = [
        dict(zip(types, ([b"a" * size], [b"b" * size], [size % 128] * size), strict=True))
        for size in range(edge - 40, edge + 5)
    ]
    records = [record(**features) for features in written]
    for chosen in (types, {"long name, other": "string"}):
        read = reader_of(chosen)
        for _ in range(2):
            assert read(records) == {name: [f[name] for f in written] for name in chosen}


def test_integers_of_every_width_in_lists_that_are_decoded_in_several_parts():
    rng = np.random.default_rng(0)
    values = rng.integers(-(2**63), 2**63, 100_000) >> rng.integers(0, 64, 100_000)
    lists = [each.tolist() for each in np.split(values, np.sort(rng.integers(0, len(values), 3000)))]
    assert reader_of(TYPES)([record(i=each) for each in lists])["i"] == lists


def test_a_wrong_type_is_named():
    with pytest.raises(BalanceError, match="do not fit the feature spec: 'i' holds string, and not int64"):
        reader_of(TYPES)([record(i=1), record(i="one")])
    with pytest.raises(BalanceError, match=r"in test, feature 'i' holds (int64|string) in some and"):
        decoding.decode([record(i=1), with_i(field(0x0A, b""))], "test")


def test_what_is_seen_of_features_that_only_some_records_have():
    records = [record(a=[1, 300], b=[]), record(a=7, c="x"), record(a=[-1] * 3), with_i(field(0x1A, b""))]
    batch = decoding.decode_values(binary(records), "test")
    assert dict(batch.profiles(np.array([True, True, False, True]))) == {
        "a": FeatureProfile("int64", 2, 1, 2, bits=64),
        "b": FeatureProfile(None, 0, 0, 0, bits=0),
        "c": FeatureProfile("string", 1, 1, 1),
        "i": FeatureProfile("int64", 0, 0, 0, bits=0),
    }
    lengths, values = batch.values("c")
    assert (lengths.tolist(), values.to_pylist()) == ([0, 1, 0, 0], [b"x"])
    assert not batch.values("absent")[0].any()


def test_records_without_features_are_still_rows():
    batch = decoding.decode([b"", b"\x0a\x00", b"\x12\x00"], "test")
    assert (batch.num_rows, SEQUENCES in batch.schema.names) == (3, False)


def peak_bytes_of_counting(records):
    tracemalloc.start()
    try:
        batch = decoding.decode_values(records, "test")
        dict(batch.profiles(np.ones(len(records), bool)))
        fingerprints.terms_of(batch, "label", False, ())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_values_and_not_the_names():
    names = np.random.default_rng(0).integers(10_000, size=(5000, 4))
    records = binary([record(**{f"name{n}": 1 for n in each}) for each in names])
    # Even one byte for each record and name would be 50 MB.
    assert peak_bytes_of_counting(records) < 25e6


def test_one_long_list_takes_little_more_than_its_values():
    values = 4_000_000
    assert peak_bytes_of_counting(binary([with_i(field(0x1A, field(0x0A, bytes(values))))])) < 14 * values


def test_too_many_names_are_refused_in_one_chunk_or_over_several():
    names = [f"n{i}" for i in range(MAX_FEATURES + 1)]
    with pytest.raises(
        BalanceError, match=r"more than 20,000 different feature names.* values of one feature"
    ):
        decoding.decode_values(binary([record(**dict.fromkeys(names, 1))]), "test")
    seen = dict.fromkeys(names[2:], one := FeatureProfile("int64", 1, 1, 1))
    add_profile(seen, names[1], one)
    with pytest.raises(BalanceError, match="more than 20,000"):
        add_profile(seen, names[0], one)
