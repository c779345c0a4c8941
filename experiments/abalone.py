"""Measures the error on rare ages, in a regression on the Abalone data. See docs/evidence/experiments.md."""

import functools
import itertools
import operator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from experiments import display, runs
from experiments.runs import Scores, Training
from tfx_balance import Equal, Recipe, Tempered

# The data's own description trains on the first 3,133 of 4,177 rows.
TRAIN_SHARE = 0.75

# Two rings wide, but for the outer bins, which would otherwise have next to no test records.
EDGES = [1, 5, 7, 9, 11, 13, 15, 17, 19, 21, 30]
BATCH_SIZE = 64


def read_splits(folder: Path) -> dict[str, pa.Table]:
    """The feature `x` has the sex one-hot and the seven measurements, standardised as in the training set."""
    source = "Get Abalone from the UCI Machine Learning Repository"
    frame = pd.read_csv(runs.data_file(folder, "abalone.data", "abalone.csv", source=source), header=None)
    x, cut = pd.get_dummies(frame.iloc[:, :-1]).to_numpy(float), round(TRAIN_SHARE * len(frame))
    table = pa.table(
        {"x": list((x - x[:cut].mean(axis=0)) / x[:cut].std(axis=0)), "rings": frame.iloc[:, -1]}
    )
    return {"train": table[:cut], "eval": table[cut:]}


def score(predicted: np.ndarray, rings: np.ndarray) -> Scores:
    errors, bins = np.abs(predicted - rings), np.digitize(rings, EDGES[1:-1])
    by_bin = pd.Series(errors).groupby(bins).mean().reindex(range(len(EDGES) - 1))
    return {
        "by bin": by_bin.tolist(),
        "error over bins": by_bin.mean(),
        "error over records": errors.mean(),
        "bias": np.mean(predicted - rings),
    }


def trainings(splits: dict[str, pa.Table], root: Path, steps: int) -> dict[str, Training]:
    from experiments import training

    balanced = functools.cache(
        functools.partial(training.balanced, root, splits, "rings", bins=EDGES, per_class=None)
    )
    encode = operator.itemgetter("x")

    def train(name: str, batches: Recipe, weights: str | None, seed: int) -> dict[str, Scores]:
        data = balanced(seed=seed)
        training.start(seed)
        model = training.mlp(len(splits["train"]["x"][0]), [64, 64], 1)
        optimizer = training.adam(0.01, steps)
        training.fit(model, optimizer, "mse", data, encode, batches, steps=steps, seed=seed, weights=weights)
        predicted, rings, _ = training.predict(model, data, encode)
        return {name: score(predicted.ravel(), rings)}

    methods = [
        ("natural", Tempered(BATCH_SIZE, 1), None),
        ("square-root", Tempered(BATCH_SIZE, 0.5), None),
        ("equal", Equal(BATCH_SIZE), None),
        ("equal, natural weights", Equal(BATCH_SIZE), "natural"),
    ]
    return {method[0]: functools.partial(train, *method) for method in methods}


def main() -> None:
    parser = runs.parser(__doc__, "abalone")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    splits = read_splits(options.data)
    with runs.folder(options) as root:
        results = runs.collect(root, trainings(splits, root, options.steps), options.seeds)
        columns = {"error over bins": ".2f", "error over records": ".2f", "bias": "+.2f"}
        print(f"\n{display.table(results, columns, by_seed='error over bins')}")
        counts, _ = np.histogram(splits["train"]["rings"].to_numpy(), EDGES)
        ranges = itertools.pairwise(EDGES)
        ticks = [f"{low} to {high - 1}\n{count:,}" for (low, high), count in zip(ranges, counts, strict=True)]
        x_label, y_label = "rings, with the training records", "mean absolute test error, rings"
        display.plot({"Abalone": results}, "by bin", ticks, x_label, y_label, root / "bins.png")


if __name__ == "__main__":
    main()
