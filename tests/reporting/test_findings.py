"""Findings, report.json and the table for the terminal."""

import json
import logging
from pathlib import Path

from tensorflow_data_validation.utils import display_util

from tests.support.records import record, sorted_records
from tests.support.reports import by_region, measured, report_on, with_label_sets, with_numbers
from tfx_balance import limits
from tfx_balance.reporting import table

RELEASED = json.loads((Path(__file__).parent.parent / "fixtures/format-1/balance/report.json").read_bytes())


def rows_of(report):
    return [" ".join(line.split()) for line in table.render(report).splitlines()]


def test_sound_data_has_no_findings(tmp_path):
    splits = {"train": measured({"a": 3000, "b": 300}), "eval": measured({"a": 1000, "b": 110}, seed=1)}
    result = report_on(tmp_path, splits, per_class="min", feature_statistics=True)
    assert result.json["findings"] == []
    assert not result.anomalies("eval").anomaly_info


def test_every_finding_is_reported_stored_and_logged(tmp_path, caplog):
    train = measured({"a": 2000, "b": 500, "c": 1, "d": 100})
    held_out = [*measured({"a": 100, "b": 400, "c": 3}, seed=1), *train[:2], train[0], record(signal=1.0)]
    with caplog.at_level(logging.WARNING):
        result = report_on(
            tmp_path,
            {"train": train, "eval": held_out},
            per_class={"b": 2, "c": 100},
            feature_statistics=True,
        )
    findings = result.findings
    assert {key: finding["labels"] for key, finding in findings.items()} == {
        ("train", "many_repeats"): ["c"],
        ("train", "sample_drift"): ["b"],
        ("eval", "class_missing"): ["d"],
        ("eval", "class_too_small"): ["c"],
        ("eval", "unlabelled"): [],
        ("eval", "shares_differ"): ["a", "b", "d"],
        ("eval", "identical_records"): [],
    }
    assert "shares 3 of its records with 'train'" in findings["eval", "identical_records"]["message"]
    for (split, _), finding in findings.items():
        anomalies = result.anomalies(split)
        assert finding["title"] in [
            reason.short_description for reason in anomalies.anomaly_info["label"].reason
        ]
        assert finding["message"] in display_util.get_anomalies_dataframe(anomalies).iloc[0, 1]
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


def test_a_released_report_still_prints_and_its_fields_remain(tmp_path):
    assert rows_of(RELEASED)[:2] == ["label train before train after eval", "common 300 200 100"]
    assert rows_of(RELEASED)[-2:] == ["(unlabelled) 3 0 1", "(total) 363 800 121"]
    old = RELEASED["splits"]["train"]
    counts = dict(zip(RELEASED["classes"], old["by_class"]["natural"], strict=True))
    report = report_on(tmp_path, sorted_records({**counts, None: 3}), per_class=200).json
    new = report["splits"]["train"]
    assert report.keys() >= RELEASED.keys()
    assert new["by_class"].items() >= old["by_class"].items()
    assert all(new[key] == old[key] for key in old.keys() - {"by_class", "statistics"})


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
    assert rows_of(result.json)[:2] == ["label, region train before train after", "well, north 300 50"]


def test_bins_are_shown_as_ranges_in_their_order(tmp_path):
    result = report_on(tmp_path, with_numbers(), bins=[0, 2.5, 5, 10])
    assert rows_of(result.json)[1:5] == [
        "[0, 2.5) 20 60",
        "[2.5, 5) 0 0",
        "[5, 10] 60 60",
        "(unlabelled) 1 0",
    ]
    assert result.findings["train", "bin_empty"]["message"].endswith("these bins: [2.5, 5).")


def test_near_edges_get_the_digits_that_tell_them_apart(tmp_path):
    records = [record(label=float(1_000_000 + i % 2), id=i) for i in range(4)]
    report = report_on(tmp_path, records, bins=[1_000_000, 1_000_001, 1_000_002]).json
    assert rows_of(report)[1:3] == ["[1000000, 1000001) 2 2", "[1000001, 1000002] 2 2"]


def test_each_label_is_counted_in_each_split(tmp_path):
    ratios = {"train": 7, "eval": 2, "test": 1}
    result = report_on(tmp_path, with_label_sets()[:100], multi_label=True, split_ratios=ratios)
    assert [split["label_counts"] for split in result.json["splits"].values()] == [[49, 28], [14, 8], [7, 4]]
    assert rows_of(result.json) == ["label train eval test", "A 49 14 7", "B 28 8 4", "(total) 70 20 10"]
    assert {key: finding["labels"] for key, finding in result.findings.items()} == {
        ("eval", "class_too_small"): ["B"],
        ("test", "class_too_small"): ["A", "B"],
    }


def test_balanced_label_sets_are_also_shown_by_rarest_label(tmp_path):
    rows = rows_of(report_on(tmp_path, with_label_sets(), multi_label=True, per_class="max").json)
    assert rows[1:5] == ["A 70", "B 40", "(no label) 5", "(total) 105"]
    assert rows[6:] == [
        "rarest of label train before train after",
        "A 60 60",
        "B 40 60",
        "(no label) 5 60",
        "(total) 105 180",
    ]


def test_auto_says_when_it_wrote_fewer_than_the_largest_class(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GROWTH_FROM_RECORDS", 100)
    result = report_on(tmp_path, sorted_records({0: 1000, **dict.fromkeys(range(1, 50), 2)}))
    split = result.json["splits"]["train"]
    each = split["by_class"]["written"][0]
    assert (split["kept"], split["not_sampled"], split["pool_only"]) == (1098, 0, 1000 - each)
    assert split["written"] == 50 * each == split["kept"] - split["pool_only"] + split["repeats"]
    assert result.findings["train", "fewer_written"]["labels"] == [0]
    assert f"wrote {each} records of each" in result.html


def test_duplicates_and_units_that_previous_held(tmp_path):
    records, ratios = sorted_records({"a": 80, "b": 40}), {"train": 3, "eval": 1}
    first = report_on(tmp_path / "1", records[10:] + records[-7:], split_ratios=ratios)
    second = report_on(tmp_path / "2", records, split_ratios=ratios, previous=[first])
    facts = [[each.json[key] for key in ("duplicates", "units", "held_units")] for each in (first, second)]
    assert facts == [[7, 110, 0], [0, 120, 110]]
    assert "Duplicates: 7." in first.html
    assert "110 stayed where earlier runs put them" in second.html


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
    assert rows_of(result.json)[-1] == "The report has 194 more splits."


def test_long_labels_stay_apart_in_the_terminal(tmp_path):
    counts = {"x" * 50 + "a": 3, "x" * 50 + "b": 2, "\x1b[2J": 1}
    rows = rows_of(report_on(tmp_path, sorted_records(counts)).json)
    assert rows[1:4] == [f"{'x' * 37}... 3 3", f"{'x' * 37}... (2) 2 3", "\\x1b[2J 1 3"]
