"""The recipes' contract, on row numbers alone. test_reading.py repeats it on real artifacts."""

import dataclasses
import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recipe_cases import SIZES, check_cycles, check_rounds, check_shares, counts_by_step, recipes_for
from tfx_balance import (
    BalanceError,
    ClassBlocks,
    ClassRuns,
    Episodes,
    Equal,
    Ratios,
    Recipe,
    SingleClass,
    Tempered,
)
from tfx_balance.batching import order, recipes
from tfx_balance.batching.schedules import Runs


def resolve(recipe, sizes):
    sizes = np.array(sizes)
    return recipes.resolve(recipe, recipes.Classes(list(range(len(sizes))), sizes, sizes))


def batches(recipe, sizes, steps, start=0, block_rows=4, seed=0, worker=0):
    """The class and the pool row of every example, as arrays of shape (steps, batch size)."""
    drawn, schedule = resolve(recipe, sizes)
    pools = np.array(sizes)[drawn]
    key = order.stream_key(seed, worker)
    rows, _ = order.Stream(schedule, pools, np.minimum(pools, block_rows), drawn, key).batches(start, steps)
    pool = np.searchsorted(pools.cumsum(), rows, side="right")
    return drawn[pool], rows - (pools.cumsum() - pools)[pool]


CASES = st.lists(SIZES, min_size=2, max_size=12).flatmap(lambda s: st.tuples(st.just(s), recipes_for(s)))


@settings(max_examples=400)
@given(CASES, st.integers(1, 9), st.integers(0, 3))
def test_shares_cycles_and_seams(case, block_rows, seed):
    sizes, recipe = case
    classes, rows = batches(recipe, sizes, 120, block_rows=block_rows, seed=seed)
    check_shares(recipe, sizes, classes)
    check_cycles(sizes, classes, rows)


@given(CASES, st.sampled_from([0, 10**9, 10**12 - 20]))
def test_resuming_at_any_step_continues_exactly(case, first):
    sizes, recipe = case
    whole = np.array(batches(recipe, sizes, 12, start=first))
    for step in range(1, 12):
        resumed = batches(recipe, sizes, 12 - step, start=first + step)
        assert (np.array(resumed) == whole[:, step:]).all()


@given(CASES, st.integers(0, 3))
def test_an_epoch_is_the_fewest_steps_that_show_every_record(case, seed):
    sizes, recipe = case
    drawn, schedule = resolve(recipe, sizes)
    steps = schedule.steps_to_draw(order.stream_key(seed, 0), np.array(sizes)[drawn])
    classes, rows = batches(recipe, sizes, steps, seed=seed)
    records = classes * 1000 + rows
    assert len(np.unique(records)) == sum(sizes[c] for c in drawn) > len(np.unique(records[:-1]))


def test_totals_do_not_drift_in_a_billion_steps():
    sizes = (1 + 5000 / np.arange(1, 3001)).astype(int)
    _, schedule = resolve(Tempered(128, 1), sizes)
    draws = schedule.draws(order.stream_key(0, 0), 10**9, 1)
    for c in np.unique(draws.classes):
        earlier = draws.positions[draws.classes == c].min()
        assert abs(earlier - 10**9 * 128 * int(sizes[c]) / sizes.sum()) < 3


@pytest.mark.parametrize("recipe", [Equal(128), Tempered(128, 0.5)])
def test_more_classes_than_places(recipe):
    sizes = list(1 + np.arange(1000) % 50)
    check_shares(recipe, sizes, batches(recipe, sizes, 200)[0])


@pytest.mark.parametrize("recipe", [Equal(64), Ratios(64, {0: 4, 1: 2, 2: 1, 3: 1}), Tempered(64, 0.5)])
def test_a_slice_of_a_batch_is_mixed_too(recipe):
    classes, _ = batches(recipe, [400, 100, 100, 25], 50)
    quarters = counts_by_step(classes.reshape(-1, 16), 4)
    assert np.abs(quarters - counts_by_step(classes, 4).repeat(4, axis=0) / 4).max() <= 2


