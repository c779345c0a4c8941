"""report.json, old and new, and the table for the terminal."""

import json
import subprocess
import sys

import pytest

from tests.support.records import record, sorted_records, write_tfrecords
from tests.support.reports import report_on, with_label_sets, with_numbers
from tests.support.runs import FIXTURES
from tfx_balance.reporting import page, table


def released(name):
    return json.loads((FIXTURES / name / "balance/report.json").read_bytes())


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        (
            "format-1",
            ["label train share kept written eval share margin", "common 300 83.3% 200 200 100 83.3% ±10"],
        ),
        ("format-2/labels", ["label train share eval share margin", "2 34 50.0% 11 50.0% ±30"]),
        ("format-2/classes", []),
        ("format-2/bins", []),
    ],
)
def test_a_released_report_is_still_shown(name, rows):
    report = released(name)
    printed = [" ".join(line.split()) for line in table.render(report).splitlines()]
    assert printed[: len(rows)] == rows
    html = page.render(report)
    for split in report["splits"].values():
        assert f" {split['records']:,}" in next(row for row in printed if row.startswith("(total)"))
        assert f">{split['written']:,}<" in html
    assert all(finding["title"] in html for finding in report["findings"])
    assert report == released(name)


def test_the_released_fields_remain(tmp_path):
    first, second = released("format-1"), released("format-2/classes")
    old = first["splits"]["train"]
    counts = dict(zip(first["classes"], old["by_class"]["natural"], strict=True))
    report = report_on(tmp_path, sorted_records({**counts, None: 3}), per_class=200).json
    new = report["splits"]["train"]
    assert report.keys() >= first.keys() | second.keys()
    assert new.keys() >= second["splits"]["train"].keys()
    assert new["by_class"].items() >= old["by_class"].items()
    assert all(new[key] == old[key] for key in old.keys() - {"by_class", "statistics"})


def test_the_report_imports_nothing_slow(tmp_path):
    write_tfrecords(tmp_path / "data.gz", sorted_records({"a": 50, "b": 20}))
    code = """
import sys, tfx_balance
result = tfx_balance.balance(f"{sys.argv[1]}/data.gz", f"{sys.argv[1]}/out", "label", feature_statistics=False)
slow = {"tensorflow", "tensorflow_data_validation", "apache_beam", "tfx_bsl", "scipy.stats"}
print(slow & set(sys.modules), len(result.report["differing_features"]))
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "set() 1\n"
    for path in ("class_statistics/Split-train/FeatureStats.pb", "anomalies/Split-eval/SchemaDiff.pb"):
        assert (tmp_path / "out" / path).stat().st_size


def test_a_split_that_stays_as_it_was_is_shown_once(tmp_path):
    result = report_on(tmp_path, sorted_records({"a": 30, "b": 10}), per_class=None)
    assert result.rows == ["label train share", "a 30 75.0%", "b 10 25.0%", "(total) 40"]
    assert not any(
        word in result.html.partition("<body>")[2] for word in ("balanced", ">written", "&rarr;", ">0<")
    )


def test_bins_are_shown_as_ranges_in_their_order(tmp_path):
    result = report_on(tmp_path, with_numbers(), bins=[0, 2.5, 5, 10])
    assert result.rows[1:5] == [
        "[0, 2.5) 20 25.0% 60",
        "[2.5, 5) 0 0% 0",
        "[5, 10] 60 75.0% 60",
        "(unlabelled) 1",
    ]
    assert result.findings["train", "bin_empty"]["message"].endswith("these bins: [2.5, 5).")


def test_near_edges_get_the_digits_that_tell_them_apart(tmp_path):
    records = [record(label=float(1_000_000 + i % 2), id=i) for i in range(4)]
    result = report_on(tmp_path, records, bins=[1_000_000, 1_000_001, 1_000_002])
    assert result.rows[1:3] == ["[1000000, 1000001) 2 50.0%", "[1000001, 1000002] 2 50.0%"]


def test_each_label_is_counted_in_each_split(tmp_path):
    ratios = {"train": 7, "eval": 2, "test": 1}
    result = report_on(tmp_path, with_label_sets()[:100], multi_label=True, split_ratios=ratios)
    assert [split["label_counts"] for split in result.json["splits"].values()] == [[49, 28], [14, 8], [7, 4]]
    assert result.rows[:4] == [
        "label train share eval share margin test share margin",
        "A 49 70.0% 14 70.0% ±27 7 70.0% ±36",
        "B 28 40.0% 8 40.0% ±34 4 40.0% ±43",
        "(total) 70 20 10",
    ]


def test_balanced_label_sets_are_also_shown_by_rarest_label(tmp_path):
    rows = report_on(tmp_path, with_label_sets(), multi_label=True, per_class="max").rows
    assert rows[1:4] == ["A 70 66.7%", "B 40 38.1%", "(total) 105"]
    assert rows[5:] == [
        "rarest of label train written",
        "A 60 60",
        "B 40 60",
        "(no label) 5 60",
        "(total) 105 180",
    ]


def test_long_labels_stay_apart_in_the_terminal(tmp_path):
    counts = {"x" * 50 + "a": 3, "x" * 50 + "b": 2, "\x1b[2J": 1}
    rows = report_on(tmp_path, sorted_records(counts)).rows
    assert rows[1:4] == [f"{'x' * 37}... 3 50.0% 3", f"{'x' * 37}... (2) 2 33.3% 3", "\\x1b[2J 1 16.7% 3"]


def test_duplicates_and_units_that_previous_held(tmp_path):
    records, ratios = sorted_records({"a": 80, "b": 40}), {"train": 3, "eval": 1}
    first = report_on(tmp_path / "1", records[10:] + records[-7:], split_ratios=ratios)
    second = report_on(tmp_path / "2", records + records[-7:], split_ratios=ratios, previous=[first])
    facts = [[each.json[key] for key in ("duplicates", "units", "held_units")] for each in (first, second)]
    assert facts == [[7, 110, 0], [7, 120, 110]]
    assert "Duplicates: 7." in first.html
    assert "110 were placed by earlier runs" in second.html
