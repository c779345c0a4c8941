"""What the report says of ids, times, rates and weights, and of the run before."""

import pytest

from tests.support.records import record, sorted_records
from tests.support.reports import report_on, with_label_sets
from tests.support.runs import FIXTURES

RATIOS = {"split_ratios": {"train": 3, "eval": 1}}


def accounted(report):
    left_out = sum(report[key] for key in ("replaced", "out_of_range", "tied_elsewhere"))
    for split in report["splits"].values():
        assert split["records"] == split["kept"] + split["not_sampled"] + split["unlabelled"]
    return sum(split["records"] for split in report["splits"].values()) + left_out


def test_a_changed_share_is_a_finding_and_an_anomaly(tmp_path):
    first = report_on(tmp_path / "1", sorted_records({0: 906, 1: 94}))
    same = report_on(tmp_path / "2", sorted_records({0: 895, 1: 105}), previous=[first])
    assert same.findings == {}
    assert same.rows[:3] == [
        "label train share written last run",
        "0 895 89.5% 895 90.6%",
        "1 105 10.5% 895 9.4%",
    ]

    more = report_on(tmp_path / "3", sorted_records({0: 831, 1: 169}), previous=[first])
    message = more.findings["train", "share_changed"]["message"]
    assert message.endswith(": 1 (from 9.4% to 16.9%), 0 (from 90.6% to 83.1%).")
    assert message in more.anomalies().anomaly_info["label"].description


def test_a_class_that_vanished_or_came_is_named(tmp_path):
    first = report_on(tmp_path / "1", sorted_records({"a": 1500, "b": 470, "old": 30}))
    second = report_on(tmp_path / "2", sorted_records({"a": 1500, "b": 475, "new": 25}), previous=[first])
    assert second.findings["train", "share_changed"]["labels"] == ["old", "new"]
    assert dict(zip(*second.json["previous"].values(), strict=True)) == {
        "a": 0.75,
        "b": 0.235,
        "old": 0.015,
        "new": 0,
    }
    assert "from 1.5% to 0%" in second.html


def test_shares_are_compared_with_an_artifact_of_format_1(tmp_path):
    result = report_on(
        tmp_path, sorted_records({"common": 100, "medium": 100}), previous=[FIXTURES / "format-1"]
    )
    assert result.findings["train", "share_changed"]["labels"] == ["medium", "common"]
    assert result.json["previous"]["shares"][:2] == [400 / 480, 60 / 480]


def test_shares_go_by_weight(tmp_path):
    def thinned(negatives, weight):
        return sorted_records({0: negatives}, w=weight) + sorted_records({1: 200}, 10**6, w=1.0)

    first = report_on(tmp_path / "1", thinned(1980, 10.0), weight_key="w")
    second = report_on(tmp_path / "2", thinned(396, 50.0), weight_key="w", previous=[first])
    split = second.json["splits"]["train"]
    assert (split["weight"], split["class_weights"]) == (20_000, [19_800, 200])
    assert second.findings == {}
    assert second.rows[2] == "1 200 1.0% 396 1.0%"
    assert "w" not in [row["feature"] for row in second.json["differing_features"]]
    third = report_on(tmp_path / "3", thinned(396, 25.0), weight_key="w", previous=[second])
    assert third.findings["train", "share_changed"]["labels"] == [1]


def test_keep_and_per_class_are_counted_apart(tmp_path):
    keep = {"train": {0: 0.1}, "eval": {0: 0.04}}
    result = report_on(tmp_path, sorted_records({0: 4000, 1: 400}), keep=keep, per_class=200, **RATIOS)
    train, held_out = result.json["splits"].values()
    assert [train[key] for key in ("records", "thinned", "not_sampled", "kept")] == [3300, 2700, 2900, 400]
    assert [held_out[key] for key in ("records", "thinned", "written")] == [1100, 960, 140]
    assert result.rows[1] == "0 3,000 90.9% 200 1,000 90.9% 40 ±16"
    assert result.findings["eval", "class_too_small"]["labels"] == [0]
    assert accounted(result.json) == 4400
    assert "right only with weights" in result.html


