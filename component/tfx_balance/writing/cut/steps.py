"""The cut, from top to bottom: from the record index to the split and the rank of every record.

It runs in the launching process, and sees no record's bytes. Every decision follows from the seed and from what the
records hold, so none depends on the order of the input or on the runner. `bucketing.py` keeps its memory fixed, and
`planning/splits.py` says what a unit and a fold are.
"""

import dataclasses
import logging
import os
import pickle
import shutil

import numpy as np

from tfx_balance import limits
from tfx_balance.arrays import Array, Indices, ceil_div, pack
from tfx_balance.errors import BalanceError
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.planning.time_ranges import TimeRanges
from tfx_balance.structs import Entries
from tfx_balance.writing.count import Counted
from tfx_balance.writing.cut import bucketing, copies, history, places, units
from tfx_balance.writing.cut.bucketing import Index, Spool
from tfx_balance.writing.cut.history import Summary
from tfx_balance.writing.cut.places import OUT_OF_RANGE, TIED_ELSEWHERE, Places, Totals
from tfx_balance.writing.record_index import IndexedRecords, Records
from tfx_balance.writing.run import Run

# An index and earlier ledgers of up to this size together are cut in memory.
IN_MEMORY_BYTES = 64 << 20
# At its fullest, the disk holds this many times their size.
_DISK_FACTOR = 4

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Cut:
    """What the cut gives. `ranges` are those of the folds, where times decided."""

    places: Places
    totals: Totals
    summary: Summary
    ranges: TimeRanges | None


def cut(run: Run, counted: Counted) -> Cut:
    settings, clock = run.settings, counted.clock
    _check_plan_size(len(run.folding), len(counted.combinations))
    given_ranges = clock.ranges(settings.split_times) if clock and settings.split_times else None
    if clock and settings.new_splits:
        starts = given_ranges.starts.tolist() if given_ranges else range(len(run.folding))
        run = dataclasses.replace(run, folding=dataclasses.replace(run.folding, starts=starts))

    # 1. Of the records with one id, only the latest stays in the index. Without ids, copies get numbers.
    index = _load_index(run, counted)
    if settings.group_key and counted.records > limits.MAX_GROUPS:
        from tfx_balance.writing.cut.groups import check_first_records

        check_first_records(index, settings)
    index = (
        copies.keep_latest(index, settings, counted)
        if settings.id_key
        else copies.number_copies(index, settings)
    )

    # 2. `previous` holds the records that it knows in their folds, by their ids or by their content.
    held = history.look_up(index, run, counted)

    # 3. The units that are still free are dealt into folds. Given splits stay, and only their groups are checked.
    groups = None
    if settings.group_key:
        # It needs SciPy, which takes a while to load.
        from tfx_balance.writing.cut.groups import cut_groups

        folds, ranges, groups = cut_groups(index, held, run, counted, given_ranges)
    elif settings.new_splits:
        folds, ranges = units.cut_units(index, held, run, counted, given_ranges)
    else:
        folds, ranges = index.spool(marks["fold"] for marks in held.marks), None
    splits = index.spool(_split_of(*page, ranges, run) for page in zip(index, held.marks, folds, strict=True))

    # 4. Records with equal keys are counted for the report, and their folds are noted for the next run.
    summary = history.summarise(index, held, folds, splits, groups, run, counted)

    # 5. Each record gets its rank in the random order of its pool, which decides every sample.
    totals = places.add_up(index, folds, splits, ranges, run.folding, counted)
    return Cut(places.rank(index, folds, splits, run, counted.combinations), totals, summary, ranges)


def _check_plan_size(folds: int, combinations: int) -> None:
    if folds * combinations > limits.MAX_PLAN_ENTRIES:
        raise BalanceError(
            f"{folds:,} splits or folds of {combinations:,} strata or sets of labels make more than "
            f"{limits.MAX_PLAN_ENTRIES:,} counts. Use fewer splits or folds."
        )


def _load_index(run: Run, counted: Counted) -> Index:
    """Joins the files that the workers wrote into pages."""
    index_files = [file for bundle in counted.bundles for file in bundle.index_files]
    pages = [
        index_files[some] for some in pack([file.records for file in index_files], bucketing.PAGE_RECORDS)
    ]
    folder = _folder_for(sum(file.size for file in index_files) + run.previous.ledger_bytes, run)

    def load(name: str) -> Records:
        indexed: IndexedRecords = pickle.loads(run.scratch.read(name))
        combination = counted.combinations.numbers(indexed.combination_key, indexed.label)
        ticks = counted.clock.ticks(indexed.time) if counted.clock else np.zeros((), np.uint64)
        return indexed.for_the_cut(combination, ticks)

    loaded = Spool(folder, (Records.join([load(file.name) for file in page]) for page in pages))
    sizes = [sum(file.records for file in page) for page in pages]
    buckets = ceil_div(max(counted.records, run.previous.largest_ledger), bucketing.PAGE_RECORDS)
    return Index(loaded, sizes, [slice(None)] * len(pages), buckets, folder, run.progress)


def _folder_for(index_bytes: int, run: Run) -> str | None:
    """Where the cut's files go, or None if it needs none."""
    if index_bytes <= IN_MEMORY_BYTES or not (folder := run.scratch.on_disk):
        return None
    os.makedirs(folder, exist_ok=True)
    needed, free = _DISK_FACTOR * index_bytes, shutil.disk_usage(folder).free
    need = f"Cutting the splits needs up to {ceil_div(needed, 10**6):,} MB of disk in {folder}"
    if free < needed:
        raise BalanceError(
            f"{need}, which has {free // 10**6:,} MB free. Free some, or choose another disk: that of the output "
            "is used, or for an output in an object store the one that TMPDIR names."
        )
    _LOG.info(f"{need}.")
    return folder


def _split_of(records: Records, marks: Entries, fold: Indices, ranges: TimeRanges | None, run: Run) -> Array:
    """A record is left out if its unit ties it to one split, and its time belongs to another or to none.

    Only under `split_ratios` does a unit take its later records along, which is how groups are cut by time.
    """
    split, settings = np.array(run.folding.split, np.int16)[fold], run.settings
    if ranges and (settings.split_times or not settings.group_key):
        own = ranges.fold_at(records.ticks)
        split[(own != fold) & (bool(settings.split_times) | (marks["fold"] != NOT_PLACED))] = TIED_ELSEWHERE
        split[own == NOT_PLACED] = OUT_OF_RANGE
    return split
