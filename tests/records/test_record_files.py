"""The kinds of TFRecord file and of record that the writer reads."""

import gzip
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import masked_crc, record, sorted_records, write_tfrecords
from tests.support.runs import without_beam
from tests.support.tables import records_in
from tests.support.wire import mutated
from tfx_balance import BalanceError
from tfx_balance.artifact import manifest
from tfx_balance.inputs import tfrecord_files
from tfx_balance.records import tfrecords
from tfx_balance.records.example_message import SequenceExample


def plain(records):
    return b"".join(tfrecords.framed(records))


def read(path):
    parts = tfrecord_files.parts([str(path)])
    return [each for part in parts for chunk in part.chunks() for each in records_in(chunk).to_pylist()]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_plain_gzip_and_zlib_files_give_the_same(tmp_path, compression):
    write_tfrecords(tmp_path / "data", records := sorted_records({"a": 30, "b": 6}), compression)
    assert read(tmp_path / "data") == records


@pytest.mark.parametrize("window_bits", range(9, 16))
def test_zlib_files_of_every_window_and_level_are_read(tmp_path, window_bits):
    records, path = sorted_records({"a": 400}), tmp_path / "data"
    for level in (0, 1, 3, 6, 9):
        deflater = zlib.compressobj(level, wbits=window_bits)
        path.write_bytes(deflater.compress(plain(records)) + deflater.flush())
        assert tfrecord_files.holds_records(str(path))
        assert read(path) == records


