"""How the cut's memory and time grow from 10 to 100 million records, with ids and `previous`. This needs Linux.

The first day has nine tenths of the records. On the second, every hundredth of them has been corrected. The second
day's cut is measured, from the record index that the first pass left to the places and the ledgers.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.measure import Result, memory_megabytes, print_all
from tfx_balance.standalone.call import Call
from tfx_balance.standalone.split_files import split_files
from tfx_balance.writing.count import count
from tfx_balance.writing.cut import steps
from tfx_balance.writing.scratch import Scratch

RECORDS = 100_000_000
RECORDS_PER_FILE = 1_000_000


class Cost(NamedTuple):
    """The times are in microseconds a record. `megabytes` is the peak of the whole process, with its imports."""

    elapsed: float
    cpu: float
    megabytes: float


def write_day(folder: Path, records: int, corrected: bool) -> Path:
    folder.mkdir(parents=True)
    for first in range(0, records, RECORDS_PER_FILE):
        number = np.arange(first, min(first + RECORDS_PER_FILE, records))
        amount = 2 * number + (corrected & (number % 100 == 0))
        table = pa.table(
            {"id": number * 7919, "label": (number % 50 == 0).astype(np.int64), "amount": amount}
        )
        parquet.write_table(table, folder / f"{first:010d}.parquet", use_dictionary=False)
    return folder


def _cut(data: Path, previous: Path, output: Path) -> Cost:
    with Scratch.beside(str(output)) as scratch:
        run = Call.of(data, "label", id_key="id", previous=previous).open(scratch)
        counted = count(run)
        # So that the cut does not pay for writing out what came before it, nor for the first pass's memory.
        os.sync()
        pa.default_memory_pool().release_unused()
        Path("/proc/self/clear_refs").write_text("5")
        start, start_cpu = time.perf_counter(), time.process_time()
        turnover = steps.cut(run, counted).summary.turnover
        elapsed, cpu = time.perf_counter() - start, time.process_time() - start_cpu
    assert turnover and turnover.held == counted.records * 9 // 10
    return Cost(elapsed / counted.records * 1e6, cpu / counted.records * 1e6, memory_megabytes("VmHWM"))


def second_day(folder: Path, records: int) -> Cost:
    yesterday = write_day(folder / "1", records * 9 // 10, False)
    split_files(yesterday, str(folder / "first"), "label", progress=False, id_key="id", per_class="min")
    today = write_day(folder / "2", records, True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        cost = process.submit(_cut, today, folder / "first", folder / "second").result()
    shutil.rmtree(folder)
    return cost


def run(folder: Path, records: int = RECORDS) -> Iterator[Result]:
    small, large = (second_day(folder / str(size), size) for size in (records // 10, records))
    detail = f"{small.megabytes:,.0f} MB for a tenth of them"
    yield Result(f"Memory to cut {records:,} records", large.megabytes, "at most", 500, detail, " MB")
    for what, few, many in (("Time", small.elapsed, large.elapsed), ("CPU time", small.cpu, large.cpu)):
        detail = f"{many:.2f} against {few:.2f} microseconds"
        yield Result(f"{what} a record, for 10 times the records", many / few, "at most", 1.2, detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--records", type=int, default=RECORDS, help="The larger number. The targets are for the default."
    )
    with tempfile.TemporaryDirectory(prefix="tfx-balance-bench-") as folder:
        sys.exit(print_all(run(Path(folder), parser.parse_args().records)))


if __name__ == "__main__":
    main()
