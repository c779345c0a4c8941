"""Runs each job as one Beam pipeline, with a ParDo for each step and a GroupByKey between them."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import cloudpickle
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.direct import direct_runner
from apache_beam.runners.portability import fn_api_runner

from tfx_balance.errors import BalanceError
from tfx_balance.storage import files
from tfx_balance.writing.runners.job import Job, Runner, Send
from tfx_balance.writing.runners.local import LocalRunner
from tfx_balance.writing.runners.scratch import Scratch

METRICS_NAMESPACE = "tfx_balance"

_LOG = logging.getLogger(__name__)
# These spill their shuffle to disk. The others hold it in memory, and behind PortableRunner there may be any.
_WITH_A_SHUFFLE = {"DataflowRunner", "FlinkRunner", "SparkRunner"}


class ShuffleOptions(PipelineOptions):
    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--balance_shuffle",
            choices=["runner", "files"],
            help="Whether ClassBalancer's records travel through the runner's own shuffle, or in scratch files.",
        )


@dataclasses.dataclass(frozen=True)
class BeamRunner(Runner):
    make_pipeline: Callable[[], beam.Pipeline]

    @functools.cached_property
    def _next_pipeline(self) -> beam.Pipeline:
        """It shows the runner and the options until `execute` takes it. One that never ran would leave a folder."""
        return self.make_pipeline()

    @property
    def on_this_machine(self) -> bool:
        """It decides only where scratch files lie. A subclass does not count: the Dask runner is one."""
        return type(self._next_pipeline.runner) in (
            direct_runner.SwitchingDirectRunner,
            direct_runner.BundleBasedDirectRunner,
            fn_api_runner.FnApiRunner,
        )

    def for_small_jobs(self) -> Runner:
        return LocalRunner()

    def new_job(self, scratch: Scratch) -> Job:
        if chosen := self._next_pipeline.options.view_as(ShuffleOptions).balance_shuffle:
            return Job(scratch, sends_data=chosen == "runner")
        kinds = {kind.__name__ for kind in type(self._next_pipeline.runner).__mro__}
        return Job(scratch, sends_data=bool(kinds & _WITH_A_SHUFFLE))

    def execute(self, job: Job) -> None:
        shared, pipeline = Scratch(job.scratch.path(job.folder)), self._next_pipeline
        del vars(self)["_next_pipeline"]
        # A job holds a few numbers for each stratum, which can be more than a runner takes in a pipeline.
        shared.write("job", cloudpickle.dumps(job))
        elements: Sequence[int] = range(job.steps[0].results.tasks)
        try:
            with contextlib.ExitStack() as stack:
                if _runs_on_dask(pipeline):
                    from tfx_balance.writing.runners import dask

                    elements = dask.spread(pipeline, len(elements))
                    stack.enter_context(dask.watched(pipeline))
                with pipeline:
                    pipeline | job.steps[0].name >> RunSteps(shared, job, elements)
        except Exception:
            for path in files.glob(shared.path("refusals/*").replace("[", "[[]")):
                if refusal := shared.load(f"refusals/{path.rpartition('/')[2]}"):
                    raise refusal from None
            raise


def _runs_on_dask(pipeline: beam.Pipeline) -> bool:
    """Dask need not be installed, so the runner's module is not imported to find out."""
    module = sys.modules.get("apache_beam.runners.dask.dask_runner")
    return module is not None and isinstance(pipeline.runner, module.DaskRunner)


class RunSteps(beam.PTransform):
    """`elements` are the tasks of the first step, perhaps padded with higher numbers, which do no work."""

    def __init__(self, shared: Scratch, job: Job, elements: Sequence[int]) -> None:
        super().__init__()
        self._shared, self._elements = shared, elements
        self._names, self._tasks = [step.name for step in job.steps], job.steps[0].results.tasks

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        sent = (
            start
            | "ListTasks" >> beam.Create(self._elements)
            | "StartTasks" >> beam.FlatMap(_start, self._tasks)
        )
        for number, name in enumerate(self._names):
            if number:
                sent = sent | f"{number}-GroupFor{name}" >> beam.GroupByKey()
            sent = sent | f"{number}-{name}" >> beam.ParDo(_RunTask(self._shared, number))
        return sent


def _start(task: int, tasks: int) -> list[tuple[int, list[Any]]]:
    return [(task, [])] if task < tasks else []


@functools.lru_cache(maxsize=1)
def _job_in(shared: Scratch) -> Job:
    return shared.load("job")


class _RunTask(beam.DoFn):
    def __init__(self, shared: Scratch, number: int) -> None:
        self._shared, self._number = shared, number

    def process(self, element: tuple[int, Iterable[Any]]) -> Iterator[tuple[int, Any]]:
        (task, messages), job = element, _job_in(self._shared)
        name, refusal = job.steps[self._number].name, f"refusals/{self._number:03d}-{task:012d}"
        _LOG.debug("%s begins task %d.", name, task)
        try:
            for output in job.run_task(self._number, task, messages):
                if isinstance(output, Send):
                    yield output.task, output.value
                else:
                    _count(f"{name}_records", output.records)
        except BalanceError as error:
            # A runner would bury the message in an error of its own.
            self._shared.save(refusal, error)
            raise
        except Exception:
            self._withdraw(refusal)
            raise
        self._withdraw(refusal)
        _count(f"{name}_tasks", 1)

    def _withdraw(self, refusal: str) -> None:
        """Only the latest attempt at a task may refuse, or its message would hide a later error."""
        if files.size(self._shared.path(refusal)) is not None:
            self._shared.save(refusal, None)


def _count(name: str, amount: int) -> None:
    beam.metrics.Metrics.counter(METRICS_NAMESPACE, name).inc(amount)
