"""The last job, from top to bottom: the pools, and then what is read from them."""

import dataclasses
import functools
from typing import Any

import numpy as np

from tfx_balance.arrays import Counts, Floats, starts
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.artifact.pool_files import PoolFile
from tfx_balance.planning.settings import Settings
from tfx_balance.writing import assign
from tfx_balance.writing.assign import Assignment
from tfx_balance.writing.outcome import SampleTask
from tfx_balance.writing.runners.job import Runner
from tfx_balance.writing.runners.scratch import Scratch
from tfx_balance.writing.store import pools, shards
from tfx_balance.writing.store.layout import PoolLayout


@dataclasses.dataclass(frozen=True)
class Stored:
    """What was written. The lists are by split, but for `sampled`, and the arrays by split and stratum."""

    pool_files: list[list[PoolFile]]
    shards: list[list[StoredFile]]
    block_rows: Counts
    pool_bytes: Counts
    kept_weight: Floats | None
    sampled: list[Any]


def store(
    assigned: Assignment,
    settings: Settings,
    samples: list[SampleTask],
    root: str,
    scratch: Scratch,
    runner: Runner,
) -> Stored:
    plan, wanted = assigned.plan, np.zeros_like(assigned.plan.natural)
    for sample in samples:
        wanted[sample.split] = np.maximum(wanted[sample.split], sample.counts)
    layout, job = PoolLayout.of(plan, wanted), runner.new_job(scratch)

    ranked = pools.write_pools(job, assigned, layout, root)
    weights = assign.sum_weights(job, assigned) if settings.weight_key else None
    writer = shards.ShardWriter(plan, settings, root)
    written = job.step(
        "WriteSplits",
        int(writer.shards.sum()),
        lambda task, _: writer.write(task, ranked.value, weights.value[1] if weights else plan.written),
    )

    def run_sample(task: int) -> list[Any]:
        return [samples[task].function(functools.partial(ranked.value.read, samples[task].split))]

    sampled = job.map("Statistics", len(samples), run_sample)
    runner.run(job)

    splits, shard_files = range(len(plan.splits)), written.all()
    return Stored(
        [
            [f for f, place in zip(ranked.value.files, layout.files, strict=True) if place.section == s]
            for s in splits
        ],
        [
            shard_files[first : first + each]
            for first, each in zip(starts(writer.shards), writer.shards, strict=True)
        ],
        layout.block_rows[splits],
        ranked.value.record_bytes[splits],
        weights.value[0] if weights else None,
        [result for (result,) in sampled.all()],
    )
