"""`BalancedSampler`, with labels in each form. torch_training.py runs it under PyTorch."""

import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.recipe_cases import (
    SIZES,
    check_cycles,
    check_shares,
    check_steps,
    counts_by_step,
    recipes_for,
)
from tfx_balance import (
    BalancedSampler,
    BalanceError,
    ClassRuns,
    ClassSummary,
    Equal,
    Phases,
    Progressive,
    Ratios,
    Recipe,
    RepeatFactors,
    Shares,
    Tempered,
)

Y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [40, 12, 8]))
SEX = np.arange(60) % 2


def take(sampler, steps):
    passes = itertools.chain.from_iterable(itertools.repeat(sampler))
    return np.array(list(itertools.islice(passes, steps)))


@settings(max_examples=40)
@given(st.lists(SIZES, min_size=2, max_size=6).flatmap(lambda s: st.tuples(st.just(s), recipes_for(s))))
def test_every_recipe_keeps_its_promises(case):
    sizes, recipe = case
    labels = np.repeat(np.arange(len(sizes)), sizes)
    nth = np.concatenate([np.arange(size) for size in sizes])
    rows = take(BalancedSampler(labels, recipe), 40)
    check_shares(recipe, sizes, labels[rows])
    check_cycles(sizes, labels[rows], nth[rows])
    rows = np.stack(
        [take(BalancedSampler(labels, recipe, worker=w, workers=3), 15) for w in range(3)], axis=1
    )
    check_steps(sizes, labels[rows], nth[rows])


def test_a_pass_is_an_epoch_and_the_next_goes_on():
    sampler, whole = BalancedSampler(Y, Equal(12)), take(BalancedSampler(Y, Equal(12)), 40).tolist()
    assert len(sampler) == 10 == ClassSummary.from_labels(Y).steps_per_epoch(Equal(12))
    assert len(BalancedSampler(Y, Equal(12), workers=4)) == 3
    iter(sampler)
    assert list(sampler) == whole[:10]
    assert set(itertools.chain(*whole[:10])) == set(range(60))
    assert list(itertools.islice(sampler, 3)) == whole[10:13]
    assert sampler.step == 13
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == whole[13:23] != whole[:10]
    sampler.step = 5
    assert list(sampler) == list(BalancedSampler(Y, Equal(12), start_step=5)) == whole[5:15]
    assert {type(row) for row in whole[0]} == {int}


WHOLE = take(BalancedSampler(Y, Equal(12)), 80).tolist()


def test_set_epoch_chooses_the_epoch():
    sampler = BalancedSampler(Y, Equal(12))
    for epoch in (4, 4, 0, 1):
        sampler.sampler.set_epoch(epoch)
        assert list(sampler) == WHOLE[10 * epoch : 10 * epoch + 10]
    assert list(sampler) == WHOLE[20:30]
    short = BalancedSampler(Y, Equal(12), steps_per_epoch=3)
    short.set_epoch(5)
    assert (len(short), list(short)) == (3, WHOLE[15:18])


@pytest.mark.parametrize("first_epoch", [0, 3, 4, 6])
@pytest.mark.parametrize("by_state", [False, True])
def test_a_resumed_sampler_goes_on_however_the_epochs_are_counted(first_epoch, by_state):
    stopped = BalancedSampler(Y, Equal(12))
    take(stopped, 45)
    sampler, seen = BalancedSampler(Y, Equal(12), start_step=0 if by_state else 45), []
    if by_state:
        sampler.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    for epoch in range(first_epoch, first_epoch + 3):
        sampler.set_epoch(epoch)
        seen += sampler
    assert seen == WHOLE[45 : 70 if by_state or first_epoch == 4 else 75]


def test_a_state_fits_the_same_stream_with_more_phases_or_other_workers():
    def sampler(labels=Y, phases=(), **arguments):
        return BalancedSampler(labels, Phases({0: Equal(12), **dict(phases)}), **arguments)

    stopped = sampler(workers=2)
    list(stopped)
    state, phases = stopped.state_dict(), {10: Ratios(12, {0: 1, 2: 5})}
    resumed = sampler(phases=phases)
    resumed.load_state_dict(state)
    assert list(resumed) == list(sampler(phases=phases, start_step=10))
    for other in (
        sampler(seed=1),
        sampler(Y[1:]),
        sampler(phases={9: Equal(12)}),
        BalancedSampler(Y, Equal(12)),
        sampler(np.roll(Y, 1)),
    ):
        with pytest.raises(
            BalanceError, match="after 10 batches of other data, another seed or another recipe"
        ):
            other.load_state_dict(state)
    with pytest.raises(BalanceError, match="takes what state_dict returned"):
        resumed.load_state_dict({"step": 3})


