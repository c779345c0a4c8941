"""Times the command on a CSV file against pandas, scikit-learn and imbalanced-learn, as whole processes.

Both sides read the file, cut it 8:2 by class, oversample the training split and write both splits.
"""

import functools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.measure import Result, Rounds, seconds

ROWS = 285_000
ROUNDS = 3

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

_OURS = """
import sys
from tfx_balance.cli.main import main

table, output, *flags = sys.argv[1:]
if main(["run", table, "--label", "Class", "--per-class", "max", "--output", output, *flags]):
    sys.exit(1)
"""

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


def _compare(table: Path, with_statistics: bool = False) -> tuple[Rounds, dict[str, float]]:
    """The seconds of each side, and its largest peak in megabytes."""
    output = table.with_name("output")
    peaks: dict[str, float] = {}

    def side(name: str, program: str, *flags: str) -> float:
        def measure() -> None:
            peaks[name] = max(peaks.get(name, 0), _last_number(program + _PEAK, table, output, *flags))

        taken = seconds(measure)
        shutil.rmtree(output)
        return taken

    sides = {"peers": (_PEERS,), "ours": (_OURS, "--no-statistics")} | (
        {"statistics": (_OURS,)} if with_statistics else {}
    )
    return Rounds({name: functools.partial(side, name, *how) for name, how in sides.items()}, ROUNDS), peaks


def _time(what: str, rounds: Rounds, side: str, target: float) -> Result:
    detail = f"{rounds.median(side):.1f} s against {rounds.median('peers'):.1f} s"
    return Result(
        f"{what}, time against imbalanced-learn", rounds.ratio(side, "peers"), "at most", target, detail
    )


def run(folder: Path) -> Iterator[Result]:
    table = folder / "table.csv"
    rounds, _ = _compare(write_table(table, ROWS), with_statistics=True)
    yield _time(f"CSV of {ROWS:,} rows", rounds, "ours", 1.5)
    yield _time(f"CSV of {ROWS:,} rows with statistics", rounds, "statistics", 3)

    rounds, peaks = _compare(write_table(table, 10 * ROWS))
    yield _time(f"CSV of {10 * ROWS:,} rows", rounds, "ours", 1)
    detail = f"{peaks['ours']:,.0f} MB against {peaks['peers']:,.0f} MB"
    what = f"CSV of {10 * ROWS:,} rows, memory against imbalanced-learn"
    yield Result(what, peaks["ours"] / peaks["peers"], "at most", 1 / 3, detail)

    rounds, _ = _compare(write_table(table, 1_000))
    yield _time("CSV of 1,000 rows", rounds, "ours", 1.5)

    first = Rounds({"first": functools.partial(_last_number, _FIRST_BATCH)}, ROUNDS).median("first")
    yield Result("First batch of balanced_dataset", first, "at most", 1, "50,000 images of 32 x 32 x 3", " s")
