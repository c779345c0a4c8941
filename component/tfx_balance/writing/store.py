"""The second pass over the input. It sends each record to its row in the pool files, and the rest is read from those.

This is the only time that records are shuffled. Every method of `StoreJob` may run twice, also both at once, and
gives the same files each time.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, ceil_div, starts
from tfx_balance.artifact import blocks, layout
from tfx_balance.artifact.blocks import PoolFile
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.plan import LABELLED
from tfx_balance.records import encoding
from tfx_balance.records.slices import offsets_of
from tfx_balance.storage import files
from tfx_balance.writing import bundles, shards
from tfx_balance.writing.assign import Assignment
from tfx_balance.writing.count import CountedBundle
from tfx_balance.writing.cut.places import Places
from tfx_balance.writing.derived import Columns, Deriver
from tfx_balance.writing.outcome import SampleTask
from tfx_balance.writing.pool_layout import NOT_STORED, PoolLayout, RankedRecords
from tfx_balance.writing.run import Run
from tfx_balance.writing.scratch import Scratch, expect
from tfx_balance.writing.shards import Shard, ShardWriter
from tfx_balance.writing.shuffle import Packet, Routed, Shuffle


class WrittenFile(NamedTuple):
    """A pool file, and the bytes of its records for each stratum from `first_stratum` on."""

    number: int
    file: PoolFile
    first_stratum: int
    record_bytes: Counts


@dataclasses.dataclass(frozen=True)
class StoreJob:
    """What the workers need to know, and what they do."""

    root: str
    scratch: Scratch
    deriver: Deriver | None
    places: Places
    layout: PoolLayout
    shuffle: Shuffle
    writer: ShardWriter
    shards: list[Shard]
    samples: list[SampleTask]

    def route(self, counted: CountedBundle) -> Iterator[tuple[int, Packet]]:
        """Reads a bundle, and yields its records in packets, each with the number of its pool file or relay."""
        return self.shuffle.send(counted.bundle.number, self._with_rows(counted))

    def _with_rows(self, counted: CountedBundle) -> Iterator[Routed]:
        """Holds one chunk of the input at a time."""
        first, derived = counted.first_record, 0
        for chunk, source in bundles.BundleReader(counted.bundle.sources, counted.checksums):
            made, start = None, first
            if self.deriver:
                columns = Columns.of(chunk, self.deriver)
                made, derived = columns.derived, derived + columns.derived_checksum()
            for records in chunk.records():
                if first + len(records) > counted.first_record + counted.records:
                    raise bundles.changed(source)
                if made is not None:
                    records = encoding.append(records, made.slice(first - start, len(records)))
                places, first = self.places.read(first, first + len(records)), first + len(records)
                rows = self.layout.rows(places["pool"], places["rank"])
                if len(stored := np.flatnonzero(rows != NOT_STORED)) < len(rows):
                    rows, records = rows[stored], records.take(stored)
                yield Routed(rows, records)
        if derived != counted.derived_checksum:
            raise BalanceError(
                f"{arg('derive_fn')} gave other values on the second pass over the input than on the first. It must "
                "give the same each time, so it can use no clock, counter or unseeded chance."
            )

    def write_pool_file(self, received: tuple[int, list[Packet]]) -> Iterator[WrittenFile]:
        """Takes the file's number and all its packets. A record that came twice goes to the same row."""
        number, (rows, records) = received[0], self.shuffle.receive(received[1])
        low, high = self.layout.edges[number : number + 2]
        order = np.full(high - low, -1)
        order[rows - low] = np.arange(len(rows))
        expect("WritePools", np.count_nonzero(order >= 0), high - low, "records")
        stratum, block_rows = self.layout.blocks_of(number)
        data, described = blocks.encode(records, order, block_rows)
        if path := self.layout.path(number, self.root):
            files.publish(path, data, layout.scratch_folder(self.root))
        if self._is_in_scratch(number):
            self.scratch.write(f"pools/{number}", data)
        block_bytes = np.add.reduceat(np.diff(offsets_of(records))[order], starts(block_rows))
        yield WrittenFile(number, described, stratum[0], structs.sum_by(stratum - stratum[0], block_bytes, 0))

    def _is_in_scratch(self, number: int) -> bool:
        """The splits are read from the pools, and a copy on this disk spares fetching them from a store."""
        is_copied = files.is_local(self.scratch.folder) and not files.is_local(self.root)
        return is_copied or not self.layout.path(number, self.root)

    def list_pools(self, written: Iterable[WrittenFile]) -> None:
        """Notes where all ranks lie, for the steps that follow."""
        by_number = {each.number: each for each in written}
        expect("ListPools", len(by_number), len(self.layout.files), "pool files")
        paths, record_bytes = [], np.zeros_like(self.layout.sizes)
        for number, file in enumerate(self.layout.files):
            _, _, first, sizes = by_number[number]
            record_bytes[file.section, first : first + len(sizes)] += sizes
            in_scratch = self.scratch.path(f"pools/{number}")
            paths.append(
                in_scratch if self._is_in_scratch(number) else str(self.layout.path(number, self.root))
            )
        described = [by_number[number].file for number in range(len(paths))]
        self.scratch.save("ranked/0", RankedRecords(self.layout, paths, described, record_bytes))

    @functools.cached_property
    def ranked(self) -> RankedRecords:
        return next(self.scratch.results("ListPools", "ranked", 1))

    def write_shard(self, shard: Shard) -> Iterator[int]:
        """Writes one file of `Split-*/`, and yields how many records it has."""
        data, records = self.writer.render(shard, self.ranked)
        path = layout.shard_path(self.root, self.layout.splits[shard.split], shard.number, shard.of)
        files.publish(path, data, layout.scratch_folder(self.root))
        self.scratch.save(f"shards-{shard.split}/{shard.number}", StoredFile.of(data))
        yield records

    def study_sample(self, number: int) -> Iterator[int]:
        """Does one of the report's tasks, and yields how many records that could read."""
        split, counts, function = self.samples[number]
        self.scratch.save(f"samples/{number}", function(functools.partial(self.ranked.read, split)))
        yield int(counts.sum())


