"""Work that grows with the data, and no faster. The benchmarks time it; these tests count it."""

import itertools
import os

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import sorted_records
from tests.support.runs import without_beam
from tfx_balance import structs
from tfx_balance.planning.plan import Plan
from tfx_balance.strata import Strata
from tfx_balance.writing import beam_runner, exchange, ranking, shards
from tfx_balance.writing.exchange import Exchange, Parcel
from tfx_balance.writing.pool_layout import PoolLayout
from tfx_balance.writing.runners import LocalRunner, Result, Send, Step
from tfx_balance.writing.scratch import Scratch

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
    by_row = Exchange(Scratch(str(tmp_path)), ROW, len(layout.edges) - 1, layout.task_bytes)
    relay, _ = by_row.to("Write", None)
    chunk = pa.array([bytes(RECORD_BYTES)] * 8000, pa.large_binary())
    chunks = layout.task_bytes // chunk.nbytes
    most_packets = chunks * chunk.nbytes // (128 << 10)

    def route(draw):
        rows = (draw() for _ in range(chunks))
        return sends(by_row.send(0, (Parcel(layout.file_of(each), each.view(ROW), chunk) for each in rows)))

    assert (
        100
        < len(route(lambda: layout.rows(*rng.integers([1000, layout.sizes[0, 0]], size=(8000, 2)).T)))
        <= most_packets
    )
    # A relay gets as much as a sender has, but for one stretch of the files.
    (to_relay,) = route(lambda: rng.integers(layout.edges[170], size=8000))
    to_writers = sends(relay.function(to_relay.task, [to_relay.value]))
    assert 100 < len(to_writers) <= most_packets
    assert sum(send.value.entries for send in to_writers) == chunks * 8000
    assert len(os.listdir(tmp_path / "attempts")) == 3


@pytest.mark.parametrize("sorted_input", [False, True])
def test_relays_deliver_everything_and_share_the_work(tmp_path, monkeypatch, sorted_input):
    monkeypatch.setattr(exchange, "MOST_PACKETS", 8)
    by_row = Exchange(Scratch(str(tmp_path)), ROW, 64, 1 << 20)
    rows = (np.arange(64_000) if sorted_input else np.random.default_rng(0).permutation(64_000)).reshape(
        64, -1
    )
    sent = [
        s
        for i, each in enumerate(rows)
        for s in sends(by_row.send(i, [Parcel(each // 1000, each.view(ROW))]))
    ]
    assert len(sent) <= 64 * 8
    assert np.bincount([s.task for s in sent], [s.value.entries for s in sent]).max() < 1200

    steps = by_row.to("Receive", lambda task, addresses: [Result(by_row.receive(addresses).entries["row"])])
    received = LocalRunner().run(1, [Step("Send", lambda task, _: sent), *steps])
    assert (np.sort(received) == np.arange(64_000).reshape(64, -1)).all()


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
def test_ranking_counts_the_records_ahead_on_each_line(tmp_path_factory, by_task):
    dtype = np.dtype([("line", "<i4"), ("count", "<u4"), ("cell", "<u4"), ("size", "<u4"), ("id", "<i8")])
    ordering = Exchange(Scratch(str(tmp_path_factory.mktemp("ranks"))), dtype, len(by_task), 1000)
    ranks, numbers = ranking.Ranking.after("Test", ordering, 100, 4), itertools.count()
    entries = [np.array([(*pair, 0, 1, next(numbers)) for pair in pairs], dtype) for pairs in by_task]
    steps = ranks.steps(
        "Finish", lambda task, own, before: [Result(dict(zip(own["id"], before, strict=True)))]
    )
    results = LocalRunner().run(
        len(entries), [Step("Start", lambda task, _: ranks.start(task, entries[task])), *steps]
    )

    expected, ahead = {}, [0] * 4
    for line, count, _, _, number in structs.join(dtype, entries).tolist():
        expected[number] = ahead[line]
        ahead[line] += count
    assert {k: v for result in results if isinstance(result, dict) for k, v in result.items()} == expected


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


def test_progress_shows_as_beam_metrics(tmp_path):
    pipelines = []

    def make_pipeline():
        pipelines.append(beam.Pipeline(FnApiRunner()))
        return pipelines[-1]

    without_beam(tmp_path, sorted_records({0: 90, 1: 10}), runner=beam_runner.BeamRunner(make_pipeline))
    ours = beam.metrics.MetricsFilter().with_namespace(beam_runner.METRICS_NAMESPACE)
    counters = {
        c.key.metric.name: c.committed for p in pipelines for c in p.result.metrics().query(ours)["counters"]
    }
    stages = ("Count", "RouteRecords", "WritePools", "WriteSplits")
    assert [counters[f"{stage}_records"] for stage in stages] == [100, 100, 100, 180]
    assert counters["WriteSplits_tasks"] == 1
