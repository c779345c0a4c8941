"""Says how many records lie ahead of each entry on its line, where a line runs through many tasks.

Each task holds one range of the order, for all lines. It counts its records on each line; the counts of a line
meet in one place, and each task learns how many lie in the tasks before it. So if tasks 0, 1 and 2 hold 5, 0
and 7 records of a line, those of task 2 begin at 5. Only the lines that a task has cost it anything.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Counts
from tfx_balance.structs import Entries
from tfx_balance.writing.exchange import Address, Exchange, Parcel
from tfx_balance.writing.runners import Output, Result, Step
from tfx_balance.writing.scratch import Scratch

TOTAL = np.dtype([("line", "<i4"), ("cell", "<u4"), ("task", "<u4"), ("records", "<i8"), ("bytes", "<i8")])


class Totals(NamedTuple):
    """For the launching process: the records and the bytes of each cell on some lines."""

    entries: Entries


def all_totals(results: Iterable[object]) -> Entries:
    return structs.join(TOTAL, (result.entries for result in results if isinstance(result, Totals)))


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Ranks entries that have the fields `line`, `cell`, `count` and `size`."""

    scratch: Scratch
    name: str
    dtype: np.dtype
    by_line: Exchange
    by_task: Exchange

    @classmethod
    def after(cls, name: str, ordering: Exchange, records: int, pairs: int) -> "Ranking":
        """`ordering` gives each task its range. `pairs` bounds the number of different (line, cell)."""
        by_line = Exchange.for_entries(ordering.scratch, TOTAL, min(records, ordering.tasks * pairs))
        return cls(
            ordering.scratch,
            name,
            ordering.dtype,
            by_line,
            dataclasses.replace(by_line, tasks=ordering.tasks),
        )

    def start(self, task: int, entries: Entries) -> Iterator[Output]:
        """Takes a task's entries in order."""
        entries = entries.take(structs.stable_order(entries["line"]))
        self.scratch.save_entries(f"{self.name}/{task}", entries)
        records = entries["count"].astype(np.int64)
        sizes = {"records": records, "bytes": records * entries["size"]}
        totals = structs.make(TOTAL, len(entries), line=entries["line"], cell=entries["cell"], **sizes)
        totals = structs.totals(totals, ["line", "cell"])
        totals["task"] = task
        return self.by_line.send(task, [self.by_line.by_key(randomness.derive(0, totals["line"]), totals)])

    def steps(self, name: str, then: Callable[[int, Entries, Counts], Iterable[Output]]) -> list[Step]:
        """`then` gets a task's entries, in order of line, and the records ahead of each."""
        return [
            *self.by_line.to(f"Sum{self.name}", self._sum_lines),
            *self.by_task.to(name, functools.partial(self._finish, then)),
        ]

    def entries_of(self, task: int) -> Entries:
        return self.scratch.load_entries(f"{self.name}/{task}", self.dtype)

    def _sum_lines(self, task: int, addresses: list[Address]) -> Iterator[Output]:
        totals = self.by_line.receive(addresses).entries
        yield Result(Totals(structs.totals(totals, ["line", "cell"])))
        ahead = structs.totals(totals, ["line", "task"])
        ahead["records"] = structs.sum_before(ahead["records"], structs.opens_run(ahead["line"]))
        yield from self.by_task.send(task, [Parcel(ahead["task"].astype(np.int64), ahead)])

    def _finish(
        self, then: Callable[[int, Entries, Counts], Iterable[Output]], task: int, addresses: list[Address]
    ) -> Iterable[Output]:
        ahead, entries = self.by_task.receive(addresses).entries, self.entries_of(task)
        opens = structs.opens_run(entries["line"])
        in_earlier_tasks = ahead["records"][np.argsort(ahead["line"])][np.cumsum(opens) - 1]
        return then(task, entries, in_earlier_tasks + structs.sum_before(entries["count"], opens))
