"""Brings together the packets that have the same destination.

A distributed runner's GroupByKey spills to disk, so packets go through it as they are. The local runners
hold a GroupByKey in memory, so there the packets are parked in scratch files and only their addresses go
through it.
"""

from collections.abc import Iterable, Iterator

import apache_beam as beam
import pyarrow as pa

from tfx_balance.artifact import files
from tfx_balance.writing.scratch import Scratch

# (packet id, the packet's bytes or nothing, the scratch file that holds them or nothing, offset, length)
Parcel = tuple[str, bytes, str, int, int]

_LOCAL_RUNNERS = ("DirectRunner", "FnApiRunner", "PrismRunner")


def groups_in_memory(pipeline: beam.Pipeline) -> bool:
    return type(pipeline.runner).__name__.endswith(_LOCAL_RUNNERS)


def send(
    sender: int, packets: Iterable[tuple[str, pa.Table]], scratch: Scratch, park: bool
) -> Iterator[tuple[str, Parcel]]:
    """Yields (destination, parcel). A sender must give the same packets in the same order on every attempt."""
    encoded = ((to, f"{sender}-{i}", _encode(packet)) for i, (to, packet) in enumerate(packets))
    if not park:
        yield from ((to, (name, data, "", 0, 0)) for to, name, data in encoded)
        return
    path, offset, parcels = scratch.new_path(), 0, []
    with files.gfile.GFile(path, "wb") as file:
        for to, name, data in encoded:
            file.write(data)
            parcels.append((to, (name, b"", path, offset, len(data))))
            offset += len(data)
    yield from parcels


def receive(parcels: Iterable[Parcel]) -> pa.Table:
    """All rows sent to one destination, in no set order. A packet that came twice counts once."""
    packets = {}
    parked: dict[str, list[tuple[int, int, str]]] = {}
    for name, data, path, offset, length in parcels:
        if path:
            parked.setdefault(path, []).append((offset, length, name))
        else:
            packets[name] = _decode(data)
    for path, places in parked.items():
        with files.gfile.GFile(path, "rb") as file:
            for offset, length, name in sorted(places):
                file.seek(offset)
                packets[name] = _decode(file.read(length))
    return pa.concat_tables(packets.values())


def _encode(packet: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, packet.schema, options=options) as writer:
        writer.write(packet)
    return bytes(sink.getvalue())


def _decode(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
