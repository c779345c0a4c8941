"""Moves records from the workers that read them to those that write the pool files.

A sender gathers a task's worth of records, and makes one *packet* for each pool file. Where the runner has a shuffle
that spills to disk, the packets go through that. Otherwise they lie in one scratch file, and only their addresses do.

With many pool files a packet would be tiny, so records then pass through *relays*: about the square root of that many
packets, twice. Files thus grow in proportion to the data, and packets as its power 1.5.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance import structs
from tfx_balance.arrays import Indices, ceil_div, pack
from tfx_balance.records import slices
from tfx_balance.storage import files
from tfx_balance.writing.scratch import Scratch

# What one task takes in. It holds that a few times over.
TASK_BYTES = 32 << 20
_LARGEST_TASK_FACTOR = 4
# The most packets that a task's worth of records is cut into without relays.
MOST_PACKETS = 512
# With one record of the largest size on top, a packet still fits Dataflow's 80 MB for an element.
_PACKET_BYTES = 8 << 20

# What a task holds for a record beside its bytes. For a tiny record that is more than the record itself.
RECORD_OVERHEAD = 64

_ROW, _LENGTH = np.dtype("<i8"), np.dtype("<u4")


def task_bytes(total_bytes: int) -> int:
    """Tasks grow only once two levels of `MOST_PACKETS` no longer reach them all, from 8 TiB on."""
    return min(max(total_bytes // MOST_PACKETS**2, TASK_BYTES), _LARGEST_TASK_FACTOR * TASK_BYTES)


def task_count(total_bytes: int) -> int:
    return max(int(ceil_div(total_bytes, task_bytes(total_bytes))), 1)


class Routed(NamedTuple):
    """Records, and the row of each in the pool files."""

    rows: Indices
    records: pa.LargeBinaryArray

    @classmethod
    def join(cls, pieces: Sequence["Routed"]) -> "Routed":
        if len(pieces) == 1:
            return pieces[0]
        rows, records = zip(*pieces, strict=True)
        return cls(np.concatenate(rows), slices.concatenate(records))


class Packet(NamedTuple):
    """Some records for one receiver. `data` is the packet's bytes, or their scratch file, offset and size.

    The bytes are the records' rows, their lengths, and then the records, compressed.
    """

    records: int
    record_bytes: int
    data: bytes | tuple[str, int, int]


@dataclasses.dataclass(frozen=True)
class Shuffle:
    """Turns records into packets, each with the number of its receiver, and back.

    Attributes:
        edges: The first row of each pool file, and then the number of rows.
        fan: With relays, this many pool files share as many of them.
        sends_data: Whether the records go through the runner's own shuffle.
    """

    scratch: Scratch
    edges: Indices
    fan: int
    buffer_bytes: int
    sends_data: bool

    @classmethod
    def to(cls, edges: Indices, scratch: Scratch, buffer_bytes: int, sends_data: bool) -> "Shuffle":
        pool_files = len(edges) - 1
        fan = math.isqrt(pool_files - 1) + 1 if pool_files > MOST_PACKETS else 0
        return cls(scratch, edges, fan, buffer_bytes, sends_data)

    @property
    def has_relays(self) -> bool:
        return bool(self.fan)

    def send(self, sender: int, pieces: Iterable[Routed]) -> Iterator[tuple[int, Packet]]:
        """To the relays if there are any, and otherwise to the pool files."""
        for number, routed in enumerate(self._buffered(pieces)):
            receivers, fan = self._file_of(routed.rows), self.fan
            # Neighbouring senders take different relays, since sorted input sends their records the same way.
            yield from self._packets(
                routed, receivers // fan * fan + (sender + number) % fan if fan else receivers
            )

    def relay(self, received: tuple[int, list[Packet]]) -> Iterator[tuple[int, Packet]]:
        """Sends what a relay was sent on to the pool files."""
        _, packets = received
        sizes = [packet.records * RECORD_OVERHEAD + packet.record_bytes for packet in packets]
        for routed in self._buffered(
            self.receive(packets[some]) for some in pack(sizes, self.buffer_bytes // 4)
        ):
            yield from self._packets(routed, self._file_of(routed.rows))

    def receive(self, packets: Sequence[Packet]) -> Routed:
        contents: list[Any] = [packet.data for packet in packets]
        if not self.sends_data:
            contents = self.scratch.read_ranges(contents)
        return Routed.join(list(map(_unpack, packets, contents)))

    def _file_of(self, rows: Indices) -> Indices:
        return np.searchsorted(self.edges, rows, side="right") - 1

    def _buffered(self, pieces: Iterable[Routed]) -> Iterator[Routed]:
        waiting, size = [], 0
        for routed in pieces:
            if len(routed.rows):
                waiting.append(routed)
                size += len(routed.rows) * RECORD_OVERHEAD + routed.records.nbytes
            if size >= self.buffer_bytes:
                full, waiting, size = Routed.join(waiting), [], 0
                yield full
        if waiting:
            yield Routed.join(waiting)

    def _packets(self, routed: Routed, receivers: Indices) -> Iterator[tuple[int, Packet]]:
        order = structs.stable_order(receivers)
        opens = structs.opens_run(receivers[order])
        if self.sends_data:
            sizes = np.diff(slices.offsets_of(routed.records))[order] + _ROW.itemsize + _LENGTH.itemsize
            opens[[some.start for some in pack(sizes, _PACKET_BYTES)]] = True

        contents: list[Any] = []
        addresses, offset = [], 0
        each = np.split(order, np.flatnonzero(opens)[1:])
        packed = files.in_threads(functools.partial(_pack, routed), each, 2)
        for members, (pieces, record_bytes) in zip(each, packed, strict=True):
            receiver = int(receivers[members[0]])
            if self.sends_data:
                yield receiver, Packet(len(members), record_bytes, b"".join(pieces))
                continue
            size = sum(piece.nbytes for piece in pieces)
            addresses.append((receiver, len(members), record_bytes, offset, size))
            contents += pieces
            offset += size
        name = self.scratch.add(slices.join(contents)) if contents else ""
        for receiver, records, record_bytes, offset, size in addresses:
            yield receiver, Packet(records, record_bytes, (name, offset, size))


def _pack(routed: Routed, members: Indices) -> tuple[list[Any], int]:
    records = routed.records.take(members)
    data, lengths = slices.bytes_of(records), np.diff(slices.offsets_of(records)).astype(_LENGTH)
    return [
        routed.rows[members].astype(_ROW),
        lengths,
        np.frombuffer(pa.compress(data, "lz4_raw"), np.uint8),
    ], len(data)


def _unpack(packet: Packet, data: bytes) -> Routed:
    rows = np.frombuffer(data, _ROW, packet.records)
    lengths = np.frombuffer(data, _LENGTH, packet.records, rows.nbytes)
    compressed = memoryview(data)[rows.nbytes + lengths.nbytes :]
    return Routed(
        rows, slices.from_lengths(lengths, pa.decompress(compressed, packet.record_bytes, "lz4_raw"))
    )
