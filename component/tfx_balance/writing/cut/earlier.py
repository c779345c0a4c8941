"""Looks each record up in the ledgers of `previous`, and refuses changes that could move one unseen."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Array
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.artifact.units import Ledger
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import NOT_PLACED, Subsets
from tfx_balance.records.values import Seen
from tfx_balance.structs import Entries
from tfx_balance.writing.count.record_index import RecordIndex
from tfx_balance.writing.cut.ledgers import UNKNOWN, Joined, LedgerWriter
from tfx_balance.writing.cut.lookup import Answers, Lookup, Partitions, question_dtype
from tfx_balance.writing.previous import PREVIOUS, START_ANEW, KeyOf, LedgerFile, Previous
from tfx_balance.writing.runners import combine
from tfx_balance.writing.runners.job import Job, Results

_ASKED = question_dtype(("subset", "<i2"))


@dataclasses.dataclass
class Changes:
    """How today's input differs from that of the last run, by one ledger.

    Attributes:
        gone_units: The units that have no record left.
        gone_records, more_copies: The records that its units have lost, and those that they have gained.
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
class Earlier:
    """What the ledgers of ids and of records say. The last two properties are known once the job has run."""

    by_id: list[_Found]
    by_content: list[_Found]
    subsets: Subsets

    def mark(self, partition: int, records: RecordIndex) -> RecordIndex:
        """Fills in `subset`, `held_by_id` and `was_known`. An id keeps its split, whatever became of its content."""
        rows = len(records)
        of_id, of_content = (
            np.array([np.full(rows, UNKNOWN), *(found.subsets[partition] for found in ledgers)])
            for ledgers in (self.by_id, self.by_content)
        )
        subset = self.subsets.safest(of_content.ravel(), np.tile(np.arange(rows), len(of_content)))
        held_by_id = of_id[-1] > NOT_PLACED
        return dataclasses.replace(
            records,
            subset=np.where(held_by_id, of_id[-1], subset).astype(np.int16),
            held_by_id=held_by_id,
            was_known=(of_id[-1] != UNKNOWN) | (of_content != UNKNOWN).any(axis=0),
        )

    @property
    def gone_units(self) -> int:
        return sum(found.changes.value.gone_units for found in self.by_id or self.by_content)

    @property
    def leftovers(self) -> list[Ledger]:
        return [f.leftover.ledger(f.changes.value.leftover) for f in self.by_content if f.leftover]


def look_up(job: Job, index: Partitions, previous: Previous, subsets: Subsets, root: str | None) -> Earlier:
    """A ledger whose scheme is not this run's is carried on at `root`, with the units that have not come back yet."""
    by_id, by_content = [], []
    for number, ((kind, scheme), files) in enumerate(previous.files.items()):
        if kind == "ids":
            by_id.append(_look_up(job, "EarlierIds", index, previous.key_by(None), files, None))
        elif kind == "records":
            is_older = root and scheme in previous.older_schemes
            leftover = LedgerWriter(str(root), f"older{number}", kind, scheme) if is_older else None
            by_content.append(
                _look_up(job, f"EarlierRecords{number}", index, previous.key_by(scheme), files, leftover)
            )
    return Earlier(by_id, by_content, subsets)


def _look_up(
    job: Job,
    name: str,
    index: Partitions,
    key_of: KeyOf,
    ledger: list[LedgerFile],
    leftover: LedgerWriter | None,
) -> _Found:
    def ask(task: int) -> Entries:
        high, low = key_of(index.load(task))
        return structs.make(_ASKED, len(high), high=high, low=low)

    def join(task: int, entries: Entries) -> tuple[Answers, Changes]:
        asked, unit, earlier, today = Joined.of(entries)
        last_run, absent = earlier["records"].astype(np.int64), earlier[today == 0]
        absent["records"] = 0
        return Answers(asked, earlier["subset"][unit]), Changes(
            int(np.count_nonzero(last_run[today == 0])),
            int(np.maximum(last_run - today, 0).sum()),
            int(np.maximum(today - last_run, 0)[last_run > 0].sum()),
            [leftover.write(task, absent)] if leftover else [],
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
    earlier: Earlier,
    previous: Previous,
    features: Mapping[str, Seen],
    settings: Settings,
) -> None:
    """Without an id or a group, nothing tells a corrected record from one that left and one that came."""
    if earlier.by_id or not earlier.by_content:
        return
    unknown: Callable[[], int] = combine.combine(
        job, "CountNew", index.count, lambda task: int(np.count_nonzero(~index.load(task).was_known)), sum
    )
    change = previous.change_of_form(features)

    def check() -> None:
        changes = combine.add_fields(found.changes.value for found in earlier.by_content)
        if not changes.gone_records or not (new := unknown() + changes.more_copies):
            return
        counts = f"{changes.gone_records:,} records of the last run are gone and {new:,} are new"
        use_ids = f"pass {arg('id_key')}, beginning with data in which the old records are as they were"
        if change:
            raise BalanceError(
                f"{counts}, and {change} since {PREVIOUS}. A record is known by its content, so old records would "
                f"change split. Write them as before, or {START_ANEW}. To allow for such changes, {use_ids}."
            )
        if not settings.records_never_change:
            raise BalanceError(
                f"{counts}. If those are corrected versions of the old ones, they could move from training to "
                f"evaluation. If records only come and go, pass {arg('records_never_change', True)}. If they can be "
                f"corrected, {use_ids}. Or else {START_ANEW}."
            )

    job.once("CheckChanges", check)
