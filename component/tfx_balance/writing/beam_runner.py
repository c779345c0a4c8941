"""The two passes over the records, as Beam jobs.

    CountClasses:  ListBundles -> [FindFeatures -> MergeFeatures ->] IndexRecords
    StoreRecords:  ListBundles -> Route -> [Relay ->] WritePools -> ListPools -> WriteSplits, Statistics

Each arrow is a GroupByKey, and the last two steps share one. `CountJob` and `StoreJob` say what the steps do, and
`threads.py` calls the same methods without Beam. A job holds a few numbers for each stratum, which can be more than a
runner takes in a pipeline, so it reaches the workers in a scratch file. Their results come back that way too.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import os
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
from tfx_balance.writing.bundles import Bundle
from tfx_balance.writing.count import CountedBundle, CountJob
from tfx_balance.writing.scratch import Scratch
from tfx_balance.writing.shards import Shard
from tfx_balance.writing.store import StoreJob

METRICS_NAMESPACE = "tfx_balance"

_LOG = logging.getLogger(__name__)

# These spill their shuffle to disk. The others hold it in memory, and behind PortableRunner there may be any.
_WITH_A_SHUFFLE = {"DataflowRunner", "FlinkRunner", "SparkRunner"}

# Enough to even out the loads of Dask's workers. The scheduler's work grows faster than the partitions.
_PARTITIONS_PER_THREAD = 8
_MOST_PARTITIONS = 1024

# The key under which results meet in one task.
_ALL = 0

Keyed = Iterator[tuple[int, Any]]


class CountClasses(beam.PTransform):
    """Reads the input, and leaves each bundle's counts and record index in scratch files."""

    def __init__(self, staged: Scratch, has_derive_fn: bool) -> None:
        super().__init__()
        self._staged, self._has_derive_fn = staged, has_derive_fn

    def expand(self, bundles: beam.PCollection) -> beam.PCollection:
        if self._has_derive_fn:
            bundles = (
                bundles
                | "SpreadToFind" >> beam.GroupByKey()
                | "FindFeatures" >> beam.ParDo(FindFeatures(self._staged))
                | "GatherFeatures" >> beam.GroupByKey()
                | "MergeFeatures" >> beam.ParDo(MergeFeatures(self._staged))
            )
        return (
            bundles
            | "SpreadBundles" >> beam.GroupByKey()
            | "IndexRecords" >> beam.ParDo(IndexRecords(self._staged))
        )


class StoreRecords(beam.PTransform):
    """Reads the input again, writes the pools, and then renders `Split-*/` and the statistics from those."""

    def __init__(self, staged: Scratch, has_relays: bool) -> None:
        super().__init__()
        self._staged, self._has_relays = staged, has_relays

    def expand(self, bundles: beam.PCollection) -> beam.PCollection:
        packets = bundles | "SpreadBundles" >> beam.GroupByKey() | "Route" >> beam.ParDo(Route(self._staged))
        if self._has_relays:
            packets = (
                packets | "GroupByRelay" >> beam.GroupByKey() | "Relay" >> beam.ParDo(Relay(self._staged))
            )
        return (
            packets
            | "GroupByPoolFile" >> beam.GroupByKey()
            | "WritePools" >> beam.ParDo(WritePools(self._staged))
            | "GatherPoolFiles" >> beam.GroupByKey()
            | "ListPools" >> beam.ParDo(ListPools(self._staged))
            | "SpreadShards" >> beam.GroupByKey()
            | "WriteSplits" >> beam.ParDo(WriteSplits(self._staged))
            | "Statistics" >> beam.ParDo(Statistics(self._staged))
        )


