"""Runs the writer's jobs on Beam."""

import contextlib
import dataclasses
import functools
import logging
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.runners.direct import direct_runner
from apache_beam.runners.portability import fn_api_runner

from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.writing.runners import Progress, Result, Runner, Send, Step
from tfx_balance.writing.scratch import Scratch

METRICS_NAMESPACE = "tfx_balance"

_LOG = logging.getLogger(__name__)
_REFUSAL = "refusal"


@dataclasses.dataclass(frozen=True)
class BeamRunner(Runner):
    """Makes one Beam pipeline of each job."""

    make_pipeline: Callable[[], beam.Pipeline]
    scratch: Scratch | None = None

    @functools.cached_property
    def on_this_machine(self) -> bool:
        """It decides only where scratch files lie. A subclass does not count: the Dask runner is one."""
        return type(self.make_pipeline().runner) in (
            direct_runner.SwitchingDirectRunner,
            direct_runner.BundleBasedDirectRunner,
            fn_api_runner.FnApiRunner,
        )

    def using(self, scratch: Scratch) -> Runner:
        return dataclasses.replace(self, scratch=scratch)

    def run(self, tasks: int, steps: Sequence[Step]) -> list[Any]:
        assert self.scratch, "Call `using` first."
        if not tasks:
            return []
        job = Scratch(self.scratch.path(f"job-{uuid.uuid4().hex}"))
        # The steps hold a few numbers for each stratum, which can be more than a runner takes in a pipeline.
        job.save("steps", steps)
        try:
            _run(self.make_pipeline(), job, tasks, [step.name for step in steps])
        except Exception:
            if files.exists(job.path(_REFUSAL)):
                raise job.load(_REFUSAL) from None
            raise
        names = [entry.name for entry in files.entries(job.folder) if entry.name.startswith("results-")]
        return [result for results in files.in_threads(job.load, names) for result in results]


def _run(pipeline: beam.Pipeline, job: Scratch, tasks: int, names: Sequence[str]) -> None:
    with contextlib.ExitStack() as stack:
        elements: Sequence[int] = range(tasks)
        if _runs_on_dask(pipeline):
            from tfx_balance.writing import dask_jobs

            elements = dask_jobs.spread(pipeline, tasks, len(names))
            stack.enter_context(dask_jobs.watched(pipeline))
        with pipeline:
            pipeline | names[0] >> RunSteps(job, tasks, names, elements)


def _runs_on_dask(pipeline: beam.Pipeline) -> bool:
    """Dask need not be installed, so the runner's module is not imported to find out."""
    module = sys.modules.get("apache_beam.runners.dask.dask_runner")
    return module is not None and isinstance(pipeline.runner, module.DaskRunner)


class RunSteps(beam.PTransform):
    """Runs the first step's tasks. For each later step, groups what the one before sent, and runs its tasks.

    Only addresses and counts pass through GroupByKey, on every runner. `elements` from `tasks` on do no work.
    """

    def __init__(self, job: Scratch, tasks: int, names: Sequence[str], elements: Sequence[int]) -> None:
        super().__init__()
        self._job, self._tasks, self._names, self._elements = job, tasks, names, elements

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        sent = (
            start
            | "ListTasks" >> beam.Create(self._elements)
            | "StartTasks" >> beam.FlatMap(_start, self._tasks)
        )
        for number, name in enumerate(self._names):
            if number:
                sent = sent | f"{number}-GroupFor{name}" >> beam.GroupByKey()
            sent = sent | f"{number}-{name}" >> beam.ParDo(_RunTask(self._job, number))
        return sent


def _start(task: int, tasks: int) -> list[tuple[int, list[Any]]]:
    return [(task, [])] if task < tasks else []


@functools.lru_cache(maxsize=1)
def _steps_of(job: Scratch) -> list[Step]:
    return list(job.load("steps"))


class _RunTask(beam.DoFn):
    """Results go through files, since a pipeline cannot return a value and the Dask runner has no tagged outputs."""

    def __init__(self, job: Scratch, number: int) -> None:
        self._job, self._number = job, number

    def process(self, element: tuple[int, Iterable[Any]]) -> Iterator[tuple[int, Any]]:
        task, received = element
        step = _steps_of(self._job)[self._number]
        _LOG.debug("%s begins task %d.", step.name, task)
        results = []
        try:
            for output in step.function(task, list(received)):
                match output:
                    case Send():
                        yield output.task, output.value
                    case Result():
                        results.append(output.value)
                    case Progress():
                        _count(f"{step.name}_records", output.records)
        except BalanceError as error:
            # A runner would bury the message in an error of its own.
            self._job.save(_REFUSAL, error)
            raise
        if results:
            self._job.save(f"results-{self._number:02d}-{task:012d}", results)
        _count(f"{step.name}_tasks", 1)


def _count(name: str, amount: int) -> None:
    beam.metrics.Metrics.counter(METRICS_NAMESPACE, name).inc(amount)
