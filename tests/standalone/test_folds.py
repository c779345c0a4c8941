"""`Folds`, alone and under scikit-learn and XGBoost."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score, cross_validate
from sklearn.preprocessing import MultiLabelBinarizer

from tests.support.payments import counts, payments, rows_of_balance
from tfx_balance import BalanceError, Folds, split_table

Y = np.repeat([0, 1], [180, 20])
X = np.random.default_rng(0).normal(size=(200, 3)) + Y[:, None]
GROUPS = np.arange(200) % 40


def listed(folds):
    return [(train.tolist(), held_out.tolist()) for train, held_out in folds]


def fold_of(folds):
    found = {row: fold for fold, (_, held_out) in enumerate(folds) for row in held_out.tolist()}
    return np.array([found[row] for row in range(len(found))])


@pytest.mark.parametrize(
    ("label_key", "group_key", "arguments"),
    [
        ("label", None, {"seed": 4}),
        ("label", None, {"attributes": ["shop"]}),
        ("label", None, {"ignore_labels": [1]}),
        ("label", "user", {}),
        ("amount", None, {"bins": 3}),
        ("tags", None, {"multi_label": True}),
        ("tags", "user", {"multi_label": True}),
    ],
)
def test_with_a_frame_each_fold_is_that_of_balance(label_key, group_key, arguments, tmp_path):
    frame = payments(300)
    x = frame.drop(columns=[label_key, *filter(None, [group_key])])
    folds = listed(Folds(3, **arguments).split(x, frame[label_key], frame.get(group_key)))
    for i, (train, held_out) in enumerate(folds):
        expected, _ = rows_of_balance(
            frame, tmp_path / str(i), label_key, fold=(i, 3), group_key=group_key, per_class=None, **arguments
        )
        assert {"train": train, "eval": held_out} == expected


def test_every_kind_of_frame_gives_the_same_folds_with_or_without_the_label_in_it():
    frame = payments(300)
    table, folds = pa.Table.from_pandas(frame), Folds(3)
    polars, columns = pl.from_arrow(table), list(frame.columns)
    expected = listed(folds.split(frame, frame["label"], frame["user"]))
    assert listed(folds.split(polars.drop("label"), polars["label"], polars["user"])) == expected
    assert listed(folds.split(polars.lazy(), polars["label"].to_list(), polars["user"])) == expected
    assert listed(folds.split(table.drop(["label"]), table["label"], polars["user"])) == expected
    folds.split(frame, frame["day"] > 40)
    assert list(frame.columns) == columns


def test_y_is_not_mistaken_for_a_column_of_its_name():
    frame = payments(300)
    late = frame["day"] > 44
    assert np.ptp([late[held_out].sum() for _, held_out in Folds(5).split(frame, late)]) <= 1


def test_both_sides_have_the_natural_mix():
    folds = listed(Folds(5).split(X, Y))
    assert sorted(row for _, held_out in folds for row in held_out) == [*range(200)]
    for train, held_out in folds:
        assert counts(Y[train]) == {0: 144, 1: 16}
        assert counts(Y[held_out]) == {0: 36, 1: 4}
        assert set(train) == set(range(200)) - set(held_out)


def test_a_calibrated_model_gives_the_true_share_of_a_rare_class():
    model = CalibratedClassifierCV(LogisticRegression(), cv=Folds(4)).fit(X, Y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame])
def test_where_most_rows_repeat_it_must_be_told_what_they_are(convert):
    x = convert(np.arange(200)[:, None] % 20)
    with pytest.raises(BalanceError, match=r"180 of the 200 rows.*duplicates=True.*duplicates=False"):
        Folds(4).split(x, Y)
    apart = Folds(4, separate_duplicates=True).split(x, Y)
    assert [counts(Y[held_out]) for _, held_out in apart] == [{0: 45, 1: 5}] * 4
    together = fold_of(Folds(4, separate_duplicates=False).split(x, Y))
    assert (together == together[np.arange(200) % 20]).all()
    assert len(list(Folds(4).split(x, Y, GROUPS))) == 4


KINDS_OF_X = {
    "array": lambda x: x,
    "fortran": np.asfortranarray,
    "images": lambda x: np.tile(x[:, :, None, None], (1, 1, 2, 2)).astype(np.float32),
    "sparse": sparse.coo_matrix,
    "texts": lambda x: [f"{row}" for row in x],
    "series": lambda x: pd.Series([f"{row}" for row in x], index=np.arange(len(x))[::-1]),
    "dicts": lambda x: [dict(enumerate(row)) for row in x.tolist()],
    "ragged": lambda x: [row[: 1 + (row[0] > 0)] for row in x],
    "objects": lambda x: np.array([[f"{row[0]}", row[1], None] for row in x], object),
    "frame": pd.DataFrame,
    "records": lambda x: pd.DataFrame(x).to_records(index=False),
    "levels": lambda x: pd.DataFrame(x, columns=pd.MultiIndex.from_product([["a"], range(3)])),
}


@pytest.mark.parametrize("kind", KINDS_OF_X)
def test_equal_rows_stay_together_in_any_order(kind):
    convert, order = KINDS_OF_X[kind], np.random.default_rng(0).permutation(400)
    x, y = np.tile(X, (2, 1)), np.tile(Y, 2)
    fold = fold_of(Folds(5).split(convert(x), y))
    assert (fold[:200] == fold[200:]).all()
    assert np.bincount(fold[y == 1]).tolist() == [8] * 5
    assert (fold_of(Folds(5).split(convert(x[order]), y[order])) == fold[order]).all()
    assert (fold_of(Folds(5, seed=1).split(convert(x), y)) != fold).any()
    apart = fold_of(Folds(5, separate_duplicates=True).split(convert(x), y))
    assert (apart[:200] != apart[200:]).any()


def test_numbers_are_equal_whatever_their_bytes():
    x = np.column_stack([np.tile(X[:, 0], 2), np.repeat([0.0, -0.0], 200), np.repeat([np.nan, -np.nan], 200)])
    fold = fold_of(Folds(5).split(x, np.tile(Y, 2)))
    assert (fold[:200] == fold[200:]).all()


@pytest.mark.parametrize("x", [None, np.zeros(200), np.zeros((200, 1)), Y, Y.astype(np.float32)])
def test_a_stand_in_for_x_leaves_each_row_to_itself(x):
    assert [counts(Y[held_out]) for _, held_out in Folds(4).split(x, Y)] == [{0: 45, 1: 5}] * 4


@pytest.mark.parametrize("groups", [GROUPS, GROUPS / 2, [f"g{g}" for g in GROUPS], pd.Categorical(GROUPS)])
def test_a_group_is_in_one_fold(groups):
    fold = fold_of(Folds(5).split(X, Y, groups))
    assert (fold == fold[GROUPS]).all()
    assert np.bincount(fold[Y == 1]).tolist() == [4] * 5


@pytest.mark.parametrize("convert", [np.array, np.float32, list, pd.Categorical])
def test_a_negative_label_beside_0_must_be_explained(convert):
    train, _ = next(Folds(4).split(X, convert(2 * Y - 1)))
    assert counts(Y[train]) == {0: 135, 1: 15}
    y = np.repeat([-1, 0, 1], [140, 40, 20])
    with pytest.raises(BalanceError, match=r"negative label -1 beside 0.*ignore_labels=\[-1\]"):
        Folds(4).split(X, convert(y))
    train, _ = next(Folds(4, classes=[-1, 0, 1]).split(X, convert(y)))
    assert counts(y[train]) == {-1: 105, 0: 30, 1: 15}
    folds = Folds(4, ignore_labels=iter([-1]))
    for _ in range(2):
        assert counts(y[next(folds.split(X, convert(y)))[0]]) == {0: 30, 1: 15}


def test_minus_1_beside_1_is_a_class_in_a_table_too():
    parts = split_table(pd.DataFrame({"x": X[:, 0], "y": 2 * Y - 1}), "y")
    assert counts(parts["train"]["y"]) == {-1: 144, 1: 144}


def test_a_class_that_one_training_side_lacks_is_told_of(caplog):
    y = np.append(Y[:-2], [2, np.nan])
    assert sum(2 in y[train] for train, _ in Folds(4).split(X, y)) == 3
    assert "class 2 are all in one fold" in caplog.text


def test_the_columns_of_y_and_groups_may_be_excluded_from_x():
    frame = payments(300)
    given = frame, frame["label"], frame["user"]
    assert listed(Folds(exclude_columns=["user", "label"]).split(*given)) == listed(Folds().split(*given))


def test_sets_of_labels_may_be_lists_or_a_matrix(tmp_path):
    frame = payments(300)
    matrix = MultiLabelBinarizer().fit_transform(frame["tags"])
    x, numbers = frame[["row"]], [np.flatnonzero(row).tolist() for row in matrix]
    folds = Folds(3)
    expected = listed(folds.split(x, matrix))
    for same in (sparse.csr_matrix(matrix), matrix.tolist(), matrix == 1):
        assert listed(folds.split(x, same)) == expected
    for y in (matrix, numbers, list(map(set, frame["tags"])), frame["tags"].to_numpy()):
        assert np.ptp([matrix[held_out].sum(axis=0) for _, held_out in folds.split(x, y)], axis=0).max() <= 1

    named = pd.DataFrame(matrix, columns=list("edcba"))
    rows, _ = rows_of_balance(
        x.join(named), tmp_path, list(named), multi_label=True, fold=(1, 3), per_class=None
    )
    assert listed(folds.split(x, named))[1] == (rows["train"], rows["eval"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X,), "Pass the labels"),
        ((X, Y[1:]), "X has 200 rows, but y has 199"),
        ((X, Y, GROUPS[1:]), "but groups has 199"),
        ((X, Y, X), r"groups has the shape \(200, 3\)"),
        ((X, X), "must hold only 0 and 1"),
        ((X, X[:, 0]), "bins"),
        ((X, [1, "a"] * 100), "y does not hold one plain type"),
        ((X, Y, GROUPS % 3), "too few groups for 5 folds"),
        ((X[178:182], Y[178:182]), "too few different rows .* separate_duplicates=True"),
        ((X, Y, pd.MultiIndex.from_arrays([GROUPS, Y])), "Give one value for each row"),
        ((X, Y, [*zip(GROUPS, Y, strict=True)]), "groups has several values in a row"),
        ((X, np.arange(200) == 0), "class 1 are all in one fold"),
        ((X, Y, np.arange(200) // 20), "class 1 are all in one fold"),
        ((X, np.arange(-100, 100)), "not a class label"),
        (("data.csv", Y), "X is of type str"),
        ((X[:0], Y[:0]), "no rows"),
    ],
)
def test_data_that_cannot_be_cut_is_refused(arguments, message):
    with pytest.raises(BalanceError, match=message):
        Folds(5).split(*arguments)


@pytest.mark.parametrize("arguments", [{"k": 1}, {"separate_duplicates": "yes"}, {"seed": -1}, {"bins": 1}])
def test_arguments_are_checked_at_once(arguments):
    with pytest.raises(BalanceError, match=next(iter(arguments))):
        Folds(**arguments)


def test_it_prints_and_pickles():
    folds = pickle.loads(pickle.dumps(Folds(3, seed=2, bins=np.array([-9, 0, 9]))))
    assert repr(folds) == "Folds(3, seed=2, bins=array([-9,  0,  9]))"
    assert folds.get_n_splits() == folds.n_splits == len(list(folds.split(X, X[:, 0]))) == 3


def test_scikit_learn_takes_it():
    model, folds = LogisticRegression(), Folds(4)
    expected = [model.fit(X[a], Y[a]).score(X[b], Y[b]) for a, b in folds.split(X, Y, GROUPS)]
    assert cross_val_score(model, X, Y, groups=GROUPS, cv=folds).tolist() == expected
    search = GridSearchCV(model, {"C": [1.0, 1e-6]}, cv=folds).fit(X, Y, groups=GROUPS)
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(np.mean(expected))
    assert cross_val_predict(model, X, Y, groups=GROUPS, cv=folds).shape == Y.shape
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_validate(model, X, Y, params={"groups": GROUPS}, cv=folds)
    assert routed["test_score"].tolist() == expected


def test_xgboost_takes_it_or_its_folds():
    xgboost = pytest.importorskip("xgboost")
    folds, seen = Folds(4), []

    def note(train, held_out, parameters):
        seen.append((counts(train.get_label()), counts(held_out.get_label())))
        return train, held_out, parameters

    for given in (folds, list(folds.split(X, Y))):
        xgboost.cv({"nthread": 1}, xgboost.DMatrix(X, Y), 1, folds=given, fpreproc=note)
    assert seen == [({0: 135, 1: 15}, {0: 45, 1: 5})] * 8
