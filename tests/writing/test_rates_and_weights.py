"""`keep`, `weight_key` and `sample_weight_key`, as far as the writer goes."""

import collections

import numpy as np
import pytest

from tests.support.records import record, sorted_records
from tests.support.runs import examples_in, without_beam
from tfx_balance import BalanceError, ClassSummary, balance, eval_batches
from tfx_balance.artifact import manifest

RATIOS = {"split_ratios": {"train": 4, "eval": 1}}
CLICKS = sorted_records({0: 5000, 1: 50, None: 10})


def weight_by_label(result, split, name="sample_weight"):
    sums = collections.Counter()
    for label, weight in zip(result.values("label", split), result.values(name, split), strict=True):
        sums[label] += weight
    return dict(sums)


@pytest.mark.parametrize(
    ("per_class", "train"),
    [(None, {0: 80, 1: 40}), ("auto", {0: 80, 1: 80}), ("min", {0: 40, 1: 40}), (300, {0: 300, 1: 300})],
)
def test_keep_thins_first_and_the_weights_restore_the_natural_totals(tmp_path, per_class, train):
    result = without_beam(
        tmp_path, CLICKS, keep={"train": {0: 0.02}, "eval": {"0": 0.1}}, per_class=per_class, **RATIOS
    )
    assert (result.counts(), result.counts("eval")) == (train, {0: 100, 1: 10, None: 2})
    assert len(set(result.values("id"))) == min(train[0], 80) + 40
    assert weight_by_label(result, "train") == pytest.approx({0: 4000, 1: 40})
    assert weight_by_label(result, "eval") == pytest.approx({0: 1000, 1: 10, None: 2})
    assert ClassSummary.load(result.pattern()).counts == {0: 4000, 1: 40}
    assert all(split.thinned for split in manifest.load(result.root).splits.values())


def test_a_share_is_rounded_to_the_nearest_record_in_each_stratum_and_at_least_one_stays(tmp_path):
    sizes = {(0, "a"): 25, (0, "b"): 24, (0, "c"): 3, (1, "a"): 40, (1, "b"): 40}
    records = [record(id=i, label=y, band=band) for (y, band), size in sizes.items() for i in range(size)]
    result = without_beam(
        tmp_path, records, attributes=["band"], keep={"train": {0: 0.1, (1, "b"): 0.5}}, per_class=None
    )
    found = collections.Counter(zip(result.values("label"), result.values("band"), strict=True))
    assert found == {(0, "a"): 3, (0, "b"): 2, (0, "c"): 1, (1, "a"): 40, (1, "b"): 20}


def test_the_kept_records_stay_kept_as_the_data_grows(tmp_path):
    grown = CLICKS + sorted_records({0: 500}, first_id=10_000)
    before, after = (
        set(
            without_beam(tmp_path / str(len(each)), each, keep={"train": {0: 0.1}}, per_class=None).values(
                "id"
            )
        )
        for each in (CLICKS, grown)
    )
    assert len(before - after) < 20


def test_a_band_without_positives_is_corrected_for_its_own_thinning(tmp_path):
    sizes = {(0, 0): 2000, (0, 1): 100, (1, 1): 50}
    records = [record(id=i, label=y, band=band) for (y, band), size in sizes.items() for i in range(size)]
    result = without_beam(
        tmp_path, records, attributes=["band"], keep={"train": {(0, 0): 0.005, (0, 1): 0.5}}, per_class=None
    )
    offsets = ClassSummary.load(result.pattern()).sigmoid_offset(attributes={"band": [0, 1]})
    assert offsets.ravel() == pytest.approx(np.log([0.005, 0.5]))


