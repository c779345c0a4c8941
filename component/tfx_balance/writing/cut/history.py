"""What passes from one run to the next: the *ledgers*, which list each unit's key with the fold that it went to.

`look_up` reads those of `previous` before the units are cut, and `summarise` makes this run's afterwards. There is a
ledger for ids and one for records, which knows them by their content. That for groups is made in `groups.py`.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Array, Counts, Indices, Keys
from tfx_balance.artifact.ledgers import SKETCH, SKETCH_KEYS, UNIT, Ledger, LedgerKind, SketchKind
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.structs import Entries
from tfx_balance.writing.count import Counted
from tfx_balance.writing.cut import copies
from tfx_balance.writing.cut.bucketing import Bucket, Column, Index, Spool, entries
from tfx_balance.writing.outcome import Turnover
from tfx_balance.writing.previous import (
    PREVIOUS,
    START_ANEW,
    KeyOf,
    LedgerFile,
    LeftOut,
    id_of,
    left_out_of_units,
)
from tfx_balance.writing.record_index import Records
from tfx_balance.writing.run import Run

# In place of a fold, for a unit that no ledger has. One that a ledger has without a fold is NOT_PLACED.
UNKNOWN = -2

# The fold that `previous` holds a record in or NOT_PLACED, whether it knew the record at all, and whether it had the
# record's id in one fold and its content in another.
MARK = np.dtype([("fold", "<i2"), ("was_known", "?"), ("disagreed", "?")])


class NewLedger(NamedTuple):
    """A ledger that is still to be written: what the manifest will say of it, and the units of each file."""

    described: Ledger
    units: Spool[Entries]


class Held(NamedTuple):
    """What `previous` says of today's records.

    Attributes:
        marks: For each page, a `MARK` for each record. Given splits count as held.
        gone_units: The units of the last run that have no record left.
        carried_on: Ledgers of records by other keys than today's, with the units that have not come back yet.
        forgets: The contents that neither this run nor the last had outnumber all ids, so this run drops them.
    """

    marks: Spool[Entries]
    gone_units: int
    carried_on: list[NewLedger]
    forgets: bool


@dataclasses.dataclass
class _Found:
    """What one ledger shows.

    Attributes:
        folds: For each record, its fold in the ledger, or `UNKNOWN`.
        units: Those of the ledger and of today together.
        gone_units, long_gone: The units that have no record left, of the last run and of those before it.
        gone_records, more_copies: How many fewer records its units have than expected, and how many more.
    """

    folds: Column
    units: int = 0
    gone_units: int = 0
    long_gone: int = 0
    gone_records: int = 0
    more_copies: int = 0


def look_up(index: Index, run: Run, counted: Counted) -> Held:
    """A record is held by its id and by its content, and goes to the safer fold if the two disagree.

    Refuses changes that could move a record unseen.
    """
    settings, previous = run.settings, run.previous
    by_id, by_content, carried_on = [], [], []
    for number, ((kind, left_out), files) in enumerate(previous.files.items()):
        if kind == "ids":
            by_id.append(_find(index, index, id_of, files, settings))
        elif kind == "records":
            pages, absent = iter(index), None
            if left_out in previous.older_left_outs:
                absent = Spool[Entries](index.folder)
                carried_on.append(NewLedger(Ledger(f"older{number}", kind, sorted(left_out), []), absent))
                if settings.separate_duplicates:
                    numbers = copies.by_older_keys(
                        index, previous.older_left_outs.index(left_out), bool(settings.id_key)
                    )
                    pages = map(lambda records, copy: dataclasses.replace(records, copy=copy), index, numbers)
            by_content.append(_find(index, pages, previous.key_by(left_out), files, settings, absent))

    marks, unknown, new_ids = Spool[Entries](index.folder), 0, 0
    for records, *found in zip(index, *(each.folds.drain() for each in (*by_id, *by_content)), strict=True):
        own = structs.make(
            MARK, len(records), fold=NOT_PLACED if settings.new_splits else records.given_split
        )
        if found:
            folds = np.array(found)
            own["was_known"] = (folds != UNKNOWN).any(axis=0)
            if by_id and settings.separate_duplicates:
                # Equal records are different ones here, so the content counts only until a record has had an id.
                folds[1:, folds[0] >= 0] = UNKNOWN
            own["fold"] = run.folding.safest(folds.ravel(), np.tile(np.arange(len(records)), len(folds)))
            own["disagreed"] = ((folds >= 0) & (folds != own["fold"])).any(axis=0)
        unknown += int(np.count_nonzero(~own["was_known"]))
        new_ids += int(np.count_nonzero(found[0] == UNKNOWN)) if by_id else 0
        marks.append(own)

    gone_units = sum(each.gone_units for each in by_id or by_content)
    if by_id:
        previous.check_keys(
            "id_key", [str(settings.id_key)], Turnover("ids", 0, new_ids, gone_units), counted.source_types
        )
    gone, new = (
        sum(each.gone_records for each in by_content),
        unknown + sum(each.more_copies for each in by_content),
    )
    if gone and new:
        change = None if by_id else previous.change_of_form(counted.tally.features, counted.source_types)
        _refuse_corrections(gone, new, change, settings)
    # Under ids, a record whose values change every day would leave another content behind every day.
    forgets = bool(by_id) and sum(each.long_gone for each in by_content) > by_id[0].units
    return Held(marks, gone_units, carried_on, forgets)


def _find(
    index: Index,
    pages: Iterable[Records],
    key_of: KeyOf,
    files: Sequence[LedgerFile],
    settings: Settings,
    absent_units: Spool[Entries] | None = None,
) -> _Found:
    """Looks each record up in one ledger. The ledger's units that today's input lacks are added to `absent_units`."""
    found = _Found(Column(index, np.array(UNKNOWN, np.int16)))
    keys = (entries(key_of(records), address=records.address) for records in pages)
    for bucket, units, unit in _with_ledger(index, index.by_key("LookUp", keys), files):
        for members, position in bucket.members:
            found.folds.put(members["address"], units["fold"][unit][position])
        today, expected = structs.sum_by(unit, bucket.counts, len(units)), units["expected"].astype(np.int64)
        absent = units[today == 0]
        found.units += len(units)
        found.long_gone += int(np.count_nonzero(absent["records"] == 0))
        found.gone_units += int(np.count_nonzero(absent["records"]))
        found.gone_records += int(np.maximum(expected - today, 0).sum())
        found.more_copies += int(np.maximum(today - expected, 0)[expected > 0].sum())
        if absent_units is not None:
            absent["records"] = 0
            absent["expected"] = _still_expected(absent, settings)
            absent_units.append(absent)
    return found


def _refuse_corrections(gone: int, new: int, change_of_form: str | None, settings: Settings) -> None:
    """Without an id or a group, nothing tells a corrected record from one that left and one that came."""
    counts = f"{gone:,} records of earlier runs are gone and {new:,} are new"
    if settings.id_key:
        use_ids = f"run once on the old records as they were, so that each is seen with its {arg('id_key')}"
        once = " for this one run"
    else:
        use_ids, once = (
            f"pass {arg('id_key')}, beginning with data in which the old records are as they were",
            "",
        )
    if change_of_form:
        raise BalanceError(
            f"{counts}, and {change_of_form} since {PREVIOUS}. A record is known by its content, so old records could "
            f"change split. Write them as before, or {START_ANEW}. To allow for such changes, {use_ids}."
        )
    if not settings.records_never_change:
        raise BalanceError(
            f"{counts}. If those are corrected versions of the old ones, they could move from training to "
            f"evaluation. If records only come and go, pass {arg('records_never_change', True)}{once}. If they can be "
            f"corrected, {use_ids}. Or else {START_ANEW}."
        )


def _with_ledger(
    index: Index, buckets: Iterable[Bucket], files: Sequence[LedgerFile]
) -> Iterator[tuple[Bucket, Entries, Indices]]:
    """Yields each bucket of today's keys with what `merge` makes of it and of the same range of a ledger."""
    earlier = index.in_buckets(UNIT, (file.read() for file in files))
    for bucket, pieces in zip(buckets, earlier, strict=True):
        opens = structs.opens_run(bucket.distinct["high"], bucket.distinct["low"])
        units, unit = merge(bucket.distinct["high"][opens], bucket.distinct["low"][opens], list(pieces))
        yield bucket, units, unit[opens.cumsum() - 1]


