"""A job is a chain of steps, and a step is a function that is called once for each of its tasks.

Building a job runs nothing. Each step gives a handle on its results, which any later step may read:

    squares = job.map("Square", 3, lambda task: task * task)
    total = job.once("Add", lambda: sum(squares.all()))
    runner.run(job)
    total.value  # 5

A step begins only when the one before has finished. A task may run twice, also both at once, so it must give the
same output each time.
"""

import abc
import dataclasses
import functools
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from tfx_balance.storage import files
from tfx_balance.writing.runners.scratch import Scratch

T = TypeVar("T")


class Send(NamedTuple):
    """A value for a task of the next step. It goes through the runner's shuffle."""

    task: int
    value: Any


class Progress(NamedTuple):
    """The task has dealt with this many more records."""

    records: int


# What a task yields while it works, and then its result.
Work = Generator[Send | Progress, None, T]


@dataclasses.dataclass(frozen=True)
class Results(Generic[T]):
    """What the tasks of one step return. It waits in scratch files."""

    scratch: Scratch
    folder: str
    tasks: int

    def __getitem__(self, task: int) -> T:
        return self.scratch.load(f"{self.folder}/{task}")

    def __setitem__(self, task: int, result: T) -> None:
        self.scratch.save(f"{self.folder}/{task}", result)

    def all(self) -> list[T]:
        return list(files.in_threads(self.__getitem__, range(self.tasks)))

    @functools.cached_property
    def value(self) -> T:
        """The result of a step that has one task. Each process loads it once, so it must not be changed."""
        return self[0]


class Step(NamedTuple):
    """`function` takes a task's number, and what the step before sent to it."""

    name: str
    function: Callable[[int, list[Any]], Work[Any]]
    results: Results[Any]


class Message(NamedTuple):
    """`sender` and `number` are the same in every attempt, so a message that arrives twice counts once."""

    sender: int
    number: int
    value: Any


class _Receipt(NamedTuple):
    """Each task tells the first task of the next step how many values it got and sent, so that no loss is silent.

    Attributes:
        due: From the first task alone, how many values the whole step should have got.
    """

    received: int
    sent: int
    due: int


_START, _RECEIPT = -1, -2


def expect(stage: str, found: int, planned: int, what: str = "records") -> None:
    if found != planned:
        raise RuntimeError(
            f"In {stage}, {found:,} {what} arrived where there should be {planned:,}. "
            "The runner lost data. Run the component again."
        )


@dataclasses.dataclass
class Job:
    """The steps so far, and where their results go.

    Attributes:
        sends_data: Whether records go through the runner's own shuffle. Otherwise only their addresses do.
    """

    scratch: Scratch
    sends_data: bool = False
    steps: list[Step] = dataclasses.field(default_factory=list)
    folder: str = dataclasses.field(default_factory=lambda: f"job-{uuid.uuid4().hex}")

    def step(self, name: str, tasks: int, function: Callable[[int, list[Any]], Work[T]]) -> Results[T]:
        results = Results[T](self.scratch, f"{self.folder}/{len(self.steps)}", tasks)
        if tasks:
            self.steps.append(Step(name, function, results))
        return results

    def map(self, name: str, tasks: int, function: Callable[[int], T]) -> Results[T]:
        """A step that neither receives nor sends."""

        def work(task: int, _: list[Any]) -> Work[T]:
            yield from ()
            return function(task)

        return self.step(name, tasks, work)

    def once(self, name: str, function: Callable[[], T]) -> Results[T]:
        return self.map(name, 1, lambda _: function())

    def run_task(self, step_number: int, task: int, messages: Iterable[Message]) -> Iterator[Send | Progress]:
        """What a runner calls. It groups the `Send`s by task, and their values are the next step's `messages`."""
        step, distinct = self.steps[step_number], {message[:2]: message.value for message in messages}
        received = [distinct[key] for key in sorted(distinct) if key[1] >= 0]
        receipts = [value for (_, number), value in distinct.items() if number == _RECEIPT]
        if step_number and not task:
            before = self.steps[step_number - 1]
            expect(before.name, len(receipts), before.results.tasks, "tasks")
            received_then, due = sum(each.received for each in receipts), sum(each.due for each in receipts)
            expect(before.name, received_then, due, "values")

        work, sent = step.function(task, received), 0
        try:
            while True:
                if isinstance(output := next(work), Send):
                    output, sent = Send(output.task, Message(task, sent, output.value)), sent + 1
                yield output
        except StopIteration as end:
            if end.value is not None:
                step.results[task] = end.value

        if step_number + 1 < len(self.steps):
            receipt = _Receipt(len(received), sent, sum(each.sent for each in receipts))
            yield Send(0, Message(task, _RECEIPT, receipt))
            # A runner starts only the tasks that have been sent something.
            for receiver in range(0 if task else self.steps[step_number + 1].results.tasks):
                yield Send(receiver, Message(task, _START, None))


class Runner(abc.ABC):
    @property
    @abc.abstractmethod
    def on_this_machine(self) -> bool:
        """Whether all tasks are known to see this machine's disk."""

    @abc.abstractmethod
    def for_small_jobs(self) -> "Runner":
        """The runner for a job that takes less time than a cluster needs to start."""

    @abc.abstractmethod
    def execute(self, job: Job) -> None:
        """Calls `job.run_task` for each task of the first step, and then for each task that is sent something."""

    def new_job(self, scratch: Scratch) -> Job:
        return Job(scratch)

    def run(self, job: Job) -> None:
        finished = job.once("Finish", lambda: True)
        self.execute(job)
        try:
            finished[0]
        except FileNotFoundError:
            expect("the last step", 0, 1, "results")
