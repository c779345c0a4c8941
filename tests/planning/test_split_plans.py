"""The arithmetic of splits, checked against scikit-learn's splitters."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, StratifiedShuffleSplit

from tfx_balance import randomness
from tfx_balance.planning import time_ranges
from tfx_balance.planning.group_cuts import cut_groups
from tfx_balance.planning.splits import NOT_PLACED, Folding, Units, cut_in_tiers, tier_of

pytestmark = pytest.mark.filterwarnings("ignore:The least populated class")


def folding(
    ratios,
):
    return Folding([Fraction(ratio) for ratio in ratios], list(range(len(ratios))), [])


def keys(count, seed=0):
    return randomness.seed_key(seed, np.arange(count))


def cut(counts, ratios):
    return folding(ratios).targets(np.array(counts), keys(len(counts))).T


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


def test_ties_are_fair_and_owe_nothing_to_other_classes():
    assert np.abs(cut([5] * 1000, [1, 1]).sum(axis=1) - 2500).max() < 50
    assert (cut([6, *[5] * 999], [1, 1]) == cut([5] * 1000, [1, 1]))[:, 1:].all()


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
    theirs = [np.bincount(y[test], minlength=len(counts)) for _, test in StratifiedKFold(folds).split(y, y)]
    assert (np.sort(cut(counts, [1] * folds), axis=0) == np.sort(theirs, axis=0)).all()


@given(st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3), min_size=1, max_size=4))
def test_each_fold_gets_one_stretch_of_a_sequence(quotas):
    targets, keys = np.array(quotas), np.zeros(len(quotas), np.uint64)
    combination = np.repeat(np.arange(len(quotas)), targets.sum(axis=1))
    units = Units(combination, np.ones_like(combination), tier_of(np.ones_like(combination)))
    (fold,) = cut_in_tiers([units], folding([8, 1, 1]), targets, 0 * targets, keys)
    assert fold.tolist() == [each for sizes in quotas for each in (1, 0, 2) for _ in range(sizes[each])]


TICKS = st.integers(0, 2**64 - 2) | st.integers(2**63 - 5, 2**63 + 5) | st.integers(10**9, 10**9 + 10**7)


@given(
    st.lists(st.tuples(TICKS, st.integers(1, 9)), min_size=1, max_size=40),
    st.lists(st.integers(1, 9), min_size=2, max_size=4),
)
def test_time_cuts_are_those_of_a_plain_sort(pairs, ratios):
    ticks, weights = (
        np.array([tick for tick, _ in pairs], np.uint64),
        np.array([weight for _, weight in pairs]),
    )
    held = np.full(len(ticks), NOT_PLACED)
    pieces = [time_ranges.TimedUnits(ticks[half::2], weights[half::2], held[half::2]) for half in (0, 1)]
    ranges = time_ranges.at_ratios(pieces, folding(ratios), int(ticks.max()))
    ends = folding(ratios).targets(np.array([weights.sum()]), np.zeros(1, np.uint64))[0].cumsum()
    for tick, fold in zip(ticks, ranges.fold_at(ticks), strict=True):
        middle = weights[ticks < tick].sum() + weights[ticks == tick].sum() / 2
        assert fold == np.count_nonzero(ends[:-1] <= middle)


def distance(split, y, ratios):
    table = np.array([np.bincount(split[y == c], minlength=len(ratios)) for c in np.unique(y)])
    return ((table / table.sum(axis=1, keepdims=True) - ratios) ** 2).sum()


def grouped(seed, groups, classes, pure):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), rng.geometric(0.1, groups))
    y = rng.choice(classes, len(group), p=rng.dirichlet(np.ones(classes)))
    return group, np.unique(y[group] if pure else y, return_inverse=True)[1]


def assign(group, y, ratios, seed=0):
    counts = sparse.csr_matrix((np.ones(len(y), int), (group, y)))
    groups, classes = counts.shape
    return cut_groups(
        counts, np.full(groups, NOT_PLACED), folding(ratios), keys(groups, seed), keys(classes, seed + 1)
    )[group]


@settings(max_examples=60)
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


@pytest.mark.parametrize(("classes", "pure"), [(2, False), (10, False), (10, True)])
def test_ten_thousand_groups_are_near_the_ratios_and_hold_when_they_grow(classes, pure):
    ratios, leaks = np.array([0.8, 0.2]), []
    for seed in range(5):
        group, y = grouped(seed, 10_050, classes, pure)
        # Half of the growth is new groups, and half is new records of old groups.
        old = (group < 10_000) & ((np.arange(len(y)) % 200 > 0) | (np.diff(group, prepend=-1) > 0))
        before, after = assign(group[old], y[old], ratios), assign(group, y, ratios)
        assert distance(after, y, ratios) < 1e-3 * classes
        leaks.append(np.isin(group[after == 1], group[old][before == 0]).mean())
    assert max(leaks) <= 0.01
