"""What every kind of output has in common: records are routed to tasks, and each task writes one thing."""

import abc
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, ceil_div
from tfx_balance.planning.plan import Plan
from tfx_balance.writing.scratch import Scratch

# What a task holds for a record beside its bytes.
RECORD_OVERHEAD = 64

# A task holds its records a few times over. Every chunk of the input sends a packet to every task, so
# beyond this many tasks, their size and their number both grow with the square root of the job.
_FEW_TASKS = 16
TASK_BYTES = 16 << 20
_LARGEST_TASK_BYTES = 128 << 20


def task_bytes(total_bytes: int) -> int:
    return min(max(math.isqrt(total_bytes * TASK_BYTES // _FEW_TASKS), TASK_BYTES), _LARGEST_TASK_BYTES)


def task_count(total_bytes: int) -> int:
    return int(ceil_div(total_bytes, task_bytes(total_bytes)))


class Placed(NamedTuple):
    """Records of one split, each with its class's position and its rank within the class."""

    records: pa.Array
    position: Array
    rank: Array

    def packet(self, chosen: Array, **columns: Array) -> pa.Table:
        return pa.table({"record": self.records.take(chosen), **columns})


def sorted_records(table: pa.Table) -> Array:
    """A task's records, in order of `row`."""
    return np.asarray(table["record"].to_numpy()[np.argsort(table["row"].to_numpy())])


class Destination(abc.ABC):
    """The tasks that write one kind of output for one split."""

    def __init__(self, plan: Plan, split: int, root: str, scratch: Scratch) -> None:
        self.plan, self.split, self.root, self.scratch = plan, split, root, scratch
        self.name = plan.splits[split]

    @abc.abstractmethod
    def tasks(self) -> list[int]:
        """The numbers of the tasks. Each receives at least one packet."""

    @abc.abstractmethod
    def route(self, placed: Placed) -> Iterator[tuple[int, pa.Table]]:
        """Yields (task, packet) for a chunk of the input."""

    @abc.abstractmethod
    def write(self, task: int, table: pa.Table) -> dict[str, Any]:
        """Does one task with all that was sent to it, and returns what the launching process needs to know."""

    def expect(self, task: int, received: int, planned: int) -> None:
        if received != planned:
            raise RuntimeError(
                f"{type(self).__name__} task {task} of split '{self.name}' received {received:,} records, and "
                f"the plan has {planned:,}. The runner lost data, or the input changed. Run the component again."
            )
