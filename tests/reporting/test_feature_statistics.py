"""`class_statistics`: what TFDV sees, and what it is made to say."""

import pytest
import tensorflow as tf
import tensorflow_data_validation as tfdv
from google.protobuf import text_format
from tensorflow_data_validation import constants
from tensorflow_data_validation.statistics import stats_impl
from tensorflow_data_validation.utils import display_util
from tensorflow_metadata.proto.v0 import schema_pb2

from tests.support.records import record, sorted_records
from tests.support.reports import by_region, measured, report_on, with_label_sets, with_numbers
from tfx_balance.records import decoding
from tfx_balance.reporting import outputs
from tfx_balance.reporting import statistics as samples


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
    monkeypatch.setattr(samples, "DESCRIBED", samples.DESCRIBED._replace(records=1000, slice_records=300))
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
    assert outputs.NOT_UTF8 == constants.NON_UTF8_PLACEHOLDER
    values = feature_of(statistics.datasets[0], "label").string_stats.top_values
    assert [value.frequency for value in values] == [7, 6, 5, 4, 3, 2]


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
    assert "f0" not in tfdv.validate_statistics(statistics, schema).anomaly_info


def sequence(label, steps):
    example = tf.train.SequenceExample.FromString(record(label=label, id=len(steps)))
    for step in steps:
        example.feature_lists.feature_list["tokens"].feature.add().int64_list.value.extend(step)
    example.feature_lists.feature_list["words"].feature.add().bytes_list.value.append(label.encode())
    return example.SerializeToString()


def test_the_report_says_which_features_and_splits_were_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MOST_FEATURES", 6)
    monkeypatch.setattr(samples, "FEATURES_OF_SPLITS", 12)
    monkeypatch.setattr(samples, "FEATURES_OF_SLICES", 12)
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
    for text in ("describe 6 features and leave out 3", "A slice describes 3", "leave out 1 of the splits"):
        assert text in result.html


def test_lists_and_feature_lists_are_described_as_statistics_gen_describes_them(tmp_path):
    """TFDV promises nothing for a data frame that holds lists, so this must pass on each line of TFX."""
    records = [
        sequence("ab"[n % 2], [[n % 2 * 100 + i, i] for i in range(n)])
        + record(x=[1.5, float("nan")][: n % 3], raw=b"\xff" if n % 2 else None, large=2**62 + n)
        for n in range(30)
    ]
    result = report_on(tmp_path, records, feature_statistics=True)
    (expected,) = stats_impl.generate_statistics_in_memory(decoding.decode(records, "")).datasets
    ours, theirs = (
        {tuple(f.path.step): f for f in d.features} for d in (result.statistics().datasets[0], expected)
    )
    assert ours.keys() == theirs.keys() >= {("##SEQUENCE##",), ("##SEQUENCE##", "tokens")}
    theirs["##SEQUENCE##",].struct_stats.common_stats.ClearField("num_values_histogram")
    for path in ours.keys() - {("label",)}:
        for numbers in (each[path].num_stats for each in (ours, theirs) if each[path].HasField("num_stats")):
            # Sums of floats depend on the order of the records.
            numbers.mean, numbers.std_dev = float(f"{numbers.mean:.6g}"), 0
        assert ours[path] == theirs[path]
    assert {row["feature"] for row in result.json["differing_features"][:2]} == {"raw", "words"}
    assert not tfdv.validate_statistics(
        result.statistics(), tfdv.infer_schema(result.statistics())
    ).anomaly_info


@pytest.mark.parametrize("declared", ["", 'feature { name: "tags" type: BYTES }'])
def test_empty_lists_keep_their_type(tmp_path, declared):
    empty = tf.train.Example()
    empty.features.feature["tags"].bytes_list.SetInParent()
    empty.features.feature["sizes"].int64_list.SetInParent()
    records = [each + empty.SerializeToString() for each in sorted_records({"a": 3, "b": 2})]
    schema = text_format.Parse(declared, schema_pb2.Schema())
    statistics = report_on(tmp_path, records, schema=schema, feature_statistics=True).statistics()
    inferred = tfdv.infer_schema(statistics)
    assert [tfdv.get_feature(inferred, name).type for name in ("tags", "sizes")] == [
        schema_pb2.BYTES,
        schema_pb2.INT,
    ]
    assert feature_of(statistics.datasets[0], "tags").string_stats.common_stats.num_non_missing == 5


def test_tfdv_shows_the_findings(tmp_path):
    result = report_on(tmp_path, sorted_records({"a": 5, "b": 2, None: 1}))
    shown = display_util.get_anomalies_dataframe(result.anomalies()).iloc[0, 1]
    assert result.findings["train", "unlabelled"]["message"] in shown