class _Step(beam.DoFn):
    """Works on one key and its values. A runner may do that twice, or deliver a value twice, and nothing changes."""

    def __init__(self, staged: Scratch) -> None:
        self._staged = staged

    def work(self, job: Any, key: int, values: list[Any]) -> Iterable[Any]:
        raise NotImplementedError

    def process(self, element: tuple[int, Iterable[Any]]) -> Iterator[Any]:
        (key, values), name = element, type(self).__name__
        refusal = f"refusals/{key:012d}-{name}"
        _LOG.debug("%s begins task %d.", name, key)
        try:
            yield from self.work(_job_in(self._staged), key, list(values))
        except BalanceError as error:
            # A runner would bury the message in an error of its own.
            self._staged.save(refusal, error)
            raise
        except Exception:
            self._withdraw(refusal)
            raise
        self._withdraw(refusal)

    def _withdraw(self, refusal: str) -> None:
        """Only the latest attempt at a task may refuse, or its message would hide a later error."""
        if files.size(self._staged.path(refusal)) is not None:
            self._staged.save(refusal, None)

    def count(self, what: str, amount: int = 1) -> None:
        beam.metrics.Metrics.counter(METRICS_NAMESPACE, f"{type(self).__name__}_{what}").inc(amount)


class FindFeatures(_Step):
    def work(self, job: CountJob, key: int, bundles: list[Bundle]) -> Keyed:
        return ((_ALL, found) for found in job.find_features(bundles[0]))


class MergeFeatures(_Step):
    def work(self, job: CountJob, key: int, found: list[Any]) -> Keyed:
        job.merge_features(found)
        return _list_bundles(self._staged)


class IndexRecords(_Step):
    def work(self, job: CountJob, key: int, bundles: list[Bundle]) -> Iterable[Any]:
        for records in job.index_records(bundles[0]):
            self.count("records", records)
        self.count("bundles")
        return ()


class Route(_Step):
    def work(self, job: StoreJob, key: int, bundles: list[CountedBundle]) -> Keyed:
        for receiver, packet in job.route(bundles[0]):
            self.count("records", packet.records)
            yield receiver, packet
        self.count("bundles")


class Relay(_Step):
    def work(self, job: StoreJob, relay: int, packets: list[Any]) -> Keyed:
        return job.shuffle.relay((relay, packets))


class WritePools(_Step):
    def work(self, job: StoreJob, file: int, packets: list[Any]) -> Keyed:
        for written in job.write_pool_file((file, packets)):
            self.count("records", written.file.rows)
            yield _ALL, written
        self.count("files")


class ListPools(_Step):
    def work(self, job: StoreJob, key: int, written: list[Any]) -> Keyed:
        job.list_pools(written)
        return enumerate([*range(len(job.samples)), *job.shards])


class WriteSplits(_Step):
    """The numbers of the samples were spread over the workers together with the shards, and are passed on."""

    def work(self, job: StoreJob, key: int, work: list[Shard | int]) -> Keyed:
        if not isinstance(work[0], Shard):
            yield key, work
            return
        self.count("records", sum(job.write_shard(work[0])))
        self.count("files")


class Statistics(_Step):
    def work(self, job: StoreJob, key: int, samples: list[int]) -> Iterable[Any]:
        self.count("records", sum(job.study_sample(samples[0])))
        return ()


@functools.lru_cache(maxsize=1)
def _job_in(staged: Scratch) -> Any:
    return staged.load("job")


def _list_bundles(staged: Scratch | None) -> Keyed:
    return enumerate(staged.load("bundles") if staged else ())


class ShuffleOptions(PipelineOptions):
    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--balance_shuffle",
            choices=["runner", "files"],
            help="Whether ClassBalancer's records travel through the runner's own shuffle, or in scratch files.",
        )


