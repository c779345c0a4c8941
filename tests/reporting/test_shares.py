"""The margin of a recall, and the test of whether a share has changed."""

import json

import numpy as np
import pytest
from scipy import stats

from tests.support.runs import FIXTURES
from tfx_balance.artifact import manifest
from tfx_balance.reporting.shares import Mix, changed_shares, recall_margin


def mix(counts, weight_of_each=1.0):
    counts = np.array(counts)
    weights = counts * np.array(weight_of_each)
    squares = weights * weight_of_each
    return Mix(weights, squares, weights.sum(), squares.sum())


def changed(a, b):
    return changed_shares(a, b, 1.2).tolist()


@pytest.mark.parametrize("records", [2, 12, 100, 10_000, 10**9])
def test_the_margin_is_that_of_the_exact_interval(records):
    interval = stats.binomtest(records // 2, records).proportion_ci(0.95, "exact")
    assert recall_margin(np.array([records])) == pytest.approx([(interval.high - interval.low) / 2], rel=1e-4)


@pytest.mark.parametrize(
    ("before", "now", "named"),
    [
        ([9900, 100], [9800, 200], [1]),
        ([1980, 20], [2000, 0], [1]),
        ([2000, 0], [1980, 20], [1]),
        ([906, 94], [831, 169], [1, 0]),
        ([5000, 5000], [5600, 4400], [1, 0]),
        ([9000, 500, 500], [8200, 700, 1100], [2, 1, 0]),
        ([99, 1], [100, 0], []),
        ([9900, 100], [99_000, 1000], []),
        ([900_000_000, 100_000_000], [898_000_000, 102_000_000], []),
        ([0, 0], [90, 10], []),
    ],
)
def test_which_changes_count(before, now, named):
    assert changed(mix(before), mix(now)) == named


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("weight_of_largest", [1, 50])
def test_chance_alone_is_not_named_and_a_doubled_class_is(classes, weight_of_largest):
    rng = np.random.default_rng(classes)
    tail = 1 / np.arange(1, classes)
    shares = np.append(0.99 * tail / tail.sum(), 0.01)
    weights = np.append(weight_of_largest, np.ones(classes - 1))

    def drawn(records, last=1):
        chances = np.append(shares[:-1], last * shares[-1])
        return mix(rng.multinomial(records, chances / chances.sum()), weights)

    assert sum(bool(changed(drawn(n), drawn(3 * n))) for n in (30, 1000, 30_000) for _ in range(200)) <= 2
    assert all(classes - 1 in changed(drawn(30_000), drawn(30_000, last=2)) for _ in range(20))


def test_shares_go_by_weight_and_chance_by_records():
    full = mix([99_000, 1000])
    assert changed(full, mix([1980, 1000], [50, 1])) == []
    assert changed(full, mix([1980, 1000], [25, 1])) == [1]
    # Heavy weights do not make a few records into many.
    assert changed(mix([95, 5], 1e6), mix([90, 10], 1e6)) == []
    assert changed(mix([1980, 30], [50, 1]), mix([1980, 0], [50, 1])) == [1]


def test_uneven_weights_within_a_class_raise_no_false_alarm():
    rng = np.random.default_rng(0)

    def drawn():
        labels, each = rng.random(5000) < 0.1, rng.lognormal(0, 1.5, 5000)
        weights, squares = np.bincount(labels, each), np.bincount(labels, each**2)
        return Mix(weights, squares, weights.sum(), squares.sum()), mix(
            np.bincount(labels), weights / np.bincount(labels)
        )

    pairs = [(drawn(), drawn()) for _ in range(200)]
    exact, as_if_even = (sum(bool(changed(a[i], b[i])) for a, b in pairs) for i in (0, 1))
    assert exact <= 1 < 20 < as_if_even


@pytest.mark.parametrize("name", ["format-1", "format-2/classes", "format-2/bins", "format-2/labels"])
def test_the_mix_of_an_artifact_of_any_format(name):
    splits = json.loads((FIXTURES / name / "balance/report.json").read_bytes())["splits"].values()
    counts = np.sum([split.get("label_counts") or split["by_class"]["natural"] for split in splits], axis=0)
    labelled = sum(split["records"] - split["unlabelled"] for split in splits)
    stored = Mix.stored(manifest.load(str(FIXTURES / name)))
    assert stored.shares == pytest.approx(counts / labelled)
    assert stored.squares.tolist() == counts.tolist()
