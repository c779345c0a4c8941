"""The second pass over the input: it sends each record to its row, and writes the pools.

This is the only time that records are shuffled.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices, starts
from tfx_balance.artifact import files, layout, pool_files
from tfx_balance.artifact.pool_files import PoolFile
from tfx_balance.errors import BalanceError
from tfx_balance.records.slices import offsets_of
from tfx_balance.structs import Entries
from tfx_balance.writing import count
from tfx_balance.writing.count import SLOT, Counted, PartChecksum
from tfx_balance.writing.exchange import Address, Exchange, Parcel
from tfx_balance.writing.heads import Heads
from tfx_balance.writing.placing import PLACE, PlaceFiles
from tfx_balance.writing.pool_layout import NOT_STORED, PoolLayout
from tfx_balance.writing.runners import Output, Progress, Result, Runner, Step, expect
from tfx_balance.writing.scratch import Scratch

_ROW = np.dtype([("row", "<i8")])


class _Written(NamedTuple):
    """A file, and the bytes of its records for each stratum from `first_stratum` on."""

    file: PoolFile
    first_stratum: int
    record_bytes: Counts


def write_pools(
    counted: Counted, places: PlaceFiles, pool_layout: PoolLayout, root: str, scratch: Scratch, runner: Runner
) -> tuple[Heads, Counts]:
    """Returns what reads the records back, and by section and stratum their bytes."""
    # `Split-<name>/` is rendered from the pools, and a copy on this disk spares fetching them from a store.
    keep_copy = files.is_local(scratch.folder) and not files.is_local(root)
    pools_root, spare_root = scratch.path("pools") if keep_copy else root, scratch.path("spare")
    paths = [pool_layout.path(file, pools_root, spare_root) for file in pool_layout.files]
    by_row = Exchange(scratch, _ROW, len(paths), pool_layout.task_bytes)
    router = _Router(counted.sources, counted.bundles, counted.first_slots, places, pool_layout, by_row)
    writer = _Writer(pool_layout, by_row, paths, root, keep_copy)
    written = runner.run(
        len(counted.sources), [Step("RouteRecords", router), *by_row.to("WritePools", writer)]
    )
    expect("writing the pools", len(written), len(paths), "files")

    record_bytes = np.zeros_like(pool_layout.sizes)
    for file, (_, first, sizes) in zip(pool_layout.files, written, strict=True):
        record_bytes[file.section, first : first + len(sizes)] += sizes
    return Heads(pool_layout, paths, [each.file for each in written]), record_bytes


@dataclasses.dataclass(frozen=True)
class _Router:
    """Holds one chunk of the input, and a task's worth of records that wait to be sent."""

    sources: list[list[count.Source]]
    bundles: list[count.Bundle]
    first_slots: Indices
    places: PlaceFiles
    layout: PoolLayout
    by_row: Exchange

    def __call__(self, task: int, _: list[Any]) -> Iterator[Output]:
        return self.by_row.send(task, self._parcels(task))

    def _parcels(self, task: int) -> Iterator[Parcel]:
        bundle, first_slot = self.bundles[task], int(self.first_slots[task])
        pieces = (np.frombuffer(files.read(piece.slots), SLOT) for piece in bundle.pieces)
        slots = np.zeros(0, SLOT)
        for (part, _), left, counted_checksum in zip(
            self.sources[task], bundle.records, bundle.checksums, strict=True
        ):
            changed = BalanceError(
                f"{part.name} changed while ClassBalancer read it. Run again once it is finished."
            )
            checksum = PartChecksum()
            for chunk in part.chunks():
                checksum.add(chunk)
                records = chunk.records()
                if (left := left - len(records)) < 0:
                    raise changed
                slots = slots if len(slots) else next(pieces)
                own, slots = slots[: len(records)], slots[len(records) :]
                if len(own) < len(records) or own.max() >= len(records):
                    raise changed
                places = self._places(first_slot, len(records)).take(own)
                first_slot += len(records)
                rows = self.layout.rows(places["line"], places["rank"])
                if len(stored := np.flatnonzero(rows != NOT_STORED)) < len(rows):
                    rows, records = rows[stored], records.take(stored)
                yield Parcel(self.layout.file_of(rows), rows.view(_ROW), records)
            if checksum.value != counted_checksum:
                raise changed

    def _places(self, first: int, slots: int) -> Entries:
        folder, each = self.places
        wanted = []
        for file in range(first // each, (first + slots - 1) // each + 1):
            low, high = max(first - file * each, 0), min(first + slots - file * each, each)
            wanted.append((f"{folder}/{file}", low * PLACE.itemsize, (high - low) * PLACE.itemsize))
        return structs.join(PLACE, files.read_ranges(wanted))


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Holds the records of one file."""

    layout: PoolLayout
    by_row: Exchange
    paths: list[str]
    root: str
    paths_are_copies: bool

    def __call__(self, task: int, addresses: list[Address]) -> Iterator[Output]:
        _, rows, records = self.by_row.receive(addresses)
        assert records is not None
        low, high = self.layout.edges[task : task + 2]
        expect("writing the pools", len(rows), high - low)
        order = np.empty(len(rows), np.int64)
        order[rows["row"] - low] = np.arange(len(rows))
        stratum, block_rows = self.layout.blocks_of(task)
        data, described = pool_files.encode(records, order, block_rows)

        file = self.layout.files[task]
        is_spare = self.layout.is_spare(file.section)
        if is_spare or self.paths_are_copies:
            files.publish(self.paths[task], data, self.by_row.scratch.staging)
        if not is_spare:
            files.publish(self.layout.path(file, self.root, ""), data, layout.scratch_folder(self.root))
        block_bytes = np.add.reduceat(np.diff(offsets_of(records))[order], starts(block_rows))
        yield Result(
            _Written(
                described, int(stratum[0]), np.bincount(stratum - stratum[0], block_bytes).astype(np.int64)
            )
        )
        yield Progress(len(rows))
