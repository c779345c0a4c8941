"""Looks each record up in the ledgers of `previous`, and refuses changes that could move one unseen."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Array
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.artifact.ledgers import Ledger
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import Subsets
from tfx_balance.records.values import FeatureProfile
from tfx_balance.structs import Entries
from tfx_balance.writing.count.record_index import RecordIndex
from tfx_balance.writing.cut import copies
from tfx_balance.writing.cut.ledgers import LEDGER_FIELDS, UNKNOWN, Joined, LedgerWriter, still_expected
from tfx_balance.writing.cut.lookup import Lookup, Partitions, answers, question_dtype
from tfx_balance.writing.previous import PREVIOUS, START_ANEW, KeyOf, LedgerFile, LeftOut, Previous, id_of
from tfx_balance.writing.runners import combine
from tfx_balance.writing.runners.job import Job, Results

_ASKED = question_dtype(*LEDGER_FIELDS)


@dataclasses.dataclass
class Changes:
    """How today's input differs from that of earlier runs, by one ledger.

    Attributes:
        gone_units: The units of the last run that have no record left.
        gone_records, more_copies: How many fewer records its units have than expected, and how many more.
        leftover: Files with the ledger's units that are not in today's input, if they were asked for.
    """

    gone_units: int
    gone_records: int
    more_copies: int
    leftover: list[StoredFile]


class _Found(NamedTuple):
    """`subsets` is by partition, with the subset that one ledger has for each record, or `UNKNOWN`."""

    subsets: Results[Array]
    changes: Results[Changes]
    leftover: LedgerWriter | None


@dataclasses.dataclass(frozen=True)
class Holds:
    """What the ledgers of ids and of records say. The last two properties are known once the job has run."""

    by_id: list[_Found]
    by_content: list[_Found]
    subsets: Subsets

    def marks(self, partition: int, records: RecordIndex) -> dict[str, Array]:
        """Columns for the index. An id keeps its split, whatever became of its content."""
        rows = len(records)
        unknown = np.full(rows, UNKNOWN)
        of_id = self.by_id[0].subsets[partition] if self.by_id else unknown
        of_content = np.array([found.subsets[partition] for found in self.by_content] or [unknown])
        subset = self.subsets.safest(of_content.ravel(), np.tile(np.arange(rows), len(of_content)))
        return {
            "subset": np.where(of_id >= 0, of_id, subset).astype(np.int16),
            "held_by_id": of_id >= 0,
            "was_known": (of_id != UNKNOWN) | (of_content != UNKNOWN).any(axis=0),
        }

    @property
    def gone_units(self) -> int:
        return sum(found.changes.value.gone_units for found in self.by_id or self.by_content)

    @property
    def leftovers(self) -> list[Ledger]:
        return [f.leftover.ledger(f.changes.value.leftover) for f in self.by_content if f.leftover]


def look_up(job: Job, index: Partitions, previous: Previous, subsets: Subsets, root: str | None) -> Holds:
    """An older kind of ledger is carried on at `root`, with the units that have not come back yet."""
    by_id, by_content, settings = [], [], previous.settings
    for number, ((kind, left_out), files) in enumerate(previous.files.items()):
        if kind == "ids":
            by_id.append(_look_up(job, "EarlierIds", index, id_of, files, None, settings))
        elif kind == "records":
            leftover = (
                LedgerWriter(root, f"older{number}", kind, left_out)
                if root and left_out in previous.older_left_outs
                else None
            )
            own = (
                _as_before_ids(job, index, left_out, previous)
                if settings.separate_duplicates and settings.id_key
                else index
            )
            by_content.append(
                _look_up(
                    job, f"EarlierRecords{number}", own, previous.key_by(left_out), files, leftover, settings
                )
            )
    return Holds(by_id, by_content, subsets)


def _as_before_ids(job: Job, index: Partitions, left_out: LeftOut, previous: Previous) -> Partitions:
    """Numbers equal records, as a run with `separate_duplicates` and no ids did to tell them apart."""
    older = previous.older_left_outs.index(left_out)

    def without_ids(task: int) -> RecordIndex:
        records = index.load(task)
        return dataclasses.replace(records, identity=records.older[older], version=records.identity[0])

    settings = dataclasses.replace(previous.settings, id_key=None)
    copy = copies.count_ahead(job, "EarlierCopies", dataclasses.replace(index, load=without_ids), settings)
    return dataclasses.replace(
        index, load=lambda task: dataclasses.replace(index.load(task), copy=copy(task))
    )


def _look_up(
    job: Job,
    name: str,
    index: Partitions,
    key_of: KeyOf,
    ledger: list[LedgerFile],
    leftover: LedgerWriter | None,
    settings: Settings,
) -> _Found:
    def ask(task: int) -> Entries:
        high, low = key_of(index.load(task))
        return structs.make(_ASKED, len(high), high=high, low=low)

    def join(task: int, entries: Entries) -> tuple[Entries, Changes]:
        asked, unit, stored, today = Joined.of(entries)
        expected, absent = stored["expected"].astype(np.int64), stored[today == 0]
        gone_units, absent["records"] = int(np.count_nonzero(absent["records"])), 0
        absent["expected"] = still_expected(absent, settings)
        return answers(asked, stored["subset"][unit]), Changes(
            gone_units=gone_units,
            gone_records=int(np.maximum(expected - today, 0).sum()),
            more_copies=int(np.maximum(today - expected, 0)[expected > 0].sum()),
            leftover=[leftover.write(task, absent)] if leftover else [],
        )

    lookup = Lookup(job, name, index, _ASKED, ask, earlier=ledger)
    joined = lookup.gather(join)
    subsets = lookup.reply(lambda task: joined[task][0])
    changes = combine.combine(
        job, f"Count{name}", lookup.tasks, lambda task: joined[task][1], combine.add_fields
    )
    return _Found(subsets, job.once(f"Sum{name}", changes), leftover)


def check_changes(
    job: Job,
    index: Partitions,
    holds: Holds,
    previous: Previous,
    features: Mapping[str, FeatureProfile],
    settings: Settings,
) -> None:
    """Without an id or a group, nothing tells a corrected record from one that left and one that came."""
    if not holds.by_content:
        return
    unknown: Callable[[], int] = combine.combine(
        job, "CountNew", index.count, lambda task: int(np.count_nonzero(~index.load(task).was_known)), sum
    )
    change = previous.change_of_form(features)

    def check() -> None:
        changes = combine.add_fields(found.changes.value for found in holds.by_content)
        if not changes.gone_records or not (new := unknown() + changes.more_copies):
            return
        counts = f"{changes.gone_records:,} records of earlier runs are gone and {new:,} are new"
        use_ids = f"pass {arg('id_key')}, beginning with data in which the old records are as they were"
        if change and not holds.by_id:
            raise BalanceError(
                f"{counts}, and {change} since {PREVIOUS}. A record is known by its content, so old records could "
                f"change split. Write them as before, or {START_ANEW}. To allow for such changes, {use_ids}."
            )
        if not settings.records_never_change:
            raise BalanceError(
                f"{counts}. If those are corrected versions of the old ones, they could move from training to "
                f"evaluation. If records only come and go, pass {arg('records_never_change', True)}. If they can be "
                f"corrected, {use_ids}. Or else {START_ANEW}."
            )

    job.once("CheckChanges", check)