def weighted(weight):
    return [record(id=i, label=int(i % 10 == 0), w=weight(i)) for i in range(400)]


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("amounts", [{"per_class": None}, {"per_class": 100}, {"keep": {"train": {0: 0.25}}}])
@pytest.mark.parametrize(
    "weight",
    [lambda i: 0.1 + i % 7, lambda i: i % 7, lambda i: 1e16 if i % 10 else 0.3],
    ids=["floats", "integers", "far apart"],
)
def test_sample_weights_go_by_each_record_s_own_and_add_up_to_the_sums_of_weights(tmp_path, amounts, weight):
    result = without_beam(tmp_path, weighted(weight), 3, weight_key="w", sample_weight_key="s", **amounts)
    totals = {y: sum(weight(i) for i in range(400) if (i % 10 == 0) == y) for y in (0, 1)}
    assert weight_by_label(result, "train", "s") == pytest.approx(totals)
    stored, rows = (
        manifest.load(result.root).splits["train"],
        {*zip(*map(result.values, ("id", "label", "w", "s")), strict=True)},
    )
    assert stored.natural_weight == stored.label_weights == pytest.approx([totals[0], totals[1]])
    assert stored.kept_weight == pytest.approx(
        [sum(w for _, label, w, _ in rows if label == y) for y in (0, 1)]
    )
    assert len({(label, round(s / w, 3)) for _, label, w, s in rows if w}) <= 2


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (-1.0, "holds -1, .* cannot be negative"),
        (None, "exactly one value of weight_key='w', but 1 of the 400"),
        (float("nan"), "1 of the 400 .* not finite"),
        (float("inf"), "1 of the 400 .* not finite"),
    ],
)
def test_a_weight_that_is_missing_negative_or_not_finite_is_refused(tmp_path, odd, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path, weighted(lambda i: odd if i == 7 else 1.0), weight_key="w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_weight_key": "w"}, "have a feature 'w' already"),
        ({"sample_weight_key": "id", "weight_key": "id"}, "have a feature 'id' already.* as floats"),
        ({"keep": {"train": {2: 0.5}}}, "keep names 2, but the 2 classes are 0, 1"),
        ({"keep": {"eval": {0: 0.5}}}, "keep names 'eval', but the splits are 'train'"),
    ],
)
def test_what_the_data_contradicts_is_refused(tmp_path, arguments, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path, weighted(float), **arguments)


def test_a_second_balancer_takes_the_first_one_s_weights_for_weights(tmp_path):
    first = without_beam(tmp_path / "1", CLICKS, keep={"train": {0: 0.02}}, per_class=None, **RATIOS)
    stored = manifest.load(balance(first.root, tmp_path / "2", "label").examples)
    assert stored.hidden_features == {"sample_weight"}
    assert stored.splits["train"].natural_weight == pytest.approx([4000, 40])
    assert [split.thinned for split in stored.splits.values()] == [True, False]
    with pytest.raises(BalanceError, match="are in 'sample_weight', and this run has weight_key='id'"):
        balance(first.root, tmp_path / "3", "label", weight_key="id")


@pytest.mark.parametrize(
    "amounts", [{}, {"per_class": "min"}, {"keep": {"train": {0: 0.5}}, "per_class": None}]
)
def test_a_second_balancer_s_sample_weights_still_add_up_to_the_natural_totals(tmp_path, amounts):
    first = without_beam(tmp_path / "1", CLICKS, keep={"train": {0: 0.02}}, per_class=None, **RATIOS)
    balance(first.root, tmp_path / "2", "label", **amounts)
    second = examples_in(tmp_path / "2" / "balanced_examples")
    assert second.counts() != first.counts()
    assert weight_by_label(second, "train") == pytest.approx({0: 4000, 1: 40})
    assert {len(each) for each in second.records("train")} <= {len(each) for each in first.records("train")}
    summed = sum(weight.sum() for *_, weight in eval_batches(second.pattern(), 64, weights="natural"))
    assert summed == pytest.approx(4040)


def test_ids_and_weights_stay_out_of_the_default_spec_through_later_balancers(tmp_path):
    records = [record(x=i) + each for i, each in enumerate(weighted(lambda i: 2.0))]
    root = without_beam(
        tmp_path, records, id_key="id", weight_key="w", sample_weight_key="s", per_class=None
    ).root
    for name in ("second", "third"):
        stored = manifest.load(
            root := balance(
                {"train": f"{root}/Split-train"}, tmp_path / name, "label", per_class=None
            ).examples
        )
        assert stored.features.keys() - stored.hidden_features == {"x"}
        assert stored.splits["train"].natural_weight == pytest.approx([720, 80])


