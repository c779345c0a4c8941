"""Starts object stores, and fills, lists and copies folders on any store."""

import json
import urllib.request

import pytest

from scripts import object_stores
from scripts.hosts import Host
from tfx_balance import BalanceError, balance
from tfx_balance.storage import files


def running_server(request, tmp_path_factory):
    """For a fixture named `server`, whose parameter is "s3" or "gcs". Without one, it is "s3"."""
    kind = getattr(request, "param", "s3")
    with getattr(object_stores, kind)(Host(tmp_path_factory.mktemp(kind))) as started:
        yield started


def default_bucket(server):
    """For a fixture that makes the server the one that paths reach, with no faults and no requests yet."""
    # The other helpers here work without the extra `stores`.
    from tfx_balance.storage import buckets

    server.proxy.reset()
    buckets.forget()
    with server.as_default():
        yield server


def fill(folder, names):
    for name in names:
        files.write(f"{folder}/{name}", name.encode())


def listed(folder, recursive=False):
    return [entry.name + "/" * entry.is_folder for entry in files.entries(folder, recursive)]


def contents_of(root):
    names = [entry.name for entry in files.entries(root, True) if not entry.is_folder]
    return dict(zip(names, files.in_threads(files.read, (f"{root}/{name}" for name in names)), strict=True))


def upload_with_gzip_encoding(bucket, path, stored):
    """Stores compressed bytes on the Google Cloud Storage emulator, as `gcloud storage cp -Z` does."""
    described = json.dumps({"name": path.removeprefix(f"{bucket.root}/"), "contentEncoding": "gzip"}).encode()
    body = b"--part\r\n\r\n%s\r\n--part\r\n\r\n%s\r\n--part--" % (described, stored)
    url = f"{bucket.proxy.url()}/upload/storage/v1/b/bucket/o?uploadType=multipart"
    request = urllib.request.Request(url, body, {"Content-Type": "multipart/related; boundary=part"})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


def balance_while_another_run_tries(table, output):
    tried = []

    def try_once(*_):
        if not tried and files.glob(f"{output}/balanced_examples/Split-*/*"):
            with pytest.raises(BalanceError, match="Another run is writing") as refusal:
                balance(table, output, "label")
            tried.append(refusal)

    result = balance(table, output, "label", progress=try_once)
    assert tried
    return result


def copy_tree(source, root):
    for name, data in contents_of(source).items():
        files.write(f"{root}/{name}", data)
    return root
