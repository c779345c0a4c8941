"""Every form of label, and every refusal."""

import collections
import os

import numpy as np
import pytest

from tests.support.records import record
from tests.support.runs import take
from tests.support.runs import without_beam as balance
from tfx_balance import (
    BalanceError,
    ClassSummary,
    Equal,
    Ratios,
    balanced_input_fn,
    eval_input_fn,
    labels,
)

NAN = float("nan")


def labelled(values):
    return [record(id=i, label=label) for i, label in enumerate(values)]


def y_by_record(result, split="train"):
    batches = eval_input_fn(result.pattern(split), 100).as_numpy_iterator()
    return {
        int(i): int(number)
        for features, y in batches
        for i, number in zip(features["id"][:, 0], y, strict=True)
    }


@pytest.mark.parametrize(
    ("values", "arguments", "classes", "y"),
    [
        ([5, 0, 2], {}, [0, 2, 5], [5, 0, 2]),
        ([1.0, -0.0, 0.0, 3.0], {}, [0, 1, 3], [1, 0, 0, 3]),
        (["b", "a", "10", "9"], {}, ["10", "9", "a", "b"], [3, 2, 0, 1]),
        (["10", "9", "-1", "02"], {}, ["-1", "02", "9", "10"], [3, 2, 0, 1]),
        (["b", "a"], {"classes": ["z", "b", "a"]}, ["z", "b", "a"], [1, 2]),
        ([-1, 1], {"classes": np.array([1, -1])}, [1, -1], [1, 0]),
        ([3, 7], {"classes": ["7", "3", "4"]}, [7, 3, 4], [1, 0]),
        (["cat", "Cat", "cat "], {"classes": ["cat", "Cat", "cat "]}, ["cat", "Cat", "cat "], [0, 1, 2]),
        ([[0, 0, 1], [1, 0, 0]], {"one_hot": True}, [0, 2], [2, 0]),
        ([[0.0, 1.0], [1.0, 0.0], [0.0, 0.0], [NAN, NAN], None], {"one_hot": True}, [0, 1], [1, 0]),
        ([0, 1, -1], {"ignore_labels": [-1]}, [0, 1], [0, 1]),
        ([0.0, 1.0, NAN, 9.0], {"ignore_labels": [9.0]}, [0, 1], [0, 1]),
    ],
)
def test_y(tmp_path, values, arguments, classes, y):
    result = balance(tmp_path, labelled(values), **arguments)
    summary = ClassSummary.load(result.pattern())
    assert summary.classes == classes
    assert summary.num_outputs == max(*y, len(classes) - 1) + 1
    assert y_by_record(result) == dict(enumerate(y))


def test_strings_are_numbered_over_all_splits(tmp_path):
    result = balance(tmp_path, {"train": labelled(["b", "c"]), "eval": labelled(["c", "a"])})
    assert (y_by_record(result), y_by_record(result, "eval")) == ({0: 1, 1: 2}, {0: 2, 1: 0})
    assert ClassSummary.load(result.pattern()).counts == {"a": 0, "b": 1, "c": 1}
    assert take(balanced_input_fn(result.pattern(), Equal(4)), 1)[1].tolist() == [[1, 2, 1, 2]]


def test_unlabelled_records_are_counted_and_left_out(tmp_path):
    records = labelled(["a", "a", "b", None, [], "", " ", "unknown"])
    result = balance(tmp_path, {"train": records, "eval": records}, ignore_labels=["unknown"])
    assert result.counts() == {"a": 2, "b": 2}
    assert sorted(result.records("eval")) == sorted(records)
    assert y_by_record(result, "eval") == {0: 0, 1: 0, 2: 1}
    assert set(take(balanced_input_fn(result.pattern("eval"), Equal(4)), 9)[0].ravel()) == {0, 1, 2}
    for split in result.report["splits"].values():
        assert (split["records"], split["kept"], split["not_sampled"], split["unlabelled"]) == (8, 3, 0, 5)


