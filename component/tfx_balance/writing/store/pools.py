"""The second pass over the input. It sends each record to its row, which is the only time that records are shuffled."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Counts, Indices, owners, ranges, starts
from tfx_balance.artifact import layout, pool_files
from tfx_balance.artifact.pool_files import PoolFile, StoredPools
from tfx_balance.errors import BalanceError, arg
from tfx_balance.records import encoding
from tfx_balance.records.slices import offsets_of
from tfx_balance.storage import files
from tfx_balance.writing import bundles
from tfx_balance.writing.assign import Assignment
from tfx_balance.writing.count.first_pass import Counted
from tfx_balance.writing.cut.places import Places
from tfx_balance.writing.derived import Columns
from tfx_balance.writing.runners import shuffle
from tfx_balance.writing.runners.job import Job, Results, expect
from tfx_balance.writing.runners.shuffle import Routed
from tfx_balance.writing.store.layout import NOT_STORED, PoolLayout

_ROW = np.dtype([("row", "<i8")])


@dataclasses.dataclass(frozen=True)
class RankedRecords:
    """Reads back the records of lowest rank in each stratum of each split: its pool, and then its spare records.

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


class _Written(NamedTuple):
    """A file, and the bytes of its records for each stratum from `first_stratum` on."""

    file: PoolFile
    first_stratum: int
    record_bytes: Counts


def write_pools(job: Job, assigned: Assignment, pool_layout: PoolLayout, root: str) -> Results[RankedRecords]:
    counted, places, scratch = assigned.counted, assigned.cut.places, job.scratch
    first_records = starts(np.array([bundle.records for bundle in counted.bundles]))
    # The splits are read from the pools, and a copy on this disk spares fetching them from a store.
    copy_all = files.is_local(scratch.folder) and not files.is_local(root)
    final = [
        None if pool_layout.is_spare(file) else pool_layout.path(file, root) for file in pool_layout.files
    ]
    copies = [f"pools/{number}" if copy_all or not path else None for number, path in enumerate(final)]

    def route(task: int) -> Iterator[Routed]:
        return _route(counted, task, int(first_records[task]), places, pool_layout)

    def write(task: int, got: Routed) -> _Written:
        low, high = pool_layout.edges[task : task + 2]
        expect("WritePools", len(got.entries), high - low)
        order = np.empty(high - low, np.int64)
        order[got.entries["row"] - low] = np.arange(high - low)
        stratum, block_rows = pool_layout.blocks_of(task)
        data, described = pool_files.encode(got.records, order, block_rows)
        if path := final[task]:
            files.publish(path, data, layout.scratch_folder(root))
        if name := copies[task]:
            scratch.write(name, data)
        block_bytes = np.add.reduceat(np.diff(offsets_of(got.records))[order], starts(block_rows))
        return _Written(
            described, int(stratum[0]), np.bincount(stratum - stratum[0], block_bytes).astype(np.int64)
        )

    written = shuffle.shuffle(
        job, "WritePools", _ROW, len(counted.bundles), route, len(final), write, pool_layout.task_bytes
    )

    def list_files() -> RankedRecords:
        described, record_bytes = written.all(), np.zeros_like(pool_layout.sizes)
        for file, (_, first, sizes) in zip(pool_layout.files, described, strict=True):
            record_bytes[file.section, first : first + len(sizes)] += sizes
        paths = [scratch.path(name) if name else str(path) for name, path in zip(copies, final, strict=True)]
        return RankedRecords(pool_layout, paths, [each.file for each in described], record_bytes)

    return job.once("ListPools", list_files)


def _route(
    counted: Counted, task: int, first: int, places: Places, pool_layout: PoolLayout
) -> Iterator[Routed]:
    """Holds one chunk of the input at a time."""
    bundle, derived = counted.bundles[task], 0
    end = first + bundle.records
    for chunk, source in bundles.BundleReader(counted.sources[task], bundle.checksums):
        records = chunk.records()
        if first + len(records) > end:
            raise bundles.changed(source)
        if counted.deriver and (columns := Columns.of(chunk, counted.deriver)).derived is not None:
            records, derived = encoding.append(records, columns.derived), derived + columns.derived_checksum()
        own, first = places.read(first, first + len(records)), first + len(records)
        rows = pool_layout.rows(own["pool"], own["rank"])
        if len(stored := np.flatnonzero(rows != NOT_STORED)) < len(rows):
            rows, records = rows[stored], records.take(stored)
        yield Routed(pool_layout.file_of(rows), rows.view(_ROW), records)
    if derived != bundle.derived:
        raise BalanceError(
            f"{arg('derive_fn')} gave other values on the second pass over the input than on the first. It must "
            "give the same each time, so it can use no clock, counter or unseeded chance."
        )
