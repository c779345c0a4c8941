"""Cuts new splits where a unit is a group, or checks that given splits keep each group together.

The groups are counted apart from the records, so a huge one costs no more than a small one. One task holds a
few numbers for each pair of group and combination, and cuts them all. `planning.groups` has the method.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfx_balance import limits, randomness, structs
from tfx_balance.arrays import Indices, Keys
from tfx_balance.artifact.ledgers import UNIT, Ledger
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning import groups
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.settings import GIVE_A_CUT, Settings
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.planning.times import TimeRanges, TimeSearch
from tfx_balance.structs import Entries
from tfx_balance.writing.count.record_index import RecordIndex
from tfx_balance.writing.cut import ledgers
from tfx_balance.writing.cut.ledgers import UNKNOWN, LedgerWriter
from tfx_balance.writing.cut.lookup import Partitions
from tfx_balance.writing.cut.units import Decision, Rule
from tfx_balance.writing.outcome import Turnover
from tfx_balance.writing.previous import PREVIOUS, START_ANEW, LedgerFile, Previous
from tfx_balance.writing.runners import combine
from tfx_balance.writing.runners.job import Job, Results

# `alias` is another key under which a ledger may have the group. `fixed` is where these records must go, if anywhere.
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


class Summary(NamedTuple):
    """What the report and the manifest say of the groups."""

    turnover: Turnover
    ledgers: list[Ledger]


class _GroupCut(NamedTuple):
    """Today's groups in ascending order, and the subset of each."""

    groups: Keys
    subset: Indices
    ranges: TimeRanges | None
    summary: Summary


def cut_groups(
    job: Job, index: Partitions, rule: Rule, settings: Settings, previous: Previous, root: str | None
) -> tuple[Decision, Results[Summary]]:
    """`root` is the artifact that gets the ledger, if there is one."""

    def pairs_of(task: int) -> Entries:
        records = index.load(task)
        pairs = structs.make(
            _PAIR, len(records), group=records.group, combination=records.combination, records=1
        )
        pairs["fixed"] = records.subset if settings.new_splits else records.split
        pairs["alias"] = records.format_2_group if previous.has_format_2_groups else records.group
        pairs["earliest"] = rule.times_to_cut_by(records)
        return pairs

    pairs = combine.totals(
        job, "CountGroups", index.count, pairs_of, _BY, lambda each: check_limits(settings, each)
    )
    cut = job.once("CutGroups", lambda: _cut(pairs(), rule, settings, previous, root))

    def subset(_: int, records: RecordIndex) -> Indices:
        return np.asarray(cut.value.subset[np.searchsorted(cut.value.groups, records.group)])

    return Decision(subset, lambda: cut.value.ranges), job.once("SumGroups", lambda: cut.value.summary)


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


def _cut(pairs: Entries, rule: Rule, settings: Settings, previous: Previous, root: str | None) -> _GroupCut:
    opens = structs.opens_run(pairs["group"])
    today, group = pairs["group"][opens], opens.cumsum() - 1
    ledger = _with_earlier(today, previous.ledger("groups"))
    own, alias = (np.searchsorted(ledger["high"], keys) % len(ledger) for keys in (today, pairs["alias"]))
    has_alias = ledger["high"][alias] == pairs["alias"]

    # Two spellings that format 2 put into different splits are one group now, which takes the safer of the two.
    by_alias = np.where(has_alias, ledger["subset"][alias], UNKNOWN)
    found = np.append(ledger["subset"][own], by_alias), np.append(np.arange(len(today)), group)
    was_known = structs.sum_by(found[1], found[0] != UNKNOWN, len(today)) > 0
    subset = _with_fixed(rule.subsets.safest(*found), group, pairs["fixed"], settings)

    ranges = rule.given_ranges
    if settings.new_splits and rule.ticks:
        ranges, subset = _by_time(pairs, np.flatnonzero(opens), subset, rule, rule.ticks)
    elif settings.new_splits:
        subset = _by_combination(pairs, group, today, subset, rule)

    ledger["records"][alias[has_alias]] = ledger["records"][own] = 0
    held, gone = int(was_known.sum()), int(np.count_nonzero(ledger["records"]))
    ledger["records"], ledger["subset"][alias[has_alias]] = 0, subset[group[has_alias]]
    ledger["records"][own] = np.minimum(structs.sum_by(group, pairs["records"], len(today)), 2**32 - 1)
    ledger["subset"][own] = subset
    written = [LedgerWriter(root, "groups", "groups").write(0, ledger)] if root else []
    stored = Ledger("groups", "groups", [], written, previous.has_format_2_groups)
    summary = Summary(Turnover("groups", held, len(today) - held, gone), [stored])
    return _GroupCut(today, subset.astype(np.int16), ranges, summary)


