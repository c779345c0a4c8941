"""`class_statistics` and `anomalies`."""

import logging

import numpy as np
import pytest
import tensorflow_data_validation as tfdv
from tensorflow_data_validation.utils import anomalies_util, display_util
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx.components.statistics_gen import stats_artifact_utils

from tests.support import balance, record, sorted_records
from tfx_balance.planning import samples


def statistics_of(result, split="train"):
    return stats_artifact_utils.load_statistics(result.outputs["class_statistics"], split).proto()


def feature_of(dataset, name):
    return next(feature for feature in dataset.features if feature.path.step == [name])


def class_counts(statistics):
    (counts,) = feature_of(statistics.datasets[0], "label").custom_stats
    return {bucket.label: bucket.sample_count for bucket in counts.rank_histogram.buckets}


def measured(counts, seed=0):
    """`signal` is the class's number, `noise` has wild outliers, and `colour` follows the class."""
    rng = np.random.default_rng(seed)
    return [
        record(
            label=label,
            signal=rng.normal(c, 0.1),
            noise=float(rng.standard_cauchy()),
            colour="red" if c else "blue",
        )
        for c, (label, count) in enumerate(counts.items())
        for _ in range(count)
    ]


def findings_of(result):
    return {(finding["split"], finding["kind"]): finding for finding in result.report["findings"]}


def test_samples_are_bounded_natural_and_scaled_to_exact_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "ALL_RECORDS", 1000)
    monkeypatch.setattr(samples, "CLASS_RECORDS", 300)
    counts = {"a": 9000, "b": 999, "rare": 1}
    result, again = (
        balance(tmp_path / name, measured(counts), per_class=5, feature_statistics=True) for name in "12"
    )
    statistics = statistics_of(result)
    assert statistics == statistics_of(again)
    sizes = {dataset.name: dataset.num_examples for dataset in statistics.datasets}
    assert sizes == {"All Examples": 10_000, "label_a": 9000, "label_b": 999, "label_rare": 1}
    assert class_counts(statistics) == counts
    signals = [feature_of(dataset, "signal").num_stats for dataset in statistics.datasets]
    assert [signal.mean for signal in signals[:3]] == pytest.approx([0.1, 0, 1], abs=0.02)
    assert [signal.common_stats.num_non_missing for signal in signals] == list(sizes.values())
    assert result.report["splits"]["train"]["statistics"] == {
        "all_examples": 1000,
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
    statistics = statistics_of(balance(tmp_path, sorted_records(counts), feature_statistics=True))
    assert [dataset.name for dataset in statistics.datasets[1:]] == [
        f"label_{c}" for c in (*range(25), *range(35, 60))
    ]
    assert class_counts(statistics) == {str(c): count for c, count in counts.items()}


def test_without_feature_statistics_only_counts_remain(tmp_path):
    result = balance(tmp_path, sorted_records({"a": 5, "b": 2, None: 1}), feature_statistics=False)
    statistics = statistics_of(result)
    assert [(d.name, d.num_examples, len(d.features)) for d in statistics.datasets] == [
        ("All Examples", 8, 1)
    ]
    assert class_counts(statistics) == {"a": 5, "b": 2}
    assert tfdv.infer_schema(statistics).feature[0].type == schema_pb2.BYTES
    assert result.report["splits"]["train"]["statistics"] is None


def test_outliers_do_not_make_noise_look_telling(tmp_path):
    report = balance(tmp_path, measured({"a": 3000, "b": 300, "c": 100}), feature_statistics=True).report
    means = {row["feature"]: row["mean"] for row in report["differing_features"]}
    assert list(means)[-1] == "noise"
    assert means["noise"] < 0.05 < 0.3 < min(means["signal"], means["colour"])


def test_sound_data_has_no_findings(tmp_path):
    splits = {"train": measured({"a": 3000, "b": 300}), "eval": measured({"a": 1000, "b": 110}, seed=1)}
    result = balance(tmp_path, splits, per_class="min", feature_statistics=True)
    assert result.report["findings"] == []
    assert not anomalies_util.load_anomalies_binary(
        f"{result.outputs['anomalies'].uri}/Split-eval/SchemaDiff.pb"
    ).anomaly_info


def test_every_finding_is_reported_stored_and_logged(tmp_path, caplog):
    train = measured({"a": 2000, "b": 500, "c": 1, "d": 100})
    held_out = [*measured({"a": 100, "b": 400, "c": 3}, seed=1), *train[:2], train[0], record(signal=1.0)]
    with caplog.at_level(logging.WARNING):
        result = balance(
            tmp_path,
            {"train": train, "eval": held_out},
            per_class={"b": 2, "c": 100},
            feature_statistics=True,
        )
    findings = findings_of(result)
    assert {key: finding["labels"] for key, finding in findings.items()} == {
        ("train", "many_repeats"): ["c"],
        ("train", "sample_drift"): ["b"],
        ("eval", "class_missing"): ["d"],
        ("eval", "class_too_small"): ["c"],
        ("eval", "unlabelled"): [],
        ("eval", "shares_differ"): ["a", "b", "d"],
        ("eval", "identical_records"): [],
    }
    assert (
        "shares 3 of its records, byte for byte, with 'train'"
        in findings["eval", "identical_records"]["message"]
    )
    for (split, _), finding in findings.items():
        anomalies = anomalies_util.load_anomalies_binary(
            f"{result.outputs['anomalies'].uri}/Split-{split}/SchemaDiff.pb"
        )
        assert finding["title"] in [
            reason.short_description for reason in anomalies.anomaly_info["label"].reason
        ]
        assert finding["message"] in display_util.get_anomalies_dataframe(anomalies).iloc[0, 1]
        assert finding["message"] in caplog.text
