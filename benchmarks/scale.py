"""How the writer's time and memory grow from 1 GB to 10 GB, locally and on Dask, and what 100 TB would take.

The input is 1 kB records in 1,000 classes, cut into new splits, without feature statistics. This needs Linux,
two cores, and micromamba for the S3 server at which requests are counted.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import apache_beam as beam
import cloudpickle
import psutil

from benchmarks.measure import Result, memory_megabytes, print_all
from scripts import object_stores
from scripts.dask_cluster import DaskCluster, Worker
from scripts.hosts import Host
from tfx_balance import engine
from tfx_balance.artifact import layout
from tfx_balance.inputs.sources import Artifact, Sources
from tfx_balance.planning.settings import Settings
from tfx_balance.records import tfrecords
from tfx_balance.storage import files
from tfx_balance.writing import shuffle
from tfx_balance.writing.beam_runner import BeamRunner
from tfx_balance.writing.count import CountedBundle
from tfx_balance.writing.store import StoreJob

GIGABYTES = 10.0
CLASSES = 1000
RECORD_BYTES = 1000
RECORDS_PER_FILE = 25_000
LOCAL = ["--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"]
IMPORTS = ["tfx_balance.engine", "tfx_balance.writing.beam_runner", "apache_beam.runners.dask.dask_runner"]


def check_disk(folder: Path, gigabytes: float) -> None:
    if (free := shutil.disk_usage(folder).free / 1e9) < gigabytes:
        sys.exit(
            f"This needs {gigabytes:g} GB in {folder}, which has {free:.1f}. Set TMPDIR, or lower --gigabytes."
        )


def write_input(folder: str, gigabytes: float, classes: int = CLASSES) -> int:
    """Writes GZIP files of equal classes in random order, and returns the number of records."""
    # That module imports TFX, which a measured process does without.
    from benchmarks import data

    each = int(gigabytes * 1e9 / RECORD_BYTES / classes)
    records = data.images([each] * classes, RECORD_BYTES)
    for number in range(math.ceil(each * classes / RECORDS_PER_FILE)):
        some = list(itertools.islice(records, RECORDS_PER_FILE))
        files.write(f"{folder}/{number:05d}.gz", tfrecords.compress(some))
    return each * classes


def balance(
    source: str, output: str, runner: BeamRunner | None = None, previous: Sequence[str] = (), **arguments: Any
) -> str:
    """Does the work of ClassBalancer's executor, by default on the local runner. Returns `balanced_examples`."""
    outputs = engine.Outputs(*(f"{output}/{name}" for name in engine.Outputs._fields))
    paths = [f"{source}/{entry.name}" for entry in files.entries(source)]
    engine.run(
        Settings("label", feature_statistics=False, **arguments),
        Sources.of_artifacts([Artifact(source, {"train": paths})], "label"),
        outputs,
        previous=previous,
        runner=runner or BeamRunner(lambda: beam.Pipeline(argv=LOCAL)),
    )
    return outputs.balanced_examples


@dataclasses.dataclass(frozen=True)
class _Weighing(BeamRunner):
    """Keeps the last job and its bundles, which hold all that grows in the launching process."""

    handled: list[bytes] = dataclasses.field(default_factory=list)

    def store(self, job: StoreJob, bundles: Sequence[CountedBundle]) -> None:
        super().store(job, bundles)
        self.handled.append(cloudpickle.dumps((job, job.ranked, bundles)))


@dataclasses.dataclass
class Cost:
    """`megabytes` is the growth over its imports of the process that grew most."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    launcher_megabytes: float
    launcher_objects_megabytes: float
    launcher_peak_megabytes: float


class _Meter:
    """Measures a process from now on."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._start_cpu, self._start_memory = self._cpu(), self._peak()

    def _cpu(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))

    def _peak(self) -> float:
        return memory_megabytes("VmHWM", self._process.pid)

    def read(self) -> tuple[float, float]:
        """CPU seconds and megabytes of growth."""
        return self._cpu() - self._start_cpu, self._peak() - self._start_memory


def _megabytes_as_objects(pickled: bytes) -> float:
    tracemalloc.start()
    pickle.loads(pickled)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def _launch(
    source: str, output: str, beam_args: list[str], others: list[int], arguments: dict[str, Any]
) -> Cost:
    runner = _Weighing(lambda: beam.Pipeline(argv=beam_args))
    runner.make_pipeline()
    meters, start = [_Meter(pid) for pid in (os.getpid(), *others)], time.perf_counter()
    balance(source, output, runner, split_ratios={"train": 9, "eval": 1}, **arguments)
    seconds = time.perf_counter() - start
    cpu, growth = zip(*(meter.read() for meter in meters), strict=True)
    peak = memory_megabytes("VmHWM", os.getpid())
    return Cost(
        seconds, sum(cpu), max(growth), growth[0], sum(map(_megabytes_as_objects, runner.handled)), peak
    )


