"""Jobs, and what runs them.

A job is a chain of steps, and a step is a function that is called once for each of its tasks. What a task
sends is grouped by number and becomes the tasks of the next step. Beam runs such a chain as ParDo and
GroupByKey; `LocalRunner` runs it in threads, which spares a notebook Beam's seconds of start-up.

A task may run twice, also both at once, so it must give the same output whatever the order of its input.
"""

import abc
import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tfx_balance.writing.scratch import Scratch

_Element = TypeVar("_Element")
_Value = TypeVar("_Value")

# Each thread holds a task's records a few times over.
_MOST_THREADS = 8


class Send(NamedTuple):
    """A small value for a task of the next step."""

    task: int
    value: Any


class Result(NamedTuple):
    """A small value for the launching process."""

    value: Any


class Progress(NamedTuple):
    """The task has dealt with this many more records."""

    records: int


Output = Send | Result | Progress


class Step(NamedTuple):
    """`function` takes a task's number and what was sent to it, which is nothing in a job's first step."""

    name: str
    function: Callable[[int, list[Any]], Iterable[Output]]


def expect(stage: str, found: int, planned: int, what: str = "records") -> None:
    if found != planned:
        raise RuntimeError(
            f"While {stage}, {found:,} {what} arrived where there should be {planned:,}. "
            "The runner lost data, or the input changed. Run the component again."
        )


class Runner(abc.ABC):
    @property
    @abc.abstractmethod
    def on_this_machine(self) -> bool:
        """Whether all tasks are known to see this machine's disk."""

    @abc.abstractmethod
    def run(self, tasks: int, steps: Sequence[Step]) -> list[Any]:
        """Runs a job whose first step has this many tasks. Returns its results, by step and then by task."""

    def using(self, scratch: Scratch) -> "Runner":
        """This runner, with a folder through which it may hand work to other processes."""
        return self

    def for_small_jobs(self) -> "Runner":
        """The runner for a job that takes less time than a cluster needs to start."""
        return LocalRunner()

    def map(
        self, name: str, function: Callable[[_Element], _Value], elements: Sequence[_Element]
    ) -> list[_Value]:
        return self.run(len(elements), [Step(name, functools.partial(_apply, function, elements))])


def _apply(
    function: Callable[[Any], Any], elements: Sequence[Any], task: int, _: list[Any]
) -> Iterator[Output]:
    yield Result(function(elements[task]))


class LocalRunner(Runner):
    """Runs tasks in threads of this process, and calls `progress(step, tasks done, tasks in all)`."""

    def __init__(self, progress: Callable[[str, int, int], None] | None = None) -> None:
        self._progress = progress or (lambda step, done, total: None)

    @property
    def on_this_machine(self) -> bool:
        return True

    def for_small_jobs(self) -> Runner:
        return self

    def run(self, tasks: int, steps: Sequence[Step]) -> list[Any]:
        received: dict[int, list[Any]] = {task: [] for task in range(tasks)}
        results = []
        for step in steps:
            sent = collections.defaultdict(list)
            for output in self._run_step(step, received):
                if isinstance(output, Send):
                    sent[output.task].append(output.value)
                elif isinstance(output, Result):
                    results.append(output.value)
            received = sent
        return results

    def _run_step(self, step: Step, received: dict[int, list[Any]]) -> Iterator[Output]:
        stopped = False

        def run_task(task: int) -> list[Output]:
            outputs = []
            for output in step.function(task, received[task]):
                if stopped:
                    break
                outputs.append(output)
            return outputs

        self._progress(step.name, 0, len(received))
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
            try:
                for done, outputs in enumerate(threads.map(run_task, sorted(received)), 1):
                    self._progress(step.name, done, len(received))
                    yield from outputs
            finally:
                # After an error or Ctrl-C, the other tasks end at their next output.
                stopped = True
