"""The second pass: routes each record by the plan, and runs the tasks that write the output."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, groups, take_numbers
from tfx_balance.artifact import files, layout, tfrecords
from tfx_balance.errors import BalanceError
from tfx_balance.planning.plan import Numbering, Plan
from tfx_balance.writing import exchange
from tfx_balance.writing.count import CELL_NUMBER
from tfx_balance.writing.destinations import Destination, Placed
from tfx_balance.writing.overlaps import Overlaps
from tfx_balance.writing.pool_files import PoolFiles
from tfx_balance.writing.samples import Samples
from tfx_balance.writing.scratch import Scratch
from tfx_balance.writing.shards import Shards

_OVERLAPS = "overlaps"


@dataclasses.dataclass
class Writer:
    """Workers get only these fields, and load the plan from the scratch folder when they first need it."""

    root: str
    feature_statistics: bool

    def __getstate__(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def _scratch(self) -> Scratch:
        return Scratch(layout.scratch_folder(self.root))

    @functools.cached_property
    def _plan(self) -> Plan:
        return self._scratch.load_fields("plan", Plan)

    @functools.cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self._plan)

    @functools.cached_property
    def _destinations(self) -> list[dict[str, Destination]]:
        kinds = [PoolFiles, Shards, Samples] if self.feature_statistics else [PoolFiles, Shards]
        return [
            {kind.__name__: kind(self._plan, split, self.root, self._scratch) for kind in kinds}  # type: ignore[abstract]
            for split in range(len(self._plan.splits))
        ]

    def hand_over(self, plan: Plan, numberings: list[Numbering], schema: bytes) -> None:
        """For the launching process: leaves what the workers need."""
        scratch = self._scratch
        scratch.save_fields("plan", plan)
        scratch.save("schema", {"proto": np.frombuffer(schema, np.uint8)})
        named = ((f"numbering-{file}", numbering) for file, numbering in enumerate(numberings))
        list(files.in_threads(lambda pair: scratch.save_fields(*pair), named))

    def route_file(self, file: int, path: str, park: bool) -> Iterator[tuple[str, exchange.Parcel]]:
        """Holds one chunk of the file at a time."""
        with self._scratch.noting_refusals():
            yield from exchange.send(file, self._packets(file, path), self._scratch, park)

    def _packets(self, file: int, path: str) -> Iterator[tuple[str, pa.Table]]:
        numbering = self._scratch.load_fields(f"numbering-{file}", Numbering)
        counters = numbering.first.copy()
        changed = BalanceError(f"{path} changed while ClassBalancer read it. Run again once it is finished.")
        with files.gfile.GFile(self._scratch.path(f"cells-{file}"), "rb") as noted:
            for records in tfrecords.read(path):
                cell = np.frombuffer(noted.read(len(records) * CELL_NUMBER.itemsize), CELL_NUMBER)
                if len(cell) != len(records):
                    raise changed
                position, number = (
                    numbering.position[cell],
                    take_numbers(counters, cell, np.ones(len(cell), int)),
                )
                split, rank = self._plan.place(numbering.stratum[cell], position, number)
                for task, packet in self._overlaps.route(records, split):
                    yield f"{_OVERLAPS}_0_{task}", packet
                column = pa.array(records, pa.large_binary())
                for s, members in groups(split):
                    placed = Placed(column.take(members), position[members], rank[members])
                    for kind, destination in self._destinations[s].items():
                        yield from (
                            (f"{kind}_{s}_{task}", packet) for task, packet in destination.route(placed)
                        )
        if (counters != numbering.first + numbering.counts).any():
            raise changed

    def run_task(self, name: str, parcels: Iterable[exchange.Parcel]) -> None:
        """Holds all records of one task."""
        kind, split, task = name.split("_")
        table = exchange.receive(parcels)
        if kind == _OVERLAPS:
            self._scratch.save(name, {"shared": self._overlaps.count(table)})
        else:
            self._scratch.save(name, self._destinations[int(split)][kind].write(int(task), table))

    def results(self, kind: type[Destination], split: int) -> dict[int, dict[str, Any]]:
        """What each task returned. Fails if the runner left one out."""
        destination = self._destinations[split].get(kind.__name__)
        tasks = destination.tasks() if destination else []
        names = (f"{kind.__name__}_{split}_{task}" for task in tasks)
        return dict(zip(tasks, files.in_threads(self._scratch.load, names), strict=True))

    def shared_records(self) -> Array:
        """Entry [a, b] is the number of records in split a that are byte-identical to one in split b."""
        names = [f"{_OVERLAPS}_0_{task}" for task in range(self._overlaps.task_count)]
        # Where nearly all records are alike, a range of fingerprints can stay empty.
        done = [name for name in names if files.gfile.exists(self._scratch.path(name))]
        nothing = np.zeros((len(self._plan.splits),) * 2, np.int64)
        return sum((result["shared"] for result in files.in_threads(self._scratch.load, done)), nothing)
