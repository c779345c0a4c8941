"""`choose_threshold`, against exact bounds and on made-up scores whose true figures are known."""

import contextlib
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

from tfx_balance import BalanceError, choose_threshold

RATE, APART = 0.05, 2.5
TARGETS = {"precision": 0.5, "recall": 0.8, "flagged": 0.05}


def sample(seed, count=2000):
    rng = np.random.default_rng(seed)
    y = rng.random(count) < RATE
    return y, rng.normal(APART * y)


def meets(name, threshold):
    found, alarms = RATE * stats.norm.sf(threshold - APART), (1 - RATE) * stats.norm.sf(threshold)
    truth = {"precision": found / (found + alarms), "recall": found / RATE, "flagged": found + alarms}[name]
    return truth <= TARGETS[name] if name == "flagged" else truth >= TARGETS[name]


def plain(seed):
    return *sample(seed), {}


def thinned(seed):
    y, scores = sample(seed, 6000)
    kept = y | (np.arange(len(y)) % 10 == 0)
    return y[kept], scores[kept], {"weights": np.where(y, 1, 10)[kept]}


def copied(seed):
    y, scores = sample(seed)
    return y.repeat(5), scores.repeat(5), {"groups": np.arange(len(y)).repeat(5)}


def misses(name, make, told=True):
    """A refusal breaks no promise."""
    missed = 0
    for y, scores, more in map(make, range(200)):
        with contextlib.suppress(BalanceError):
            threshold = choose_threshold(y, scores, **{name: TARGETS[name]}, **(more if told else {}))
            missed += not meets(name, threshold.value)
    return missed / 200


@pytest.mark.parametrize("make", [plain, thinned, copied])
@pytest.mark.parametrize("name", TARGETS)
def test_the_target_is_missed_about_as_often_as_the_confidence_allows(name, make):
    assert 0.01 <= misses(name, make) <= 0.14


@pytest.mark.parametrize(("name", "make"), [("precision", thinned), ("recall", copied)])
def test_it_is_missed_more_often_without_the_weights_or_groups(name, make):
    assert misses(name, make, told=False) > 0.2


def test_recall_and_flagged_stop_at_the_exact_binomial_bound():
    y, scores = np.ones(500), np.arange(500)
    allowed = stats.binom.ppf(0.1, 500, 0.2) - 1
    assert choose_threshold(y, scores, recall=0.8).value == allowed
    assert choose_threshold(y, scores, flagged=0.2).value == 500 - allowed


@pytest.mark.parametrize("name", TARGETS)
def test_the_estimates_are_those_of_the_flags_also_with_ties(name):
    y, scores, more = thinned(0)
    scores, weights = scores.round(1).astype(np.float32), more["weights"]
    threshold = choose_threshold(y, scores, **{name: TARGETS[name]}, **more)
    flags = scores >= threshold.value
    assert threshold.precision == pytest.approx(metrics.precision_score(y, flags, sample_weight=weights))
    assert threshold.recall == pytest.approx(metrics.recall_score(y, flags, sample_weight=weights))
    assert threshold.flagged == pytest.approx(np.average(flags, weights=weights))


@pytest.mark.parametrize("name", TARGETS)
def test_what_adds_no_evidence_changes_nothing(name):
    (y, scores), target = sample(0), {name: TARGETS[name]}
    expected = choose_threshold(y, scores, **target).value
    assert choose_threshold(y, scores, weights=np.full(len(y), 1000), **target).value == expected
    assert choose_threshold(y[::-1].tolist(), scores[::-1, None], **target).value == expected
    weightless = np.append(np.ones(len(y)), 0)
    assert choose_threshold([*y, 0], [*scores, 9], weights=weightless, **target).value == expected
    users = pd.Series([None, *(f"user-{i}" for i in range(1, len(y)))]).repeat(3)
    assert choose_threshold(y.repeat(3), scores.repeat(3), groups=users, **target).value == expected


def test_groups_of_independent_records_cost_little():
    y, scores = sample(0, 100_000)
    alone = choose_threshold(y, scores, recall=0.8)
    grouped = choose_threshold(y, scores, recall=0.8, groups=np.arange(len(y)) % 200)
    assert alone.recall <= grouped.recall < alone.recall + 0.01


def test_a_few_negatives_with_the_highest_scores_do_not_end_the_search():
    y, scores = sample(0, 10_000)
    y[np.argsort(scores)[-8:]] = False
    assert choose_threshold(y, scores, precision=0.5).recall > 0.7


def test_a_precision_just_short_of_the_target_at_every_threshold_is_seldom_promised():
    def promised(seed):
        try:
            return choose_threshold(np.random.default_rng(seed).random(500) < 0.49, range(500), precision=0.5)
        except BalanceError:
            return None

    assert sum(promised(seed) is not None for seed in range(100)) <= 10


@pytest.mark.parametrize(("name", "target"), [("precision", 0.99), ("recall", 0.999), ("flagged", 0.0001)])
def test_a_refusal_names_a_target_that_can_be_promised(name, target):
    y, scores = sample(0)
    with pytest.raises(BalanceError, match=f"cannot promise {name}={target}") as refusal:
        choose_threshold(y, scores, **{name: target})
    best = float(re.search(rf"They can promise {name}=(\S+)\. ", str(refusal.value))[1])
    choose_threshold(y, scores, **{name: best})
    with pytest.raises(BalanceError):
        choose_threshold(y, scores, **{name: best + (-0.0001 if name == "flagged" else 0.0001)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": None}, "exactly one"),
        ({"recall": 0.5}, "exactly one"),
        ({"precision": 50}, "precision must be a number above 0 and below 1"),
        ({"confidence": 1}, "confidence must be"),
        ({"y": ["a", "b"]}, "only 0 and 1"),
        ({"y": [1, 2]}, "only 0 and 1"),
        ({"y": [0, 0]}, "needs positives"),
        ({"y": [1, 1]}, "needs negatives"),
        ({"y": pd.array([True, None], "boolean")}, "with none missing"),
        ({"y": [], "scores": []}, "There must be a record"),
        ({"scores": [[0.1, 0.9], [0.8, 0.2]]}, "the positive class's column"),
        ({"scores": [0.1, np.nan]}, "scores must hold only finite"),
        ({"weights": [1, -1]}, "negative"),
        ({"groups": [1]}, "groups must have one value for each record of the 2"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(BalanceError, match=message):
        choose_threshold(**{"y": [0, 1], "scores": [0.1, 0.9], "precision": 0.5, **arguments})
