"""Stored format-3 artifacts and their batches. Neither may change, on any TFX line or NumPy release.

`python -m tests.artifact.test_format_3` wrote tests/fixtures/format-3 and format-3.json, from `CASES`. Once the format
is released, never run that again: a new format gets a fixture of its own.
"""

import itertools
import json
import shutil
import tempfile

import pytest

from tests.support.records import record
from tests.support.runs import FIXTURES, examples_in, without_beam
from tfx_balance import BalanceError, ClassSummary, Equal, balanced_batches, eval_batches
from tfx_balance.artifact.check import check

FIXTURE = FIXTURES / "format-3"
CUT = {"split_ratios": {"train": 3, "eval": 1}}
# By name: ClassBalancer's arguments, and what a later day may change without moving a record.
CASES = {
    "content": ({"weight_key": "w", "keep": {"eval": {"common": 0.5}}}, {"label": "other", "w": 1.0}),
    "ids": ({"id_key": "key"}, {"x": -1.0}),
    "groups": ({"group_key": ["farm", "pen"]}, {"x": -1.0}),
    "separate": ({"separate_duplicates": True}, {}),
}


def records(**changes):
    rows = (
        {"n": i, "key": f"k{i}", "x": i / 4, "w": 1 + i % 3 / 2, "farm": f" Färm {i % 9}", "pen": i % 5 + 0.5}
        | {"label": "common" if i % 6 else "rare"}
        for i in range(120)
    )
    return [record(**row | (changes if row["n"] % 7 == 0 else {})) for row in rows]


def observe(case):
    stored = examples_in(FIXTURE / case)

    def first(batches):
        return [
            [x["n"].ravel().tolist(), *(each.tolist() for each in more)]
            for x, *more in itertools.islice(batches, 4)
        ]

    summary = ClassSummary.load(stored.pattern())
    return {
        "summary": [summary.y, summary.counts],
        "train": sorted(set(stored.values("n"))),
        "batches": first(
            balanced_batches(stored.pattern(), Equal(6), seed=7, start_step=10**6, weights="natural")
        ),
        "eval": first(eval_batches(stored.pattern("eval"), 1000, weights="natural")),
    }


def expected(case):
    return json.loads(FIXTURE.with_suffix(".json").read_text())[case]


@pytest.mark.parametrize("case", CASES)
def test_the_stored_artifact_is_whole_and_gives_the_stored_batches(case):
    assert check(str(FIXTURE / case)) == []
    assert observe(case) == expected(case)


@pytest.mark.parametrize("case", CASES)
def test_the_stored_ledgers_and_sketch_still_know_the_records(case, tmp_path):
    """With another seed, only the stored keys can give the same splits."""
    (arguments, changes), stored = CASES[case], examples_in(FIXTURE / case)
    later = without_beam(tmp_path / "held", records(**changes), previous=[stored], seed=2, **CUT, **arguments)
    assert sorted(set(later.values("n"))) == expected(case)["train"]
    anew = without_beam(tmp_path / "anew", records(), seed=2, **CUT, **arguments)
    with pytest.raises(BalanceError, match="are in different splits"):
        ClassSummary.load(stored.pattern() + anew.pattern())


if __name__ == "__main__":
    shutil.rmtree(FIXTURE, ignore_errors=True)
    for name, (given, _) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(without_beam(folder, records(), seed=1, **CUT, **given).root, FIXTURE / name)
    FIXTURE.with_suffix(".json").write_text(json.dumps({name: observe(name) for name in CASES}) + "\n")
