"""Sorting and grouping in a fixed amount of memory, however many records there are.

All that the cut does comes down to three moves, which in plain NumPy would be:

    for records in index:                 # go through the records in the order of the input
    np.unique(keys, return_inverse=True)  # bring those with equal keys together: `Index.by_key`
    column[rows] = values                 # take a result back to each record: `Column.put`

Here the first goes a *page* of records at a time. The second deals small entries into *buckets* by ranges of their
key, which is a hash, so that every bucket gets about the same number, and then sorts one bucket at a time. The third
deals values into one bucket for each page. Pages and buckets wait in files, unless the index is small.
"""

import contextlib
import dataclasses
import itertools
import os
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Array, Counts, Indices, Keys, ceil_div
from tfx_balance.storage import files
from tfx_balance.structs import Entries
from tfx_balance.writing.record_index import Records

T = TypeVar("T")

# About how many records a page or a bucket has. The cut holds a few of them at a time.
PAGE_RECORDS = 1 << 18
# Entries wait until there are enough for one write. To keep that memory fixed, they are dealt to at most this many
# files. With more buckets, a file holds several at first, and is dealt again.
MOST_FILES = 512
WRITE_BYTES = 128 << 10

# A record's address has the number of its page above these bits, and its row on that page below them.
_PAGE_SHIFT = 32


class Spool(Generic[T]):
    """A list that is filled once and read in order. It lies in a file in `folder` or, without one, in memory.

    Like memory, the file is freed as soon as nothing refers to the list.
    """

    def __init__(self, folder: str | None, items: Iterable[T] = ()) -> None:
        self._path = folder and os.path.join(folder, uuid.uuid4().hex)
        self._items: list[T] = []
        self._saved = 0
        if self._path:
            weakref.finalize(self, _remove, self._path)
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        if not self._path:
            self._items.append(item)
            return
        with open(self._path, "ab") as file:
            pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
        self._saved += 1

    def __iter__(self) -> Iterator[T]:
        yield from self._items
        if self._path and self._saved:
            with open(self._path, "rb") as file:
                for _ in range(self._saved):
                    yield pickle.load(file)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)


class _Buckets:
    """Entries, dealt into the buckets with these `numbers`. They keep their order within each."""

    def __init__(
        self, folder: str | None, dtype: np.dtype, numbers: range, bucket_of: Callable[[Entries], Indices]
    ) -> None:
        self._folder, self._dtype, self._numbers, self._bucket_of = folder, dtype, numbers, bucket_of
        self._width = ceil_div(len(numbers), MOST_FILES)
        self._files = [Spool[bytearray](folder) for _ in numbers[:: self._width]]
        self._unwritten = [bytearray() for _ in self._files]

    def add(self, entries: Entries) -> None:
        sizes = [len(entries)]
        if len(self._files) > 1:
            file = (self._bucket_of(entries) - self._numbers.start) // self._width
            entries, sizes = entries.take(structs.stable_order(file)), np.bincount(file).tolist()
        data, start = entries.view(np.uint8).data, 0
        for number, size in enumerate(sizes):
            self._unwritten[number] += data[start : (start := start + size * entries.itemsize)]
            if len(self._unwritten[number]) >= WRITE_BYTES:
                self._write(number)

    def _write(self, number: int) -> None:
        self._files[number].append(self._unwritten[number])
        self._unwritten[number] = bytearray()

    def drain(self) -> Iterator[Iterator[Entries]]:
        """Yields each bucket. It comes in one piece, unless a key with very many records has swollen it."""
        for number in range(len(self._files)):
            self._write(number)
        for first in range(0, len(self._numbers), self._width):
            pieces = self._pieces(self._files.pop(0))
            if self._width == 1:
                yield pieces
                continue
            inner = _Buckets(self._folder, self._dtype, self._numbers[first:][: self._width], self._bucket_of)
            for entries in pieces:
                inner.add(entries)
            yield from inner.drain()

    def _pieces(self, spool: Spool[bytearray]) -> Iterator[Entries]:
        waiting: list[bytearray] = []
        size = 0
        for data in spool:
            if size >= 2 * PAGE_RECORDS * self._dtype.itemsize:
                yield structs.join(self._dtype, waiting)
                waiting, size = [], 0
            waiting.append(data)
            size += len(data)
        whole = structs.join(self._dtype, waiting)
        del spool, waiting
        yield whole


class Bucket(NamedTuple):
    """The entries of one range of keys.

    Attributes:
        distinct: In order, one entry for each different value of the key and the fields `by`.
        counts: How many entries each of those stands for.
        members: All of them, a piece at a time, and for each its position in `distinct`.
    """

    distinct: Entries
    counts: Counts
    members: Spool[tuple[Entries, Indices]]


def entries(key: Keys | tuple[Keys, Keys], **columns: Array) -> Entries:
    """An entry for each record: its 128-bit `key`, as the fields "high" and "low", and these columns."""
    columns = {"high": key[0], "low": key[1], **columns}
    widest_first = sorted(columns, key=lambda name: -columns[name].itemsize)
    dtype = np.dtype([(name, columns[name].dtype) for name in widest_first], align=True)
    return structs.make(dtype, len(key[0]), **columns)


def _high(entries: Entries) -> Keys:
    return entries["high"]


