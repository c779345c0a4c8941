"""How much reading and writing grow a process, over what it takes once its imports are done."""

import itertools
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from benchmarks import data
from benchmarks.draining import Drain
from benchmarks.measure import Result, in_new_processes, memory_megabytes
from tfx_balance import ClassSummary, Equal, balanced_input_fn

ROUNDS = 2


def reading_growth(pattern: str, batch_size: int, budget_megabytes: int) -> float:
    """From before the dataset is built to the peak of a whole epoch, or of 2,000 steps if that is more."""
    Drain(tf.data.Dataset.from_tensors(([0], [0])).repeat(), 100)
    before = memory_megabytes("VmRSS")
    recipe = Equal(batch_size)
    drain = Drain(balanced_input_fn(pattern, recipe, memory_budget=budget_megabytes * 10**6), 0)
    drain.pull(max(ClassSummary.load(pattern).steps_per_epoch(recipe), 2000))
    return memory_megabytes("VmHWM") - before


def reading(what: str, pattern: str, batch_size: int, budget: int) -> Result:
    growths = in_new_processes(reading_growth, [(pattern, batch_size, budget)] * ROUNDS)
    return Result(f"Memory for {what}", max(growths), "at most", budget, "the target is the budget", " MB")


def writing_growth(root: Path, output: Path) -> float:
    before = memory_megabytes("VmRSS")
    data.balance(root, output, split_ratios={"train": 99, "eval": 1})
    return memory_megabytes("VmHWM") - before


def writing(*roots: Path) -> list[float]:
    growths = in_new_processes(
        writing_growth, [(root, root / str(i)) for root in roots for i in range(ROUNDS)]
    )
    return [statistics.median(growths[i : i + ROUNDS]) for i in range(0, len(growths), ROUNDS)]


def run(root: Path) -> Iterator[Result]:
    large = data.write_examples(root / "large", data.images([20_000] * 10, 10_000), 20_000)
    small = data.write_examples(root / "small", data.images([2_000] * 10, 10_000), 20_000)
    many = data.write_examples(root / "many", data.images([50] * 20_000, 100), 100)
    of_large, of_small, of_many = writing(large, small, many)
    detail = f"{of_large:,.0f} and {of_small:,.0f} MB"
    yield Result("Memory for writing 2 GB against 200 MB", of_large / of_small, "at most", 1.5, detail)
    what = "Memory for writing 20,000 classes in 10,000 files"
    yield Result(what, of_many, "at most", 300, "the launching process is the worker too", " MB")
    yield reading("streaming 2 GB", f"{large}/0/balanced_examples/Split-train/*", 640, 100)
    shutil.rmtree(large)

    uneven = itertools.chain(data.images([10_000], 20), data.images([0, 20], 100_000))
    pattern = data.pattern_of(data.write_examples(root / "uneven", uneven, 20_000))
    yield reading("20 records of 100 kB beside 10,000 tiny ones", pattern, 64, 100)
    pattern = data.pattern_of(data.write_examples(root / "whole", data.images([6_050] * 10, 10_000), 20_000))
    yield reading("loading 605 MB of pools", pattern, 640, 1250)
