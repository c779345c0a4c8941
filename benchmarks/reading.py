"""Times the input functions against tf.data baselines."""

import dataclasses
import functools
import gc
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import data, shapes
from benchmarks.baselines import GATHERED_BATCHES, Baselines
from benchmarks.draining import Drain, drain_all
from benchmarks.measure import Result, Rounds, seconds
from tfx_balance import (
    ClassBlocks,
    ClassSummary,
    Equal,
    Recipe,
    SingleClass,
    Tempered,
    balanced_input_fn,
    eval_input_fn,
)

ROUNDS = 3

# Enough to hold any of the shapes.
ROOMY_BUDGET = 4e9


@dataclasses.dataclass
class Case:
    """Every class in a batch has `each` examples there, in runs of `run_length`. `targets` are by (ours, theirs)."""

    recipe: Recipe
    batch_size: int
    each: int
    run_length: int
    targets: dict[tuple[str, str], float]


MEMORY, STREAMED, NATURAL = "in memory", "streamed", "streamed in the natural mix"
ONCE, CACHED, PARSING, PLAIN = (
    "parsing once",
    "a cached file per class",
    "parsing alone",
    "a plain shuffled read",
)

# Against parsing once, both sides are one gather.
DENSE = {(MEMORY, ONCE): 1.0, (NATURAL, PLAIN): 2.0}
VARIABLE = {(MEMORY, CACHED): 4.0, (NATURAL, PLAIN): 2.0}
FEW_CLASSES = {(MEMORY, CACHED): 2.0, (MEMORY, PARSING): 0.75, (STREAMED, PLAIN): 1.0}
MANY_CLASSES = {(MEMORY, CACHED): 3.0, (MEMORY, PARSING): 0.75, (STREAMED, PLAIN): 0.5}


def equal(classes: int, each: int, targets: dict[tuple[str, str], float]) -> list[Case]:
    return [Case(Equal(classes * each), classes * each, each, 1, targets)]


def generated(shape: Callable[[], shapes.Columns]) -> Callable[[], list[bytes]]:
    return lambda: shapes.records(shape())


WORKLOADS: dict[str, tuple[Callable[[], list[bytes]], list[Case]]] = {
    "fraud": (generated(shapes.fraud), equal(2, 256, DENSE)),
    "text": (generated(shapes.text), equal(50, 5, VARIABLE)),
    "images": (generated(shapes.images), equal(100, 1, DENSE)),
    "clicks": (generated(shapes.clicks), equal(2, 512, DENSE)),
    "audio": (generated(shapes.audio), equal(30, 2, VARIABLE | {(MEMORY, CACHED): 2.0})),
    "survey": (generated(shapes.survey), equal(4, 64, VARIABLE)),
    "products": (generated(shapes.products), equal(20, 10, VARIABLE)),
    "sensors": (generated(shapes.sensors), equal(6, 32, DENSE)),
    "tickets": (generated(shapes.tickets), equal(12, 8, VARIABLE)),
    "Shuttle": (data.shuttle, equal(7, 64, DENSE | FEW_CLASSES)),
    "10 classes": (
        lambda: list(data.images([round(30_000 * 0.01 ** (i / 9)) for i in range(10)], 784)),
        equal(10, 64, DENSE | FEW_CLASSES),
    ),
    "1,000 classes": (
        lambda: list(data.images([200] * 1000, 1000)),
        [
            Case(ClassBlocks(32, 4), 128, 4, 4, MANY_CLASSES | {(STREAMED, PLAIN): 1.2}),
            Case(SingleClass(64), 64, 64, 64, MANY_CLASSES),
        ],
    ),
}


def check_batches(datasets: Iterable[tf.data.Dataset], each: int) -> None:
    """The timed datasets must give the same batches, with `each` examples of every class in them."""
    for first, *others in zip(*(dataset.take(10) for dataset in datasets), strict=True):
        exact = set(np.unique(first[1], return_counts=True)[1]) == {each}
        flat = [tf.nest.flatten(batch, expand_composites=True) for batch in (first, *others)]
        same = all(np.array_equal(column[0], other) for column in zip(*flat, strict=True) for other in column)
        if not (exact and same):
            raise RuntimeError(f"The timed batches are wrong: exact={exact}, same at every budget={same}.")


