"""Moves entries, with or without a record each, from many tasks to many others.

A sender gathers a task's worth of entries, and makes one packet for each receiver. Where the runner has a shuffle
that spills to disk, the packets go through that. Otherwise they lie in one scratch file, and only their addresses do.

With many receivers a packet would be tiny, so entries then pass through relays: about the square root of that many
packets, twice. Files thus grow in proportion to the data, and packets as its power 1.5.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tfx_balance import structs
from tfx_balance.arrays import Indices, Keys, ceil_div, pack
from tfx_balance.records import slices
from tfx_balance.structs import Entries
from tfx_balance.writing.runners.job import Job, Progress, Results, Send, Work
from tfx_balance.writing.runners.scratch import Scratch

T = TypeVar("T")

# What one task takes in. It holds that a few times over.
TASK_BYTES = 32 << 20
_LARGEST_TASK_FACTOR = 4
# The most packets that a task's worth of entries is cut into without relays.
MOST_PACKETS = 512
# With one record of the largest size on top, a packet still fits Dataflow's 80 MB for an element.
_PACKET_BYTES = 8 << 20

# What a sender holds for each entry while it sorts them. For tiny records it is more than they take themselves.
_SORTING_BYTES = 64

_NUMBER = np.dtype("<u4")


def task_bytes(total_bytes: int) -> int:
    """Tasks grow only once two levels of `MOST_PACKETS` no longer reach them all, from 8 TiB on."""
    return min(max(total_bytes // MOST_PACKETS**2, TASK_BYTES), _LARGEST_TASK_FACTOR * TASK_BYTES)


def task_count(total_bytes: int) -> int:
    return max(int(ceil_div(total_bytes, task_bytes(total_bytes))), 1)


def by_range(keys: Keys, receivers: int) -> Indices:
    """Gives each receiver one range of the keys, in order."""
    return ((keys >> np.uint64(32)) * np.uint64(receivers) >> np.uint64(32)).view(np.int64)


class Routed(NamedTuple):
    """Entries, the receiver of each, and perhaps a record for each."""

    receivers: Indices
    entries: Entries
    records: pa.LargeBinaryArray | None = None


class Packet(NamedTuple):
    """`data` is its bytes, or their file, offset and size.

    The bytes are the receivers, the entries, and then the records' lengths and their compressed bytes.
    """

    entries: int
    record_bytes: int | None
    data: bytes | tuple[str, int, int]


def shuffle(
    job: Job,
    name: str,
    dtype: np.dtype,
    senders: int,
    send: Callable[[int], Iterable[Routed]],
    receivers: int,
    receive: Callable[[int, Routed], T],
    buffer_bytes: int = 0,
) -> Results[T]:
    """Adds the steps in which each sender routes entries, and each receiver is called with all of its own.

    A sender must route the same entries in the same order on every attempt.
    """
    transport = Transport(job.scratch, job.sends_data, dtype, buffer_bytes or TASK_BYTES)
    # This many receivers share as many relays.
    fan = math.isqrt(receivers - 1) + 1 if receivers > MOST_PACKETS else 0
    is_direct = senders == receivers == 1

    def deliver(task: int, packets: list[Packet]) -> Work[T]:
        routed = transport.joined(list(send(0))) if is_direct else transport.receive(packets)
        yield Progress(len(routed.entries))
        return receive(task, routed)

    if not is_direct:
        job.step(f"SendTo{name}", senders, lambda task, _: transport.send(task, send(task), fan))
    if fan:
        job.step(f"RelayTo{name}", ceil_div(receivers, fan) * fan, transport.relay)
    return job.step(name, receivers, deliver)


@dataclasses.dataclass(frozen=True)
class Transport:
    """Turns entries of one dtype into packets, and back."""

    scratch: Scratch
    sends_data: bool
    dtype: np.dtype
    buffer_bytes: int

    def send(self, sender: int, pieces: Iterable[Routed], fan: int = 0) -> Work[None]:
        for number, routed in enumerate(self._buffered(pieces)):
            # Neighbouring senders take different relays, since sorted input sends their entries the same way.
            first_stops = routed.receivers // fan * fan + (sender + number) % fan if fan else routed.receivers
            yield from self._packets(routed, first_stops)
            yield Progress(len(routed.entries))

    def relay(self, task: int, packets: list[Packet]) -> Work[None]:
        sizes = [packet.entries * self.dtype.itemsize + (packet.record_bytes or 0) for packet in packets]
        return self.send(task, (self.receive(packets[some]) for some in pack(sizes, self.buffer_bytes // 4)))

    def receive(self, packets: Sequence[Packet]) -> Routed:
        contents: list[Any] = [packet.data for packet in packets]
        if not self.sends_data:
            contents = self.scratch.read_ranges(contents)
        return self.joined([self._unpack(*pair) for pair in zip(packets, contents, strict=True)])

    def joined(self, pieces: Sequence[Routed]) -> Routed:
        if len(pieces) <= 1:
            return pieces[0] if pieces else Routed(np.zeros(0, np.int64), np.zeros(0, self.dtype))
        receivers, entries, records = zip(*pieces, strict=True)
        all_records = None if records[0] is None else slices.concatenate(records)
        return Routed(np.concatenate(receivers), structs.join(self.dtype, entries), all_records)

    def _buffered(self, pieces: Iterable[Routed]) -> Iterator[Routed]:
        waiting, size = [], 0
        for routed in pieces:
            if len(routed.entries):
                waiting.append(routed)
                size += len(routed.entries) * (self.dtype.itemsize + _SORTING_BYTES)
                size += 0 if routed.records is None else routed.records.nbytes
            if size >= self.buffer_bytes:
                full, waiting, size = self.joined(waiting), [], 0
                yield full
        if waiting:
            yield self.joined(waiting)

    def _packets(self, routed: Routed, tasks: Indices) -> Iterator[Send]:
        order = structs.stable_order(tasks)
        opens = structs.opens_run(tasks[order])
        sizes = self.dtype.itemsize + (
            0 if routed.records is None else np.diff(slices.offsets_of(routed.records))
        )
        if self.sends_data:
            opens[[some.start for some in pack(np.broadcast_to(sizes, len(order))[order], _PACKET_BYTES)]] = (
                True
            )

        contents: list[Any] = []
        addresses, offset = [], 0
        for members in np.split(order, np.flatnonzero(opens)[1:]):
            task, (pieces, record_bytes) = int(tasks[members[0]]), self._pack(routed, members)
            if self.sends_data:
                yield Send(task, Packet(len(members), record_bytes, b"".join(pieces)))
                continue
            size = sum(piece.nbytes for piece in pieces)
            addresses.append((task, len(members), record_bytes, offset, size))
            contents += pieces
            offset += size
        name = self.scratch.add(slices.join(contents)) if contents else ""
        for task, entries, record_bytes, offset, size in addresses:
            yield Send(task, Packet(entries, record_bytes, (name, offset, size)))

    def _pack(self, routed: Routed, members: Indices) -> tuple[list[Any], int | None]:
        pieces = [routed.receivers[members].astype(_NUMBER), routed.entries.take(members)]
        if routed.records is None:
            return pieces, None
        records = routed.records.take(members)
        data, lengths = slices.bytes_of(records), np.diff(slices.offsets_of(records)).astype(_NUMBER)
        return [*pieces, lengths, np.frombuffer(pa.compress(data, "lz4_raw"), np.uint8)], len(data)

    def _unpack(self, packet: Packet, data: bytes) -> Routed:
        receivers = np.frombuffer(data, _NUMBER, packet.entries)
        entries = np.frombuffer(data, self.dtype, packet.entries, receivers.nbytes)
        if packet.record_bytes is None:
            return Routed(receivers, entries)
        lengths = np.frombuffer(data, _NUMBER, packet.entries, receivers.nbytes + entries.nbytes)
        compressed = memoryview(data)[receivers.nbytes + entries.nbytes + lengths.nbytes :]
        records = slices.from_lengths(lengths, pa.decompress(compressed, packet.record_bytes, "lz4_raw"))
        return Routed(receivers, entries, records)
