"""ClassBalancer's promises, through the real executor."""

import collections
import hashlib
import os
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2

from tests.support.components import balance, examples_at, execute, write_examples
from tests.support.records import record, sorted_records, value
from tests.support.runs import without_beam
from tests.support.sizes import shrink
from tfx_balance import BalanceError, eval_input_fn, limits
from tfx_balance.planning.plan import make_plan
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import Strata

COUNTS = {"a": 200, "b": 31, "c": 8, "d": 1}


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(
    ("per_class", "expected"),
    [
        ("auto", dict.fromkeys(COUNTS, 200)),
        ("max", dict.fromkeys(COUNTS, 200)),
        ("min", dict.fromkeys(COUNTS, 1)),
        ("median", dict.fromkeys(COUNTS, 19)),
        (np.int64(32), dict.fromkeys(COUNTS, 32)),
        ({"a": 50, "c": 20, "d": 0}, {"a": 50, "b": 31, "c": 20}),
        (None, COUNTS),
    ],
)
def test_counts_are_exact_and_repeats_even(tmp_path, per_class, expected):
    train, held_out = sorted_records(COUNTS), sorted_records({"a": 9, "b": 2}, 1000)
    result = balance(tmp_path, {"train": train, "eval": held_out}, files=3, per_class=per_class)

    assert result.counts() == expected
    times = collections.Counter(result.records())
    assert set(times) <= set(train)
    for label, total in expected.items():
        pool = [count for serialized, count in times.items() if value(serialized, "label") == label]
        assert len(pool) == min(total, COUNTS[label])
        assert max(pool) - min(pool) <= 1
    assert sorted(result.records("eval")) == sorted(held_out)

    pools = np.concatenate(
        [features["id"].numpy().ravel() for features, _ in eval_input_fn(result.pattern(), 50)]
    )
    assert sorted(pools) == sorted(value(serialized, "id") for serialized in times)
    report = result.report["splits"]["train"]
    assert (report["kept"], report["not_sampled"], report["unlabelled"]) == (len(times), 240 - len(times), 0)
    assert report["by_class"]["written"] == [expected.get(label, 0) for label in COUNTS]
    assert result.report["input_records"] == {"train": 240, "eval": 11}


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 9) | st.sampled_from([63, 64, 65, 255, 256, 257]), min_size=2, max_size=5),
    st.integers(1, 300),
    st.integers(1, 4),
    st.sampled_from([500, 3000, 1 << 20]),
)
def test_any_sizes_give_exact_counts(tmp_path_factory, counts, per_class, files, task_bytes):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, task_bytes)
        records = sorted_records(dict(enumerate(counts)))
        result = without_beam(tmp_path_factory.mktemp("sizes"), records, files=files, per_class=per_class)
    assert result.counts() == dict.fromkeys(range(len(counts)), per_class)
    assert len(set(result.records())) == sum(min(count, per_class) for count in counts)


