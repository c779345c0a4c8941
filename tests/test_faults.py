"""Retries, crashes and damage: none may change a batch unnoticed."""

import gzip
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support import BEAM_ARGS, examples_at, execute, record, sorted_records, take, write_examples
from tfx_balance import ArtifactError, BalanceError, Equal, balanced_input_fn, eval_input_fn
from tfx_balance.artifact import files, tfrecords
from tfx_balance.artifact.blocks import INDEX_ENTRY
from tfx_balance.writing import count, write

ARGUMENTS = {"split_ratios": {"train": 3, "eval": 1}}


def contents(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()
    }


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    noise = np.random.default_rng(0).bytes
    records = [record(blob=noise(100)) + each for each in sorted_records({"a": 400, "b": 40, "c": 8})]
    return write_examples(tmp_path_factory.mktemp("input"), {"all": records}, files=3)


@pytest.fixture(scope="module")
def good(examples, tmp_path_factory):
    return execute(examples, tmp_path_factory.mktemp("good"), **ARGUMENTS).root


@pytest.fixture
def copy(good, tmp_path):
    return Path(shutil.copytree(good, tmp_path / "copy"))


def batches(root, **arguments):
    return take(balanced_input_fn(f"{root}/Split-train/*", Equal(30), **arguments), 40)[0]


def test_bundles_that_run_twice_change_nothing(examples, good, tmp_path):
    twice = execute(
        examples, tmp_path, beam_args=[*BEAM_ARGS, "--direct_runner_bundle_repeat=1"], **ARGUMENTS
    )
    assert contents(twice.root) == contents(good)


def test_output_that_is_delivered_twice_changes_nothing(examples, good, tmp_path, monkeypatch):
    route = write.Writer.route_file
    monkeypatch.setattr(write.Writer, "route_file", lambda *args: [*route(*args), *route(*args)])
    assert contents(execute(examples, tmp_path, **ARGUMENTS).root) == contents(good)


