"""Renders `Split-<name>/` from the pools: ordinary GZIP TFRecord files, with repeats, and the strata mixed.

A stratum's copies are its pool, over and over. Each shard takes one stretch of them, which it can read in few
requests, and spreads that evenly over its file. So shards have the same mix, and repeats lie a whole pool apart.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Counts, ceil_div, owners, ranges, starts
from tfx_balance.artifact import files, layout
from tfx_balance.artifact.manifest import StoredFile
from tfx_balance.planning.plan import Plan
from tfx_balance.planning.purposes import Purpose
from tfx_balance.records import tfrecords
from tfx_balance.writing import exchange
from tfx_balance.writing.heads import Heads
from tfx_balance.writing.pool_layout import RECORD_OVERHEAD
from tfx_balance.writing.runners import Output, Progress, Result, Runner, Step, expect

# A shard is dealt at least this many stretches, so that it is mixed.
_LEAST_GRAINS = 256


def write_shards(plan: Plan, heads: Heads, root: str, runner: Runner) -> list[list[StoredFile]]:
    """Returns the files of each split."""
    total_bytes = plan.written.astype(float) @ (plan.record_bytes + RECORD_OVERHEAD)
    shards = np.minimum([exchange.task_count(int(each)) for each in total_bytes], plan.written.sum(axis=1))
    writer = _Writer(plan.seed, plan.splits, plan.natural, plan.written, shards, heads, root)
    written = runner.run(int(shards.sum()), [Step("WriteSplits", writer)])
    expect("writing the splits", len(written), int(shards.sum()), "files")
    return [written[first : first + each] for first, each in zip(starts(shards), shards, strict=True)]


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
class _Writer:
    """Holds the different records of one shard, and its compressed bytes."""

    seed: int
    splits: list[str]
    natural: Counts
    written: Counts
    shards: Counts
    heads: Heads
    root: str

    def __call__(self, task: int, _: list[Any]) -> Iterator[Output]:
        split = int(np.searchsorted(np.cumsum(self.shards), task, side="right"))
        shard, shards = task - int(starts(self.shards)[split]), int(self.shards[split])
        first, taken = stretch(self.written[split], self.heads.layout.block_rows[split], shard, shards)
        stratum, nth = owners(taken), ranges(0, taken)
        copy = first[stratum] + nth
        records, index = self.heads.gather(split, stratum, copy % self.natural[split][stratum])

        # Each copy gets a random place within its own part of the file.
        noise = randomness.fractions(randomness.seed_key(self.seed, Purpose.SHARD_ORDER, stratum, copy))
        place = ((nth + noise) / taken[stratum] * 2**32).astype(np.int64)
        # The low bits break ties, so that every sort gives the same order.
        order = np.sort(place << 30 | index) & (2**30 - 1)
        data = tfrecords.compress(tfrecords.frame(records), order)
        path = layout.shard_path(self.root, self.splits[split], shard, shards)
        files.publish(path, data, layout.scratch_folder(self.root))
        yield Result(StoredFile.of(data))
        yield Progress(len(order))
