"""The cut's memory does not grow with the records, since its pages and buckets wait on the disk."""

import collections
import contextlib
import logging
import re
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from tests.support.sizes import shrink
from tfx_balance import BalanceError, balance, eval_batches, split_table
from tfx_balance.writing.cut import steps


def table(rows, different):
    number = np.arange(rows)
    return pa.table(
        {
            "id": number,
            "few": number % 21,
            "x": number % different,
            "at": number % different,
            "label": number % 7 // 5,
        }
    )


def peak_of_the_cut(monkeypatch, *arguments, **options):
    cut, peaks = steps.cut, []

    def traced(*given):
        tracemalloc.start()
        try:
            return cut(*given)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    with monkeypatch.context() as patch:
        patch.setattr(steps, "cut", traced)
        balance(*arguments, per_class=None, **options)
    return peaks[0]


@pytest.mark.parametrize(
    ("different", "options"),
    [
        (10**9, {"id_key": "id"}),
        (10**9, {"time_key": "at"}),
        (10, {"id_key": "id"}),
        (10**9, {"id_key": "few", "time_key": "at"}),
        (10, {"exclude_columns": ["id"]}),
    ],
    ids=["ids", "times", "few contents under many ids", "many versions of few ids", "copies"],
)
def test_four_times_the_records_take_no_more_memory(tmp_path, monkeypatch, different, options):
    shrink(monkeypatch, 1 << 20)
    monkeypatch.setattr("tfx_balance.writing.cut.history.SKETCH_KEYS", 100)
    peaks = []
    for rows in (40_000, 160_000):
        data = [pa.Table.from_batches([each]) for each in table(rows, different).to_batches(2500)]
        first = balance(data[:-1], tmp_path / f"first{rows}", "label", per_class=None, **options)
        peaks.append(
            peak_of_the_cut(monkeypatch, data, tmp_path / str(rows), "label", previous=first, **options)
        )
    assert peaks[1] < 1.6 * peaks[0]


def test_a_record_with_more_copies_than_a_bucket_holds_keeps_them_all_together(tmp_path, monkeypatch):
    shrink(monkeypatch, 20_000, 4)
    x = np.append(np.zeros(3000, int), np.arange(1, 1001))
    data = [pa.table({"x": some, "label": some % 2}) for some in np.split(x, 40)]
    result = balance(data, tmp_path, "label", per_class=None)
    train, held_out = (
        collections.Counter(
            v for features, _ in eval_batches(result.files(name), 500) for v in features["x"].flat
        )
        for name in ("train", "eval")
    )
    assert (train[0], train.total(), held_out.total(), len(held_out)) == (3000, 3400, 600, 600)


def test_the_cut_says_how_much_disk_it_needs_and_fails_clearly_without_it(tmp_path, monkeypatch, caplog):
    shrink(monkeypatch, 100_000)
    with caplog.at_level(logging.INFO, "tfx_balance"):
        balance(table(10_000, 10**9), tmp_path / "enough", "label")
    assert f"Cutting the splits needs up to 3 MB of disk in {tmp_path}" in caplog.text

    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(BalanceError, match=r"needs up to 3 MB of disk in .* which has 1 MB free\. Free some"):
        balance(table(10_000, 10**9), tmp_path / "full", "label")
    assert not (tmp_path / "full").exists()


@pytest.mark.parametrize(
    ("different", "options"),
    [
        (10**9, {"id_key": "id", "time_key": "at"}),
        (10, {"id_key": "id"}),
        (1, {"exclude_columns": ["id", "few"], "separate_duplicates": True}),
    ],
)
def test_the_disk_never_holds_more_than_the_cut_said(tmp_path, monkeypatch, caplog, different, options):
    shrink(monkeypatch, 1 << 20)
    used = []

    def measure(*_):
        with contextlib.suppress(FileNotFoundError):
            used.append(
                sum(each.stat().st_size for name in ("cut", "places") for each in tmp_path.rglob(f"{name}/*"))
            )

    data = [pa.Table.from_batches([each]) for each in table(40_000, different).to_batches(5000)]
    with caplog.at_level(logging.INFO, "tfx_balance"):
        balance(data, tmp_path, "label", progress=measure, **options)
    said = int(re.search(r"needs up to (\d+) MB", caplog.text)[1]) * 10**6
    assert said / 3 < max(used) <= said


def test_spans_as_large_as_a_time_of_day_keep_their_order(tmp_path):
    for span, version in ((20261201000000, "old"), (20270101000000, "new")):
        rows = "".join(f"{i},{version} {i},{i % 2}\n" for i in range(20))
        (tmp_path / f"day-{span}.csv").write_text(f"id,note,label\n{rows}")
    parts = split_table(f"{tmp_path}/day-{{SPAN}}.csv", "label", id_key="id")
    assert {note.split()[0] for part in parts.values() for note in part["note"].to_pylist()} == {"new"}
