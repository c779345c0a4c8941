"""What Beam's Dask runner leaves to its caller: choosing partitions, and noticing that a job was lost."""

import concurrent.futures
import contextlib
import math
import os
from collections.abc import Iterator

import apache_beam as beam
import distributed
from apache_beam.runners.dask.dask_runner import DaskOptions

# Enough to even out the workers' loads. Between two steps, the scheduler's work grows faster than the partitions.
_PARTITIONS_PER_THREAD = 8
_MOST_PARTITIONS = 1024


def spread(pipeline: beam.Pipeline, tasks: int) -> list[int]:
    """Fits the partitions to the cluster, where the runner would put 128 tasks in each. Returns their elements.

    Every step has as many partitions as the first, whose tasks may be few: a GZIP file is only one. So numbers
    that are no task fill them up. Three tasks in two partitions give [0, 2, 1, 3].
    """
    options = pipeline.options.view_as(DaskOptions)
    if options.partition_size:
        return list(range(tasks))
    partitions = options.npartitions or min(_PARTITIONS_PER_THREAD * _threads(options), _MOST_PARTITIONS)
    options.npartitions = partitions
    padded = math.ceil(tasks / partitions) * partitions
    return [number for first in range(partitions) for number in range(first, padded, partitions)]


def _threads(options: DaskOptions) -> int:
    """The cluster's threads now, and at least two, since it may still be growing."""
    if not options.address and not options.scheduler_file:
        return os.cpu_count() or 2
    timeout = {"timeout": options.timeout} if options.timeout else {}
    with distributed.Client(
        options.address, scheduler_file=options.scheduler_file, set_as_default=False, **timeout
    ) as client:
        return max(sum(client.nthreads().values()), 2)


@contextlib.contextmanager
def watched(pipeline: beam.Pipeline) -> Iterator[None]:
    """Goes around a pipeline's run. The runner calls a cancelled job done, and never closes its client."""
    try:
        yield
        pipeline.result.client.gather(pipeline.result.futures)
    except concurrent.futures.CancelledError as error:
        raise RuntimeError(
            "The Dask scheduler was lost, or cancelled the job. Run the component again once it is back."
        ) from error
    finally:
        # After a failure, this also stops the tasks that are still waiting.
        if hasattr(pipeline, "result"):
            pipeline.result.client.close()