@dataclasses.dataclass(frozen=True)
class Index:
    """The record index, as pages in the order of the input.

    Attributes:
        input_sizes: For each page, how many records of the input it stands for.
        rows: For each page, which of those it still has.
        buckets: How many ranges the keys are cut into.
        folder: Where pages and buckets wait, or None if all stays in memory.
        progress: Is called with the name of a step, the buckets that it has done, and all of them.
    """

    pages: Spool[Records]
    input_sizes: list[int]
    rows: Iterable[Indices | slice]
    buckets: int
    folder: str | None
    progress: Callable[[str, int, int], None]

    def __iter__(self) -> Iterator[Records]:
        for page, (records, size, rows) in enumerate(
            zip(self.pages, self.input_sizes, self.rows, strict=True)
        ):
            address = np.arange(size, dtype=np.int64)[rows] + (page << _PAGE_SHIFT)
            yield dataclasses.replace(records, address=address)

    def row_in_input(self, address: int) -> int:
        page, row = divmod(int(address), 1 << _PAGE_SHIFT)
        return sum(self.input_sizes[:page]) + row

    def spool(self, items: Iterable[T] = ()) -> Spool[T]:
        return Spool(self.folder, items)

    def in_buckets(
        self, dtype: np.dtype, pieces: Iterable[Entries], order: Callable[[Entries], Keys] = _high
    ) -> Iterator[Iterator[Entries]]:
        """Deals the entries into buckets by ranges of `order`, and then yields the pieces of each bucket."""

        def bucket_of(entries: Entries) -> Indices:
            return ((order(entries) >> np.uint64(32)) * np.uint64(self.buckets) >> np.uint64(32)).view(
                np.int64
            )

        buckets = _Buckets(self.folder, dtype, range(self.buckets), bucket_of)
        for piece in pieces:
            buckets.add(piece)
        return buckets.drain()

    def by_key(
        self,
        step: str,
        pages: Iterable[Entries],
        by: Sequence[str] = (),
        order: Callable[[Entries], Keys] = _high,
    ) -> Iterator[Bucket]:
        """Yields the `entries` of all pages a bucket at a time, sorted by `order`, their key and the fields `by`.

        Entries that agree in all of those count as equal. So a key with millions of records takes little memory.
        """

        self.progress(step, 0, self.buckets)
        rest = iter(pages)
        first = next(rest)
        buckets = self.in_buckets(first.dtype, itertools.chain([first], rest), order)
        # The next bucket is sorted while the caller works on this one.
        tallied = files.in_threads(lambda pieces: self._tally(pieces, by, order), buckets, 1)
        for done, bucket in enumerate(tallied, 1):
            yield bucket
            self.progress(step, done, self.buckets)

    def _tally(
        self, pieces: Iterator[Entries], by: Sequence[str], order: Callable[[Entries], Keys]
    ) -> Bucket:
        first, second = next(pieces), next(pieces, None)
        if second is None:
            distinct, position = _distinct(first, by, order)
            return Bucket(distinct, np.bincount(position), Spool(None, [(first, position)]))
        # A swollen bucket is tallied piece by piece, and then those tallies are.
        tallies, counts, waiting = (
            list[Entries](),
            list[Counts](),
            Spool[tuple[Entries, Indices]](self.folder),
        )
        for piece in itertools.chain([first, second], pieces):
            distinct, position = _distinct(piece, by, order)
            waiting.append((piece, position + sum(map(len, tallies))))
            tallies.append(distinct)
            counts.append(np.bincount(position))
        distinct, merged = _distinct(structs.join(first.dtype, tallies), by, order)
        members = self.spool((piece, merged[position]) for piece, position in waiting)
        return Bucket(distinct, structs.sum_by(merged, np.concatenate(counts), len(distinct)), members)


def _distinct(
    entries: Entries, by: Sequence[str], order: Callable[[Entries], Keys]
) -> tuple[Entries, Indices]:
    """The different entries in order, and the position among them of each entry."""
    fields = ["high", "low", *by]
    in_order = structs.order_by(np.ascontiguousarray(order(entries)), *(entries[name] for name in fields))
    entries, position = entries.take(in_order), np.empty(len(entries), np.int32)
    opens = structs.opens_run(*(entries[name] for name in fields))
    position[in_order] = opens.cumsum(dtype=np.int32) - 1
    return entries if opens.all() else entries.compress(opens), position


class Column:
    """A value for each record of the index, which is filled in any order."""

    def __init__(self, index: Index, default: Array) -> None:
        self._sizes, self._rows, self._default = index.input_sizes, index.rows, default
        self._dtype = np.dtype([("address", "<i8"), ("value", default.dtype)])
        self._by_page = _Buckets(
            index.folder,
            self._dtype,
            range(len(index.input_sizes)),
            lambda put: put["address"] >> _PAGE_SHIFT,
        )

    def put(self, addresses: Indices, values: Array) -> None:
        # A value that is the default need not travel.
        some = np.flatnonzero(values != self._default)
        self._by_page.add(structs.make(self._dtype, len(some), address=addresses[some], value=values[some]))

    def drain(self) -> Iterator[Array]:
        """Yields the values of each page's records. It can do so only once."""
        for size, rows, pieces in zip(self._sizes, self._rows, self._by_page.drain(), strict=True):
            values = np.full(size, self._default)
            for put in pieces:
                values[put["address"] & (1 << _PAGE_SHIFT) - 1] = put["value"]
            yield values[rows]
