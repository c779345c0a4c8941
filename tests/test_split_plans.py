"""The arithmetic of splits, checked against scikit-learn's splitters."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, StratifiedShuffleSplit

from tfx_balance import randomness
from tfx_balance.planning.groups import assign_groups
from tfx_balance.planning.splits import cut_by_ratios, cut_fold

pytestmark = pytest.mark.filterwarnings("ignore:The least populated class")


def cut(counts, ratios):
    return cut_by_ratios(np.array(counts), [Fraction(ratio) for ratio in ratios])


@pytest.mark.parametrize(
    ("count", "ratios", "expected"),
    [
        (990, [6, 2, 2], [594, 198, 198]),
        (17, [8, 1, 1], [13, 2, 2]),
        (3, [8, 1, 1], [1, 1, 1]),
        (2, [1, 8, 2], [0, 1, 1]),
        (1, [1, 8, 2], [0, 1, 0]),
        (0, [1, 1], [0, 0]),
    ],
)
def test_largest_remainder_and_small_classes(count, ratios, expected):
    assert cut([count], ratios).ravel().tolist() == expected


def test_ties_take_turns():
    assert cut([5] * 10, [1, 1]).sum(axis=1).tolist() == [25, 25]


@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=8),
    st.lists(st.integers(1, 20), min_size=1, max_size=5),
)
def test_every_record_has_one_split(counts, ratios):
    sizes = cut(counts, ratios)
    assert sizes.sum(axis=0).tolist() == counts
    assert sizes[:, np.array(counts) >= len(ratios)].all()
    ideal = np.outer(ratios, counts) / sum(ratios)
    assert (np.abs(sizes - ideal)[:, (ideal >= 1).all(axis=0)] < 1).all()


@given(st.lists(st.integers(10, 300), min_size=2, max_size=8), st.integers(1, 9))
def test_ratios_are_as_near_as_stratified_shuffle_split(counts, tenths):
    y = np.repeat(np.arange(len(counts)), counts)
    _, test = next(StratifiedShuffleSplit(1, test_size=tenths / 10, random_state=0).split(y, y))
    ours, theirs, ideal = (
        cut(counts, [10 - tenths, tenths])[1],
        np.bincount(y[test]),
        np.array(counts) * tenths / 10,
    )
    assert np.abs(ours - theirs).max() <= 1
    assert (np.abs(ours - ideal) <= np.abs(theirs - ideal) + 1e-9).all()


@given(st.lists(st.integers(1, 100), min_size=1, max_size=8), st.integers(2, 7))
def test_folds_have_the_counts_of_stratified_k_fold(counts, folds):
    counts = np.array([*counts, folds])
    y = np.repeat(np.arange(len(counts)), counts)
    for fold, (_, test) in enumerate(StratifiedKFold(folds).split(y, y)):
        assert (cut_fold(counts, fold, folds)[0] == np.bincount(y[test], minlength=len(counts))).all()


def distance(split, y, ratios):
    table = np.array([np.bincount(split[y == c], minlength=len(ratios)) for c in np.unique(y)])
    return ((table / table.sum(axis=1, keepdims=True) - ratios) ** 2).sum()


def grouped(seed, groups, classes, pure):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), rng.geometric(0.1, groups))
    y = rng.choice(classes, len(group), p=rng.dirichlet(np.ones(classes)))
    return group, np.unique(y[group] if pure else y, return_inverse=True)[1]


def assign(group, y, ratios, seed=0):
    return assign_groups(group, y, np.ones(len(y)), ratios, randomness.seed_key(seed))[group]


@settings(max_examples=120)
@given(
    st.integers(0, 10**6),
    st.integers(6, 60) | st.just(700),
    st.integers(2, 6),
    st.integers(2, 5),
    st.booleans(),
)
def test_groups_are_at_least_as_near_as_stratified_group_k_fold(seed, groups, classes, folds, pure):
    group, y = grouped(seed, groups, classes, pure)
    ratios = np.full(folds, 1 / folds)
    theirs = np.zeros_like(y)
    for fold, (_, test) in enumerate(StratifiedGroupKFold(folds).split(y, y, group)):
        theirs[test] = fold
    ours = assign(group, y, ratios)
    assert len(set(ours)) == folds
    assert distance(ours, y, ratios) <= distance(theirs, y, ratios) + 1e-12


def test_a_small_split_gets_groups_of_every_size_and_depends_on_the_seed():
    group, y = grouped(0, 3000, 3, pure=False)
    ratios = np.array([0.8, 0.1, 0.1])
    split = assign(group, y, ratios)
    assert distance(split, y, ratios) < 1e-5
    mean_size = [np.mean(split == s) / len(set(group[split == s])) for s in range(3)]
    assert max(mean_size) < 1.3 * min(mean_size)
    assert np.mean(assign(group, y, ratios, seed=1)[split == 1] == 1) < 0.5


def test_three_groups_fill_three_splits():
    assert set(assign(np.arange(3), np.zeros(3, int), np.array([0.8, 0.1, 0.1]))) == {0, 1, 2}