def test_conflicting_and_ignored_labels(tmp_path):
    records = sorted_records({"a": 60, "b": 60, "junk": 1}) + sorted_records({"b": 3})
    result = report_on(tmp_path, records, ignore_labels=["junk", "Junk"], **RATIOS)
    assert result.findings["train", "label_conflicts"]["message"].startswith("6 records")
    assert result.findings["train", "unused_ignore_labels"]["labels"] == ["Junk"]


def test_replaced_records_are_counted(tmp_path):
    records = [record(label=i % 2, id=i % 100, day=i // 100, x=i) for i in range(110)]
    first = report_on(tmp_path, records, id_key="id", time_key="day")
    assert (first.json["replaced"], accounted(first.json)) == (10, 110)
    assert "Replaced by a later record of the same id: 10." in first.html


@pytest.mark.parametrize(
    ("key", "kind"),
    [({"id_key": "id"}, "ids"), ({"group_key": "id"}, "groups"), ({"records_never_change": True}, "records")],
)
def test_units_held_new_and_gone(tmp_path, key, kind):
    def run(first_id, *previous):
        records = [record(label=i % 2, id=i, x=i) for i in range(first_id, first_id + 100)]
        return report_on(tmp_path / str(first_id), records, previous=previous, **key, **RATIOS)

    second = run(30, run(0))
    third = run(128, second)
    assert [second.json[key] for key in ("unit_kind", "units", "held_units", "gone_units")] == [
        kind,
        100,
        70,
        30,
    ]
    assert "70 were placed by earlier runs, and 30 are new" in second.html
    assert ("train", "few_returned") not in second.findings
    assert third.findings["train", "few_returned"]["message"].startswith(f"Only 2 of the 100 {kind}")


def test_row_numbers_that_shifted_are_counted_and_shrink_eval(tmp_path):
    def run(name, rows, *previous):
        records = [record(label=x % 2, id=number, x=x) for number, x in enumerate(rows)]
        return report_on(tmp_path / name, records, previous=previous, id_key="id", **RATIOS)

    first = run("first", range(400))
    corrected = run("corrected", [*range(390), *range(1000, 1020)], first).json
    assert (corrected["findings"], corrected["moved"]) == ([], 0)
    shifted = run("shifted", range(2, 400), first)
    assert 100 < shifted.json["moved"] < 200
    assert "where its ratio is" in shifted.findings["eval", "split_size"]["message"]


def test_records_that_split_times_leaves_out(tmp_path):
    # Patient 0 comes back on the last day.
    records = [record(label=day % 2, day=day, patient=day % 99) for day in range(100)]
    times = {"train": (None, 60), "eval": (70, None)}
    result = report_on(tmp_path, records, time_key="day", group_key="patient", split_times=times)
    assert [result.json["out_of_range"], result.json["tied_elsewhere"], accounted(result.json)] == [
        10,
        1,
        100,
    ]
    assert ("train", "tied_elsewhere") in result.findings
    assert "70 to 98" in result.html


@pytest.mark.parametrize(("first_day", "found"), [(50, True), (100, False)])
def test_given_splits_that_overlap_in_time(tmp_path, first_day, found):
    splits = {
        name: [record(label=i % 2, day=start + i, split=name) for i in range(100)]
        for name, start in {"train": 0, "eval": first_day}.items()
    }
    assert (("eval", "times_overlap") in report_on(tmp_path, splits, time_key="day").findings) == found


def test_labels_per_record_and_pairs(tmp_path):
    records = with_label_sets() + [record(label=["A", "B", "C"], id=-i) for i in (1, 2)]
    report = report_on(tmp_path, records, multi_label=True, **RATIOS).json
    assert report["labels_per_record"] == [5, 90, 10, 2]
    pairs = [(*pair["labels"], pair["records"], pair["share_of_rarer"]) for pair in report["label_pairs"]]
    assert pairs == [("A", "B", 12, 0.2857), ("A", "C", 2, 1), ("B", "C", 2, 1)]


def test_a_few_heavy_records_are_not_a_change(tmp_path):
    def day(heavy_label):
        return sorted_records({0: 1000, 1: 1000}, w=1.0) + sorted_records({heavy_label: 2}, 10**6, w=500.0)

    first = report_on(tmp_path / "1", day(0), weight_key="w")
    assert report_on(tmp_path / "2", day(1), weight_key="w", previous=[first]).findings == {}