def test_unlabelled_records_are_accounted_for_in_new_splits(tmp_path):
    result = balance(tmp_path, labelled([0, 1, None] * 4), split_ratios={"train": 3, "eval": 1})
    assert [split["unlabelled"] for split in result.report["splits"].values()] == [3, 1]
    assert (result.counts(), result.counts("eval")) == ({0: 3, 1: 3}, {0: 1, 1: 1, None: 1})


def test_any_bytes_are_a_safe_label(tmp_path):
    values = ["../../up", "a/b", ".", "*[x]?", "猫", "שלום", "a\0b", "x\ny", b"\xff\xfe", b"\xfe", "{{x}}"]
    texts = [v.decode(errors="surrogateescape") if isinstance(v, bytes) else v for v in values]
    result = balance(
        tmp_path, labelled(values * 2), per_class={b"\xfe": 5, "a/b": 1}, feature_statistics=True
    )
    assert result.counts() == {**dict.fromkeys(texts, 2), "\udcfe": 5, "a/b": 1}
    assert ClassSummary.load(result.pattern()).classes == result.report["classes"] == sorted(texts)
    ids, _ = take(balanced_input_fn(result.pattern(), Ratios(4, {b"\xff\xfe": 3, "猫": 1})), 1)
    assert collections.Counter(ids[0] % len(values)) == {8: 3, 4: 1}
    assert sorted(os.listdir(f"{result.root}/balance")) == [
        "manifest.json",
        "pools-train",
        "report.json",
        "sketch.bin",
    ]


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        ([[0, 1], [1, 0]], {}, "2 labels on one record.* one_hot=True.* multi_label=True"),
        ([[1, 1], [1, 0]], {"one_hot": True}, "2 labels on one record"),
        ([[0.9, 0.1], [0.0, 1.0]], {"one_hot": True}, "not one-hot: it holds 0.9"),
        (["a", "b"], {"one_hot": True}, "Leave out one_hot"),
        ([0.0, 1.5], {}, "not a class label: it has fractions, such as 1.5.* bins=10"),
        ([0.0, float("inf")], {}, "not a class label"),
        ([0.0, 2.0**25], {}, "too large for float32"),
        (["a", "b", "c"], {"classes": ["a", "b"]}, "has 'c', outside classes"),
        ([0, 1, -1], {}, r"negative label -1.*ignore_labels=\[-1\]"),
        (["cat", "Cat", "dog"], {}, "both 'Cat' and 'cat'"),
        (["cat", "cat ", "dog"], {}, "both 'cat' and 'cat '"),
        (["<=50K", ">50K", ">50K."], {}, r"both '>50K' and '>50K\.'.* rename_labels"),
        (["caf\u00e9", "cafe\u0301"], {}, "Unicode form"),
        (["a b", "a\u00a0b"], {}, "Unicode form"),
        ([1, "1"], {}, "disagree on a type"),
        ([1, "1"], {"files": 2}, "disagree on a type"),
        (["", []], {}, "no labelled record"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, values, arguments, message):
    with pytest.raises(BalanceError, match=message):
        balance(tmp_path, labelled(values), **arguments)


@pytest.mark.parametrize("ordered", [["-1", "09", "9", "10"], ["10", "9", "a"]])
def test_classes_have_one_order_in_records_and_in_memory(tmp_path, ordered):
    written = balance(tmp_path, labelled(ordered[::-1]))
    assert ClassSummary.load(written.pattern()).classes == ordered
    assert ClassSummary.from_labels(ordered[::-1]).classes == ordered


def test_a_listing_says_how_many_it_leaves_out():
    assert labels.listed(["a", 2], 2) == "'a', 2"
    assert labels.listed(["a", 2], 2, total=5) == "'a', 2 and 3 more"
    assert labels.listed([(1, "F"), None, 3], 2) == "(1, 'F'), None and 1 more"
