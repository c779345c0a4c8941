"""Renders `Split-<name>/` from the pools: ordinary GZIP TFRecord files, with repeats, and the strata mixed.

A stratum's copies are its pool, over and over. Each shard takes one stretch of them, which it can read in few
requests, and spreads that evenly over its file. So shards have the same mix, and repeats lie a whole pool apart.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance import randomness
from tfx_balance.arrays import Array, Counts, Floats, Indices, ceil_div, owners, ranges, starts
from tfx_balance.frozen import Purpose
from tfx_balance.planning.plan import Plan
from tfx_balance.records import decoding, encoding, tfrecords
from tfx_balance.writing import shuffle
from tfx_balance.writing.pool_layout import RankedRecords

# A shard is dealt at least this many hands of copies, so that it is mixed.
_LEAST_HANDS = 256


class Shard(NamedTuple):
    """File `number` of the `of` files of a split."""

    split: int
    number: int
    of: int


def counts(plan: Plan) -> list[int]:
    """By split, how many shards it has."""
    total_bytes = plan.written.astype(float) @ (plan.record_bytes + shuffle.RECORD_OVERHEAD)
    records = plan.written.sum(axis=1).tolist()
    return [min(shuffle.task_count(int(size)), most) for size, most in zip(total_bytes, records, strict=True)]


def stretch(written: Counts, block_rows: Counts, shard: int, shards: int) -> tuple[Counts, Counts]:
    """By stratum, the first copy that a shard takes, and how many.

    The copies are dealt to the shards in turn, like cards, to find how many each gets. A stratum with less than a
    block for each shard is dealt a hand of up to a block at a time, or every shard would read all of it.
    """
    hand = np.where(
        written < shards * block_rows, np.minimum(block_rows, written.sum() // shards // _LEAST_HANDS + 1), 1
    )
    hands = ceil_div(written, hand)
    first = starts(hands)

    def in_shards_below(limit: int) -> Counts:
        def dealt(cards: Counts) -> Counts:
            return cards // shards * limit + np.minimum(cards % shards, limit)

        return np.minimum((dealt(first + hands) - dealt(first)) * hand, written)

    return in_shards_below(shard), in_shards_below(shard + 1) - in_shards_below(shard)


@dataclasses.dataclass(frozen=True)
class ShardWriter:
    """A task holds the different records of one shard, and its compressed bytes.

    Attributes:
        written_weight: By split and stratum, the sum of the weights of its copies.
    """

    plan: Plan
    written_weight: Floats
    weight_key: str | None
    sample_weight_key: str | None

    def render(self, which: Shard, ranked: RankedRecords) -> tuple[Array, int]:
        """The bytes of a shard's file, and how many records it has."""
        plan, (split, shard, shards) = self.plan, which
        first, taken = stretch(plan.written[split], ranked.layout.block_rows[split], shard, shards)
        stratum, nth = owners(taken), ranges(0, taken)
        copy = first[stratum] + nth
        records, index = ranked.gather(split, stratum, copy % plan.available[split][stratum])
        if self.sample_weight_key:
            pool = np.empty(len(records), np.int64)
            pool[index] = split * len(taken) + stratum
            records = self._with_weights(records, pool)

        # Each copy gets a random place within its own part of the file.
        noise = randomness.fractions(randomness.seed_key(plan.seed, Purpose.SHARD_ORDER, stratum, copy))
        place = ((nth + noise) / taken[stratum] * 2**32).astype(np.int64)
        # The low bits break ties, so that every sort gives the same order.
        order = np.sort(place << 30 | index) & (2**30 - 1)
        return tfrecords.compress(records, order), len(order)

    def _with_weights(self, records: pa.LargeBinaryArray, pool: Indices) -> pa.LargeBinaryArray:
        own = np.ones(len(records), np.float32)
        if key := self.weight_key:
            own = decoding.decode_values(records, "the pools").values(key)[1].to_numpy().astype(np.float32)
        weights, name = self.plan.sample_weights(pool, own, self.written_weight), self.sample_weight_key
        if key and key == name:
            return decoding.with_floats(records, key, weights)
        return encoding.append(records, pa.RecordBatch.from_arrays([pa.array(weights)], [name]))
