"""Writes this run's ledgers, which say where each unit went, and counts what the records with equal keys show.

A unit's key is its id or its content. For groups, `groups.py` writes the ledger.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices
from tfx_balance.artifact import layout
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.artifact.ledgers import SKETCH, SKETCH_KEYS, UNIT, Ledger, LedgerKind, SketchKind
from tfx_balance.errors import BalanceError
from tfx_balance.planning.settings import Settings
from tfx_balance.storage import files
from tfx_balance.structs import Entries
from tfx_balance.writing.cut.lookup import FROM_LEDGER, Lookup, Partitions, question_dtype
from tfx_balance.writing.cut.units import Rule
from tfx_balance.writing.outcome import Turnover
from tfx_balance.writing.previous import (
    PREVIOUS,
    KeyOf,
    LedgerFile,
    LeftOut,
    Previous,
    id_of,
    left_out_of_units,
)
from tfx_balance.writing.runners import combine
from tfx_balance.writing.runners.job import Job, Results

# In place of a subset, for a unit that no ledger has. One that a ledger has without a subset is NOT_PLACED.
UNKNOWN = -2

# What a question needs, beside its key and its records, to carry an entry of a ledger.
LEDGER_FIELDS = ("subset", "<i2"), ("expected", "<u4")
_BY = ["subset", "split", "combination", "was_known"]
_PLACED = question_dtype(*LEDGER_FIELDS, ("split", "<i2"), ("combination", "<i4"), ("was_known", "?"))


@dataclasses.dataclass(frozen=True)
class LedgerWriter:
    """Writes the files of one ledger into the artifact at `root`."""

    root: str
    name: str
    kind: LedgerKind
    left_out: LeftOut = frozenset()

    def ledger(self, written: list[StoredFile]) -> Ledger:
        return Ledger(self.name, self.kind, sorted(self.left_out), written)

    def write(self, number: int, units: Entries) -> StoredFile:
        """An empty file is described, but not written."""
        if data := units.tobytes():
            files.publish(
                layout.ledger_path(self.root, self.name, number), data, layout.scratch_folder(self.root)
            )
        return StoredFile.of(data)


class Joined(NamedTuple):
    """Questions and the entries of earlier ledgers, by unit.

    Attributes:
        asked, unit: Today's questions in order of key, and the unit of each.
        stored: For each unit, its entry in the ledgers, or its key with the subset `UNKNOWN`.
        records: For each unit, its records today.
    """

    asked: Entries
    unit: Indices
    stored: Entries
    records: Counts

    @classmethod
    def of(cls, entries: Entries) -> "Joined":
        entries = entries.take(structs.order_by(entries["high"], entries["low"]))
        opens, is_old = (
            structs.opens_run(entries["high"], entries["low"]),
            entries["partition"] == FROM_LEDGER,
        )
        unit, keys = opens.cumsum() - 1, entries[opens]
        stored = structs.make(UNIT, len(keys), high=keys["high"], low=keys["low"], subset=UNKNOWN)
        old, old_unit, asked = entries[is_old], unit[is_old], entries[~is_old]
        for name in ("subset", "records", "expected"):
            np.maximum.at(stored[name], old_unit, old[name])
        check_agreement(old["subset"], stored["subset"][old_unit])
        return cls(asked, unit[~is_old], stored, structs.sum_by(unit[~is_old], asked["records"], len(keys)))


def still_expected(units: Entries, settings: Settings) -> Counts:
    """Records that have left stay expected until they come back, or until a run vouches that none ever changes.

    Those that are there are expected next time too, unless they have an id by which a correction would be known.
    """
    missing = np.where(
        (units["records"] < units["expected"]) & (not settings.records_never_change), units["expected"], 0
    )
    return missing if settings.id_key else np.maximum(missing, units["records"])


def check_agreement(subsets: Indices, chosen: Indices) -> None:
    if ((subsets >= 0) & (subsets != chosen)).any():
        raise BalanceError(
            f"The artifacts in {PREVIOUS} put one unit into different splits, so they cannot all hold. "
            f"Give {PREVIOUS} only the latest of them."
        )


@dataclasses.dataclass
class KeySummary:
    """What the records with equal keys show. `Outcome` explains the counts."""

    held_units: int
    new_units: int
    moved_records: int
    duplicates: int
    label_conflicts: int
    shared_records: collections.Counter[tuple[int, int]]
    sketch: list[Entries]
    ledger: list[StoredFile]


@dataclasses.dataclass(frozen=True)
class KeySummaries:
    """The summaries by each kind of key. Their properties are known once the job has run.

    Attributes:
        contents: By content.
        records: By the key of the ledger of records. That is the content too, but for `separate_duplicates`.
        ids: By id.
    """

    contents: Results[KeySummary]
    records: Results[KeySummary]
    ids: Results[KeySummary] | None
    writers: list[tuple[LedgerWriter, Results[KeySummary]]]

    @property
    def ledgers(self) -> list[Ledger]:
        return [writer.ledger(summary.value.ledger) for writer, summary in self.writers]

    @property
    def sketch(self) -> list[Entries]:
        return self.records.value.sketch + (self.ids.value.sketch if self.ids else [])

    def turnover(self, gone: int) -> Turnover:
        summary = (self.ids or self.records).value
        return Turnover("ids" if self.ids else "records", summary.held_units, summary.new_units, gone)


def summarise(
    job: Job, index: Partitions, rule: Rule, settings: Settings, previous: Previous, root: str | None
) -> KeySummaries:
    """Adds the steps that follow the decision. Ledgers are written at `root`, if new splits were cut."""
    writers = []

    def with_ledger(
        name: str, kind: LedgerKind, key_of: KeyOf, left_out: LeftOut = frozenset()
    ) -> Results[KeySummary]:
        writer = LedgerWriter(root, kind, kind, left_out) if root and settings.new_splits else None
        sketch_kind = SketchKind.IDS if kind == "ids" else SketchKind.RECORDS
        summary = _summarise(
            job, name, index, rule, settings, key_of, sketch_kind, writer, previous.ledger(kind, left_out)
        )
        writers.extend([(writer, summary)] if writer else [])
        return summary

    left_out = left_out_of_units(settings)
    records = (
        None if left_out is None else with_ledger("Records", "records", previous.key_by(left_out), left_out)
    )
    contents = records
    if contents is None or settings.separate_duplicates:
        contents = _summarise(
            job, "Contents", index, rule, settings, lambda each: each.content, SketchKind.RECORDS
        )
    ids = with_ledger("Ids", "ids", id_of) if settings.id_key else None
    return KeySummaries(contents, records or contents, ids, writers)


def _summarise(
    job: Job,
    name: str,
    index: Partitions,
    rule: Rule,
    settings: Settings,
    key_of: KeyOf,
    kind: SketchKind,
    ledger: LedgerWriter | None = None,
    earlier: Sequence[LedgerFile] = (),
) -> Results[KeySummary]:
    sketched_below = np.uint64(min(2**64 * SKETCH_KEYS // index.records, 2**64 - 1))
    subsets, is_labelled = rule.subsets, rule.combinations.stratum < len(rule.combinations.strata)
    # Only an id can take content out of the split in which an earlier ledger has it.
    can_move = bool(kind is SketchKind.RECORDS and settings.id_key and earlier)

    def ask(task: int) -> Entries:
        records = index.load(task)
        high, low = key_of(records)
        return structs.make(_PLACED, len(high), high=high, low=low, **{n: getattr(records, n) for n in _BY})

    def join(task: int, entries: Entries) -> KeySummary:
        asked, unit, units, records = Joined.of(entries)
        moved = _moved(asked, unit, units["subset"]) if can_move else 0
        # Only ids can hold equal content in two splits. Later copies of it then join the safer one.
        units["subset"] = subsets.safest(
            np.append(units["subset"], asked["subset"]), np.append(np.arange(len(units)), unit)
        )
        units["records"] = np.minimum(records, 2**32 - 1)
        units["expected"] = still_expected(units, settings)
        held, present = int(structs.opens_run(unit[asked["was_known"]]).sum()), int(np.count_nonzero(records))
        labelled, used = is_labelled[asked["combination"]], asked["split"] >= 0
        low = asked[used & (asked["high"] <= sketched_below)]
        conflicting = structs.differ_in_run(asked["combination"][labelled], structs.opens_run(unit[labelled]))
        sketch = structs.make(SKETCH, len(low), key=low["high"], split=low["split"], kind=kind)
        return KeySummary(
            held_units=held,
            new_units=present - held,
            moved_records=moved,
            duplicates=int(records.sum()) - present,
            label_conflicts=int(asked["records"][labelled][conflicting].sum()),
            shared_records=_shared(unit[used], asked["split"][used], asked["records"][used]),
            sketch=[structs.totals(sketch, ["key", "split", "kind"])],
            ledger=[ledger.write(task, units)] if ledger else [],
        )

    lookup = Lookup(job, name, index, _PLACED, ask, _BY, earlier)
    whole = combine.merged(
        job, f"Sum{name}", lookup.tasks, lookup.gather(join).__getitem__, combine.add_fields
    )

    return job.once(f"Sum{name}", whole)


def _moved(asked: Entries, unit: Indices, earlier_subset: Indices) -> int:
    """The records of the units that have none left in their earlier subset."""
    then, now = earlier_subset[unit], asked["subset"]
    has_stayed = structs.sum_by(unit, then == now, len(earlier_subset)) > 0
    return int(asked["records"][(then >= 0) & (now >= 0) & ~has_stayed[unit]].sum())


def _shared(unit: Indices, split: Indices, records: Counts) -> collections.Counter[tuple[int, int]]:
    if not (mixed := structs.differ_in_run(split, structs.opens_run(unit))).any():
        return collections.Counter()
    from scipy import sparse

    by_split = sparse.csr_matrix((records[mixed].astype(np.int64), (unit[mixed], split[mixed])))
    pairs = (by_split.T @ by_split.sign()).todok()
    return collections.Counter({(int(a), int(b)): int(number) for (a, b), number in pairs.items() if a != b})
