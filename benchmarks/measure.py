"""Ratios measured within one run, and their targets."""

import dataclasses
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal


@dataclasses.dataclass
class Result:
    what: str
    value: float
    bound: Literal["at least", "at most"]
    target: float
    detail: str
    unit: str = "x"

    @property
    def met(self) -> bool:
        return self.value >= self.target if self.bound == "at least" else self.value <= self.target

    def __str__(self) -> str:
        figures = f"{self.value:,.2f}{self.unit}, target {self.bound} {self.target:g}{self.unit}"
        return f"{'ok    ' if self.met else 'MISSED'} {self.what}: {figures} ({self.detail})"


def print_all(results: Iterable[Result]) -> int:
    """Returns the exit status, which is 1 if a target is missed."""
    missed = False
    for result in results:
        print(result, flush=True)
        missed |= not result.met
    return int(missed)


class Rounds:
    """Measures all sides in turn, several times over, so that a slow spell of the machine hits each alike."""

    def __init__(self, sides: Mapping[str, Callable[[], float]], rounds: int) -> None:
        self._rounds = [{name: side() for name, side in sides.items()} for _ in range(rounds)]

    def median(self, side: str) -> float:
        return statistics.median(figures[side] for figures in self._rounds)

    def ratio(self, side: str, to: str) -> float:
        return statistics.median(figures[side] / figures[to] for figures in self._rounds)


def seconds(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def memory_megabytes(field: Literal["VmRSS", "VmHWM"], process: int | str = "self") -> float:
    """A process's resident memory now, or at its peak. Linux only."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def in_new_processes(function: Callable[..., float], calls: Iterable[tuple[Any, ...]]) -> list[float]:
    """Makes each call in a process of its own. Two run at once, so this measures memory but not time."""

    # Unlike multiprocessing.Pool, this raises if its process is killed, as for want of memory.
    def call(arguments: tuple[Any, ...]) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *arguments).result()

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(call, calls))
