"""The same records in the same order, on every runner and file system."""

import os
import re

import distributed
import numpy as np
import pytest
from tfx import v1 as tfx

from scripts import object_stores
from scripts.dask_cluster import DaskCluster, Worker
from scripts.hosts import Host
from scripts.processes import LOOPBACK, free_ports, wait_for_port
from tests.modules import jobs
from tests.support.components import (
    BEAM_ARGS,
    TWO_PROCESSES,
    examples_at,
    execute,
    outputs_in,
    run_pipeline,
    write_examples,
)
from tests.support.records import record, sorted_records, write_tfrecords
from tests.support.runs import examples_in, take
from tests.support.sizes import shrink
from tests.support.stores import contents_of, copy_tree
from tfx_balance import BalanceError, ClassBalancer, Equal, balanced_input_fn, eval_input_fn
from tfx_balance.storage import buckets, files

ARGUMENTS = {
    "split_ratios": {"train": 3, "eval": 1},
    "per_class": 2000,
    "seed": 3,
    "id_key": "id",
    "derive_fn": "tests.modules.jobs.derive_weight",
    "weight_key": "weight",
    "keep": {"eval": {"a": 0.5}},
}
ROUTES = pytest.mark.parametrize("route", ["--balance_shuffle=files", "--balance_shuffle=runner"])


@pytest.fixture(scope="module", autouse=True)
def several_tasks():
    """The records then fill several pool files, and pass through relays."""
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, 128 << 10, 4)
        yield


def write_input(root):
    noise = np.random.default_rng(0).bytes
    records = [
        record(blob=noise(8).ljust(150)) + each for each in sorted_records({"a": 3000, "b": 500, "c": 9})
    ]
    return write_examples(root, {"all": records}, files=5)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write_input(tmp_path_factory.mktemp("input"))


@pytest.fixture(scope="module")
def local(examples, tmp_path_factory):
    return execute(examples, tmp_path_factory.mktemp("local"), **ARGUMENTS)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    with DaskCluster(Host(folder), [Worker(Host(folder / str(n))) for n in range(2)]) as cluster:
        yield cluster.start()


def assert_same(result, local):
    assert len(files.entries(f"{result.root}/Split-train")) > 1
    assert contents_of(result.root) == contents_of(local.root)
    reports = (files.read(f"{each.outputs['class_report'].uri}/report.json") for each in (result, local))
    assert next(reports) == next(reports)


def assert_same_batches(result, local):
    expected = take(balanced_input_fn(local.pattern(), Equal(30)), 20, "blob")
    for budget in (10**5, 10**9):
        assert np.array_equal(
            take(balanced_input_fn(result.pattern(), Equal(30), memory_budget=budget), 20, "blob"), expected
        )
    assert sum(len(y) for _, y in eval_input_fn(result.pattern("eval"), 100, weights="none")) == 502


def test_the_local_runner_s_own_shuffle(examples, local, tmp_path):
    assert_same(
        execute(examples, tmp_path, beam_args=[*BEAM_ARGS, "--balance_shuffle=runner"], **ARGUMENTS), local
    )


def test_two_worker_processes(examples, local, tmp_path):
    assert_same(execute(examples, tmp_path, beam_args=TWO_PROCESSES, **ARGUMENTS), local)


@ROUTES
def test_dask(examples, local, dask, tmp_path, route):
    assert_same(
        execute(examples, tmp_path, beam_args=[*dask.beam_args, "--dask_npartitions=2", route], **ARGUMENTS),
        local,
    )


def test_dask_for_one_component_of_a_pipeline(dask, tmp_path):
    write_tfrecords(tmp_path / "data/records.gz", sorted_records({0: 90, 1: 30}))
    example_gen = tfx.components.ImportExampleGen(str(tmp_path / "data"))
    balancer = ClassBalancer(example_gen.outputs["examples"], "label", per_class=7, feature_statistics=False)
    with (
        distributed.Client(dask.address, set_as_default=False) as client,
        distributed.get_task_stream(client) as tasks,
    ):
        run_pipeline([example_gen, balancer.with_beam_pipeline_args(dask.beam_args)], tmp_path / "root")
    assert tasks.data
    assert examples_in(outputs_in(tmp_path / "root")[0]).counts() == {0: 7, 1: 7}


