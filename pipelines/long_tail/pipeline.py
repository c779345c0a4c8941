"""Compares ways to sample a long-tailed Fashion-MNIST. See docs/long-tail.md."""

import gzip
import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipelines import images, local
from pipelines.long_tail import results

MODULE = str(Path(__file__).with_name("module.py"))
TAIL = [6000, 3596, 2156, 1292, 774, 464, 278, 166, 100, 60]
BATCH_SIZE = 128


class Sampling(NamedTuple):
    """`power` is that of `Tempered`. `epoch` is in examples."""

    name: str
    per_class: str | None
    power: float
    epoch: int


BALANCED_EPOCH = len(TAIL) * max(TAIL)
SAMPLINGS = [
    Sampling("natural", None, 1, sum(TAIL)),
    Sampling("natural, equal steps", None, 1, BALANCED_EPOCH),
    Sampling("square-root", None, 0.5, BALANCED_EPOCH),
    Sampling("balanced", None, 0, BALANCED_EPOCH),
    Sampling("undersampled", "min", 0, BALANCED_EPOCH),
]


def read_idx(folder: Path, name: str, header_bytes: int) -> np.ndarray:
    for path, opener in ((folder / f"{name}.gz", gzip.open), (folder / name, open)):
        if path.exists():
            with opener(path, "rb") as file:
                return np.frombuffer(file.read(), np.uint8, offset=header_bytes)
    sys.exit(f"{folder} has no {name}.gz. Install Debian's dataset-fashion-mnist, or pass --data FOLDER.")


def read_splits(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The first `TAIL[c]` training images of each class c, and the whole test set."""
    train, test = (
        (
            read_idx(folder, f"{part}-images-idx3-ubyte", 16).reshape(-1, 28, 28),
            read_idx(folder, f"{part}-labels-idx1-ubyte", 8),
        )
        for part in ("train", "t10k")
    )
    kept = np.sort(np.concatenate([np.flatnonzero(train[1] == c)[:count] for c, count in enumerate(TAIL)]))
    return {"train": (train[0][kept], train[1][kept]), "eval": test}


def train_all(splits: Any, seeds: list[int], epochs: float, root: Path) -> list[dict[str, Any]]:
    from tfx import v1 as tfx

    from tfx_balance import ClassBalancer

    example_gen = images.example_gen(root / "data", splits)
    balancers = {
        (per_class, seed): ClassBalancer(
            example_gen.outputs["examples"], "label", per_class=per_class, seed=seed, feature_statistics=False
        ).with_id(f"ClassBalancer_{per_class}_{seed}")
        for per_class, seed in itertools.product((None, "min"), seeds)
    }
    runs, trainers = [], []
    for seed, narrow, sampling in itertools.product(seeds, (True, False), SAMPLINGS):
        steps = math.ceil(epochs * math.ceil(sampling.epoch / BATCH_SIZE))
        runs.append({"sampling": sampling.name, "narrow": narrow, "seed": seed, "steps": steps})
        name = "_".join(
            [*sampling.name.replace(",", "").replace("-", " ").split(), "narrow" if narrow else "wide"]
        )
        trainers.append(
            tfx.components.Trainer(
                examples=balancers[sampling.per_class, seed].outputs["balanced_examples"],
                module_file=MODULE,
                train_args=tfx.proto.TrainArgs(num_steps=steps),
                custom_config={"power": sampling.power, "narrow": narrow, "seed": seed},
            ).with_id(f"Trainer_{name}_{seed}")
        )
    local.run([example_gen, *balancers.values(), *trainers], root)
    return [{**run, **local.scores_of(root, trainer.id)} for run, trainer in zip(runs, trainers, strict=True)]


def main() -> None:
    parser = local.parser(__doc__, "long_tail")
    parser.add_argument(
        "--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the folder of idx files"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--epochs", type=float, default=8)
    options = parser.parse_args()
    splits = read_splits(options.data)
    with local.new_run(options.output) as root:
        runs = train_all(splits, sorted(set(options.seeds)), options.epochs, root)
        (root / "results.json").write_text(json.dumps(runs, indent=1))
        results.plot(runs, TAIL, root / "recall.png")
        print(f"\n{results.table(runs)}\n\nplot: {root / 'recall.png'}")
        natural, balanced = (
            results.recalls(runs, name, narrow=True).mean() for name in ("natural", "balanced")
        )
        print(f"under the published recipe: natural {natural:.1%}, balanced {balanced:.1%}")
    sys.exit(0 if balanced > natural else 1)


if __name__ == "__main__":
    main()
