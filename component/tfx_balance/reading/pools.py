"""The pools of chosen classes as one sequence of rows, read by block."""

import numpy as np

from tfx_balance.arrays import Array, starts
from tfx_balance.artifact import layout
from tfx_balance.artifact.pool_files import StoredPools
from tfx_balance.reading.sources import Sources


class Pools:
    """Rows are numbered class by class, and within a class source by source."""

    def __init__(self, sources: Sources, chosen: Array) -> None:
        self.y, self.sizes = sources.y[chosen], sources.classes.pool_sizes[chosen]
        splits = sources.spans
        paths = [layout.pool_path(s.root, s.name, n) for s in splits for n in range(len(s.split.pools))]
        kept, block_rows, y, record_bytes = (
            np.concatenate(each)
            for each in zip(
                *(
                    (s.split.kept, s.split.block_rows, s.manifest.strata.y, s.split.record_bytes)
                    for s in splits
                ),
                strict=True,
            )
        )
        self._stored = StoredPools(paths, [file for s in splits for file in s.split.pools], kept, block_rows)
        order = np.argsort(y, kind="stable")
        order = order[np.isin(y[order], self.y) & (kept[order] > 0)]
        self._first_row, self._stored_row = starts(kept[order]), starts(kept)[order]
        self._bytes, self._total = record_bytes[order], int(record_bytes[order] @ kept[order])
        self.block_rows = np.maximum.reduceat(block_rows[order], self._stretch(starts(self.sizes)))

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def _stretch(self, rows: Array) -> Array:
        return np.searchsorted(self._first_row, rows, side="right") - 1

    def most_bytes(self, rows: Array) -> Array:
        return self._bytes[self._stretch(rows)]

    def most_bytes_in_all(self) -> int:
        return self._total

    def read(self, rows: Array) -> list[bytes]:
        stored = rows + (self._stored_row - self._first_row)[self._stretch(rows)]
        order = np.argsort(stored)
        return list(self._stored.read(stored[order]).take(np.argsort(order)).to_numpy(zero_copy_only=False))
