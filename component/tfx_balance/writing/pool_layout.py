"""Where in which file each rank of each stratum lies, and reading the ranks back from there.

All rows of a run lie end to end, in *sections*. Each split has two. The first is its pools. The second has the
records that are in no pool but that `Split-<name>/` or the statistics need, such as unlabelled ones. Those are stored
like pools, in scratch files.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Counts, Indices, ceil_div, owners, ranges, starts
from tfx_balance.artifact import blocks, layout
from tfx_balance.artifact.blocks import PoolFile, StoredPools
from tfx_balance.planning.plan import Plan
from tfx_balance.writing import shuffle
from tfx_balance.writing.cut.places import NO_POOL

NOT_STORED = -1


class File(NamedTuple):
    section: int
    number: int


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """Section `split` holds the pools of a split, and section `splits + split` its records beyond them.

    Attributes:
        sizes, block_rows: By section and stratum.
        edges: The first row of each file, and then the number of rows.
    """

    splits: list[str]
    sizes: Counts
    block_rows: Counts
    edges: Indices
    task_bytes: int

    @classmethod
    def of(cls, plan: Plan, sampled: Counts) -> "PoolLayout":
        """`sampled` says, by split and stratum, how many of the lowest ranks the statistics want."""
        needed = np.maximum(np.minimum(sampled, plan.natural), np.minimum(plan.written, plan.available))
        sizes = np.concatenate([plan.kept, np.maximum(needed - plan.kept, 0)])
        block_rows = np.array([blocks.choose_block_rows(section, plan.record_bytes) for section in sizes])
        row_bytes = plan.record_bytes + shuffle.RECORD_OVERHEAD
        file_bytes, first_rows = shuffle.task_bytes(int((sizes @ row_bytes).sum())), starts(sizes.ravel())
        edges = [np.array([sizes.sum()])]
        for section, first_row, rows_each in zip(
            sizes, first_rows.reshape(sizes.shape), block_rows, strict=True
        ):
            first_byte, cuts = starts(section * row_bytes), np.arange(0, section @ row_bytes, file_bytes)
            stratum = np.searchsorted(first_byte, cuts, side="right") - 1
            row = (cuts - first_byte[stratum]) // row_bytes[stratum]
            edges.append(first_row[stratum] + row - row % rows_each[stratum])
        return cls(plan.splits, sizes, block_rows, np.unique(np.concatenate(edges)), file_bytes)

    @functools.cached_property
    def first_rows(self) -> Indices:
        """By section and stratum, flat."""
        return starts(self.sizes.ravel())

    @functools.cached_property
    def files(self) -> list[File]:
        section = np.searchsorted(starts(self.sizes.sum(axis=1)), self.edges[:-1], side="right") - 1
        numbers = np.arange(len(section)) - np.searchsorted(section, section)
        return list(map(File, section.tolist(), numbers.tolist()))

    def rows(self, pool: Indices, rank: Counts) -> Indices:
        """The row of each record, or `NOT_STORED`. Pools are numbered split by split."""
        sizes = self.sizes.ravel()
        is_beyond = rank >= sizes[pool]
        stored_in, within = pool + is_beyond * (len(sizes) // 2), rank - is_beyond * sizes[pool]
        return np.where(
            (pool != NO_POOL) & (within < sizes[stored_in]), self.first_rows[stored_in] + within, NOT_STORED
        )

    def blocks_of(self, file: int) -> tuple[Indices, Counts]:
        """The stratum and the rows of each block of a file."""
        low, high = self.edges[file : file + 2]
        first, last = np.searchsorted(self.first_rows, [low, high - 1], side="right") - 1
        pools = np.arange(first, last + 1)
        rows, rows_each = (
            np.diff(np.maximum(self.first_rows[pools], low), append=high),
            self.block_rows.ravel()[pools],
        )
        blocks_each = ceil_div(rows, rows_each)
        owner = owners(blocks_each)
        left = rows[owner] - ranges(0, blocks_each) * rows_each[owner]
        return pools[owner] % self.sizes.shape[1], np.minimum(left, rows_each[owner])

    def path(self, number: int, root: str) -> str | None:
        """Where a file lies in the artifact, or None if its records are in no pool."""
        section, own_number = self.files[number]
        return (
            layout.pool_path(root, self.splits[section], own_number) if section < len(self.splits) else None
        )


@dataclasses.dataclass(frozen=True)
class RankedRecords:
    """Reads back the records of lowest rank in each stratum of each split: its pool, and then those beyond it.

    Attributes:
        record_bytes: By section and stratum, the length of all its records.
    """

    layout: PoolLayout
    paths: list[str]
    files: list[PoolFile]
    record_bytes: Counts

    @functools.cached_property
    def _stored(self) -> StoredPools:
        return StoredPools(self.paths, self.files, self.layout.sizes.ravel(), self.layout.block_rows.ravel())

    def read(self, split: int, counts: Counts) -> pa.LargeBinaryArray:
        """The first `counts[s]` records of each stratum s."""
        counts = np.asarray(counts, np.int64)
        records, index = self.gather(split, owners(counts), ranges(0, counts))
        return records.take(index)

    def gather(self, split: int, stratum: Indices, rank: Counts) -> tuple[pa.LargeBinaryArray, Indices]:
        """The different records among these, and for each that was asked for its index among them."""
        pool = split * self.layout.sizes.shape[1] + stratum
        rows, index = np.unique(self.layout.rows(pool, rank), return_inverse=True)
        return self._stored.read(rows), index
