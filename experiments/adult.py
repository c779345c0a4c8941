"""Measures the worst group of income and sex on the Adult census data. See docs/evidence/experiments.md."""

import functools
import operator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit
from sklearn import compose, metrics, preprocessing

from experiments import display, runs
from experiments.runs import Scores, Training
from tfx_balance import ClassSummary, Equal, Recipe, Tempered

COLUMNS = (  # noqa: SIM905
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country income"
).split()
GROUPS = [(0, "Female"), (0, "Male"), (1, "Female"), (1, "Male")]
BATCH_SIZE = 128


def read_splits(folder: Path) -> dict[str, pa.Table]:
    """The feature `x` has the numbers standardised and the text one-hot, both as fitted on the training set."""
    frames = {
        split: pd.read_csv(
            runs.data_file(folder, name, source="Get Adult from the UCI Machine Learning Repository"),
            names=COLUMNS,
            skipinitialspace=True,
            comment="|",
        )
        for split, name in {"train": "adult.data", "eval": "adult.test"}.items()
    }
    inputs = frames["train"].drop(columns="income")
    encoder = compose.make_column_transformer(
        (preprocessing.StandardScaler(), compose.make_column_selector(dtype_include="number")),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    ).fit(inputs)
    return {
        split: pa.table(
            {
                "x": list(encoder.transform(frame[inputs.columns])),
                "sex": frame["sex"],
                "income": frame["income"].str.startswith(">"),
            }
        )
        for split, frame in frames.items()
    }


def score(logits: np.ndarray, y: np.ndarray, sex: np.ndarray) -> Scores:
    right = (logits > 0) == y
    by_group = [100 * right[(y == income) & (sex == name.encode())].mean() for income, name in GROUPS]
    return {
        "by group": by_group,
        "worst group": min(by_group),
        "accuracy": 100 * right.mean(),
        "AUC": metrics.roc_auc_score(y, logits),
        "mean probability": 100 * expit(logits).mean(),
    }


def trainings(splits: dict[str, pa.Table], root: Path, steps: int) -> dict[str, Training]:
    import keras

    from experiments import training

    balanced = functools.cache(functools.partial(training.balanced, root, splits, "income", per_class=None))
    encode, equal = operator.itemgetter("x"), Equal(BATCH_SIZE)

    def train(name: str, attributes: tuple[str, ...], batches: Recipe, seed: int) -> dict[str, Scores]:
        data = balanced(attributes=attributes, seed=seed)
        summary = ClassSummary.load(data.files("train"))
        training.start(seed)
        model = training.mlp(summary.feature_spec["x"].shape[0], [64], 1)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        training.fit(model, training.adam(0.003, steps), loss, data, encode, batches, steps=steps, seed=seed)
        logits, y, features = training.predict(model, data, encode, "sex")

        # Adding this turns a model of equal batches into one of natural batches, and subtracting it goes back.
        offset = summary.sigmoid_offset(equal, attributes=features)
        other = (
            (f"{name}, corrected", logits + offset)
            if batches == equal
            else (f"{name}, shifted", logits - offset)
        )
        return {row: score(each.ravel(), y, features["sex"].ravel()) for row, each in [(name, logits), other]}

    methods = [
        ("natural", ("sex",), Tempered(BATCH_SIZE, 1)),
        ("by class", (), equal),
        ("by class and sex", ("sex",), equal),
    ]
    return {method[0]: functools.partial(train, *method) for method in methods}


def main() -> None:
    parser = runs.parser(__doc__, "adult")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    splits = read_splits(options.data)
    with runs.folder(options) as root:
        results = runs.collect(root, trainings(splits, root, options.steps), options.seeds)
        columns = {"worst group": ".1f", "accuracy": ".1f", "AUC": ".3f", "mean probability": ".1f"}
        print(f"\n{display.table(results, columns, by_seed='worst group')}")
        print(f"\nThe true share of high incomes is {splits['eval']['income'].to_numpy().mean():.1%}.")
        income, sex = (splits["train"][name].to_numpy() for name in ("income", "sex"))
        ticks = [
            f"{('low', 'high')[y]}, {name}\n{np.sum((income == y) & (sex == name)):,}" for y, name in GROUPS
        ]
        drawn = {row: scores for row, scores in results.items() if not row.endswith("corrected")}
        x_label = "income and sex, with the training records"
        display.plot({"Adult": drawn}, "by group", ticks, x_label, "test accuracy, %", root / "groups.png")


if __name__ == "__main__":
    main()