def test_bundles_that_fail_once_in_mid_write_change_nothing(examples, good, tmp_path, monkeypatch):
    """The local runner does not retry, so this does what a distributed one would."""
    failures, real_write = [], tf.io.gfile.GFile.write

    def failing_write(file, data):
        real_write(file, data[: len(data) // 2])
        failures.append(file.name)
        raise ConnectionError

    def retried(function):
        def call(*args):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(ConnectionError):
                patch.setattr(tf.io.gfile.GFile, "write", failing_write)
                list(function(*args) or ())
            return function(*args)

        return call

    for owner, name in ((count, "count_file"), (write.Writer, "route_file"), (write.Writer, "run_task")):
        monkeypatch.setattr(owner, name, retried(getattr(owner, name)))
    assert contents(execute(examples, tmp_path, **ARGUMENTS).root) == contents(good)
    assert len(failures) == 3 + 3 + 5


def test_output_that_a_runner_loses_fails_the_run(examples, tmp_path, monkeypatch):
    route = write.Writer.route_file
    monkeypatch.setattr(
        write.Writer, "route_file", lambda writer, file, *rest: route(writer, file, *rest) if file else []
    )
    with pytest.raises(RuntimeError, match="The runner lost data"):
        execute(examples, tmp_path, **ARGUMENTS)


KILL = """
import os, signal
from tfx_balance.writing import shards
write = shards.Shards.write
shards.Shards.write = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"


@pytest.mark.parametrize(
    ("fault", "status"), [(KILL, -signal.SIGKILL), (FULL_DISK, 1)], ids=["killed", "full disk"]
)
def test_a_broken_run_leaves_nothing_readable_and_a_rerun_succeeds(examples, good, tmp_path, fault, status):
    # A whole artifact from an earlier attempt must not survive either.
    execute(examples, tmp_path, split_ratios={"train": 1, "other": 1})
    run = f"execute(examples_at({examples.uri!r}, ['all']), {str(tmp_path)!r}, **{ARGUMENTS})"
    code = f"from tests.support import *\n{fault}\n{run}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert fault is KILL or "File too large" in done.stderr
    with pytest.raises(ArtifactError, match="may not have finished"):
        batches(tmp_path / "balanced_examples")
    assert contents(execute(examples, tmp_path, **ARGUMENTS).root) == contents(good)


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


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
    path = Path(shutil.copytree(examples.uri, tmp_path / "in"), "Split-all", "data-001.gz")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BalanceError, match=r"data-001\.gz is truncated, corrupt"):
        execute(examples_at(tmp_path / "in", ["all"]), tmp_path, **ARGUMENTS)


def test_no_cut_of_a_gzip_file_goes_unnoticed(tmp_path):
    records = sorted_records({"a": 40})
    data = b"".join(gzip.compress(b"".join(tfrecords.frame(half))) for half in (records[:1], records[1:]))
    (tmp_path / "two-members.gz").write_bytes(data)
    assert [r for chunk in tfrecords.read(f"{tmp_path}/two-members.gz") for r in chunk] == records
    data = tfrecords.compress(tfrecords.frame(records))
    for length in range(len(data)):
        (tmp_path / "cut.gz").write_bytes(data[:length])
        with pytest.raises(BalanceError, match="truncated"):
            list(tfrecords.read(f"{tmp_path}/cut.gz"))


@pytest.mark.parametrize("change", [lambda records: records[:-1], lambda records: records * 2])
def test_input_that_changes_between_the_passes_is_refused(tmp_path, monkeypatch, change):
    records, count_file = sorted_records({"a": 9, "b": 3}), count.count_file

    def count_and_change(file, path, *rest):
        count_file(file, path, *rest)
        files.write(path, tfrecords.compress(tfrecords.frame(change(records))))

    monkeypatch.setattr(count, "count_file", count_and_change)
    with pytest.raises(BalanceError, match="changed while ClassBalancer read it"):
        execute(write_examples(tmp_path / "in", {"train": records}), tmp_path)


def test_damage_to_any_file_is_refused_or_changes_no_batch(good, copy):
    expected, rng, refused = batches(good), np.random.default_rng(0), set()
    for name, data in contents(good).items():
        flips = [flipped(data, int(rng.integers(len(data))), int(rng.integers(8))) for _ in range(12)]
        of_train = "train" in name or "manifest" in name
        for damaged in [None, data[:-1], b"", *(flips if of_train and "Split-" not in name else flips[:1])]:
            (copy / name).unlink() if damaged is None else (copy / name).write_bytes(damaged)
            try:
                assert (batches(copy) == expected).all()
                assert not of_train or (damaged in flips and "Split-" in name)
            except ArtifactError as error:
                assert os.path.basename(name) in str(error)
                refused.add(os.path.basename(name))
        (copy / name).write_bytes(data)
    assert refused == {"manifest.json", "index.bin", "blocks-00000.bin", "data_tfrecord-00000-of-00001.gz"}


def test_a_flipped_bit_stops_a_stream_and_a_pass(copy):
    path = copy / "balance" / "pools-train" / "blocks-00000.bin"
    path.write_bytes(flipped(path.read_bytes(), 20_000))
    with pytest.raises(tf.errors.OpError, match=r"blocks-00000\.bin fails its checksum"):
        batches(copy, memory_budget=10_000)
    with pytest.raises(tf.errors.OpError, match=r"blocks-00000\.bin fails its checksum"):
        list(eval_input_fn(f"{copy}/Split-train/*", 10))


def test_a_newer_format_is_refused(copy):
    (copy / "balance" / "manifest.json").write_text('{"format_version": 2, "anything": "else"}')
    with pytest.raises(ArtifactError, match=r"format version 2.* upgrade"):
        batches(copy)


def rewrite_manifest(root, change):
    """Changes the manifest and mends its checksum, as docs/format.md defines it."""
    path = root / "balance" / "manifest.json"
    document = json.loads(path.read_text())
    change(document["content"])
    text = json.dumps(document["content"], sort_keys=True, separators=(",", ":"))
    path.write_text(json.dumps({**document, "sha256": hashlib.sha256(text.encode()).hexdigest()}))


def test_nothing_in_an_artifact_leads_outside_it(good, copy):
    assert not any(os.fsencode(Path(good).parent) in data for data in contents(good).values())
    rewrite_manifest(copy, lambda content: content["splits"].update({"../../x": content["splits"]["train"]}))
    assert (batches(copy) == batches(good)).all()
    with pytest.raises(ArtifactError):
        balanced_input_fn(f"{copy}/Split-../../x/*", Equal(3))

    path = copy / "balance" / "pools-train" / "index.bin"
    index = np.frombuffer(path.read_bytes(), INDEX_ENTRY).copy()
    index["file"] = 7
    path.write_bytes(index.tobytes())
    digest = hashlib.sha256(index.tobytes()).hexdigest()
    rewrite_manifest(copy, lambda content: content["splits"]["train"].update(index_sha256=digest))
    with pytest.raises(ArtifactError, match="names a pool file that the manifest does not have"):
        batches(copy)


def test_reading_unpickles_nothing(good):
    code = f"""
import sys, tensorflow
from tfx_balance import ClassSummary, Equal, balanced_input_fn
loads = []
sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and loads.append(arguments))
next(iter(balanced_input_fn("{good}/Split-train/*", Equal(3))))
assert not loads, loads
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_many_small_chunks_change_nothing(examples, good, tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecords, "CHUNK_BYTES", 100)
    assert contents(execute(examples, tmp_path, **ARGUMENTS).root) == contents(good)
