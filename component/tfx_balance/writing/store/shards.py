"""Renders `Split-<name>/` from the pools: ordinary GZIP TFRecord files, with repeats, and the strata mixed.

A stratum's copies are its pool, over and over. Each shard takes one stretch of them, which it can read in few
requests, and spreads that evenly over its file. So shards have the same mix, and repeats lie a whole pool apart.
"""

import dataclasses
import functools

import numpy as np
import pyarrow as pa

from tfx_balance import randomness
from tfx_balance.arrays import Counts, Floats, Indices, ceil_div, owners, ranges, starts
from tfx_balance.artifact import layout
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.planning.plan import Plan
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.settings import Settings
from tfx_balance.records import decoding, encoding, tfrecords
from tfx_balance.storage import files
from tfx_balance.writing.runners import shuffle
from tfx_balance.writing.runners.job import Progress, Work
from tfx_balance.writing.store.layout import RECORD_OVERHEAD
from tfx_balance.writing.store.pools import RankedRecords

# A shard is dealt at least this many stretches, so that it is mixed.
_LEAST_GRAINS = 256


def stretch(written: Counts, block_rows: Counts, shard: int, shards: int) -> tuple[Counts, Counts]:
    """By stratum, the first copy that a shard takes, and how many.

    The copies are dealt to the shards in turn, to find how many each gets. A stratum with less than a block for
    each shard is dealt by the block, or every shard would read all of it.
    """
    grain = np.where(
        written < shards * block_rows, np.minimum(block_rows, written.sum() // shards // _LEAST_GRAINS + 1), 1
    )
    grains = ceil_div(written, grain)
    first = starts(grains)

    def in_shards_below(limit: int) -> Counts:
        def dealt(cards: Counts) -> Counts:
            return cards // shards * limit + np.minimum(cards % shards, limit)

        return np.minimum((dealt(first + grains) - dealt(first)) * grain, written)

    return in_shards_below(shard), in_shards_below(shard + 1) - in_shards_below(shard)


@dataclasses.dataclass(frozen=True)
class ShardWriter:
    """A task holds the different records of one shard, and its compressed bytes."""

    plan: Plan
    settings: Settings
    root: str

    @functools.cached_property
    def shards(self) -> Counts:
        """By split, how many it has."""
        total_bytes = self.plan.written.astype(float) @ (self.plan.record_bytes + RECORD_OVERHEAD)
        return np.minimum(
            [shuffle.task_count(int(each)) for each in total_bytes], self.plan.written.sum(axis=1)
        )

    def write(self, task: int, ranked: RankedRecords, written_weight: Floats) -> Work[StoredFile]:
        plan, split = self.plan, int(np.searchsorted(np.cumsum(self.shards), task, side="right"))
        shard, shards = task - int(starts(self.shards)[split]), int(self.shards[split])
        first, taken = stretch(plan.written[split], ranked.layout.block_rows[split], shard, shards)
        stratum, nth = owners(taken), ranges(0, taken)
        copy = first[stratum] + nth
        records, index = ranked.gather(split, stratum, copy % plan.available[split][stratum])
        if self.settings.sample_weight_key:
            pool = np.empty(len(records), np.int64)
            pool[index] = split * len(taken) + stratum
            records = self._with_weights(records, pool, written_weight)

        # Each copy gets a random place within its own part of the file.
        noise = randomness.fractions(randomness.seed_key(plan.seed, Purpose.SHARD_ORDER, stratum, copy))
        place = ((nth + noise) / taken[stratum] * 2**32).astype(np.int64)
        # The low bits break ties, so that every sort gives the same order.
        order = np.sort(place << 30 | index) & (2**30 - 1)
        data = tfrecords.compress(records, order)
        files.publish(
            layout.shard_path(self.root, plan.splits[split], shard, shards),
            data,
            layout.scratch_folder(self.root),
        )
        yield Progress(len(order))
        return StoredFile.of(data)

    def _with_weights(
        self, records: pa.LargeBinaryArray, pool: Indices, written_weight: Floats
    ) -> pa.LargeBinaryArray:
        own = np.ones(len(records), np.float32)
        if key := self.settings.weight_key:
            own = decoding.decode_values(records, self.root).values(key)[1].to_numpy().astype(np.float32)
        weights, name = self.plan.sample_weights(pool, own, written_weight), self.settings.sample_weight_key
        if key and key == name:
            return decoding.with_floats(records, key, weights)
        return encoding.append(records, pa.RecordBatch.from_arrays([pa.array(weights)], [name]))
