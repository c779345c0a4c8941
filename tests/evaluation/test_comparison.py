"""The gate's figures and margins, against SciPy, scikit-learn and repeated samples."""

import math

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import average_precision_score

from tfx_balance import BalanceError
from tfx_balance.evaluation.comparison import Prediction, Tally


def judge(y, *models, weights=None, classes=None):
    halves = Tally(), Tally()
    for i, label in enumerate(y):
        predictions = [Prediction(np.atleast_1d(scores[i]), classes) for scores in models]
        halves[i % 2].add(label, predictions, 1 if weights is None else weights[i])
    halves[0].merge(halves[1])
    return halves[0].metrics(len(models), 0.02, 0.95)


def guesses(*counts):
    """The scores of a model that guesses class 0 for the first records, class 1 for the next, and so on in turn."""
    return np.eye(2)[np.repeat(np.arange(len(counts)) % 2, counts)]


def test_each_class_has_its_records_and_an_exact_interval():
    y = ["ok"] * 20 + ["fraud"] * 10
    (found,) = judge(y, guesses(23, 7), classes=["ok", "fraud"], weights=[50] * 20 + [1] * 10)
    assert (found["regressions"], found["lowest_recall"]) == (0, 0.7)
    for name, right, records in [("ok", 20, 20), ("fraud", 7, 10)]:
        assert (found[f"records/{name}"], found[f"recall/{name}"]) == (records, right / records)
        bounds = [found[f"recall/{name}/{side}"] for side in ("lower", "upper")]
        assert bounds == pytest.approx(list(stats.binomtest(right, records).proportion_ci()))


@pytest.mark.parametrize(
    ("records", "lost", "regressions"), [(10, 2, 0), (10, 5, 1), (2000, 40, 0), (2000, 80, 1)]
)
def test_the_margin_follows_the_records(records, lost, regressions):
    y = [0] * 10 + [1] * records
    candidate, _ = judge(y, guesses(10 + lost, records - lost), guesses(10, records))
    assert candidate["regressions"] == regressions
    assert candidate["recall/1/margin"] == pytest.approx(0.02 + 1.96 * math.sqrt(lost) / records, rel=1e-3)


def test_each_model_is_read_by_its_own_classes():
    tally = Tally()
    tally.add(7, [Prediction(np.array([0, 1]), [3, 7]), Prediction(np.array([1, 0]), [7, 3])])
    tally.add(9, [Prediction(np.array([0, 0, 1]), [3, 7, 9]), Prediction(np.array([1, 0]), [7, 3])])
    assert [(each["recall/7"], each["recall/9"]) for each in tally.metrics(2, 0, 0.95)] == [(1, 1), (1, 0)]


def two_models(seed):
    rng = np.random.default_rng(seed)
    y = rng.random(600) < 0.3
    shared = rng.normal(2 * y)
    return y.astype(int).tolist(), *special.expit(shared + rng.normal(0, [[1], [0.5]], (2, len(y))))


def test_average_precision_and_the_noise_of_its_fall():
    falls, errors = [], []
    for seed in range(60):
        y, *models = two_models(seed)
        weights = np.where(y, 1, 4)
        found = judge(y, *models, weights=weights)
        expected = [average_precision_score(y, scores, sample_weight=weights) for scores in models]
        assert [each["average_precision"] for each in found] == pytest.approx(expected, abs=0.01)
        falls.append(expected[1] - expected[0])
        errors.append((found[0]["average_precision/margin"] - 0.02) / 1.645)
    assert np.mean(errors) == pytest.approx(np.std(falls), rel=0.2)


def test_nothing_to_judge_is_no_pass():
    assert math.isnan(judge([0, 0], [0.0, 1.0])[0]["regressions"])
    assert math.isnan(judge([], [])[0]["regressions"])


@pytest.mark.parametrize(
    ("label", "scores", "more", "message"),
    [
        ("a", [[0.1, 0.9]], {}, "must also return 'all_classes'"),
        ("a", [[0.1, 0.9]], {"classes": ["a", "b", "c"]}, "its 'all_classes' has 3"),
        (1, [2.5], {}, "output of a sigmoid"),
        (2, [0.5], {}, "with the label 2"),
        (1, [[np.nan, 0]], {}, "NaN"),
        (1, [0.5, [0.5, 0.5]], {}, "cannot be compared"),
        (1, [0.5], {"weights": [-1]}, "not negative"),
    ],
)
def test_what_cannot_be_judged(label, scores, more, message):
    with pytest.raises(BalanceError, match=message):
        judge([label], *([each] for each in scores), **more)
