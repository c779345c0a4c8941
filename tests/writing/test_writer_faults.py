"""Retries, crashes and changing input: none may change the artifact unnoticed."""

import gzip
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.components import BEAM_ARGS, examples_at, execute, write_examples
from tests.support.records import contents, record, sorted_records, write_tfrecords
from tests.support.runs import without_beam
from tfx_balance import ArtifactError, BalanceError, ClassSummary
from tfx_balance.storage import files
from tfx_balance.writing.cut import steps
from tfx_balance.writing.threads import ThreadRunner

ARGUMENTS = {"split_ratios": {"train": 3, "eval": 1}}
NOISE = np.random.default_rng(0).bytes
RECORDS = [
    record(blob=NOISE(100), user=i % 50) + each
    for i, each in enumerate(sorted_records({"a": 400, "b": 40, "c": 8}))
]
RECORDS += RECORDS[::20]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("input"), {"train": RECORDS}, files=3)


@pytest.fixture(scope="module")
def good(examples, tmp_path_factory):
    return contents(execute(examples, tmp_path_factory.mktemp("good"), **ARGUMENTS).root)


class Unreliable(ThreadRunner):
    """Runs each task through `fault(step, element, run)`, as a cluster on a bad day might."""

    def __init__(self, fault):
        super().__init__(lambda *_: None)
        self.__dict__["fault"] = fault

    def _flat_map(self, step, function, elements):
        return super()._flat_map(step, lambda element: self.fault(step, element, function), elements)


def delivered_twice(step, element, run):
    in_another_order = (element[0], element[1][::-1]) if step in ("Relay", "WritePools") else element
    return [*run(element), *run(in_another_order)]


def abandoned_halfway(step, element, run):
    next(run(element), None)
    return run(element)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("unit", [{}, {"group_key": "user"}])
def test_attempts_that_repeat_or_stop_change_nothing(tmp_path, unit):
    expected = contents(without_beam(tmp_path, RECORDS, 3, **ARGUMENTS, **unit).root)
    for fault in (delivered_twice, abandoned_halfway):
        assert (
            contents(without_beam(tmp_path, RECORDS, 3, runner=Unreliable(fault), **ARGUMENTS, **unit).root)
            == expected
        )


@pytest.mark.usefixtures("small_tasks")
def test_bundles_that_beam_runs_twice_change_nothing(examples, tmp_path):
    twice = execute(
        examples, tmp_path / "2", beam_args=[*BEAM_ARGS, "--direct_runner_bundle_repeat=1"], **ARGUMENTS
    )
    assert contents(twice.root) == contents(without_beam(tmp_path / "1", RECORDS, **ARGUMENTS).root)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(
    ("step", "outputs_lost"),
    [
        ("Route", 1),
        ("Relay", 1),
        *((step, None) for step in ("IndexRecords", "Route", "WritePools", "WriteSplits", "Statistics")),
    ],
)
def test_output_that_a_runner_loses_in_any_step_fails_the_run(tmp_path, step, outputs_lost):
    first = iter([True])

    def lose(name, element, run):
        if name != step or not next(first, False):
            return run(element)
        return list(run(element))[outputs_lost:] if outputs_lost else []

    with pytest.raises(RuntimeError, match="The runner lost data"):
        without_beam(tmp_path, RECORDS, 3, runner=Unreliable(lose), per_class="min", **ARGUMENTS)
    assert not (tmp_path / "balanced_examples/balance/manifest.json").exists()


KILL = """
import os, signal
from tfx_balance.records import tfrecords
tfrecords.compress = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"
RUN = """
import glob, sys
from tfx_balance import engine
from tfx_balance.inputs.sources import Artifact, Sources
from tfx_balance.planning.settings import Settings
sources = Sources.of_artifacts([Artifact(sys.argv[1], {"train": glob.glob(sys.argv[1] + "/*/*")})], "label")
outputs = engine.Outputs(*(f"{sys.argv[2]}/{name}" for name in engine.Outputs._fields))
engine.run(Settings("label", feature_statistics=False), sources, outputs)
"""


@pytest.mark.parametrize(
    ("fault", "status"), [(KILL, -signal.SIGKILL), (FULL_DISK, 1)], ids=["killed", "full disk"]
)
def test_a_broken_run_leaves_nothing_readable_and_a_rerun_succeeds(examples, good, tmp_path, fault, status):
    # A whole artifact from an earlier attempt must not survive either.
    execute(examples, tmp_path, split_ratios={"train": 1, "other": 1})
    done = subprocess.run(
        [sys.executable, "-c", fault + RUN, examples.uri, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    assert fault is KILL or "File too large" in done.stderr
    with pytest.raises(ArtifactError, match="may not have finished"):
        ClassSummary.load(f"{tmp_path}/balanced_examples/Split-train/*")
    assert contents(execute(examples, tmp_path, **ARGUMENTS).root) == good


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-4],
        lambda data: b"",
        lambda data: flipped(data, len(data) // 2),
        lambda data: gzip.compress(flipped(gzip.decompress(data), 50)),
        lambda data: gzip.compress(gzip.decompress(data)[:-1]),
    ],
)
def test_a_damaged_input_file_fails_the_run_and_is_named(examples, tmp_path, damage):
    path = Path(shutil.copytree(examples.uri, tmp_path / "in"), "Split-train", "data-001.gz")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BalanceError, match=r"data-001\.gz is truncated, corrupt"):
        execute(examples_at(tmp_path / "in", ["train"]), tmp_path, **ARGUMENTS)


@pytest.mark.parametrize(
    "change",
    [
        lambda records: records[:-1],
        lambda records: records * 2,
        lambda records: records[::-1],
        lambda records: [*records[:-1], record(label="a", id=99)],
        lambda records: [],
    ],
)
def test_a_file_that_changes_between_the_passes_is_named(tmp_path, monkeypatch, change):
    records, place = sorted_records({"a": 9, "b": 9}), steps.cut

    def change_and_place(*arguments):
        write_tfrecords(tmp_path / "input/Split-train/data-001.gz", change(records[6:12]))
        return place(*arguments)

    monkeypatch.setattr(steps, "cut", change_and_place)
    with pytest.raises(BalanceError, match=r"data-001\.gz changed while ClassBalancer read it"):
        without_beam(tmp_path, records, files=3)
    assert not files.entries(str(tmp_path / "balanced_examples"))
