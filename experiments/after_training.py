"""Measures how often a threshold misses its target, and what the gate blocks. See docs/evidence/experiments.md."""

import argparse
import csv
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import SGDClassifier

from experiments import adult, goemotions, runs
from tfx_balance import BalanceError, choose_threshold
from tfx_balance.evaluation.comparison import Metrics, Prediction, Tally

# The made-up scores are normal, and those of the positives lie this many standard deviations higher.
RATE, APART = 0.05, 2.5
TARGETS = {"precision": 0.5, "recall": 0.8, "flagged": 0.05}
POSITIVES = (50, 500, 5000)

# The arguments of `choose_threshold`, but for the target.
Sample = dict[str, Any]


def truth(threshold: float) -> dict[str, float]:
    """What a threshold gives on endless new data."""
    found, alarms = RATE * stats.norm.sf(threshold - APART), (1 - RATE) * stats.norm.sf(threshold)
    return {"precision": found / (found + alarms), "recall": found / RATE, "flagged": found + alarms}


def plain(rng: np.random.Generator, count: int) -> Sample:
    y = rng.random(count) < RATE
    return {"y": y, "scores": rng.normal(APART * y)}


def _kept(rng: np.random.Generator, sample: Sample, rate_of_negatives: Any) -> Sample:
    rates = np.where(sample["y"], 1, rate_of_negatives)
    kept = rng.random(len(rates)) < rates
    return {name: values[kept] for name, values in {**sample, "weights": 1 / rates}.items()}


def thinned(rng: np.random.Generator, count: int) -> Sample:
    return _kept(rng, plain(rng, count), 0.1)


def in_bands(rng: np.random.Generator, count: int) -> Sample:
    """More is kept of the negatives that an earlier, similar model finds suspicious."""
    sample = plain(rng, count)
    earlier = 0.8 * sample["scores"] + 0.6 * rng.normal(size=count)
    return _kept(rng, sample, np.array([0.05, 0.2, 0.5])[np.digitize(earlier, [1, 2])])


