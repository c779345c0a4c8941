"""Several artifacts that are read as one, and those that must not be."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tests.support.fixtures import FORMAT_1
from tests.support.records import record, sorted_records
from tests.support.runs import without_beam
from tfx_balance import BalanceError, ClassSummary, Equal, Ratios, balanced_batches, eval_batches
from tfx_balance.artifact import manifest, pooling
from tfx_balance.artifact.ledgers import Ledger

Fixed, VarLen = tf.io.FixedLenFeature, tf.io.VarLenFeature


def pooled(*results):
    return [pattern for result in results for pattern in result.pattern()]


def test_spans_share_a_spec_without_the_features_whose_type_changed(tmp_path):
    one = without_beam(tmp_path / "1", sorted_records({0: 2, 1: 2}, grew=1, changed=1))
    two = without_beam(tmp_path / "2", sorted_records({0: 2, 1: 2}, 4, grew=[1, 2], changed="x", new="y"))
    summary = ClassSummary.load(pooled(one, two))
    with pytest.warns(UserWarning, match="'changed' cannot be read"):
        assert summary.feature_spec == {
            "id": Fixed([1], tf.int64),
            "grew": VarLen(tf.int64),
            "new": VarLen(tf.string),
        }
    with pytest.raises(BalanceError, match="'changed' differs between the artifacts"):
        summary.spec(["id", "changed"])
    batch, _ = eval_batches(pooled(one, two), 8, feature_spec=["id", "new"], fill_missing=True)[0]
    assert batch["new"][np.argsort(batch["id"][:, 0]), 0].tolist() == [b""] * 4 + [b"y"] * 4


def test_strata_are_merged_by_name(tmp_path):
    names = [(0, "b"), (0, "b"), (1, "c"), (1, None), (0, "a"), (0, "b"), (1, "c"), (1, "c")]
    records = [record(id=i, label=label, place=place) for i, (label, place) in enumerate(names)]
    one, two = (without_beam(tmp_path / str(i), records[i : i + 4], attributes=["place"]) for i in (0, 4))
    assert ClassSummary.load(pooled(one, two)).strata == {(0, "a"): 1, (0, "b"): 3, (1, "c"): 3, (1, None): 1}
    for name in set(names):
        batch, y = next(balanced_batches(pooled(two, one), Ratios(6, {name: 1})))
        assert set(batch["id"][:, 0]) == {i for i, each in enumerate(names) if each == name}
        assert set(y) == {name[0]}


def test_strata_keep_their_three_released_orders(tmp_path):
    names = [(0, "9"), (0, None), (0, "10"), (1, "9"), (0, "9"), (1, "9")]
    records = [record(id=i, label=label, place=place) for i, (label, place) in enumerate(names)]
    one, two = (without_beam(tmp_path / str(i), records[i : i + 4], attributes=["place"]) for i in (0, 4))

    def places(summary):
        return [place for label, place in summary.strata if label == 0]

    assert places(ClassSummary.load(one.pattern())) == [None, "10", "9"]
    assert places(ClassSummary.load(pooled(one, two))) == ["10", "9", None]
    assert places(ClassSummary.from_labels(names)) == [None, "9", "10"]


def test_multi_label_spans_may_have_different_labels(tmp_path):
    sets = [[0], [0, 3], [], [1], [0, 1], [0]]
    records = [record(id=i, label=labels) for i, labels in enumerate(sets)]
    patterns = pooled(
        *(without_beam(tmp_path / str(i), records[i : i + 3], multi_label=True) for i in (0, 3))
    )
    assert ClassSummary.load(patterns).counts == {0: 4, 1: 2, 3: 1}
    batch, y = eval_batches(patterns, 6)[0]
    assert [np.flatnonzero(row).tolist() for row in y[np.argsort(batch["id"][:, 0])]] == sets


def test_a_batch_and_the_start_of_a_pass_draw_on_all_spans(tmp_path):
    spans = [without_beam(tmp_path / str(i), sorted_records({0: 300, 1: 300}, 600 * i)) for i in range(6)]
    for batch, _ in (
        next(balanced_batches(pooled(*spans), Equal(128))),
        eval_batches(pooled(*spans), 128)[0],
    ):
        assert set(batch["id"][:, 0] // 600) == set(range(6))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"classes": [0, 1]}, {"classes": [1, 0]}, r"disagree on y.* same classes=\.\.\."),
        ({}, {"label_key": "kind"}, "differ in their label_key"),
        ({}, {"attributes": ["kind"]}, r"differ in their attributes: .*\['kind'\].* same attributes"),
        ({"bins": [0, 0.5, 1]}, {"bins": [0, 0.6, 1]}, r"differ in their bin edges.* as bins"),
        ({}, {"multi_label": True}, "differ in their kind of target"),
    ],
)
def test_spans_that_were_balanced_differently_are_refused(tmp_path, first, second, message):
    records = [record(id=i, label=i % 2, kind=i // 2 % 2) for i in range(8)]
    one, two = without_beam(tmp_path / "1", records, **first), without_beam(tmp_path / "2", records, **second)
    with pytest.raises(BalanceError, match=message):
        ClassSummary.load(pooled(one, two))


def test_spans_of_different_transform_graphs_are_refused(tmp_path):
    stored = manifest.load(without_beam(tmp_path, sorted_records({0: 2, 1: 2})).root)
    stored = dataclasses.replace(stored, sketch=None, strata=manifest.load(str(FORMAT_1)).strata)
    a, b = (dataclasses.replace(stored, origin=manifest.Origin({}, digest, {})) for digest in "ab")
    pooling.check([("one", a), ("two", a), ("old", manifest.load(str(FORMAT_1)))])
    for other in (b, stored):
        with pytest.raises(
            BalanceError, match=r"one and two were not encoded by the same.* before Transform"
        ):
            pooling.check([("one", a), ("two", other)])


def visits(patients, day):
    return [record(id=1000 * day + p, label=p % 2, patient=f"p{p}") for p in patients]


def test_a_group_must_have_one_split_in_all_spans(tmp_path, monkeypatch):
    cut = {"group_key": "patient", "split_ratios": {"train": 1, "eval": 1}}
    first = without_beam(tmp_path / "1", visits(range(40), 1), **cut)
    anew = without_beam(tmp_path / "2", visits(range(20, 60), 2), seed=1, **cut)
    with pytest.raises(BalanceError, match=r"groups of 'patient' are in different splits.* as previous"):
        ClassSummary.load(pooled(first, anew))
    strangers = without_beam(tmp_path / "3", visits(range(40, 80), 2), seed=1, **cut)
    assert sum(ClassSummary.load(pooled(first, strangers)).counts.values()) == 40

    held = without_beam(tmp_path / "4", visits(range(20, 60), 2), seed=1, previous=[first], **cut)
    monkeypatch.delattr(Ledger, "read")
    assert sum(ClassSummary.load(pooled(first, held)).counts.values()) == 40


def test_two_folds_of_the_same_groups_are_refused(tmp_path):
    folds = [
        without_beam(tmp_path / str(i), visits(range(40), 1), group_key="patient", fold=(i, 4))
        for i in (0, 1)
    ]
    with pytest.raises(BalanceError, match="20 groups of 'patient' are in different splits"):
        ClassSummary.load(pooled(*folds))
