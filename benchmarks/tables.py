"""Times the command on a CSV file as a whole process, and `Folds` on groups, against the tools that people use.

Every side of the first reads the file, cuts it 8:2 by class, oversamples the training split and writes both splits.
The command gets no flag but the label and the output.
"""

import functools
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from imblearn.over_sampling import RandomOverSampler
from pyarrow import csv
from sklearn.model_selection import StratifiedGroupKFold, train_test_split

from benchmarks.measure import Result, Rounds, seconds
from tfx_balance import BalancedSampler, Folds, Progressive, split_table

ROWS = 285_000
ROUNDS = 3
GROUPS = 100_000
TINY_FILES = 10_000

# Each program prints its own peak memory last. What the kernel tells a parent includes the parent's.
_PEAK = """
from benchmarks.measure import memory_megabytes
print(memory_megabytes("VmHWM"))
"""

_PEERS = """
import os, sys
import pandas as pd
from imblearn.over_sampling import RandomOverSampler
from sklearn.model_selection import train_test_split

table, output = sys.argv[1:]
frame = pd.read_csv(table)
train, held_out = train_test_split(frame, test_size=0.2, stratify=frame["Class"], random_state=0)
train, _ = RandomOverSampler(random_state=0).fit_resample(train, train["Class"])
os.mkdir(output)
train.to_parquet(f"{output}/train.parquet")
held_out.to_parquet(f"{output}/eval.parquet")
"""

_POLARS = """
import os, sys
import polars as pl

table, output = sys.argv[1:]
frame = pl.read_csv(table)
is_held_out = pl.int_range(pl.len()).shuffle(0).over("Class") < pl.len().over("Class") * 0.2
marked = frame.select(is_held_out).to_series()
classes = frame.filter(~marked).partition_by("Class")
most = max(map(len, classes))
repeats = [rows.sample(most - len(rows), with_replacement=True, seed=0) for rows in classes]
os.mkdir(output)
pl.concat([*classes, *repeats]).write_parquet(f"{output}/train.parquet", compression="snappy")
frame.filter(marked).write_parquet(f"{output}/eval.parquet", compression="snappy")
"""

_READING = """
import glob, os, sys
import pandas as pd

folder, output = sys.argv[1:]
pd.concat(map(pd.read_csv, glob.glob(f"{folder}/*.csv")))
os.mkdir(output)
"""

_OURS = """
import sys
from tfx_balance.cli.main import main

table, output, command, *flags = sys.argv[1:]
if main([command, table, "--label", "Class", "--output", output, *flags]):
    sys.exit(1)
"""

_SIDES = {
    "imbalanced-learn": (_PEERS,),
    "Polars": (_POLARS,),
    "pandas": (_READING,),
    "run": (_OURS, "run"),
    "run --statistics": (_OURS, "run", "--statistics"),
    "split": (_OURS, "split"),
}

_FIRST_BATCH = """
import time
import numpy as np
from tfx_balance import Equal, balanced_dataset
import tensorflow

random = np.random.default_rng(0)
images, y = random.integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8), random.integers(10, size=50_000)
start = time.perf_counter()
next(iter(balanced_dataset((images, y), Equal(640))))
print(time.perf_counter() - start)
"""


def write_table(path: Path, rows: int) -> Path:
    """Shaped like the usual table of card fraud: a time, 28 measurements, an amount, and 1 fraud in 580 rows."""
    random = np.random.default_rng(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for first in range(0, rows, 100_000):
            numbers = np.arange(first, min(first + 100_000, rows))
            columns = {
                "Time": numbers * 3 // 5,
                **{f"V{i}": random.normal(size=len(numbers)).round(15) for i in range(1, 29)},
                "Amount": random.exponential(88, len(numbers)).round(2),
                "Class": (numbers % min(580, rows // 50) == 0).astype(np.int64),
            }
            csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=not first))
    return path


def _last_number(program: str, *arguments: object) -> float:
    line = [sys.executable, "-c", program, *map(str, arguments)]
    return float(subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])


def _compare(table: Path, *names: str, peer: str = "imbalanced-learn") -> tuple[Rounds, dict[str, float]]:
    """The seconds of each side, and its largest peak in megabytes."""
    output = table.with_name("output")
    peaks: dict[str, float] = {}

    def side(name: str, program: str, *flags: str) -> float:
        def measure() -> None:
            peaks[name] = max(peaks.get(name, 0), _last_number(program + _PEAK, table, output, *flags))

        taken = seconds(measure)
        shutil.rmtree(output)
        return taken

    sides = (peer, *names)
    return Rounds({name: functools.partial(side, name, *_SIDES[name]) for name in sides}, ROUNDS), peaks


