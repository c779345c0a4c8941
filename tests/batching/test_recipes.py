"""The recipes' contract, on row numbers alone. test_reading.py repeats it on real artifacts."""

import dataclasses
import itertools
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.recipe_cases import (
    SIZES,
    check_cycles,
    check_rounds,
    check_shares,
    classes_and_rows,
    contents,
    counts_by_step,
    recipes_for,
)
from tfx_balance import (
    BalancedSampler,
    BalanceError,
    ClassBlocks,
    ClassRuns,
    Draws,
    Episodes,
    Equal,
    Phases,
    Progressive,
    Ratios,
    Recipe,
    RepeatFactors,
    Runs,
    Schedule,
    Shares,
    SingleClass,
    Tempered,
)
from tfx_balance.batching import recipes
from tfx_balance.batching.stream import Stream, stream_key


def resolve(recipe, sizes):
    return recipes.resolve(recipe, contents(sizes))


def batches(recipe, sizes, steps, start=0, block_rows=4, seed=0):
    """The class and the pool row of every example, as arrays of shape (steps, batch size)."""
    return classes_and_rows(contents(sizes, block_rows), recipe, start, steps, seed=seed)


CASES = st.lists(SIZES, min_size=2, max_size=12).flatmap(lambda s: st.tuples(st.just(s), recipes_for(s)))


@settings(max_examples=250)
@given(CASES, st.integers(1, 9), st.integers(0, 3))
def test_shares_cycles_and_seams(case, block_rows, seed):
    sizes, recipe = case
    classes, rows = batches(recipe, sizes, 120, block_rows=block_rows, seed=seed)
    check_shares(recipe, sizes, classes)
    check_cycles(sizes, classes, rows)


@given(CASES, st.sampled_from([0, 40, 10**9, 10**12 - 20]))
def test_resuming_at_any_step_continues_exactly(case, first):
    sizes, recipe = case
    whole = np.array(batches(recipe, sizes, 12, start=first))
    for step in range(1, 12):
        resumed = batches(recipe, sizes, 12 - step, start=first + step)
        assert (np.array(resumed) == whole[:, step:]).all()


@given(CASES, st.integers(0, 3))
def test_an_epoch_is_the_fewest_steps_that_show_every_record(case, seed):
    sizes, recipe = case
    stream = Stream(contents(sizes), recipe, seed=seed)
    steps = stream.steps_per_epoch()
    classes, rows = batches(recipe, sizes, steps + 100, seed=seed)
    records = classes * 1000 + rows
    assert len(np.unique(records)) == len(np.unique(records[:steps])) > len(np.unique(records[: steps - 1]))
    assert isinstance(recipe, Phases) or len(np.unique(records)) == sum(sizes[c] for c in stream.drawn)


def test_totals_do_not_drift_in_a_billion_steps():
    sizes = (1 + 5000 / np.arange(1, 3001)).astype(int)
    _, schedule = resolve(Tempered(128, 1), sizes)
    draws = schedule.draws(stream_key(0), 10**9, 1)
    for c in np.unique(draws.classes):
        earlier = draws.positions[draws.classes == c].min()
        assert abs(earlier - 10**9 * 128 * int(sizes[c]) / sizes.sum()) < 3


@pytest.mark.parametrize("recipe", [Equal(128), Tempered(128, 0.5), Progressive(128, 150)])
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


@pytest.mark.parametrize("size", [64, 200])
def test_records_of_other_blocks_meet(size):
    _, rows = batches(Ratios(4, {0: 1}), [size, 1], 50_000 if size > 64 else 20_000)
    met = np.zeros((size, size), bool)
    met[rows[:, :, None], rows[:, None, :]] = True
    assert met.all() if size == 64 else met.mean() > 0.85


def test_every_record_is_as_likely_to_open_a_round():
    _, rows = batches(Ratios(1, {0: 1}), [37, 1], 37 * 3700)
    assert 60 < np.bincount(rows[::37, 0]).min() <= np.bincount(rows[::37, 0]).max() < 140


def test_seeds_have_streams_of_their_own():
    assert len({batches(Equal(8), [50, 500], 9, seed=seed)[1].tobytes() for seed in range(9)}) == 9


@pytest.mark.parametrize(("size", "block_rows"), [(96, 1), (97, 4), (101, 4), (203, 2), (1000, 7), (5003, 8)])
def test_a_record_of_a_large_pool_comes_again_only_after_a_third_of_it(size, block_rows):
    _, rows = batches(Ratios(4, {0: 1}), [size, 1], 15 * size, block_rows=block_rows)
    places = np.argsort(rows.reshape(60, size), axis=1)
    assert (np.sort(rows.reshape(60, size)) == np.arange(size)).all()
    assert (size + np.diff(places, axis=0)).min() >= size / 3


