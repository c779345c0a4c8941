"""A stored format-1 artifact and its batches. Neither may change, on any TFX line or NumPy release.

tests/fixtures/format-1 was written by release 0.1.0 on TFX 1.16, from `INPUT` with `ARGUMENTS`.
"""

import json
from pathlib import Path

import pytest

from tests.support.records import record, sorted_records
from tests.support.runs import examples_in, take
from tfx_balance import (
    ClassBlocks,
    ClassRuns,
    ClassSummary,
    Episodes,
    Equal,
    Ratios,
    SingleClass,
    Tempered,
    balanced_input_fn,
    eval_input_fn,
)

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1"
COUNTS = {"common": 400, "medium": 60, "small": 14, "räre": 6, None: 4}
INPUT = [record(padding=bytes(200)) + each for each in sorted_records(COUNTS)]
ARGUMENTS = {"split_ratios": {"train": 3, "eval": 1}, "per_class": 200, "seed": 1}
RECIPES = [
    Equal(3),
    Equal(18),
    Ratios(10, {"common": 0.55, "small": 0.3, "räre": 0.15}),
    Tempered(16, 0.5),
    ClassBlocks(3, 4),
    SingleClass(8),
    ClassRuns(14, 3),
    Episodes(2, 1, 2),
]


def observe(root, **arguments):
    train, held_out = (f"{root}/Split-{name}/*" for name in ("train", "eval"))
    summary = ClassSummary.load(train)
    seen = {
        "summary": [summary.y, summary.counts, sorted(summary.feature_spec)],
        "splits": [examples_in(root).values("id", name) for name in ("train", "eval")],
        "eval": next(iter(eval_input_fn(held_out, 1000)))[0]["id"].numpy().ravel().tolist(),
    }
    for recipe in RECIPES:
        for start in (0, 10**9):
            dataset = balanced_input_fn(train, recipe, seed=7, start_step=start, **arguments)
            seen[f"{recipe} from {start}"] = [part.tolist() for part in take(dataset, 12)]
    return seen


def expected():
    return json.loads(FIXTURE.with_suffix(".json").read_text())


@pytest.mark.parametrize("memory_budget", [10**9, 20_000])
def test_the_stored_artifact_gives_the_stored_batches(memory_budget):
    assert observe(FIXTURE, memory_budget=memory_budget) == expected()
