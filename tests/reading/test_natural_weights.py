"""What a record stands for: `keep`, `weight_key`, and spans that were sampled at different rates."""

import itertools

import numpy as np
import pytest

from tests.support.records import record, sorted_records
from tests.support.runs import without_beam
from tfx_balance import (
    BalanceError,
    ClassSummary,
    Equal,
    Progressive,
    RepeatFactors,
    Tempered,
    balanced_batches,
    eval_batches,
)


def joined(batches, name, steps=None):
    """A feature, y, and the weights if there are any, of all the batches."""
    taken = [(features[name].ravel(), *rest) for features, *rest in itertools.islice(batches, steps)]
    return [np.concatenate(column) for column in zip(*taken, strict=True)]


def test_pooled_spans_count_as_much_as_before_they_were_balanced(tmp_path):
    """Both keep as many of class 0 as they have of class 1, which is 1 in 50 of the first and all of the second."""
    spans = [sorted_records({0: 2000, 1: 40}, x=1.0), sorted_records({0: 40, 1: 40}, 5000, x=10.0)]
    patterns = [
        without_beam(tmp_path / str(i), each, per_class="min").pattern()[0] for i, each in enumerate(spans)
    ]
    truth = (2040 + 800) / 2120
    x, _, weight = joined(balanced_batches(patterns, Equal(16), weights="natural"), "x", 10)
    assert (x.mean(), weight.mean()) == pytest.approx((5.5, 1))
    assert np.average(x, weights=weight) == pytest.approx(truth)
    shares = [
        joined(eval_batches(patterns, 7, weights="natural", worker=i, workers=2), "x") for i in range(2)
    ]
    x, y, weight = np.hstack(shares)
    assert np.average(x, weights=weight) == pytest.approx(truth)
    assert np.bincount(y.astype(int), weight) == pytest.approx([2040, 80])


def test_a_span_that_kept_none_of_a_class_is_stood_for_by_the_others(tmp_path):
    patterns = [
        without_beam(tmp_path / str(n), sorted_records({0: 100, 1: 10}, n * 100), per_class={0: n}).pattern()[
            0
        ]
        for n in (0, 20)
    ]
    _, y, weight = joined(eval_batches(patterns, 9, weights="natural"), "id")
    assert np.bincount(y, weight) == pytest.approx([200, 20])


@pytest.mark.parametrize("pooled", [False, True])
def test_kept_records_that_all_weigh_0_stand_for_the_others_alike(tmp_path, pooled):
    heavy = sorted_records({0: 1}, 1000, w=19.0)
    records = sorted_records({0: 200}, w=0.0) + heavy + sorted_records({1: 2}, 2000, w=3.0)
    patterns = without_beam(tmp_path / "a", records, weight_key="w", per_class="min").pattern()
    own, y, weight = joined(eval_batches(patterns, 3, weights="natural", feature_spec=["w"]), "w")
    assert (own[y == 0].tolist(), weight[y == 0].tolist()) == ([0, 0], [9.5, 9.5])
    natural = np.array([19, 6])
    if pooled:
        others = sorted_records({0: 2, 1: 2}, 3000, w=0.5)
        patterns, natural = (
            patterns + without_beam(tmp_path / "b", others, weight_key="w").pattern(),
            natural + 1,
        )
    _, y, weight = joined(eval_batches(patterns, 3, weights="natural"), "id")
    assert np.bincount(y, weight) == pytest.approx(natural)
    _, y, weight = joined(balanced_batches(patterns, Equal(4), weights="natural", memory_budget=1), "id", 10)
    assert np.bincount(y, weight) / 40 == pytest.approx(natural / natural.sum())


def test_a_thinned_pass_gives_the_precision_of_the_whole_split(tmp_path):
    """A model flags 94 of 100 positives and 400 of 6,000 negatives, which is a precision of 0.19."""
    records = [record(id=i, label=0, flagged=int(i % 15 == 0)) for i in range(6000)]
    records += [record(id=-1 - i, label=1, flagged=int(i < 94)) for i in range(100)]
    splits = {"train": sorted_records({0: 5, 1: 5}, 10**6, flagged=0), "eval": records}
    result = without_beam(tmp_path, splits, keep={"eval": {0: 0.2}})
    with pytest.raises(
        BalanceError, match=r"'eval' of .* thinned by keep.* weights='natural'.* weights='none'"
    ):
        eval_batches(result.pattern("eval"), 64)
    assert len(joined(eval_batches(result.pattern(), 64), "id")) == 2

    flagged, y = joined(eval_batches(result.pattern("eval"), 64, weights="none"), "flagged")
    assert len(y) == 1300 and y[flagged == 1].mean() > 0.45
    flagged, y, weight = joined(eval_batches(result.pattern("eval"), 64, weights="natural"), "flagged")
    assert np.bincount(y, weight) == pytest.approx([6000, 100])
    assert np.average(y, weights=weight * flagged) == pytest.approx(0.19, abs=0.05)


def thinned_upstream(kind=float, first_id=0):
    """Each negative stands for 20 or for 60, so 50 of 8,050 real records are positive."""
    weights = [20, 60] * 100 + [1] * 50
    return [record(id=i, x=float(w), label=int(w == 1), w=kind(w)) for i, w in enumerate(weights, first_id)]


