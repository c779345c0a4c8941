"""`balance` from a bucket to a bucket, on a real S3 server and a Google Cloud Storage emulator."""

import gzip
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import botocore.session
import pandas as pd
import pytest

from tests.support.records import sorted_records, write_tfrecords
from tests.support.stores import (
    balance_while_another_run_tries,
    contents_of,
    default_bucket,
    running_server,
    upload_with_gzip_encoding,
)
from tfx_balance import BalanceError, ClassSummary, Equal, balance, balanced_batches
from tfx_balance.artifact import check
from tfx_balance.standalone import output_folder
from tfx_balance.standalone.output_folder import OUTPUTS
from tfx_balance.storage import buckets, files

pytestmark = pytest.mark.object_store

FRAME = pd.DataFrame({"id": range(100), "label": ["a"] * 80 + ["b"] * 20})
TABLES = {
    "rows.csv": FRAME.to_csv().encode(),
    "rows.csv.gz": gzip.compress(FRAME.to_csv().encode()),
    "rows.parquet": FRAME.to_parquet(),
}


server = pytest.fixture(running_server, scope="module")
bucket = pytest.fixture(default_bucket)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_replaces_what_a_killed_run_left(bucket, monkeypatch, name):
    monkeypatch.setattr(output_folder, "LEASE_SECONDS", 0.1)
    output = f"{bucket.root}/out-{name}"
    files.write(f"{bucket.root}/{name}", TABLES[name])
    for left in (".tfx-balance-work/unfinished", ".tfx-balance.lease-0/token", "anomalies/half"):
        files.write(f"{output}/{left}", b'["anomalies"]')
    result = balance(f"{bucket.root}/{name}", output, "label")
    assert ClassSummary.load(result.files("eval")).counts == {"a": 16, "b": 4}
    assert check.check(result.examples) == []
    found = [entry.name for entry in files.entries(output, recursive=True) if not entry.is_folder]
    assert {path.partition("/")[0] for path in found} == set(OUTPUTS)
    assert "anomalies/half" not in found


@pytest.mark.parametrize("server", ["s3", "gcs"], indirect=True)
def test_a_second_run_is_refused_and_harms_nothing(bucket):
    result = balance_while_another_run_tries(FRAME, f"{bucket.root}/contested")
    assert check.check(result.examples) == []
    assert {path.partition("/")[0] for path in contents_of(result.output)} == set(OUTPUTS)


def test_a_file_in_a_class_folder_is_fetched_once_for_each_pass(bucket, tmp_path):
    paths = [f"{bucket.root}/photos/{label}/{i}.png" for label in "ab" for i in range(100)]
    list(files.in_threads(lambda path: files.write(path, path.encode()), paths))
    bucket.proxy.reset()
    result = balance(f"{bucket.root}/photos/", tmp_path, "label")
    assert ClassSummary.load(result.files()).counts == {"a": 80, "b": 80}
    assert 2 * len(paths) <= len(bucket.proxy.requests()) < 2.1 * len(paths)


def test_input_and_output_in_two_other_regions(bucket):
    client = botocore.session.Session().create_client("s3", endpoint_url=bucket.proxy.url())
    client.create_bucket(Bucket="output")
    bucket.proxy.reset(regions={"bucket": "eu-west-1", "output": "ap-south-1"})
    files.write(f"{bucket.root}/far.csv", TABLES["rows.csv"])
    result = balance(f"{bucket.root}/far.csv", "s3://output/run", "label")
    assert ClassSummary.load(result.files("eval")).counts == {"a": 16, "b": 4}


@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (503, OSError)])
@pytest.mark.parametrize("name", [*TABLES, "rows.tfrecord"])
def test_a_failure_at_any_read_is_the_stores_error(bucket, tmp_path, monkeypatch, name, status, error):
    monkeypatch.setattr(buckets, "RETRIES", 0)
    path = f"{bucket.root}/failing-{name}"
    if name in TABLES:
        files.write(path, TABLES[name])
    else:
        write_tfrecords(path, sorted_records({"a": 80, "b": 20}))
    bucket.proxy.reset()
    balance(path, tmp_path / "whole", "label")
    reads = sum(name in request.line for request in bucket.proxy.requests())
    assert reads > 2
    for passing in range(reads):
        bucket.proxy.reset(fail_every=1, status=status, only=name, spare=passing)
        with pytest.raises(error, match=f"{path}.*{status}"):
            balance(path, tmp_path / str(passing), "label")


def first_ids(batches):
    return next(iter(batches))[0]["id"].tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reader_is_refused_after_a_fork_and_works_when_spawned(bucket):
    files.write(f"{bucket.root}/spawn.csv", TABLES["rows.csv"])
    result = balance(f"{bucket.root}/spawn.csv", f"{bucket.root}/spawn", "label")
    batches = balanced_batches(result.files(), Equal(8))

    def is_refused():
        with pytest.raises(BalanceError, match="'spawn'"):
            first_ids(batches)

    forked = multiprocessing.get_context("fork").Process(target=is_refused, daemon=True)
    forked.start()
    forked.join(60)
    assert forked.exitcode == 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as spawned:
        assert spawned.submit(first_ids, batches).result(120) == first_ids(batches)


@pytest.mark.parametrize("server", ["gcs"], indirect=True)
@pytest.mark.parametrize("name", TABLES)
def test_a_table_with_gzip_encoding(bucket, tmp_path, name):
    stored = TABLES[name] if name.endswith(".gz") else gzip.compress(TABLES[name])
    upload_with_gzip_encoding(bucket, f"{bucket.root}/{name}", stored)
    result = balance(f"{bucket.root}/{name}", tmp_path, "label")
    assert ClassSummary.load(result.files("eval")).counts == {"a": 16, "b": 4}
