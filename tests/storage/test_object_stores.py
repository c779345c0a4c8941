"""The file layer on an S3 server and a Google Cloud Storage emulator. `make test-object-stores` runs these."""

import gzip
import http.client
import multiprocessing
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import botocore.session
import numpy as np
import pyarrow as pa
import pytest

from scripts.processes import wait_until
from tests.support.store_contract import NOISE, SMALL, Contract
from tests.support.stores import default_bucket, fill, listed, running_server, upload_with_gzip_encoding
from tfx_balance.artifact import blocks
from tfx_balance.errors import BalanceError
from tfx_balance.storage import buckets, files, objects

pytestmark = pytest.mark.object_store
on_s3 = pytest.mark.parametrize("server", ["s3"], indirect=True)
on_gcs = pytest.mark.parametrize("server", ["gcs"], indirect=True)


server = pytest.fixture(running_server, scope="module", params=["s3", "gcs"])
bucket = pytest.fixture(default_bucket)


@pytest.fixture
def proxy(bucket):
    return bucket.proxy


@pytest.fixture
def folder(server, proxy):
    return f"{server.root}/{uuid.uuid4().hex}"


@pytest.fixture
def few_retries(monkeypatch):
    monkeypatch.setattr(buckets, "RETRIES", 2)


class TestObjectStore(Contract):
    pass


def test_only_the_wanted_blocks_are_fetched_and_neighbours_together(folder, proxy):
    records = pa.array([NOISE[i : i + 1000] for i in range(0, 10_000, 1000)], pa.large_binary())
    data, file = blocks.encode(records, np.arange(10), np.ones(10, int))
    files.write(f"{folder}/file", data)
    pools, rows = blocks.StoredPools([f"{folder}/file"], [file], [10], [1]), np.array([0, 1, 2, 5, 7, 8])
    sizes = pools.locate(rows)["size"]
    proxy.reset()
    assert pools.read(rows) == records.take(rows)
    assert sorted(request.fetched for request in proxy.requests()) == [
        sizes[3],
        sizes[4:].sum(),
        sizes[:3].sum(),
    ]


def test_ranges_are_fetched_at_once(folder, proxy):
    files.write(f"{folder}/file", SMALL)
    proxy.reset(delay=3)
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(files.read_ranges, [(f"{folder}/file", 2 * i, 1) for i in range(100)])
        wait_until(lambda: len(proxy.requests()) == 100, "all requests", 30)
        assert proxy.fetched() == 0
        assert b"".join(reading.result()) == SMALL[:200:2]


@pytest.mark.parametrize(("wanted", "most"), [(12, 2**18), (3_000_000, 6_000_000), (len(NOISE), len(NOISE))])
def test_a_stream_fetches_little_more_than_is_read(folder, proxy, wanted, most):
    files.write(f"{folder}/file", NOISE)
    proxy.reset()
    with files.open_read(f"{folder}/file") as stream:
        stream.read(wanted)
    assert wanted <= proxy.fetched() <= most


def test_a_file_that_is_replaced_under_a_stream(folder):
    files.write(f"{folder}/file", NOISE[:1_000_000])
    with files.open_read(f"{folder}/file") as stream:
        files.write(f"{folder}/file", NOISE[1:1_000_001])
        with pytest.raises(OSError, match="file was replaced"):
            stream.read()


def test_a_listing_takes_one_request_a_page(folder, proxy):
    names = [f"{number % 3}/{number:04d}" for number in range(1100)]
    list(files.in_threads(lambda name: fill(folder, [name]), names))
    proxy.reset()
    assert listed(folder, True) == sorted([*names, "0/", "1/", "2/"])
    assert len(proxy.requests()) <= 2
    files.remove_tree(folder)
    assert files.glob(f"{folder}/*/*") == []