def measure(folder: Path, source: str, workers: int = 0, output: str | None = None, **arguments: Any) -> Cost:
    """Runs in new processes: on the local runner, or on Dask with each worker held to a core of its own."""
    with contextlib.ExitStack() as stack:
        own = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        beam_args, others = LOCAL, []
        if workers:
            cores, preload = (
                sorted(os.sched_getaffinity(0))[:workers],
                [f"--preload={name}" for name in IMPORTS],
            )
            each = [
                Worker(Host(own, entry=["taskset", "--cpu-list", core]), options=preload) for core in cores
            ]
            cluster = stack.enter_context(DaskCluster(Host(own), each)).start()
            assert cluster.scheduler
            beam_args, others = (
                cluster.beam_args,
                [p.pid for p in (cluster.scheduler, *cluster.workers.values())],
            )
        launcher = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        # So that this run does not pay for writing out what the one before left.
        os.sync()
        return launcher.submit(_launch, source, output or str(own), beam_args, others, arguments).result()


def _growth(where: str, small: Cost, large: Cost) -> Iterator[Result]:
    detail = f"{large.seconds:,.0f} against {small.seconds:,.1f} s"
    yield Result(f"Time for 10 times the data, {where}", large.seconds / small.seconds, "at most", 11, detail)
    detail = f"{large.megabytes:,.0f} against {small.megabytes:,.0f} MB over the imports"
    yield Result(
        f"Memory for 10 times the data, {where}", large.megabytes / small.megabytes, "at most", 1.5, detail
    )


def run(folder: Path, gigabytes: float = GIGABYTES) -> Iterator[Result]:
    """Yields the ratios, and then prints the estimates."""
    folder.mkdir(parents=True, exist_ok=True)
    check_disk(folder, 3 * gigabytes)
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs two cores.")
    small, large = str(folder / "small"), str(folder / "large")
    write_input(small, gigabytes / 10)
    write_input(large, gigabytes)
    yield from _growth("locally", measure(folder, small), measure(folder, large))
    on_dask = measure(folder, small, workers=2), measure(folder, large, workers=2)
    yield from _growth("on Dask", *on_dask)
    one, two = measure(folder, large, workers=1).seconds, on_dask[1].seconds
    yield Result(
        "Speed of two Dask workers to one", one / two, "at least", 1.6, f"{two:,.0f} against {one:,.0f} s"
    )

    with object_stores.s3(Host(folder / "store")) as bucket, bucket.as_default():
        write_input(f"{bucket.root}/input", gigabytes / 10)
        bucket.proxy.reset()
        measure(folder, f"{bucket.root}/input", workers=2, output=f"{bucket.root}/output")
        requests = bucket.proxy.requests()
    scratch = sum(request.sent for request in requests if layout.scratch_folder("") in request.line)
    print(_estimates(gigabytes, *on_dask, len(requests), scratch), flush=True)


def _packets(gigabytes: float) -> tuple[int, int]:
    """How many packets carry this much input to the pools, and in how many levels. See `writing.shuffle`."""
    tasks = shuffle.task_count(int(gigabytes * 1e9 * (1 + shuffle.RECORD_OVERHEAD / RECORD_BYTES)))
    if tasks <= shuffle.MOST_PACKETS:
        return tasks * tasks, 1
    return tasks * 2 * math.ceil(math.sqrt(tasks)), 2


def _estimates(measured: float, small: Cost, large: Cost, requests: int, scratch_bytes: int) -> str:
    """`large` is the cost of `measured` gigabytes. The other figures are those of a tenth as much."""
    address = (10**6, shuffle.Packet(10**3, 10**5, ("x" * 41, 10**7, 10**5)))
    objects = (large.launcher_objects_megabytes - small.launcher_objects_megabytes) / (0.9 * measured)
    columns = []
    for gigabytes in (1e3, 1e5):
        (packets, levels), times = _packets(gigabytes), gigabytes / (measured / 10)
        other_requests = max(requests - _packets(measured / 10)[0], 0) * times
        columns.append(
            {
                "": f"{gigabytes / 1e3:g} TB",
                "CPU hours, at the measured rate": f"{large.cpu_seconds * gigabytes / measured / 3600:,.0f}",
                "Shuffled through scratch files": f"{scratch_bytes * times * levels / 1e12:,.1f} TB",
                "Requests": f"{(other_requests + packets) / 1e6:,.0f} million",
                "The launcher's memory": f"{(large.launcher_megabytes + objects * gigabytes) / 1e3:,.1f} GB",
                "Addresses in the runner's shuffle": f"{packets / levels * len(pickle.dumps(address)) / 1e9:,.1f} GB",
            }
        )
    lines = [f"| {name} | {' | '.join(column[name] for column in columns)} |" for name in columns[0]]
    return "\n".join(
        ["", f"Estimates from {measured:g} GB on Dask:", "", lines[0], "|---|---|---|", *lines[1:], ""]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=GIGABYTES, help="The larger size. The targets are for the default."
    )
    gigabytes = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory(prefix="tfx-balance-bench-") as folder:
        sys.exit(print_all(run(Path(folder), gigabytes)))


if __name__ == "__main__":
    main()
