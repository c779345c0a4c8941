"""The pools of chosen classes as one sequence of rows, read by block."""

import itertools

import numpy as np

from tfx_balance.arrays import Array, groups, starts
from tfx_balance.artifact import files, layout, manifest
from tfx_balance.artifact.blocks import BlockDecoder
from tfx_balance.reading.sources import Sources


class Pools:
    """Rows are numbered class by class, and within a class source by source.

    Attributes:
        y, sizes, block_rows: For each chosen class, its y, its rows, and the rows in its largest block.
    """

    def __init__(self, sources: Sources, chosen: Array) -> None:
        self.y, self.sizes = sources.y[chosen], sources.classes.pool_sizes[chosen]
        self._paths: list[str] = []
        indexes, ys = [], []
        for source in sources.splits:
            y = np.array(source.manifest.y)[source.index["class"]]
            wanted = np.isin(y, self.y)
            index = source.index[wanted]
            index["file"] += len(self._paths)
            indexes.append(index)
            ys.append(y[wanted])
            numbers = range(len(source.split.pool_sizes))
            self._paths += [layout.pool_path(source.root, source.name, number) for number in numbers]
        self._index = np.concatenate(indexes)[np.argsort(np.concatenate(ys), kind="stable")]
        records = self._index["records"].astype(np.int64)
        self._first_row = starts(records)
        self.block_rows = np.maximum.reduceat(records, self._blocks_of(starts(self.sizes)))

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def _blocks_of(self, rows: Array) -> Array:
        return np.searchsorted(self._first_row, rows, side="right") - 1

    def most_bytes(self, rows: Array) -> Array:
        """An upper bound on the length of each of these records."""
        return self._index["longest"][self._blocks_of(rows)].astype(np.int64)

    def most_bytes_in_all(self) -> int:
        return int(self._index["longest"].astype(np.int64) @ self._index["records"])

    def read(self, rows: Array) -> list[bytes]:
        """The records at these ascending rows. Holds one file open, and one block, at a time."""
        block_of_row = self._blocks_of(rows)
        first = np.flatnonzero(np.diff(block_of_row, prepend=-1))
        bounds = [*first.tolist(), len(rows)]
        within = (rows - self._first_row[block_of_row]).tolist()
        entries = self._index[block_of_row[first]]
        offsets, sizes, checksums = (entries[name].tolist() for name in ("offset", "size", "crc32c"))
        decoder = BlockDecoder()
        found: list[list[bytes]] = [[]] * len(entries)
        for number, blocks in groups(entries["file"]):
            with files.gfile.GFile(self._paths[number], "rb") as file:
                for i in blocks.tolist():
                    file.seek(offsets[i])
                    wanted = within[bounds[i] : bounds[i + 1]]
                    records = decoder.records(file.read(sizes[i]), checksums[i], wanted)
                    if records is None:
                        fault = f"fails its checksum at byte {offsets[i]:,}"
                        raise manifest.damaged(self._paths[number], fault)
                    found[i] = records
        return list(itertools.chain.from_iterable(found))