def mark_folder(server, folder):
    """As TensorFlow does when it makes a folder."""
    key = f"{folder.removeprefix(server.root + '/')}/"
    if folder.startswith("s3://"):
        client = botocore.session.Session().create_client("s3", endpoint_url=server.proxy.url())
        client.put_object(Bucket="bucket", Key=key, Body=b"")
    else:
        connection = http.client.HTTPConnection(server.proxy.address, server.proxy.ports[0])
        connection.request("PUT", f"/bucket/{key}", b"")
        assert connection.getresponse().status == 200
        connection.close()


def test_the_marks_of_folders_are_no_files(server, folder):
    for name in ("", "/full", "/empty"):
        mark_folder(server, folder + name)
    files.write(f"{folder}/full/nothing", b"")
    assert listed(folder) == ["empty/", "full/"]
    assert listed(folder, True) == ["empty/", "full/", "full/nothing"]
    assert (listed(f"{folder}/full"), listed(f"{folder}/empty")) == (["nothing"], [])
    files.remove_tree(folder)
    assert not files.exists(f"{folder}/full/nothing")


@pytest.mark.parametrize(
    "fault", [{"fail_every": 3}, {"fail_every": 3, "status": 429}, {"cut_every": 3}], ids=str
)
def test_faults_that_pass_change_nothing(folder, proxy, fault):
    ranges = [(f"{folder}/file", offset, 50_000) for offset in range(0, 2_000_000, 100_000)]
    # Each round moves the faults on to other requests.
    for earlier in range(3):
        proxy.reset(**fault)
        for _ in range(earlier):
            files.size(f"{folder}/file")
        files.publish(f"{folder}/file", NOISE[:3_000_000], f"{folder}/staging")
        assert (listed(folder), listed(folder, True)) == (["file"], ["file"])
        assert (files.size(f"{folder}/file"), files.is_folder(folder)) == (3_000_000, True)
        assert files.read(f"{folder}/file") == files.open_read(f"{folder}/file").read() == NOISE[:3_000_000]
        assert files.read_ranges(ranges) == [NOISE[offset : offset + size] for _, offset, size in ranges]
        files.remove_tree(folder)
        assert files.size(f"{folder}/file") is None
        assert sum(request.fault for request in proxy.requests()) > 10


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"fail_every": 1}, OSError, "503"),
        ({"cut_every": 1}, OSError, "failed on"),
        ({"fail_every": 1, "status": 403}, PermissionError, "403"),
    ],
    ids=["errors", "cuts", "refusals"],
)
def test_faults_that_last_are_errors_with_the_path(few_retries, folder, proxy, fault, error, message):
    files.write(f"{folder}/file", SMALL)
    proxy.reset(**fault)
    for call in (
        lambda: files.read(f"{folder}/file"),
        lambda: files.read_ranges([(f"{folder}/file", 0, 100)]),
        lambda: files.write(f"{folder}/file", SMALL),
        lambda: files.exists(f"{folder}/file"),
        lambda: files.is_folder(folder),
        lambda: files.entries(folder),
        lambda: files.glob(f"{folder}/*"),
        lambda: files.remove_tree(folder),
    ):
        with pytest.raises(error, match=message) as raised:
            call()
        assert folder in str(raised.value)
        assert not isinstance(raised.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("status", "code", "retried"),
    [
        (503, "SlowDown", True),
        (400, "RequestTimeout", True),
        (400, "ThrottlingException", True),
        (400, "KMS.ThrottlingException", True),
        (400, "KMS.DisabledException", False),
        (403, "AccessDenied", False),
    ],
)
def test_how_often_a_request_is_tried(few_retries, folder, proxy, status, code, retried):
    path = f"{folder}/file"
    for call in (lambda: files.write(path, SMALL), lambda: files.open_read(path)):
        proxy.reset(fail_every=1, status=status, code=code, only="file$")
        with pytest.raises(OSError, match=f"{path}.*{status}"):
            call()
        assert sum(request.fault for request in proxy.requests()) == (1 + buckets.RETRIES if retried else 1)
    if retried:
        proxy.reset(fail_every=2, status=status, code=code, only="file$")
        for data in (b"first", b"second"):
            files.write(path, data)
            assert files.read(path) == data


