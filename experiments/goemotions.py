"""Measures the rare labels of GoEmotions, where a comment may have several. See docs/evidence/experiments.md."""

import csv
import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn import metrics
from sklearn.feature_extraction.text import TfidfVectorizer

from experiments import display, runs
from experiments.runs import Results, Scores, Training
from tfx_balance import Equal, RepeatFactors, Tempered

SOURCE = "Get GoEmotions from the google-research repository"
WORDS = 5000
BATCH_SIZE = 128
RECIPES = {
    "natural": Tempered(BATCH_SIZE, 1),
    "repeat factors": RepeatFactors(BATCH_SIZE, 0.03),
    "equal": Equal(BATCH_SIZE),
}


def row_of(recipe: str, steps: int) -> str:
    return f"{recipe}, {steps} steps"


def read_splits(folder: Path) -> dict[str, pa.Table]:
    """Each comment's TF-IDF vector, as fitted on the training set, is in the lists `words` and `weights`."""
    frames = {
        split: pd.read_csv(
            runs.data_file(folder, name, source=SOURCE),
            sep="\t",
            names=["text", "labels", "id"],
            dtype=str,
            quoting=csv.QUOTE_NONE,
            keep_default_na=False,
        )
        for split, name in {"train": "train.tsv", "eval": "test.tsv"}.items()
    }
    vectorizer = TfidfVectorizer(max_features=WORDS).fit(frames["train"]["text"])

    def table(frame: pd.DataFrame) -> pa.Table:
        vectors = vectorizer.transform(frame["text"])
        return pa.table(
            {
                "words": pa.ListArray.from_arrays(vectors.indptr, vectors.indices),
                "weights": pa.ListArray.from_arrays(vectors.indptr, vectors.data),
                "labels": [[int(label) for label in cell.split(",")] for cell in frame["labels"]],
            }
        )

    return {split: table(frame) for split, frame in frames.items()}


def label_counts(split: pa.Table) -> pd.Series:
    """By label, the commonest first."""
    return split["labels"].to_pandas().explode().value_counts()


def score(logits: np.ndarray, y: np.ndarray) -> Scores:
    """The columns are in the order of `label_counts`."""
    precisions = metrics.average_precision_score(y, logits, average=None)
    return {
        "by label": precisions,
        "all labels": precisions.mean(),
        "rarest quarter": precisions[-len(precisions) // 4 :].mean(),
        "commonest quarter": precisions[: len(precisions) // 4].mean(),
    }


def trainings(splits: dict[str, pa.Table], root: Path, lengths: list[int]) -> dict[str, Training]:
    import keras
    import tensorflow as tf

    from experiments import training

    # y then has the commonest label first.
    classes = label_counts(splits["train"]).index.tolist()
    balanced = functools.cache(
        functools.partial(training.balanced, root, splits, "labels", multi_label=True, classes=classes)
    )

    def encode(features: dict[str, Any]) -> tf.SparseTensor:
        words = features["words"]
        places = tf.stack([words.indices[:, 0], words.values], axis=1)
        return tf.SparseTensor(places, features["weights"].values, [words.dense_shape[0], WORDS])

    def train(name: str, steps: int, seed: int) -> dict[str, Scores]:
        data, batches = balanced(seed=seed), RECIPES[name]
        training.start(seed)
        model = training.mlp(WORDS, [64], len(classes), sparse=True)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        training.fit(model, training.adam(0.01, steps), loss, data, encode, batches, steps=steps, seed=seed)
        logits, y, _ = training.predict(model, data, encode)
        return {row_of(name, steps): score(logits, y)}

    return {
        row_of(name, steps): functools.partial(train, name, steps) for steps in lengths for name in RECIPES
    }


def gains(results: Results, steps: int) -> Results:
    """By recipe, each label's score minus its mean under natural batches. Labels differ far more than recipes."""
    by_recipe = {name: results[row_of(name, steps)]["by label"] for name in RECIPES}
    return {name: {"gain": each - by_recipe["natural"].mean(axis=0)} for name, each in by_recipe.items()}


def main() -> None:
    parser = runs.parser(__doc__, "goemotions")
    parser.add_argument("--steps", type=int, nargs="+", default=[700, 2000])
    options = parser.parse_args()
    splits = read_splits(options.data)
    names = runs.data_file(options.data, "emotions.txt", "labels.txt", source=SOURCE).read_text().split()
    with runs.folder(options) as root:
        results = runs.collect(root, trainings(splits, root, options.steps), options.seeds)
        columns = dict.fromkeys(["all labels", "rarest quarter", "commonest quarter"], ".3f")
        print(f"\n{display.table(results, columns, by_seed='all labels')}")
        ticks = [f"{names[label]} {count:,}" for label, count in label_counts(splits["train"]).items()]
        panels = {f"GoEmotions, {steps:,} steps": gains(results, steps) for steps in options.steps}
        x_label, y_label = "label, with the training records", "average precision, minus natural's"
        display.plot(panels, "gain", ticks, x_label, y_label, root / "labels.png")


if __name__ == "__main__":
    main()
