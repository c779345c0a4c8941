"""`class_statistics`: what TFDV sees, and what it is made to say."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import tensorflow_data_validation as tfdv
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_data_validation import constants
from tensorflow_data_validation.statistics import stats_impl
from tensorflow_data_validation.utils import display_util
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from tests.support.records import record, sorted_records, write_tfrecords
from tests.support.reports import by_region, measured, report_on, with_label_sets, with_numbers
from tfx_balance.planning.plan import Plan
from tfx_balance.planning.settings import Settings
from tfx_balance.records import decoding
from tfx_balance.records.values import Seen
from tfx_balance.reporting import class_statistics, histograms, samples
from tfx_balance.reporting.descriptions import Describer
from tfx_balance.reporting.distances import distances
from tfx_balance.strata import Strata


def feature_of(dataset, name):
    return next(feature for feature in dataset.features if feature.path.step == [name])


def sizes_of(statistics):
    return {dataset.name: dataset.num_examples for dataset in statistics.datasets}


def class_counts(statistics, name="class_counts"):
    (counts,) = (
        each for each in feature_of(statistics.datasets[0], "label").custom_stats if each.name == name
    )
    return {bucket.label: bucket.sample_count for bucket in counts.rank_histogram.buckets}


def test_samples_are_bounded_natural_and_scaled_to_exact_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "ALL_RECORDS", 1000)
    monkeypatch.setattr(samples, "SLICE_RECORDS", 300)
    counts = {"a": 9000, "b": 999, "rare": 1}
    result, again = (
        report_on(tmp_path / name, measured(counts), per_class=5, feature_statistics=True) for name in "12"
    )
    statistics = result.statistics()
    assert statistics == again.statistics()
    sizes = sizes_of(statistics)
    assert sizes == {"All Examples": 10_000, "label_a": 9000, "label_b": 999, "label_rare": 1}
    assert class_counts(statistics) == counts
    signals = [feature_of(dataset, "signal").num_stats for dataset in statistics.datasets]
    assert [signal.mean for signal in signals[:3]] == pytest.approx([0.1, 0, 1], abs=0.02)
    assert [signal.common_stats.num_non_missing for signal in signals] == list(sizes.values())
    assert result.json["splits"]["train"]["statistics"] == {
        "all_examples": 1000,
        "features": 4,
        "features_left_out": 0,
        "slice_features": 4,
        "slices": [
            {"label": "a", "records": 300},
            {"label": "b", "records": 300},
            {"label": "rare", "records": 1},
        ],
    }

    schema = tfdv.infer_schema(statistics)
    assert list(tfdv.get_domain(schema, "label").value) == ["a", "b", "rare"]
    assert not tfdv.validate_statistics(statistics, schema).anomaly_info
    for dataset in statistics.datasets:
        assert "facets-overview" in display_util.get_statistics_html(
            tfdv.get_slice_stats(statistics, dataset.name)
        )


def test_slices_are_capped_at_the_largest_and_smallest_classes(tmp_path):
    counts = {c: 2 + c for c in range(60)}
    statistics = report_on(tmp_path, sorted_records(counts), feature_statistics=True).statistics()
    assert [dataset.name for dataset in statistics.datasets[1:]] == [
        f"label_{c}" for c in (*range(25), *range(35, 60))
    ]
    assert class_counts(statistics) == {str(c): count for c, count in counts.items()}


def test_without_feature_statistics_only_counts_remain(tmp_path):
    result = report_on(tmp_path, sorted_records({"a": 5, "b": 2, None: 1}), feature_statistics=False)
    statistics = result.statistics()
    assert [(d.name, d.num_examples, len(d.features)) for d in statistics.datasets] == [
        ("All Examples", 8, 1)
    ]
    assert class_counts(statistics) == {"a": 5, "b": 2}
    assert tfdv.infer_schema(statistics).feature[0].type == schema_pb2.BYTES
    assert result.json["splits"]["train"]["statistics"] is None


def test_outliers_do_not_make_noise_look_telling(tmp_path):
    report = report_on(tmp_path, measured({"a": 3000, "b": 300, "c": 100}), feature_statistics=True).json
    means = {row["feature"]: row["mean"] for row in report["differing_features"]}
    assert list(means)[-1] == "noise"
    assert means["noise"] < 0.05 < 0.3 < min(means["signal"], means["colour"])


def test_without_feature_statistics_tensorflow_is_not_imported(tmp_path):
    write_tfrecords(tmp_path / "data.gz", sorted_records({"a": 5, "b": 2}))
    code = """
import sys
from tfx_balance import engine
from tfx_balance.inputs.tfrecord_files import parts
from tfx_balance.planning.settings import Settings
from tfx_balance.writing.runners import LocalRunner

