"""The features that differ between strata, and the bounds on all samples."""

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon

from tests.support.records import record
from tests.support.reports import measured, report_on
from tfx_balance.planning.plan import Plan
from tfx_balance.reporting import statistics
from tfx_balance.strata import Strata


def differing(folder, records, **arguments):
    return {row["feature"]: row for row in report_on(folder, records, **arguments).json["differing_features"]}


def test_outliers_do_not_make_noise_look_telling(tmp_path):
    rows = differing(tmp_path, measured({"a": 3000, "b": 300, "c": 100}))
    assert list(rows)[-1] == "noise"
    assert rows["noise"]["mean"] < 0.05 < 0.3 < min(rows["signal"]["mean"], rows["colour"]["mean"])


def test_the_distances_are_exact_and_count_what_is_missing(tmp_path):
    def features(i, rare):
        return {
            "flag": int(rare),
            "inverse": float(not rare),
            "colour": "red" if rare else "blue",
            "absent": None if rare else 1,
            "nan": float("nan") if rare else 1.0,
            "path": f"{i}.png",
        }

    rows = differing(tmp_path, [record(label=int(i < 20), **features(i, i < 20)) for i in range(1000)])
    expected = pytest.approx(jensenshannon([1, 0], [0.02, 0.98], base=2) ** 2, abs=1e-4)
    assert {name: row["largest"] for name, row in rows.items()} == {
        **dict.fromkeys(["flag", "inverse", "absent", "nan"], expected),
        "colour": 0.98,
        "path": 0,
    }
    assert (rows["colour"]["largest_in"], rows["colour"]["measure"]) == (1, "L-infinity")


def test_keys_are_not_among_the_features_that_differ(tmp_path):
    records = [record(label=i % 2, region=i % 3, user=i // 2, day=i // 10, x=i) for i in range(600)]
    keys = {"attributes": ["region"], "group_key": "user", "time_key": "day"}
    assert list(differing(tmp_path, records, split_ratios={"train": 4, "eval": 1}, **keys)) == ["x"]


@pytest.mark.parametrize("splits", [1, 2, 1000])
@pytest.mark.parametrize("width", [3, 200, 5000, 100_000])
def test_the_work_is_bounded_at_any_width_and_number_of_splits(splits, width):
    classes, natural = list(range(100)), np.full((splits, 101), 10**6)
    plan = Plan(
        seed=0,
        strata=Strata("label", "classes", classes, classes, classes),
        splits=[f"s{i}" for i in range(splits)],
        balanced=[True] * splits,
        **dict.fromkeys(["natural", "available"], natural),
        **dict.fromkeys(["kept", "written"], np.ones_like(natural)),
        record_bytes=np.full(101, 100),
        label_totals=natural[:, :-1],
    )
    described, compared = statistics.to_describe(plan, width), statistics.to_compare(plan, width)
    assert min(splits, 4) <= len(described) <= 20_000 / min(width, 5000)
    assert sum(len(each.sliced) for each in described.values()) * statistics.slice_features(described) <= 5000
    assert sum(each.counts.sum() for each in described.values()) <= min(600_000, 500_000_000 / width)
    assert sum(each.counts.sum() for each in compared.values()) <= min(splits, 4) * 6000