@pytest.mark.parametrize("on_dask", [False, True], ids=["processes", "dask"])
def test_a_refusal_in_a_worker_process_keeps_its_message(tmp_path, request, on_dask):
    examples = write_examples(tmp_path / "in", {"train": [record(label=0.5)]})
    beam_args = request.getfixturevalue("dask").beam_args if on_dask else TWO_PROCESSES
    with pytest.raises(BalanceError, match=r"^Feature 'label' is not a class label"):
        execute(examples, tmp_path, beam_args=beam_args)


def test_dask_spreads_the_work_of_a_single_file_and_keeps_no_client(dask, tmp_path):
    examples = write_examples(tmp_path / "in", {"train": sorted_records({0: 9000, 1: 3000}, blob="x" * 100)})
    with distributed.Client(dask.address, set_as_default=False) as client:
        client.run(jobs.note_steps)
        execute(examples, tmp_path, beam_args=dask.beam_args)
        steps = client.run(jobs.noted_steps).values()
        clients = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.clients))
        assert set(clients) == {"fire-and-forget", client.id}
    assert sorted(each.count("IndexRecords") for each in steps) == [0, 1]
    assert all({"WritePools", "WriteSplits"} <= set(each) for each in steps)


def test_a_lost_dask_scheduler_is_an_error_and_no_empty_result(dask, tmp_path):
    """Stays the last test on Dask, since it leaves the cluster dead."""
    records = sorted_records({0: 9, 1: 9}, scheduler=dask.scheduler.pid)
    examples = write_examples(tmp_path / "in", {"train": records})
    with pytest.raises(RuntimeError, match="The Dask scheduler was lost"):
        execute(examples, tmp_path, beam_args=dask.beam_args, derive_fn=jobs.kill_scheduler)


@pytest.mark.portable
@ROUTES
def test_prism(examples, local, tmp_path, route):
    """scripts/test_prism.sh builds the job server."""
    host, (port,) = Host(tmp_path / "prism"), free_ports(1)
    beam_args = [
        "--runner=PortableRunner",
        f"--job_endpoint={LOOPBACK}:{port}",
        "--environment_type=LOOPBACK",
        "--sdk_container_image=unused",
        route,
    ]
    with host.running("prism", [os.environ["PRISM"], f"--job_port={port}", "--serve_http=false"]) as prism:
        wait_for_port(prism, LOOPBACK, port, host.log("prism"))
        assert_same(execute(examples, tmp_path, beam_args=beam_args, **ARGUMENTS), local)


def test_a_file_system_that_only_tensorflow_knows(examples, local):
    source = copy_tree(examples.uri, "ram://bucket/in")
    result = execute(examples_at(source, ["all"]), "ram://bucket/out", **ARGUMENTS)
    assert_same(result, local)
    assert_same_batches(result, local)
    files.remove_tree("ram://bucket")


@pytest.mark.object_store
@pytest.mark.parametrize("store", [object_stores.s3, object_stores.gcs])
def test_an_object_store(examples, local, tmp_path, store, monkeypatch):
    with store(Host(tmp_path)) as bucket, bucket.as_default():
        buckets.forget()
        source = examples_at(copy_tree(examples.uri, f"{bucket.root}/in"), ["all"])
        bucket.proxy.reset(fail_every=7, cut_every=11)
        result = execute(source, f"{bucket.root}/out", **ARGUMENTS)
        # The local runner's scratch files stay on this disk, and it does not fetch the pools that it wrote.
        assert not [
            each for each in bucket.proxy.requests() if re.match(r"0 (PUT .*scratch|GET .*blocks)", each.line)
        ]
        assert_same(result, local)
        assert_same_batches(result, local)

        monkeypatch.setattr(buckets, "RETRIES", 1)
        buckets.forget()
        bucket.proxy.reset(fail_every=1, only="blocks")
        with pytest.raises(
            Exception, match=rf"The object store failed on {result.root}/balance/pools-train/"
        ):
            take(balanced_input_fn(result.pattern(), Equal(30), memory_budget=10**5), 500)
        buckets.forget()
