"""What reading and writing fetch from an S3 server, and what a delay costs them. See docs/evidence/benchmarks.md."""

import argparse
import collections
import functools
import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

from benchmarks.measure import Result, Rounds, print_all
from benchmarks.scale import RECORD_BYTES, balance, check_disk, write_input
from scripts import object_stores
from scripts.hosts import Host
from scripts.store_proxy import Proxy
from tfx_balance import Equal, balanced_input_fn, eval_input_fn
from tfx_balance.artifact import layout
from tfx_balance.storage import files

GIGABYTES = 2.0
DELAY = 0.03
BUDGET_SHARE = 0.1
BATCH_SIZE = 1000
ROUNDS = 3


def run(folder: Path, gigabytes: float = GIGABYTES) -> Iterator[Result]:
    folder.mkdir(parents=True, exist_ok=True)
    check_disk(folder, 5 * gigabytes)
    with object_stores.s3(Host(folder / "store")) as bucket, bucket.as_default():
        for classes, most_fetched in ((10, 1.5), (1000, 3)):
            source, output = f"{bucket.root}/input-{classes}", f"{bucket.root}/output-{classes}"
            bucket.proxy.reset()
            records = write_input(source, gigabytes, classes)
            bucket.proxy.reset()
            root = balance(source, output)
            yield _fetched(
                f"Bytes that the writer fetches, {classes:,} classes", bucket.proxy, _size(source), 4
            )

            reader = _Reader(bucket.proxy, root, records, BUDGET_SHARE * records * RECORD_BYTES)
            yield reader.fetched(f"Bytes fetched, {classes:,} classes", most_fetched)
            if classes == 10:
                yield reader.fetched("Bytes fetched by one of 8 workers, 10 classes", 2, workers=8)
                yield reader.eval_pass()
            yield from reader.under_delay(classes)


def _size(folder: str) -> int:
    return sum(entry.size for entry in files.entries(folder, recursive=True))


def _fetched(what: str, proxy: Proxy, needed: float, target: float) -> Result:
    _wait_for_quiet(proxy)
    fetched, requests = proxy.fetched(), len(proxy.requests())
    detail = f"{fetched / 1e6:,.0f} MB in {requests:,} requests, for {needed / 1e6:,.0f} MB"
    return Result(what, fetched / needed, "at most", target, detail)


def _wait_for_quiet(proxy: Proxy) -> None:
    """A reader that has been dropped may still be fetching ahead."""
    gc.collect()
    requests = -1
    while requests != (requests := len(proxy.requests())):
        time.sleep(0.5)


class _Reader:
    """Each measurement opens the artifact anew, and all but the first batch's read half as many records as it has."""

    def __init__(self, proxy: Proxy, root: str, records: int, budget: float) -> None:
        self._proxy, self._root, self._records, self._budget = proxy, root, records, budget
        self._pattern = f"{layout.split_folder(root, 'train')}/*"
        self._steps = max(records // 2 // BATCH_SIZE, 2)

    def _batches(self, workers: int = 1) -> tf.data.Dataset:
        context = tf.distribute.InputContext(workers, workers // 2, workers)
        return balanced_input_fn(
            self._pattern, Equal(BATCH_SIZE), input_context=context, memory_budget=self._budget
        )

    def _stored_bytes(self, records: int) -> float:
        return records * _size(layout.pools_folder(self._root, "train")) / self._records

    def fetched(self, what: str, target: float, workers: int = 1) -> Result:
        needed = self._stored_bytes(self._steps * BATCH_SIZE)
        self._proxy.reset()
        _drain(self._batches(workers).take(self._steps))
        return _fetched(what, self._proxy, needed, target)

    def eval_pass(self) -> Result:
        needed = self._stored_bytes(self._records)
        self._proxy.reset()
        _drain(eval_input_fn(self._pattern, BATCH_SIZE, memory_budget=self._budget))
        return _fetched("Bytes fetched by an eval pass", self._proxy, needed, 1.1)

    def under_delay(self, classes: int) -> Iterator[Result]:
        rate, first = self._rounds(self._rate), self._rounds(self._seconds_to_first_batch)
        detail = f"{rate.median('delayed'):,.0f} against {rate.median('prompt'):,.0f} records/s"
        yield Result(
            f"Streaming rate at 30 ms, {classes:,} classes",
            rate.ratio("delayed", "prompt"),
            "at least",
            0.7,
            detail,
        )
        delayed, prompt = first.median("delayed"), first.median("prompt")
        what, detail = (
            f"Wait for the first batch, {classes:,} classes",
            f"{delayed:.2f} against {prompt:.2f} s",
        )
        yield Result(what, (delayed - prompt) / DELAY, "at most", 20, detail, unit=" requests' worth")

    def _rounds(self, measure: Callable[[], float]) -> Rounds:
        def side(delay: float) -> float:
            _wait_for_quiet(self._proxy)
            self._proxy.reset(delay=delay)
            return measure()

        return Rounds(
            {"prompt": functools.partial(side, 0), "delayed": functools.partial(side, DELAY)}, ROUNDS
        )

    def _rate(self) -> float:
        batches = iter(self._batches().take(1 + self._steps))
        next(batches)
        start = time.perf_counter()
        _drain(batches)
        return self._steps * BATCH_SIZE / (time.perf_counter() - start)

    def _seconds_to_first_batch(self) -> float:
        start = time.perf_counter()
        batches = iter(self._batches())
        next(batches)
        return time.perf_counter() - start


def _drain(batches: tf.data.Dataset) -> None:
    collections.deque(batches, maxlen=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=GIGABYTES, help="The targets are for the default.")
    gigabytes = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory(prefix="tfx-balance-bench-") as folder:
        sys.exit(print_all(run(Path(folder), gigabytes)))


if __name__ == "__main__":
    main()
