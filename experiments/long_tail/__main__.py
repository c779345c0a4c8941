"""Compares ways to sample a long-tailed Fashion-MNIST. See docs/evidence/long-tail.md."""

import dataclasses
import functools
import gzip
import math
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from experiments import display, runs
from experiments.runs import Results, Scores, Training
from tfx_balance import Equal, Phases, Progressive, Recipe, Tempered

TAIL = [6000, 3596, 2156, 1292, 774, 464, 278, 166, 100, 60]
BATCH_SIZE = 128
NARROW = "2-wide"
ALSO_NARROW = ("natural", "balanced", "deferred", "balanced softmax")


@dataclasses.dataclass(frozen=True)
class Method:
    name: str
    batches: Recipe
    steps: int
    narrow: bool = False
    undersampled: bool = False
    balanced_softmax: bool = False

    @property
    def row(self) -> str:
        return f"{NARROW}, {self.name}" if self.narrow else self.name


def methods(epochs: float) -> list[Method]:
    def steps_for(epoch: int) -> int:
        return math.ceil(epochs * math.ceil(epoch / BATCH_SIZE))

    steps = steps_for(len(TAIL) * max(TAIL))
    natural, equal = Tempered(BATCH_SIZE, 1), Equal(BATCH_SIZE)
    wide = [
        Method("natural", natural, steps),
        Method("balanced", equal, steps),
        Method("square-root", Tempered(BATCH_SIZE, 0.5), steps),
        Method("deferred", Phases({0: natural, steps * 4 // 5: equal}), steps),
        Method("progressive", Progressive(BATCH_SIZE, steps), steps),
        Method("balanced softmax", natural, steps, balanced_softmax=True),
        Method("undersampled", equal, steps, undersampled=True),
    ]
    published = Method("natural, published steps", natural, steps_for(sum(TAIL)), narrow=True)
    narrow = [dataclasses.replace(method, narrow=True) for method in wide if method.name in ALSO_NARROW]
    return [*wide, published, *narrow]


def read_idx(folder: Path, name: str, header_bytes: int) -> np.ndarray:
    path = runs.data_file(folder, f"{name}.gz", name, source="Install Debian's dataset-fashion-mnist")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return np.frombuffer(content, np.uint8, offset=header_bytes)


def read_splits(folder: Path) -> dict[str, pa.Table]:
    """The first `TAIL[c]` training images of each class c, and the whole test set."""

    def table(part: str) -> pa.Table:
        images = read_idx(folder, f"{part}-images-idx3-ubyte", 16).reshape(-1, 28 * 28)
        labels = read_idx(folder, f"{part}-labels-idx1-ubyte", 8)
        return pa.table({"image": [image.tobytes() for image in images], "label": labels})

    train = table("train")
    labels = train["label"].to_numpy()
    kept = np.sort(np.concatenate([np.flatnonzero(labels == c)[:count] for c, count in enumerate(TAIL)]))
    return {"train": train.take(kept), "eval": table("t10k")}


def trainings(splits: dict[str, pa.Table], root: Path, epochs: float) -> dict[str, Training]:
    from experiments import training
    from experiments.long_tail import model

    balanced = functools.cache(functools.partial(training.balanced, root, splits, "label"))

    def train(method: Method, seed: int) -> dict[str, Scores]:
        plain, shifted = model.train(
            balanced(per_class="min" if method.undersampled else None, seed=seed),
            method.batches,
            narrow=method.narrow,
            balanced_softmax=method.balanced_softmax,
            steps=method.steps,
            seed=seed,
        )
        return {
            method.row: plain,
            **({f"{method.row}, shifted": shifted} if method.name == "natural" else {}),
        }

    return {method.row: functools.partial(train, method) for method in methods(epochs)}


def show(results: Results, root: Path) -> None:
    narrow = {
        row.removeprefix(f"{NARROW}, "): each for row, each in results.items() if row.startswith(NARROW)
    }
    panels = {
        "LeNet": {row: scores for row, scores in results.items() if not row.startswith(NARROW)},
        f"LeNet with the {NARROW} layer": narrow,
    }
    for title, rows in panels.items():
        columns = {"steps": ",.0f", "accuracy": ".1f", "recalls": ".0f"}
        print(f"\n{title}\n\n{display.table(rows, columns, by_seed='accuracy')}")
        for row, scores in rows.items():
            if scores["diverged"].any():
                print(f"'{row}' diverged with seeds {scores['seed'][scores['diverged']].tolist()}.")
    ticks = [f"{count:,}" for count in TAIL]
    display.plot(
        panels, "recalls", ticks, "training images in the class", "test recall, %", root / "recall.png"
    )


def main() -> None:
    parser = runs.parser(__doc__, "long_tail", Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=float, default=8)
    parser.set_defaults(seeds=[0])
    options = parser.parse_args()
    splits = read_splits(options.data)
    with runs.folder(options) as root:
        results = runs.collect(root, trainings(splits, root, options.epochs), options.seeds)
        show(results, root)
        natural, balanced = (
            results[f"{NARROW}, {name}"]["accuracy"].mean() for name in ("natural", "balanced")
        )
        print(f"the published network, at equal steps: natural {natural:.1f}%, balanced {balanced:.1f}%")
    sys.exit(0 if balanced > natural else 1)


if __name__ == "__main__":
    main()