class Weighted(Recipe):
    """Its `repr` shows no weights."""

    def __init__(self, *weights):
        object.__setattr__(self, "weights", weights)

    def schedule(self, classes):
        return Shares(12, self.weights)


@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (Weighted(1, 2, 3), Ratios(12, {2: 6, 1: 4, 0: 2}), Weighted(3, 2, 1)),
        (Tempered(8, 1), Tempered(8, 1.0), Tempered(8, 0.999)),
        (Ratios(4, {0: 1, 1: 1}), Ratios(4, {0: 1, 1: 1, 2: 0}), Ratios(4, {0: 1, 2: 1})),
        (ClassRuns(4, 5000), ClassRuns(4, np.int64(5000)), ClassRuns(4, 5001)),
        (Progressive(8, 10**6), Progressive(8, 10**6), Progressive(8, 10**6 + 1)),
        (Phases({0: Ratios(4, {1: 1, 2: 1})}), Phases({0: Ratios(4, {1: 1, 2: 1}), 9: Equal(4)}), Equal(4)),
    ],
)
def test_a_state_fits_the_recipes_that_give_its_batches_and_no_others(saved, same, other):
    whole, resumed = take(BalancedSampler(Y, saved), 8), BalancedSampler(Y, same)
    state = BalancedSampler(Y, saved, start_step=5).state_dict()
    resumed.load_state_dict(state)
    assert np.array_equal(take(resumed, 3), whole[5:])
    with pytest.raises(BalanceError, match="another recipe"):
        BalancedSampler(Y, other).load_state_dict(state)


@pytest.mark.parametrize(
    ("recipe", "digests"),
    [
        (Equal(12), ["5c393b9e450fa0ae", "52620a87ffbd81be"]),
        (Tempered(12, 0.5), ["6c204ac2fd71ae1d", "1eb2eca2b4944fa0"]),
        (
            Phases({0: Progressive(12, 4), 5: Ratios(12, {0: 1, 2: 5}), 50: Equal(12)}),
            ["6cbb902ba23f22e8", "e67024db15d5f350"],
        ),
    ],
)
def test_stored_states_load(recipe, digests):
    """The first digest is one that release 0.3.0 saved, and the second is today's."""
    labels = np.repeat([0, 1, 2], [40, 12, 8])
    for digest in digests:
        sampler = BalancedSampler(labels, recipe)
        sampler.load_state_dict({"batch_index": 7, "digest": digest, "epoch_end": 10})
        assert list(sampler) == take(BalancedSampler(labels, recipe), 10)[7:].tolist()


def test_an_epoch_that_is_set_after_a_loader_has_fetched_ahead_is_refused():
    sampler = BalancedSampler(Y, Equal(12))
    next(running := iter(sampler))
    sampler.set_epoch(0)
    assert next(running) == WHOLE[1]
    sampler.set_epoch(4)
    with pytest.raises(BalanceError, match=r"would be trained on again.* start_step"):
        next(running)


def test_the_bins_of_pandas_are_labels_in_the_order_of_their_edges():
    bins = pd.qcut(pd.Series([*range(1, 21), None]) ** 2, 4)
    summary = ClassSummary.from_labels(bins)
    assert summary.counts == dict.fromkeys(map(str, bins.cat.categories), 5)
    assert summary.classes == list(map(str, bins.cat.categories)) != sorted(summary.classes)
    assert BalancedSampler({"y": bins.index % 2, "size": bins}, Equal(4)).unlabelled == 0
    assert BalancedSampler(bins, Equal(4)).unlabelled == 1


def test_a_long_epoch_has_no_seams():
    labels = np.repeat([0, 1], [100_000, 300])
    rows = np.array(list(BalancedSampler(labels, Equal(100))))
    assert np.array_equal(np.sort(rows[labels[rows] == 0]), np.arange(100_000))