HANDED_OVER = {
    "the artifact": lambda first: first.root,
    "the files of each split": lambda first: first.pattern("train") + first.pattern("eval"),
    "a pattern": lambda first: f"{first.root}/Split-*/*.gz",
    "other names": lambda first: {"train": first.pattern("eval"), "test": f"{first.root}/Split-train"},
}


def natural_totals(result):
    return sum(
        (collections.Counter(ClassSummary.load(result.files(name)).counts) for name in result.splits),
        collections.Counter(),
    )


@pytest.mark.parametrize("route", HANDED_OVER)
@pytest.mark.parametrize(
    "amounts",
    [{"keep": {"train": {0: 0.1}}, "per_class": None}, {"per_class": "min", "sample_weight_key": "s"}],
)
def test_natural_totals_hold_however_the_records_are_handed_over(tmp_path, route, amounts):
    records = [record(x=i) + each for i, each in enumerate(weighted(lambda i: 2.0))]
    first = without_beam(tmp_path / "1", records, id_key="id", weight_key="w", **RATIOS, **amounts)
    is_cut_again = route in ("the files of each split", "a pattern")
    held = {"previous": first.root, "id_key": "id"} if is_cut_again else {}
    second = balance(HANDED_OVER[route](first), tmp_path / "2", "label", **held)
    assert natural_totals(second) == pytest.approx({0: 720, 1: 80})
    stored = manifest.load(second.examples)
    assert stored.features.keys() - stored.hidden_features == {"x"}


@pytest.mark.parametrize("route", HANDED_OVER)
@pytest.mark.parametrize(
    ("amounts", "message"),
    [
        ({"per_class": "min"}, "a sample of 64 of 320 records.* per_class=None or sample_weight_key="),
        ({"per_class": "min", "weight_key": "w"}, "a sample of 64 of 320 records"),
        ({"per_class": {1: 0}, "sample_weight_key": "s"}, "lacks 32 records that per_class dropped"),
        ({"per_class": 100, "sample_weight_key": "s"}, "already balanced"),
    ],
)
def test_records_that_have_lost_their_natural_totals_are_refused(tmp_path, route, amounts, message):
    first = without_beam(tmp_path / "1", weighted(lambda i: 2.0), **RATIOS, **amounts)
    with pytest.raises(BalanceError, match=message):
        balance(HANDED_OVER[route](first), tmp_path / "2", "label")


def test_the_split_that_was_not_balanced_can_be_handed_over_alone(tmp_path):
    first = without_beam(tmp_path / "1", weighted(float), **RATIOS)
    assert natural_totals(balance(first.pattern("eval"), tmp_path / "2", "label")) == {0: 72, 1: 8}


@pytest.mark.usefixtures("small_tasks")
def test_some_of_a_split_s_files_are_refused(tmp_path):
    first = without_beam(tmp_path / "1", CLICKS, per_class=None)
    with pytest.raises(BalanceError, match="the input has only 1 of them"):
        balance(f"{first.root}/Split-train/*-00000-of-*", tmp_path / "2", "label")


def test_weighted_records_are_pooled_with_others_only_if_those_have_weights_too(tmp_path):
    first, other, plain = (
        without_beam(
            tmp_path / str(n), sorted_records({0: 200, 1: 20}, first_id=1000 * n), per_class=None, keep=keep
        )
        for n, keep in enumerate([{"train": {0: 0.1}}, {"train": {0: 0.5}}, None])
    )
    both = balance(first.pattern() + other.pattern(), tmp_path / "both", "label")
    assert natural_totals(both) == pytest.approx({0: 400, 1: 40})
    with pytest.raises(BalanceError, match="one value of weight_key='sample_weight', but 220 of the 260"):
        balance(first.pattern() + plain.pattern(), tmp_path / "mixed", "label")
