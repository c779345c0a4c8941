"""The file layer on this machine's disk, and what it imports."""

import os
import subprocess
import sys
import threading

import pytest

from tests.support.store_contract import NOISE, Contract
from tests.support.stores import fill, listed
from tfx_balance.errors import BalanceError
from tfx_balance.storage import files


class TestLocal(Contract):
    @pytest.fixture(params=["", "file://"])
    def folder(self, request, tmp_path):
        return f"{request.param}{tmp_path}/folder"


def test_a_published_file_is_never_seen_in_part(tmp_path):
    def publish():
        for _ in range(10):
            files.publish(f"{tmp_path}/file", NOISE, f"{tmp_path}/staging")

    attempts = [threading.Thread(target=publish) for _ in range(2)]
    for attempt in attempts:
        attempt.start()
    sizes = set()
    while any(attempt.is_alive() for attempt in attempts):
        sizes.add(files.size(f"{tmp_path}/file"))
    assert sizes - {None} == {len(NOISE)}


def test_links_are_followed_and_a_loop_is_named(tmp_path):
    fill(tmp_path, ["elsewhere/x", "data/y"])
    os.symlink(tmp_path / "elsewhere", tmp_path / "data/link")
    assert listed(f"{tmp_path}/data", True) == ["link/", "link/x", "y"]
    os.symlink(tmp_path / "data", tmp_path / "elsewhere/back")
    with pytest.raises(BalanceError, match="link/back is a link to"):
        files.entries(f"{tmp_path}/data", True)


def test_a_relative_pattern(tmp_path, monkeypatch):
    fill(tmp_path, ["a/x", "b/x"])
    monkeypatch.chdir(tmp_path)
    assert files.glob("*/x") == ["a/x", "b/x"]


def test_an_unknown_scheme_is_an_error_and_no_empty_folder():
    with pytest.raises(OSError, match=r"^nothing://bucket cannot be reached.* knows nothing://"):
        files.exists("nothing://bucket/folder")


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("s3", "obstore", "stores"), ("gs", "obstore", "stores"), ("ram", "tensorflow", "tfx")],
)
def test_a_missing_extra_is_named(monkeypatch, scheme, module, extra):
    monkeypatch.setattr(files, "_STORES", {})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BalanceError, match=rf"^{scheme}://bucket needs .*tfx-balance\[{extra}\]"):
        files.exists(f"{scheme}://bucket/x")


def test_threads_keep_the_order_and_take_few_items_ahead():
    items = iter(range(1000))
    results = files.in_threads(lambda item: -item, items)
    assert [next(results) for _ in range(50)] == [-item for item in range(50)]
    assert next(items) < 70


@pytest.mark.parametrize("count", range(5))
def test_threads_start_only_for_three_items_or_more(count):
    here = threading.current_thread()
    results = files.in_threads(lambda item: (item, threading.current_thread() is here), iter(range(count)))
    assert list(results) == [(item, count < 3) for item in range(count)]


def test_local_paths_and_unknown_schemes_import_no_store_library(tmp_path):
    code = """
import contextlib, sys
from tfx_balance.storage import files
files.publish("a/b", b"1", "staging")
assert list(files.in_threads(files.read, files.glob("a/*"))) == [b"1"]
with contextlib.suppress(OSError):
    files.exists("hdfs://127.0.0.1/folder")
heavy = {"obstore", "botocore", "google.auth", "requests", "certifi", "tensorflow", "concurrent.futures.thread"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
