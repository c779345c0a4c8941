"""What a run leaves in its output folder when it is killed, or meets another run."""

import errno
import itertools
import os
import shutil
import threading

import filelock
import pytest

from tests.support.stores import fill
from tfx_balance import BalanceError, balance
from tfx_balance.standalone import output_folder
from tfx_balance.standalone.split_files import split_files
from tfx_balance.storage import files


@pytest.fixture
def table(tmp_path):
    (tmp_path / "rows.csv").write_text("x,label\n" + "".join(f"{i},{i % 2}\n" for i in range(20)))
    return tmp_path / "rows.csv"


def shown(folder):
    return {path.name for path in folder.glob("*") if not path.name.startswith(".tfx-balance")}


def states_of(parent, run, monkeypatch):
    """Copies of `parent` as a kill before or after each rename would leave it."""
    rename, states = os.rename, []

    def keep():
        states.append(parent.with_name(f"killed-{len(states)}"))
        shutil.copytree(parent, states[-1], ignore=shutil.ignore_patterns("*.lock"))

    def watched(source, target):
        keep()
        rename(source, target)
        keep()

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", watched)
        run(parent / "out")
    return states


@pytest.mark.parametrize("function", [balance, split_files])
def test_a_kill_leaves_all_outputs_in_a_new_folder_or_none(tmp_path, table, monkeypatch, function):
    def run(output):
        function(table, output, "label")

    *killed, last = states_of(tmp_path / "parent", run, monkeypatch)
    whole = set(os.listdir(tmp_path / "parent/out"))
    assert len(whole) == 4 and shown(last / "out") == whole
    for parent in killed:
        assert not shown(parent / "out")
        run(parent / "out")
        assert os.listdir(parent) == ["out"] and set(os.listdir(parent / "out")) == whole


@pytest.mark.parametrize(
    ("function", "first"), [(balance, "balanced_examples"), (split_files, "train.parquet")]
)
def test_in_an_older_folder_the_training_data_comes_last(tmp_path, table, monkeypatch, function, first):
    fill(tmp_path, ["parent/out/mine"])
    states = states_of(tmp_path / "parent", lambda output: function(table, output, "label"), monkeypatch)
    assert [first in shown(state / "out") for state in states] == [False] * 7 + [True]
    function(table, states[-2] / "out", "label")
    assert set(os.listdir(states[-2] / "out")) == set(os.listdir(tmp_path / "parent/out"))


def test_a_file_that_is_put_into_a_new_folder_meanwhile_stays(tmp_path):
    with output_folder.writing(f"{tmp_path}/out", ["a"]) as [path]:
        files.write(path, b"")
        fill(tmp_path, ["out/mine"])
    assert os.listdir(tmp_path) == ["out"] and sorted(os.listdir(tmp_path / "out")) == ["a", "mine"]


def test_a_second_run_is_refused_and_leaves_the_lock_alone(tmp_path, table):
    with output_folder.writing(f"{tmp_path}/out", []):
        for _ in range(2):
            with pytest.raises(BalanceError, match="Another run is writing"):
                balance(table, tmp_path / "out", "label")
    assert os.listdir(tmp_path / "out") == []


def test_a_file_system_without_locks(tmp_path, table, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert balance(table, tmp_path / "out", "label").splits == ["train", "eval"]


def test_a_lease_outlives_an_upload_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(output_folder, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(output_folder, "LEASE_SECONDS", 10)
    write, renewals, hangs, ended = files.write, itertools.count(), threading.Event(), threading.Event()

    def hang_once(path, data):
        if path.endswith("/token") and next(renewals) == 1:
            hangs.set()
            ended.wait()
        write(path, data)

    monkeypatch.setattr(files, "write", hang_once)
    # With a scheme, the folder gets a lease as in an object store.
    output = f"file://{tmp_path}/out"
    with output_folder.writing(output):
        try:
            hangs.wait()
            with pytest.raises(BalanceError, match="Another run is writing"), output_folder.writing(output):
                pass
        finally:
            ended.set()
