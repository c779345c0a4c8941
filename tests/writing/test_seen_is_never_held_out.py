"""The ways in which a record that a model was trained on could come to be scored, each of which is closed."""

import datetime
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support.records import record
from tests.support.runs import without_beam
from tfx_balance import BalanceError, ClassSummary, balance, eval_batches, split_table

DAY = datetime.timedelta(days=1)
AS_THEY_ARE = {"per_class": None, "balance_splits": []}


def payments(days, each=20):
    number = np.array([day * each + i for day in days for i in range(each)])
    return pd.DataFrame({"id": number, "x": number * 7, "day": number // each, "label": number % 2})


def run(folder, data, previous=None, **arguments):
    """The result, which can be `previous`, and the tables of its splits."""
    arguments |= {"previous": previous, **AS_THEY_ARE}
    label = arguments.pop("label_key", "label")
    return balance(data, folder, label, **arguments), split_table(data, label, **arguments)


@pytest.mark.parametrize("keys", [{"id_key": "id"}, {"records_never_change": True}])
def test_eval_is_the_latest_records_on_every_day(tmp_path, keys):
    last = None
    for today in range(10, 14):
        last, parts = run(
            tmp_path / str(today), payments(range(today - 10, today)), last, time_key="day", **keys
        )
        assert sorted(set(parts["eval"]["day"])) == [today - 2, today - 1]
        assert (len(parts["train"]), parts.report["moved"]) == (160, 20 * (today > 10))


def test_older_records_that_are_added_do_not_take_the_cut_back(tmp_path):
    first, _ = run(tmp_path / "1", payments(range(20, 30)), time_key="day")
    _, parts = run(tmp_path / "2", payments(range(30)), first, time_key="day")
    assert (len(parts["train"]), sorted(set(parts["eval"]["day"]))) == (560, [28, 29])


def test_a_trained_record_whose_time_is_corrected_into_eval_is_left_out(tmp_path):
    data = payments(range(10))
    first, _ = run(tmp_path / "1", data, time_key="day", id_key="id")
    data.loc[0, "day"] = 9
    _, parts = run(tmp_path / "2", data, first, time_key="day", id_key="id")
    assert (len(parts["train"]), len(parts["eval"]), parts.report["tied_elsewhere"]) == (159, 40, 1)


@pytest.mark.parametrize("as_dates", [False, True])
@pytest.mark.parametrize(
    "bounds", [(-3 * DAY, -2 * DAY), ("-3d", "-48h"), (np.timedelta64(-72, "h"), pd.Timedelta("-2D"))]
)
def test_ranges_that_count_back_from_the_latest_time_roll_with_a_gap(tmp_path, bounds, as_dates):
    last, ranges = None, {"train": (None, bounds[0]), "eval": (bounds[1], None)}
    for today in (10, 11, 15):
        data = payments(range(today + 1))
        data["at"] = pd.to_datetime(data["day"], unit="D") if as_dates else data["day"] * 86_400
        last, parts = run(tmp_path / str(today), data, last, time_key="at", split_times=ranges)
        assert (parts["train"]["day"].max(), parts["eval"]["day"].min()) == (today - 4, today - 2)
        assert (parts.report["out_of_range"], parts.report["tied_elsewhere"]) == (20, 0)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"train": (None, DAY), "eval": (2 * DAY, None)}, "Make it negative"),
        ({"train": (None, "-1s"), "eval": ("-2s", None)}, "overlap"),
        ({"train": (None, 8), "eval": ("-2s", None)}, "overlap"),
    ],
)
def test_relative_ranges_that_cannot_hold_are_refused(ranges, message):
    with pytest.raises(BalanceError, match=message):
        split_table(payments(range(10)), "label", time_key="day", split_times=ranges)


def test_row_numbers_that_shift_take_no_trained_record_into_eval(tmp_path):
    last, trained = None, set()
    for today in range(4):
        data = payments(range(today, today + 10)).assign(id=range(200))
        last, parts = run(tmp_path / str(today), data, last, id_key="id")
        trained |= set(parts["train"]["x"])
        assert not trained & set(parts["eval"]["x"])
        if len(parts["eval"]) < 12:
            break
    assert today


