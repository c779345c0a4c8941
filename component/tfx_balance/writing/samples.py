"""Gathers the samples that TFDV describes, one task for each."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, groups, starts
from tfx_balance.planning.samples import ALL_EXAMPLES, sample_sizes
from tfx_balance.reporting import statistics
from tfx_balance.writing import decoding
from tfx_balance.writing.destinations import Destination, Placed, sorted_records


class Samples(Destination):
    @functools.cached_property
    def _sizes(self) -> tuple[Array, Array]:
        in_all, in_slice = sample_sizes(self.plan)
        return in_all[self.split], in_slice[self.split]

    def tasks(self) -> list[int]:
        return [ALL_EXAMPLES, *np.flatnonzero(self._sizes[1]).tolist()]

    def route(self, placed: Placed) -> Iterator[tuple[int, pa.Table]]:
        in_all, in_slice = self._sizes
        if len(chosen := np.flatnonzero(placed.rank < in_all[placed.position])):
            row = starts(in_all)[placed.position[chosen]] + placed.rank[chosen]
            yield ALL_EXAMPLES, placed.packet(chosen, row=row)
        chosen = np.flatnonzero(placed.rank < in_slice[placed.position])
        for task, members in groups(placed.position[chosen]):
            yield task, placed.packet(chosen[members], row=placed.rank[chosen[members]])

    def write(self, task: int, table: pa.Table) -> dict[str, Any]:
        in_all, in_slice = self._sizes
        self.expect(task, len(table), in_all.sum() if task == ALL_EXAMPLES else in_slice[task])
        batch = decoding.decode(sorted_records(table).tolist(), f"split '{self.name}'")
        schema = self.scratch.load("schema")["proto"].tobytes()
        described = {"natural": statistics.describe(batch, schema)}
        # A pool is the records of lowest rank too. One that is as large as the sample cannot differ from it.
        if task != ALL_EXAMPLES and 0 < (kept := self.plan.kept[self.split, task]) < len(batch):
            described["kept"] = statistics.describe(batch.slice(0, kept), schema)
        return {name: np.frombuffer(data, np.uint8) for name, data in described.items()}
