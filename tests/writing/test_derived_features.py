"""`derive_fn`."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from tests.support.records import record, value
from tests.support.runs import split_of, without_beam
from tfx_balance import BalanceError, Equal, balance, balanced_batches
from tfx_balance.records import tfrecords

TRIPS = [
    record(
        n=i,
        fare=10.0,
        tips=i % 7 / 1.5,
        company=f"c{i % 3}" if i > 250 else None,
        area=i % 9 if i < 280 else None,
        start=f"{1 + i // 12:02}.01.2024",
    )
    for i in range(300)
]
RATIOS = {"split_ratios": {"train": 4, "eval": 1}}


def big_tip(rows):
    return {"big_tip": rows["tips"] > 0.3 * rows["fare"]}


@pytest.mark.parametrize("function", [big_tip, f"{__name__}.big_tip"], ids=["function", "path"])
def test_a_derived_label_is_appended_to_records_that_keep_their_bytes(tmp_path, function):
    result = without_beam(tmp_path, TRIPS, label_key="big_tip", derive_fn=function, **RATIOS)
    for each in result.records():
        assert each.startswith(TRIPS[value(each, "n")])
        assert value(each, "big_tip") == (value(each, "n") % 7 > 4)
    features, y = next(iter(balanced_batches(result.pattern(), Equal(10))))
    assert y.sum() == 5
    assert (y == (features["n"].ravel() % 7 > 4)).all()


def test_any_key_or_attribute_may_be_derived_and_is_exact(tmp_path):
    def derive(rows):
        days = np.array([f"{text[6:]}-{text[3:5]}-{text[:2]}" for text in rows["start"]], "datetime64[D]")
        return big_tip(rows) | {
            "id": 2**60 + rows["n"],
            "day": days,
            "driver": 2.0**40 + rows["n"] // 3,
            "odd": rows["n"] % 2,
            "w": rows["fare"] / 5,
        }

    keys = {
        "id_key": "id",
        "time_key": "day",
        "group_key": "driver",
        "attributes": ["odd"],
        "weight_key": "w",
    }
    result = without_beam(tmp_path, TRIPS, label_key="big_tip", derive_fn=derive, **keys, **RATIOS)
    assert sorted(result.values("n", "eval")) == [*range(240, 300)]
    assert (result.report["units"], result.report["time_cuts"]) == (100, ["2024-01-21"])


@pytest.mark.usefixtures("small_tasks")
def test_a_column_has_one_type_in_every_call(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecords, "CHUNK_BYTES", 2000)
    calls = []

    def derive(rows):
        calls.append({name: rows[name] for name in rows})
        return big_tip(rows) | {"firm": rows["company"], "twice": rows["area"] * 2}

    result = without_beam(tmp_path, TRIPS, 5, label_key="big_tip", derive_fn=derive, per_class=None)
    assert len(calls) > 10
    kinds = {(name, column.dtype.kind) for call in calls for name, column in call.items()}
    assert kinds == {
        ("n", "i"),
        ("fare", "f"),
        ("tips", "f"),
        ("area", "f"),
        ("company", "O"),
        ("start", "O"),
    }
    assert result.values("firm") == result.values("company")
    assert result.values("twice") == [area and 2 * area for area in result.values("area")]


def test_a_new_derived_feature_moves_no_record(tmp_path):
    first = without_beam(tmp_path / "1", TRIPS, label_key="big_tip", derive_fn=big_tip, **RATIOS)
    arguments = {"label_key": "big_tip", "previous": [first], "seed": 1, **RATIOS}
    second = without_beam(
        tmp_path / "2",
        TRIPS,
        derive_fn=lambda rows: {"big_tip": rows["tips"] > 1, "more": rows["n"]},
        **arguments,
    )
    assert split_of(first, "n") == split_of(second, "n")


def test_a_label_can_be_made_of_columns_that_are_left_out(tmp_path):
    (tmp_path / "trips.csv").write_text(
        "n,tips,fare,paid\n" + "".join(f"{i},{i % 7}.5,10,{'ab'[i % 2]}\n" for i in range(70))
    )

    def derive(rows):
        return big_tip(rows) | {"cash": rows["paid"] == "a"}

    result = balance(
        tmp_path / "trips.csv",
        tmp_path / "out",
        "big_tip",
        derive_fn=derive,
        exclude_columns=["tips", "paid"],
    )
    features, y = next(iter(balanced_batches(result.files(), Equal(10))))
    assert sorted(features) == ["cash", "n"]
    assert (y == (features["n"].ravel() % 7 > 2)).all()
    assert (features["cash"] == (features["n"] % 2 == 0)).all()


@pytest.mark.parametrize("as_csv", [False, True])
def test_an_integer_column_that_is_left_out_stays_exact(tmp_path, as_csv):
    table = pa.table({"n": range(60), "label": [0, 1] * 30, "user": 2**60 + np.arange(60) // 3})
    csv.write_csv(table, tmp_path / "users.csv")
    data, derive = tmp_path / "users.csv" if as_csv else table, lambda rows: {"group": rows["user"] % 100}
    assert (
        balance(
            data, tmp_path / "out", "label", derive_fn=derive, exclude_columns=["user"], group_key="group"
        ).report["units"]
        == 20
    )


def changes_on_the_second_pass():
    calls = itertools.count()
    return lambda rows: {"y": (rows["n"] + (next(calls) > 1)) % 2}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: 1 / 0, "derive_fn failed: ZeroDivisionError"),
        (lambda rows: {"y": rows["tip"]}, "No record has the feature 'tip'. The nearest are 'tips'"),
        (lambda rows: rows["n"], "must return a dict"),
        (lambda rows: {"y": rows["n"][1:]}, r"'y' with the shape \(299,\) for 300 records"),
        (lambda rows: {"y": 1}, r"the shape \(\)"),
        (lambda rows: {"y": rows["n"] % 2, "fare": rows["fare"]}, "'fare', which the records have already"),
        (
            lambda rows: {"y": np.array([1, "a"] * 150, object)[: len(rows["n"])]},
            "values that a record cannot hold",
        ),
        (lambda rows: {"y": rows["n"] > rows["n"].mean()}, "a value must follow from its own record alone"),
        (changes_on_the_second_pass(), "other values on the second pass"),
        (lambda rows: {"z": rows["n"] % 2}, "No record has the feature 'y'. Set label_key"),
        ("no_such.module", "derive_fn='no_such.module' cannot be imported"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_and_nothing_is_left(tmp_path, function, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path, TRIPS, label_key="y", derive_fn=function, **RATIOS)
    assert not list(tmp_path.glob("balanced_examples/*"))


def test_a_list_cannot_be_read(tmp_path):
    with pytest.raises(BalanceError, match="reads 'tokens', which holds lists"):
        without_beam(tmp_path, [record(tokens=[1, 2])], derive_fn=lambda rows: {"label": rows["tokens"]})
