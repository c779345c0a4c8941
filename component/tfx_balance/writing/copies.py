"""Brings the notes of equal records together, and numbers the copies.

A record with its copy number is unique and owes nothing to the input's order, so a hash of the two can order it.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import owners, pack, ranges
from tfx_balance.artifact import files
from tfx_balance.planning.cells import Cells
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.structs import Entries
from tfx_balance.writing import count, exchange
from tfx_balance.writing.exchange import Address, Exchange
from tfx_balance.writing.previous import UnitsFile
from tfx_balance.writing.runners import Output, Result, Step
from tfx_balance.writing.scratch import Scratch

# What a task does next with its entries.
Then = Callable[[int, Entries], Iterable[Output]]


class Job(NamedTuple):
    tasks: int
    steps: list[Step]


class Duplicates(NamedTuple):
    """The records that copy an earlier one, and by (a, b) those of input split a with a copy in input split b."""

    records: int
    shared: collections.Counter[tuple[int, int]]


class _NotesFile(NamedTuple):
    path: str
    first_slot: int


@dataclasses.dataclass(frozen=True)
class Notes:
    """The notes of the first pass, with slots counted over the whole input and cells numbered."""

    settings: Settings
    cells: Cells
    scratch: Scratch
    records: int
    files_by_task: list[list[_NotesFile]]

    @classmethod
    def of(cls, counted: count.Counted, cells: Cells, settings: Settings, scratch: Scratch) -> "Notes":
        pieces = [
            (piece, first)
            for bundle, first in zip(counted.bundles, counted.first_slots.tolist(), strict=True)
            for piece in bundle.pieces
        ]
        found = [_NotesFile(piece.notes, first) for piece, first in pieces]
        sizes = [piece.records * count.note_dtype(settings).itemsize for piece, _ in pieces]
        by_task = [found[some] for some in pack(sizes, exchange.TASK_BYTES)]
        return cls(settings, cells, scratch, counted.records, by_task)

    @property
    def dtype(self) -> np.dtype:
        """`copy` is the number of the entry's first copy. `line` is for `Ranking`."""
        return count.entry_dtype(self.settings, ("cell", "<u4"), ("copy", "<i8"), ("line", "<i4"))

    def load(self, task: int) -> Iterator[Entries]:
        for path, first_slot in self.files_by_task[task]:
            notes = np.frombuffer(files.read(path), count.note_dtype(self.settings))
            cell = self.cells.numbers(notes["key"], notes["value"] if self.settings.bins else None)
            entries = structs.make(self.dtype, len(notes), cell=cell, **structs.columns(notes))
            entries["slot"] += first_slot
            if self.settings.new_splits:
                entries["portion"] = NOT_PLACED
            yield entries

    def numbered(self, then: Then, earlier: Sequence[UnitsFile] = ()) -> Job:
        """The first steps of a job. Units from `earlier` pass through them as entries with a count of 0."""
        by_content = Exchange.for_entries(
            self.scratch, self.dtype, self.records + sum(f.units for f in earlier)
        )
        steps = [
            Step("LoadNotes", functools.partial(self._send, by_content, earlier)),
            *by_content.to("NumberCopies", functools.partial(_number_copies, by_content, then)),
        ]
        return Job(len(self.files_by_task) + len(earlier), steps)

    def _send(
        self, by_content: Exchange, earlier: Sequence[UnitsFile], task: int, _: list[Any]
    ) -> Iterator[Output]:
        if task < len(earlier):
            units = earlier[task].read()
            loaded: Iterable[Entries] = [structs.make(self.dtype, len(units), **structs.columns(units))]
        else:
            loaded = self.load(task - len(earlier))
        return by_content.send(task, (by_content.by_key(entries["high"], entries) for entries in loaded))


def _number_copies(by_content: Exchange, then: Then, task: int, addresses: list[Address]) -> Iterator[Output]:
    entries = by_content.receive(addresses).entries
    entries = entries.take(
        structs.order_by(*(entries[name] for name in ("high", "low", "portion", "tie", "slot")))
    )
    high, low, portion = entries["high"], entries["low"], entries["portion"]
    entries["copy"] = structs.sum_before(entries["count"], structs.opens_run(high, low, portion))
    yield Result(_duplicates(entries[entries["count"] > 0]))
    yield from then(task, entries)


def _duplicates(entries: Entries) -> Duplicates:
    opens = structs.opens_run(entries["high"], entries["low"])
    shared: collections.Counter[tuple[int, int]] = collections.Counter()
    if (structs.opens_run(entries["portion"]) & ~opens).any():
        from scipy import sparse

        records = sparse.csr_matrix(
            (entries["count"].astype(np.int64), (np.cumsum(opens) - 1, entries["portion"]))
        )
        pairs = (records.T @ records.sign()).todok()
        shared.update({(int(a), int(b)): int(number) for (a, b), number in pairs.items() if a != b})
    return Duplicates(int(entries["count"].sum()) - int(opens.sum()), shared)


def each_copy(entries: Entries) -> Iterator[Entries]:
    """One entry for each copy, a task's worth at a time. An entry with a count of 0 stays as it is."""
    if entries["count"].max(initial=0) <= 1:
        yield entries
        return
    times = np.maximum(entries["count"], 1).astype(np.int64)
    for some in pack(times, exchange.TASK_BYTES // entries.itemsize):
        copies, nth = entries[some].take(owners(times[some])), ranges(0, times[some])
        copies["copy"] += nth
        copies["slot"] += nth
        copies["count"] = np.minimum(copies["count"], 1)
        yield copies
