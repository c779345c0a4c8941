"""Times ClassBalancer's executor against a plain read, against itself, and against its peers."""

import dataclasses
import functools
import shutil
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfx.components.statistics_gen.executor import Executor as StatisticsExecutor
from tfx.types import standard_artifacts

from benchmarks import data, shapes
from benchmarks.baselines import Baselines
from benchmarks.draining import drain_all
from benchmarks.measure import Result, Rounds, seconds
from tfx_balance import ClassSummary, engine
from tfx_balance.inputs.sources import Artifact, Sources
from tfx_balance.planning.settings import Settings
from tfx_balance.writing.threads import ThreadRunner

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
        what, times.ratio(*sides), bound, target, ", ".join(f"{n} {times.median(n):.2f} s" for n in sides)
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


@dataclasses.dataclass(frozen=True)
class _Timed(ThreadRunner):
    """Runs one task at a time, and notes how long each takes."""

    times: list[float] = dataclasses.field(default_factory=list)

    def _flat_map(
        self, step: str, function: Callable[[Any], Iterable[Any]], elements: Sequence[Any]
    ) -> list[Any]:
        outputs: list[Any] = []
        self.times.extend(seconds(lambda each: outputs.extend(function(each)), each) for each in elements)
        return outputs


def largest_task(name: str, root: Path) -> Result:
    runner, parts = _Timed(lambda *_: None), data.split_files(root)
    outputs = engine.Outputs(*(str(root / output) for output in engine.Outputs._fields))
    sources = Sources.of_artifacts([Artifact(str(root), {"train": parts})], "label")
    engine.run(Settings("label", feature_statistics=False), sources, outputs, runner=runner)
    times = runner.times
    detail = f"{len(times)} tasks, {sum(times):.1f} s in all, {len(parts)} input file"
    return Result(
        f"{name}: the longest task's share", 100 * max(times) / sum(times), "at most", 50, detail, "%"
    )


def against_reading(root: Path, shape: Callable[[], shapes.Columns], target: float) -> Result:
    records = shapes.records(shape())
    data.write_examples(root, records, len(records) // 4 + 1)
    del records
    plain = Baselines(root, ClassSummary.load(data.pattern_of(root)).feature_spec).one_pass(256)
    drain_all(plain)
    sides = {"writing": lambda: data.balance(root, per_class=None), "reading": lambda: drain_all(plain)}
    result = compare(f"{shape.__name__}: writing against one plain read", {**sides}, "at most", target)
    shutil.rmtree(root)
    return result


def against_the_sampler(root: Path) -> Iterator[Result]:
    """This takes minutes, nearly all of them the peer's."""
    four = data.write_examples(root / "four", data.shuttle() * 4, ROWS_PER_FILE)
    yield against_peer(four, "min", "UNDERSAMPLE", 20)
    yield against_peer(four, "max", "OVERSAMPLE", 15)


def run(root: Path) -> Iterator[Result]:
    targets = {shapes.fraud: 3, shapes.text: 3, shapes.images: 4, shapes.clicks: 3, shapes.audio: 4}
    for shape, target in targets.items():
        yield against_reading(root / shape.__name__, shape, target)

    wide = data.write_examples(root / "wide", shapes.records(shapes.floats(1000, 200, 20)), 1000)
    sides = {
        "with": lambda: data.balance(wide, feature_statistics=True),
        "without": lambda: data.balance(wide),
    }
    yield compare("1,000 rows of 200 features, with statistics against without", {**sides}, "at most", 8)

    few, many = (
        data.write_examples(root / str(n), data.images([20_000] * 10, 1000), 200_000 // n) for n in (4, 1000)
    )
    sides = {"1,000 files": lambda: data.balance(many), "4 files": lambda: data.balance(few)}
    yield compare("200 MB in many files against few", {**sides}, "at most", 1.5)

    shuttle = data.shuttle()
    four = data.write_examples(root / "four", shuttle * 4, ROWS_PER_FILE)
    forty = data.write_examples(root / "forty", shuttle * 40, ROWS_PER_FILE)
    sides = {"40 copies": lambda: data.balance(forty), "4 copies": lambda: data.balance(four)}
    yield compare("Ten times the input", {**sides}, "at most", 11)

    million = data.write_examples(root / "million", (shuttle * 18)[:1_000_000], ROWS_PER_FILE)
    yield compare(
        "All defaults at 1,000,000 rows, with sampled statistics, against StatisticsGen on all rows",
        {
            "ClassBalancer": lambda: data.balance(million, feature_statistics=True),
            "StatisticsGen": lambda: stock_statistics(million),
        },
        "at most",
        1,
    )

    # All records in one GZIP file is the worst case, since such a file cannot be split.
    for name, counts in (
        ("1,000 classes of 1,300", [1300] * 1000),
        ("One class with 99.9%", [999_000, 1000]),
    ):
        yield largest_task(name, data.write_examples(root / name, data.images(counts, 100), sum(counts)))
