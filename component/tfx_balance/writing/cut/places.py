"""Gives each record its *place*: a pool, and a rank in the random order of that pool.

A pool is one stratum of one split. They are numbered split by split, with the unlabelled records of each last. Every
sample of a pool is its lowest ranks, so the plan can say what becomes of a record from its place alone.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Array, Counts, Floats, Indices, Keys
from tfx_balance.frozen import Purpose
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.plan import Plan
from tfx_balance.planning.splits import NOT_PLACED, Folding
from tfx_balance.planning.time_ranges import NO_TIME, TimeRanges
from tfx_balance.structs import Entries
from tfx_balance.writing.count import Counted
from tfx_balance.writing.cut.bucketing import Column, Index, Spool, entries
from tfx_balance.writing.record_index import Records
from tfx_balance.writing.run import Run
from tfx_balance.writing.scratch import Scratch

# In place of a split: the record's time is in no range, or in that of another split than its unit's.
OUT_OF_RANGE, TIED_ELSEWHERE = -1, -2

# A record that is left out, or that a later version of its id replaced, has no pool.
NO_POOL = -1
PLACE = np.dtype([("rank", "<i8"), ("pool", "<i4"), ("weight", "<f4"), ("fold", "<i2")])

_DIGITS, _DIGIT = 4, 2.0**24


@dataclasses.dataclass(frozen=True)
class Places:
    """The `PLACE` of every record of the input, in scratch files that workers can read. Page p begins at `edges[p]`."""

    scratch: Scratch
    edges: Indices

    def read(self, first: int, end: int) -> Entries:
        edges, size, ranges = self.edges, PLACE.itemsize, []
        for page in range(np.searchsorted(edges, first, side="right") - 1, np.searchsorted(edges, end)):
            low, high = (np.clip([first, end], *edges[page : page + 2]) - edges[page]).tolist()
            ranges.append((f"places/{page}", low * size, (high - low) * size))
        return structs.join(PLACE, self.scratch.read_ranges(ranges))

    def __iter__(self) -> Iterator[Entries]:
        return map(self.read, self.edges[:-1], self.edges[1:])


def rank(
    index: Index, folds: Spool[Array], splits: Spool[Array], run: Run, combinations: Combinations
) -> Places:
    pools_each = len(combinations.strata) + 1

    def pool_of(records: Records, split: Indices) -> Indices:
        pool = split.astype(np.int32) * pools_each + combinations.stratum[records.combination]
        return np.where(split < 0, NO_POOL, pool).astype(np.int32)

    def entries_of(records: Records, split: Indices) -> Entries:
        order = randomness.seed_key(run.settings.seed, Purpose.POOL_ORDER, *records.identity, records.copy)
        return entries((order, records.identity[0]), address=records.address, pool=pool_of(records, split))

    # All records go by in their random order, and each takes the next rank of its pool.
    ranks, taken = (
        Column(index, np.zeros((), np.int64)),
        np.zeros(len(run.folding.splits) * pools_each + 1, np.int64),
    )
    for bucket in index.by_key("RankRecords", map(entries_of, index, splits), ["address"]):
        # The records without a pool line up in one more, at the end.
        pool = bucket.distinct["pool"] % len(taken)
        ranks.put(bucket.distinct["address"], structs.line_up(taken, pool, bucket.counts))

    pages = zip(index, index.input_sizes, index.rows, ranks.drain(), folds, splits, strict=True)
    for page, (records, size, rows, own_rank, fold, split) in enumerate(pages):
        places = structs.make(PLACE, size, pool=NO_POOL, fold=NOT_PLACED)
        places["pool"][rows], places["rank"][rows] = pool_of(records, split), own_rank
        places["fold"][rows], places["weight"][rows] = fold, records.weight
        run.scratch.write(f"places/{page}", places.view(np.uint8))
    return Places(run.scratch, np.cumsum([0, *index.input_sizes]))


class _ExactSums:
    """Sums numbers up to `largest` as a few integer digits. Unlike sums of floats, these are the same in any order."""

    def __init__(self, shape: tuple[int, ...], largest: float) -> None:
        self._units = 2.0 ** np.frexp(largest)[1] / _DIGIT ** np.arange(1, _DIGITS + 1)
        self._shape, self._digits = shape, np.zeros((_DIGITS, np.prod(shape)), np.int64)

    def add(self, cells: Indices, numbers: Floats) -> None:
        """`cells` are flat positions in the table."""
        for digits, unit in zip(self._digits, self._units, strict=True):
            np.add.at(digits, cells, (np.floor(numbers.astype(float) / unit) % _DIGIT).astype(np.int64))

    def table(self) -> Floats:
        return np.asarray((self._digits * self._units[:, None]).sum(axis=0).reshape(self._shape))


@dataclasses.dataclass
class Totals:
    """What the splits hold.

    Attributes:
        records, bytes: By split and combination.
        weights: With `weight_key`, the sums of the weights and of their squares, likewise.
        earliest, latest: By split, the ticks of its first and its last record.
        past_cut: By split, the records whose own time belongs to a later one.
        out_of_range, tied_elsewhere: The records that are left out for their time.
    """

    records: Counts
    bytes: Counts
    earliest: Keys
    latest: Keys
    past_cut: Counts
    weights: tuple[Floats, Floats] | None = None
    out_of_range: int = 0
    tied_elsewhere: int = 0


def add_up(
    index: Index,
    folds: Spool[Array],
    splits: Spool[Array],
    ranges: TimeRanges | None,
    folding: Folding,
    counted: Counted,
) -> Totals:
    shape, largest = (len(folding.splits), len(counted.combinations)), counted.tally.largest_weight
    totals = Totals(
        records=np.zeros(shape, np.int64),
        bytes=np.zeros(shape, np.int64),
        earliest=np.full(shape[0], NO_TIME, np.uint64),
        latest=np.zeros(shape[0], np.uint64),
        past_cut=np.zeros(shape[0], np.int64),
    )
    weights = (_ExactSums(shape, largest), _ExactSums(shape, largest**2)) if largest else None
    for records, fold, split in zip(index, folds, splits, strict=True):
        totals.out_of_range += int(np.count_nonzero(split == OUT_OF_RANGE))
        totals.tied_elsewhere += int(np.count_nonzero(split == TIED_ELSEWHERE))
        used = np.flatnonzero(split >= 0) if (split < 0).any() else slice(None)
        records, fold, split = records.take(used), fold[used], split[used]
        structs.add_pairs(totals.records, split, records.combination, np.ones(len(split), np.int64))
        structs.add_pairs(totals.bytes, split, records.combination, records.size)
        if weights:
            cells = np.ravel_multi_index((split, records.combination), shape)
            weights[0].add(cells, records.weight)
            weights[1].add(cells, np.square(records.weight, dtype=float))
        if counted.clock:
            np.minimum.at(totals.earliest, split, records.ticks)
            np.maximum.at(totals.latest, split, records.ticks)
        if ranges:
            totals.past_cut += structs.sum_by(split, ranges.fold_at(records.ticks) > fold, shape[0])
    totals.weights = weights and (weights[0].table(), weights[1].table())
    return totals


def sum_sampled_weights(places: Places, plan: Plan, largest: float) -> tuple[Floats, Floats]:
    """By split and stratum, the weights of the records in the pools, and of the copies in `Split-*/`."""
    each, left_over = np.divmod(plan.written, np.maximum(plan.available, 1))
    limits = plan.kept, plan.available, left_over
    kept, available, once_more = sums = [_ExactSums(plan.kept.shape, largest) for _ in limits]
    for page in places:
        page = page[page["pool"] != NO_POOL]
        for total, limit in zip(sums, limits, strict=True):
            sampled = page[page["rank"] < limit.ravel()[page["pool"]]]
            total.add(sampled["pool"], sampled["weight"])
    return kept.table(), each * available.table() + once_more.table()
