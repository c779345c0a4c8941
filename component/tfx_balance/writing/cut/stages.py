"""The cut, from top to bottom: from the record index to the split and the rank of every record.

Every decision follows from the seed and from what the records hold, so none depends on the order of the input, on a
retry or on the runner. No task holds a whole class.
"""

import dataclasses
import pickle

import numpy as np

from tfx_balance import limits, structs
from tfx_balance.arrays import Indices, pack
from tfx_balance.artifact.ledgers import SKETCH, Ledger
from tfx_balance.errors import BalanceError
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import Subsets
from tfx_balance.planning.times import TimeRanges
from tfx_balance.structs import Entries
from tfx_balance.writing.count.first_pass import Counted
from tfx_balance.writing.count.record_index import OVERHEAD, RecordIndex
from tfx_balance.writing.cut import copies, holding, ledgers, places, units
from tfx_balance.writing.cut.ledgers import KeySummary
from tfx_balance.writing.cut.lookup import Partitions
from tfx_balance.writing.cut.places import Places, Totals
from tfx_balance.writing.cut.units import Decision, Rule
from tfx_balance.writing.outcome import Turnover
from tfx_balance.writing.previous import Previous, id_of, left_out_of_units
from tfx_balance.writing.runners import shuffle
from tfx_balance.writing.runners.job import Runner
from tfx_balance.writing.runners.scratch import Scratch
from tfx_balance.writing.times import Clock


@dataclasses.dataclass
class Cut:
    """What the cut gives.

    Attributes:
        contents: What the records with equal content show.
        turnover: Where new splits were cut, their units.
        ranges: Where times decided, the range of each split.
    """

    places: Places
    totals: Totals
    contents: KeySummary
    turnover: Turnover | None
    ranges: TimeRanges | None
    clock: Clock | None
    ledgers: list[Ledger]
    sketch: Entries


def cut(
    counted: Counted,
    combinations: Combinations,
    subsets: Subsets,
    settings: Settings,
    previous: Previous,
    root: str | None,
    scratch: Scratch,
    runner: Runner,
) -> Cut:
    """`root` is the artifact that gets the ledgers, if there is one."""
    clock = Clock.of(settings.time_key, counted.tally.times) if settings.time_key else None
    rule = _rule(counted, combinations, subsets, settings, clock)
    index, edges = _partitions(counted, combinations, clock, scratch)
    is_small = index.count <= OVERHEAD and previous.ledger_bytes <= shuffle.TASK_BYTES
    runner = runner.for_small_jobs() if is_small else runner
    job = runner.new_job(scratch)

    # 1. Copies of a record get numbers. Of the records with one id, only the latest stays in the index.
    index = copies.number_copies(job, index, settings)

    # 2. `previous` holds the records that it knows, by their ids or by their content.
    held = holding.look_up(job, index, previous, subsets, root)
    index = index.with_columns(job, "Hold", held.marks) if previous.files else index
    holding.check_changes(job, index, held, previous, counted.tally.features, settings)

    # 3. The units that are still free are cut. Given splits stay, and only their groups are checked.
    groups = None
    if settings.group_key:
        # It needs SciPy, which takes a while to load.
        from tfx_balance.writing.cut.groups import cut_groups

        decision, groups = cut_groups(job, index, rule, settings, previous, root)
    elif settings.new_splits:
        left_out = left_out_of_units(settings)
        decision = units.cut_units(job, index, id_of if left_out is None else previous.key_by(left_out), rule)
    else:
        decision = Decision(lambda _, records: records.split, lambda: None)
    index = index.with_columns(
        job, "Assign", lambda task, records: rule.assign(records, decision.subset(task, records))
    )

    # 4. Records with equal keys meet again, for this run's ledgers and for the report.
    summaries = ledgers.summarise(job, index, rule, settings, previous, root)

    # 5. Each record gets its rank in its pool, and the places are left in the order of the input.
    saved = Places(scratch, edges)
    totals = places.place(job, index, rule, decision, counted.tally.largest_weight, saved)
    ranges = job.once("ListRanges", lambda: [decision.ranges()])

    runner.run(job)
    turnover = groups.value.turnover if groups else summaries.turnover(held.gone_units)
    written = [*summaries.ledgers, *held.leftovers, *(groups.value.ledgers if groups else ())]
    return Cut(
        saved,
        totals.value,
        summaries.contents.value,
        turnover if settings.new_splits else None,
        ranges.value[0],
        clock,
        [ledger for ledger in written if any(file.size for file in ledger.files)],
        structs.join(SKETCH, summaries.sketch),
    )


def _rule(
    counted: Counted, combinations: Combinations, subsets: Subsets, settings: Settings, clock: Clock | None
) -> Rule:
    if len(subsets) * len(combinations) > limits.MAX_PLAN_ENTRIES:
        raise BalanceError(
            f"{len(subsets):,} splits or folds of {len(combinations):,} strata or sets of labels make more than "
            f"{limits.MAX_PLAN_ENTRIES:,} counts. Use fewer splits or folds."
        )
    if clock is None:
        return Rule(settings.seed, subsets, combinations, None, None)
    ticks = np.concatenate([clock.ticks(np.array(each)) for each in counted.tally.times.values()])
    ranges = clock.ranges(settings.split_times) if settings.split_times else None
    return Rule(settings.seed, subsets, combinations, ranges, (int(ticks.min()), int(ticks.max())))


def _partitions(
    counted: Counted, combinations: Combinations, clock: Clock | None, scratch: Scratch
) -> tuple[Partitions, Indices]:
    """The index, with its combinations numbered and its times as ticks, and the first record of each partition."""
    files = [file for bundle in counted.bundles for file in bundle.index_files]
    by_partition = [
        files[some] for some in pack([file.size for file in files], shuffle.TASK_BYTES // OVERHEAD)
    ]

    def load_file(name: str) -> RecordIndex:
        index: RecordIndex = pickle.loads(scratch.read(name))
        combination = combinations.numbers(index.combination, index.label).astype(np.int32)
        time = clock.ticks(index.time) if clock else None
        return dataclasses.replace(index, combination=combination, label=None, time=time)

    def load(partition: int) -> RecordIndex:
        return RecordIndex.join([load_file(file.name) for file in by_partition[partition]])

    edges = np.cumsum([0, *(sum(file.records for file in some) for some in by_partition)])
    return Partitions(len(by_partition), counted.records, load), edges
