"""Gives each record its place: a pool, and a rank in the random order of that pool.

A pool here is one stratum of one split. They are numbered split by split, with the unlabelled records of each last.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Array, Counts, Floats, Indices, Keys
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.structs import Entries
from tfx_balance.writing.count.record_index import RecordIndex
from tfx_balance.writing.cut.lookup import Lookup, Partitions, answers, question_dtype, without_keys
from tfx_balance.writing.cut.positions import positions
from tfx_balance.writing.cut.units import Decision, Rule
from tfx_balance.writing.runners import combine
from tfx_balance.writing.runners.job import Job, Results
from tfx_balance.writing.runners.scratch import Scratch

# A record that is left out has no pool. `subset` is its split or, with `fold`, its fold.
NO_POOL = -1
PLACE = np.dtype([("pool", "<i4"), ("rank", "<i8"), ("subset", "<i2"), ("weight", "<f4")])

_RANKED = question_dtype(("pool", "<i4"))
_DIGITS, _DIGIT = 4, 2.0**24


@dataclasses.dataclass(frozen=True)
class Places:
    """The `PLACE` of every record, in the order of the input. Partition p has those from `edges[p]` on."""

    scratch: Scratch
    edges: Indices

    def write(self, partition: int, rows: Indices, own: Entries) -> None:
        """The partition's other rows are those that a later version of their id replaced."""
        places = structs.make(
            PLACE, self.edges[partition + 1] - self.edges[partition], pool=NO_POOL, subset=NOT_PLACED
        )
        places.put(rows, own)
        self.scratch.write(f"places/{partition}", places.tobytes())

    def read(self, first: int, end: int) -> Entries:
        edges, size = self.edges, PLACE.itemsize
        ranges = []
        for partition in range(
            int(np.searchsorted(edges, first, side="right")) - 1, int(np.searchsorted(edges, end))
        ):
            low, high = (np.clip([first, end], *edges[partition : partition + 2]) - edges[partition]).tolist()
            ranges.append((f"places/{partition}", low * size, (high - low) * size))
        return structs.join(PLACE, self.scratch.read_ranges(ranges))


@dataclasses.dataclass(frozen=True)
class FixedPoint:
    """Numbers up to `largest` as a few integer digits. Unlike sums of floats, theirs are the same in any order."""

    largest: float

    @property
    def digits(self) -> int:
        """None are needed where there are no weights."""
        return _DIGITS if self.largest else 0

    @property
    def _units(self) -> Floats:
        return np.asarray(2.0 ** np.frexp(self.largest)[1] / _DIGIT ** np.arange(1, self.digits + 1))

    def encode(self, numbers: Floats) -> Counts:
        return np.asarray(np.floor(numbers[:, None] / self._units) % _DIGIT, np.int64)

    def decode(self, digits: Counts) -> Floats:
        return np.asarray((digits * self._units).sum(axis=-1))


@dataclasses.dataclass
class Totals:
    """By split and combination. Two more rows come last, so that `TIED_ELSEWHERE` and `OUT_OF_RANGE` index them.

    Attributes:
        past_cut: The records whose own time belongs to a later split.
        earliest, latest: Ticks, where there are records.
    """

    records: Counts
    bytes: Counts
    past_cut: Counts
    earliest: Keys
    latest: Keys
    weight: Floats
    squared_weight: Floats


def place(
    job: Job, index: Partitions, rule: Rule, decision: Decision, largest_weight: float, saved: Places
) -> Results[Totals]:
    """Adds the steps that rank the records, save their places, and count them."""
    combinations, pools_each = rule.combinations, len(rule.combinations.strata) + 1
    shape = len(rule.subsets.splits) + 2, len(combinations)
    weights, squares = FixedPoint(largest_weight), FixedPoint(largest_weight**2)
    dtype = np.dtype(
        [
            *((name, "<i8") for name in ("cell", "records", "bytes", "past_cut")),
            *((name, "<u8") for name in ("earliest", "latest")),
            *((name, "<i8", (weights.digits,)) for name in ("weight", "squared_weight")),
        ]
    )

    def pool_of(records: RecordIndex) -> Indices:
        split = records.split.astype(np.int64)
        return np.where(split < 0, NO_POOL, split * pools_each + combinations.stratum[records.combination])

    def ask(task: int) -> Entries:
        records = index.load(task)
        order = randomness.seed_key(rule.seed, Purpose.POOL_ORDER, *records.identity, records.copy)
        return structs.make(_RANKED, len(records), high=order, low=records.identity[0], pool=pool_of(records))

    ranks = _rank(job, index, ask, len(rule.subsets.splits) * pools_each)

    def save(task: int) -> Entries:
        records = index.load(task)
        own = structs.make(
            PLACE, len(records), pool=pool_of(records), rank=ranks[task], subset=records.subset, weight=1
        )
        cell = records.split.astype(np.int64) % shape[0] * shape[1] + records.combination
        totals = structs.make(dtype, len(records), cell=cell, records=1, bytes=records.size)
        if records.weight is not None:
            own["weight"], totals["weight"] = records.weight, weights.encode(records.weight)
            totals["squared_weight"] = squares.encode(np.square(records.weight, dtype=float))
        if records.time is not None:
            totals["earliest"] = totals["latest"] = records.time
        if ranges := decision.ranges():
            totals["past_cut"] = ranges.subset_at(records.time) > records.subset
        saved.write(task, records.row, own)
        return totals

    summed = combine.totals(job, "SavePlaces", index.count, save, ["cell"])

    def finish() -> Totals:
        table = structs.as_table(summed(), "cell", shape)
        counts = {name: table[name] for name in ("records", "bytes", "past_cut", "earliest", "latest")}
        return Totals(
            **counts,
            weight=weights.decode(table["weight"]),
            squared_weight=squares.decode(table["squared_weight"]),
        )

    return job.once("SumPlaces", finish)


def _rank(job: Job, index: Partitions, ask: Callable[[int], Entries], pools: int) -> Results[Array]:
    """Each record's position among those of its pool, in the order of their keys."""
    lookup = Lookup(job, "Ranks", index, _RANKED, ask, ["pool"])

    def in_order(_: int, asked: Entries) -> Entries:
        return without_keys(asked, "pool").take(structs.order_by(asked["high"], asked["low"]))

    ordered = lookup.gather(in_order)

    def sequences(task: int) -> tuple[Indices, Counts]:
        return (asked := ordered[task])["pool"] - NO_POOL, asked["records"]

    ranks = positions(job, "Ranks", lookup.tasks, sequences, min(index.records, lookup.tasks * (pools + 1)))
    return lookup.reply(lambda task: answers(ordered[task], ranks(task)))