def workload(root: Path, name: str, records: list[bytes], cases: list[Case]) -> Iterator[Result]:
    pattern = data.pattern_of(data.write_examples(root, records, len(records) // 4 + 1))
    baselines, budget = Baselines(root, ClassSummary.load(pattern).feature_spec), sum(map(len, records)) // 10
    del records
    for case in cases:
        yield from rates(f"{name}, {case.recipe}", pattern, budget, baselines, case)
        # Until it is collected, an iterator goes on prefetching.
        gc.collect()
    yield eval_pass(name, pattern, baselines, cases[0].batch_size)
    yield from first_batches(name, pattern, baselines, cases[0])
    shutil.rmtree(root)


def rates(what: str, pattern: str, budget: int, baselines: Baselines, case: Case) -> Iterator[Result]:
    size, counts = case.batch_size, ClassSummary.load(pattern).counts
    makers: dict[str, Callable[[], tf.data.Dataset]] = {
        MEMORY: lambda: balanced_input_fn(pattern, case.recipe, memory_budget=ROOMY_BUDGET),
        STREAMED: lambda: balanced_input_fn(pattern, case.recipe, memory_budget=budget),
        NATURAL: lambda: balanced_input_fn(pattern, Tempered(size, 1), memory_budget=budget),
        ONCE: lambda: baselines.parse_once(size),
        CACHED: lambda: baselines.file_per_class(size, case.run_length),
        PARSING: lambda: baselines.parsing_alone(size),
        PLAIN: lambda: baselines.plain(size),
    }
    check_batches([makers[MEMORY](), makers[STREAMED]()], case.each)
    # A file per class starts over, and its cache is full, once the largest class has been read.
    period, records = len(counts) * int(max(counts.values())), int(sum(counts.values()))
    # Ours loads a block when it is first drawn, and the baseline that parses once gathers many batches at a time.
    timing = {CACHED: (period, period), MEMORY: (period, 1), ONCE: (0, 4 * GATHERED_BATCHES * size)}
    drains = {
        side: Drain(make(), *timing.get(side, (min(records, 20_000), 1)))
        for side, make in makers.items()
        if any(side in pair for pair in case.targets)
    }
    rounds = Rounds(drains, ROUNDS)
    for (ours, theirs), target in case.targets.items():
        detail = f"{rounds.median(ours):,.0f} and {rounds.median(theirs):,.0f} examples/s"
        yield Result(
            f"{what}: {ours} against {theirs}", rounds.ratio(ours, theirs), "at least", target, detail
        )


def eval_pass(name: str, pattern: str, baselines: Baselines, batch_size: int) -> Result:
    datasets = {"plain": baselines.one_pass(batch_size), "ours": eval_input_fn(pattern, batch_size)}
    if len({int(drain_all(dataset)) for dataset in datasets.values()}) > 1:
        raise RuntimeError("The timed passes differ in length.")
    rounds = Rounds({side: functools.partial(seconds, drain_all, each) for side, each in datasets.items()}, 3)
    detail = f"{rounds.median('ours'):.2f} and {rounds.median('plain'):.2f} s"
    return Result(
        f"{name}: an eval pass against a plain read", rounds.ratio("plain", "ours"), "at least", 2, detail
    )


def first_batches(name: str, pattern: str, baselines: Baselines, case: Case) -> Iterator[Result]:
    def first_batch(make: Callable[..., tf.data.Dataset], *arguments: Any, **options: Any) -> float:
        def start() -> tuple[Any, Any]:
            iterator = iter(make(*arguments, **options))
            return iterator, next(iterator)

        started: list[Any] = []
        taken = seconds(lambda: started.append(start()))
        started.clear()
        gc.collect()
        return taken

    sides = {
        "plain": lambda: first_batch(baselines.plain, case.batch_size, 1000),
        "first": lambda: first_batch(balanced_input_fn, pattern, case.recipe),
        "late": lambda: first_batch(balanced_input_fn, pattern, case.recipe, start_step=10**9),
    }
    rounds = Rounds({**sides}, 3)
    plain, first, late = map(rounds.median, sides)
    detail = f"{first:.2f} and {plain:.2f} s"
    yield Result(
        f"{name}: first batch, later than a plain read's by", first - plain, "at most", 0.3, detail, " s"
    )
    what = f"{name}: first batch at step 10**9 against step 0"
    yield Result(what, rounds.ratio("late", "first"), "at most", 2, f"{late:.2f} and {first:.2f} s")


def many_classes(root: Path) -> Result:
    sides = {}
    for classes in (100_000, 100):
        records = data.images([1_000_000 // classes] * classes, 100)
        pattern = data.pattern_of(data.write_examples(root / str(classes), records, 250_000))
        dataset = balanced_input_fn(pattern, ClassBlocks(32, 4))
        check_batches([dataset], 4)
        sides[str(classes)] = Drain(dataset, 1_000_000)
    rounds = Rounds(sides, ROUNDS)
    detail = f"{rounds.median('100000'):,.0f} and {rounds.median('100'):,.0f} examples/s"
    return Result(
        "ClassBlocks at 100,000 classes against 100", rounds.ratio("100000", "100"), "at least", 0.5, detail
    )


def many_columns(root: Path) -> Result:
    """The passes repeat within one iterator, since TensorFlow takes seconds to make one with so many columns."""
    sides = {}
    for columns in (3000, 1500):
        rows = 12_000_000 // columns
        records = shapes.records(shapes.floats(rows, columns, 10))
        dataset = eval_input_fn(data.pattern_of(data.write_examples(root / str(columns), records, 1000)), 250)
        sides[str(columns)] = Drain(dataset.repeat(), rows, rows)
    rounds = Rounds(sides, ROUNDS)
    detail = f"{rounds.median('3000'):,.0f} and {rounds.median('1500'):,.0f} examples/s"
    what = "Reading 3,000 columns against 1,500, for each value"
    return Result(what, rounds.ratio("1500", "3000") / 2, "at most", 1.3, detail)


def run(root: Path) -> Iterator[Result]:
    for name, (make_records, cases) in WORKLOADS.items():
        yield from workload(root / name, name, make_records(), cases)
    yield many_classes(root / "many")
    yield many_columns(root / "wide")