@pytest.mark.parametrize(("size", "each"), [(1000, 64), (100, 64), (64, 64), (12, 5), (7, 64)])
def test_rounds_are_reshuffled(size, each):
    _, rows = batches(Ratios(each, {0: 1}), [size, 1], 40 * size // each + 1)
    rounds = rows.ravel()[: 40 * size].reshape(40, size)
    assert len({tuple(this_round) for this_round in rounds}) > 35


@pytest.mark.parametrize(("num_classes", "picks"), [(10, 5), (11, 5), (7, 5)])
def test_few_classes_still_meet_in_most_combinations(num_classes, picks):
    classes, _ = batches(ClassBlocks(picks, 1), [5] * num_classes, 4000)
    possible = len(list(itertools.combinations(range(num_classes), picks)))
    assert len({frozenset(batch) for batch in classes}) > 0.95 * possible


def test_records_of_any_two_blocks_meet():
    _, rows = batches(Ratios(4, {0: 1}), [64, 1], 20_000)
    assert len({pair for batch in rows for pair in itertools.combinations(sorted(batch), 2)}) == 64 * 63 // 2


def test_every_record_is_as_likely_to_open_a_round():
    _, rows = batches(Ratios(1, {0: 1}), [37, 1], 37 * 3700)
    assert 60 < np.bincount(rows[::37, 0]).min() <= np.bincount(rows[::37, 0]).max() < 140


def test_seeds_and_workers_have_streams_of_their_own():
    streams = [batches(Equal(8), [50, 50], 9, seed=s, worker=w)[1] for s in range(3) for w in range(3)]
    assert len({stream.tobytes() for stream in streams}) == 9


def test_a_new_recipe_is_one_small_class():
    @dataclasses.dataclass(frozen=True)
    class Pairs(Recipe):
        batch_size: int

        def schedule(self, classes):
            return Runs(len(classes), self.batch_size, 2)

    classes, rows = batches(Pairs(6), [9, 4, 7], 30)
    assert classes[0].tolist() == [0, 0, 1, 1, 2, 2]
    check_rounds(rows[classes == 1], 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Equal(0), "batch_size must be a whole number from 1 .* not 0"),
        (lambda: Equal(6.4), "not 6.4"),
        (lambda: Equal(True), "not True"),
        (lambda: Equal(2**22 + 1), "to 4,194,304"),
        (lambda: ClassBlocks(3, 2**22), "batch size of ClassBlocks .* to 4,194,304"),
        (lambda: ClassRuns(8, -1), "run_length"),
        (lambda: Ratios(8, [1, 2]), "dict of label to weight"),
        (lambda: Ratios(8, {0: 1, 1: -0.5}), "class 1 .* not -0.5"),
        (lambda: Ratios(8, {0: float("nan")}), "not nan"),
        (lambda: Ratios(8, {0: 0, 1: 0.0}), "at least one weight above 0"),
        (lambda: Ratios(8, {0: 1, 9: 0}), "names 9, but the 4 classes are 0, 1, 2, 3"),
        (lambda: Ratios(8, {0: 1, "0": 2}), "more than once"),
        (lambda: Ratios(8, {3: 1}), "weight to 3, with 0 records"),
        (lambda: Tempered(8, 2), "from 0 to 1, not 2"),
        (lambda: ClassBlocks(4, 2), "needs 4 different classes, but only 3"),
        (lambda: Episodes(4, 1, 1), "needs 4 different classes, but only 3"),
        (lambda: Episodes(2, 1, 4), "needs 5 records .* down to 3: 2"),
        (lambda: 64, r"such as Equal\(batch_size=64\), not 64"),
    ],
)
def test_a_bad_recipe_is_refused_with_the_numbers(make, message):
    with pytest.raises(BalanceError, match=message):
        resolve(make(), [9, 9, 3, 0])


def test_single_class_needs_two_classes():
    with pytest.raises(BalanceError, match="use Ratios with one entry"):
        resolve(SingleClass(4), [5, 0])


def test_recipes_and_plans_load_no_framework():
    code = (
        "import sys, tfx_balance.planning.plan; from tfx_balance import Equal;"
        "assert not {'tensorflow', 'tfx', 'apache_beam'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