@dataclasses.dataclass(frozen=True)
class BeamRunner:
    make_pipeline: Callable[[], beam.Pipeline]

    @functools.cached_property
    def _next_pipeline(self) -> beam.Pipeline:
        """It shows the runner and the options until a job takes it. One that never ran would leave a folder."""
        return self.make_pipeline()

    @property
    def on_this_machine(self) -> bool:
        """A subclass does not count: the Dask runner is one."""
        return type(self._next_pipeline.runner) in (
            direct_runner.SwitchingDirectRunner,
            direct_runner.BundleBasedDirectRunner,
            fn_api_runner.FnApiRunner,
        )

    @property
    def shuffles_on_disk(self) -> bool:
        if chosen := self._next_pipeline.options.view_as(ShuffleOptions).balance_shuffle:
            return bool(chosen == "runner")
        return any(kind.__name__ in _WITH_A_SHUFFLE for kind in type(self._next_pipeline.runner).__mro__)

    def count(self, job: CountJob, bundles: Sequence[Bundle]) -> None:
        staged = _stage(job, bundles)
        self._run(staged, CountClasses(staged, job.settings.derive_fn is not None))

    def store(self, job: StoreJob, bundles: Sequence[CountedBundle]) -> None:
        staged = _stage(job, bundles)
        self._run(staged, StoreRecords(staged, job.shuffle.has_relays))

    def _run(self, staged: Scratch, transform: beam.PTransform) -> None:
        pipeline = self._next_pipeline
        del vars(self)["_next_pipeline"]
        try:
            with (
                _on_dask(pipeline) if _is_for_dask(pipeline) else contextlib.nullcontext(1) as elements,
                pipeline,
            ):
                start = pipeline | "Start" >> beam.Create([staged, *[None] * (elements - 1)])
                start | "ListBundles" >> beam.FlatMap(_list_bundles) | transform
        except Exception:
            for path in files.glob(staged.path("refusals/*").replace("[", "[[]")):
                if refusal := staged.load(f"refusals/{path.rpartition('/')[2]}"):
                    raise refusal from None
            raise


def _stage(job: CountJob | StoreJob, bundles: Sequence[Any]) -> Scratch:
    """A folder with the job and its bundles. cloudpickle also takes a `derive_fn` that has no import path."""
    staged = Scratch(job.scratch.path(type(job).__name__))
    staged.write("job", cloudpickle.dumps(job))
    staged.write("bundles", cloudpickle.dumps(bundles))
    return staged


def _is_for_dask(pipeline: beam.Pipeline) -> bool:
    """Dask need not be installed, so the runner's module is not imported to find out."""
    module = sys.modules.get("apache_beam.runners.dask.dask_runner")
    return module is not None and isinstance(pipeline.runner, module.DaskRunner)


@contextlib.contextmanager
def _on_dask(pipeline: beam.Pipeline) -> Iterator[int]:
    """Goes around a pipeline's run, and does what Beam's Dask runner leaves to its caller.

    Every step has as many partitions as the first, so this yields how many elements the pipeline must start with.
    The runner also calls a cancelled job done, and never closes its client.
    """
    from apache_beam.runners.dask.dask_runner import DaskOptions

    options = pipeline.options.view_as(DaskOptions)
    partitions = options.npartitions or min(_PARTITIONS_PER_THREAD * _dask_threads(options), _MOST_PARTITIONS)
    if not options.partition_size:
        options.npartitions = partitions
    try:
        yield partitions * (options.partition_size or 1)
        pipeline.result.client.gather(pipeline.result.futures)
    except concurrent.futures.CancelledError as error:
        raise RuntimeError(
            "The Dask scheduler was lost, or cancelled the job. Run the component again once it is back."
        ) from error
    finally:
        # After a failure, this also stops the tasks that are still waiting.
        if hasattr(pipeline, "result"):
            pipeline.result.client.close()


def _dask_threads(options: Any) -> int:
    """The cluster's threads now, and at least two, since it may still be growing."""
    import distributed

    if not options.address and not options.scheduler_file:
        return os.cpu_count() or 2
    timeout = {"timeout": options.timeout} if options.timeout else {}
    with distributed.Client(
        options.address, scheduler_file=options.scheduler_file, set_as_default=False, **timeout
    ) as client:
        return max(sum(client.nthreads().values()), 2)
