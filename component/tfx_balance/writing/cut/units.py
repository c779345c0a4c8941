"""Cuts new splits where a unit is all records with equal content or, with `separate_duplicates`, a single record."""

import itertools
from collections.abc import Iterator

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Array, Counts, Indices, Keys
from tfx_balance.frozen import Purpose
from tfx_balance.planning import splits, time_ranges
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.splits import NOT_PLACED, Folding, Units
from tfx_balance.planning.time_ranges import NO_TIME, TimeRanges
from tfx_balance.structs import Entries
from tfx_balance.writing.count import Counted
from tfx_balance.writing.cut.bucketing import Bucket, Column, Index, Spool, entries
from tfx_balance.writing.cut.history import Held
from tfx_balance.writing.previous import id_of, left_out_of_units
from tfx_balance.writing.record_index import Records
from tfx_balance.writing.run import Run


def cut_units(
    index: Index, held: Held, run: Run, counted: Counted, given_ranges: TimeRanges | None
) -> tuple[Spool[Array], TimeRanges | None]:
    """For each page, the fold of each record. Where times decide, also the range of each fold."""
    folding, combinations, clock = run.folding, counted.combinations, counted.clock
    left_out = left_out_of_units(run.settings)
    key_of = id_of if left_out is None else run.previous.key_by(left_out)

    def entries_of(records: Records, marks: Entries) -> Entries:
        columns = {"address": records.address, "combination": records.combination}
        if clock:
            columns["ticks"] = given_ranges.only_inside(records.ticks) if given_ranges else records.ticks
        return entries(key_of(records), **columns, held=marks["fold"], by_id=marks["by_id"])

    def random_order(each: Entries) -> Keys:
        return randomness.seed_key(run.settings.seed, Purpose.CUT_ORDER, each["high"], each["low"])

    sizes = np.zeros(len(combinations), np.int64)
    for records in index:
        np.add.at(sizes, records.combination, 1)
    rarity = np.argsort(np.lexsort((combinations.keys, sizes)))

    # Go through the units in their random order. Those that `previous` holds are settled, and the others are noted.
    folds = Column(index, np.array(NOT_PLACED, np.int16))
    placed = np.zeros((len(combinations), len(folding)), np.int64)
    by_combination, by_time = Spool[Units](index.folder), Spool[tuple[Keys, Counts]](index.folder)
    # For each bucket, the address of each free record and the number of its unit.
    free_records: list[Spool[tuple[Indices, Indices]]] = []
    pages = itertools.starmap(entries_of, zip(index, held.marks, strict=True))
    for bucket in index.by_key("CutUnits", pages, ["combination", "held", "by_id"], random_order):
        fold, free_unit = _held_or_free(bucket.distinct, folding)
        is_held = fold != NOT_PLACED
        structs.add_pairs(
            placed, bucket.distinct["combination"][is_held], fold[is_held], bucket.counts[is_held]
        )
        if clock:
            by_time.append(_earliest(bucket, free_unit))
        else:
            by_combination.append(_by_rarest(bucket, free_unit, rarity))
        free_records.append(index.spool())
        for members, position in bucket.members:
            folds.put(members["address"], fold[position])
            is_free = ~is_held[position]
            free_records[-1].append((members["address"][is_free], free_unit[position[is_free]]))

    # Decide where each free unit goes, and take that back to its records.
    chosen: Iterator[Indices]
    if clock:
        ranges = given_ranges or time_ranges.at_ratios(by_time, folding, placed.sum(axis=0), clock.last_tick)
        chosen = (ranges.fold_at(earliest) for earliest, _ in by_time)
    else:
        ranges, targets = None, _targets(combinations, folding, sizes - placed.sum(axis=1), placed)
        chosen = splits.cut_in_tiers(by_combination, folding, targets, placed, combinations.keys)
    for fold in chosen:
        for address, unit in free_records.pop(0):
            folds.put(address, fold[unit])
    return index.spool(folds.drain()), ranges


def _held_or_free(distinct: Entries, folding: Folding) -> tuple[Indices, Indices]:
    """For each entry, the fold that it is held in or `NOT_PLACED`, and the number of its unit among the free ones.

    A unit is free if `previous` holds none of its records. Otherwise it holds them all, and those without an id of
    their own that it knows go to the safest of the unit's folds.
    """
    opens = structs.opens_run(distinct["high"], distinct["low"])
    unit = opens.cumsum() - 1
    fold = np.where(distinct["by_id"], distinct["held"], folding.safest(distinct["held"], unit)[unit])
    is_free = fold == NOT_PLACED
    return fold, np.where(is_free, (opens & is_free).cumsum(dtype=np.int32) - 1, -1)


def _by_rarest(bucket: Bucket, free_unit: Indices, rarity: Indices) -> Units:
    """The free units of a bucket. One whose copies differ in their label is cut with its rarest combination."""
    is_free = free_unit >= 0
    unit, combination, records = (
        free_unit[is_free],
        bucket.distinct["combination"][is_free],
        bucket.counts[is_free],
    )
    count = unit.max(initial=-1) + 1
    lowest = np.full(count, len(rarity))
    np.minimum.at(lowest, unit, rarity[combination])
    rarest = np.argsort(rarity).astype(np.int32)[lowest]
    is_other = combination != rarest[unit]
    return Units(
        rarest,
        structs.sum_by(unit, records * ~is_other, count),
        splits.tier_of(structs.sum_by(unit, records, count)).astype(np.int8),
        (unit[is_other], combination[is_other], records[is_other]),
    )


def _earliest(bucket: Bucket, free_unit: Indices) -> tuple[Keys, Counts]:
    """The time by which each free unit of a bucket goes, which is its earliest in any range, and its records."""
    is_free, count = free_unit >= 0, free_unit.max(initial=-1) + 1
    # The held units share a last place, which is left out.
    earliest = np.full(count + 1, NO_TIME, np.uint64)
    for members, position in bucket.members:
        np.minimum.at(earliest, free_unit[position], members["ticks"])
    return earliest[:-1], structs.sum_by(free_unit[is_free], bucket.counts[is_free], count)


def _targets(combinations: Combinations, folding: Folding, free: Counts, placed: Counts) -> Counts:
    """By combination and fold, the records that it should get, with those that it has already."""
    if combinations.label_sets is None:
        return folding.targets(free + placed.sum(axis=1), combinations.keys)
    # They need SciPy, which takes a while to load.
    from scipy import sparse

    from tfx_balance.planning.label_sets import cut_label_sets

    cut = cut_label_sets(
        combinations.label_sets, free, sparse.csr_matrix(placed), folding.ratios, combinations.keys
    )
    return np.asarray(placed + cut.toarray())
