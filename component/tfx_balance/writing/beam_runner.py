"""Runs the writer's jobs on Beam."""

import dataclasses
import functools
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

_REFUSAL = "refusal"


@dataclasses.dataclass(frozen=True)
class BeamRunner(Runner):
    """Makes one Beam pipeline of each job."""

    make_pipeline: Callable[[], beam.Pipeline]
    scratch: Scratch | None = None

    @functools.cached_property
    def on_this_machine(self) -> bool:
        local = direct_runner.SwitchingDirectRunner | direct_runner.BundleBasedDirectRunner
        return isinstance(self.make_pipeline().runner, local | fn_api_runner.FnApiRunner)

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
            with self.make_pipeline() as pipeline:
                pipeline | steps[0].name >> RunSteps(job, tasks, [step.name for step in steps])
        except Exception:
            if files.exists(job.path(_REFUSAL)):
                raise job.load(_REFUSAL) from None
            raise
        names = [entry.name for entry in files.entries(job.folder) if entry.name.startswith("results-")]
        return [result for results in files.in_threads(job.load, names) for result in results]


class RunSteps(beam.PTransform):
    """For each step, groups what the one before sent by task, and runs the tasks."""

    def __init__(self, job: Scratch, tasks: int, names: Sequence[str]) -> None:
        super().__init__()
        self._job, self._tasks, self._names = job, tasks, names

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        sent = start | "ListTasks" >> beam.Create([(task, None) for task in range(self._tasks)])
        for number, name in enumerate(self._names):
            sent = (
                sent
                | f"{number}-GroupFor{name}" >> beam.GroupByKey()
                | f"{number}-{name}" >> beam.ParDo(_RunTask(self._job, number))
            )
        return sent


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
        results = []
        try:
            for output in step.function(task, [value for value in received if value is not None]):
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
