"""`ClassSummary`."""

import numpy as np
import pytest

from tests.support.components import balance
from tests.support.records import sorted_records
from tfx_balance import ClassSummary, Equal, Ratios, Tempered


def test_counts_weights_and_offsets(tmp_path):
    summary = ClassSummary.load(
        balance(tmp_path, sorted_records({0: 900, 1: 90, 3: 10}), per_class=100).pattern()
    )
    assert (summary.classes, summary.counts, summary.num_outputs) == ([0, 1, 3], {0: 900, 1: 90, 3: 10}, 4)
    assert summary.steps_per_epoch(Equal(30)) == 10
    assert summary.steps_per_epoch(Ratios(4, {3: 1})) == 3
    assert summary.class_weights(Equal(64)) == {0: 1, 1: 1, 3: 1}
    assert summary.class_weights(Tempered(64, 1)) == pytest.approx({0: 1 / 2.7, 1: 1 / 0.27, 3: 1 / 0.03})
    assert summary.class_weights(Ratios(8, {0: 3, 3: 1})) == pytest.approx({0: 2 / 3, 3: 2})
    assert summary.logit_offsets(Equal(64)) == pytest.approx(np.log([2.7, 0.27, 1, 0.03]), abs=1e-6)
    assert summary.logit_offsets(Tempered(64, 1)) == pytest.approx([0] * 4, abs=1e-6)
    assert summary.logit_offsets(Ratios(8, {0: 1, 3: 1})) == pytest.approx(
        np.log([1.8, 1, 1, 0.02]), abs=1e-6
    )