def merge(high: Keys, low: Keys | int, earlier: Sequence[Entries]) -> tuple[Entries, Indices]:
    """One `UNIT` for each key of today or of `earlier`, in order, and the position among them of each of today's.

    Today's keys must be in order too. Those that `earlier` lacks have the fold `UNKNOWN`.
    """
    today = structs.make(UNIT, len(high), high=high, low=low, fold=UNKNOWN)
    if not any(map(len, earlier)):
        return today, np.arange(len(today))
    both = structs.join(UNIT, [today, *earlier])
    order = structs.order_by(both["high"].copy(), both["low"])
    both = both.take(order)
    opens = structs.opens_run(both["high"], both["low"])
    units, unit = both.compress(opens), opens.cumsum() - 1
    for name in ("fold", "records", "expected"):
        largest = units[name].copy()
        np.maximum.at(largest, unit, both[name].copy())
        units[name] = largest
    if ((both["fold"] >= 0) & (both["fold"] != units["fold"][unit])).any():
        raise BalanceError(
            f"The artifacts in {PREVIOUS} put one unit into different splits, so they cannot all hold. "
            f"Give {PREVIOUS} only the latest of them."
        )
    return units, unit[order < len(today)]


def _still_expected(units: Entries, settings: Settings) -> Counts:
    """How many records of each unit the next run must find, or else suspect that they came back corrected.

    Records that have left stay expected until they come back, or until a run vouches that none ever changes. Those
    that are there are expected next time too, unless they have an id by which a correction would be known.
    """
    has_left = (units["records"] < units["expected"]) & (not settings.records_never_change)
    missing = np.where(has_left, units["expected"], 0)
    return missing if settings.id_key else np.maximum(missing, units["records"])


