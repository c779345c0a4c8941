"""Cutting multi-label records by their label sets."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from tfx_balance.planning import label_sets


def keys_for(count, seed=0):
    return np.sort(np.random.default_rng(seed).integers(0, 2**64, count, np.uint64))


def cut(sets, free, ratios, placed=None, seed=0):
    """Dense in and out. Returns the free records by set and part."""
    placed = np.zeros((len(free), len(ratios)), int) if placed is None else placed
    result = label_sets.cut_label_sets(
        sparse.csr_matrix(sets),
        np.array(free),
        sparse.csr_matrix(placed),
        [Fraction(ratio) for ratio in ratios],
        keys_for(len(free), seed),
    ).toarray()
    assert result.min() >= 0
    assert result.sum(axis=1).tolist() == list(free)
    return result


def errors(sets, counts, ratios):
    """The worst error of a label and that of a size, by plain loops."""
    worst = []
    for columns in (np.transpose(sets).tolist(), [[1] * len(counts)]):
        found = [0]
        for has in columns:
            by_part = [sum(n for n, h in zip(part, has, strict=True) if h) for part in counts.T.tolist()]
            for count, ratio in zip(by_part, ratios, strict=True):
                found.append(abs(count - Fraction(sum(by_part) * ratio, sum(ratios))))
        worst.append(max(found))
    return tuple(worst)


def long_tail(labels, sets, records, seed=0):
    """Distinct sets of about three labels, and their records. Both labels and sets have long tails."""
    rng = np.random.default_rng(seed)
    chances = 1 / np.arange(1, labels + 1)
    found = np.unique(rng.random((3 * sets, labels)) < 3 * chances / chances.sum(), axis=0)
    found = rng.permutation(found)[:sets].astype(int)
    weights = 1 / np.arange(1, len(found) + 1)
    return found, 1 + rng.multinomial(records - len(found), weights / weights.sum())


@pytest.mark.parametrize("seed", range(3))
def test_shares_that_divide_evenly_are_exact(seed):
    sets = np.array([[1, 0], [0, 1], [1, 1]])
    assert (sets.T @ cut(sets, [60, 30, 10], [7, 2, 1], seed=seed)).tolist() == [[49, 14, 7], [28, 8, 4]]


def test_the_worked_example():
    firsts = {tuple(cut([[1, 0], [0, 1], [1, 1]], [3, 3, 1], [1, 1], seed=seed)[:, 0]) for seed in range(12)}
    assert firsts == {(1, 1, 1), (2, 2, 0)}


@pytest.mark.parametrize("ratios", [[8, 2], [7, 2, 1], [1] * 10, [1] * 40, [1]])
def test_every_label_and_size_is_within_one_record(ratios):
    sets, free = long_tail(40, 500, 5000)
    counts = cut(sets, free, ratios)
    assert max(errors(sets, counts, ratios)) < 1
    assert (counts == cut(sets, free, ratios)).all()


def test_rounding_alone_is_not_within_one_record(monkeypatch):
    monkeypatch.setattr(label_sets, "_swap_into_bounds", lambda sets, parts, least, most: parts)
    sets, free = long_tail(40, 500, 5000)
    assert errors(sets, cut(sets, free, [1] * 10), [1] * 10)[0] > 1


@given(st.data())
def test_small_cases_are_solved_whenever_trying_every_cut_solves_them(data):
    ratios = data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=3))
    sets = np.array(
        data.draw(st.lists(st.tuples(*[st.integers(0, 1)] * 4), min_size=1, max_size=4, unique=True))
    )
    free = data.draw(st.lists(st.integers(0, 3), min_size=len(sets), max_size=len(sets)))
    label_error, size_error = errors(sets, cut(sets, free, ratios, seed=data.draw(st.integers(0, 9))), ratios)
    assert size_error < 1
    # A label that could be in every part, but whose share of one is under a record, is put there first.
    totals = sets.T @ free
    is_rare = (totals >= len(ratios)) & (totals * min(ratios) < sum(ratios))
    if label_error >= 1 and not is_rare.any():
        ways = [[c for c in itertools.product(range(n + 1), repeat=len(ratios)) if sum(c) == n] for n in free]
        assert all(max(errors(sets, np.array(counts), ratios)) >= 1 for counts in itertools.product(*ways))


def test_sizes_hold_where_the_labels_cannot():
    # Of three records that share a label pairwise, two must go to the same half.
    sets = [[1, 1, 0], [0, 1, 1], [1, 0, 1]]
    assert errors(sets, cut(sets, [1, 1, 1], [1, 1]), [1, 1]) == (1, Fraction(1, 2))


def test_sizes_hold_when_the_search_has_no_effort_left(monkeypatch):
    monkeypatch.setattr(label_sets, "_MOST_EFFORT", 0)
    monkeypatch.setattr(label_sets, "_MOST_NUDGES", 0)
    sets, free = long_tail(40, 500, 5000)
    label_error, size_error = errors(sets, cut(sets, free, [1] * 10), [1] * 10)
    assert size_error < 1 < label_error


def test_free_records_make_up_what_the_placed_ones_lack():
    sets, free = long_tail(20, 200, 6000)
    placed = np.zeros((len(free), 3), int)
    placed[:, 0] = free // 2
    assert max(errors(sets, placed + cut(sets, free, [7, 2, 1], placed), [7, 2, 1])) < 1


def test_a_part_that_is_over_its_share_gets_nothing_and_the_others_divide_the_rest():
    placed = np.array([[0, 900, 0], [0, 0, 0]])
    counts = cut([[1, 0], [0, 1]], [80, 0], [7, 2, 1], placed)
    assert counts.tolist() == [[70, 0, 10], [0, 0, 0]]
    assert not cut([[1, 0], [0, 1]], [0, 0], [7, 2, 1], placed).any()


def test_the_empty_set_and_huge_counts():
    counts = cut([[0], [1]], [10**10 + 5, 10**9], [8, 2])
    assert counts.tolist() == [[8 * 10**9 + 4, 2 * 10**9 + 1], [8 * 10**8, 2 * 10**8]]


def moved_into_eval(old_seed):
    """The share of the eval split that was in train before the data grew by 1%."""
    sets, free = long_tail(28, 700, 50_000)
    # Records stand in the order in which a set is cut.
    owner = np.repeat(np.arange(len(free)), free)
    is_old = np.random.default_rng(1).random(len(owner)) < 1 / 1.01
    old_counts = cut(sets, np.bincount(owner[is_old], minlength=len(free)), [8, 2], seed=old_seed)
    old, new = (
        np.repeat([0, 1] * len(free), counts.ravel()) for counts in (old_counts, cut(sets, free, [8, 2]))
    )
    return (new[is_old] > old).sum() / new.sum()


def test_a_little_growth_moves_few_records():
    assert moved_into_eval(old_seed=0) < 0.01 < moved_into_eval(old_seed=1)
