"""Columns that can leak, and the list of what a run could and could not check."""

import numpy as np
import pandas as pd
import pytest

from tfx_balance import balance, split_table
from tfx_balance.reporting import page

ROWS = 3_000


def ordinary(seed=0):
    """The label depends on a measurement, on an age and on a category with many values."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"size": rng.normal(size=ROWS), "age": rng.integers(0, 90, ROWS), "town": rng.integers(0, 80, ROWS)}
    )
    risk = frame["size"] + frame.age / 10 + rng.normal(size=80)[frame.town] / 2 + rng.normal(size=ROWS)
    return frame.assign(town="t" + frame.town.astype(str), ill=(risk > 8.5).astype(int))


def with_lesions(frame):
    """About two records for each lesion, all with its label."""
    rng = np.random.default_rng(1)
    lesions = rng.permutation(ROWS)[frame.groupby("ill").cumcount() // 2 * 2 % (ROWS - 1) + frame.ill]
    return frame.assign(lesion=[f"L{number}" for number in lesions])


def suspected(report):
    kinds = ("unnamed_group", "label_given_away")
    return {each["kind"]: each["message"] for each in report["findings"] if each["kind"] in kinds}


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_features_are_not_suspected(seed):
    assert suspected(split_table(ordinary(seed), "ill").report) == {}


def test_copies_make_no_column_a_group():
    assert suspected(split_table(pd.concat([ordinary()] * 3), "ill").report) == {}


def test_a_group_that_nobody_named_is_found_and_costs_no_blessing(tmp_path):
    frame = with_lesions(ordinary())
    report = balance(frame, tmp_path / "out", "ill").report
    assert suspected(report) == {
        "unnamed_group": "Records that share a value of 'lesion' also tend to share their label."
    }
    assert all(split["blessed"] for split in report["splits"].values())
    assert suspected(split_table(frame, "ill").report) == suspected(report)
    assert suspected(split_table(frame, "ill", group_key="lesion").report) == {}


@pytest.mark.parametrize(
    ("column", "way"),
    [
        (lambda frame: frame.ill.map({0: "sent home", 1: "treated"}), "by its values"),
        (lambda frame: frame.ill * 100 + frame["size"], "by its values"),
        (
            lambda frame: frame["size"].where((frame.ill == 1) & (frame.index % 4 > 0)),
            "by having a value or not",
        ),
        (lambda frame: frame["size"].where(frame.ill == 0), "by having a value or not"),
    ],
)
def test_a_feature_that_gives_the_label_away_is_found(tmp_path, column, way):
    frame = ordinary().assign(bill=column)
    expected = {"label_given_away": f"One feature alone tells the label: 'bill', {way}."}
    assert suspected(split_table(frame, "ill").report) == expected
    assert suspected(balance(frame, tmp_path / "out", "ill").report) == expected


def test_a_copy_of_the_label_is_found_in_a_small_table():
    frame = pd.DataFrame({"size": np.random.default_rng(0).random(60), "y": np.arange(60) % 2})
    assert "'copy'" in suspected(split_table(frame.assign(copy=frame.y), "y").report)["label_given_away"]


def test_a_mark_of_a_very_rare_class_is_found_in_a_large_table():
    rng = np.random.default_rng(0)
    fraud = np.arange(200_000) % 4_000 == 0
    frame = pd.DataFrame(
        {"amount": rng.random(len(fraud)), "refund": np.where(fraud, 1.0, np.nan), "y": fraud}
    )
    assert "'refund'" in suspected(split_table(frame, "y").report)["label_given_away"]


def test_the_report_says_what_it_could_not_check():
    frame = with_lesions(ordinary()).assign(
        row=np.random.default_rng(2).permutation(ROWS), day=np.arange(ROWS)
    )
    report = split_table(frame.drop(columns="day"), "ill").report
    assert [text.split(":")[0] for text in report["not_checked"]] == ["Copies", "Groups", "Time"]
    assert "its own value of 'row'" in report["not_checked"][0]
    assert "These could not be checked" in page.render(report)

    report = split_table(frame, "ill", id_key="row", group_key="lesion", time_key="day").report
    assert report["not_checked"] == []
    assert {"groups in two splits", "the order of the splits in time"} < set(report["checked"])


def test_the_page_dates_unix_times_and_parts_its_sentences():
    frame = ordinary().assign(
        at=1_767_225_600 + 60 * np.arange(ROWS), ill=lambda f: f.ill + (f.index == 0) * 2
    )
    html = page.render(
        split_table(frame.assign(ill=frame.ill + frame.index % 2 * 3), "ill", time_key="at").report
    )
    assert "before 1767369600 (2026-01-02 16:00:00 UTC)" in html
    assert "It cannot be measured" in html
    assert ".It cannot" not in html
    assert html.index("The splits were cut from") < html.index("<table")


def test_classes_are_shown_with_the_names_that_the_table_has_for_them():
    report = split_table(ordinary(), "ill").report | {"class_names": ["well", "<ill>"]}
    assert "1 &lt;ill&gt;" in page.render(report)