def _time(what: str, rounds: Rounds, side: str, target: float, peer: str = "imbalanced-learn") -> Result:
    detail = f"{rounds.median(side):.2f} s against {rounds.median(peer):.2f} s"
    return Result(f"{side}, {what}, time against {peer}", rounds.ratio(side, peer), "at most", target, detail)


def _folds_of_groups() -> Result:
    """Five folds of an array with five rows in a group on average, and five skewed classes."""
    random, rows = np.random.default_rng(0), 5 * GROUPS
    groups = np.append(np.arange(GROUPS), random.integers(GROUPS, size=rows - GROUPS))
    x, y = random.normal(size=(rows, 10)), random.choice(5, rows, p=[0.8, 0.1, 0.06, 0.03, 0.01])

    def side(splitter: Any) -> Callable[[], float]:
        return functools.partial(seconds, lambda: list(splitter.split(x, y, groups)))

    peer = "StratifiedGroupKFold"
    rounds = Rounds({"Folds": side(Folds(5)), peer: side(StratifiedGroupKFold(5))}, ROUNDS)
    return _time(f"{GROUPS:,} groups", rounds, "Folds", 1 / 10, peer)


def _tiny_files(folder: Path) -> Result:
    """Two rows in each file. pandas only reads them."""
    header, *rows = write_table(folder / "whole.csv", 2 * TINY_FILES).read_text().splitlines(keepends=True)
    (tiny := folder / "tiny").mkdir()
    for number in range(TINY_FILES):
        (tiny / f"{number}.csv").write_text("".join([header, *rows[2 * number : 2 * number + 2]]))
    rounds, _ = _compare(tiny, "run", peer="pandas")
    return _time(f"{TINY_FILES:,} tiny CSV files", rounds, "run", 2, "pandas")


def _frame(table: Path) -> Result:
    """Both sides do to a frame what the programs above do to a file."""
    frame = pd.read_csv(table)

    def by_hand() -> object:
        train, held_out = train_test_split(frame, test_size=0.2, stratify=frame["Class"], random_state=0)
        return RandomOverSampler(random_state=0).fit_resample(train, train["Class"]), held_out

    sides = {"split_table": lambda: split_table(frame, "Class", progress=False), "imbalanced-learn": by_hand}
    rounds = Rounds({name: functools.partial(seconds, side) for name, side in sides.items()}, ROUNDS)
    return _time(f"a frame of {len(frame):,} rows", rounds, "split_table", 0.5)


def _late_progressive(classes: int) -> Result:
    y, steps = np.arange(100_000) ** 2 * classes // 10**10, 10**7

    def first_batch(step: int) -> object:
        return next(iter(BalancedSampler(y, Progressive(8, steps), start_step=step)))

    rounds = Rounds({str(step): functools.partial(seconds, first_batch, step) for step in (0, steps)}, ROUNDS)
    what = f"Progressive over {classes} classes, resumed at its end, later than at step 0 by"
    return Result(
        what, rounds.median(str(steps)) - rounds.median("0"), "at most", 1, f"{steps:,} steps", " s"
    )


def run(folder: Path) -> Iterator[Result]:
    table = folder / "table.csv"
    rounds, _ = _compare(write_table(table, 1_000), "run")
    yield _time("CSV of 1,000 rows", rounds, "run", 0.5)

    what = f"CSV of {ROWS:,} rows"
    rounds, _ = _compare(write_table(table, ROWS), "run", "run --statistics", "split")
    yield _time(what, rounds, "run", 0.75)
    yield _time(what, rounds, "run --statistics", 3)
    yield _time(what, rounds, "split", 0.5)
    yield _frame(table)

    what = f"CSV of {10 * ROWS:,} rows"
    rounds, peaks = _compare(write_table(table, 10 * ROWS), "run", "split", "Polars")
    yield _time(what, rounds, "run", 1)
    yield _time(what, rounds, "split", 0.5)
    yield _time(what, rounds, "split", 1.5, "Polars")
    for side, target in (("run", 1 / 3), ("split", 1 / 10)):
        ours, theirs = peaks[side], peaks["imbalanced-learn"]
        detail = f"{ours:,.0f} MB against {theirs:,.0f} MB"
        yield Result(
            f"{side}, {what}, memory against imbalanced-learn", ours / theirs, "at most", target, detail
        )

    yield _tiny_files(folder)
    yield _folds_of_groups()
    yield from map(_late_progressive, (3, 10))

    first = Rounds({"first": functools.partial(_last_number, _FIRST_BATCH)}, ROUNDS).median("first")
    yield Result("First batch of balanced_dataset", first, "at most", 1, "50,000 images of 32 x 32 x 3", " s")
