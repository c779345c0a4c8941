"""With tiny tasks, some buckets stay empty, and some pages of the index hold only replaced records."""

import pytest

from tests.support.records import record
from tests.support.runs import without_beam
from tests.support.sizes import shrink

RATIOS = {"split_ratios": {"train": 2, "eval": 1}}


@pytest.mark.parametrize(
    "cut",
    [
        {**RATIOS, "weight_key": "w", "keep": {"train": {0: 0.5}}},
        {**RATIOS, "separate_duplicates": True},
        {**RATIOS, "time_key": "at"},
        {**RATIOS, "group_key": "at"},
        {"split_times": {"train": (None, 6), "eval": (8, None)}, "time_key": "at"},
    ],
    ids="+".join,
)
def test_tasks_without_work_change_nothing(tmp_path, monkeypatch, cut):
    rows = [record(id=i, label=i % 2, at=i, w=1.5) for i in range(12)]
    first = without_beam(tmp_path / "first", rows, **cut)

    def splits(name):
        arguments = {"id_key": "id", "spans": {"old": 0, "new": 1}, "previous": [first], **cut}
        result = without_beam(tmp_path / name, {"old": rows, "new": rows}, 2, **arguments)
        return [sorted(result.records(split)) for split in ("train", "eval")]

    expected = splits("large")
    shrink(monkeypatch, 500)
    assert splits("tiny") == expected
