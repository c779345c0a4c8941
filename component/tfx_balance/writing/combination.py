"""Merges one value from each of many tasks, in a tree, so that no task reads more than a few."""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tfx_balance import structs
from tfx_balance.arrays import ceil_div
from tfx_balance.artifact import files
from tfx_balance.structs import Entries
from tfx_balance.writing.runners import Output, Result, Runner, Send, Step, expect
from tfx_balance.writing.scratch import Scratch

WIDTH = 64


class _Value(NamedTuple):
    """A scratch file with the merged values of this many tasks of the first step."""

    sender: int
    path: str
    tasks: int


class _Finished(NamedTuple):
    value: Any


@dataclasses.dataclass(frozen=True)
class Combination:
    """`merge` takes an iterator of values and returns one. `finish` turns the last into the job's result."""

    scratch: Scratch
    name: str
    merge: Callable[[Iterator[Any]], Any]
    finish: Callable[[Any], Any] | None = None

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

    def send(self, task: int, value: Any, tasks: int = 1) -> Send:
        return Send(task // WIDTH, _Value(task, self.scratch.add(pickle.dumps(value)), tasks))

    def run(self, runner: Runner, tasks: int, first: Step) -> tuple[Any, list[Any]]:
        """Each task of `first` calls `send` once. Returns the merged value, and those tasks' own results."""
        steps, senders = [first], tasks
        while (senders := ceil_div(senders, WIDTH)) > 1:
            steps.append(Step(f"Merge{self.name}", self._pass_on))
        results = runner.run(
            tasks, [*steps, Step(f"Finish{self.name}", functools.partial(self._finish, tasks))]
        )
        expect("adding up", sum(isinstance(result, _Finished) for result in results), 1, "results")
        return results[-1].value, results[:-1]

    def _merged(self, received: list[_Value]) -> tuple[Any, int]:
        distinct = sorted({value.sender: value for value in received}.values())
        merged = self.merge(pickle.loads(files.read(value.path)) for value in distinct)
        return merged, sum(value.tasks for value in distinct)

    def _pass_on(self, task: int, received: list[_Value]) -> Iterator[Output]:
        yield self.send(task, *self._merged(received))

    def _finish(self, tasks: int, _: int, received: list[_Value]) -> Iterator[Output]:
        merged, arrived = self._merged(received)
        expect("adding up", arrived, tasks, "counts")
        yield Result(_Finished(self.finish(merged) if self.finish else merged))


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
