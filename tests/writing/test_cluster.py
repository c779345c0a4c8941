"""ClassBalancer on a Dask cluster whose hosts share only an S3 server. `make test-cluster` runs these."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import json
import re
import signal
import sys
import uuid
from pathlib import Path

import distributed
import numpy as np
import pytest

from scripts import hosts, object_stores
from scripts.dask_cluster import DaskCluster, Worker
from scripts.processes import wait_until
from tests.modules import jobs, small_tasks
from tests.support.components import examples_at, execute, write_examples
from tests.support.records import record, value
from tests.support.runs import Balanced
from tests.support.stores import contents_of, copy_tree
from tfx_balance import ArtifactError, ClassSummary
from tfx_balance.storage import buckets
from tfx_balance.writing import shuffle

pytestmark = pytest.mark.cluster

ARGUMENTS = {
    "split_ratios": {"train": 3, "eval": 1},
    "group_key": "patient",
    "seed": 3,
    "feature_statistics": True,
}
WORKERS = 3

# A request that a worker makes in the middle of a task. Worker n asks the proxy's port n + 1.
COUNTING = r"^[1-3] GET .*/input/"
SHUFFLING = r"^[1-3] GET .*/places/"
WRITING_POOLS = r"^[1-3] PUT .*/balance/pools-train/"
RENDERING = r"^[1-3] GET .*/balance/pools-train/"
WRITING_SPLITS = r"^[1-3] PUT .*/balanced_examples/Split-train/"


def patients_records(patients):
    noise = np.random.default_rng(0).bytes
    labels = ["common"] * 6 + ["scarce"] * 3 + ["rare"]
    return [
        record(id=i, patient=i // 5, label=labels[i // 5 % 10], scan=noise(300)) for i in range(5 * patients)
    ]


@dataclasses.dataclass
class Site:
    hosts: dict
    bucket: object_stores.Bucket
    dask: DaskCluster
    first_day: Balanced
    local: Balanced

    def balance(self, root):
        """Runs the second day, whose input and `previous` are in the bucket."""
        previous = Balanced(
            {"balanced_examples": examples_at(f"{self.bucket.root}/previous", ["train", "eval"])}
        )
        examples = examples_at(f"{self.bucket.root}/input", ["all"])
        return execute(examples, root, beam_args=self.dask.beam_args, previous=[previous], **ARGUMENTS)

    @contextlib.contextmanager
    def balancing(self, root, until):
        """Starts a run, and yields it with the number of the worker whose request is being held up."""
        self.bucket.proxy.reset(hold=until)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            run = thread.submit(self.balance, root)
            try:
                wait_until(lambda: self.held() or (run.done() and pytest.fail(f"{run.result()}")), until, 240)
                yield run, int(self.held().line[0]) - 1
                concurrent.futures.wait([run], 240)
            finally:
                if not run.done():
                    self.dask.scheduler.kill()

    def held(self):
        return next((request for request in self.bucket.proxy.requests() if request.held), None)

    def tasks_begun(self, worker):
        return re.findall(
            r"^(\w+) begins task (\d+)\.$", self.hosts[f"worker{worker}"].log("worker").read_text(), re.M
        )

    def assert_same(self, result, ignore=None):
        found = {
            name: data for name, data in contents_of(result.root).items() if name.split("/")[0] != ignore
        }
        expected = contents_of(self.local.root)
        assert found.keys() == expected.keys()
        assert [name for name in expected if found[name] != expected[name]] == []
        reports = (
            contents_of(each.outputs["class_report"].uri)["report.json"] for each in (result, self.local)
        )
        assert json.loads(next(reports)) == json.loads(next(reports))


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    names = ["store", "scheduler", *(f"worker{n}" for n in range(WORKERS)), "trainer0", "trainer1"]
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, size in small_tasks.SIZES.items():
            patch.setattr(shuffle, name, size)
        machines = stack.enter_context(hosts.network(folder, names))
        bucket = stack.enter_context(object_stores.s3(machines["store"], clients=1 + WORKERS))
        stack.enter_context(bucket.as_default())
        buckets.forget()

        days = [
            write_examples(folder / f"day{n}", {"all": patients_records(n)}, files=12) for n in (2000, 2400)
        ]
        first_day = execute(days[0], folder / "first", **ARGUMENTS)
        local = execute(days[1], folder / "second", previous=[first_day], **ARGUMENTS)
        copy_tree(days[1].uri, f"{bucket.root}/input")
        copy_tree(first_day.root, f"{bucket.root}/previous")
        workers = [
            Worker(
                machines[f"worker{n}"],
                {"S3_ENDPOINT": bucket.proxy.url(n + 1)},
                ["--preload", small_tasks.__file__],
            )
            for n in range(WORKERS)
        ]
        dask = stack.enter_context(DaskCluster(machines["scheduler"], workers))
        yield Site(machines, bucket, dask, first_day, local)


@pytest.fixture
def site(started):
    started.bucket.proxy.reset()
    started.dask.start()
    return started


@pytest.fixture
def root(site):
    return f"{site.bucket.root}/{uuid.uuid4().hex}"


def test_the_cluster_writes_the_local_runners_files_and_two_hosts_read_one_stream(site, root):
    result = site.balance(root)
    site.assert_same(result)
    for worker in range(WORKERS):
        steps = {step for step, _ in site.tasks_begun(worker)}
        assert steps >= {"IndexRecords", "Route", "Relay", "WritePools", "WriteSplits"}
    assert "Statistics" in {step for worker in range(WORKERS) for step, _ in site.tasks_begun(worker)}
    held_out = [
        {value(each, "patient") for each in day.records("eval")} for day in (site.first_day, site.local)
    ]
    assert held_out[0] < held_out[1]

    # Each step draws 20 records of each class, so this is one cycle of the largest.
    common = {value(each, "id") for each in site.local.records() if value(each, "label") == "common"}
    steps = len(common) // 20
    trainer = [sys.executable, Path(__file__).parent.with_name("modules") / "print_batches.py"]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                site.hosts[f"trainer{n}"].running("trainer", [*trainer, *result.pattern(), n, steps])
            )
            for n in range(2)
        ]
        codes = [process.wait(300) for process in processes]
    logs = [site.hosts[f"trainer{n}"].log("trainer").read_text() for n in range(2)]
    assert codes == [0, 0], logs
    ids = np.array([json.loads(log.splitlines()[-1]) for log in logs])
    assert ids.shape == (2, steps, 30)
    assert (np.isin(ids, list(common)).sum(axis=2) == 10).all()
    seen = collections.Counter(each for each in ids.ravel().tolist() if each in common)
    assert (len(seen), max(seen.values())) == (20 * steps, 1)


@pytest.mark.skipif(not hosts.has_own_network(), reason="All hosts share loopback.")
def test_hosts_share_no_folder_and_have_no_way_out(site):
    with site.hosts["worker0"].running(
        "probe", ["sh", "-c", f"test ! -e {site.local.root} && ip route"]
    ) as probe:
        assert probe.wait(60) == 0
    (route,) = site.hosts["worker0"].log("probe").read_text().splitlines()
    assert route.startswith("10.77.0.0/24 ")


@pytest.mark.parametrize(
    "moment",
    [COUNTING, SHUFFLING, WRITING_POOLS, WRITING_SPLITS],
    ids=["counting", "shuffling", "pools", "splits"],
)
def test_a_worker_is_killed(site, root, moment):
    with site.balancing(root, moment) as (run, worker):
        site.dask.workers[worker].kill()
        site.dask.workers[worker].wait()
        site.bucket.proxy.release()
    site.assert_same(run.result(0))
    others = [task for other in range(WORKERS) if other != worker for task in site.tasks_begun(other)]
    assert site.tasks_begun(worker)[-1] in others


def test_a_frozen_worker_finishes_after_its_replacement(site, root):
    with site.balancing(root, RENDERING) as (run, worker):
        frozen = site.dask.workers[worker]
        frozen.send_signal(signal.SIGSTOP)
        try:
            # The scheduler would do this by itself, after five minutes without a heartbeat.
            with distributed.Client(site.dask.address, set_as_default=False) as client:
                client.run_on_scheduler(jobs.give_up_on_worker, frozen.pid)
            result = run.result(240)
            site.assert_same(result)
        finally:
            site.bucket.proxy.reset()
            frozen.send_signal(signal.SIGCONT)
    frozen.wait(120)
    late = [
        request.line for request in site.bucket.proxy.requests() if re.search(WRITING_SPLITS, request.line)
    ]
    assert [line[0] for line in late] == [str(worker + 1)]
    site.assert_same(result, ignore="balance-scratch")


def test_the_store_fails_some_requests(site, root):
    site.bucket.proxy.reset(fail_every=11, cut_every=13)
    result = site.balance(root)
    assert sum(request.fault for request in site.bucket.proxy.requests()) > 100
    site.assert_same(result)


def test_with_the_scheduler_killed_nothing_opens_and_a_rerun_succeeds(site, root):
    with site.balancing(root, WRITING_SPLITS) as (run, _):
        site.dask.scheduler.kill()
        site.dask.scheduler.wait()
        site.bucket.proxy.release()
    with pytest.raises(RuntimeError, match="The Dask scheduler was lost"):
        run.result(0)
    with pytest.raises(ArtifactError):
        ClassSummary.load(f"{root}/balanced_examples/Split-train/*")
    site.dask.start()
    site.assert_same(site.balance(root))