@pytest.mark.parametrize("recipe", [Equal(999), ClassBlocks(250, 4), SingleClass(4)])
def test_thousands_of_small_pools_keep_their_cycles(recipe):
    sizes = 3 + np.arange(5000) % 30
    classes, rows = batches(recipe, sizes, 200_000 // resolve(recipe, sizes)[1].batch_size)
    times = np.bincount((classes * 40 + rows).ravel(), minlength=5000 * 40).reshape(5000, 40)
    in_pool = np.arange(40) < sizes[:, None]
    assert not times[~in_pool].any()
    assert (times.max(axis=1) - times.min(axis=1, where=in_pool, initial=99)).max() == 1
    assert np.ptp(times.sum(axis=1)) <= 4


@given(CASES, st.integers(0, 100), st.data())
def test_the_short_cuts_of_a_schedule_agree_with_its_draws(case, start, data):
    sizes, recipe = case
    (drawn, schedule), key = resolve(recipe, sizes), stream_key(0)
    whole = schedule.draws(key, 0, start + 20)
    counts = counts_by_step(whole.classes, len(drawn))
    steps = start + np.array(sorted(data.draw(st.sets(st.integers(0, 19), min_size=1))))
    classes = np.array(sorted(data.draw(st.sets(st.integers(0, len(drawn) - 1), min_size=1))))
    assert (np.array(schedule.picked(key, steps)[:2]) == np.array(whole[:2])[:, steps]).all()
    assert (schedule.counts(key, start, 20, classes) == counts[start:, classes]).all()
    assert (schedule.totals(key, start) == counts[:start].sum(axis=0)).all()


def plain_ramp(batch_size, sizes, steps):
    debts = [Fraction(0)] * len(sizes)
    for step in range(steps):
        done = Fraction(step, steps)
        ideal = [batch_size * ((1 - done) * Fraction(n, sum(sizes)) + done / len(sizes)) for n in sizes]
        counts = [int(each) for each in ideal]
        debts = [debt + each % 1 for debt, each in zip(debts, ideal, strict=True)]
        by_debt = sorted((c for c in range(len(sizes)) if ideal[c] % 1), key=debts.__getitem__, reverse=True)
        for c in by_debt[: batch_size - sum(counts)]:
            counts[c] += 1
            debts[c] -= 1
        yield counts


def test_progressive_gives_the_places_left_to_the_classes_that_are_owed_most():
    sizes = [1009, 211, 53, 7]
    classes, _ = batches(Progressive(10, 301), sizes, 301)
    assert counts_by_step(classes, 4).tolist() == list(plain_ramp(10, sizes, 301))


def test_one_stream_gives_the_steps_of_a_long_ramp_in_any_order():
    sizes = 1 + np.arange(300) % 40
    labels = np.repeat(range(300), sizes)
    whole = list(BalancedSampler(labels, Progressive(32, 2000), steps_per_epoch=2100))
    sampler = BalancedSampler(labels, Progressive(32, 2000), steps_per_epoch=50)
    for start in (1500, 3, 1990, 218, 1500, 2050, 0):
        sampler.step = start
        assert list(sampler) == whole[start : start + 50]


@pytest.mark.parametrize(
    ("batch_size", "sizes"),
    [(8, [900, 90, 10]), (6, [50, 50, 50]), (6, [10, 20, 30]), (2, [10**6, 3, 3, 1]), (4096, range(1, 41))],
)
def test_a_ramp_that_is_resumed_far_on_has_counted_every_draw(batch_size, sizes):
    key, steps = stream_key(0), 6000
    unbroken = resolve(Progressive(batch_size, steps), sizes)[1].counts(key, 0, steps, np.arange(len(sizes)))
    for start in (513, 4000, steps):
        resumed = resolve(Progressive(batch_size, steps), sizes)[1]
        assert (resumed.totals(key, start) == unbroken[:start].sum(axis=0)).all()
        assert (
            start == steps
            or (resumed.counts(key, start, 99, np.arange(len(sizes))) == unbroken[start:][:99]).all()
        )


def test_a_phase_of_episodes_has_a_y_of_its_own():
    found = Stream(contents([9] * 5), Phases({0: Equal(4), 2: Episodes(2, 1, 1)})).batches(0, 3)
    assert found.y.tolist() == [*found.strata[:2].tolist(), [0, 1, 0, 1]]


BY_SEX = [(0, "F")] * 300 + [(0, "M")] * 100 + [(1, None)] * 40 + [(1, "F")] * 10


@pytest.mark.parametrize(
    ("recipe", "counts"),
    [
        (Equal(128), [32, 32, 32, 32]),
        (Ratios(40, {0: 1, 1: 1}), [10, 10, 10, 10]),
        (Ratios(40, {(0, "M"): 1, ("1", None): 3}), [0, 10, 30, 0]),
        (Ratios(40, {0: 1, (1, "F"): 1}), [10, 10, 0, 20]),
    ],
)
def test_recipes_draw_from_strata(recipe, counts):
    stratum = np.repeat(range(4), [300, 100, 40, 10])
    rows = list(BalancedSampler(BY_SEX, recipe, steps_per_epoch=20))
    assert (counts_by_step(stratum[rows], 4) == counts).all()


def test_repeat_factors_go_by_all_records_with_the_label():
    tags, stratum = (
        [["A"]] * 60 + [["A", "B"]] * 4 + [["B"]] * 6 + [[]] * 30,
        np.repeat(range(3), [60, 10, 30]),
    )
    weights = np.array([60 * 0.9**0.5 / 0.8, 10 * 3, 30])
    rows = list(BalancedSampler(tags, RepeatFactors(8, 0.9), multi_label=True, steps_per_epoch=1000))
    assert np.bincount(stratum[rows].ravel()) == pytest.approx(8000 * weights / weights.sum(), abs=2)
    assert (stratum[list(BalancedSampler(tags, Ratios(8, {None: 1}), multi_label=True))] == 2).all()


@pytest.mark.parametrize("workers", [1, 3])
def test_weights_restore_the_natural_mix_at_every_step(workers):
    sizes = np.array([700, 200, 100])
    recipe = Phases({0: Progressive(600, 30), 60: Ratios(600, {0: 1, 2: 3}), 90: Tempered(600, 0.5)})
    found = Stream(contents(sizes), recipe, worker=workers - 1, workers=workers, weights="natural").batches(
        0, 120 // workers
    )
    for step, (classes, weights) in enumerate(zip(found.strata, found.weights, strict=True)):
        natural = sizes * [1, 0, 1] if 60 <= step * workers < 90 else sizes
        assert np.bincount(classes, weights) / 600 == pytest.approx(natural / natural.sum(), rel=0.02)
    assert found.weights.dtype == np.float32


def test_a_new_recipe_is_one_small_class():
    @dataclasses.dataclass(frozen=True)
    class Pairs(Recipe):
        batch_size: int

        def schedule(self, classes):
            return Runs(len(classes), self.batch_size, 2)

    classes, rows = batches(Pairs(6), [9, 4, 7], 30)
    assert classes[0].tolist() == [0, 0, 1, 1, 2, 2]
    check_rounds(rows[classes == 1], 4)


def test_a_new_recipe_may_choose_its_classes_and_have_a_schedule_of_its_own():
    class Backwards(Schedule):
        def __init__(self, count):
            self.batch_size, self.shares, self.least, self.most = count, np.full(count, 1 / count), 1, 1

        def draws(self, key, start, steps):
            return Draws(*np.meshgrid(np.arange(self.batch_size)[::-1], np.arange(start, start + steps)))

    @dataclasses.dataclass(frozen=True)
    class Common(Recipe):
        def drawn(self, classes):
            return np.flatnonzero(classes.natural > 5)

        def schedule(self, classes):
            assert (list(classes.labels), classes.pool_sizes.tolist()) == ([0, 2], [9, 7])
            return Backwards(len(classes))

    classes, rows = batches(Phases({0: Common(), 4: Ratios(2, {2: 1})}), [9, 4, 7], 30)
    assert classes[3:5].tolist() == [[2, 0], [2, 2]]
    check_rounds(rows[classes == 2], 7)
    assert Stream(contents([9, 4, 7]), Common()).steps_per_epoch() == 9
    assert Shares(8, np.array([1.5, 0.5])).least.tolist() == [6, 2]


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
        (lambda: RepeatFactors(8, 20), "a share of the records, from 0 to 1, not 20"),
        (lambda: RepeatFactors(8, -1), "threshold must be a finite number"),
        (lambda: Progressive(8, 0), "steps must be a whole number from 1 to 10,000,000"),
        (lambda: Phases([Equal(8)]), "dict of first step to recipe"),
        (lambda: Phases({5: Equal(8)}), "starts at step 5. Add a recipe for step 0"),
        (lambda: Phases({0: Equal(8), 1.5: Equal(8)}), "step of Phases must be a whole number"),
        (lambda: Phases({0: Equal(8), 9: 8}), "but 9 has 8"),
        (lambda: Phases({0: Equal(8), 9: Equal(6)}), "differ in batch size: 8 from step 0, 6 from step 9"),
        (lambda: Phases({0: Equal(8), 9: ClassBlocks(2, 3)}), "differ in batch size"),
        (lambda: Phases({0: Equal(8), 9: Ratios(8, {7: 1})}), "names 7"),
        (lambda: Ratios(8, {0: 1, (0, "F"): 1}), "and also the whole class"),
        (lambda: Ratios(8, {(0, "F"): 1}), r"names \(0, 'F'\), but the 4 classes"),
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


def test_part_of_an_episode_is_not_split():
    with pytest.raises(
        BalanceError, match=r"has 6 examples, but split got 3.* distribute_datasets_from_function"
    ):
        Episodes(2, 1, 2).split({"x": np.zeros(3)})
