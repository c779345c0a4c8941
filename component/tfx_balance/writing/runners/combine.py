"""Merges one value from each of many tasks, in a tree, so that no task reads more than a few."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tfx_balance import structs
from tfx_balance.arrays import ceil_div
from tfx_balance.structs import Entries
from tfx_balance.writing.runners.job import Job

T = TypeVar("T")

WIDTH = 64


def combine(
    job: Job, name: str, tasks: int, value_of: Callable[[int], T], merge: Callable[[Iterator[T]], T]
) -> Callable[[], T]:
    """Adds the steps that make a value for each task. Returns what a later step calls to get them all merged."""
    if tasks == 1:
        return lambda: merge(iter([value_of(0)]))
    return merged(job, name, tasks, job.map(name, tasks, value_of).__getitem__, merge)


def merged(
    job: Job, name: str, tasks: int, load: Callable[[int], T], merge: Callable[[Iterator[T]], T]
) -> Callable[[], T]:
    """The same, for values that an earlier step has made already."""

    def some(task: int) -> T:
        return merge(map(load, range(tasks)[task * WIDTH : (task + 1) * WIDTH]))

    return combine(job, f"{name}InTree", ceil_div(tasks, WIDTH), some, merge)


def add_fields(values: Iterator[Any]) -> Any:
    """Adds dataclasses, field by field."""
    return functools.reduce(
        lambda a, b: type(a)(*map(operator.add, vars(a).values(), vars(b).values())), values
    )


def totals(
    job: Job,
    name: str,
    tasks: int,
    entries_of: Callable[[int], Entries],
    by: Sequence[str],
    check: Callable[[Entries], None] = lambda entries: None,
) -> Callable[[], Entries]:
    """Combines as `structs.totals` does. `check` sees the totals so far, and may refuse them."""

    def summed(some: list[Entries]) -> Entries:
        whole = structs.totals(structs.join(some[0].dtype, some), by) if len(some) > 1 else some[0]
        check(whole)
        return whole

    def merge(pieces: Iterator[Entries]) -> Entries:
        # Pieces wait until they outweigh the totals so far, so that those are not sorted again for each.
        waiting = [next(pieces)]
        for piece in pieces:
            waiting.append(piece)
            if sum(map(len, waiting[1:])) > len(waiting[0]):
                waiting = [summed(waiting)]
        return summed(waiting)

    return combine(job, name, tasks, lambda task: structs.totals(entries_of(task), by), merge)
