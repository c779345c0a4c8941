"""Reads back what the second pass stored, by stratum and rank."""

import dataclasses

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Counts, Indices, owners, ranges
from tfx_balance.artifact.pool_files import PoolFile, StoredPools
from tfx_balance.writing.pool_layout import PoolLayout


@dataclasses.dataclass(frozen=True)
class Heads:
    """The records of lowest rank in each stratum of each split: its pool, and then its spare records."""

    layout: PoolLayout
    paths: list[str]
    files: list[PoolFile]

    def read(self, split: int, counts: Counts) -> pa.LargeBinaryArray:
        """The first `counts[s]` records of each stratum s."""
        counts = np.asarray(counts, np.int64)
        records, index = self.gather(split, owners(counts), ranges(0, counts))
        return records.take(index)

    def gather(self, split: int, stratum: Indices, rank: Counts) -> tuple[pa.LargeBinaryArray, Indices]:
        """The different records among these, and for each that was asked for its index among them."""
        layout = self.layout
        rows, index = np.unique(
            layout.rows(split * layout.sizes.shape[1] + stratum, rank), return_inverse=True
        )
        pools = StoredPools(self.paths, self.files, layout.sizes.ravel(), layout.block_rows.ravel())
        return pools.read(rows), index
