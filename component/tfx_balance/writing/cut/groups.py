"""Cuts new splits where a unit is a group, or checks that given splits keep each group together.

The records are summed up by group and combination first, so a huge group costs no more than a small one. Those sums
are all in memory at once, which is why groups have a limit. `planning/group_cuts.py` has the method.
"""

import itertools

import numpy as np
from scipy import sparse

from tfx_balance import limits, randomness, structs
from tfx_balance.arrays import Array, Indices, Keys
from tfx_balance.artifact.ledgers import Ledger
from tfx_balance.errors import BalanceError, arg
from tfx_balance.frozen import Purpose
from tfx_balance.planning import group_cuts, time_ranges
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.settings import GIVE_A_CUT, Settings
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.planning.time_ranges import TimedUnits, TimeRanges
from tfx_balance.structs import Entries
from tfx_balance.writing.count import Counted
from tfx_balance.writing.cut import history
from tfx_balance.writing.cut.bucketing import Index, Spool
from tfx_balance.writing.cut.history import UNKNOWN, Held, NewLedger
from tfx_balance.writing.outcome import Turnover
from tfx_balance.writing.previous import PREVIOUS, START_ANEW
from tfx_balance.writing.run import Run

# The records of one group and combination. `fixed` is the fold that they must go to, if any, and `alias` another key
# under which a ledger of format 2 may have the group.
_BY = ["group", "combination", "fixed", "alias"]
_PAIR = np.dtype(
    [
        ("group", "<u8"),
        ("combination", "<u4"),
        ("fixed", "<i2"),
        ("alias", "<u8"),
        ("records", "<i8"),
        ("earliest", "<u8"),
    ]
)


def cut_groups(
    index: Index, held: Held, run: Run, counted: Counted, given_ranges: TimeRanges | None
) -> tuple[Spool[Array], TimeRanges | None, tuple[Turnover, NewLedger]]:
    """For each page the fold of each record, the folds' ranges where times decide, and what is known of the groups."""
    settings, previous = run.settings, run.previous
    pairs = _sum_pairs(index, held, run, given_ranges)
    opens = structs.opens_run(pairs["group"])
    today, group = pairs["group"][opens], opens.cumsum() - 1
    records = structs.sum_by(group, pairs["records"], len(today))

    # Two spellings that format 2 put into different splits are one group now, which takes the safer of the two.
    ledger, own = history.merge(today, 0, [file.read() for file in previous.ledger("groups")])
    alias = np.searchsorted(ledger["high"], pairs["alias"]) % len(ledger)
    has_alias = ledger["high"][alias] == pairs["alias"]
    found_in = np.append(ledger["fold"][own], np.where(has_alias, ledger["fold"][alias], UNKNOWN))
    found_for = np.append(np.arange(len(today)), group)
    known = len(np.unique(found_for[found_in != UNKNOWN]))
    fold = before = run.folding.safest(found_in, found_for)
    ranges = given_ranges
    gone = np.count_nonzero(ledger["records"]) - np.count_nonzero(
        ledger["records"][np.union1d(own, alias[has_alias])]
    )
    turnover = Turnover("groups", known, len(today) - known, int(gone))
    previous.check_keys("group_key", settings.group_keys, turnover, counted.source_types)

    if settings.new_splits and counted.clock:
        # A group goes by its earliest time, and may move to an earlier fold together with its ids.
        fold = run.folding.safest(np.append(fold, pairs["fixed"]), found_for)
        units = TimedUnits(np.minimum.reduceat(pairs["earliest"], np.flatnonzero(opens)), records, fold)
        ranges = ranges or time_ranges.at_ratios([units], run.folding, counted.clock.last_tick)
        fold = units.folds(ranges, run.folding)
    else:
        fold, torn = _with_fixed(fold, group, pairs["fixed"])
        if len(torn):
            address = next(
                each.address[at][0] for each in index if (at := each.group == today[torn[0]]).any()
            )
            raise _torn(len(torn), counted.quote(index.row_in_input(address), settings.group_keys), settings)
        if settings.new_splits:
            fold = _stratified(pairs, group, today, fold, run, counted.combinations)

    turnover = turnover._replace(moved=int(records[(before != NOT_PLACED) & (before != fold)].sum()))
    ledger["records"], ledger["fold"][alias[has_alias]] = 0, fold[group[has_alias]]
    ledger["records"][own], ledger["fold"][own] = np.minimum(records, 2**32 - 1), fold
    new_ledger = NewLedger(
        Ledger("groups", "groups", [], [], previous.has_format_2_groups), Spool(None, [ledger])
    )
    folds = index.spool(fold[np.searchsorted(today, each.group)].astype(np.int16) for each in index)
    return folds, ranges, (turnover, new_ledger)


