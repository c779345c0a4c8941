"""Tells apart the records that have one identity: the copies of a record or, with ids, the versions of an id."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, Indices
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.settings import GIVE_A_CUT, Settings
from tfx_balance.structs import Entries
from tfx_balance.writing.count import Counted
from tfx_balance.writing.cut.bucketing import Bucket, Column, Index, Spool, entries


def number_copies(index: Index, settings: Settings) -> Index:
    """Fills in `copy`. Each given split counts its own copies from 0.

    A record with its number is unique and owes nothing to the order of the input, so a hash of the two spreads
    copies through their pool.
    """
    pages = (
        entries(each.identity, address=each.address, version=each.version, split=each.given_split)
        for each in index
    )
    copies = _count_off(index, pages, [] if settings.new_splits else ["split"])
    numbered = (
        dataclasses.replace(records, copy=copy) if copy.any() else records
        for records, copy in zip(index.pages, copies, strict=True)
    )
    return dataclasses.replace(index, pages=index.spool(numbered))


def by_older_keys(index: Index, older: int, has_ids: bool) -> Iterator[Counts]:
    """For each page, the copy numbers that an earlier run with other keys would have given. It went by `older`."""
    pages = (
        entries(
            each.older[older], address=each.address, version=each.identity[0] if has_ids else each.version
        )
        for each in index
    )
    return _count_off(index, pages, [])


def _count_off(index: Index, pages: Iterable[Entries], within: Sequence[str]) -> Iterator[Counts]:
    """Numbers the entries that agree in their key and in the fields `within`, in the order of their versions."""
    numbers = Column(index, np.zeros((), np.int64))
    for bucket in index.by_key("NumberCopies", pages, [*within, "version"]):
        opens = structs.opens_run(*(bucket.distinct[name] for name in ("high", "low", *within)))
        ahead = structs.sum_before(bucket.counts, opens)
        # A record without a copy has the number 0 already.
        has_copies = (ahead > 0) | (bucket.counts > 1)
        for members, position in bucket.members:
            some = np.flatnonzero(has_copies[position])
            numbers.put(members["address"][some], structs.line_up(ahead, position[some], np.ones_like(some)))
    return numbers.drain()


def keep_latest(index: Index, settings: Settings, counted: Counted) -> Index:
    """Leaves out all but one record of each id: that of the latest span, and within it of the latest time."""
    columns = ("address", "span", "ticks", "version", "given_split")
    pages = (entries(each.identity, **{name: getattr(each, name) for name in columns}) for each in index)
    is_replaced = Column(index, np.array(False))
    for bucket in index.by_key("KeepLatest", pages):
        latest = _latest(bucket)
        in_two_splits, undecided = np.zeros((2, len(latest)), bool)
        for versions, which in _repeated(bucket):
            kept = latest[which]
            is_replaced.put(versions["address"], versions["address"] != kept["address"])
            in_two_splits[which[versions["given_split"] != kept["given_split"]]] = not settings.new_splits
            as_late = (versions["span"] == kept["span"]) & (versions["ticks"] == kept["ticks"])
            undecided[which[as_late & (versions["version"] != kept["version"])]] = True
        for ids, refusal in ((in_two_splits, _in_two_splits), (undecided, _undecided)):
            if ids.any():
                example = counted.quote(index.row_in_input(latest["address"][ids][0]), [str(settings.id_key)])
                raise refusal(f"Some ids of {arg('id_key', settings.id_key)}, such as {example},", settings)

    rows: Spool[Indices | slice] = index.spool(
        np.flatnonzero(~replaced) if replaced.any() else slice(None) for replaced in is_replaced.drain()
    )
    if all(isinstance(own, slice) for own in rows):
        return index
    latest_only = (records.take(own) for records, own in zip(index.pages, rows, strict=True))
    return dataclasses.replace(index, pages=index.spool(latest_only), rows=rows)


def _repeated(bucket: Bucket) -> Iterator[tuple[Entries, Indices]]:
    """The records of the ids that have several, and which id each has."""
    for members, which in bucket.members:
        some = np.flatnonzero(bucket.counts[which] > 1)
        yield members.take(some), which[some]


def _latest(bucket: Bucket) -> Entries:
    """For each id its latest record, and of equally late ones the first in the input."""
    latest = bucket.distinct.copy()
    for versions, which in _repeated(bucket):
        ids = np.unique(which)
        rivals, which = structs.join(latest.dtype, [latest.take(ids), versions]), np.append(ids, which)
        order = np.lexsort((rivals["address"], ~rivals["ticks"], ~rivals["span"], which))
        latest[ids] = rivals.take(order[structs.opens_run(which[order])])
    return latest


def _in_two_splits(ids: str, settings: Settings) -> BalanceError:
    return BalanceError(
        f"{ids} are in more than one of the given splits, so a model would be scored on records that it was trained "
        f"on. Cut new splits with {GIVE_A_CUT}, or split by the id upstream."
    )


def _undecided(ids: str, settings: Settings) -> BalanceError:
    alike = "span and time" if settings.time_key else "span"
    return BalanceError(
        f"{ids} have records that differ within one {alike}, so nothing says which is the latest. If they are "
        f"different records that belong together, pass {arg('group_key', settings.id_key)} instead. If they are "
        "versions of one record, keep only the latest, or give each delivery a span of its own."
    )