def store(
    run: Run, assigned: Assignment, described: Manifest, samples: list[SampleTask], root: str
) -> tuple[Manifest, list[Any]]:
    """Writes the pools and `Split-*/`. Returns the manifest with their files, and the result of each sample's task."""
    plan, scratch, sampled = assigned.plan, run.scratch, np.zeros_like(assigned.plan.natural)
    for sample in samples:
        sampled[sample.split] = np.maximum(sampled[sample.split], sample.counts)
    pools, counts = PoolLayout.of(plan, sampled), shards.counts(plan)
    job = StoreJob(
        root,
        scratch,
        assigned.counted.deriver,
        assigned.cut.places,
        pools,
        Shuffle.to(pools.edges, scratch, pools.task_bytes, run.runner.shuffles_on_disk),
        ShardWriter(plan, assigned.written_weight, run.settings.weight_key, run.settings.sample_weight_key),
        [Shard(split, number, of) for split, of in enumerate(counts) for number in range(of)],
        samples,
    )
    run.runner.store(job, assigned.counted.bundles)

    splits = {}
    for split, (name, stored) in enumerate(described.splits.items()):
        splits[name] = dataclasses.replace(
            stored,
            pools=[
                file
                for file, where in zip(job.ranked.files, pools.files, strict=True)
                if where.section == split
            ],
            shards=list(scratch.results("WriteSplits", f"shards-{split}", counts[split])),
            block_rows=pools.block_rows[split, LABELLED].tolist(),
            record_bytes=ceil_div(job.ranked.record_bytes[split], np.maximum(plan.kept[split], 1))[
                LABELLED
            ].tolist(),
        )
    return dataclasses.replace(described, splits=splits), list(
        scratch.results("Statistics", "samples", len(samples))
    )
