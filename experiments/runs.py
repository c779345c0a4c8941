"""An experiment's command line, its folder, and the runs that are saved there."""

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipelines import local, quiet

# By the name of a measure: one number, or one for each class.
Scores = dict[str, Any]

# Trains one model from a seed. A model that is scored in several ways gives several rows of the table.
Training = Callable[[int], dict[str, Scores]]

# By row and measure, an array whose first axis is the seed.
Results = dict[str, dict[str, np.ndarray]]


def parser(description: str | None, name: str, data: Path | None = None) -> argparse.ArgumentParser:
    made = local.parser(description, name)
    made.add_argument("--data", type=Path, default=data, required=not data, help="the folder of the data")
    made.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    made.add_argument("--resume", type=Path, help="the folder of an earlier run, whose results are kept")
    return made


def data_file(folder: Path, *names: str, source: str) -> Path:
    """The first of these files that is there."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    sys.exit(f"{folder} has no {names[0]}. {source}, and pass its folder as --data.")


@contextlib.contextmanager
def folder(options: argparse.Namespace) -> Iterator[Path]:
    """Yields a new folder or the one to resume, and sends the frameworks' messages to `log.txt` in it."""
    method = {
        name: value for name, value in vars(options).items() if name not in ("output", "resume", "seeds")
    }
    settings = json.dumps({**method, "data": str(options.data.resolve())})
    if not options.resume:
        with local.new_run(options.output) as root:
            (root / "settings.json").write_text(settings)
            yield root
        return
    saved = options.resume / "settings.json"
    if not saved.is_file():
        sys.exit(f"{options.resume} is not the folder of a run. Give the one that followed 'Writing to'.")
    if saved.read_text() != settings:
        sys.exit(f"{options.resume} was run with {saved.read_text()}. Give the same, or leave out --resume.")
    with quiet.log_to(options.resume / "log.txt"):
        yield options.resume.resolve()


def collect(root: Path, trainings: Mapping[str, Training], seeds: list[int]) -> Results:
    """Runs each training for each seed, unless its result is in the folder already."""
    (root / "runs").mkdir(exist_ok=True)
    by_row: dict[str, list[Scores]] = {}
    todo = [(name, seed) for name in trainings for seed in sorted(set(seeds))]
    for done, (name, seed) in enumerate(todo, 1):
        path = root / "runs" / f"{'-'.join(re.findall(r'[a-z0-9.]+', name))}-seed-{seed}.json"
        if not path.exists():
            print(f"[{done}/{len(todo)}] {name}, seed {seed}", flush=True)
            unfinished = path.with_suffix(".partial")
            unfinished.write_text(json.dumps(trainings[name](seed), default=lambda value: value.tolist()))
            unfinished.replace(path)
        for row, scores in json.loads(path.read_text()).items():
            by_row.setdefault(row, []).append({"seed": seed, **scores})
    (root / "results.json").write_text(json.dumps(by_row, indent=1))
    return {
        row: {measure: np.array([run[measure] for run in runs]) for measure in runs[0]}
        for row, runs in by_row.items()
    }
