"""Findings, in the report, the anomalies and the log."""

import json
import logging

from tests.support.records import record, sorted_records
from tests.support.reports import by_region, measured, report_on
from tfx_balance import limits


def test_sound_data_has_no_findings(tmp_path):
    splits = {"train": measured({"a": 3000, "b": 300}), "eval": measured({"a": 1000, "b": 110}, seed=1)}
    result = report_on(tmp_path, splits, per_class="min")
    assert result.findings == {}
    assert not result.anomalies("eval").anomaly_info


def test_every_finding_is_reported_stored_and_logged(tmp_path, caplog):
    train = measured({"a": 2000, "b": 500, "c": 1, "d": 100})
    held_out = [*measured({"a": 100, "b": 400, "c": 3}, seed=1), *train[:2], train[0], record(signal=1.0)]
    with caplog.at_level(logging.WARNING):
        result = report_on(
            tmp_path,
            {"train": train, "eval": held_out},
            per_class={"b": 2, "c": 100},
        )
    findings = result.findings
    assert [(*key, finding["labels"]) for key, finding in findings.items()] == [
        ("eval", "identical_records", []),
        ("eval", "class_missing", ["d"]),
        ("eval", "class_too_small", ["c"]),
        ("eval", "shares_differ", ["d", "b", "a"]),
        ("train", "many_repeats", ["c"]),
        ("train", "sample_drift", ["b"]),
        ("eval", "unlabelled", []),
    ]
    assert "shares 3 of its records with 'train'" in findings["eval", "identical_records"]["message"]
    for (split, _), finding in findings.items():
        anomalies = result.anomalies(split)
        assert finding["title"] in [
            reason.short_description for reason in anomalies.anomaly_info["label"].reason
        ]
        assert finding["message"] in anomalies.anomaly_info["label"].description
        assert "\0" not in finding["advice"]
        assert finding["message"] in caplog.text


def test_advice_on_shares_fits_how_the_splits_came_about(tmp_path):
    given = {"train": measured({"a": 900, "b": 100}), "test": measured({"a": 200, "b": 200}, seed=1)}
    kept = report_on(tmp_path / "1", given, balance_splits=list(given)).findings["test", "shares_differ"]
    assert kept["message"].startswith("Before balancing")
    assert "If the splits were meant to have the same mix" in kept["advice"]

    records = [record(label=int(day < 40), day=day) for day in range(400)]
    cut = report_on(tmp_path / "2", records, split_ratios={"train": 1, "eval": 1}, time_key="day").findings
    assert not any(
        "split_ratios" in cut["eval", kind]["advice"] for kind in ("shares_differ", "class_missing")
    )


def test_empty_and_tiny_combinations_are_named(tmp_path):
    result = report_on(tmp_path, by_region(), attributes=["region"], per_class=50)
    assert {kind: finding["labels"] for (_, kind), finding in result.findings.items()} == {
        "combination_empty": [["ill", "south"]],
        "combination_tiny": [["ill", None]],
    }
    assert result.findings["train", "combination_empty"]["message"].endswith(": ('ill', 'south').")
    split = result.json["splits"]["train"]
    assert (split["by_class"]["natural"], split["by_class"]["written"]) == ([103, 427], [100, 150])
    natural = dict(zip(map(tuple, result.json["strata"]), split["by_stratum"]["natural"], strict=True))
    assert natural["well", None] == 27
    assert result.rows[:2] == ["label train share kept written", "well 427 80.6% 127 150"]
    assert result.rows[5:7] == ["label, region train kept written", "well, north 300 50 50"]


def test_auto_says_when_it_wrote_fewer_than_the_largest_class(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GROWTH_FROM_RECORDS", 100)
    result = report_on(tmp_path, sorted_records({0: 1000, **dict.fromkeys(range(1, 50), 2)}))
    split = result.json["splits"]["train"]
    each = split["by_class"]["written"][0]
    assert (split["kept"], split["not_sampled"], split["pool_only"]) == (1098, 0, 1000 - each)
    assert split["written"] == 50 * each == split["kept"] - split["pool_only"] + split["repeats"]
    assert result.findings["train", "fewer_written"]["labels"] == [0]
    assert f"wrote {each} records of each" in result.html


def test_cuts_in_time_and_the_records_past_them(tmp_path):
    # Patient 0 comes back on the last day.
    records = [record(label=day % 2, day=day, patient=day % 99) for day in range(100)]
    result = report_on(
        tmp_path, records, split_ratios={"train": 8, "eval": 2}, time_key="day", group_key="patient"
    )
    (cut,) = result.json["time_cuts"]
    assert cut == result.json["splits"]["train"]["records"] - 1
    assert [split["past_cut"] for split in result.json["splits"].values()] == [1, 0]
    assert ("train", "past_cut") in result.findings
    assert f"before {cut}" in result.html
    assert f"from {cut}" in result.html


def test_findings_and_page_stay_small_with_many_splits(tmp_path):
    names = ["train", *(f"s{i}" for i in range(199))]
    result = report_on(tmp_path, dict.fromkeys(names, sorted_records({"a": 2, "b": 1})))
    assert len(result.json["findings"]) == 10
    assert result.json["findings_left_out"] == {"class_too_small": 194, "identical_records": 194}
    assert len(result.html) < 25_000
    assert len(json.dumps(result.json)) < 600 * len(names)
    assert 0 < len(result.anomalies("s99").anomaly_info["label"].description) < 1000
    assert result.rows[-1] == "The report has 196 more splits."


def test_the_worst_class_comes_first(tmp_path):
    train = sorted_records({"a": 3000, "b": 20, "c": 5, "d": 10, "e": 200, "f": 400})
    result = report_on(
        tmp_path, {"train": train, "eval": sorted_records({"a": 50, "b": 11, "c": 49, "d": 1}, 10**6)}
    )
    assert result.findings["train", "many_repeats"]["labels"] == ["c", "d", "b"]
    assert result.findings["eval", "class_missing"]["labels"] == ["f", "e"]
    assert result.findings["eval", "class_too_small"]["message"].endswith(
        ": 'd' (±50 points, from 1 record), 'b' (±30 points, from 11 records), 'c' (±15 points, from 49 records)."
    )
