"""What Beam's Dask runner leaves to its caller: choosing partitions, and noticing that a job was lost."""

import concurrent.futures
import contextlib
from collections.abc import Iterator

import apache_beam as beam
from apache_beam.runners.dask.dask_runner import DaskOptions

# Every step has as many partitions as the first, whose tasks may be few: a GZIP file is only one.
_FEWEST_PARTITIONS = 16
# Each partition costs the scheduler about 70 tasks of its own in every step.
_MOST_PARTITIONS = 1024


def spread(pipeline: beam.Pipeline, tasks: int, steps: int) -> int:
    """Gives each task a partition, where the runner would give one to 128. Returns how many elements to create."""
    options = pipeline.options.view_as(DaskOptions)
    elements = max(tasks, options.npartitions or _FEWEST_PARTITIONS) if steps > 1 else tasks
    if not options.npartitions and not options.partition_size:
        options.npartitions = _MOST_PARTITIONS
    return int(elements)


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
