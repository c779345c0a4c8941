"""How memory grows from 2 to 20 million ids, on the second day of a pipeline, on Dask. This needs Linux and two cores.

The first day has nine tenths of the records. On the second, every hundredth of them has been corrected.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import scale
from benchmarks.measure import Result, print_all
from tfx_balance.records import encoding, tfrecords
from tfx_balance.storage import files

IDS = 20_000_000
RECORDS_PER_FILE = 200_000


def write_day(folder: Path, records: int, corrected: bool) -> str:
    for first in range(0, records, RECORDS_PER_FILE):
        number = np.arange(first, min(first + RECORDS_PER_FILE, records))
        columns = {
            "id": pa.array(number * 7919).cast(pa.string()).cast(pa.large_binary()),
            "label": pa.array((number % 50 == 0).astype(np.int64)),
            "amount": pa.array(2 * number + (corrected & (number % 100 == 0))),
        }
        encoded = encoding.encode(pa.RecordBatch.from_pydict(columns))
        files.write(f"{folder}/{first:010d}.gz", tfrecords.compress(encoded))
    return str(folder)


def second_day(folder: Path, ids: int) -> scale.Cost:
    first, arguments = str(folder / "first"), {"id_key": "id", "per_class": None}
    scale.measure(folder, write_day(folder / "1", ids * 9 // 10, False), 2, first, **arguments)
    today = write_day(folder / "2", ids, True)
    return scale.measure(folder, today, 2, previous=[f"{first}/balanced_examples"], **arguments)


def run(folder: Path, ids: int = IDS) -> Iterator[Result]:
    small, large = (second_day(folder / str(size), size) for size in (ids // 10, ids))
    for what, few, many, unit, target in (
        ("Memory of a worker", small.megabytes, large.megabytes, "MB over the imports", 1.5),
        ("Memory of the launcher", small.launcher_peak_megabytes, large.launcher_peak_megabytes, "MB", 1.5),
        ("Time", small.seconds, large.seconds, "s", 11),
    ):
        yield Result(
            f"{what} for 10 times the ids",
            many / few,
            "at most",
            target,
            f"{many:,.0f} against {few:,.0f} {unit}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ids", type=int, default=IDS, help="The larger number. The targets are for the default."
    )
    with tempfile.TemporaryDirectory(prefix="tfx-balance-bench-") as folder:
        sys.exit(print_all(run(Path(folder), parser.parse_args().ids)))


if __name__ == "__main__":
    main()
