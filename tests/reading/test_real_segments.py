"""Streaming with segments as large as a user's. The other tests in this process make them tiny."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from tfx_balance import ClassBlocks, Equal, Tempered, balance, balanced_batches, eval_batches
from tfx_balance.reading.budget import Budget

pytestmark = pytest.mark.usefixtures("real_segments")

ROWS, WIDTH = 10_000, 1000
SMALL_BUDGET, LARGE_BUDGET = 1, 10**9


def vectors(ids):
    return (ids[:, None] + np.arange(WIDTH) % 7).astype(np.float32)


def labels(ids):
    return (ids % 4 == 0) + (ids % 100 == 0).astype(np.int64)


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    """40 MB of decoded records, in classes of 7,500, 2,400 and 100."""
    ids = np.arange(ROWS)
    vector = pa.FixedSizeListArray.from_arrays(vectors(ids).ravel(), WIDTH)
    table = pa.table({"id": ids, "vector": vector, "label": labels(ids)})
    return balance({"train": table}, tmp_path_factory.mktemp("wide"), "label", per_class=None).files("train")


def checked_ids(batches, steps=None):
    """The ids of each batch, once its vectors and its y are found to be theirs."""
    found = []
    for features, y in itertools.islice(batches, steps):
        ids = features["id"].ravel()
        assert np.array_equal(features["vector"], vectors(ids)) and np.array_equal(y, labels(ids))
        found.append(ids.tolist())
    return found


def test_the_small_budget_streams_the_records_in_several_large_segments():
    budget, decoded_bytes = Budget.of(SMALL_BUDGET, is_local=True), ROWS * WIDTH * 4
    assert budget.all_rows < decoded_bytes
    assert 10**6 < budget.segment < decoded_bytes / 4


@pytest.mark.parametrize("recipe", [Equal(192), Tempered(200, 0.5), ClassBlocks(2, 100)], ids=repr)
def test_streamed_batches_are_those_from_memory(pattern, recipe):
    in_memory = checked_ids(balanced_batches(pattern, recipe, memory_budget=LARGE_BUDGET), 130)
    assert checked_ids(balanced_batches(pattern, recipe, memory_budget=SMALL_BUDGET), 130) == in_memory


def test_a_state_from_inside_a_segment_goes_on_with_the_next_batch(pattern):
    first, second = (
        balanced_batches(pattern, Equal(192), worker=1, workers=3, memory_budget=SMALL_BUDGET)
        for _ in range(2)
    )
    checked_ids(first, 23)
    second.load_state_dict(first.state_dict())
    assert checked_ids(second, 40) == checked_ids(first, 40)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_pass_gives_each_record_once_in_the_same_order(pattern, workers):
    def shares(budget):
        return [
            checked_ids(eval_batches(pattern, 300, worker=worker, workers=workers, memory_budget=budget))
            for worker in range(workers)
        ]

    streamed = shares(SMALL_BUDGET)
    assert streamed == shares(LARGE_BUDGET)
    assert sorted(each for share in streamed for batch in share for each in batch) == list(range(ROWS))
