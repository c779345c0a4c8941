"""Stratified splits, through the real executor."""

import numpy as np
import pytest

from tests.support.components import balance
from tests.support.records import record, sorted_records
from tfx_balance import BalanceError


def test_ten_classes_of_fifty_halved(tmp_path):
    records = sorted_records(dict.fromkeys(range(10), 50))
    result = balance(
        tmp_path, {"x": records[:123], "y": records[123:], "z": []}, split_ratios={"train": 1, "eval": 1}
    )
    assert result.counts("train") == result.counts("eval") == dict.fromkeys(range(10), 25)
    assert sorted(result.records("train") + result.records("eval")) == sorted(records)
    assert result.outputs["balanced_examples"].split_names == '["train", "eval"]'


def test_six_two_two_comes_before_repeats(tmp_path):
    ratios = {"train": 0.6, "eval": 0.2, "test": 0.2}
    result = balance(tmp_path, sorted_records({0: 990, 1: 10}), files=3, split_ratios=ratios)
    assert [split["by_class"]["natural"] for split in result.report["splits"].values()] == [
        [594, 6],
        [198, 2],
        [198, 2],
    ]
    assert [result.counts(name) for name in ratios] == [{0: 594, 1: 594}, {0: 198, 1: 2}, {0: 198, 1: 2}]
    ids = [set(result.values("id", name)) for name in ratios]
    assert sum(map(len, ids)) == len(set.union(*ids)) == 1000
    assert 400 < np.mean(list(ids[1])) < 600


def test_five_folds_hold_out_every_record_once(tmp_path):
    records, held_out = sorted_records({0: 50, 1: 10}), []
    for i in range(5):
        result = balance(tmp_path / str(i), records, fold=(i, 5))
        assert result.counts("eval") == {0: 10, 1: 2}
        assert set(result.records("train")) == set(records) - set(result.records("eval"))
        held_out += result.records("eval")
    assert sorted(held_out) == sorted(records)


def test_both_splits_cut_to_their_smallest_class(tmp_path):
    arguments = {
        "split_ratios": {"train": 3, "eval": 1},
        "balance_splits": ("train", "eval"),
        "per_class": "min",
    }
    result = balance(tmp_path, sorted_records({"a": 400, "b": 100, "c": 20}), **arguments)
    assert (result.counts("train"), result.counts("eval")) == (
        dict.fromkeys("abc", 15),
        dict.fromkeys("abc", 5),
    )
    assert len(set(result.records("train") + result.records("eval"))) == 60


def patients(kind):
    rng = np.random.default_rng(0)
    return [record(id=i, label=int(rng.random() < 0.1), patient=kind(rng.integers(80))) for i in range(2000)]


@pytest.mark.parametrize("kind", [int, str, float])
def test_no_group_is_in_two_splits(tmp_path, kind):
    ratios = {"train": 6, "eval": 2, "test": 2}
    result = balance(tmp_path, patients(kind), files=3, split_ratios=ratios, group_key="patient")
    groups = [set(result.values("patient", name)) for name in ratios]
    assert sum(map(len, groups)) == len(set.union(*groups)) == 80
    natural = np.array([split["by_class"]["natural"] for split in result.report["splits"].values()])
    assert natural.sum() == 2000
    assert np.abs(natural / natural.sum(axis=0) - [[0.6], [0.2], [0.2]]).max() < 0.005


def test_grouped_folds_hold_out_every_group_once(tmp_path):
    held_out = []
    for i in range(3):
        result = balance(tmp_path / str(i), patients(str), fold=(i, 3), group_key="patient")
        held_out += set(result.values("patient", "eval"))
        assert not set(result.values("patient", "eval")) & set(result.values("patient", "train"))
    assert sorted(held_out) == sorted(map(str, range(80)))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (sorted_records({0: 5, 1: 5}), "No record has the feature 'patient'. Set group_key"),
        ([*patients(int), record(label=0)], "exactly one value of group_key='patient', but 1 of the 2,001"),
        ([*patients(int), record(label=0, patient=[1, 2])], "exactly one value of group_key"),
        ([*patients(str), record(label=0, patient="")], "exactly one value of group_key"),
        (sorted_records({0: 5, 1: 5}, patient=1), "would be empty.* too few groups"),
    ],
)
def test_unusable_groups_are_refused(tmp_path, records, message):
    with pytest.raises(BalanceError, match=message):
        balance(tmp_path, records, fold=(0, 2), group_key="patient")
    assert not list(tmp_path.glob("balanced_examples/*"))


def test_a_file_in_which_no_record_has_a_group_is_not_taken_for_a_wrong_name(tmp_path):
    with pytest.raises(BalanceError, match="but 1 of the 2,001 have none"):
        balance(tmp_path, {"a": [record(label=0)], "b": patients(int)}, fold=(0, 2), group_key="patient")
