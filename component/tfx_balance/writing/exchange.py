"""Moves entries, with or without a record each, from the tasks of one step to those of the next.

A sender gathers a task's worth of entries, sorts them by destination, and writes them to one scratch file as one
packet for each. Only the packets' addresses go through the runner's own shuffle, which several runners hold
in memory. With many destinations a packet would be tiny, so entries then pass through relays: about the square
root of that many packets, twice. Files thus grow in proportion to the data, and packets as its power 1.5.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance import structs
from tfx_balance.arrays import Indices, Keys, ceil_div, pack
from tfx_balance.artifact import files
from tfx_balance.records import slices
from tfx_balance.structs import Entries
from tfx_balance.writing.runners import Output, Progress, Send, Step
from tfx_balance.writing.scratch import Scratch

# What one task takes in. It holds that a few times over.
TASK_BYTES = 32 << 20
_LARGEST_TASK_FACTOR = 4

# The most packets that a task's worth of entries is cut into without relays.
MOST_PACKETS = 512

_TASK = np.dtype("<u4")
_LENGTH = np.dtype("<u4")


def task_bytes(total_bytes: int) -> int:
    """Tasks grow only once two levels of `MOST_PACKETS` no longer reach them all, from 8 TiB on."""
    return min(max(total_bytes // MOST_PACKETS**2, TASK_BYTES), _LARGEST_TASK_FACTOR * TASK_BYTES)


def task_count(total_bytes: int) -> int:
    return max(int(ceil_div(total_bytes, task_bytes(total_bytes))), 1)


class Parcel(NamedTuple):
    """Entries, the task that each goes to, and perhaps a record for each."""

    tasks: Indices
    entries: Entries
    records: pa.LargeBinaryArray | None = None

    @property
    def bytes(self) -> int:
        return self.entries.nbytes + (0 if self.records is None else self.records.nbytes)


class Address(NamedTuple):
    """Where a packet lies. `sender` and `number` are the same in every attempt at the sender's task."""

    sender: int
    number: int
    path: str
    offset: int
    size: int
    entries: int
    record_bytes: int | None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Carries entries of one dtype to this many tasks."""

    scratch: Scratch
    dtype: np.dtype
    tasks: int
    buffer_bytes: int

    @classmethod
    def for_entries(cls, scratch: Scratch, dtype: np.dtype, entries: int) -> "Exchange":
        total = entries * dtype.itemsize
        return cls(scratch, dtype, task_count(total), task_bytes(total))

    def by_key(self, keys: Keys, entries: Entries) -> Parcel:
        """Gives each task one range of the keys, in order."""
        return Parcel(
            ((keys >> np.uint64(32)) * np.uint64(self.tasks) >> np.uint64(32)).view(np.int64), entries
        )

    def to(self, name: str, function: Callable[[int, list[Address]], Iterable[Output]]) -> list[Step]:
        """The steps that follow a sender. `function` passes what it is given to `receive`."""
        return [*([Step(f"RelayTo{name}", self._relay)] if self._fan else []), Step(name, function)]

    @property
    def _fan(self) -> int:
        """How many tasks share a set of relays, and how many relays the set has. 0 without relays."""
        return math.isqrt(self.tasks - 1) + 1 if self.tasks > MOST_PACKETS else 0

    def send(self, sender: int, parcels: Iterable[Parcel]) -> Iterator[Output]:
        """A sender must give the same parcels in the same order on every attempt."""
        return self._send(sender, parcels, self._fan)

    def _send(self, sender: int, parcels: Iterable[Parcel], fan: int) -> Iterator[Output]:
        for number, parcel in enumerate(self._gathered(parcels)):
            # Neighbouring senders take different relays, since sorted input sends their entries the same way.
            receivers = parcel.tasks // fan * fan + (sender + number) % fan if fan else parcel.tasks
            yield from self._write(sender, number, parcel, receivers)
            yield Progress(len(parcel.entries))

    def _gathered(self, parcels: Iterable[Parcel]) -> Iterator[Parcel]:
        waiting, size = [], 0
        for parcel in parcels:
            if len(parcel.entries):
                waiting.append(parcel)
                size += parcel.bytes
            if size >= self.buffer_bytes:
                full, waiting, size = self._joined(waiting), [], 0
                yield full
        if waiting:
            yield self._joined(waiting)

    def _joined(self, parcels: Sequence[Parcel]) -> Parcel:
        if len(parcels) == 1:
            return parcels[0]
        tasks, entries, records = zip(*parcels, strict=True)
        all_records = None if records[0] is None else slices.concatenate(records)
        return Parcel(np.concatenate(tasks), structs.join(self.dtype, entries), all_records)

    def _write(self, sender: int, number: int, parcel: Parcel, receivers: Indices) -> Iterator[Send]:
        """A packet is its entries' tasks, the entries, and then the records' lengths and their compressed bytes."""
        order = structs.stable_order(receivers)
        edges = np.flatnonzero(structs.opens_run(receivers[order]))
        pieces: list[Any] = []
        packets, offset = [], 0
        for members in np.split(order, edges[1:]):
            packet, record_bytes = [parcel.tasks[members].astype(_TASK), parcel.entries.take(members)], None
            if parcel.records is not None:
                records = parcel.records.take(members)
                data = slices.bytes_of(records)
                record_bytes, lengths = len(data), np.diff(slices.offsets_of(records))
                packet += [lengths.astype(_LENGTH), np.frombuffer(pa.compress(data, "lz4_raw"), np.uint8)]
            size = sum(piece.nbytes for piece in packet)
            packets.append((int(receivers[members[0]]), offset, size, len(members), record_bytes))
            pieces += packet
            offset += size
        path = self.scratch.add(slices.join(pieces))
        for receiver, *place in packets:
            yield Send(receiver, Address(sender, number, path, *place))  # type: ignore[arg-type]

    def receive(self, addresses: Iterable[Address]) -> Parcel:
        """All that was sent to one task. A packet that came twice counts once."""
        addresses = _distinct(addresses)
        packets = files.read_ranges([(address.path, address.offset, address.size) for address in addresses])
        return self._joined([self._unpack(*pair) for pair in zip(addresses, packets, strict=True)])

    def _unpack(self, address: Address, packet: Any) -> Parcel:
        tasks = np.frombuffer(packet, _TASK, address.entries)
        entries = np.frombuffer(packet, self.dtype, address.entries, tasks.nbytes)
        if address.record_bytes is None:
            return Parcel(tasks, entries)
        lengths = np.frombuffer(packet, _LENGTH, address.entries, tasks.nbytes + entries.nbytes)
        compressed = memoryview(packet)[tasks.nbytes + entries.nbytes + lengths.nbytes :]
        data = pa.decompress(compressed, address.record_bytes, "lz4_raw")
        return Parcel(tasks, entries, slices.from_lengths(lengths, data))

    def _relay(self, task: int, addresses: list[Address]) -> Iterator[Output]:
        addresses = _distinct(addresses)
        sizes = [address.size + (address.record_bytes or 0) for address in addresses]
        parcels = (self.receive(addresses[some]) for some in pack(sizes, self.buffer_bytes // 4))
        return self._send(task, parcels, fan=0)


def _distinct(addresses: Iterable[Address]) -> list[Address]:
    return sorted({(address.sender, address.number): address for address in addresses}.values())