def test_groups_that_a_float32_has_rounded_are_refused(tmp_path):
    data = payments(range(10)).assign(user=lambda rows: 2**24 + rows["id"] // 4)
    first, _ = run(tmp_path / "1", data, group_key="user")
    refusal = pytest.raises(BalanceError, match="float32 cannot tell neighbouring groups apart")
    with refusal:
        run(tmp_path / "2", data.astype({"user": np.float32}), first, group_key="user")
    with refusal:
        without_beam(
            tmp_path / "3", [record(label=i % 2, user=2.0**25 + i) for i in range(9)], group_key="user"
        )
    _, parts = run(tmp_path / "4", data.astype({"user": float}), first, group_key="user")
    assert parts.report["held_units"] == 50


@pytest.mark.parametrize("keys", [{"group_key": "date"}, {"id_key": "date"}, {"records_never_change": True}])
def test_a_date_column_and_then_its_own_csv_file_is_refused_unless_the_values_match(tmp_path, keys):
    data = payments(range(10)).assign(date=lambda rows: pd.to_datetime(rows["id"], unit="D"))
    first, _ = run(tmp_path / "1", data, **keys)
    data.to_csv(tmp_path / "short.csv", index=False)
    with pytest.raises(BalanceError, match=r"'date' (has changed its type from timestamp|was retyped)"):
        run(tmp_path / "2", tmp_path / "short.csv", first, **keys)
    data.to_csv(tmp_path / "whole.csv", index=False, date_format="%Y-%m-%d %H:%M:%S")
    assert run(tmp_path / "3", tmp_path / "whole.csv", first, **keys)[1].report["held_units"] == 200


def test_new_weights_move_no_separate_record(tmp_path):
    data = payments(range(20)).drop(columns="id").assign(w=1.0)
    arguments = {"separate_duplicates": True, "records_never_change": True, "weight_key": "w"}
    first, before = run(tmp_path / "1", data, **arguments)
    _, after = run(tmp_path / "2", data.assign(w=np.arange(400) / 7 + 2), first, **arguments)
    assert set(after["eval"]["x"]) == set(before["eval"]["x"])


def big_tip(rows):
    return {"big_tip": rows["tips"] > 0.3 * rows["fare"]}


def trips(count):
    number = np.arange(count)
    return pd.DataFrame({"zone": number % 3, "fare": 10.0, "tips": number % 5 * 1.0})


def test_what_the_label_was_made_from_is_no_default_feature(tmp_path):
    result, parts = run(tmp_path, trips(200).assign(n=range(200)), label_key="big_tip", derive_fn=big_tip)
    assert sorted(next(iter(eval_batches(result.files(), 9)))[0]) == ["n", "zone"]
    assert sorted(next(iter(eval_batches(result.files(), 9, feature_spec=["fare"])))[0]) == ["fare"]
    for report in (result.report, parts.report):
        (found,) = (each for each in report["findings"] if each["split"] == "train")
        assert "derived from 'fare', 'tips'" in found["message"]
        assert report["splits"]["train"]["blessed"]
    assert ClassSummary.load(result.files()).num_outputs == 2


def test_a_label_from_an_excluded_column_owes_nothing_to_the_order_of_the_input(tmp_path):
    arguments = {
        "label_key": "big_tip",
        "derive_fn": big_tip,
        "exclude_columns": ["tips"],
        "separate_duplicates": True,
    }
    first, _ = run(tmp_path / "1", trips(300), **arguments)
    again, _ = run(tmp_path / "2", trips(300).sample(frac=1, random_state=0), first, **arguments)
    more, _ = run(tmp_path / "3", trips(400).query("tips < 4 or index < 300"), first, **arguments)

    def positives(result):
        return sorted(
            zone for x, y in eval_batches(result.files("eval"), 500) for zone in x["zone"].ravel()[y == 1]
        )

    assert positives(first) == positives(again) == positives(more)
    assert again.report["moved"] == again.report["gone_units"] == more.report["gone_units"] == 0


def test_versions_of_an_id_that_differ_only_in_a_derived_value_are_refused_and_one_is_named():
    data = trips(40).assign(id=[f"trip {i}" for i in range(40)])
    data = pd.concat([data, data[3:4].assign(tips=9.0)])
    with pytest.raises(
        BalanceError, match="such as 'trip 3', have records that differ within one span"
    ) as refusal:
        split_table(data, "big_tip", derive_fn=big_tip, exclude_columns=["tips"], id_key="id")
    assert "time_key" not in str(refusal.value)


def test_a_group_in_two_given_splits_is_named():
    data = payments(range(10))
    with pytest.raises(
        BalanceError, match=r"Groups of group_key='day' \(1 in all, such as 5\) are in more than one"
    ):
        split_table({"train": data[:110], "test": data[110:]}, "label", group_key="day")


def test_ids_that_were_just_added_are_told_that_one_run_is_enough(tmp_path):
    first, _ = run(tmp_path / "1", payments(range(10)))
    with pytest.raises(BalanceError, match="records_never_change=True for this one run") as refusal:
        run(tmp_path / "2", payments(range(1, 11)), first, id_key="id")
    assert "pass id_key" not in str(refusal.value)
    second, _ = run(tmp_path / "3", payments(range(1, 11)), first, id_key="id", records_never_change=True)
    assert run(tmp_path / "4", payments(range(2, 12)), second, id_key="id")[1].report["held_units"] == 180


def messages(splits, **arguments):
    return {
        each["kind"]: each["message"] for each in split_table(splits, "label", **arguments).report["findings"]
    }


def test_given_splits_are_compared_by_the_columns_that_they_have_alike(tmp_path):
    data = payments(range(50)).assign(date=lambda rows: pd.to_datetime(rows["day"], unit="D"))
    found = messages({"train": data[:700], "test": data[400:].assign(source="new")})
    assert "shares 300 of its records with 'train', apart from 'source'" in found["identical_records"]
    data[:700].to_csv(tmp_path / "train.csv", index=False)
    data[400:].to_parquet(tmp_path / "test.parquet", index=False)
    result = balance({name: tmp_path / f"{name}.*" for name in ("train", "test")}, tmp_path / "out", "label")
    assert (
        "shares 300 of its records with 'train', apart from 'date'" in result.report["findings"][0]["message"]
    )


def test_a_given_split_that_lies_wholly_before_train_is_found():
    data = payments(range(10))
    assert "times_overlap" in messages({"train": data[60:], "test": data[:60]}, time_key="day")
    later = {"train": data[:100], "test": data[160:], "eval": data[100:160]}
    assert "times_overlap" not in messages(later, time_key="day")


def test_the_history_does_not_grow_with_the_days(tmp_path):
    last, sizes = None, []
    for today in range(9):
        last = balance(
            payments(range(10)).assign(age=today), tmp_path / str(today), "label", id_key="id", previous=last
        )
        sizes.append(sum(each.stat().st_size for each in tmp_path.glob(f"{today}/*/balance/units-*")) // 26)
    assert max(sizes[5:]) == max(sizes[:5]) <= 4 * 200


def test_groups_that_grow_and_leave_keep_a_split_near_its_ratio(tmp_path):
    """Five users begin each day and are active for ten days, of which a window holds seven."""
    last = None
    for today in range(45):
        rows = [
            (user, day, (user + day + visit) % 4 == 0)
            for day in range(today - 6, today + 1)
            for user in range(5 * day + 100, 5 * day + 150)
            for visit in range(2)
        ]
        data = pa.table(dict(zip(("user", "day", "label"), zip(*rows, strict=True), strict=True)))
        last = balance(data, tmp_path / str(today), "label", group_key="user", previous=last, per_class=None)
        assert abs(last.report["splits"]["eval"]["records"] / len(rows) - 0.2) <= 0.05


SEARCH = """
import numpy as np, pyarrow as pa
from tfx_balance import split_table
for classes, groups, size in [(6, 60, 6), (6, 60, 9), (6, 90, 6), (12, 60, 12), (30, 60, 45)]:
    number = np.arange(groups * size)
    labels = np.random.default_rng(0).permutation(number % classes)
    data = pa.table({"x": number, "group": number // size, "label": labels})
    print(split_table(data, "label", group_key="group", fold=(0, 3), per_class=None).rows["eval"].tolist())
"""


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="It asks Linux for x86-64's kernels.",
)
def test_the_search_over_groups_is_the_same_on_every_processor():
    """The kernel for AVX-512 rounds sums in another way than the older ones do."""
    newest = "SkylakeX" if "avx512f" in Path("/proc/cpuinfo").read_text() else "Sandybridge"
    cuts = {
        subprocess.check_output(
            [sys.executable, "-c", SEARCH], env=os.environ | {"OPENBLAS_CORETYPE": kernel}
        )
        for kernel in ("Nehalem", newest)
    }
    assert len(cuts) == 1


@pytest.mark.parametrize(("classes", "each", "folds"), [(100, 5, 10), (10, 3, 10), (7, 11, 4)])
def test_folds_of_single_records_differ_in_size_by_at_most_one(classes, each, folds):
    data = pa.table({"x": range(classes * each), "label": np.arange(classes * each) % classes})
    held_out = [
        split_table(data, "label", fold=(i, folds), per_class=None).rows["eval"] for i in range(folds)
    ]
    assert np.ptp([*map(len, held_out)]) <= 1
    assert sorted(np.concatenate(held_out)) == [*range(classes * each)]


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_label_with_a_record_for_each_split_is_in_each(seed):
    labels = [["a", "c"], ["c"], *[["a"], ["b"], ["a", "b"]] * 6]
    parts = split_table(pa.table({"x": range(20), "label": labels}), "label", multi_label=True, seed=seed)
    assert [sum("c" in each for each in part["label"].to_pylist()) for part in parts.values()] == [1, 1]
