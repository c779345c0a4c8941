"""Cuts new splits where a unit is all records with equal content or, with `separate_duplicates`, a single record."""

from collections.abc import Iterator

import numpy as np

from tfx_balance import randomness, structs
from tfx_balance.arrays import Array, Counts, Indices, Keys, Mask
from tfx_balance.frozen import Purpose
from tfx_balance.planning import splits, time_ranges
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.splits import NOT_PLACED, Folding, Units
from tfx_balance.planning.time_ranges import NO_TIME, TimedUnits, TimeRanges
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
        columns = {"address": records.address, "combination": records.combination, "held": marks["fold"]}
        if clock:
            columns["ticks"] = given_ranges.only_inside(records.ticks) if given_ranges else records.ticks
        return entries(key_of(records), **columns)

    def random_order(each: Entries) -> Keys:
        return randomness.seed_key(run.settings.seed, Purpose.CUT_ORDER, each["high"], each["low"])

    sizes = np.zeros(len(combinations), np.int64)
    for records in index:
        np.add.at(sizes, records.combination, 1)
    rarity = np.argsort(np.lexsort((combinations.keys, sizes)))

    # Go through the units in their random order, and note what decides about each. For each bucket, `members` has the
    # fold that `previous` holds each unit in, and the address and the unit of each record.
    by_combination, by_time = Spool[Units](index.folder), Spool[TimedUnits](index.folder)
    held_folds, members = Spool[Indices](index.folder), list[Spool[tuple[Indices, Indices]]]()
    placed = np.zeros((len(combinations), len(folding)), np.int64)
    for bucket in index.by_key(
        "CutUnits", map(entries_of, index, held.marks), ["combination", "held"], random_order
    ):
        distinct = bucket.distinct
        unit = structs.opens_run(distinct["high"], distinct["low"]).cumsum(dtype=np.int32) - 1
        # A unit is held as soon as one of its records is.
        held_folds.append(fold := folding.safest(distinct["held"], unit).astype(np.int16))
        members.append(
            index.spool((each["address"].copy(), unit[position]) for each, position in bucket.members)
        )
        if clock:
            by_time.append(_by_earliest(bucket, unit, fold))
        else:
            is_held = fold[unit] != NOT_PLACED
            structs.add_pairs(
                placed, distinct["combination"][is_held], fold[unit[is_held]], bucket.counts[is_held]
            )
            by_combination.append(_by_rarest(bucket, ~is_held, unit, rarity))

    # Decide where each unit goes.
    chosen: Iterator[Indices]
    if clock:
        ranges = given_ranges or time_ranges.at_ratios(by_time, folding, clock.last_tick)
        chosen = (units.folds(ranges, folding) for units in by_time)
    else:
        ranges, targets = None, _targets(combinations, folding, sizes - placed.sum(axis=1), placed)
        of_free = splits.cut_in_tiers(by_combination, folding, targets, placed, combinations.keys)
        chosen = map(_filled_in, held_folds, of_free)

    # Take that back to its records.
    folds = Column(index, np.array(NOT_PLACED, np.int16))
    for fold in chosen:
        for address, unit in members.pop(0):
            folds.put(address, fold[unit])
    return index.spool(folds.drain()), ranges


def _filled_in(fold: Indices, of_free: Indices) -> Indices:
    fold[fold == NOT_PLACED] = of_free
    return fold


def _by_rarest(bucket: Bucket, is_free: Mask, unit: Indices, rarity: Indices) -> Units:
    """The free units of a bucket. One whose copies differ in their label is cut with its rarest combination."""
    unit = structs.opens_run(unit[is_free]).cumsum(dtype=np.int32) - 1
    combination, records = bucket.distinct["combination"][is_free], bucket.counts[is_free]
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


def _by_earliest(bucket: Bucket, unit: Indices, held: Indices) -> TimedUnits:
    """The units of a bucket. Each goes by its earliest time, of those that are in some range."""
    earliest = np.full(len(held), NO_TIME, np.uint64)
    for members, position in bucket.members:
        np.minimum.at(earliest, unit[position], members["ticks"])
    return TimedUnits(earliest, structs.sum_by(unit, bucket.counts, len(held)), held)


def _targets(combinations: Combinations, folding: Folding, free: Counts, placed: Counts) -> Counts:
    """By combination and fold, the records that it should get, with those that it has already."""
    if combinations.label_sets is None:
        targets = folding.targets(free + placed.sum(axis=1), combinations.keys)
        return splits.evened(targets, combinations.keys) if folding.is_k_fold else targets
    # They need SciPy, which takes a while to load.
    from scipy import sparse

    from tfx_balance.planning.label_sets import cut_label_sets

    cut = cut_label_sets(
        combinations.label_sets, free, sparse.csr_matrix(placed), folding.ratios, combinations.keys
    )
    return np.asarray(placed + cut.toarray())
