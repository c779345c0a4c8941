"""A record is known by its content: the input's order, its files and its serialisation change nothing."""

import collections
import itertools
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tfx_balance
from tests.support.components import balance
from tests.support.records import record, sorted_records, value
from tests.support.runs import examples_in, take, without_beam
from tests.support.sizes import shrink
from tfx_balance import BalanceError, Equal, balanced_batches, balanced_input_fn
from tfx_balance.records import tfrecords

RATIOS = {"split_ratios": {"train": 4, "eval": 1}}
CUTS = [
    {},
    RATIOS,
    {"fold": (1, 3), "separate_duplicates": True},
    {**RATIOS, "group_key": "user"},
    {**RATIOS, "time_key": "day"},
    {**RATIOS, "attributes": ["region"]},
    {**RATIOS, "label_key": "x", "bins": 3},
    {**RATIOS, "label_key": "tags", "multi_label": True},
]
ROWS = [
    {
        "id": i,
        "label": i % 7 // 5,
        "user": i % 23,
        "day": i // 9,
        "region": "ns"[i % 2],
        "x": i / 8,
        "weight": i % 4,
        "tags": [t for t in (2, 3, 5) if i % t == 0],
    }
    for i in [*range(150), *range(20), *[3] * 18]
]
# These are copies of other rows only where "id" is the `id_key`, or is excluded.
ROWS += [ROWS[i // 2] | {"id": 200 + i} for i in range(24)]

STRATA = [
    {},
    {"attributes": ["region"]},
    {"label_key": "x", "bins": 3},
    {"label_key": "tags", "multi_label": True},
    {"keep": {"train": {0: 0.5}}, "weight_key": "weight"},
]
UNITS = [{}, {"separate_duplicates": True}, {"group_key": "user"}]
TIMES = [RATIOS, {"split_times": {"train": (1, 11), "eval": (12, None)}}]
DERIVED_STRATA = [{"label_key": "late"}, {"attributes": ["north"]}]
DERIVED_UNITS = [{"group_key": "team"}]


def derive(rows):
    return {"late": rows["day"] % 4 == 3, "north": rows["region"] == "n", "team": rows["user"] // 2}


@st.composite
def drawn_arguments(draw, with_ids, derived):
    """Any cut, or none, with any kind of strata and of units that can go with it."""
    arguments = {"label_key": "label", "seed": draw(st.integers(0, 99))}
    arguments |= {"id_key": "id"} if with_ids else {}
    arguments |= {"derive_fn": derive} if derived else {}
    arguments |= draw(st.sampled_from(DERIVED_STRATA * derived + STRATA))
    arguments |= {"per_class": draw(st.sampled_from([40, 10, None]))}
    by_time = [cut | {"time_key": "day"} for cut in TIMES]
    cut = draw(st.sampled_from([RATIOS, {"fold": (1, 3)}, *by_time, {}]))
    if cut and "time_key" not in cut:
        arguments |= draw(st.sampled_from(UNITS + DERIVED_UNITS * derived))
    return arguments | cut


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def serialised(row, rng):
    """The features in any order, and a float packed or not."""
    pieces = [record(**{name: values}) for name, values in row.items() if name != "x"]
    unpacked = field(1, field(1, field(1, b"x") + field(2, field(2, b"\x0d" + struct.pack("<f", row["x"])))))
    pieces.append(unpacked if rng.random() < 0.5 else record(x=row["x"]))
    return b"".join(pieces[i] for i in rng.permutation(len(pieces)))


def observe(result, report):
    """The records of each split, the batches and the counts. `x` and `id` together tell all rows apart."""
    splits = {
        split: [
            [value(each, name) for name in ("x", "id", "sample_weight")] for each in result.records(split)
        ]
        for split in report["splits"]
    }
    batches = itertools.islice(
        balanced_batches(result.pattern(), Equal(12), feature_spec=["user", "day"]), 30
    )
    rows = [{name: each.tolist() for name, each in features.items()} for features, _ in batches]
    return splits, rows, [report[name] for name in ("splits", "duplicates", "replaced", "units")]


def cuts_new_splits(arguments):
    return bool(arguments.keys() & {"split_ratios", "split_times", "fold"})


@pytest.mark.parametrize("derived", [False, True], ids=["stored", "derived"])
@pytest.mark.parametrize("with_ids", [False, True], ids=["content", "ids"])
@settings(max_examples=4)
@given(st.data(), st.integers(1, 9), st.sampled_from([900, 1 << 20]), st.sampled_from([2, 512]))
def test_order_files_and_serialisation_change_nothing(
    tmp_path_factory, with_ids, derived, data, files, chunk_bytes, packets
):
    arguments = data.draw(drawn_arguments(with_ids, derived))
    rng = np.random.default_rng(arguments["seed"])
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, 10_000)
        plain = without_beam(tmp_path_factory.mktemp("plain"), [record(**row) for row in ROWS], **arguments)
        shrink(patch, 10_000, packets)
        patch.setattr(tfrecords, "CHUNK_BYTES", chunk_bytes)
        records = [serialised(ROWS[i], rng) for i in rng.permutation(len(ROWS))]
        splits = {"b": records[:70], "a": records[70:]} if cuts_new_splits(arguments) else records
        mixed = without_beam(tmp_path_factory.mktemp("mixed"), splits, files, **arguments)
    assert observe(mixed, mixed.report) == observe(plain, plain.report)
    assert (plain.report["duplicates"], plain.report["replaced"]) == ((24, 38) if with_ids else (38, 0))


@pytest.mark.parametrize("derived", [False, True], ids=["stored", "derived"])
@pytest.mark.parametrize("with_ids", [False, True], ids=["content", "ids"])
@settings(max_examples=6)
@given(st.data(), st.integers(1, 5))
def test_the_order_of_rows_and_columns_changes_nothing(tmp_path_factory, with_ids, derived, data, files):
    arguments = data.draw(drawn_arguments(with_ids, derived))
    # `derive` reads "region", but no two rows differ in that alone. Copies differ in "note", which nothing reads.
    unused = [name for name in ("note", "region", "id") if name not in arguments.get("attributes", ())]
    unused = [name for name in unused if name != arguments.get("id_key")]
    excluded = data.draw(st.sets(st.sampled_from(unused))) | ({"note"} if with_ids else set())
    arguments["exclude_columns"] = sorted(excluded)
    rng = np.random.default_rng(arguments["seed"])

    table = pa.Table.from_pylist([row | {"note": i % 5} for i, row in enumerate(ROWS)])
    folder, names = tmp_path_factory.mktemp("files"), rng.permutation(table.column_names).tolist()
    for number, rows in enumerate(np.array_split(rng.permutation(len(table)), files)):
        pq.write_table(table.take(rows).select(names), folder / f"{number}.parquet")

    plain, mixed = (
        tfx_balance.balance({"train": source}, tmp_path_factory.mktemp("output"), **arguments)
        for source in (table, str(folder))
    )
    assert observe(examples_in(mixed.examples), mixed.report) == observe(
        examples_in(plain.examples), plain.report
    )


@pytest.mark.parametrize("cut", CUTS[1:], ids=lambda cut: "+".join(cut))
def test_the_number_of_tasks_changes_no_split_and_no_sample(tmp_path, request, cut):
    records = [record(**row) for row in ROWS]
    one = without_beam(tmp_path / "one", records, per_class=20, **cut)
    request.getfixturevalue("small_tasks")
    many = balance(tmp_path / "many", records, files=3, per_class=20, **cut)
    assert all(sorted(many.records(name)) == sorted(one.records(name)) for name in ("train", "eval"))


def test_folds_from_five_orders_fit_together(tmp_path):
    records, held_out = sorted_records({0: 103, 1: 12, None: 3}), []
    for i in range(5):
        order = np.random.default_rng(i).permutation(len(records))
        held_out += without_beam(tmp_path / str(i), [records[j] for j in order], fold=(i, 5)).records("eval")
    assert sorted(held_out) == sorted(records)


def test_copies_stay_in_one_split(tmp_path):
    result = without_beam(tmp_path, sorted_records({0: 500, 1: 50}) * 2, files=2, per_class=None, **RATIOS)
    assert not set(result.records()) & set(result.records("eval"))
    assert result.counts("eval") == {0: 200, 1: 20}
    assert (result.report["duplicates"], result.report["units"]) == (550, 550)


@pytest.mark.parametrize("seed", range(4))
def test_single_records_make_up_for_a_record_with_many_copies(tmp_path, seed):
    records = (
        [record(label=0, id=-1)] * 600 + sorted_records({0: 10}, 1000) * 5 + sorted_records({0: 350, 1: 10})
    )
    result = without_beam(tmp_path, records, per_class=None, seed=seed, **RATIOS)
    assert result.counts("eval") == {0: 200, 1: 2}
    assert not set(result.records()) & set(result.records("eval"))


def test_separate_duplicates_makes_each_record_a_unit(tmp_path):
    records = [record(label=0)] * 90 + [record(label=1)] * 10
    with pytest.raises(BalanceError, match=r"'eval' would be empty.* separate_duplicates=True"):
        without_beam(tmp_path, records, **RATIOS)
    result = without_beam(tmp_path, records, separate_duplicates=True, **RATIOS)
    assert (result.counts("eval"), result.report["units"]) == ({0: 18, 1: 2}, 100)


def test_the_path_of_a_file_is_no_part_of_its_content(tmp_path):
    records = [record(content=b"%d" % (i % 100), path=f"{i}.png", label="ab"[i % 2]) for i in range(300)]
    result = without_beam(tmp_path / "files", records, per_class=50, **RATIOS)
    assert not set(result.values("content")) & set(result.values("content", "eval"))
    assert (
        without_beam(tmp_path / "reversed", records[::-1], per_class=50, **RATIOS).records()
        == result.records()
    )
    assert (
        without_beam(tmp_path / "other", [each + record(size=1) for each in records]).report["duplicates"]
        == 0
    )


def is_spread(is_copy):
    """Copies follow one another about as often as in a shuffle."""
    is_copy = np.array(is_copy)
    return (
        stats.binomtest(int((is_copy[1:] & is_copy[:-1]).sum()), int(is_copy.sum()), is_copy.mean()).pvalue
        > 1e-3
    )


def test_copies_are_spread_through_a_pool_and_a_split(tmp_path):
    result = without_beam(
        tmp_path, [record(label=0, id=-1)] * 300 + sorted_records({0: 2700, 1: 2}), per_class=None
    )
    assert is_spread([number == -1 for number in result.values("id")])
    ids, y = take(balanced_input_fn(result.pattern(), Equal(2)), 3000)
    assert is_spread(ids[y == 0] == -1)
    assert not is_spread([True] * 300 + [False] * 2700)


def test_repeats_lie_apart(tmp_path):
    result = without_beam(tmp_path, sorted_records({0: 400, 1: 20}))
    rare = [value(each, "id") for each in result.records() if value(each, "label")]
    assert all(max(collections.Counter(rare[i : i + 20]).values()) == 1 for i in range(380))


def test_the_order_and_the_repeats_of_a_records_labels_are_no_part_of_its_content(tmp_path):
    lists = [["a", "b", "c"], ["c", "a", "b", "a"]]
    records = [record(id=i, label=labels) for i in range(50) for labels in lists]
    result = without_beam(tmp_path, records, multi_label=True, **RATIOS)
    assert result.report["duplicates"] == 50
    assert not set(result.values("id")) & set(result.values("id", "eval"))


def test_a_rare_class_whose_records_are_doubled_is_in_every_split(tmp_path):
    counts, ratios = {size: size for size in range(3, 10)}, {"train": 8, "eval": 1, "test": 1}
    result = without_beam(tmp_path, sorted_records(counts) * 2, split_ratios=ratios)
    assert result.counts("eval") == result.counts("test") == dict.fromkeys(counts, 2)
