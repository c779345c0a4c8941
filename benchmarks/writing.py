"""Times ClassBalancer's executor against the TFX-Addons Sampler's and StatisticsGen's."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from tfx.components.statistics_gen.executor import Executor as StatisticsExecutor
from tfx.types import standard_artifacts

from benchmarks import data, reading
from benchmarks.measure import Result, Rounds, in_new_processes, memory_megabytes, seconds
from tfx_balance.writing import count, write

ROUNDS = 3
ROWS_PER_FILE = 58_000


def sample_with_peer(root: Path, strategy: str) -> None:
    from tfx_addons.sampling import executor, spec

    properties = {
        "label": "label",
        "splits": '["train"]',
        "copy_others": True,
        "shards": 0,
        "null_classes": "null",
    }
    properties["sampling_strategy"] = spec.SamplingStrategy[strategy]
    outputs = {"output_data": data.artifact(root / "sampled")}
    data.execute(executor.Executor, {"input_data": data.artifact(root)}, outputs, properties)


def compare(
    what: str, sides: dict[str, Callable[[], object]], bound: Any, target: float, rounds: int = ROUNDS
) -> Result:
    """The time of the first side over that of the second."""
    times = Rounds({name: functools.partial(seconds, side) for name, side in sides.items()}, rounds)
    return Result(
        what, times.ratio(*sides), bound, target, ", ".join(f"{n} {times.median(n):.1f} s" for n in sides)
    )


def against_peer(root: Path, per_class: str, strategy: str, target: float) -> Result:
    """The peer takes minutes, so it runs once, between runs of ClassBalancer."""
    ours = [seconds(data.balance, root, per_class=per_class) for _ in range(2)]
    peer = seconds(sample_with_peer, root, strategy)
    ours += [seconds(data.balance, root, per_class=per_class) for _ in range(3)]
    print(f"per_class={per_class!r}, records by class")
    print(f"  ClassBalancer {data.class_counts(root / 'balanced_examples')}")
    print(f"  Sampler       {data.class_counts(root / 'sampled')}")
    detail = f"Sampler {peer:.1f} s, ClassBalancer {statistics.median(ours):.1f} s"
    what = f"per_class={per_class!r} against the Sampler's {strategy.lower()}"
    return Result(what, peer / statistics.median(ours), "at least", target, detail)


def stock_statistics(root: Path) -> None:
    outputs = {"statistics": data.artifact(root / "statistics", standard_artifacts.ExampleStatistics)}
    data.execute(StatisticsExecutor, {"examples": data.artifact(root)}, outputs, {"exclude_splits": "null"})


def peak_memory(root: Path, output: Path) -> float:
    data.balance(root, output)
    return memory_megabytes("VmHWM")


def memory(root: Path) -> Iterator[Result]:
    large = data.write_examples(root / "large", data.images([20_000] * 10, 10_000), 20_000)
    small = data.write_examples(root / "small", data.images([2_000] * 10, 10_000), 20_000)
    peaks = in_new_processes(peak_memory, [(r, r / str(i)) for r in (large, small) for i in range(ROUNDS)])
    of_large, of_small = statistics.median(peaks[:ROUNDS]), statistics.median(peaks[ROUNDS:])
    detail = f"{of_large:,.0f} and {of_small:,.0f} MB"
    yield Result("Peak memory for 2 GB against 200 MB", of_large / of_small, "at most", 1.5, detail)
    yield reading.streaming_memory(large / "0" / "balanced_examples")


def largest_task(name: str, root: Path) -> Result:
    """Times every Beam element. One input file's count and its routing are two tasks."""
    times: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            outputs = list(function(*args) or ())
            times.append(time.perf_counter() - start)
            return outputs

        return call

    with (
        mock.patch.object(count, "count_file", timed(count.count_file)),
        mock.patch.object(write.Writer, "route_file", timed(write.Writer.route_file)),
        mock.patch.object(write.Writer, "run_task", timed(write.Writer.run_task)),
    ):
        data.balance(root)
    detail = f"{len(times)} tasks, {sum(times):.1f} s in all, {len(data.split_files(root))} input file"
    return Result(
        f"{name}: the longest task's share", 100 * max(times) / sum(times), "at most", 50, detail, unit="%"
    )


def run(root: Path) -> Iterator[Result]:
    shuttle = data.shuttle()
    four = data.write_examples(root / "four", shuttle * 4, ROWS_PER_FILE)
    yield against_peer(four, "min", "UNDERSAMPLE", 20)
    yield against_peer(four, "max", "OVERSAMPLE", 15)

    forty = data.write_examples(root / "forty", shuttle * 40, ROWS_PER_FILE)
    sides = {"40 copies": lambda: data.balance(forty), "4 copies": lambda: data.balance(four)}
    yield compare("Ten times the input", {**sides}, "at most", 11)

    million = data.write_examples(root / "million", (shuttle * 18)[:1_000_000], ROWS_PER_FILE)
    yield compare(
        "All defaults at 1,000,000 rows against StatisticsGen",
        {
            "ClassBalancer": lambda: data.balance(million, feature_statistics=True),
            "StatisticsGen": lambda: stock_statistics(million),
        },
        "at most",
        1,
    )

    yield from memory(root)

    # All records in one GZIP file is the worst case, since such a file cannot be split.
    for name, counts in (
        ("1,000 classes of 1,300", [1300] * 1000),
        ("One class with 99.9%", [999_000, 1000]),
    ):
        yield largest_task(name, data.write_examples(root / name, data.images(counts, 100), sum(counts)))