def is_uniform(positions, size):
    return stats.chisquare(np.bincount(np.array(positions) * 20 // size, minlength=20)).pvalue > 1e-3


def test_sampling_of_sorted_input_is_uniform(tmp_path):
    result = balance(tmp_path, sorted_records({"a": 20_000, "b": 2000}), files=4, per_class="min")
    chosen = [number for number in result.values("id") if number < 20_000]
    assert is_uniform(chosen, 20_000)
    assert not is_uniform(range(0, 16_000, 8), 20_000)


def test_sampling_is_uniform_over_records_and_not_over_contents(tmp_path):
    same = record(label="a", id=-1)
    records = [same] * 6000 + sorted_records({"a": 2000}) + [record(label="b", id=-2)] * 1000
    result = balance(tmp_path, records, files=2, per_class="min")
    assert result.counts() == {"a": 1000, "b": 1000}
    assert stats.binomtest(result.records().count(same), 1000, 0.75).pvalue > 1e-3


def test_record_bytes_never_change(tmp_path):
    # A feature that is given twice, and an unknown field, would not survive parsing and serialising.
    records = [
        record(id=0) + each + b"\x78\x01" for each in sorted_records({"a": 5, "b": 2}, blob=b"\0\xff\0")
    ]
    assert set(balance(tmp_path, records).records()) == set(records)


@pytest.mark.usefixtures("small_tasks")
def test_the_seed_alone_decides_records_and_order(tmp_path):
    records = sorted_records(COUNTS)
    first, again, other = (
        balance(tmp_path / str(i), records, files=files, per_class=40, seed=seed).records()
        for i, (files, seed) in enumerate([(1, 5), (4, 5), (1, 6)])
    )
    assert first == again
    assert set(first) != set(other)


def test_the_order_of_the_split_names_does_not_matter(tmp_path):
    write_examples(tmp_path / "in", {"train": sorted_records(COUNTS), "eval": sorted_records(COUNTS, 1000)})
    orders = (["train", "eval"], ["eval", "train"])
    first, second = (execute(examples_at(tmp_path / "in", names), tmp_path / names[0]) for names in orders)
    assert (first.records(), first.records("eval")) == (second.records(), second.records("eval"))


@pytest.mark.usefixtures("small_tasks")
def test_a_split_is_ordinary_and_mixed(tmp_path):
    result = balance(tmp_path, sorted_records({"a": 600, "b": 60, "c": 6}))
    names = os.listdir(f"{result.root}/Split-train")
    assert len(names) > 5
    assert all(name.endswith(".gz") for name in names)
    assert sorted(os.listdir(result.root)) == ["Split-train", "balance"]
    labels = np.array(result.values("label"))
    assert all(len(set(window)) == 3 for window in labels.reshape(-1, 30))
    assert np.mean(labels[1:] != labels[:-1]) > 0.6

    with beam.Pipeline(FnApiRunner()) as pipeline:
        assert_that(pipeline | beam.io.ReadFromTFRecord(result.pattern()[0]), equal_to(result.records()))


def test_the_input_is_never_changed(tmp_path):
    def contents():
        return {
            p: p.is_file() and hashlib.sha256(p.read_bytes()).digest() for p in (tmp_path / "in").rglob("*")
        }

    examples = write_examples(tmp_path / "in", {"train": sorted_records(COUNTS)})
    before = contents()
    execute(examples, tmp_path / "out", feature_statistics=True)
    assert contents() == before
    os.rename(tmp_path / "in", tmp_path / "balanced_examples")
    with pytest.raises(BalanceError, match="both input and output"):
        execute(examples_at(tmp_path / "balanced_examples", ["train"]), tmp_path)


@pytest.mark.parametrize("typed", [False, True])
def test_properties_are_carried_forward(tmp_path, typed):
    examples = write_examples(tmp_path / "in", {"train": sorted_records(COUNTS)})
    if typed:
        examples.span, examples.version = 7, 2
    else:
        examples.set_int_custom_property("span", 7)
        examples.set_int_custom_property("version", 2)
    examples.set_string_custom_property("data_view_uri", "somewhere")
    examples.set_string_custom_property(
        *examples_utils.get_custom_split_patterns_key_and_property({"train": "Split-train/data*"})
    )
    outputs = execute(examples, tmp_path).outputs
    output = outputs["balanced_examples"]
    assert (output.span, output.version, outputs["class_statistics"].span, outputs["anomalies"].span) == (
        7,
        2,
        7,
        7,
    )
    custom = {name: output.get_custom_property(name) for name in output.mlmd_artifact.custom_properties}
    assert custom == {
        "span": 7,
        "version": 2,
        "data_view_uri": "somewhere",
        "payload_format": "FORMAT_TF_EXAMPLE",
        "file_format": "tfrecords_gzip",
    }


def test_several_input_artifacts_are_pooled(tmp_path):
    spans = [
        write_examples(tmp_path / str(i), {"train": sorted_records({"a": 5, "b": 1}, 10 * i)})
        for i in range(2)
    ]
    assert balance_counts(execute(spans, tmp_path / "out")) == ({"a": 10, "b": 10}, 12)


def balance_counts(result):
    return result.counts(), len(set(result.records()))


def test_empty_files_and_litter_in_the_input_change_nothing(tmp_path):
    examples = write_examples(tmp_path / "in[1]*", {"train": sorted_records({"a": 2, "b": 1})}, files=6)
    Path(examples.uri, "Split-train", ".DS_Store").write_text("litter")
    assert balance_counts(execute(examples, tmp_path / "out?")) == ({"a": 2, "b": 2}, 3)


@pytest.mark.parametrize(
    ("splits", "arguments", "message"),
    [
        (
            {"train": sorted_records(COUNTS)},
            {"balance_splits": ["test"]},
            "names 'test', but the splits are 'train'",
        ),
        ({"train": sorted_records(COUNTS), "eval": []}, {}, "Split 'eval' of the input is empty"),
        ({"train": []}, {"fold": (0, 2)}, "Split 'train' of the input is empty"),
        ({"train": sorted_records({"a": 5})}, {}, "a single class, 'a'"),
        (
            {"train": sorted_records({"a": 5}), "eval": sorted_records({"b": 5})},
            {},
            "Split 'train' has a single class",
        ),
        (
            {"train": sorted_records(COUNTS)},
            {"label_key": "Label"},
            "No record has the feature 'Label'.*'label', 'id'",
        ),
        ({"train": [b"\xff\xff not a proto"]}, {}, r"data-000\.gz holds records that are not tf\.Example"),
        (
            {"train": sorted_records(COUNTS)},
            {"per_class": {"z": 5}},
            "names 'z', but the 4 classes are 'a', 'b'",
        ),
        ({"train": sorted_records({"a": 2, "b": 2})}, {"per_class": {"a": 0, "b": 0}}, "drops every class"),
        (
            {"train": sorted_records({"a": 2, "b": 2}), "eval": sorted_records({"c": 1})},
            {"per_class": {"c": 5}},
            "records of 'c', but split 'train' has none",
        ),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, splits, arguments, message):
    with pytest.raises(BalanceError, match=message):
        balance(tmp_path, splits, **arguments)
    assert not list(tmp_path.glob("balanced_examples/*"))


def test_another_payload_format_is_refused(tmp_path):
    examples = write_examples(tmp_path / "in", {"train": sorted_records(COUNTS)})
    examples_utils.set_payload_format(examples, example_gen_pb2.FORMAT_PROTO)
    with pytest.raises(BalanceError, match="FORMAT_PROTO records"):
        execute(examples, tmp_path)


def test_balancing_twice_is_refused(tmp_path):
    once = balance(tmp_path, sorted_records(COUNTS)).outputs["balanced_examples"]
    with pytest.raises(BalanceError, match="already balanced"):
        execute(once, tmp_path / "twice", split_ratios={"train": 1, "eval": 1})


def test_auto_bounds_the_records_of_a_long_tail_and_keeps_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GROWTH_FROM_RECORDS", 1000)
    counts = {0: 900, **dict.fromkeys(range(1, 51), 2)}
    result = without_beam(tmp_path, sorted_records(counts))
    (each,) = set(result.counts().values())
    assert 19.8 * 1000 < each * len(counts) == len(result.records()) <= 20 * 1000
    assert sum(len(y) for _, y in eval_input_fn(result.pattern(), 500)) == 1000
    assert result.report["splits"]["train"]["by_class"]["kept"] == list(counts.values())


def test_auto_bounds_the_bytes_where_a_rare_class_has_large_records(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GROWTH_FROM_BYTES", 10**6)
    records = sorted_records({0: 2000}) + sorted_records({1: 4}, 2000, blob=bytes(20_000))
    result = without_beam(tmp_path, records)
    assert len(set(result.counts().values())) == 1
    assert 19 < sum(map(len, result.records())) / sum(map(len, records)) < 20.5


@pytest.mark.parametrize(
    ("natural", "record_bytes", "each"),
    [
        ([150_000, *[1000] * 49], [100] * 50, 79_600),
        ([10_000, *[1] * 99], [100] * 100, 10_000),
        ([10_000, 20], [80, 100_000], 1341),
        ([10**9, 10**6], [1000, 1000], 10**9),
    ],
)
def test_auto_at_the_real_limits(natural, record_bytes, each):
    classes = list(range(len(natural)))
    strata = Strata("label", "classes", classes, classes, classes)
    # The last column counts the records without a label.
    counts, sizes = np.array([[*natural, 0]]), np.array([[*record_bytes, 0]])
    plan = make_plan(Settings("label"), strata, ["train"], counts, counts * sizes, counts[:, :-1])
    assert (plan.kept[0, :-1].tolist(), set(plan.written[0, :-1])) == (natural, {each})
