"""Work that grows with the data, and no faster. The benchmarks time it; these tests count it."""

import os

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import sorted_records
from tests.support.runs import without_beam
from tfx_balance.planning.plan import Plan
from tfx_balance.strata import Strata
from tfx_balance.writing.cut.positions import positions
from tfx_balance.writing.runners import LocalRunner, combine, shuffle
from tfx_balance.writing.runners.job import Job, Send
from tfx_balance.writing.runners.scratch import MemoryScratch, Scratch
from tfx_balance.writing.runners.shuffle import Routed
from tfx_balance.writing.store import shards
from tfx_balance.writing.store.layout import PoolLayout

ROW = np.dtype([("row", "<i8")])
RECORD_BYTES = 1000


def layout_for(total_bytes, classes=1000):
    natural = np.array([[*[total_bytes // RECORD_BYTES // classes] * classes, 0]])
    labels = list(range(classes))
    strata, sizes = Strata("label", "classes", labels, labels, labels), np.full(classes + 1, RECORD_BYTES)
    return PoolLayout.of(
        Plan(0, strata, ["train"], [True], natural, natural, natural, natural, sizes, natural), 0 * natural
    )


def sends(outputs):
    return [output for output in outputs if isinstance(output, Send)]


@pytest.mark.parametrize("terabytes", [1, 100])
def test_packets_and_files_per_byte_do_not_grow_with_the_plan(tmp_path, terabytes):
    """One task's worth of real records takes both levels of the exchange."""
    layout, rng = layout_for(terabytes * 10**12), np.random.default_rng(0)
    transport = shuffle.Transport(Scratch(str(tmp_path)), False, ROW, layout.task_bytes)
    fan = int(np.ceil(np.sqrt(len(layout.edges) - 1)))
    chunk = pa.array([bytes(RECORD_BYTES)] * 8000, pa.large_binary())
    chunks = layout.task_bytes // chunk.nbytes
    most_packets = chunks * chunk.nbytes // (128 << 10)

    def route(draw):
        rows = (draw() for _ in range(chunks))
        return sends(
            transport.send(0, (Routed(layout.file_of(each), each.view(ROW), chunk) for each in rows), fan)
        )

    assert (
        100
        < len(route(lambda: layout.rows(*rng.integers([1000, layout.sizes[0, 0]], size=(8000, 2)).T)))
        <= most_packets
    )
    # A relay gets as much as a sender has, but for one stretch of the files.
    (to_relay,) = route(lambda: rng.integers(layout.edges[170], size=8000))
    to_writers = sends(transport.relay(to_relay.task, [to_relay.value]))
    assert 100 < len(to_writers) <= most_packets
    assert sum(send.value.entries for send in to_writers) == chunks * 8000
    assert len(os.listdir(tmp_path / "attempts")) == 3


@pytest.mark.parametrize("sends_data", [False, True])
@pytest.mark.parametrize("sorted_input", [False, True])
def test_relays_deliver_everything_and_share_the_work(tmp_path, monkeypatch, sorted_input, sends_data):
    monkeypatch.setattr(shuffle, "MOST_PACKETS", 8)
    rows = np.arange(64_000) if sorted_input else np.random.default_rng(0).permutation(64_000)
    rows, job = rows.reshape(64, -1), Job(Scratch(str(tmp_path)), sends_data)

    def route(task):
        yield Routed(rows[task] // 1000, rows[task].view(ROW))

    received = shuffle.shuffle(job, "Rows", ROW, 64, route, 64, lambda task, got: got.entries["row"])
    sent = [each for task in range(64) for each in sends(job.steps[0].function(task, []))]
    assert len(sent) <= 64 * 8
    assert np.bincount([s.task for s in sent], [s.value.entries for s in sent]).max() < 1200
    LocalRunner().run(job)
    assert (np.sort(received.all()) == np.arange(64_000).reshape(64, -1)).all()
    assert any((tmp_path / "attempts").iterdir()) != sends_data


def test_no_packet_for_a_runner_s_own_shuffle_outgrows_an_element_of_dataflow():
    records = pa.array([np.random.default_rng(0).bytes(1 << 20)] * 30, pa.large_binary())
    transport = shuffle.Transport(MemoryScratch(), True, ROW, shuffle.TASK_BYTES)
    packets = [
        s.value
        for s in sends(transport.send(0, [Routed(np.zeros(30, int), np.arange(30).view(ROW), records)]))
    ]
    assert max(len(packet.data) for packet in packets) < 10 << 20
    assert transport.receive(packets).records.equals(records)


@pytest.mark.parametrize("tasks", [1, 2, 3, 10])
def test_values_are_combined_in_a_tree(monkeypatch, tasks):
    monkeypatch.setattr(combine, "WIDTH", 3)
    job = Job(MemoryScratch())
    whole = job.once(
        "Sum", combine.combine(job, "List", tasks, lambda task: [task], lambda some: [list(some)])
    )
    LocalRunner().run(job)

    def leaves(tree):
        assert len(tree) <= 3
        return [leaf for each in tree for leaf in (leaves(each) if isinstance(each, list) else [each])]

    assert leaves(whole.value) == [*range(tasks)]


def test_many_small_files_are_read_by_few_tasks(tmp_path):
    tasks = {}
    runner = LocalRunner(lambda step, done, total: tasks.update({step: total}))
    without_beam(tmp_path, sorted_records({0: 900, 1: 100}), files=200, runner=runner)
    assert set(tasks.values()) == {1}


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=9),
        min_size=1,
        max_size=5,
    )
)
def test_positions_count_the_records_ahead_in_each_sequence(by_task):
    job = Job(MemoryScratch())
    of_task = positions(job, "Test", len(by_task), lambda task: tuple(np.array(by_task[task]).T), 20)
    found = job.map("Finish", len(by_task), of_task)
    LocalRunner().run(job)
    expected, ahead = [], [0] * 4
    for sequence, records in (item for items in by_task for item in items):
        expected.append(ahead[sequence])
        ahead[sequence] += records
    assert np.concatenate(found.all()).tolist() == expected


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
