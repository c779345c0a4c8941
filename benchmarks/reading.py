"""Times `balanced_input_fn` against tf.data baselines."""

import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import data
from benchmarks.baselines import Baselines
from benchmarks.measure import Result, Rounds, in_new_processes, memory_megabytes, seconds
from tfx_balance import ClassBlocks, ClassSummary, Equal, Recipe, SingleClass, balanced_input_fn

ROUNDS = 5
SECONDS_EACH = 0.4


class Drain:
    """Pulls batches inside a tf.function. Calling it returns examples per second of wall time."""

    def __init__(self, dataset: tf.data.Dataset, warm_up_examples: int, period: int = 1) -> None:
        """A dataset that refills its buffers every `period` examples is timed over whole periods."""
        iterator = iter(dataset)

        @tf.function
        def pull(steps: tf.Tensor) -> None:
            for _ in tf.range(steps):
                next(iterator)

        self._pull = pull
        self._batch_size = len(next(iterator)[1])
        self.pull(1)
        self._steps = max(warm_up_examples // self._batch_size, 4)
        self._steps = max(int(self._steps * SECONDS_EACH / seconds(self.pull, self._steps)), 4)
        period_steps = math.ceil(period / self._batch_size)
        self._steps = math.ceil(self._steps / period_steps) * period_steps

    def pull(self, steps: int) -> None:
        # The default executor hands every `next` to another thread, which costs more than a small batch.
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            self._pull(tf.constant(steps))

    def __call__(self) -> float:
        # Spend what was prefetched during the others' turns, and afterwards let the buffers fill off the clock.
        self.pull(self._steps // 2)
        rate = self._steps * self._batch_size / seconds(self.pull, self._steps)
        time.sleep(0.1)
        return rate


@dataclasses.dataclass
class Case:
    recipe: Recipe
    batch_size: int
    each: int
    run_length: int


def check_batches(datasets: Iterable[tf.data.Dataset], each: int) -> None:
    """The timed datasets must give the same batches, with `each` examples of every class in them."""
    first, *others = (next(iter(dataset.batch(300))) for dataset in datasets)
    exact = all(set(np.unique(y, return_counts=True)[1]) == {each} for y in first[1].numpy())
    same = all(
        np.array_equal(a, b)
        for o in others
        for a, b in zip(tf.nest.flatten(first), tf.nest.flatten(o), strict=True)
    )
    if not (exact and same):
        raise RuntimeError(f"The timed batches are wrong: exact={exact}, same at every budget={same}.")


def pattern_of(root: Path, **arguments: Any) -> str:
    return f"{data.balance(root, per_class=None, **arguments)}/Split-train/*"


def workload(
    root: Path, name: str, records: list[bytes], cases: list[Case], targets: tuple[float, float]
) -> Iterator[Result]:
    pattern = pattern_of(data.write_examples(root, records, len(records) // 4 + 1))
    summary = ClassSummary.load(pattern)
    baselines = Baselines(root, summary.feature_spec)
    for case in cases:
        label, size = f"{name}, {case.recipe}", case.batch_size
        # One variable-length feature makes the reader parse batch by batch.
        sparse_spec = {**summary.feature_spec, "label": tf.io.VarLenFeature(tf.int64)}
        datasets = {
            "in memory": balanced_input_fn(pattern, case.recipe),
            "streamed": balanced_input_fn(pattern, case.recipe, memory_budget=sum(map(len, records)) // 10),
            "in memory, parsed by batch": balanced_input_fn(pattern, case.recipe, feature_spec=sparse_spec),
            "parsing alone": baselines.parsing_alone(size),
            "plain shuffled read": baselines.plain(size),
            "file per class, cached": baselines.file_per_class(size, case.run_length, cached=True),
            "file per class": baselines.file_per_class(size, case.run_length, cached=False),
        }
        check_batches([datasets["in memory"], datasets["streamed"]], case.each)
        # A file per class starts over, and its cache is full, once the largest class has been read.
        period = len(summary.classes) * max(summary.counts.values())
        drains = {
            side: Drain(dataset, period, period) if side.startswith("file per") else Drain(dataset, 100_000)
            for side, dataset in datasets.items()
        }
        rounds = Rounds(drains, ROUNDS)
        print(f"{label}, examples per second:")
        for side in datasets:
            print(f"  {side:28}{rounds.median(side):12,.0f}")
        if case is cases[0]:
            slow = ["sample_from_datasets", "rejection_resample", "filter_per_class"]
            for side in slow if len(summary.classes) <= 10 else slow[:2]:
                # These can take minutes for one full batch, so they get small ones.
                print(f"  {side:28}{Drain(getattr(baselines, side)(8), 64)():12,.0f}")
                # Until it is collected, its iterator goes on prefetching.
                gc.collect()
        for side, to, target in (
            ("in memory", "file per class, cached", targets[0]),
            ("in memory", "parsing alone", 0.75),
            ("streamed", "plain shuffled read", targets[1]),
        ):
            detail = f"{rounds.median(side):,.0f} and {rounds.median(to):,.0f} examples/s"
            yield Result(f"{label}: {side} against {to}", rounds.ratio(side, to), "at least", target, detail)
    yield resuming(pattern, name, cases[0].recipe)


def resuming(pattern: str, name: str, recipe: Recipe) -> Result:
    def first_batch(step: int) -> float:
        return seconds(lambda: next(iter(balanced_input_fn(pattern, recipe, start_step=step))))

    rounds = Rounds({"late": lambda: first_batch(10**9), "first": lambda: first_batch(0)}, ROUNDS)
    detail = f"{rounds.median('late'):.2f} and {rounds.median('first'):.2f} s"
    return Result(
        f"{name}: first batch at step 10**9 against step 0",
        rounds.ratio("late", "first"),
        "at most",
        2,
        detail,
    )


def many_classes(root: Path) -> Result:
    sides = {}
    for classes in (100_000, 100):
        examples = data.write_examples(
            root / str(classes), data.images([1_000_000 // classes] * classes, 100), 250_000
        )
        dataset = balanced_input_fn(pattern_of(examples), ClassBlocks(32, 4))
        check_batches([dataset], 4)
        sides[str(classes)] = Drain(dataset, 1_000_000)
    rounds = Rounds(sides, ROUNDS)
    detail = f"{rounds.median('100000'):,.0f} and {rounds.median('100'):,.0f} examples/s"
    return Result(
        "ClassBlocks at 100,000 classes against 100", rounds.ratio("100000", "100"), "at least", 0.5, detail
    )


def streaming_growth(pattern: str) -> float:
    """Megabytes by which the process grows, from before the dataset is built to its peak in a whole epoch."""
    Drain(tf.data.Dataset.from_tensors(([0], [0])).repeat(), 100)
    before = memory_megabytes("VmRSS")
    recipe = Equal(640)
    drain = Drain(balanced_input_fn(pattern, recipe, memory_budget=100 * 10**6), 0)
    drain.pull(ClassSummary.load(pattern).steps_per_epoch(recipe))
    return memory_megabytes("VmHWM") - before


def streaming_memory(balanced: Path) -> Result:
    growths = in_new_processes(streaming_growth, [(f"{balanced}/Split-train/*",)] * 3)
    what = "Memory growth when streaming 2 GB at a 100 MB budget"
    return Result(what, statistics.median(growths), "at most", 300, "one epoch", unit=" MB")


def run(root: Path) -> Iterator[Result]:
    yield from workload(root / "shuttle", "Shuttle", data.shuttle(), [Case(Equal(448), 448, 64, 1)], (2, 1))
    long_tail = [round(30_000 * 0.01 ** (i / 9)) for i in range(10)]
    yield from workload(
        root / "ten", "10 classes", list(data.images(long_tail, 784)), [Case(Equal(640), 640, 64, 1)], (2, 1)
    )
    cases = [Case(ClassBlocks(32, 4), 128, 4, 4), Case(SingleClass(64), 64, 64, 64)]
    yield from workload(
        root / "thousand", "1,000 classes", list(data.images([200] * 1000, 1000)), cases, (3, 0.5)
    )
    yield many_classes(root / "many")
