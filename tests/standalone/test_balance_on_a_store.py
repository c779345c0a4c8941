"""`balance` from a bucket to a bucket, on a real S3 server."""

import gzip

import pandas as pd
import pytest

from scripts import object_stores
from scripts.hosts import Host
from tfx_balance import ClassSummary, balance
from tfx_balance.artifact import check, files
from tfx_balance.standalone.output_folder import OUTPUTS

pytestmark = pytest.mark.object_store

FRAME = pd.DataFrame({"id": range(100), "label": ["a"] * 80 + ["b"] * 20})


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with object_stores.s3(Host(tmp_path_factory.mktemp("s3"))) as started, started.as_default():
        yield started


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", FRAME.to_csv().encode()),
        ("rows.csv.gz", gzip.compress(FRAME.to_csv().encode())),
        ("rows.parquet", FRAME.to_parquet()),
    ],
    ids=["csv", "gzip", "parquet"],
)
def test_a_table_replaces_what_a_killed_run_left(bucket, name, content):
    output = f"{bucket.root}/out-{name}"
    files.write(f"{bucket.root}/{name}", content)
    for left in (".tfx-balance-work/unfinished", "anomalies/half"):
        files.write(f"{output}/{left}", b"1")
    result = balance(f"{bucket.root}/{name}", output, "label", feature_statistics=False)
    assert ClassSummary.load(result.files("eval")).counts == {"a": 16, "b": 4}
    assert check.check(result.examples) == []
    found = [entry.name for entry in files.entries(output, recursive=True) if not entry.is_folder]
    assert {path.partition("/")[0] for path in found} == set(OUTPUTS)
    assert "anomalies/half" not in found


def test_a_file_in_a_class_folder_is_fetched_once_for_each_pass(bucket, tmp_path):
    paths = [f"{bucket.root}/photos/{label}/{i}.png" for label in "ab" for i in range(100)]
    list(files.in_threads(lambda path: files.write(path, path.encode()), paths))
    bucket.proxy.reset()
    result = balance(f"{bucket.root}/photos/", tmp_path, "label", feature_statistics=False)
    assert ClassSummary.load(result.files()).counts == {"a": 80, "b": 80}
    assert 2 * len(paths) <= len(bucket.proxy.requests()) < 2.1 * len(paths)
