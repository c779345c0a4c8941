"""`ClassSummary`."""

import numpy as np
import pytest

from tests.support.records import sorted_records
from tests.support.runs import without_beam
from tfx_balance import BalanceError, ClassSummary, Equal, Ratios, Tempered


def test_counts_weights_and_offsets(tmp_path):
    summary = ClassSummary.load(
        without_beam(tmp_path, sorted_records({0: 900, 1: 90, 3: 10}), per_class=100).pattern()
    )
    assert (summary.classes, summary.counts, summary.num_outputs) == ([0, 1, 3], {0: 900, 1: 90, 3: 10}, 4)
    assert summary.steps_per_epoch(Equal(30)) == 10
    assert summary.steps_per_epoch(Ratios(4, {3: 1})) == 3
    assert summary.class_weights(Equal(64)) == {0: 1, 1: 1, 3: 1}
    assert summary.class_weights(Tempered(64, 1)) == pytest.approx({0: 1 / 2.7, 1: 1 / 0.27, 3: 1 / 0.03})
    assert summary.class_weights(Ratios(8, {0: 3, 3: 1})) == pytest.approx({0: 2 / 3, 3: 2})
    assert summary.logit_offsets(Equal(64)) == pytest.approx(np.log([2.7, 0.27, 1, 0.03]), abs=1e-6)
    assert summary.logit_offsets(Tempered(64, 1)) == pytest.approx([0] * 4, abs=1e-6)
    assert summary.logit_offsets(Ratios(8, {0: 1, 3: 1})) == pytest.approx(
        np.log([1.8, 1, 1, 0.02]), abs=1e-6
    )


def corrected(shares, offsets):
    """The probabilities of a model that has learned only these shares."""
    odds = np.array(shares) * np.exp(offsets)
    return odds / odds.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("per_class", [None, "auto", "max", "min", {0: 400, 1: 98}])
def test_without_a_recipe_the_offsets_correct_a_model_of_the_written_rows(per_class, tmp_path):
    result = without_beam(tmp_path, sorted_records({0: 4951, 1: 49}), per_class=per_class)
    summary, written = ClassSummary.load(result.pattern()), result.counts()
    shares = np.array([written[0], written[1]]) / sum(written.values())
    assert list(summary.shares().values()) == pytest.approx(shares)
    assert corrected(shares, summary.logit_offsets())[1] == pytest.approx(0.0098, rel=1e-5)
    assert corrected(shares, [0, *summary.sigmoid_offset()])[1] == pytest.approx(0.0098, rel=1e-5)
    assert shares * list(summary.class_weights().values()) == pytest.approx([0.5, 0.5])
    with pytest.raises(BalanceError, match="Pass that recipe too"):
        summary.logit_offsets(step=3)


THREE = ClassSummary.from_labels(["a"] * 60 + ["b"] * 20 + ["c"] * 20)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ({"a": 0.9, "b": 0.09, "c": 0.01}, [0.9, 0.09, 0.01]),
        ({"c": 0.6}, [0.3, 0.1, 0.6]),
        (dict.fromkeys("abc", 0.33), [1 / 3] * 3),
        ({}, [0.6, 0.2, 0.2]),
    ],
)
def test_a_prior_takes_the_place_of_the_natural_mix(prior, expected):
    assert corrected([1, 1, 1], THREE.logit_offsets(Equal(6), prior=prior)) == pytest.approx(
        expected, rel=1e-5
    )
    assert corrected([3, 1, 1], THREE.logit_offsets(prior=prior)) == pytest.approx(expected, rel=1e-5)
    assert np.array([0.6, 0.2, 0.2]) * list(THREE.class_weights(prior=prior).values()) == pytest.approx(
        expected
    )


def test_a_prior_keeps_the_mix_of_attributes_in_a_class_and_the_shares_of_other_labels():
    summary = ClassSummary.from_labels([(0, "n")] * 90 + [(1, "n")] * 10 + [(0, "s")] * 10 + [(1, "s")] * 40)
    offsets = summary.logit_offsets(Equal(4), attributes={"attribute_1": ["n", "s", "?"]}, prior={"1": 0.01})
    north, south = (0.01 * rare / (0.01 * rare + 0.99 * common) for rare, common in ((0.2, 0.9), (0.8, 0.1)))
    assert corrected([1, 1], offsets)[:, 1] == pytest.approx([north, south, 0.01], rel=1e-5)

    tags = ClassSummary.from_labels([["a"]] * 80 + [["b"]] * 10 + [["a", "b"]] * 10, multi_label=True)
    assert tags.logit_offsets(prior={"b": 0.5}) == pytest.approx([0, np.log(4)], abs=1e-6)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ([0.5, 0.5], "a dict of label to share"),
        ({"d": 0.1}, "prior names 'd', but the 3 classes"),
        ({"a": 0}, "above 0 and below 1"),
        ({"a": 90, "b": 9, "c": 1}, "above 0 and below 1"),
        ({"a": float("nan")}, "finite number"),
        ({"a": 0.5, "b": 0.5}, "add up to 1. They must add up to less than 1"),
        ({"a": 0.5, "b": 0.1, "c": 0.1}, "add up to 0.7. They must add up to 1"),
    ],
)
def test_a_bad_prior_is_refused(prior, message):
    with pytest.raises(BalanceError, match=message):
        THREE.logit_offsets(Equal(6), prior=prior)