def _sum_pairs(index: Index, held: Held, run: Run, given_ranges: TimeRanges | None) -> Entries:
    def summed(pieces: list[Entries]) -> Entries:
        whole = structs.totals(structs.join(_PAIR, pieces), _BY) if len(pieces) > 1 else pieces[0]
        check_limits(run.settings, whole)
        return whole

    waiting: list[Entries] = []
    for records, marks in zip(index, held.marks, strict=True):
        pairs = structs.make(
            _PAIR, len(records), group=records.group, combination=records.combination, records=1
        )
        pairs["fixed"] = marks["fold"]
        pairs["alias"] = records.format_2_group if run.previous.has_format_2_groups else records.group
        pairs["earliest"] = given_ranges.only_inside(records.ticks) if given_ranges else records.ticks
        waiting.append(structs.totals(pairs, _BY))
        # Pages wait until they outweigh the sums so far, so that those are not sorted again for each.
        if sum(map(len, waiting[1:])) > len(waiting[0]):
            waiting = [summed(waiting)]
    return summed(waiting)


def check_first_records(index: Index, settings: Settings) -> None:
    """A key that names nearly every record passes the limit early on, and is refused before any other work."""
    pages = int(np.searchsorted(np.cumsum(index.input_sizes), limits.MAX_GROUPS * 5 // 4)) + 1
    groups = np.concatenate([records.group for records in itertools.islice(index, pages)])
    groups.sort()
    check_limits(settings, groups.view([("group", groups.dtype)]))


def check_limits(settings: Settings, pairs: Entries) -> None:
    if (
        len(pairs) > limits.MAX_GROUP_CLASS_PAIRS
        or structs.opens_run(pairs["group"]).sum() > limits.MAX_GROUPS
    ):
        raise BalanceError(
            f"{arg('group_key', settings.group_key)} makes more than {limits.MAX_GROUPS:,} groups or "
            f"{limits.MAX_GROUP_CLASS_PAIRS:,} pairs of group and class. If it names single records, pass it as "
            f"{arg('id_key')}, which has no limit. Otherwise hash it into fewer buckets and group by the bucket, "
            "which still keeps each group in one split."
        )


def _with_fixed(fold: Indices, group: Indices, fixed: Indices) -> tuple[Indices, Indices]:
    """A group goes where its records must: into their given split, or where `previous` holds their ids.

    It also returns the groups that cannot, since their records must go different ways.
    """
    fold, is_fixed = fold.copy(), fixed != NOT_PLACED
    joining = is_fixed & (fold[group] == NOT_PLACED)
    fold[group[joining]] = fixed[joining]
    return fold, np.unique(group[is_fixed & (fixed != fold[group])])


def _torn(groups: int, example: str, settings: Settings) -> BalanceError:
    groups_of = f"Groups of {arg('group_key', settings.group_key)} ({groups:,} in all, such as {example})"
    if settings.new_splits:
        return BalanceError(
            f"{groups_of} now have records whose ids {PREVIOUS} holds in another split, so either an id or a group "
            f"would leak. Leave out the records that changed their group, or {START_ANEW}."
        )
    return BalanceError(
        f"{groups_of} are in more than one of the given splits, so a model would be scored on groups that it was "
        f"trained on. Cut new splits with {GIVE_A_CUT}, or leave out {arg('group_key')} to keep them as they are."
    )


def _stratified(
    pairs: Entries, group: Indices, today: Keys, fold: Indices, run: Run, combinations: Combinations
) -> Indices:
    seed, keys = run.settings.seed, combinations.keys
    counts = sparse.csr_matrix(
        (pairs["records"], (group, pairs["combination"])), shape=(len(today), len(keys))
    )
    if combinations.label_sets is not None:
        # Each label counts as a class. One more, which every record has, keeps the sizes of the splits.
        counts = counts @ sparse.hstack([combinations.label_sets, np.ones((len(keys), 1), np.int64)], "csr")
        keys = randomness.seed_key(
            seed, Purpose.COMBINATIONS, np.append(combinations.class_keys, np.uint64(0))
        )
    order = randomness.seed_key(seed, Purpose.CUT_ORDER, today)
    return group_cuts.cut_groups(counts, fold, run.folding, order, keys)