def in_groups(rng: np.random.Generator, count: int) -> Sample:
    """A group has about four records, which are alike in their labels and in the errors of their scores."""
    groups = rng.integers(count // 4, size=count)
    shared, own = rng.normal(size=(2, 2, count))
    risk, error = np.sqrt(0.8) * shared[:, groups] + np.sqrt(0.2) * own
    y = risk > stats.norm.isf(RATE)
    return {"y": y, "scores": APART * y + error, "groups": groups}


def true_figures(sample: Sample, **target: Any) -> dict[str, float] | None:
    """None for a refusal."""
    try:
        return truth(choose_threshold(**sample, **target).value)
    except BalanceError:
        return None


def print_misses(options: argparse.Namespace) -> None:
    print("| Data | Positives |", " | ".join(f"`{name}={value}`" for name, value in TARGETS.items()), "|")
    for positives in options.positives:
        for make in (plain, thinned, in_bands, in_groups):
            missed, refused = np.zeros((2, len(TARGETS)))
            for seed in range(options.trials):
                sample = make(np.random.default_rng(seed), round(positives / RATE))
                for i, (name, target) in enumerate(TARGETS.items()):
                    if figures := true_figures(sample, **{name: target}):
                        missed[i] += figures[name] > target if name == "flagged" else figures[name] < target
                    else:
                        refused[i] += 1
            cells = [
                f"{misses:.1%}" + (f" ({refusals:.1%} refused)" if refusals else "")
                for misses, refusals in zip(missed / options.trials, refused / options.trials, strict=True)
            ]
            print(
                f"| {make.__name__.replace('_', ' ')} | {positives:,} |", " | ".join(cells), "|", flush=True
            )


def with_mapie(sample: Sample, precision: float, **arguments: Any) -> dict[str, float] | None:
    """MAPIE tries a grid of probabilities, so it is given the true ones."""
    from mapie.risk_control import BinaryClassificationController

    shift = special.logit(RATE) - APART**2 / 2
    probability = special.expit(APART * sample["scores"] + shift)
    controller = BinaryClassificationController(
        lambda x: np.c_[1 - x, x], "precision", precision, **arguments
    )
    with warnings.catch_warnings():
        # It warns where it finds no threshold.
        warnings.simplefilter("ignore")
        chosen = controller.calibrate(probability, sample["y"].astype(int)).best_predict_param
    return None if chosen is None else truth((special.logit(chosen) - shift) / APART)


def print_recalls(options: argparse.Namespace) -> None:
    """A refusal finds no positives, so it counts as a recall of 0."""
    methods: dict[str, Callable[..., dict[str, float] | None]] = {
        "`choose_threshold`": true_figures,
        "MAPIE": with_mapie,
        "MAPIE, fixed sequence": lambda sample, precision: with_mapie(
            sample, precision, fwer_method="fixed_sequence"
        ),
    }
    print("| Precision | Positives |", " | ".join(methods), "|")
    for precision in (0.5, 0.8):
        for positives in options.positives:
            recalls = np.zeros(len(methods))
            for seed in range(options.trials):
                sample = plain(np.random.default_rng(seed), round(positives / RATE))
                found = (method(sample, precision=precision) for method in methods.values())
                recalls += [figures["recall"] if figures else 0 for figures in found]
            cells = " | ".join(f"{recall:.3f}" for recall in recalls / options.trials)
            print(f"| {precision} | {positives:,} | {cells} |", flush=True)


def judge(y: np.ndarray, candidate: np.ndarray, baseline: np.ndarray) -> list[Metrics]:
    """What Evaluator computes with the defaults of `evaluator_config`."""
    tally = Tally()
    for label, *scores in zip(y.tolist(), candidate, baseline, strict=True):
        tally.add(label, [Prediction(each) for each in scores])
    return tally.metrics(2, tolerance=0.02, confidence=0.95)


def most_of(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).random(count) < 0.9


def single_labels(folder: Path, *names: str) -> tuple[pd.Series, np.ndarray]:
    paths = [runs.data_file(folder, name, source=goemotions.SOURCE) for name in names]
    frame = pd.concat(
        pd.read_csv(path, sep="\t", header=None, dtype=str, quoting=csv.QUOTE_NONE, keep_default_na=False)
        for path in paths
    )
    frame = frame[~frame[1].str.contains(",")]
    return frame[0], frame[1].to_numpy(int)


def with_half_the_recall(scores: np.ndarray, y: np.ndarray, label: int) -> np.ndarray:
    """Lowers the class's score until it wins on half as many of its own records."""
    leads = (scores[:, label] - np.delete(scores, label, axis=1).max(axis=1))[y == label]
    lowered = scores.copy()
    lowered[:, label] -= np.median(leads[leads > 0]) if (leads > 0).any() else 0
    return lowered


def print_goemotions(options: argparse.Namespace) -> None:
    texts, train_y = single_labels(options.data, "train.tsv")
    eval_texts, y = single_labels(options.data, "dev.tsv", "test.tsv")
    vectorizer = TfidfVectorizer(max_features=goemotions.WORDS)
    train_x, x = vectorizer.fit_transform(texts), vectorizer.transform(eval_texts)

    def scores(seed: int) -> np.ndarray:
        kept = most_of(seed, len(train_y))
        model = SGDClassifier("log_loss", alpha=1e-5, class_weight="balanced", random_state=seed)
        return np.asarray(model.fit(train_x[kept], train_y[kept]).decision_function(x))

    pairs = [(scores(2 * i), scores(2 * i + 1)) for i in range(options.pairs)]
    results = [judge(y, *pair)[0] for pair in pairs]
    print(f"{len(y):,} comments. Equally good: {sum(each['regressions'] > 0 for each in results)} blocked.")
    caught = 0
    for label in np.unique(y):
        candidate, baseline = pairs[label % len(pairs)]
        new, old = judge(y, with_half_the_recall(candidate, y, label), baseline)
        name = f"recall/{label}"
        if old[name] - new[name] > new[f"{name}/margin"]:
            caught += 1
        else:
            print(
                f"Not caught: class {label}, {np.sum(y == label)} records, {old[name]:.2f} to {new[name]:.2f}."
            )
    print(f"Half the recall: {caught} of {len(np.unique(y))} classes caught.")


def print_adult(options: argparse.Namespace) -> None:
    splits = adult.read_splits(options.data)
    whole = {name: (np.stack(t["x"].to_numpy()), t["income"].to_numpy()) for name, t in splits.items()}
    # The numbers come first in x, in the order of the file.
    capital_gain = ["age", "fnlwgt", "education_num", "capital_gain"].index("capital_gain")

    def rare(split: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = whole[split]
        kept = ~y | (np.random.default_rng([1, seed]).random(len(y)) < 0.02 / 0.98 * (~y).sum() / y.sum())
        return x[kept], y[kept].astype(int)

    def probabilities(pair: int, seed: int, zeroed: bool = False) -> np.ndarray:
        (train_x, train_y), (x, _) = rare("train", pair), rare("eval", pair)
        if zeroed:
            train_x[:, capital_gain] = 0
        kept = most_of(seed, len(train_y))
        model = HistGradientBoostingClassifier(
            max_iter=50, max_depth=3, early_stopping=False, random_state=seed
        )
        return np.asarray(model.fit(train_x[kept], train_y[kept]).predict_proba(x)[:, 1:])

    results: dict[str, list[list[Metrics]]] = {"Equally good": [], "Zeroed": []}
    for pair in range(options.pairs):
        y, baseline = rare("eval", pair)[1], probabilities(pair, 2 * pair)
        for name, found in results.items():
            found.append(judge(y, probabilities(pair, 2 * pair + 1, name == "Zeroed"), baseline))
    for name, found in results.items():
        new, old = (pd.DataFrame(of_model) for of_model in zip(*found, strict=True))
        print(
            f"{name}: {new['regressions'].sum()} of {options.pairs} blocked. The mean average precision goes from "
            f"{old['average_precision'].mean():.3f} to {new['average_precision'].mean():.3f}, with a margin of "
            f"{new['average_precision/margin'].mean():.3f} on {new['records/1'].mean():.0f} positives."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True, dest="part")
    for name, run, trials in [("misses", print_misses, 1000), ("mapie", print_recalls, 100)]:
        part = parts.add_parser(name)
        part.add_argument("--trials", type=int, default=trials)
        part.add_argument("--positives", type=int, nargs="+", default=POSITIVES)
        part.set_defaults(run=run)
    for name, run in [("goemotions", print_goemotions), ("adult", print_adult)]:
        part = parts.add_parser(name)
        part.add_argument("--data", type=Path, required=True, help="the folder of the data")
        part.add_argument("--pairs", type=int, default=30)
        part.set_defaults(run=run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
