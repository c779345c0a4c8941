"""`ClassSummary`'s shares, weights and offsets, for each kind of stratum."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.records import record
from tests.support.runs import without_beam
from tfx_balance import (
    BalancedSampler,
    BalanceError,
    ClassSummary,
    Equal,
    Phases,
    Progressive,
    Ratios,
    RepeatFactors,
    Tempered,
    balanced_input_fn,
    eval_input_fn,
)


def take(dataset, steps):
    return next(dataset.batch(steps).as_numpy_iterator())


def log_odds(p):
    return np.log(p / (1 - p))


# By region, and by the value of a feature: the records, and the positive ones among them.
RATES = {"north": [(900, 9), (300, 30)], "south": [(200, 40), (200, 120)], None: [(100, 5), (50, 25)]}


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    records = [
        record(label=int(i < positive), region=region, x=x, id=i)
        for region, cells in RATES.items()
        for x, (count, positive) in enumerate(cells)
        for i in range(count)
    ]
    return without_beam(
        tmp_path_factory.mktemp("regions"), records, attributes=["region"], per_class=None
    ).pattern()


@pytest.mark.parametrize("recipe", [Equal(600), Tempered(600, 0.5)])
def test_corrected_probabilities_are_calibrated_in_each_region(regions, recipe):
    """The model is a table of the rates in its batches, which is what a perfect one would learn."""
    summary = ClassSummary.load(regions)
    spec = summary.spec(["region", "x"], fill_missing=True)
    features, y = take(balanced_input_fn(regions, recipe, feature_spec=spec), 200)
    region, x, y = features["region"].ravel(), features["x"].ravel(), y.ravel()
    overall = log_odds(229 / 1750) - log_odds(y.mean())
    worst_without_regions = 0
    for name, cells in RATES.items():
        offset = summary.sigmoid_offset(recipe, attributes={"region": name})
        for value, (count, positive) in enumerate(cells):
            logit = log_odds(y[(region == (name or "").encode()) & (x == value)].mean())
            assert logit + offset[0] == pytest.approx(log_odds(positive / count), abs=0.03)
            worst_without_regions = max(
                worst_without_regions, abs(logit + overall - log_odds(positive / count))
            )
    assert worst_without_regions > 0.5


def test_offsets_work_in_a_saved_signature_with_missing_and_unseen_values(regions, tmp_path):
    summary = ClassSummary.load(regions)
    natural = np.array([39 / 1200, 160 / 400, 30 / 150, 229 / 1750])
    served = tf.Module()

    def signature(spec, recipe):
        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
        def serve(records):
            features = tf.io.parse_example(records, spec)
            return tf.nn.softmax(summary.logit_offsets(recipe, attributes=features))

        return serve

    served.sparse = signature(summary.spec(["region"]), Progressive(60, 9))
    served.dense = signature(summary.spec(["region"], fill_missing=True), Tempered(60, 0))
    tf.saved_model.save(served, str(tmp_path))
    loaded, values = tf.saved_model.load(str(tmp_path)), ["north", "south", None, "moon"]
    records = tf.constant([record(region=value) for value in values])
    for serve in (loaded.sparse, loaded.dense):
        assert serve(records).numpy()[:, 1] == pytest.approx(natural)
        assert serve(records[2:3]).numpy()[:, 1] == pytest.approx(natural[2:3])
    assert summary.sigmoid_offset(Equal(60), attributes={"region": values})[:, 0] == pytest.approx(
        log_odds(natural)
    )


def test_the_summary_of_strata(regions):
    summary = ClassSummary.load(regions)
    assert (summary.attributes, summary.counts, summary.num_outputs) == (["region"], {0: 1521, 1: 229}, 2)
    assert summary.strata[1, "south"] == 160 and summary.strata[0, None] == 120
    recipe = Ratios(60, {0: 2, (1, "south"): 1})
    assert summary.shares(recipe) == pytest.approx({0: 2 / 3, 1: 1 / 3})
    assert summary.class_weights(recipe) == pytest.approx({0: 0.75, 1: 1.5})
    assert [summary.steps_per_epoch(Equal(60), workers=w) for w in (1, 8)] == [117, 15]
    with pytest.raises(BalanceError, match=r"depend on each record's 'region'\. Pass attributes="):
        summary.logit_offsets(Equal(60))
    with pytest.raises(BalanceError, match="a dict that has 'region'"):
        summary.logit_offsets(Equal(60), attributes={"x": 1})


@pytest.mark.parametrize("convert", [np.array, tf.constant, lambda v: tf.constant(v, tf.float32)[:, None]])
def test_several_attributes_and_whole_numbers(convert):
    rows = (
        [(0, 0, 7)] * 9
        + [(1, 0, 7)]
        + [(0, 5, 7)] * 3
        + [(1, 5, 7)] * 3
        + [(0, 5, None)]
        + [(1, 5, None)] * 4
    )
    summary = ClassSummary.from_labels(dict(zip("yab", map(list, zip(*rows, strict=True)), strict=True)))
    features = {"a": convert([0, 5, 5, 0, 9]), "b": convert([7, 7, 0, 0, 7])}
    expected = log_odds(np.array([1 / 10, 1 / 2, 4 / 5, 8 / 21, 8 / 21]))
    assert np.ravel(summary.sigmoid_offset(Equal(6), attributes=features)) == pytest.approx(
        expected, abs=1e-6
    )


def test_the_step_chooses_the_phase():
    summary = ClassSummary.from_labels([0] * 90 + [1] * 10)
    phases, ramp = Phases({0: Tempered(8, 1), 100: Ratios(8, {1: 1}), 200: Equal(8)}), Progressive(8, 100)
    assert summary.class_weights(phases) == summary.class_weights(ramp) == {0: 1, 1: 1}
    assert summary.class_weights(phases, step=99) == pytest.approx({0: 1 / 1.8, 1: 5})
    assert summary.class_weights(phases, step=100) == {1: 1}
    assert summary.shares(ramp, step=50) == pytest.approx({0: 0.7, 1: 0.3})
    assert summary.logit_offsets(ramp, step=0) == pytest.approx([0, 0])
    assert summary.logit_offsets(ramp, attributes={"unused": 1}) == pytest.approx(np.log([1.8, 0.2]))
    assert summary.sigmoid_offset(phases) == pytest.approx([log_odds(0.1)])
    with pytest.raises(BalanceError, match="step must be a whole number"):
        summary.shares(ramp, step=-1)
    with pytest.raises(BalanceError, match="two classes with y 0 and 1"):
        ClassSummary.from_labels([0, 1, 2]).sigmoid_offset(Equal(3))
    with pytest.raises(BalanceError, match="knows no features"):
        summary.spec()


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    values = np.random.default_rng(0).exponential(size=3000).astype(np.float32)
    records = [record(label=value, id=i) for i, value in enumerate(values.tolist())]
    return without_beam(
        tmp_path_factory.mktemp("prices"), records, bins=[0, 1, 2, 4, 20, 30]
    ).pattern(), values


@pytest.mark.parametrize(
    "recipe", [Equal(200), Progressive(200, 150), Phases({0: Tempered(200, 0.5), 60: Equal(200)})]
)
def test_with_bins_the_weighted_mean_is_the_natural_one(prices, recipe):
    pattern, values = prices
    _, y, weight = take(balanced_input_fn(pattern, recipe, weights="natural"), 200)
    assert (y * weight).mean() == pytest.approx(values.mean(), rel=0.01)
    assert weight.mean() == pytest.approx(1, rel=0.01)
    assert y.mean() > 1.5 * values.mean()


def test_the_summary_of_bins(prices):
    summary = ClassSummary.load(prices[0])
    assert (summary.edges, summary.num_outputs) == ([0, 1, 2, 4, 20, 30], 1)
    assert list(summary.counts.values()) == np.histogram(prices[1], summary.edges)[0].tolist()
    assert summary.shares(Equal(8)) == {0: 0.25, 1: 0.25, 2: 0.25, 3: 0.25, 4: 0}
    for method in (summary.class_weights, summary.logit_offsets):
        with pytest.raises(BalanceError, match="weights='natural'"):
            method(Equal(8))


@pytest.mark.parametrize("recipe", [Equal(120), RepeatFactors(120, 0.5), Ratios(120, {"b": 1, None: 1})])
def test_multi_label_shares_and_offsets_are_those_of_the_batches(recipe, tmp_path):
    sets = [["a"]] * 60 + [["b"]] * 20 + [["a", "b"]] * 10 + [["a", "c"]] * 4 + [["c"]] * 2 + [[]] * 24
    records = [record(label=labels, id=i) for i, labels in enumerate(sets)]
    pattern = without_beam(tmp_path, records, multi_label=True).pattern()
    hot = np.array([[label in labels for label in "abc"] for labels in sets])
    sampler = BalancedSampler(sets, recipe, multi_label=True)
    for summary, y in (
        (ClassSummary.load(pattern), take(balanced_input_fn(pattern, recipe), 100)[1]),
        (ClassSummary.from_labels(sets, multi_label=True), hot[[b for _ in range(60) for b in sampler]]),
    ):
        shares = np.array(list(summary.shares(recipe).values()))
        assert summary.counts == {"a": 74, "b": 30, "c": 6}
        assert shares == pytest.approx(y.mean(axis=(0, 1)), abs=0.002)
        drawn, offsets = shares > 0, summary.logit_offsets(recipe)
        assert log_odds(shares[drawn]) + offsets[drawn] == pytest.approx(log_odds(hot.mean(axis=0)[drawn]))
        assert not offsets[~drawn].any()


@pytest.mark.parametrize(
    "feature_spec",
    [None, {"w": tf.io.VarLenFeature(tf.float32), "x": tf.io.FixedLenFeature([1], tf.float32)}],
    ids=["default", "with the weight"],
)
def test_datasets_weight_each_record_by_what_it_stands_for(feature_spec, tmp_path):
    own = [3.0, 9.0] * 20 + [1.0] * 10
    records = [record(id=i, label=int(w == 1), w=w, x=w) for i, w in enumerate(own)]
    pattern = without_beam(tmp_path, records, id_key="id", weight_key="w", keep={"train": {0: 0.5}}).pattern()
    assert list(ClassSummary.load(pattern).spec()) == ["x"]
    options = {"feature_spec": feature_spec, "weights": "natural"}
    for dataset, total in (
        (eval_input_fn(pattern, 7, **options), 250),
        (balanced_input_fn(pattern, Equal(8), **options).take(5), 40),
    ):
        assert list(dataset.element_spec[0]) == list(feature_spec or "x")
        batches = [(features["x"][:, 0], y, weight) for features, y, weight in dataset]
        x, y, weight = map(np.concatenate, zip(*batches, strict=True))
        assert np.bincount(y, weight) == pytest.approx([0.96 * total, 0.04 * total])
        assert np.ptp((weight / x)[y == 0]) < 1e-6
    with pytest.raises(BalanceError, match="thinned by keep"):
        eval_input_fn(pattern, 7)
    full = eval_input_fn(pattern, 7, weights="none", drop_remainder=True)
    assert (full.element_spec[1].shape, [len(y) for _, y in full]) == ([7], [7] * 4)