def _with_earlier(today: Keys, earlier: list[LedgerFile]) -> Entries:
    """An entry for each group of today and of earlier days, in ascending order."""
    entries = structs.join(
        UNIT, [structs.make(UNIT, len(today), high=today, subset=UNKNOWN), *(f.read() for f in earlier)]
    )
    entries = entries.take(np.argsort(entries["high"], kind="stable"))
    opens = structs.opens_run(entries["high"])
    ledger = entries[opens]
    for name in ("subset", "records"):
        ledger[name] = np.maximum.reduceat(entries[name], np.flatnonzero(opens))
    ledgers.check_agreement(entries["subset"], ledger["subset"][opens.cumsum() - 1])
    return ledger


def _with_fixed(subset: Indices, group: Indices, fixed: Indices, settings: Settings) -> Indices:
    """A group goes where its records must: into their given split, or where `previous` holds their ids."""
    subset, is_fixed = subset.copy(), fixed != NOT_PLACED
    joining = is_fixed & (subset[group] == NOT_PLACED)
    subset[group[joining]] = fixed[joining]
    if not (torn := len(np.unique(group[is_fixed & (fixed != subset[group])]))):
        return subset
    groups_of = f"{torn:,} groups of {arg('group_key', settings.group_key)}"
    if settings.new_splits:
        raise BalanceError(
            f"{groups_of} now have records whose ids {PREVIOUS} holds in another split, so either an id or a group "
            f"would leak. Leave out the records that changed their group, or {START_ANEW}."
        )
    raise BalanceError(
        f"{groups_of} are in more than one of the given splits, so a model would be scored on groups that it was "
        f"trained on. Cut new splits with {GIVE_A_CUT}, or leave out {arg('group_key')} to keep them as they are."
    )


def _by_time(
    pairs: Entries, firsts: Indices, subset: Indices, rule: Rule, ticks: tuple[int, int]
) -> tuple[TimeRanges, Indices]:
    """A group goes by its earliest time."""
    earliest, records = (
        np.minimum.reduceat(pairs["earliest"], firsts),
        np.add.reduceat(pairs["records"], firsts),
    )
    free, ranges = subset == NOT_PLACED, rule.given_ranges
    if ranges is None:
        held = structs.sum_by(subset[~free], records[~free], len(rule.subsets))
        search = TimeSearch.start(rule.subsets, held, int(records[free].sum()), ticks)
        for _ in range(TimeSearch.rounds(rule.subsets, ticks)):
            search = search.narrowed(search.histogram(earliest[free], records[free]))
        ranges = search.ranges
    return ranges, np.where(free, ranges.subset_at(earliest), subset)


def _by_combination(pairs: Entries, group: Indices, today: Keys, subset: Indices, rule: Rule) -> Indices:
    combinations, keys = rule.combinations, rule.combinations.keys
    counts = sparse.csr_matrix(
        (pairs["records"], (group, pairs["combination"])), shape=(len(today), len(combinations))
    )
    if combinations.label_sets is not None:
        # Each label counts as a class. One more, which every record has, keeps the sizes of the splits.
        counts = counts @ sparse.hstack(
            [combinations.label_sets, np.ones((len(combinations), 1), np.int64)], "csr"
        )
        keys = randomness.seed_key(
            rule.seed, Purpose.COMBINATIONS, np.append(combinations.class_keys, np.uint64(0))
        )
    order = randomness.seed_key(rule.seed, Purpose.CUT_ORDER, today)
    return groups.cut_groups(counts, subset, rule.subsets, order, keys)
