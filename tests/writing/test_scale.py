"""Work that grows with the data, and no faster. The benchmarks time it; these tests count it."""

import os

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import sorted_records, write_splits
from tfx_balance import balance
from tfx_balance.planning.plan import Plan
from tfx_balance.strata import Strata
from tfx_balance.writing import shards, shuffle
from tfx_balance.writing.pool_layout import PoolLayout
from tfx_balance.writing.scratch import MemoryScratch, Scratch
from tfx_balance.writing.shuffle import Routed, Shuffle

RECORD_BYTES = 1000


def layout_for(total_bytes, classes=1000):
    natural = np.array([[*[total_bytes // RECORD_BYTES // classes] * classes, 0]])
    labels = list(range(classes))
    strata, sizes = Strata("label", "classes", labels, labels, labels), np.full(classes + 1, RECORD_BYTES)
    return PoolLayout.of(
        Plan(0, strata, ["train"], [True], natural, natural, natural, natural, sizes, natural), 0 * natural
    )


@pytest.mark.parametrize("terabytes", [1, 100])
def test_packets_and_files_per_byte_do_not_grow_with_the_plan(tmp_path, terabytes):
    """One task's worth of real records takes both levels of the exchange."""
    layout, rng = layout_for(terabytes * 10**12), np.random.default_rng(0)
    exchange = Shuffle.to(layout.edges, Scratch(str(tmp_path)), layout.task_bytes, False)
    chunk = pa.array([bytes(RECORD_BYTES)] * 8000, pa.large_binary())
    chunks = layout.task_bytes // chunk.nbytes
    most_packets = chunks * chunk.nbytes // (128 << 10)

    def route(draw):
        return list(exchange.send(0, (Routed(draw(), chunk) for _ in range(chunks))))

    to_relays = route(lambda: layout.rows(*rng.integers([1000, layout.sizes[0, 0]], size=(8000, 2)).T))
    assert 100 < len(to_relays) <= most_packets
    # A relay gets as much as a sender has, but for one stretch of the files.
    ((relay, packet),) = route(lambda: rng.integers(layout.edges[170], size=8000))
    to_writers = list(exchange.relay((relay, [packet])))
    assert 100 < len(to_writers) <= most_packets
    assert sum(packet.records for _, packet in to_writers) == chunks * 8000
    assert len(os.listdir(tmp_path / "attempts")) == 3


@pytest.mark.parametrize("sends_data", [False, True])
@pytest.mark.parametrize("sorted_input", [False, True])
def test_relays_deliver_everything_and_share_the_work(tmp_path, monkeypatch, sorted_input, sends_data):
    monkeypatch.setattr(shuffle, "MOST_PACKETS", 8)
    rows = np.arange(64_000) if sorted_input else np.random.default_rng(0).permutation(64_000)
    exchange = Shuffle.to(np.arange(65) * 1000, Scratch(str(tmp_path)), shuffle.TASK_BYTES, sends_data)
    records = pa.array([b"x"] * 1000, pa.large_binary())

    sent = [
        each
        for task in range(64)
        for each in exchange.send(task, [Routed(rows[task * 1000 :][:1000], records)])
    ]
    assert len(sent) <= 64 * 8
    assert np.bincount([relay for relay, _ in sent], [packet.records for _, packet in sent]).max() < 1200
    relayed = [each for relay, packet in sent for each in exchange.relay((relay, [packet]))]
    received = [exchange.receive([packet for to, packet in relayed if to == file]).rows for file in range(64)]
    assert (np.sort(received) == np.arange(64_000).reshape(64, -1)).all()
    assert (tmp_path / "attempts").exists() != sends_data


def test_no_packet_for_a_runner_s_own_shuffle_outgrows_an_element_of_dataflow():
    records = pa.array([np.random.default_rng(0).bytes(1 << 20)] * 30, pa.large_binary())
    exchange = Shuffle.to(np.array([0, 30]), MemoryScratch(), shuffle.TASK_BYTES, True)
    packets = [packet for _, packet in exchange.send(0, [Routed(np.arange(30), records)])]
    assert max(len(packet.data) for packet in packets) < 10 << 20
    assert exchange.receive(packets).records.equals(records)


def test_many_small_files_are_read_by_few_tasks(tmp_path):
    write_splits(tmp_path / "in", {"train": sorted_records({0: 900, 1: 100})}, files=200)
    tasks = {}
    balance(
        tmp_path / "in",
        tmp_path / "out",
        "label",
        progress=lambda step, _, total: tasks.update({step: total}),
    )
    assert tasks["IndexRecords"] == tasks["Route"] == 1


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 20)), min_size=1, max_size=8), st.integers(1, 9)
)
def test_the_shards_stretches_cover_each_copy_once(strata, count):
    written, block_rows = np.array(strata).T
    first, taken = np.array(
        [shards.stretch(written, block_rows, shard, count) for shard in range(count)]
    ).swapaxes(0, 1)
    assert (first == taken.cumsum(axis=0) - taken).all()
    assert (taken.sum(axis=0) == written).all()
    assert (np.ptp(taken, axis=0) <= np.where(written < count * block_rows, block_rows, 1)).all()
