"""Writes the pools that the input functions read."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, ceil_div, groups, owners, ranges, starts
from tfx_balance.artifact import blocks, layout, pool_files
from tfx_balance.writing.destinations import RECORD_OVERHEAD, Destination, Placed, sorted_records, task_bytes


class PoolFiles(Destination):
    """The pools lie end to end in order of rank, and each task writes a stretch of whole blocks."""

    @functools.cached_property
    def _sizes(self) -> Array:
        return self.plan.kept[self.split, :-1]

    @functools.cached_property
    def _first_row(self) -> Array:
        return starts(self._sizes)

    @functools.cached_property
    def _block_rows(self) -> Array:
        return blocks.choose_block_rows(self._sizes, self.plan.record_bytes[:-1])

    @functools.cached_property
    def _edges(self) -> Array:
        """The first row of each file, and then the number of rows."""
        row_bytes = self.plan.record_bytes[:-1] + RECORD_OVERHEAD
        first_byte, total = starts(self._sizes * row_bytes), int(self._sizes @ row_bytes)
        cuts = np.arange(0, total, task_bytes(total))
        position = np.searchsorted(first_byte, cuts, side="right") - 1
        rank = (cuts - first_byte[position]) // row_bytes[position]
        return np.union1d(
            self._first_row[position] + rank - rank % self._block_rows[position], self._sizes.sum()
        )

    def tasks(self) -> list[int]:
        return list(range(len(self._edges) - 1))

    def route(self, placed: Placed) -> Iterator[tuple[int, pa.Table]]:
        labelled = placed.position < len(self._sizes)
        kept = np.flatnonzero(labelled & (placed.rank < self.plan.kept[self.split, placed.position]))
        row = self._first_row[placed.position[kept]] + placed.rank[kept]
        for task, chosen in groups(np.searchsorted(self._edges, row, side="right") - 1):
            yield task, placed.packet(kept[chosen], row=row[chosen])

    def write(self, task: int, table: pa.Table) -> dict[str, Any]:
        low, high = self._edges[task : task + 2]
        self.expect(task, len(table), high - low)
        records = sorted_records(table)
        first = np.clip(self._first_row, low, high) - low
        blocks_each = ceil_div(np.diff(first, append=high - low), self._block_rows)
        position = owners(blocks_each)
        edges = first[position] + ranges(0, blocks_each) * self._block_rows[position]
        data, stored = pool_files.encode(
            pa.array(records, pa.large_binary()), np.diff(edges, append=high - low)
        )
        self.scratch.publish(layout.pool_path(self.root, self.name, task), data)
        return {"stored": np.array(dataclasses.astuple(stored)[:5])}
