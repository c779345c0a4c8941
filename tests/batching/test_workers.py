"""One stream and one eval pass, shared by workers and mixed over spans, on row numbers alone."""

import hashlib
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.recipe_cases import (
    SIZES,
    check_steps,
    classes_and_rows,
    contents,
    counts_by_step,
    recipes_for,
)
from tfx_balance import (
    BalancedSampler,
    BalanceError,
    ClassBlocks,
    Equal,
    Phases,
    Progressive,
    Ratios,
    RepeatFactors,
    SingleClass,
    Tempered,
)
from tfx_balance.batching.passes import Pass
from tfx_balance.batching.stream import Stream


def together(pools, recipe, place, steps, workers, seed=0):
    """The classes and the pool rows of all workers, each of shape (steps, workers, batch size)."""
    each = [
        classes_and_rows(pools, recipe, place, steps, seed=seed, worker=worker, workers=workers)
        for worker in range(workers)
    ]
    return np.array(each).transpose(1, 2, 0, 3)


@st.composite
def cases(draw):
    sizes = np.array(draw(st.lists(SIZES | st.sampled_from([500, 2001]), min_size=2, max_size=8)))
    cuts = sorted(draw(st.lists(st.sampled_from([0, 0.1, 0.5, 0.7]), max_size=2)))
    kept = np.diff(np.outer([0, *cuts, 1], sizes).astype(int), axis=0)
    return contents(kept, draw(st.integers(1, 9))), draw(recipes_for(sizes.tolist()))


@settings(max_examples=40)
@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@given(cases(), st.integers(0, 3))
def test_workers_share_out_the_batches_and_the_records_of_one_stream(workers, case, seed):
    pools, recipe = case
    classes, rows = together(pools, recipe, 0, 30, workers, seed)
    check_steps(pools.sizes, classes, rows)
    alone = np.array(classes_and_rows(pools, recipe, 0, 30 * workers, seed=seed)).reshape(2, *classes.shape)
    for step in range(30):
        assert sorted(classes[step].tolist()) == sorted(alone[0, step].tolist())
        records = (classes[step] * 10_000 + rows[step], alone[0, step] * 10_000 + alone[1, step])
        assert (np.sort(records[0], axis=None) == np.sort(records[1], axis=None)).all()


@settings(max_examples=40)
@given(
    cases(), st.lists(st.tuples(st.sampled_from([1, 2, 3, 4, 8]), st.integers(1, 9)), min_size=2, max_size=4)
)
def test_a_change_in_the_number_of_workers_skips_and_repeats_nothing(case, legs):
    pools, recipe = case
    place, seen = 0, []
    for workers, steps in legs:
        assert Stream(pools, recipe, workers=workers).first_batch(place / workers) == place
        classes, rows = together(pools, recipe, place, steps, workers)
        seen += (classes * 10_000 + rows).ravel().tolist()
        place += workers * steps
    classes, rows = classes_and_rows(pools, recipe, 0, place)
    assert sorted(seen) == sorted((classes * 10_000 + rows).ravel().tolist())


@settings(max_examples=40)
@given(cases(), st.sampled_from([2, 3, 8]))
def test_a_worker_resumes_at_any_step(case, workers):
    stream = Stream(*case, worker=1, workers=workers)
    whole, stream = stream.rows(0, 12), pickle.loads(pickle.dumps(stream))
    for step in range(12):
        assert (stream.rows(stream.first_batch(step), 1) == whole[step]).all()


@st.composite
def phased_cases(draw):
    """Phases that take ever more from some pools, so that small and large pools change their order."""
    sizes = draw(st.lists(st.sampled_from([3, 10, 33, 90, 200, 900, 3000]), min_size=2, max_size=4))
    kept = np.diff(np.outer(draw(st.sampled_from([[0, 1], [0, 0.3, 0.5, 1]])), sizes).astype(int), axis=0)
    phase = recipes_for(sizes, draw(st.sampled_from([5, 32, 70])))
    later = draw(st.dictionaries(st.integers(1, 100), phase, min_size=1, max_size=4))
    return contents(kept, draw(st.integers(1, 9))), {0: draw(phase), **later}


