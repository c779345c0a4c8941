"""`attributes`, `bins` and `multi_label`, from the records to the splits."""

import collections

import numpy as np
import pytest

from tests.support.components import balance
from tests.support.records import record, value
from tests.support.runs import without_beam
from tfx_balance import BalanceError
from tfx_balance.artifact import manifest

NAN, INF = float("nan"), float("inf")
HALVES = {"split_ratios": {"train": 1, "eval": 1}}


def rows(counts, *names):
    keys = [key for key, count in counts.items() for _ in range(count)]
    return [record(id=i, **dict(zip(names, key, strict=True))) for i, key in enumerate(keys)]


def counts_of(result, *names, split="train"):
    return dict(
        collections.Counter(tuple(value(each, name) for name in names) for each in result.records(split))
    )


PEOPLE = {(0, "F"): 80, (0, "M"): 120, (1, "F"): 10, (1, "M"): 40, (1, None): 4}


def test_attributes_stratify_the_splits_and_the_counts(tmp_path):
    result = balance(tmp_path, rows(PEOPLE, "label", "sex"), attributes=["sex"], **HALVES)
    assert counts_of(result, "label", "sex", split="eval") == {key: n // 2 for key, n in PEOPLE.items()}
    assert counts_of(result, "label", "sex") == dict.fromkeys(PEOPLE, 60)
    stored = manifest.load(result.root)
    assert stored.strata.names == [(0, "F"), (0, "M"), (1, None), (1, "F"), (1, "M")]
    assert stored.splits["eval"].label_totals == [100, 27]


def test_per_class_names_a_stratum_or_a_class(tmp_path):
    per_class = {0: 50, (1, "F"): 30, (1, None): 0}
    result = balance(tmp_path, rows(PEOPLE, "label", "sex"), attributes=["sex"], per_class=per_class)
    assert counts_of(result, "label", "sex") == {(0, "F"): 25, (0, "M"): 25, (1, "F"): 30, (1, "M"): 40}


def test_swapped_attribute_values_are_two_strata_and_blanks_are_missing(tmp_path):
    counts = {(0, "x", "y"): 2, (0, "y", "x"): 3, (1, " ", "x"): 1, (1, None, "x"): 3, (None, "z", "z"): 5}
    stored = manifest.load(
        without_beam(tmp_path, rows(counts, "label", "a", "b"), attributes=["a", "b"]).root
    )
    assert stored.strata.names == [(0, "x", "y"), (0, "y", "x"), (1, None, "x")]
    assert (stored.splits["train"].natural, stored.splits["train"].unlabelled) == ([2, 3, 4], 5)


def test_groups_are_stratified_by_attribute(tmp_path):
    records = [record(user=i // 2) + each for i, each in enumerate(rows(PEOPLE, "label", "sex"))]
    result = without_beam(tmp_path, records, attributes=["sex"], group_key="user", **HALVES)
    held_out = counts_of(result, "label", "sex", split="eval")
    assert all(abs(held_out[key] - count / 2) <= 1 for key, count in PEOPLE.items())


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        (lambda i: None, "No record has the feature 'a'. Set attributes"),
        (lambda i: "", "'a' is missing in every labelled record"),
        (lambda i: i + 0.5, "'a' is continuous.* Bucket it"),
        (lambda i: i, "'a' is an id.* group_key"),
        (lambda i: i // 2, "too many strata: 100 for 100 records"),
        (lambda i: [1, 2], "'a' has 2 values on one record"),
        (lambda i: "Male" if i % 3 else "male", "both 'Male' and 'male'"),
    ],
)
def test_unusable_attributes_are_refused(tmp_path, attribute, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path, [record(label=i % 2, a=attribute(i)) for i in range(100)], attributes=["a"])


def numbers(values):
    return [record(id=i, label=number) for i, number in enumerate(values)]


@pytest.mark.parametrize(
    ("values", "bins", "edges", "natural", "unlabelled"),
    [
        ([0, 1, 5, 10], 2, [0, 5, 10], [2, 2], 0),
        ([0.0, 0.5, 9.0], 3, [0, 3, 6, 9], [2, 0, 1], 0),
        ([0.7, 0.69, 0.1, 1.0], [0.1, 0.7, 1], [0.1, 0.7, 1], [2, 2], 0),
        ([-50.0, 0.5, 1.5, 50.0, 60.0], [0, 1, 2], [0, 1, 2], [2, 3], 0),
        ([-1.0, 1.0, NAN, INF, -INF, None], 2, [-1, 0, 1], [1, 1], 4),
    ],
)
def test_which_bin_a_value_is_in(tmp_path, values, bins, edges, natural, unlabelled):
    result = without_beam(tmp_path, numbers(values), bins=bins)
    stored = manifest.load(result.root)
    split = stored.splits["train"]
    assert (stored.strata.edges, split.natural, split.unlabelled) == (edges, natural, unlabelled)
    assert split.written == [max(natural) * bool(count) for count in natural]
    assert len(result.records()) == sum(split.written)


def test_previous_passes_its_edges_on(tmp_path):
    first = balance(tmp_path / "1", numbers(range(101)), bins=4, **HALVES)
    second = manifest.load(
        balance(tmp_path / "2", numbers(range(200)), bins=4, previous=[first], **HALVES).root
    )
    assert second.strata.edges == [0, 25, 50, 75, 100]
    assert np.abs(np.array(second.splits["eval"].natural) - [12.5, 12.5, 12.5, 62.5]).max() < 1


@pytest.mark.parametrize("name", ["[0, 5)", (0, 5), 5])
def test_a_bin_named_by_its_range_is_told_its_number(tmp_path, name):
    with pytest.raises(BalanceError, match=r"number, (counted )?from 0.* not (by )?its range"):
        without_beam(tmp_path, numbers(range(10)), bins=[0, 5, 10], per_class={name: 3})


def test_bins_go_with_attributes(tmp_path):
    counts = {(0.5, "F"): 6, (0.5, "M"): 2, (7.5, "M"): 4}
    result = without_beam(tmp_path, rows(counts, "label", "sex"), bins=2, attributes=["sex"])
    assert manifest.load(result.root).strata.names == [(0, "F"), (0, "M"), (1, "F"), (1, "M")]
    assert counts_of(result, "label", "sex") == dict.fromkeys(counts, 6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2"], "has text"),
        ([[1, 2], 3], "several values"),
        ([4, 4], "the single value 4"),
        ([NAN], "no finite value"),
    ],
)
def test_what_cannot_be_binned_is_refused(tmp_path, values, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path, numbers(values), bins=3)


@pytest.mark.parametrize(
    ("a", "b", "both", "arguments"),
    [
        (["A"], ["B"], ["B", "A", "B"], {}),
        ([0], [1, 9], [0, 1], {"ignore_labels": [9]}),
        ([1.0, 0.0], [0.0, 1.0], [1.0, 1.0], {"one_hot": True}),
    ],
)
def test_each_label_gets_its_share(tmp_path, a, b, both, arguments):
    ratios = {"train": 7, "eval": 2, "test": 1}
    result = balance(
        tmp_path,
        numbers([a] * 60 + [b] * 30 + [both] * 10),
        multi_label=True,
        split_ratios=ratios,
        **arguments,
    )
    ids = [np.array(result.values("id", name)) for name in ratios]
    assert [np.count_nonzero((each < 60) | (each >= 90)) for each in ids] == [49, 14, 7]
    assert [np.count_nonzero(each >= 60) for each in ids] == [28, 8, 4]
    train = manifest.load(result.root).splits["train"]
    assert (train.label_totals, train.natural, train.written) == ([49, 28], [42, 28, 0], [42, 28, 0])


def test_records_without_a_label_are_a_stratum_and_the_vector_sets_the_width(tmp_path):
    vectors = [[1, 0, 0]] * 6 + [[1, 1, 0]] * 2 + [[0, 0, 0]] * 3
    result = without_beam(tmp_path, numbers(vectors), multi_label=True, one_hot=True, per_class="max")
    stored = manifest.load(result.root)
    split = stored.splits["train"]
    assert stored.strata.names == [0, 1, 2, None]
    assert (split.natural, split.written, split.unlabelled) == ([6, 2, 0, 3], [6, 6, 0, 6], 0)


def test_groups_of_multi_label_records_give_each_label_its_share(tmp_path):
    rng = np.random.default_rng(0)
    labels = [np.flatnonzero(rng.random(4) < [0.5, 0.2, 0.1, 0.03]).tolist() for _ in range(2000)]
    records = [record(user=int(rng.integers(200))) + each for each in numbers(labels)]
    result = without_beam(tmp_path, records, multi_label=True, group_key="user", fold=(0, 4))
    assert not set(result.values("user")) & set(result.values("user", "eval"))
    train, held_out = (np.array([*s["label_counts"], s["records"]]) for s in result.report["splits"].values())
    assert np.abs(held_out / (train + held_out) - 0.25).max() < 0.02


def test_a_multi_hot_vector_needs_one_hot_and_may_be_wide(tmp_path):
    records = numbers([[int(place == i % 5) for place in range(500)] for i in range(200)])
    with pytest.raises(BalanceError, match=r"multi-hot vector.* one_hot=True"):
        without_beam(tmp_path, records, multi_label=True)
    assert len(without_beam(tmp_path, records, multi_label=True, one_hot=True).report["classes"]) == 500
