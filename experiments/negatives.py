"""Measures which negatives are worth keeping, on Adult thinned to rare positives. See docs/evidence/experiments.md."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import optimize, special
from sklearn import ensemble, metrics
from threadpoolctl import threadpool_limits

from experiments import adult, display, runs
from experiments.runs import Scores
from tfx_balance import ClassSummary, balance, eval_batches

MODELS = ("boosted trees", "linear")


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, table: pa.Table) -> "Data":
        y = table["income"].to_numpy().astype(int)
        return cls(np.stack(table["x"].to_numpy()), y, np.ones(len(y)))


def sample(
    root: Path, train: Data, columns: Mapping[str, Any], **arguments: Any
) -> tuple[np.ndarray, Data, ClassSummary]:
    """The numbers of the rows that `balance` keeps, and those rows with their natural weights."""
    table = pa.table({"row": np.arange(len(train.y)), "income": train.y, **columns})
    with tempfile.TemporaryDirectory(dir=root) as output:
        options: dict[str, Any] = {"id_key": "row", "per_class": None, "progress": False}
        files = balance({"train": table}, output, "income", **options, **arguments).files("train")
        ((features, y, weight),) = eval_batches(files, len(table), feature_spec=["row"], weights="natural")
        rows = features["row"].ravel()
        return rows, Data(train.x[rows], y, weight), ClassSummary.load(files)


def with_equal_classes(kept: Data) -> Data:
    """Scales the weights so that both classes count the same, and the penalties mean the same in every sample."""
    return kept._replace(weight=kept.weight * (kept.y.sum() / np.bincount(kept.y, kept.weight))[kept.y])


def trees(train: Data) -> Any:
    """Returns the function from features to logits, as `linear` does."""
    model = ensemble.HistGradientBoostingClassifier(
        learning_rate=0.05, max_leaf_nodes=8, early_stopping=False
    )
    return model.fit(*train).decision_function


def linear(train: Data, offsets: np.ndarray | float = 0.0) -> Any:
    """Logistic regression with an L2 penalty of 1. `offsets` turn the sample's logits into the real world's."""

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slopes = parameters[1:]
        logits = parameters[0] + train.x @ slopes - offsets
        errors = train.weight * (special.expit(logits) - train.y)
        value = train.weight @ (np.logaddexp(0, logits) - train.y * logits) + slopes @ slopes / 2
        return value, np.append(errors.sum(), errors @ train.x + slopes)

    fitted = optimize.minimize(loss, np.zeros(1 + train.x.shape[1]), jac=True, method="L-BFGS-B").x
    return lambda x: fitted[0] + x @ fitted[1:]


def compare(root: Path, whole: Data, test: Data, positives: int, bands: int, seed: int) -> dict[str, Scores]:
    """All the ways to choose negatives, for one choice of the positives."""
    chosen = np.random.default_rng(seed).choice(np.flatnonzero(whole.y), positives, replace=False)
    train = Data(*(column[np.union1d(chosen, np.flatnonzero(whole.y == 0))] for column in whole))
    negatives = len(train.y) - positives
    # Weighting the test's positives down gives the same rare class as thinning would, with less noise.
    test_weight = np.where(test.y, positives / whole.y.sum(), 1)

    def score(kept: Data, *logits: np.ndarray) -> Scores:
        precisions = [
            metrics.average_precision_score(test.y, each, sample_weight=test_weight) for each in logits
        ]
        return {
            "negatives": np.sum(kept.y == 0),
            "by model": precisions,
            **dict(zip(MODELS, precisions, strict=True)),
        }

    def with_weights(kept: Data) -> Scores:
        return score(kept, *(fit(with_equal_classes(kept))(test.x) for fit in (trees, linear)))

    few, more = (
        sample(root, train, {}, keep={"train": {0: min(1, times * positives / negatives)}}, seed=seed)[1]
        for times in (1, 4)
    )
    # The earlier model is the one of uniform negatives. Each band gets an equal part of the negatives' summed scores.
    earlier = trees(with_equal_classes(few))
    train_scores, test_scores = (special.expit(earlier(each.x)).astype(np.float32) for each in (train, test))
    rising = np.sort(train_scores[train.y == 0])
    edges = rising[np.searchsorted(rising.cumsum(), rising.sum() * np.arange(1, bands) / bands)]
    in_band = np.bincount(np.digitize(rising, edges))
    rows, banded, summary = sample(
        root,
        train,
        {"score": train_scores},
        derive_fn=lambda rows: {"band": np.digitize(rows["score"], edges)},
        attributes=["band"],
        keep={
            "train": {
                (0, band): min(1, positives / bands / count) for band, count in enumerate(in_band) if count
            }
        },
        seed=seed + 1,
    )

    # These trees take no offsets in their loss, so they see the band, and get its offset when they predict.
    band, test_band = np.digitize(train_scores[rows], edges), np.digitize(test_scores, edges)
    offsets, test_offsets = (
        summary.sigmoid_offset(attributes={"band": each}).ravel() for each in (band, test_band)
    )
    unweighted = banded._replace(weight=np.ones(len(rows)))
    by_band = trees(unweighted._replace(x=np.column_stack([banded.x, band])))
    corrected = by_band(np.column_stack([test.x, test_band])) + test_offsets
    return {
        "uniform": with_weights(few),
        "bands, with weights": with_weights(banded),
        "bands, with offsets": score(banded, corrected, linear(unweighted, offsets)(test.x)),
        "uniform, four times as many": with_weights(more),
        "all": with_weights(train),
    }


def main() -> None:
    parser = runs.parser(__doc__, "negatives")
    parser.set_defaults(seeds=list(range(10)))
    parser.add_argument("--positives", type=int, default=500)
    parser.add_argument("--bands", type=int, default=8)
    options = parser.parse_args()
    whole, test = map(Data.of, adult.read_splits(options.data).values())
    if not 0 < options.positives <= whole.y.sum():
        parser.error(f"--positives must be from 1 to {whole.y.sum():,}, which is how many the data has.")
    # The models are so small that threads would only wait for each other.
    with runs.folder(options) as root, threadpool_limits(1):
        training = functools.partial(compare, root, whole, test, options.positives, options.bands)
        results = runs.collect(root, {"negatives": training}, options.seeds)
        columns = {"negatives": ",.0f", **dict.fromkeys(MODELS, ".3f")}
        print(f"\n{display.table(results, columns, by_seed=MODELS[0])}")
        display.plot(
            {"Adult": results}, "by model", MODELS, "model", "average precision", root / "models.png"
        )


if __name__ == "__main__":
    main()