@pytest.mark.parametrize("fault", [{"hold": "PUT"}, {"delay": 1.2}], ids=["stalled", "slow"])
def test_an_upload_is_started_again_with_more_time(monkeypatch, folder, proxy, fault):
    files.exists(folder)
    monkeypatch.setattr(buckets, "UPLOAD_SECONDS", (1, 5, 60))
    proxy.reset(**fault)
    files.write(f"{folder}/file", SMALL)
    proxy.reset()
    assert files.read(f"{folder}/file") == SMALL


def test_an_upload_that_always_stalls_is_an_error(monkeypatch, folder, proxy):
    files.exists(folder)
    monkeypatch.setattr(buckets, "UPLOAD_SECONDS", (0.1, 0.3))
    proxy.reset(delay=30)
    with pytest.raises(OSError, match=f"failed on {folder}/file"):
        files.write(f"{folder}/file", SMALL)


@on_s3
@pytest.mark.parametrize("fault", [{}, {"fail_every": 3}, {"cut_every": 3}], ids=str)
def test_a_bucket_in_another_region(folder, proxy, fault):
    proxy.reset(regions={"bucket": "eu-west-1"}, only="HEAD /bucket$", **fault)
    # The second time, the question about the region meets the fault.
    files.exists(folder)
    buckets.forget()
    files.write(f"{folder}/file", SMALL)
    assert (files.read(f"{folder}/file"), listed(folder)) == (SMALL, ["file"])
    assert any(request.fault for request in proxy.requests()) == bool(fault)


@on_gcs
@pytest.mark.parametrize("fault", [{}, {"fail_every": 5}, {"cut_every": 5}], ids=str)
def test_an_object_with_gzip_encoding_is_what_was_uploaded(server, folder, proxy, fault):
    path = f"{folder}/a b#c"
    for data in (NOISE[:1000] * 3000, NOISE[:300_000], b""):
        proxy.reset()
        upload_with_gzip_encoding(server, path, gzip.compress(data))
        proxy.reset(**fault)
        assert (files.size(path), files.read(path)) == (len(data), data)
        for start in (0, 299_990, len(data) + 1):
            assert files.open_read(path, start).read() == data[start:]
        if data:
            assert files.read_ranges([(path, len(data) - 7, 7), (path, 3, 4)]) == [data[-7:], data[3:7]]
        assert fault or sum("generation=" in request.line for request in proxy.requests()) == 1


@on_gcs
@pytest.mark.parametrize("stored", [SMALL, gzip.compress(SMALL)[:-9]], ids=["plain", "truncated"])
def test_an_object_that_only_claims_gzip_encoding(server, folder, stored):
    upload_with_gzip_encoding(server, f"{folder}/file", stored)
    with pytest.raises(OSError, match=f"{folder}/file has Content-Encoding: gzip"):
        objects._unpacked_content(f"{folder}/file")


def test_a_missing_bucket_is_no_empty_folder(few_retries, server, proxy):
    with pytest.raises(OSError, match="-missing/data") as raised:
        files.glob(f"{server.root}-missing/data/*")
    assert not isinstance(raised.value, FileNotFoundError)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_and_does_not_hang(folder):
    files.write(f"{folder}/file", SMALL)
    ranges = [(f"{folder}/file", 0, 1)]
    files.read_ranges(ranges)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as forked:
        for function, argument in ((files.read, f"{folder}/file"), (files.read_ranges, ranges)):
            with pytest.raises(BalanceError, match="'spawn'"):
                forked.submit(function, argument).result(60)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as spawned:
        assert spawned.submit(files.read, f"{folder}/file").result(120) == SMALL
