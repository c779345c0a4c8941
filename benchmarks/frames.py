"""Times what is called on data in memory, `split_table` and `Folds`, against scikit-learn and pandas."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from imblearn.over_sampling import RandomOverSampler
from sklearn.model_selection import StratifiedGroupKFold, train_test_split

from benchmarks import tables
from benchmarks.measure import Result, Rounds, seconds
from tfx_balance import BalancedSampler, Folds, Progressive, split_table

ROUNDS = 3
GROUPS = 100_000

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


def floats(rows: int, columns: int) -> pd.DataFrame:
    """One row in 50 is positive."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, columns))).add_prefix("V")
    return frame.assign(Class=(random.random(rows) < 0.02).astype(np.int64))


def orders() -> pd.DataFrame:
    """Categories, short texts, times, truth values and numbers with gaps. Nothing is tuned to it, nor to `pixels`."""
    random, rows = np.random.default_rng(0), 400_000
    words = np.array([f"item-{number}" for number in range(5_000)], object)
    makers: dict[str, Callable[[], Any]] = {
        "category": lambda: pd.Categorical(words[random.integers(30, size=rows)]),
        "text": lambda: words[random.zipf(1.3, rows) % len(words)],
        "time": lambda: pd.to_datetime(random.integers(16 * 10**8, 17 * 10**8, rows), unit="s"),
        "flag": lambda: random.random(rows) < 0.3,
        "count": lambda: random.poisson(4, rows),
        "amount": lambda: np.where(random.random(rows) < 0.2, np.nan, random.exponential(50, rows)),
    }
    columns = {f"{kind}_{number}": make() for kind, make in makers.items() for number in range(4)}
    return pd.DataFrame(columns).assign(Class=random.choice(3, rows, p=[0.9, 0.08, 0.02]))


def pixels() -> pd.DataFrame:
    """Small images, in a frame around an array that holds them row by row."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(256, size=(70_000, 784), dtype=np.uint8), copy=False)
    frame["Class"] = random.zipf(1.5, len(frame)) % 10
    return frame


def _cut(frame: pd.DataFrame) -> list[pd.DataFrame]:
    return list(train_test_split(frame, test_size=0.2, stratify=frame["Class"], random_state=0))


def with_imbalanced_learn(frame: pd.DataFrame) -> object:
    train, held_out = _cut(frame)
    return RandomOverSampler(random_state=0).fit_resample(train, train["Class"]), held_out


def with_pandas(frame: pd.DataFrame) -> object:
    train, held_out = _cut(frame)
    sizes = train["Class"].value_counts()
    repeats = [
        train[train["Class"] == label].sample(sizes.max() - size, replace=True, random_state=0)
        for label, size in sizes.items()
        if size < sizes.max()
    ]
    return pd.concat([train, *repeats]), held_out


def _second_time(side: Callable[[], object]) -> float:
    """On a virtual machine, memory that was not used just before can cost more than all the work on it."""
    side()
    return seconds(side)


def _compare(what: str, target: float, sides: dict[str, Callable[[], object]]) -> Result:
    """The time of the first side over that of the second."""
    rounds = Rounds({name: functools.partial(_second_time, side) for name, side in sides.items()}, ROUNDS)
    ours, peer = sides
    detail = f"{rounds.median(ours):.2f} s against {rounds.median(peer):.2f} s"
    return Result(f"{ours}, {what}, time against {peer}", rounds.ratio(ours, peer), "at most", target, detail)


def splitting(
    frame: pd.DataFrame, target: float, peer: Callable[[pd.DataFrame], object], kind: str
) -> Result:
    """Both sides cut the frame 8:2 by class, and oversample the training split."""
    sides = {
        "split_table": lambda: split_table(frame, "Class", progress=False),
        peer.__name__.removeprefix("with_").replace("_", "-"): lambda: peer(frame),
    }
    return _compare(f"{len(frame):,} x {frame.shape[1] - 1:,} {kind}", target, {**sides})


def _folds(splitter: Any, *data: Any) -> Callable[[], object]:
    return lambda: list(splitter.split(*data))


def folds_of_a_frame() -> Result:
    y = (x := floats(20_000, 3_000)).pop("Class")
    sides = {"Folds": _folds(Folds(5), x, y), "its values as an array": _folds(Folds(5), x.to_numpy(), y)}
    return _compare("a frame of 20,000 x 3,000", 8, sides)


def folds_of_groups() -> Result:
    """Five folds of an array with five rows in a group on average, and five skewed classes."""
    random, rows = np.random.default_rng(0), 5 * GROUPS
    groups = np.append(np.arange(GROUPS), random.integers(GROUPS, size=rows - GROUPS))
    x, y = random.normal(size=(rows, 10)), random.choice(5, rows, p=[0.8, 0.1, 0.06, 0.03, 0.01])
    sides = {type(each).__name__: _folds(each, x, y, groups) for each in (Folds(5), StratifiedGroupKFold(5))}
    return _compare(f"{GROUPS:,} groups", 1 / 10, sides)


def _late_progressive(classes: int) -> Result:
    y, steps = np.arange(100_000) ** 2 * classes // 10**10, 10**7

    def first_batch(step: int) -> object:
        return next(iter(BalancedSampler(y, Progressive(8, steps), start_step=step)))

    rounds = Rounds({str(step): functools.partial(seconds, first_batch, step) for step in (0, steps)}, ROUNDS)
    what = f"Progressive over {classes} classes, resumed at its end, later than at step 0 by"
    return Result(
        what, rounds.median(str(steps)) - rounds.median("0"), "at most", 1, f"{steps:,} steps", " s"
    )


def run(folder: Path) -> Iterator[Result]:
    fraud = pd.read_csv(tables.write_table(folder / "table.csv", tables.ROWS))
    yield splitting(fraud, 0.5, with_imbalanced_learn, "numbers")
    yield splitting(floats(120_000, 400), 3, with_pandas, "floats")
    yield splitting(floats(1_500_000, 14), 1.5, with_pandas, "floats")
    yield splitting(orders(), 3, with_pandas, "mixed columns")
    yield splitting(pixels(), 3, with_pandas, "bytes")
    yield folds_of_a_frame()
    yield folds_of_groups()
    yield from map(_late_progressive, (3, 10))

    first = Rounds({"first": functools.partial(tables.last_number, _FIRST_BATCH)}, ROUNDS).median("first")
    yield Result("First batch of balanced_dataset", first, "at most", 1, "50,000 images of 32 x 32 x 3", " s")
