"""What the ways to cut new splits have in common."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Array, Counts, Keys
from tfx_balance.artifact import files, layout
from tfx_balance.artifact.manifest import UNIT, StoredFile
from tfx_balance.planning import times
from tfx_balance.structs import Entries
from tfx_balance.writing.copies import Job, Then
from tfx_balance.writing.runners import Output, Result


class UnitsWritten(NamedTuple):
    """A file that says where units went, how many of them this input has, and how many `previous` had placed."""

    file: StoredFile
    present: int
    held: int


class PastCut(NamedTuple):
    """By portion, the records whose own time belongs to a later one."""

    records: Counts


class Decision(Protocol):
    """Knows the portion of every entry."""

    @property
    def time_cuts(self) -> Keys | None: ...

    def job(self, then: Then) -> Job:
        """The first steps of a job, which pass on each entry of the input with its `portion`."""


@dataclasses.dataclass(frozen=True)
class UnitsFiles:
    root: str

    def write(self, number: int, high: Keys, low: Keys | int, portion: Array) -> StoredFile:
        data = structs.make(UNIT, len(high), high=high, low=low, portion=portion).tobytes()
        files.publish(layout.units_path(self.root, number), data, layout.scratch_folder(self.root))
        return StoredFile.of(data)


def count_past_cut(entries: Entries, time_cuts: Keys | None) -> Iterator[Output]:
    if time_cuts is not None:
        late = entries[times.portion_at(time_cuts, entries["tick"]) > entries["portion"]]
        yield Result(
            PastCut(np.bincount(late["portion"], late["count"], len(time_cuts) + 1).astype(np.int64))
        )
