"""The same records in the same order, on every runner and file system."""

import os

import numpy as np
import pytest
import tensorflow as tf

from tests.support import TWO_PROCESSES, execute, record, sorted_records, take, write_examples
from tfx_balance import BalanceError, Equal, balanced_input_fn, eval_input_fn
from tfx_balance.writing import exchange

ARGUMENTS = {
    "split_ratios": {"train": 3, "eval": 1},
    "per_class": 2000,
    "seed": 3,
    "feature_statistics": True,
}


def write_input(root):
    """Enough to fill several shards and pool files."""
    noise = np.random.default_rng(0).bytes
    records = [
        record(blob=noise(8).ljust(8000)) + each for each in sorted_records({"a": 3000, "b": 500, "c": 9})
    ]
    return write_examples(root, {"all": records}, files=5)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write_input(tmp_path_factory.mktemp("input"))


@pytest.fixture(scope="module")
def local(examples, tmp_path_factory):
    return execute(examples, tmp_path_factory.mktemp("local"), **ARGUMENTS)


def assert_same(result, local):
    assert len(tf.io.gfile.listdir(f"{result.root}/Split-train")) == 3
    assert all(result.records(split) == local.records(split) for split in ("train", "eval"))
    assert result.report == local.report
    expected = take(balanced_input_fn(local.pattern(), Equal(30)), 20)
    for budget in (10**6, 10**9):
        assert np.array_equal(
            take(balanced_input_fn(result.pattern(), Equal(30), memory_budget=budget), 20), expected
        )
    assert sum(len(y) for _, y in eval_input_fn(result.pattern("eval"), 100)) == 877


def test_two_worker_processes(examples, local, tmp_path):
    assert_same(execute(examples, tmp_path, beam_args=TWO_PROCESSES, **ARGUMENTS), local)


def test_a_refusal_in_a_worker_process_keeps_its_message(tmp_path):
    examples = write_examples(tmp_path / "in", {"train": [record(label=0.5)]})
    with pytest.raises(BalanceError, match=r"^Feature 'label' is not a class label"):
        execute(examples, tmp_path, beam_args=TWO_PROCESSES)


def test_records_may_go_through_the_runners_own_shuffle(examples, local, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "groups_in_memory", lambda pipeline: False)
    assert_same(execute(examples, tmp_path, **ARGUMENTS), local)


@pytest.mark.portable
def test_a_portable_runner(examples, local, tmp_path):
    """scripts/test_portable_runner.sh starts the job server."""
    beam_args = [
        "--runner=PortableRunner",
        f"--job_endpoint={os.environ['BEAM_JOB_ENDPOINT']}",
        "--environment_type=LOOPBACK",
        "--parallelism=2",
        "--sdk_container_image=unused",
    ]
    assert_same(execute(examples, tmp_path, beam_args=beam_args, **ARGUMENTS), local)


def test_a_registered_file_system(local):
    assert_same(execute(write_input("ram://bucket/in"), "ram://bucket/out", **ARGUMENTS), local)


@pytest.mark.object_store
def test_an_s3_server(local):
    """scripts/test_s3.sh starts the server."""
    import tensorflow_io  # noqa: F401

    result = execute(write_input("s3://bucket/in"), "s3://bucket/out", **ARGUMENTS)
    assert_same(result, local)
    assert not tf.io.gfile.exists(f"{result.root}/balance-scratch")
