"""Positions in sequences that run through many tasks: a distributed running total for each key."""

from collections.abc import Callable, Iterator

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Counts, Indices
from tfx_balance.structs import Entries
from tfx_balance.writing.runners import shuffle
from tfx_balance.writing.runners.job import Job
from tfx_balance.writing.runners.shuffle import Routed

_TOTAL = np.dtype([("sequence", "<i8"), ("task", "<u4"), ("records", "<i8")])


def positions(
    job: Job, name: str, tasks: int, items: Callable[[int], tuple[Indices, Counts]], most_totals: int
) -> Callable[[int], Counts]:
    """Returns what gives, for each item of a task, the records that lie ahead of it in its sequence.

    Each task holds one range of the order, for all sequences. It counts its records in each; the counts of a
    sequence meet in one place, and each task learns how many lie in the tasks before it. So if tasks 0, 1 and 2
    hold 5, 0 and 7 records of a sequence, those of task 2 begin at 5.

    Args:
        items: For a task's items in order, the sequence of each, and its records.
        most_totals: A bound on the number of pairs of a task and a sequence that it has.
    """
    adders = shuffle.task_count(most_totals * _TOTAL.itemsize)

    def send_totals(task: int) -> Iterator[Routed]:
        sequence, records = items(task)
        totals = structs.totals(
            structs.make(_TOTAL, len(sequence), sequence=sequence, records=records), ["sequence"]
        )
        totals["task"] = task
        yield Routed(shuffle.by_range(randomness.derive(0, totals["sequence"]), adders), totals)

    def add_up(_: int, got: Routed) -> Entries:
        ahead = structs.totals(got.entries, ["sequence", "task"])
        ahead["records"] = structs.sum_before(ahead["records"], structs.opens_run(ahead["sequence"]))
        return ahead

    def send_back(task: int) -> Iterator[Routed]:
        yield Routed((ahead := added[task])["task"], ahead)

    def in_order(_: int, got: Routed) -> Counts:
        return np.asarray(got.entries["records"][np.argsort(got.entries["sequence"])])

    if tasks > 1:
        added = shuffle.shuffle(job, f"Sum{name}", _TOTAL, tasks, send_totals, adders, add_up)
        in_earlier_tasks = shuffle.shuffle(job, f"Offset{name}", _TOTAL, adders, send_back, tasks, in_order)
    offsets = in_earlier_tasks.__getitem__ if tasks > 1 else None

    def of_task(task: int) -> Counts:
        sequence, records = items(task)
        return structs.sum_before_by(sequence, records, offsets(task) if offsets else None)

    return of_task
