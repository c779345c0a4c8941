"""One contract for the file layer, on every kind of store that needs no server."""

import os
import subprocess
import sys
import threading
import uuid

import pytest

from tests.support.store_contract import NOISE, Contract
from tests.support.stores import fill, listed
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError


class TestLocal(Contract):
    @pytest.fixture(params=["", "file://"])
    def folder(self, request, tmp_path):
        return f"{request.param}{tmp_path}/folder"


class TestTensorFlowScheme(Contract):
    @pytest.fixture
    def folder(self):
        folder = f"ram://{uuid.uuid4().hex}"
        yield folder
        files.remove_tree(folder)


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
    with pytest.raises(OSError, match="scheme 'nothing' not implemented"):
        files.exists("nothing://bucket/folder")


def test_threads_keep_the_order_and_take_few_items_ahead():
    items = iter(range(1000))
    results = files.in_threads(lambda item: -item, items)
    assert [next(results) for _ in range(50)] == [-item for item in range(50)]
    assert next(items) < 70


def test_object_stores_load_no_tensorflow():
    code = "import sys, tfx_balance.artifact.stores.objects; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
