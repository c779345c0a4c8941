"""Times the command on a CSV file as a whole process, against the tools that people use.

Every side reads the file, cuts it 8:2 by class, oversamples the training split and writes both splits.
The command gets no flag but the label and the output.
"""

import functools
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from benchmarks.measure import Result, Rounds, seconds
from tfx_balance import balance

ROWS = 285_000
ROUNDS = 3
TINY_FILES = 10_000

# About what `split` takes at its peak.
DUCKDB_MEGABYTES = 500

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

# The table waits on disk if it outgrows the memory, and only row numbers and classes go through the window.
_DUCKDB = """
import os, sys
import duckdb

table, output, megabytes = sys.argv[1:]
os.mkdir(output)
config = {"memory_limit": f"{megabytes}MB", "temp_directory": f"{output}/work", "preserve_insertion_order": False}
duckdb.connect(config=config).execute(f'''
    CREATE TABLE rows AS FROM read_csv('{table}');
    CREATE TABLE ranks AS
        SELECT rowid AS row, row_number() OVER (PARTITION BY Class ORDER BY hash(rowid)) - 1 AS rank, size
        FROM rows JOIN (SELECT Class, count(*) * 4 // 5 AS size FROM rows GROUP BY Class) USING (Class);
    SET VARIABLE most = (SELECT max(size) FROM ranks);
    COPY (FROM rows WHERE rowid IN (SELECT row FROM ranks WHERE rank >= size)) TO '{output}/eval.parquet';
    COPY (
        SELECT * EXCLUDE (copy) FROM (
            SELECT rows.*, unnest(range(rank, getvariable('most'), size)) AS copy
            FROM rows JOIN ranks ON rows.rowid = row WHERE rank < size
        )
    ) TO '{output}/train.parquet';
''')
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
    "DuckDB": (_DUCKDB, str(DUCKDB_MEGABYTES)),
    "pandas": (_READING,),
    "run": (_OURS, "run"),
    "run --statistics": (_OURS, "run", "--statistics"),
    "split": (_OURS, "split"),
}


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


def last_number(program: str, *arguments: object) -> float:
    line = [sys.executable, "-c", program, *map(str, arguments)]
    return float(subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])


def _compare(table: Path, *names: str, peer: str = "imbalanced-learn") -> tuple[Rounds, dict[str, float]]:
    """The seconds of each side, and its largest peak in megabytes."""
    output = table.with_name("output")
    peaks: dict[str, float] = {}

    def side(name: str, program: str, *flags: str) -> float:
        def measure() -> None:
            peaks[name] = max(peaks.get(name, 0), last_number(program + _PEAK, table, output, *flags))

        taken = seconds(measure)
        shutil.rmtree(output)
        return taken

    sides = (peer, *names)
    return Rounds({name: functools.partial(side, name, *_SIDES[name]) for name in sides}, ROUNDS), peaks


def _time(what: str, rounds: Rounds, side: str, target: float, peer: str = "imbalanced-learn") -> Result:
    detail = f"{rounds.median(side):.2f} s against {rounds.median(peer):.2f} s"
    return Result(f"{side}, {what}, time against {peer}", rounds.ratio(side, peer), "at most", target, detail)


def _tiny_files(folder: Path) -> Result:
    """Two rows in each file. pandas only reads them."""
    header, *rows = write_table(folder / "whole.csv", 2 * TINY_FILES).read_text().splitlines(keepends=True)
    (tiny := folder / "tiny").mkdir()
    for number in range(TINY_FILES):
        (tiny / f"{number}.csv").write_text("".join([header, *rows[2 * number : 2 * number + 2]]))
    rounds, _ = _compare(tiny, "run", peer="pandas")
    return _time(f"{TINY_FILES:,} tiny CSV files", rounds, "run", 2, "pandas")


def _small_files(folder: Path, ending: str) -> Result:
    """Ten times the files, of 100 rows each, in this process. The imports would hide how the time grows."""
    frame = pd.read_csv(write_table(folder / "whole.csv", 100 * 3_000))

    def side(files: int) -> Callable[[], float]:
        (own := folder / f"{files}-{ending}").mkdir()
        for number in range(files):
            rows, path = frame[100 * number : 100 * number + 100], own / f"{number}.{ending}"
            rows.to_parquet(path) if ending == "parquet" else rows.to_json(path, orient="records", lines=True)
        outputs = (folder / f"{own.name}-{number}" for number in range(ROUNDS))
        return lambda: seconds(balance, own, next(outputs), "Class", feature_statistics=False, progress=False)

    rounds = Rounds({"3,000 files": side(3_000), "300": side(300)}, ROUNDS)
    return _time(f"of 100 rows in .{ending}", rounds, "3,000 files", 11, "300")


def run(folder: Path) -> Iterator[Result]:
    table = folder / "table.csv"
    rounds, _ = _compare(write_table(table, 1_000), "run")
    yield _time("CSV of 1,000 rows", rounds, "run", 0.5)

    what = f"CSV of {ROWS:,} rows"
    rounds, _ = _compare(write_table(table, ROWS), "run", "run --statistics", "split")
    yield _time(what, rounds, "run", 0.5)
    yield _time(what, rounds, "run --statistics", 3)
    yield _time(what, rounds, "split", 0.5)

    rounds, _ = _compare(write_table(table, 1_000_000), "split", "DuckDB", peer="Polars")
    yield from (_time("CSV of 1,000,000 rows", rounds, "split", 1.5, peer) for peer in ("Polars", "DuckDB"))

    what = f"CSV of {10 * ROWS:,} rows"
    rounds, peaks = _compare(write_table(table, 10 * ROWS), "run", "split", "Polars", "DuckDB")
    yield _time(what, rounds, "run", 1)
    yield _time(what, rounds, "split", 0.5)
    yield from (_time(what, rounds, "split", 1.5, peer) for peer in ("Polars", "DuckDB"))
    for side, target in (("run", 1 / 3), ("split", 1 / 10)):
        ours, theirs = peaks[side], peaks["imbalanced-learn"]
        detail = f"{ours:,.0f} MB against {theirs:,.0f} MB"
        yield Result(
            f"{side}, {what}, memory against imbalanced-learn", ours / theirs, "at most", target, detail
        )

    yield _tiny_files(folder)
    yield from (_small_files(folder, ending) for ending in ("parquet", "jsonl"))