def by_the_rules(data):
    """The records of a plain file, read one by one. None if it is damaged."""
    records = []
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        if data[8:12] != masked_crc(data[:8]) or data[end : end + 4] != masked_crc(data[12:end]):
            return None
        records.append(data[12:end])
        data = data[end + 4 :]
    return records


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_a_damaged_file_is_refused_and_never_gives_other_records(tmp_path, monkeypatch, compress):
    rng, path = np.random.default_rng(0), tmp_path / "data"
    for _ in range(150):
        monkeypatch.setattr(tfrecords, "CHUNK_BYTES", int(rng.choice([13, 50, 1000])))
        records = list(map(rng.bytes, rng.integers(30, size=rng.integers(1, 6))))
        # The damage lies under the compression, or in it. There it can be harmless, as in GZIP's time stamp.
        inner, outer = mutated(plain(records), rng), mutated(compress(plain(records)), rng)
        for data, allowed in [
            (compress(inner), [by_the_rules(inner)]),
            (outer, [by_the_rules(outer), records]),
        ]:
            path.write_bytes(data)
            try:
                found = read(path)
            except BalanceError:
                found = None
            assert found in allowed, data


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_no_cut_of_a_compressed_file_goes_unnoticed(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(tfrecords, "CHUNK_BYTES", 100)
    records, path = sorted_records({"a": 40}), tmp_path / "data.gz"
    data = compress(plain(records))
    path.write_bytes(data)
    assert read(path) == records
    for damaged in [*(data[:length] for length in range(len(data))), data + b"more"]:
        path.write_bytes(damaged)
        with pytest.raises(BalanceError, match="truncated"):
            read(path)


@pytest.mark.parametrize("zeros", [0, 1000])
def test_only_bytes_that_shrink_are_deflated(zeros):
    rng = np.random.default_rng(0)
    records = [rng.bytes(1000) + bytes(zeros) for _ in range(3000)]
    written = tfrecords.compress(records).tobytes()
    assert gzip.decompress(written) == plain(records)
    assert (records[0] in written) == (len(written) > len(plain(records))) == (not zeros)


def test_joined_gzip_files_are_one(tmp_path):
    records = sorted_records({"a": 40})
    (tmp_path / "data.gz").write_bytes(gzip.compress(plain(records[:1])) + gzip.compress(plain(records[1:])))
    assert read(tmp_path / "data.gz") == records


@pytest.mark.parametrize("text", ["x^2 + y^2 = 1, and so on", "HK,label\n1,2\n3,4\n", "80,label", "hb"])
def test_text_that_opens_like_zlib_is_no_record_file(tmp_path, text):
    (tmp_path / "text").write_text(text)
    assert tfrecord_files.holds_records(str(tmp_path / "text")) is False


PAYLOADS = (
    st.binary(max_size=60)
    | st.integers(0, 900).map(bytes)
    | st.just(b"file:" + plain([b"inner", b"records"]))
)


@given(st.lists(PAYLOADS, min_size=1, max_size=30), st.integers(20, 400))
def test_the_stretches_of_a_plain_file_hold_each_record_once(tmp_path_factory, records, stretch_bytes):
    path = tmp_path_factory.mktemp("stretches") / "data"
    write_tfrecords(path, records, "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfrecord_files, "STRETCH_BYTES", stretch_bytes)
        patch.setattr(tfrecords, "_PROOF_BYTES", 100)
        assert len(tfrecord_files.parts([str(path)])) == max(path.stat().st_size // stretch_bytes, 1)
        assert read(path) == records


def test_a_long_file_within_a_record_is_refused_with_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord_files, "STRETCH_BYTES", 1000)
    monkeypatch.setattr(tfrecords, "_PROOF_BYTES", 100)
    write_tfrecords(tmp_path / "data", [plain([b"inner"] * 200)], "")
    with pytest.raises(BalanceError, match="hold TFRecord files of their own, compress it"):
        read(tmp_path / "data")


def test_damage_near_the_edge_of_a_stretch_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord_files, "STRETCH_BYTES", 150)
    data = plain(sorted_records({"a": 10}))
    for position in range(len(data)):
        (tmp_path / "data").write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        with pytest.raises(BalanceError, match="truncated, corrupt"):
            read(tmp_path / "data")


def sequence(steps, **context):
    example = SequenceExample.FromString(record(**context))
    feature_list = example.feature_lists.feature_list["tokens"]
    for step in steps:
        feature_list.feature.add().int64_list.value.extend(step)
    return example.SerializeToString()


def test_sequence_examples_are_known_by_their_steps(tmp_path):
    shapes = [[], [[]], [[1, 2]], [[1], [2]], [[2], [1]], [[1], [2], []], [[], [1], [2]], [[3]]]
    records = [sequence(steps, label=n, n=n) for steps in shapes for n in (0, 1)]
    result = without_beam(
        tmp_path, records + records[-1:], split_ratios={"train": 3, "eval": 1}, per_class=None
    )
    assert sorted(result.records() + result.records("eval")) == sorted(records + records[-1:])
    assert (result.report["duplicates"], result.report["units"]) == (1, 16)
    assert manifest.load(result.root).record_kind == "sequence_example"


def test_a_label_among_the_feature_lists_is_refused(tmp_path):
    with pytest.raises(
        BalanceError, match=r"label_key names the feature list 'tokens'. Put it into .* context"
    ):
        without_beam(tmp_path, [sequence([[i]], id=i) for i in np.arange(4).tolist()], label_key="tokens")


@pytest.mark.parametrize("features", [{"a\0b": 1}, {"a\0b": 1, "a\0c": "x"}, {"\0": 1}])
def test_a_nul_in_the_name_of_a_feature_is_refused(tmp_path, features):
    with pytest.raises(BalanceError, match=r"data-000\.gz has a feature whose name holds a NUL.* Rename it"):
        without_beam(tmp_path, [record(label=1), record(label=1, **features), record(label=2)])


@pytest.mark.parametrize("files", [1, 101])
def test_an_empty_list_of_another_type_is_refused_wherever_it_lies(tmp_path, files):
    odd = SequenceExample.FromString(record(label=0))
    odd.context.feature["id"].bytes_list.SetInParent()
    with pytest.raises(BalanceError, match="disagree on a type"):
        without_beam(tmp_path, [*sorted_records({0: 50, 1: 50}), odd.SerializeToString()], files)


def test_a_fault_in_one_of_many_small_files_names_it(tmp_path):
    records = sorted_records({0: 20, 1: 20})
    records[15] = b"\xff no example"
    with pytest.raises(BalanceError, match=r"007\.gz holds records that are not tf\.Example"):
        without_beam(tmp_path, records, files=20)
