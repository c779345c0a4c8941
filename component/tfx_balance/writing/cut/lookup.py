"""How the cut brings records with equal keys together, without moving the record index.

The index stays in the order of the input, in *partitions* of one task each. A partition asks one question for each
different key that it has. All questions about a key meet in one task, which answers them, and the answers go back.
So a key with millions of records costs no more than one question from each partition.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Array, Counts, Indices, Keys
from tfx_balance.structs import Entries
from tfx_balance.writing.count.record_index import OVERHEAD, RecordIndex
from tfx_balance.writing.previous import LedgerFile
from tfx_balance.writing.runners import shuffle
from tfx_balance.writing.runners.job import Job, Results
from tfx_balance.writing.runners.shuffle import Routed

T = TypeVar("T")

# In place of a partition's number, on an entry of an earlier ledger.
FROM_LEDGER = -1
_ORIGIN = ("partition", "<i4"), ("number", "<u4"), ("records", "<u4")
_ANSWER = np.dtype([*_ORIGIN[:2], ("value", "<i8")])


@dataclasses.dataclass(frozen=True)
class Partitions:
    """The record index: how many partitions and at most how many records it has, and what loads a partition."""

    count: int
    records: int
    load: Callable[[int], RecordIndex]

    def with_columns(
        self, job: Job, name: str, make: Callable[[int, RecordIndex], dict[str, Array]]
    ) -> "Partitions":
        """Adds a step that makes some columns of each partition, which then stand in for its own."""
        made = job.map(name, self.count, lambda task: make(task, self.load(task)))
        return dataclasses.replace(self, load=lambda task: dataclasses.replace(self.load(task), **made[task]))


class _Asked(NamedTuple):
    """What a partition keeps of its questions until the answers come.

    Attributes:
        of_record, repeat: For each record, which question is its own, and how many earlier records have the same.
    """

    questions: int
    of_record: Indices | slice
    repeat: Counts | int


def answers(questions: Entries, values: Array) -> Entries:
    """An integer for each of these questions. Those of 0 need not travel, and many are."""
    some = np.flatnonzero(values)
    origin = {name: questions[name].take(some) for name in ("partition", "number")}
    return structs.make(_ANSWER, len(some), **origin, value=values.take(some))


def without_keys(questions: Entries, *fields: str) -> Entries:
    """The questions with only these fields beside their origin. They then take less room while they wait."""
    kept = [*fields, *dict(_ORIGIN)]
    return questions[kept].astype([(name, questions.dtype[name]) for name in kept])


def question_dtype(*fields: tuple[str, str]) -> np.dtype:
    """A question has a 128-bit key, these fields, where it came from, and how many records ask it."""
    return np.dtype([("high", "<u8"), ("low", "<u8"), *fields, *_ORIGIN])


class Lookup:
    """Adds the steps of one round of questions to a job.

    Args:
        ask: Gives a partition's question for each record. Records share a question if they agree in the key and in
            the fields `by`. It gets the least of their `earliest`, if it has that field.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        index: Partitions,
        dtype: np.dtype,
        ask: Callable[[int], Entries],
        by: Sequence[str] = (),
        earlier: Sequence[LedgerFile] = (),
    ) -> None:
        self._job, self._name, self._dtype, self._earlier = job, name, dtype, earlier
        self._ask, self._by = ask, by
        self._asked = Results[_Asked](job.scratch, f"{job.folder}/asked-{len(job.steps)}", index.count)
        entries = index.records + sum(file.units for file in earlier)
        self.tasks = shuffle.task_count(entries * dtype.itemsize * OVERHEAD)

    def gather(
        self,
        receive: Callable[[int, Entries], T],
        order: Callable[[Entries], Keys] = lambda each: each["high"],
    ) -> Results[T]:
        """Calls `receive` in each of `tasks` with the questions of one range of `order`, and the earlier entries."""
        asked, earlier, dtype, tasks = self._asked, self._earlier, self._dtype, self.tasks
        ask, by = self._ask, self._by

        def send(task: int) -> Iterator[Routed]:
            if task < asked.tasks:
                entries, asked[task] = _distinct(task, ask(task), by)
            else:
                units = earlier[task - asked.tasks].read()
                entries = structs.make(dtype, len(units), **structs.columns(units), partition=FROM_LEDGER)
            yield Routed(shuffle.by_range(order(entries), tasks), entries)

        senders, name = asked.tasks + len(earlier), f"Join{self._name}"
        return shuffle.shuffle(
            self._job, name, dtype, senders, send, tasks, lambda t, got: receive(t, got.entries)
        )

    def reply(self, answer: Callable[[int], Entries], counting: bool = False) -> Results[Array]:
        """Sends back the `answers` of each of `tasks`. Each partition gets a value for each record.

        With `counting`, the records that share a question get its value, one more, and so on.
        """
        asked = self._asked

        def send(task: int) -> Iterator[Routed]:
            yield Routed((entries := answer(task))["partition"], entries)

        def receive(task: int, got: Routed) -> Array:
            own = asked[task]
            values = np.zeros(own.questions, np.int64)
            values[got.entries["number"]] = got.entries["value"]
            return values[own.of_record] + (own.repeat if counting else 0)

        return shuffle.shuffle(
            self._job, f"Answer{self._name}", _ANSWER, self.tasks, send, asked.tasks, receive
        )


def _distinct(partition: int, asked: Entries, by: Sequence[str]) -> tuple[Entries, _Asked]:
    if structs.opens_run(np.sort(asked["high"])).all():
        # No two records have one key, as in most data, and finding that out is far quicker than ordering them.
        asked["partition"], asked["number"], asked["records"] = partition, np.arange(len(asked)), 1
        return asked, _Asked(len(asked), slice(None), 0)
    columns = [asked[name] for name in ("high", "low", *by)]
    order = structs.order_by(*columns, np.arange(len(asked)))
    asked = asked.take(order)
    opens = structs.opens_run(*(asked[name] for name in ("high", "low", *by)))
    firsts, which = np.flatnonzero(opens), opens.cumsum() - 1
    entries = asked.take(firsts)
    entries["partition"], entries["number"] = partition, np.arange(len(firsts))
    entries["records"] = np.diff(firsts, append=len(asked))
    if "earliest" in (asked.dtype.names or ()):
        entries["earliest"] = np.minimum.reduceat(asked["earliest"], firsts)
    of_record, repeat = np.empty((2, len(asked)), np.int32)
    of_record[order], repeat[order] = which, np.arange(len(asked)) - firsts[which]
    return entries, _Asked(len(entries), of_record, repeat)
