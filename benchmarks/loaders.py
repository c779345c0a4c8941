"""Times `BalancedSampler` and `balanced_batches` against PyTorch, Arrow, Grain and LitData, in a plain Python loop.

scripts/bench_loaders.sh runs this in an environment of its own, which has those and no TensorFlow.
"""

import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import grain
import litdata
import numpy as np
import pyarrow as pa
import torch
from litdata.streaming import Cache
from pyarrow import feather

from benchmarks.measure import Result, Rounds
from tfx_balance import BalancedSampler, Equal, balance, balanced_batches

ROUNDS = 5
SECONDS_EACH = 1.0


class Loop:
    """Calling it returns the examples per second of an endless iterable, after a turn off the clock."""

    def __init__(self, batches: Iterable[Any], batch_size: int) -> None:
        self._batches, self._batch_size = iter(batches), batch_size

    def __call__(self) -> float:
        self._rate(SECONDS_EACH / 2)
        return self._rate(SECONDS_EACH)

    def _rate(self, seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while (taken := time.perf_counter() - start) < seconds:
            next(self._batches)
            steps += 1
        return steps * self._batch_size / taken


def endless(epoch: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(epoch))


def compare(what: str, ours: Iterable[Any], theirs: Iterable[Any], batch_size: int, target: float) -> Result:
    rounds = Rounds({"ours": Loop(ours, batch_size), "theirs": Loop(theirs, batch_size)}, ROUNDS)
    detail = f"{rounds.median('ours'):,.0f} and {rounds.median('theirs'):,.0f} examples/s"
    return Result(what, rounds.ratio("ours", "theirs"), "at least", target, detail)


def samplers(name: str, y: np.ndarray, batch_size: int) -> Result:
    weighted = torch.utils.data.WeightedRandomSampler(torch.from_numpy(1 / np.bincount(y)[y]), len(y))
    theirs = torch.utils.data.BatchSampler(weighted, batch_size, drop_last=True)
    what = f"{name}: BalancedSampler against WeightedRandomSampler"
    return compare(what, endless(BalancedSampler(y, Equal(batch_size))), endless(theirs), batch_size, 2)


def with_grain(x: np.ndarray, y: np.ndarray, batch_size: int) -> Iterable[Any]:
    """Mixes row numbers and gathers whole batches, which is faster than mixing examples."""
    classes = [
        grain.MapDataset.source(np.flatnonzero(y == c)).shuffle(c).repeat() for c in range(y.max() + 1)
    ]
    batches = grain.MapDataset.mix(classes).batch(batch_size).map(lambda rows: (x[rows], y[rows]))
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def with_arrow(path: Path, table: pa.Table, batch_size: int) -> Iterable[Any]:
    """Our sampler's rows, taken from a memory-mapped file. NumPy takes them faster than Arrow does."""
    feather.write_feather(table, str(path), "uncompressed", chunksize=len(table))
    (mapped,) = feather.read_table(str(path), memory_map=True).to_batches()
    x, y = mapped["x"].values.to_numpy().reshape(len(mapped), -1), mapped["label"].to_numpy()
    for rows in map(np.array, endless(BalancedSampler(y, Equal(batch_size)))):
        yield {"x": x.take(rows, axis=0)}, y.take(rows)


def with_litdata(root: Path, x: np.ndarray, y: np.ndarray, batch_size: int) -> Iterable[Any]:
    """Not balanced and not compressed, which is its fastest way to read files on a disk."""
    cache = Cache(str(root), chunk_bytes="16MB")
    for row, example in enumerate(zip(x, y.tolist(), strict=True)):
        cache[row] = example
    cache.done()
    cache.merge()
    return endless(
        litdata.StreamingDataLoader(
            litdata.StreamingDataset(str(root), shuffle=True), batch_size=batch_size, drop_last=True
        )
    )


def loaders(root: Path, name: str, x: np.ndarray, y: np.ndarray, batch_size: int) -> Iterator[Result]:
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(pa.array(x.ravel()), x.shape[1]), "label": y})
    pattern = balance(
        {"train": table}, root / "ours", "label", per_class=None, feature_statistics=False
    ).files()
    ours = balanced_batches(pattern, Equal(batch_size))
    yield compare(
        f"{name}: balanced_batches in memory against Grain", ours, with_grain(x, y, batch_size), batch_size, 5
    )
    theirs = with_arrow(root / "table.arrow", table, batch_size)
    yield compare(
        f"{name}: balanced_batches in memory against memory-mapped Arrow", ours, theirs, batch_size, 1
    )
    ours = balanced_batches(pattern, Equal(batch_size), memory_budget=x.nbytes // 10)
    theirs = with_litdata(root / "litdata", x, y, batch_size)
    yield compare(f"{name}: balanced_batches streamed against LitData", ours, theirs, batch_size, 5)


def run(root: Path) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    fraud = (np.arange(285_000) % 580 == 0).astype(np.int64)
    yield samplers("fraud", fraud, 512)
    yield samplers("1,000 classes", rng.zipf(1.1, 1_000_000) % 1000, 256)
    yield samplers("2,000 rows", rng.zipf(1.5, 2000) % 10, 32)
    yield from loaders(
        root / "fraud", "fraud", rng.normal(size=(len(fraud), 30)).astype(np.float32), fraud, 512
    )
    embeddings = rng.normal(size=(60_000, 768)).astype(np.float32)
    yield from loaders(root / "vectors", "768 floats", embeddings, rng.zipf(1.3, len(embeddings)) % 50, 250)
