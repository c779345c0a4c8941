"""Numbers the records that have one identity: the versions of an id or, without ids, the copies of a record."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Mask
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.settings import GIVE_A_CUT, Settings
from tfx_balance.structs import Entries
from tfx_balance.writing.count.record_index import RecordIndex
from tfx_balance.writing.cut.lookup import Lookup, Partitions, answers, question_dtype
from tfx_balance.writing.runners.job import Job


def number_copies(job: Job, index: Partitions, settings: Settings) -> Partitions:
    """Fills in `row` and `copy`, which counts from 0, and leaves out all but the latest version of each id.

    Without ids, a record with its number is unique and owes nothing to the order of the input, so a hash of the two
    spreads copies through their pool.
    """
    copies = count_ahead(job, "Copies", index, settings)

    def keep(task: int) -> RecordIndex:
        records = index.load(task)
        row, copy = np.arange(len(records), dtype=np.int32), copies(task)
        records = dataclasses.replace(records, row=row, copy=copy, span=None, version=None)
        return records.take(np.flatnonzero(copy == 0)) if settings.id_key else records

    return dataclasses.replace(index, load=job.map("NumberCopies", index.count, keep).__getitem__)


def count_ahead(job: Job, name: str, index: Partitions, settings: Settings) -> Callable[[int], Counts]:
    """Returns what gives, for each record of a partition, how many of its identity sort before it."""
    # An age is the bitwise complement of a span or a time, so that the latest sorts first.
    ages = ["span_age", "time_age"] if settings.id_key else []
    by = [*ages, "split", "version"]
    dtype = question_dtype(*((name, "<u8") for name in ages), ("split", "<i2"), ("version", "<u8"))

    def ask(task: int) -> Entries:
        records = index.load(task)
        high, low = records.identity
        asked = structs.make(dtype, len(records), high=high, low=low, version=records.version)
        if not settings.new_splits:
            asked["split"] = records.split
        for name, column in zip(ages, (records.span, records.time), strict=False):
            if column is not None:
                asked[name] = ~column.astype(np.uint64)
        return asked

    def number(_: int, asked: Entries) -> Entries:
        asked = asked.take(structs.order_by(*(asked[name] for name in ("high", "low", *by, "partition"))))
        opens = structs.opens_run(asked["high"], asked["low"])
        if settings.id_key:
            _check_versions(asked, opens, settings)
        return answers(asked, structs.sum_before(asked["records"], opens | structs.opens_run(asked["split"])))

    lookup = Lookup(job, name, index, dtype, ask, by)
    return lookup.reply(lookup.gather(number).__getitem__, counting=True).__getitem__


def _check_versions(asked: Entries, opens: Mask, settings: Settings) -> None:
    """`asked` has the versions of each id, the latest first."""
    which, id_key = opens.cumsum() - 1, arg("id_key", settings.id_key)
    latest = asked[opens][which]
    if ids := len(np.unique(which[asked["split"] != latest["split"]])):
        raise BalanceError(
            f"At least {ids:,} ids of {id_key} are in more than one of the given splits, so a model would be scored "
            f"on records that it was trained on. Cut new splits with {GIVE_A_CUT}, or split by the id upstream."
        )
    as_late = (asked["span_age"] == latest["span_age"]) & (asked["time_age"] == latest["time_age"])
    if ids := len(np.unique(which[as_late & (asked["version"] != latest["version"])])):
        raise BalanceError(
            f"At least {ids:,} ids of {id_key} have records that differ, and neither a span nor {arg('time_key')} "
            f"says which is the latest. If they are different records that belong together, pass "
            f"{arg('group_key', settings.id_key)} instead. If they are versions of one record, give them in "
            "different spans or with their times, or keep only the latest."
        )