@pytest.mark.parametrize("kind", [float, int])
@pytest.mark.parametrize("memory_budget", [10**9, 1])
def test_shares_offsets_and_weights_go_by_the_sums_of_weights(kind, memory_budget, tmp_path):
    pattern = without_beam(tmp_path, thinned_upstream(kind), weight_key="w", per_class=100).pattern()
    summary = ClassSummary.load(pattern)
    assert summary.counts == summary.strata == {0: 8000, 1: 50}
    for recipe in (Equal(8), None):
        assert np.exp(summary.sigmoid_offset(recipe)) == pytest.approx([50 / 8000])
    for recipe in (Tempered(8, 1), RepeatFactors(8, 0), Progressive(8, 9)):
        assert summary.shares(recipe, step=0)[1] == pytest.approx(50 / 8050)

    options = {"weights": "natural", "memory_budget": memory_budget}
    for batches, totals in (
        (eval_batches(pattern, 16, **options), [8000, 50]),
        (balanced_batches(pattern, Equal(20), **options), [200 * 8000 / 8050, 200 * 50 / 8050]),
    ):
        x, y, weight = joined(batches, "x", 10)
        assert weight.dtype == np.float32
        assert np.bincount(y, weight) == pytest.approx(totals, rel=1e-5)
        assert (weight / x)[y == 0] == pytest.approx(weight[y == 0].sum() / x[y == 0].sum(), rel=1e-5)


@pytest.mark.parametrize("weights", [[20.0, 1.0], [0.5, 1.5], [1.0, 1.0]])
def test_a_pass_must_be_told_what_to_do_with_weights_unless_all_are_1(tmp_path, weights):
    records = [record(x=i, label=i % 2, w=weights[i // 2 % 2]) for i in range(8)]
    pattern = without_beam(tmp_path, records, weight_key="w").pattern()
    assert len(eval_batches(pattern, 8, weights="none")[0]) == 2
    if set(weights) == {1}:
        assert len(eval_batches(pattern, 8)[0]) == 2
    else:
        with pytest.raises(BalanceError, match=r"has a weight_key.* weights='natural'"):
            eval_batches(pattern, 8)


def test_ids_and_weights_are_read_only_if_they_are_named(tmp_path):
    options = {"id_key": "id", "weight_key": "w", "sample_weight_key": "sw", "per_class": None}
    pattern = without_beam(tmp_path, thinned_upstream(), **options).pattern()
    for weights in (None, "natural"):
        assert list(next(balanced_batches(pattern, Equal(4), weights=weights))[0]) == ["x"]
    features, _, weight = next(iter(eval_batches(pattern, 250, feature_spec=["id", "w"], weights="natural")))
    assert sorted(features["id"].ravel()) == list(range(250))
    assert weight == pytest.approx(features["w"].ravel())


def test_a_span_without_weights_is_pooled_with_one_that_has_them(tmp_path):
    def pattern(name, records, **options):
        return without_beam(tmp_path / name, records, per_class=None, **options).pattern()[0]

    weighted = pattern("weighted", thinned_upstream(), weight_key="w")
    plain = pattern("plain", sorted_records({0: 30, 1: 5}, 1000, x=1.0))
    x, _, weight = joined(eval_batches([weighted, plain], 32, weights="natural"), "x")
    assert len(x) == 285 and weight == pytest.approx(x)
    with pytest.raises(BalanceError, match="same weight_key"):
        eval_batches([weighted, pattern("other", thinned_upstream(first_id=500))], 32, weights="natural")


def test_a_class_whose_weights_are_0_stands_for_nothing(tmp_path):
    records = [record(id=i, label=i % 3, w=float(i % 3)) for i in range(30)]
    pattern = without_beam(tmp_path, records, weight_key="w", per_class=None).pattern()
    _, y, weight = joined(balanced_batches(pattern, Tempered(6, 1), weights="natural"), "id", 5)
    assert (np.bincount(y).tolist(), weight) == ([0, 10, 20], pytest.approx(1))
    _, y, weight = joined(eval_batches(pattern, 8, weights="natural"), "id")
    assert weight == pytest.approx(y)


def test_a_label_s_share_of_multi_label_batches_counts_records_and_its_natural_share_weights(tmp_path):
    records = [record(id=i, label=["a"], w=10.0) for i in range(80)]
    records += [record(id=-1 - i, label=["a", "b"][i % 2 :], w=1.0) for i in range(20)]
    summary = ClassSummary.load(without_beam(tmp_path, records, multi_label=True, weight_key="w").pattern())
    assert summary.counts == {"a": 810, "b": 20}
    assert summary.shares(Equal(4)) == pytest.approx({"a": 0.75, "b": 0.5})
    assert np.exp(summary.logit_offsets(Equal(4))) * [3, 1] == pytest.approx([810 / 10, 20 / 800], rel=1e-5)


def test_the_sample_weight_feature_is_refused_with_the_way_to_get_weights(tmp_path):
    pattern = without_beam(tmp_path, sorted_records({0: 9, 1: 3}), sample_weight_key="sw").pattern()
    for feature_spec in (["id", "sw"], {"sw": None}):
        with pytest.raises(BalanceError, match=r"'sw' is the sample_weight_key.*weights='natural'"):
            eval_batches(pattern, 4, feature_spec=feature_spec)


@pytest.mark.parametrize("attributes", [[], ["g"]])
def test_there_is_no_offset_for_records_that_are_trained_on_and_weigh_nothing(tmp_path, attributes):
    """With attributes only one stratum of class 1 weighs nothing, and otherwise all of it."""
    weights = {(0, "a"): 1.0, (0, "b"): 1.0, (1, "a"): float(bool(attributes)), (1, "b"): 0.0}
    records = [record(id=i, label=y, g=g, w=w) for (y, g), w in weights.items() for i in range(3)]
    summary = ClassSummary.load(
        without_beam(tmp_path, records, weight_key="w", attributes=attributes).pattern()
    )
    with pytest.raises(BalanceError, match="all their weights are 0"):
        summary.logit_offsets(attributes={"g": ["b"]})
    assert summary.logit_offsets(Equal(6), attributes={"g": ["b"]}).ravel()[0] == pytest.approx(0, abs=1e-6)
