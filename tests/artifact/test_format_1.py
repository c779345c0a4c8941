"""A stored format-1 artifact, which every release must open and read in full.

Release 0.1.0 wrote tests/fixtures/format-1 on TFX 1.16, and recorded in format-1.json what it read there.
"""

import collections
import itertools
import json

import pytest

from tests.support.fixtures import FORMAT_1, RECIPES
from tests.support.runs import examples_in
from tfx_balance import ClassSummary, Equal, balanced_batches, eval_batches

STORED = json.loads(FORMAT_1.with_suffix(".json").read_text())
TRAIN, EVAL = (f"{FORMAT_1}/Split-{name}/*" for name in ("train", "eval"))


def pairs(batches, steps=None):
    """The id and y of each record."""
    taken = itertools.islice(batches, steps)
    return [pair for features, y in taken for pair in zip(features["id"].ravel(), y, strict=True)]


def test_the_summary_and_the_splits_are_those_that_were_stored():
    summary, (features, _) = ClassSummary.load(TRAIN), next(iter(eval_batches(TRAIN, 1)))
    assert [summary.y, summary.counts, sorted(features)] == STORED["summary"]
    assert [examples_in(FORMAT_1).values("id", name) for name in ("train", "eval")] == STORED["splits"]


@pytest.mark.parametrize("memory_budget", [10**9, 20_000])
def test_every_record_is_read_with_its_class(memory_budget):
    held_out = pairs(eval_batches(EVAL, 50, memory_budget=memory_budget))
    assert sorted(id for id, _ in held_out) == sorted(STORED["eval"])
    summary, written = ClassSummary.load(TRAIN), examples_in(FORMAT_1)
    expected = set(zip(written.values("id"), map(summary.y.get, written.values("label")), strict=True))
    batches = balanced_batches(TRAIN, Equal(18), memory_budget=memory_budget)
    assert set(pairs(batches, summary.steps_per_epoch(Equal(18)))) == expected


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_one_worker_and_several_read_one_stream(recipe):
    alone = pairs(balanced_batches(TRAIN, recipe), 12)
    resumed = pairs(balanced_batches(TRAIN, recipe), 6)
    for worker in range(3):
        resumed += pairs(balanced_batches(TRAIN, recipe, start_step=2, worker=worker, workers=3), 2)
    assert collections.Counter(resumed) == collections.Counter(alone)