@dataclasses.dataclass
class KeyCounts:
    """What the records with equal keys show. `Outcome` explains the counts."""

    held_units: int = 0
    new_units: int = 0
    duplicates: int = 0
    label_conflicts: int = 0
    shared_records: collections.Counter[tuple[int, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    sketch: list[Entries] = dataclasses.field(default_factory=list)


class Summary(NamedTuple):
    """What the report and the manifest say of the units.

    Attributes:
        contents: What the records with equal content show.
        turnover: Where new splits were cut, their units.
        sketch: The `SKETCH` entries, by which pooling finds a record in different splits of two artifacts.
    """

    contents: KeyCounts
    turnover: Turnover | None
    ledgers: list[NewLedger]
    sketch: Entries


def summarise(
    index: Index,
    held: Held,
    folds: Spool[Array],
    splits: Spool[Array],
    groups: tuple[Turnover, NewLedger] | None,
    run: Run,
    counted: Counted,
) -> Summary:
    """Goes through the records once for each kind of key that the run has: content, and perhaps ids."""
    settings, previous, ledgers = run.settings, run.previous, list[NewLedger]()

    def count(key_of: KeyOf, kind: LedgerKind | None, left_out: LeftOut = frozenset()) -> KeyCounts:
        """Also makes the ledger of that `kind`, if there is one."""
        placed = (
            entries(
                key_of(records),
                combination=records.combination,
                fold=fold,
                split=split,
                known=marks["was_known"],
            )
            for records, marks, fold, split in zip(index, held.marks, folds, splits, strict=True)
        )
        buckets = index.by_key("CountUnits", placed, ["fold", "split", "combination", "known"])
        earlier = previous.ledger(kind, left_out) if kind else []
        counts, ledger = KeyCounts(), Spool[Entries](index.folder)
        for bucket, units, unit in _with_ledger(index, buckets, earlier):
            _count_units(counts, bucket, unit, counted.combinations)
            counts.sketch.append(_sketch(bucket, sum(index.input_sizes), kind))
            if kind and settings.new_splits:
                ledger.append(_updated(units, bucket, unit, settings, held.forgets and kind == "records"))
        if kind and settings.new_splits:
            ledgers.append(NewLedger(Ledger(kind, kind, sorted(left_out), []), ledger))
        return counts

    left_out = left_out_of_units(settings)
    by_record = None if left_out is None else count(previous.key_by(left_out), "records", left_out)
    # The ledger of records goes by content, unless `separate_duplicates` tells copies apart in it.
    by_content = (
        by_record
        if by_record and not settings.separate_duplicates
        else count(lambda each: each.content, None)
    )
    by_id = count(id_of, "ids") if settings.id_key else None

    if counted.uncompared:
        # Given splits whose columns differ are compared by the others.
        by_content.shared_records = count(lambda each: each.older[-1], None).shared_records

    units = by_id or by_record or by_content
    moved = sum(
        int(np.count_nonzero(marks["disagreed"] | ((marks["fold"] != NOT_PLACED) & (marks["fold"] != fold))))
        for marks, fold in zip(held.marks, folds, strict=True)
    )
    turnover = Turnover(
        "ids" if by_id else "records", units.held_units, units.new_units, held.gone_units, moved
    )
    return Summary(
        by_content,
        (groups[0] if groups else turnover) if settings.new_splits else None,
        [*ledgers, *held.carried_on, *([groups[1]] if groups else [])],
        structs.join(SKETCH, (by_record or by_content).sketch + (by_id.sketch if by_id else [])),
    )


def _updated(units: Entries, bucket: Bucket, unit: Indices, settings: Settings, forgets: bool) -> Entries:
    """The entries of an earlier ledger, with today's folds and counts."""
    records = structs.sum_by(unit, bucket.counts, len(units))
    is_recent = (records > 0) | (units["records"] > 0)
    units["fold"][unit], units["records"] = bucket.distinct["fold"], np.minimum(records, 2**32 - 1)
    units["expected"] = _still_expected(units, settings)
    return units[is_recent | (units["expected"] > 0)] if forgets else units


def _count_units(counts: KeyCounts, bucket: Bucket, unit: Indices, combinations: Combinations) -> None:
    distinct, opens = bucket.distinct, structs.opens_run(unit)
    present, held = int(opens.sum()), int(structs.opens_run(unit[distinct["known"]]).sum())
    counts.held_units += held
    counts.new_units += present - held
    counts.duplicates += int(bucket.counts.sum()) - present

    # Only a unit whose records differ in something can have two labels, or lie in two splits.
    several = np.flatnonzero(~opens | np.append(~opens[1:], False))
    unit, records = unit[several], bucket.counts[several]
    combination, split = distinct["combination"][several], distinct["split"][several]
    labelled = combinations.stratum[combination] < len(combinations.strata)
    conflicting = structs.differ_in_run(combination[labelled], structs.opens_run(unit[labelled]))
    counts.label_conflicts += int(records[labelled][conflicting].sum())
    counts.shared_records += _shared(unit[split >= 0], split[split >= 0], records[split >= 0])


def _sketch(bucket: Bucket, records: int, kind: LedgerKind | None) -> Entries:
    """The keys that are so low that the whole input has about `SKETCH_KEYS` of them, with their splits."""
    highest = np.uint64(min(2**64 * SKETCH_KEYS // records, 2**64 - 1))
    low = bucket.distinct[(bucket.distinct["high"] <= highest) & (bucket.distinct["split"] >= 0)]
    sketch_kind = SketchKind.IDS if kind == "ids" else SketchKind.RECORDS
    sketch = structs.make(SKETCH, len(low), key=low["high"], split=low["split"], kind=sketch_kind)
    return structs.totals(sketch, ["key", "split", "kind"])


def _shared(unit: Indices, split: Indices, records: Counts) -> collections.Counter[tuple[int, int]]:
    if not (mixed := structs.differ_in_run(split, structs.opens_run(unit))).any():
        return collections.Counter()
    from scipy import sparse

    by_split = sparse.csr_matrix((records[mixed], (unit[mixed], split[mixed])))
    pairs = (by_split.T @ by_split.sign()).todok()
    return collections.Counter({(int(a), int(b)): int(number) for (a, b), number in pairs.items() if a != b})
