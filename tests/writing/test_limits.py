"""The limits in docs/reference/component.md, at their real values. test_balancer.py has those on arguments."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.components import balance, examples_at, execute
from tests.support.records import record, sorted_records
from tests.support.runs import without_beam
from tfx_balance import BalanceError, ClassSummary, Equal, limits, split_table
from tfx_balance.planning.plan import make_plan
from tfx_balance.planning.settings import Settings
from tfx_balance.records import tfrecords
from tfx_balance.strata import Strata
from tfx_balance.writing.cut.groups import check_limits


def test_more_than_a_million_labels_are_refused_before_the_file_ends(tmp_path):
    template = record(label="0000000")
    records = [template.replace(b"0000000", b"%07d" % i) for i in range(1_000_001)]
    (tmp_path / "Split-train").mkdir()
    # Were the rest of the file read, it would be refused as corrupt.
    frames = tfrecords.framed(records + records[:300_000])
    (tmp_path / "Split-train" / "data").write_bytes(b"".join([*frames, b"?" * 99]))
    with pytest.raises(BalanceError, match="not a class label: it has more than 1,000,000 values"):
        execute(examples_at(tmp_path, ["train"]), tmp_path / "out")


def test_a_label_that_is_nearly_an_id_is_refused_unless_classes_lists_it(tmp_path):
    records = sorted_records({0: 3, **dict.fromkeys(range(1, 60), 1)})
    with pytest.raises(BalanceError, match="not a class label: 62 records have 60 different values"):
        balance(tmp_path, records)
    assert len(balance(tmp_path, records, classes=range(60)).counts()) == 60


def test_a_long_label_is_refused(tmp_path):
    with pytest.raises(BalanceError, match="not a class label: a value has 1,001 bytes"):
        balance(tmp_path, sorted_records({"a" * 1001: 1, "b": 1}))
    assert len(balance(tmp_path, sorted_records({"a" * 1000: 1, "b": 1})).counts()) == 2


@pytest.mark.parametrize(("groups", "cells"), [(10_000_000, 1), (10_000, 4000)])
def test_too_many_groups_are_refused(groups, cells):
    pairs = np.repeat(np.arange(groups + 1, dtype=np.uint32), cells).view([("group", "<u4")])
    check_limits(Settings("label", group_key="user"), pairs[:-cells])
    with pytest.raises(BalanceError, match="more than 10,000,000 groups or 40,000,000 pairs"):
        check_limits(Settings("label", group_key="user"), pairs[: groups * cells + 1])


def test_a_group_for_each_record_is_refused_before_the_cut_begins(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 100)
    rows, steps = np.arange(105), set()
    table = pa.table({"user": rows, "label": rows % 2})
    with pytest.raises(BalanceError, match="more than 100 groups"):
        split_table(table, "label", group_key="user", progress=lambda step, done, total: steps.add(step))
    assert "NumberCopies" not in steps
    assert split_table(
        pa.table({"user": rows % 100, "x": rows, "label": rows % 2}), "label", group_key="user"
    )


def test_too_many_counts_are_refused(tmp_path):
    with pytest.raises(BalanceError, match=r"1,000 splits or folds of 20,001 strata .* more than 20,000,000"):
        without_beam(tmp_path, sorted_records({0: 1, 1: 1}), classes=range(20_000), fold=(0, 1000))


def test_a_record_over_64_mib_is_refused(tmp_path):
    with pytest.raises(BalanceError, match=r"data-000\.gz holds a record of 67,1.* the limit is 67,108,864"):
        balance(tmp_path, [record(label=0, blob=bytes(64 << 20)), record(label=1)])
    records = [record(label=0, blob=bytes(63 << 20)), record(label=1)]
    assert sorted(balance(tmp_path, records).records()) == sorted(records)


def test_a_named_per_class_may_not_explode(tmp_path):
    counts = {0: 20_000, **dict.fromkeys(range(1, 60), 5)}
    with pytest.raises(
        BalanceError, match=r"from 20,295 to 1,200,000 records \(59 times\). Use per_class='auto'"
    ):
        balance(tmp_path, sorted_records(counts), per_class="max")
    assert not list(tmp_path.glob("balanced_examples/*"))


@pytest.mark.parametrize(
    ("per_class", "natural", "total"),
    [
        ("max", [10_000] + [1] * 99, 1_000_000),
        ("max", [1_000_000] + [1] * 19, 20_000_000),
        (20_000, [20_000] + [5] * 59, 1_200_000),
    ],
)
def test_growth_that_is_small_or_asked_for_is_allowed(per_class, natural, total):
    classes, natural = list(range(len(natural))), np.array(natural)
    strata = Strata("label", "classes", classes, classes, classes)
    natural = np.append(natural, 0)[None]
    assert (
        make_plan(
            Settings("label", per_class=per_class), strata, ["train"], natural, natural, natural
        ).written.sum()
        == total
    )


def test_logit_offsets_of_huge_labels_are_refused(tmp_path):
    summary = ClassSummary.load(balance(tmp_path, sorted_records({0: 2, 2**63 - 1: 2})).pattern())
    assert summary.class_weights(Equal(2)) == {0: 1, 2**63 - 1: 1}
    with pytest.raises(BalanceError, match="stops at 10,000,000 outputs"):
        summary.logit_offsets(Equal(2))
