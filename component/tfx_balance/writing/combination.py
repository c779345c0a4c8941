"""Merges one value from each of many tasks, in a tree, so that no task reads more than a few."""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfx_balance import structs
from tfx_balance.arrays import ceil_div
from tfx_balance.artifact import files
from tfx_balance.structs import Entries
from tfx_balance.writing.runners import Output, Result, Send, Step
from tfx_balance.writing.scratch import Scratch


@dataclasses.dataclass(frozen=True)
class Combination:
    """`merge` takes an iterator of values and returns one. `finish` turns the last into the job's result."""

    scratch: Scratch
    name: str
    merge: Callable[[Iterator[Any]], Any]
    finish: Callable[[Any], Any] | None = None

    WIDTH = 64

    @classmethod
    def of_entries(
        cls,
        scratch: Scratch,
        name: str,
        by: Sequence[str],
        least: Sequence[str] = (),
        check: Callable[[Entries], None] | None = None,
    ) -> "Combination":
        """Merges as `structs.totals` does. `check` sees the totals so far, and may refuse them."""
        return cls(scratch, name, functools.partial(_merge_entries, by, least, check))

    def send(self, task: int, value: Any) -> Send:
        return Send(task // self.WIDTH, (task, self.scratch.add(pickle.dumps(value))))

    def steps(self, senders: int) -> list[Step]:
        inner = []
        while (senders := ceil_div(senders, self.WIDTH)) > 1:
            inner.append(Step(f"Merge{self.name}", self._pass_on))
        return [*inner, Step(f"Finish{self.name}", self._finish)]

    def _merged(self, received: list[tuple[int, str]]) -> Any:
        return self.merge(pickle.loads(files.read(path)) for _, path in sorted(dict(received).items()))

    def _pass_on(self, task: int, received: list[tuple[int, str]]) -> Iterator[Output]:
        yield self.send(task, self._merged(received))

    def _finish(self, task: int, received: list[tuple[int, str]]) -> Iterator[Output]:
        merged = self._merged(received)
        yield Result(self.finish(merged) if self.finish else merged)


def _merge_entries(
    by: Sequence[str],
    least: Sequence[str],
    check: Callable[[Entries], None] | None,
    pieces: Iterator[Entries],
) -> Entries:
    def merged(some: list[Entries]) -> Entries:
        whole = structs.totals(structs.join(some[0].dtype, some), by, least) if len(some) > 1 else some[0]
        if check:
            check(whole)
        return whole

    # Pieces wait until they outweigh the totals so far, so that those are not sorted again for each.
    waiting = [next(pieces)]
    for piece in pieces:
        waiting.append(piece)
        if sum(map(len, waiting[1:])) > len(waiting[0]):
            waiting = [merged(waiting)]
    return merged(waiting)
