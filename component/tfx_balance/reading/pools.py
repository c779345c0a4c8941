"""Fetches the blocks that hold given rows, from the pools of chosen strata in all artifacts."""

import dataclasses
import threading

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, pack
from tfx_balance.artifact import layout
from tfx_balance.artifact.blocks import Blocks, Frame, StoredPools
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.storage import files


@dataclasses.dataclass(frozen=True)
class Fetch:
    """Blocks to fetch together, and the rows that are wanted from them.

    Attributes:
        blocks, locations, block_rows: By block, its number, where it lies, and how many rows it has.
        block_of, row_in_block: By wanted row, its block among these, and its number there.
    """

    blocks: Indices
    locations: Array
    block_rows: Counts
    block_of: Indices
    row_in_block: Indices


class PoolReader:
    """Rows are numbered stratum by stratum, and within a stratum artifact by artifact.

    Attributes:
        sizes, record_bytes: By stratum, also for those not chosen, its rows here and their mean length.
    """

    def __init__(self, splits: PooledSplits, chosen: Indices) -> None:
        spans = splits.spans
        kept, block_rows, record_bytes = (
            np.concatenate([getattr(span.split, name) for span in spans]).astype(np.int64)
            for name in ("kept", "block_rows", "record_bytes")
        )
        paths = [
            layout.pool_path(s.root, s.name, number) for s in spans for number in range(len(s.split.pools))
        ]
        self.stored = StoredPools(
            paths, [file for span in spans for file in span.split.pools], kept, block_rows
        )
        self.is_local = all(files.is_local(span.root) for span in spans)

        stratum = np.concatenate(splits.strata_of)
        pools = np.argsort(stratum, kind="stable")
        pools = pools[np.isin(stratum[pools], chosen) & (kept[pools] > 0)]
        self.blocks = Blocks(kept[pools], block_rows[pools])
        self._to_stored = self.stored.blocks.first_block[pools] - self.blocks.first_block

        def by_stratum(amounts: Counts) -> Counts:
            return np.bincount(stratum[pools], amounts, len(splits.population.strata)).astype(np.int64)

        self.sizes = by_stratum(kept[pools])
        self.record_bytes = by_stratum(kept[pools] * (record_bytes[pools] + 1)) // np.maximum(self.sizes, 1)

    def fetches(self, rows: Indices, most_bytes: int) -> list[Fetch]:
        """The blocks of these ascending rows, in fetches of about `most_bytes`."""
        block_of_row, row_in_block = self.blocks.find(rows)
        opens = np.diff(block_of_row, prepend=-1) != 0
        needed, block_of = block_of_row[opens], np.cumsum(opens) - 1
        pool, block_rows = self.blocks.pool_of(needed), self.blocks.rows_of(needed)[1]
        locations = self.stored.locate(needed + self._to_stored[pool])
        fetches = []
        for some in pack(locations["size"], most_bytes):
            low, own = some.start, slice(*np.searchsorted(block_of, [some.start, some.stop]))
            fetches.append(
                Fetch(needed[some], locations[some], block_rows[some], block_of[own] - low, row_in_block[own])
            )
        return fetches


class BlockCache:
    """Keeps blocks of which some rows are still to come, so that an object store sends each about once.

    A block is dropped once as many rows have been taken from it as it has. Blocks that find no room are
    fetched again: pushing out older ones would lose each just before its next use.
    """

    def __init__(self, pools: PoolReader, most_bytes: int) -> None:
        self._pools, self._room, self._lock = pools, most_bytes, threading.Lock()
        self._kept: dict[int, tuple[bytes, int]] = {}
        self._overflowed = False

    def make_room(self, fetches: list[Fetch]) -> None:
        """Drops what these fetches do not need, if room was short. The rest of such a block may never come."""
        if self._overflowed:
            self._overflowed = False
            needed = {block for fetch in fetches for block in fetch.blocks.tolist()}
            for block in self._kept.keys() - needed:
                self._room += len(self._kept.pop(block)[0])

    def prefetch(self, fetches: list[Fetch], loading: list[Fetch], most_bytes: int) -> dict[int, Frame]:
        """Up to `most_bytes` of the blocks of `fetches` that are neither kept nor among those being loaded."""
        numbers, locations = (
            np.concatenate([getattr(fetch, name) for fetch in fetches]) for name in ("blocks", "locations")
        )
        with self._lock:
            known = np.concatenate([np.fromiter(self._kept, np.int64), *(fetch.blocks for fetch in loading)])
        new = np.flatnonzero(~np.isin(numbers, known))
        new = new[locations["size"][new].cumsum() <= most_bytes]
        return dict(zip(numbers[new].tolist(), self._pools.stored.fetch(locations[new]), strict=True))

    def fetch(self, fetch: Fetch, prefetched: dict[int, Frame]) -> list[Frame]:
        """Takes the fetch's frames out of `prefetched`, where they are in it."""
        numbers = fetch.blocks.tolist()
        with self._lock:
            found = {block: self._kept.pop(block) for block in numbers if block in self._kept}
        missing = [block not in found and block not in prefetched for block in numbers]
        fetched = iter(self._pools.stored.fetch(fetch.locations[missing]))
        frames: list[Frame] = []
        counts = zip(numbers, fetch.block_rows.tolist(), np.bincount(fetch.block_of).tolist(), strict=True)
        with self._lock:
            self._room += sum(len(frame) for frame, _ in found.values())
            for block, rows, taken in counts:
                frame, left = found.get(block) or (
                    prefetched.pop(block) if block in prefetched else next(fetched),
                    rows,
                )
                frames.append(frame)
                if left > taken and len(frame) <= self._room:
                    self._kept[block] = frame, left - taken
                    self._room -= len(frame)
                elif left > taken:
                    self._overflowed = True
        return frames
