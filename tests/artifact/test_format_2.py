"""Stored format-2 artifacts and their batches. Neither may change, on any TFX line or NumPy release.

`python -m tests.artifact.test_format_2` wrote tests/fixtures/format-2 and format-2.json on TFX 1.16, from `CASES`. Once
the format is released, never run that again: a new format gets a fixture of its own.
"""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.fixtures import RECIPES
from tests.support.records import record
from tests.support.runs import examples_in, without_beam
from tfx_balance import (
    ClassSummary,
    Equal,
    Phases,
    Progressive,
    RepeatFactors,
    Tempered,
    balanced_batches,
    eval_batches,
)
from tfx_balance.artifact import manifest
from tfx_balance.artifact.check import check

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-2"
LABELS = ["common"] * 600 + ["medium"] * 60 + ["small"] * 14 + ["räre"] * 6 + [None] * 4
CUT = {"split_ratios": {"train": 3, "eval": 1}, "seed": 1}

# By name: the records, ClassBalancer's arguments, and the recipes.
CASES = {
    "classes": (
        [record(id=i, label=label, padding=bytes(200)) for i, label in enumerate(LABELS)],
        {**CUT, "per_class": 400},
        [*RECIPES, Progressive(8, 5), Phases({0: Tempered(8, 1), 3: Equal(8)})],
    ),
    "bins": (
        [
            record(id=i, label=i * i / 64, side="ab"[i % 2] if i % 5 else None, patient=i // 2)
            for i in range(90)
        ],
        {**CUT, "bins": [0, 30, 130], "attributes": ["side"], "group_key": "patient"},
        [Equal(6)],
    ),
    "labels": (
        [record(id=i, label=[k for k in (2, 3, 7) if i % k == 0], tokens=[i] * (i % 3)) for i in range(90)],
        {**CUT, "multi_label": True},
        [RepeatFactors(6, 0.5)],
    ),
}


def first(batches, steps):
    return [[features["id"].ravel().tolist(), y.tolist()] for features, y in itertools.islice(batches, steps)]


def splits_of(root):
    return [sorted(examples_in(root).values("id", name)) for name in ("train", "eval")]


def observe(case, **arguments):
    train, held_out = (f"{FIXTURE}/{case}/Split-{name}/*" for name in ("train", "eval"))
    summary = ClassSummary.load(train)
    seen = {
        "summary": repr(
            [
                summary.y,
                summary.counts,
                summary.strata,
                summary.edges,
                sorted(manifest.load(f"{FIXTURE}/{case}").features),
            ]
        ),
        "splits": splits_of(FIXTURE / case),
        "eval": first(eval_batches(held_out, 1000, **arguments), 1),
        "both splits": first(balanced_batches([train, held_out], Equal(8), **arguments), 6),
    }
    for recipe in CASES[case][2]:
        for start, worker, workers in ((0, 0, 1), (10**9, 0, 1), (5, 1, 3)):
            batches = balanced_batches(
                train, recipe, seed=7, start_step=start, worker=worker, workers=workers, **arguments
            )
            seen[f"{recipe} from {start}"] = first(batches, 6)
    return seen


def expected(case):
    return json.loads(FIXTURE.with_suffix(".json").read_text())[case]


@pytest.mark.parametrize("memory_budget", [10**9, 20_000])
@pytest.mark.parametrize("case", CASES)
def test_the_stored_artifact_is_whole_and_gives_the_stored_batches(case, memory_budget):
    assert check(str(FIXTURE / case)) == []
    assert observe(case, memory_budget=memory_budget) == expected(case)


@pytest.mark.parametrize("case", CASES)
def test_the_stored_artifact_holds_its_units_in_place_as_previous(case, tmp_path):
    """With another seed, only the stored fingerprints and hashes can give the same splits."""
    records, arguments, _ = CASES[case]
    result = without_beam(
        tmp_path, records, previous=[examples_in(FIXTURE / case)], **{**arguments, "seed": 2}
    )
    for found, other in zip(splits_of(result.root), reversed(expected(case)["splits"]), strict=True):
        assert found
        assert not set(found) & set(other)


if __name__ == "__main__":
    shutil.rmtree(FIXTURE, ignore_errors=True)
    for case, (records, arguments, _) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(without_beam(folder, records, **arguments).root, f"{FIXTURE}/{case}")
    FIXTURE.with_suffix(".json").write_text(json.dumps({case: observe(case) for case in CASES}) + "\n")
