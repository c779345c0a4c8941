"""Writes `Split-<name>/`: ordinary GZIP TFRecord files, with repeats, and the classes mixed."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance import randomness
from tfx_balance.arrays import Array, ceil_div, groups, owners, ranges, starts
from tfx_balance.artifact import layout, tfrecords
from tfx_balance.writing.destinations import RECORD_OVERHEAD, Destination, Placed, task_count

# Bounds the memory that routing takes when records repeat into many shards.
_ROUTED_AT_ONCE = 1 << 20


class Shards(Destination):
    """All copies are numbered by class, rank and repeat, and dealt to the shards in turn.

    So shards have the same size and the same mix, and a record goes to each shard at most once, together
    with how often it appears there.
    """

    @functools.cached_property
    def _written(self) -> Array:
        return self.plan.written[self.split]

    @functools.cached_property
    def _first_copy(self) -> Array:
        return starts(self._written)

    @functools.cached_property
    def _shards(self) -> int:
        total_bytes = int(self._written @ (self.plan.record_bytes + RECORD_OVERHEAD))
        return min(task_count(total_bytes), int(self._written.sum()))

    def tasks(self) -> list[int]:
        return list(range(self._shards))

    def route(self, placed: Placed) -> Iterator[tuple[int, pa.Table]]:
        pool_size = self.plan.kept[self.split, placed.position]
        kept = np.flatnonzero(placed.rank < pool_size)
        position, rank = placed.position[kept], placed.rank[kept]
        each, odd = np.divmod(self._written[position], pool_size[kept])
        copies = each + (rank < odd)
        first = self._first_copy[position] + rank * each + np.minimum(rank, odd)
        reached = np.minimum(copies, self._shards)
        for _, some in groups(starts(reached) // _ROUTED_AT_ONCE):
            record, nth = np.repeat(some, reached[some]), ranges(0, reached[some])
            copy, times = first[record] + nth, ceil_div(copies[record] - nth, self._shards)
            for task, chosen in groups(copy % self._shards):
                yield task, placed.packet(kept[record[chosen]], copy=copy[chosen], times=times[chosen])

    def write(self, task: int, table: pa.Table) -> dict[str, Any]:
        order = np.argsort(table["copy"].to_numpy())
        copy, times = table["copy"].to_numpy()[order], table["times"].to_numpy()[order]
        self.expect(task, times.sum(), ceil_div(self._written.sum() - task, self._shards))
        # Each repeat of a record gets a random place in its own part of the file, which keeps them apart.
        record, nth = owners(times), ranges(0, times)
        noise = randomness.fractions(randomness.seed_key(self.plan.seed, 2, self.split, copy[record], nth))
        place = ((nth + noise) / times[record] * 2**32).astype(np.int64)
        # Framed in the order in which they lie in memory, which is faster.
        frames = np.array(tfrecords.frame(table["record"].to_numpy().tolist()), dtype=object)[order]
        # The low bits break ties, so that every sort gives the same order.
        data = tfrecords.compress(frames[np.sort(place << 30 | record) & (2**30 - 1)].tolist())
        self.scratch.publish(layout.shard_path(self.root, self.name, task, self._shards), data)
        return {}