outputs = engine.Outputs(*(f"{sys.argv[1]}/{name}" for name in engine.Outputs._fields))
splits = {"train": parts([f"{sys.argv[1]}/data.gz"])}
engine.run(Settings("label", feature_statistics=False), splits, outputs, LocalRunner())
print({"tensorflow", "tensorflow_data_validation", "apache_beam"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "set()\n"
    assert (tmp_path / "class_statistics/Split-train/FeatureStats.pb").stat().st_size


def test_slices_by_attribute(tmp_path):
    result = report_on(tmp_path, by_region(), attributes=["region"], feature_statistics=True)
    assert sizes_of(result.statistics()) == {
        "All Examples": 530,
        "label_ill_region_north": 100,
        "label_ill_region_(missing)": 3,
        "label_well_region_north": 300,
        "label_well_region_south": 100,
        "label_well_region_(missing)": 27,
    }
    assert class_counts(result.statistics()) == {"well": 427, "ill": 103}
    assert class_counts(result.statistics(), "stratum_counts")["well, south"] == 100
    assert [row["feature"] for row in result.json["differing_features"]] == ["id"]


def test_slices_by_bin(tmp_path):
    statistics = report_on(
        tmp_path, with_numbers(), bins=[0, 2.5, 5, 10], feature_statistics=True
    ).statistics()
    assert sizes_of(statistics) == {"All Examples": 81, "label_[0, 2.5)": 20, "label_[5, 10]": 60}
    assert class_counts(statistics) == {"[5, 10]": 60, "[0, 2.5)": 20}


@pytest.mark.parametrize("feature_statistics", [False, True])
def test_each_of_many_labels_is_counted(tmp_path, feature_statistics):
    result = report_on(tmp_path, with_label_sets(), multi_label=True, feature_statistics=feature_statistics)
    statistics = result.statistics()
    assert class_counts(statistics) == {"A": 70, "B": 40}
    assert class_counts(statistics, "stratum_counts") == {"A": 60, "B": 40, "(no label)": 5}
    common = feature_of(statistics.datasets[0], "label").string_stats.common_stats
    assert (common.num_non_missing, common.tot_num_values, common.max_num_values) == (100, 110, 2)
    slices = {"label_rarest_A": 60, "label_rarest_B": 40, "label_none": 5} if feature_statistics else {}
    assert sizes_of(statistics) == {"All Examples": 105, **slices}


def test_labels_that_display_alike_stay_apart(tmp_path):
    counts = {"a\n": 2, "a\\n": 3, "a\\n (2)": 4, b"\x80": 5, "\x80": 6, "\\x80": 7}
    statistics = report_on(tmp_path, sorted_records(counts), feature_statistics=True).statistics()
    assert sorted(class_counts(statistics).values()) == sorted(counts.values())
    assert sorted(sizes_of(statistics).values()) == [*sorted(counts.values()), 27]
    assert class_statistics.NOT_UTF8 == constants.NON_UTF8_PLACEHOLDER
    values = feature_of(statistics.datasets[0], "label").string_stats.top_values
    assert [value.frequency for value in values] == [7, 6, 5, 4, 3, 2]


def test_a_nul_in_a_name_reaches_the_statistics():
    batch = pa.RecordBatch.from_pydict(
        {name: pa.array([[1], [2]], pa.large_list(pa.int64())) for name in ("a\0b", "a\0c")}
    )
    described = Describer(None, 10).describe(batch)
    assert [feature.path.step for feature in described.dataset.features] == [["a\0b"], ["a\0c"]]
    assert [d.feature for d in distances(described.distributions, described.distributions)] == [
        "a\0b",
        "a\0c",
    ]


DOMAINS = {
    "INT": [
        "int_domain { is_categorical: true }",
        "int_domain { min: 0 max: 1 }",
        "bool_domain {}",
        "time_domain { integer_format: UNIX_DAYS }",
        "time_of_day_domain { integer_format: PACKED_64_NANOS }",
        'natural_language_domain { vocabulary: "words" coverage { min_coverage: 0.5 } }',
        'domain: "ints"',
    ],
    "FLOAT": [
        "float_domain { is_categorical: true }",
        "float_domain { is_embedding: true disallow_nan: true }",
        "bool_domain {}",
        'domain: "floats"',
    ],
    "BYTES": [
        'string_domain { value: "0" }',
        "string_domain { is_categorical: CATEGORICAL_NO }",
        "string_domain { is_categorical: CATEGORICAL_YES }",
        'bool_domain { true_value: "1" }',
        'time_domain { string_format: "%Y" }',
        *(
            f"{f.name} {{}}"
            for f in schema_pb2.Feature.DESCRIPTOR.oneofs_by_name["domain_info"].fields
            if f.message_type
        ),
        'domain: "strings"',
        "deprecated: true",
        "lifecycle_stage: DISABLED",
    ],
}

OTHER_KINDS = """
string_domain { name: "strings" value: "0" }
int_domain { name: "ints" is_categorical: true }
float_domain { name: "floats" is_categorical: true }
feature { name: "label" type: BYTES }
feature { name: "absent" type: FLOAT float_domain { is_categorical: true } }
feature { name: "i" type: INT } feature { name: "j" type: INT } feature { name: "v" type: FLOAT }
sparse_feature { name: "sparse" index_feature { name: "i" } index_feature { name: "j" } value_feature { name: "v" } }
weighted_feature { name: "weighted" feature { step: "i" } weight_feature { step: "v" } }
"""


def test_every_kind_of_feature_and_domain(tmp_path):
    kinds = [(kind, domain) for kind, domains in DOMAINS.items() for domain in domains]
    declared = "".join(
        f'feature {{ name: "f{n}" type: {kind} {domain} }}' for n, (kind, domain) in enumerate(kinds)
    )
    schema = text_format.Parse(OTHER_KINDS + declared, schema_pb2.Schema())
    as_kind = {"INT": int, "FLOAT": float, "BYTES": str}
    records = [
        record(
            label="ab"[i % 2],
            id=i,
            i=[0, 1],
            j=[1, 0],
            v=[0.5, 1.5],
            **{f"f{n}": as_kind[kind](i % 2) for n, (kind, _) in enumerate(kinds)},
        )
        for i in range(20)
    ]
    result = report_on(tmp_path, records, schema=schema, per_class=5, feature_statistics=True)
    statistics = result.statistics()
    assert [len(dataset.features) for dataset in statistics.datasets] == [len(kinds) + 5] * 3

    # What StatisticsGen would make of the same schema.
    options = tfdv.StatsOptions(
        schema=schema_pb2.Schema(feature=schema.feature), vocab_paths={}, use_sketch_based_topk_uniques=True
    )
    for feature in options.schema.feature:
        if feature.HasField("natural_language_domain"):
            feature.natural_language_domain.Clear()
    (expected,) = stats_impl.generate_statistics_in_memory(decoding.decode(records, ""), options).datasets
    for feature in expected.features:
        ours = feature_of(statistics.datasets[0], feature.path.step[0])
        assert (ours.type, ours.WhichOneof("stats")) == (feature.type, feature.WhichOneof("stats"))
    categorical_float = f"f{kinds.index(('FLOAT', DOMAINS['FLOAT'][0]))}"
    assert feature_of(statistics.datasets[0], categorical_float).string_stats.unique == 2
    assert result.json["differing_features"][0]["mean"] == 0.5
    assert "f0" not in tfdv.validate_statistics(statistics, schema).anomaly_info


def sequence(label, steps):
    example = tf.train.SequenceExample.FromString(record(label=label, id=len(steps)))
    for step in steps:
        example.feature_lists.feature_list["tokens"].feature.add().int64_list.value.extend(step)
    example.feature_lists.feature_list["words"].feature.add().bytes_list.value.append(label.encode())
    return example.SerializeToString()


def test_feature_lists_are_described_as_tfdv_describes_them(tmp_path):
    records = [sequence("ab"[n % 2], [[n % 2 * 100 + i, i] for i in range(n)]) for n in range(30)]
    result = report_on(tmp_path, records, feature_statistics=True)
    (expected,) = stats_impl.generate_statistics_in_memory(decoding.decode(records, "")).datasets
    ours, theirs = (
        next(f.num_stats for f in dataset.features if f.path.step == ["##SEQUENCE##", "tokens"])
        for dataset in (result.statistics().datasets[0], expected)
    )
    assert (ours.mean, ours.max) == pytest.approx((theirs.mean, theirs.max))
    lengths = ours.common_stats.num_values_histogram.buckets
    assert (lengths[0].low_value, lengths[-1].high_value) == (2, 58)
    for stats in (ours, theirs):
        stats.common_stats.ClearField("num_values_histogram")
    assert ours.common_stats == theirs.common_stats
    assert result.json["differing_features"][0]["feature"] == "##SEQUENCE##.words"
    assert not tfdv.validate_statistics(
        result.statistics(), tfdv.infer_schema(result.statistics())
    ).anomaly_info


@given(st.lists(st.floats(width=32, allow_nan=False) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=60))
def test_each_bucket_counts_the_numbers_in_it(numbers):
    stats = statistics_pb2.NumericStatistics()
    histograms.add_histograms(stats, np.sort(numbers), 0)
    equal_widths, quantiles = (histogram.buckets for histogram in stats.histograms)
    assert len(quantiles) == 10
    for buckets in (equal_widths, quantiles):
        for high in {bucket.high_value for bucket in buckets}:
            counted = sum(bucket.sample_count for bucket in buckets if bucket.high_value <= high)
            assert counted == pytest.approx(sum(number <= high for number in numbers))
        assert (buckets[0].low_value, buckets[-1].high_value) == (min(numbers), max(numbers))


def test_histograms_and_distances_agree_with_tfdv():
    rng = np.random.default_rng(0)
    batches = [
        decoding.decode(
            [record(x=rng.uniform(low, 10), c=str(rng.integers(low, 10))) for _ in range(3000)], ""
        )
        for low in (0, 3)
    ]
    whole, part = (Describer(None, 10).describe(batch) for batch in batches)
    expected = stats_impl.generate_statistics_in_memory(batches[0])
    ours, theirs = (feature_of(dataset, "x").num_stats for dataset in (whole.dataset, expected.datasets[0]))
    assert ours.median == pytest.approx(theirs.median, abs=0.1)
    for a, b in zip(ours.histograms, theirs.histograms, strict=True):
        assert a.type == b.type
        assert [x.high_value for x in a.buckets] == pytest.approx([x.high_value for x in b.buckets], abs=0.1)
        assert [x.sample_count for x in a.buckets] == pytest.approx(
            [x.sample_count for x in b.buckets], abs=30
        )

    schema = tfdv.infer_schema(expected)
    tfdv.get_feature(schema, "c").drift_comparator.infinity_norm.threshold = 1
    tfdv.get_feature(schema, "x").drift_comparator.jensen_shannon_divergence.threshold = 1
    drift = tfdv.validate_statistics(
        stats_impl.generate_statistics_in_memory(batches[1]), schema, previous_statistics=expected
    ).drift_skew_info
    assert {d.feature: d.value for d in distances(part.distributions, whole.distributions)} == pytest.approx(
        {info.path.step[0]: info.drift_measurements[0].value for info in drift}, abs=0.02
    )


def test_the_report_says_which_features_and_splits_were_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MOST_FEATURES", 6)
    monkeypatch.setattr(samples, "MOST_DESCRIPTIONS", 12)
    records = [
        record(label=i % 2, a_seldom=i if i < 3 else None, **{f"f{n}": i for n in range(7)})
        for i in range(20)
    ]
    result = report_on(tmp_path, dict.fromkeys(["a", "b", "train"], records), feature_statistics=True)
    described = [[feature.path.step[0] for feature in d.features] for d in result.statistics().datasets]
    assert described == [["f0", "f1", "f2", "f3", "f4", "label"], *[["f0", "f1", "label"]] * 2]
    sampled = {name: split["statistics"] for name, split in result.json["splits"].items()}
    assert [sampled["a"][key] for key in ("features", "features_left_out", "slice_features")] == [6, 3, 3]
    assert sampled["b"] is None
    assert class_counts(result.statistics("b")) == {"0": 10, "1": 10}
    for text in ("describe 6 features and leave out 3", "A slice describes 3", "has no feature statistics"):
        assert text in result.html


@pytest.mark.parametrize("splits", [1, 2, 1000])
@pytest.mark.parametrize("width", [3, 200, 5000, 100_000])
def test_the_work_is_bounded_at_any_width_and_number_of_splits(splits, width):
    classes = list(range(100))
    natural = np.full((splits, 101), 10**6)
    names = [f"s{i}" for i in range(splits)]
    strata = Strata("label", "classes", classes, classes, classes)
    plan = Plan(
        0, strata, names, [False] * splits, natural, natural, natural, np.full(101, 100), natural[:, :-1]
    )
    features = dict.fromkeys(map(str, range(width)), Seen("int64", 1, 1, 1))
    chosen = samples.choose(plan, features, Settings("label"))
    described = min(width, samples.MOST_FEATURES)
    assert samples.MOST_FEATURES >= 5000
    assert min(splits, 4) <= len(chosen) <= samples.MOST_DESCRIPTIONS / described
    assert (
        sum(len(each.slices) * min(each.slice_features, width) for each in chosen)
        <= samples.MOST_DESCRIPTIONS
    )
    assert samples.wanted(plan, features, Settings("label")).sum() <= min(600_000, 500_000_000 / width)
    assert not samples.wanted(plan, features, Settings("label", feature_statistics=False)).any()


@pytest.mark.parametrize(("rare", "usual"), [(0.0, 1.0), (1.0, 0.0)])
def test_a_rare_value_of_a_flag_sets_a_class_apart(rare, usual):
    whole = {("flag",): np.sort([rare] * 2 + [usual] * 98)}
    assert distances({("flag",): np.full(2, rare)}, whole)[0].value > 0.9
    assert distances({("flag",): np.full(98, usual)}, whole)[0].value < 0.02