@given(phased_cases(), st.sampled_from([1, 3, 8]))
def test_a_batch_does_not_depend_on_later_phases(case, workers):
    pools, phases = case
    whole = together(pools, Phases(phases), 0, 240 // workers, workers)
    check_steps(pools.sizes, *whole)
    for end in list(phases)[1:]:
        earlier = Phases({start: recipe for start, recipe in phases.items() if start < end})
        assert (together(pools, earlier, 0, end // workers, workers) == whole[:, : end // workers]).all()
    assert (together(pools, Phases(phases), 120, 120 // workers, workers) == whole[:, 120 // workers :]).all()


@pytest.mark.parametrize(
    "later", [Ratios(32, {2: 1}), Tempered(32, 1), Phases({0: Equal(32), 9: SingleClass(32)})]
)
def test_a_resumed_run_may_add_a_phase(later):
    pools = contents([900, 90, 10])
    before = classes_and_rows(pools, Phases({0: Equal(32)}), 0, 50)
    after = classes_and_rows(pools, Phases({0: Equal(32), 50: later}), 0, 50)
    assert np.array_equal(before, after)


def test_a_class_that_a_later_phase_draws_more_is_still_streamed_by_whole_blocks():
    pools, recipe = contents([4_000_000, 40_000], 64), Phases({0: Tempered(128, 1), 1000: Equal(128)})
    rows = Stream(pools, recipe, worker=3, workers=8).rows(8000, 2000)
    assert fetched(rows, 64, 8000) < 2


def test_the_check_of_steps_rejects_workers_with_streams_of_their_own():
    pools = contents([128, 128])
    each = [classes_and_rows(pools, Equal(16), 0, 8, seed=seed) for seed in range(2)]
    with pytest.raises(AssertionError):
        check_steps(pools.sizes, *np.array(each).transpose(1, 2, 0, 3))


def test_the_sum_of_the_workers_follows_the_recipe():
    pools = contents([13, 40, 100, 1000, 25] * 2)
    classes, rows = together(pools, Equal(15), 0, 50, 8)
    assert (counts_by_step(classes.reshape(50, -1), 10) == 12).all()
    check_steps(pools.sizes, classes, rows)


def test_workers_draw_different_classes_of_many():
    pools = contents([20] * 1000)
    for recipe in (Equal(100), Tempered(100, 0.5)):
        assert counts_by_step(
            together(pools, recipe, 0, 30, 8)[0].reshape(30, -1), 1000
        ).max() <= 1 + isinstance(recipe, Tempered)


@pytest.mark.parametrize("workers", [2, 3, 8])
@pytest.mark.parametrize(
    "recipe", [Equal(1), Equal(15), Ratios(1, dict.fromkeys(range(10), 1)), SingleClass(2)]
)
def test_each_worker_gets_every_class_its_share(recipe, workers):
    classes, _ = classes_and_rows(contents([50] * 10), recipe, 0, 4000, workers=workers)
    assert np.bincount(classes.ravel()) / classes.size == pytest.approx([0.1] * 10, abs=0.012)


@pytest.mark.parametrize("workers", [2, 3, 8])
@pytest.mark.parametrize("num_classes", [2, 3, 4, 9, 16, 17, 60])
def test_single_class_changes_class_on_each_worker(num_classes, workers):
    classes, _ = together(contents([5] * num_classes), SingleClass(2), 0, 300, workers)
    assert np.diff(classes, axis=0).all()


def test_many_workers_share_no_record_of_a_step_that_takes_a_third_of_the_pool():
    pools = contents([600, 2000])
    check_steps(pools.sizes, *together(pools, Equal(8), 0, 40, 50))


@pytest.mark.parametrize("options", [{"worker": 2, "workers": 2}, {"workers": 0}, {"worker": -1}])
def test_a_worker_must_be_one_of_the_workers(options):
    with pytest.raises(BalanceError, match=r"workers? must be a whole number"):
        BalancedSampler([0, 1], Equal(2), **options)
    with pytest.raises(BalanceError, match=r"workers? must be a whole number"):
        Pass(contents([5, 5]), **options)


@pytest.mark.parametrize("start_step", [0.3, -0.5, float("nan"), True, "3"])
def test_a_start_between_two_batches_is_refused(start_step):
    with pytest.raises(BalanceError, match="start_step must be a whole number"):
        BalancedSampler([0, 1], Equal(2), workers=2, start_step=start_step)


def fetched(rows, block_rows, piece_rows):
    """Rows fetched for each distinct row of a piece, by a reader that keeps no block between its pieces."""
    pieces = np.array_split(rows.ravel(), rows.size // piece_rows)
    return sum(len(np.unique(piece // block_rows)) * block_rows for piece in pieces) / rows.size


@pytest.mark.parametrize(
    ("num_classes", "block_rows", "recipe", "workers", "most"),
    [
        (10, 64, Equal(128), 1, 1.5),
        (10, 128, Equal(128), 8, 2),
        (10, 128, Equal(640), 8, 2),
        (10, 128, Tempered(128, 0.5), 8, 2),
        (1000, 16, Equal(128), 1, 2),
        (1000, 16, ClassBlocks(32, 4), 1, 2),
    ],
)
def test_a_streaming_reader_fetches_little_more_than_it_gives(num_classes, block_rows, recipe, workers, most):
    """Two million records, read in pieces of 50,000: a quarter of a budget of 10%."""
    pools = contents([2_048_000 // num_classes] * num_classes, block_rows)
    rows = Stream(pools, recipe, worker=workers // 2, workers=workers).rows(0, 200_000 // 128)
    assert fetched(rows, block_rows, 50_000) <= most


def test_taking_every_eighth_batch_would_fetch_far_more():
    rows = Stream(contents([204_800] * 10, 128), Equal(128)).rows(0, 4000)[::8]
    assert fetched(rows, 128, 50_000) > 6


@pytest.mark.parametrize("workers", [1, 8])
@pytest.mark.parametrize(("span_rows", "block_rows"), [(7, 20), (50, 20), (1000, 31), (20_000, 256)])
def test_a_batch_draws_on_many_of_a_hundred_spans(span_rows, block_rows, workers):
    pools = contents(np.full((100, 2), span_rows), block_rows)
    classes, rows = classes_and_rows(pools, Equal(128), 0, 200, workers=workers)
    spans = [len(set(batch)) for batch in (rows[classes == 0] // span_rows).reshape(200, 64)]
    assert np.mean(spans) >= 40
    assert np.quantile(spans, 0.05) >= 24


def test_pooled_spans_are_read_by_whole_blocks():
    pools = contents(np.full((3, 1), 100_003), 64)
    rows = Stream(pools, Equal(64)).rows(0, 2000)
    assert len(np.unique(rows // 100_003 * 10**6 + rows % 100_003 // 64)) * 64 < 1.05 * rows.size


def pass_rows(pools, pieces, **options):
    share = Pass(pools, **options)
    found = [share.chunk(number, pieces) for number in range(pieces)]
    rows = np.concatenate([piece.rows for piece in found])
    assert len(rows) == len(share)
    assert (
        np.concatenate([piece.y for piece in found]) == np.searchsorted(pools.sizes.cumsum(), rows, "right")
    ).all()
    return rows


@settings(max_examples=60)
@given(cases(), st.sampled_from([1, 2, 3, 8, 50]), st.integers(1, 5))
def test_an_eval_pass_gives_each_row_to_one_worker(case, workers, pieces):
    pools, _ = case
    shares = [pass_rows(pools, pieces, worker=worker, workers=workers) for worker in range(workers)]
    assert np.sort(np.concatenate(shares)).tolist() == list(range(pools.sizes.sum()))
    assert np.ptp([len(share) for share in shares]) <= 1


def test_the_start_of_an_eval_pass_is_a_fair_sample_of_spans_and_classes():
    rows = pass_rows(contents(np.tile([3000, 1000], (100, 1)), 32), 10)[:1000]
    assert 720 < (rows < 300_000).sum() < 780
    assert len(set(rows[rows < 300_000] // 3000)) == 100


@pytest.mark.parametrize(("num_classes", "block_rows"), [(10, 128), (1000, 16)])
@pytest.mark.parametrize("workers", [1, 8])
def test_an_eval_pass_fetches_each_block_about_once(num_classes, block_rows, workers):
    pools = contents([512_000 // num_classes] * num_classes, block_rows)
    shares = [Pass(pools, worker=worker, workers=workers) for worker in range(workers)]
    pieces = [share.chunk(number, 32 // workers) for share in shares for number in range(32 // workers)]
    assert sum(len(np.unique(piece.rows // block_rows)) for piece in pieces) * block_rows < 1.02 * 512_000


def test_the_order_is_the_same_on_every_machine_and_numpy_release():
    """Runs resume across releases, so a change to this digest needs an upgrade step."""
    digest = hashlib.sha256()
    phases = Phases({0: Progressive(32, 50), 90: RepeatFactors(32, 0.1)})
    for kept in ([[40_003, 900, 70, 9]], [[40_003, 900, 70, 9], [5000, 0, 11, 3]]):
        pools = contents(kept, 16)
        for workers in (1, 3):
            for recipe in (Equal(3), Tempered(50, 0.5), ClassBlocks(2, 4), SingleClass(4), phases):
                stream = Stream(pools, recipe, seed=7, worker=workers - 1, workers=workers)
                digest.update(np.vstack([stream.rows(0, 100), stream.rows(10**9, 9)]).astype("<i8").tobytes())
            piece = Pass(pools, worker=workers - 1, workers=workers).chunk(1, 3)
            digest.update(piece.rows.astype("<i8").tobytes())
    assert digest.hexdigest()[:16] == "b0886a488714048f"