def test_sorted_rows_are_mixed_and_seeds_differ():
    labels = np.repeat([0, 1], 10_000)
    first, other = (next(iter(BalancedSampler(labels, Ratios(1000, {0: 1}), seed=seed))) for seed in (0, 1))
    assert np.bincount(np.array(first) // 1000, minlength=10).min() > 65
    assert len(set(first) & set(other)) < 150


NAMES = np.array(["ant", "bee", "cat"])[Y]


@pytest.mark.parametrize(
    "labels",
    [
        Y.tolist(),
        tuple(Y.tolist()),
        list(Y),
        Y.astype(np.uint8),
        Y.astype(np.float32),
        2 * Y - 1,
        Y * 10**12,
        Y[:, None],
        Y[:, None].tolist(),
        [np.array(each) for each in Y],
        np.eye(3)[Y],
        np.eye(3, dtype=int)[Y].tolist(),
        NAMES,
        NAMES.tolist(),
        NAMES.astype(bytes),
        NAMES.astype(object),
        np.array(["2", "10", "11"])[Y],
        pd.Series(Y, index=np.arange(60)[::-1]),
        pd.Series(Y, dtype="Int64"),
        pd.Series(NAMES, dtype="category"),
        pd.DataFrame({"label": NAMES}),
        pd.cut(pd.Series(Y * 7 + 3), [2, 9, 11, 100]),
        pd.cut(Y * 7.5, 3),
        pa.array(NAMES),
        pa.table({"label": Y}),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_each_form_of_labels_gives_the_same_batches(labels):
    assert list(BalancedSampler(labels, Equal(7))) == list(BalancedSampler(Y, Equal(7)))


@pytest.mark.parametrize(
    "labels",
    [
        [0, None, 1, None],
        np.array([0, np.nan, 1, np.nan]),
        ["a", float("nan"), "b", None],
        pd.Series([0, None, 1, None], dtype="Int64"),
        [(0, "F"), (None, "F"), (1, None), (None, None)],
    ],
)
def test_rows_without_a_label_are_counted_and_never_drawn(labels):
    sampler = BalancedSampler(labels, Equal(2))
    assert (list(sampler), sampler.unlabelled) == ([[0, 2]], 2)


@pytest.mark.parametrize(
    "labels",
    [
        list(zip(Y, SEX, strict=True)),
        (Y, SEX),
        {"y": Y.tolist(), "sex": SEX},
        pd.DataFrame({"y": Y, "sex": SEX}),
        pd.Series(zip(Y, SEX, strict=True)),
    ],
)
def test_tuples_and_columns_are_a_label_with_attributes(labels):
    rows = take(BalancedSampler(labels, Equal(12)), 20)
    assert (counts_by_step(2 * Y[rows] + SEX[rows], 6) == 2).all()
    rows = take(BalancedSampler(labels, Ratios(4, {(1, 0): 1})), 20)
    assert (Y[rows] == 1).all() and not SEX[rows].any()


UNKNOWN = np.where(np.arange(60) < 5, -1, Y)


@pytest.mark.parametrize(
    ("form", "multi_label"),
    [(np.array, False), (lambda y: {"y": y, "sex": SEX}, False), (lambda y: [[each, 7] for each in y], True)],
)
def test_a_negative_label_beside_0_must_be_explained(form, multi_label):
    def sampler(y, **arguments):
        return BalancedSampler(form(y), Equal(12), multi_label=multi_label, **arguments)

    with pytest.raises(BalanceError, match=r"negative label -1 beside 0.*ignore_labels=\[-1\]"):
        sampler(UNKNOWN)
    assert list(sampler(UNKNOWN, ignore_labels=[-1])) == list(sampler(np.where(UNKNOWN < 0, np.nan, Y)))
    classes = [-1, 0, 1, 2, 7] if multi_label else [-1, 0, 1, 2]
    assert list(sampler(UNKNOWN, classes=classes)) == list(sampler(UNKNOWN + 1))


def test_classes_give_y_also_to_a_class_without_rows():
    summary = ClassSummary.from_labels(NAMES, classes=["cat", "dog", "ant"], ignore_labels=["bee"])
    assert (summary.y, summary.counts) == ({"cat": 0, "dog": 1, "ant": 2}, {"cat": 8, "dog": 0, "ant": 40})
    assert summary.logit_offsets(Equal(4)) == pytest.approx(np.log([1 / 3, 1, 5 / 3]))
    assert ClassSummary.from_labels([-1, 1, 1]).y == {-1: 0, 1: 1}
    assert BalancedSampler(np.eye(3)[Y], Equal(4), ignore_labels=[1]).unlabelled == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": [0, 1]}, "has 2, outside classes"),
        ({"classes": [0, 1, 2, 2]}, "more than once"),
        ({"classes": {0, 1, 2}}, "Pass a list"),
        ({"ignore_labels": -1}, "must be a list"),
        ({"classes": [0, 1, 2], "ignore_labels": [2]}, "Both classes and ignore_labels name 2"),
        ({"ignore_labels": [0, 1, 2]}, "No row has a label"),
    ],
)
def test_bad_classes_are_refused_in_plain_text(arguments, message):
    with pytest.raises(BalanceError, match=message) as refusal:
        BalancedSampler(Y, Equal(4), **arguments)
    error = pickle.loads(pickle.dumps(refusal.value))
    assert error.args == refusal.value.args == (str(error),) and "\0" not in str(error)
    assert error.message == refusal.value.message


SETS = [[0]] * 60 + [[1]] * 20 + [[0, 2]] * 5 + [[1, 2, 2]] * 5 + [[]] * 10
HOT = np.array([[label in each for label in range(3)] for each in SETS])


@pytest.mark.parametrize(
    ("labels", "multi_label"),
    [
        (HOT, False),
        (HOT.astype(int).tolist(), False),
        (list(HOT.astype(np.float32)), False),
        (scipy.sparse.csr_matrix(HOT), False),
        (pd.DataFrame(HOT), True),
        (SETS, True),
        ([tuple(each) for each in SETS], True),
        (pd.Series([{"abc"[label] for label in each} for each in SETS]), True),
    ],
)
def test_a_multi_label_row_goes_by_its_rarest_label(labels, multi_label):
    rows = take(BalancedSampler(labels, RepeatFactors(120, 0.9), multi_label=multi_label), 10)
    stratum = np.repeat([0, 1, 2, 3], [60, 20, 10, 10])
    weights = np.array([60 * (0.9 / 0.65) ** 0.5, 20 * (0.9 / 0.25) ** 0.5, 10 * 3, 10])
    assert np.abs(counts_by_step(stratum[rows], 4) - 120 * weights / weights.sum()).max() < 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([], "labels is empty"),
        ("label", "a list or an array .* not str"),
        (iter([0, 1]), "not list_iterator"),
        (np.array(3), "single value 3"),
        ([None, None], "No row has a label"),
        ([0.5, 1.0], r"holds 0.5, .* numpy.digitize"),
        ([0, float("inf")], "holds inf"),
        ([0, "a"], "mixes numbers and strings"),
        ([0, {}], "a whole number or a string"),
        (range(100), "100 different values in 100 rows"),
        (np.column_stack([Y, SEX]), "pass a dict of columns"),
        (np.zeros((4, 2, 2)), "several values for each row"),
        (SETS, "pass multi_label=True"),
        ([(0, 1), (0,)], "tuples of different lengths"),
        (pd.DataFrame(HOT), "3 columns of labels hold only 0 and 1"),
        ({"y": Y, "sex": SEX[:9]}, "60 in y, 9 in sex"),
        ({"a.png": 0, "b.png": 1}, "must hold columns"),
        ({"y": Y, "age": SEX + 0.5}, "age holds 0.5"),
    ],
)
def test_bad_labels_are_refused_with_the_way_out(labels, message):
    with pytest.raises(BalanceError, match=message):
        BalancedSampler(labels, Equal(4))


def test_the_sampler_imports_numpy_alone():
    code = (
        "import sys, numpy; before = set(sys.modules); from tfx_balance import BalancedSampler, Equal;"
        "list(BalancedSampler([0, 1, 1], Equal(2)));"
        "loaded = {name.partition('.')[0] for name in set(sys.modules) - before};"
        "assert loaded - sys.stdlib_module_names - {'numpy'} == {'tfx_balance'}, loaded"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
