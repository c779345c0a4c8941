"""The NumPy readers' states, copies and threads."""

import concurrent.futures
import functools
import itertools
import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.support.fixtures import FORMAT_1, FORMAT_2
from tests.support.records import sorted_records
from tests.support.runs import without_beam
from tfx_balance import BalanceError, ClassSummary, Equal, Phases, Ratios, balanced_batches, eval_batches
from tfx_balance.standalone.split_files import split_files

TRAIN = f"{FORMAT_2}/classes/Split-train/*"


def ids(batches, steps=None):
    return [features["id"].ravel().tolist() for features, _ in itertools.islice(batches, steps)]


def endless(recipe=None, pattern=TRAIN, **arguments):
    return balanced_batches(pattern, recipe or Phases({0: Equal(8)}), feature_spec=["id"], **arguments)


def one_pass(batch_size=10, **arguments):
    return eval_batches(TRAIN, batch_size, feature_spec=["id"], **arguments)


def test_a_state_goes_on_with_the_next_batch_also_with_other_workers_or_a_later_phase():
    whole, stopped = ids(endless(), 30), endless(worker=1, workers=3)
    ids(stopped, 4)
    state, resumed = json.loads(json.dumps(stopped.state_dict())), endless(start_step=20)
    for _ in range(2):
        resumed.load_state_dict(state)
        assert ids(resumed, 9) + ids(resumed, 9) == whole[12:]
    longer = endless(Phases({0: Equal(8), 20: Ratios(8, {"small": 1})}))
    longer.load_state_dict(state)
    assert ids(longer, 8) == whole[12:20]
    for other in (endless(seed=1), endless(Equal(8)), endless(pattern=f"{FORMAT_1}/Split-train"), one_pass()):
        with pytest.raises(
            BalanceError, match="after 12 batches of other data, another seed or another recipe"
        ):
            other.load_state_dict(state)
    with pytest.raises(BalanceError, match="a state would be ignored"):
        endless(start_step=lambda: 0).load_state_dict(state)


def test_a_state_of_a_bare_recipe_says_how_to_begin_a_run_that_can_gain_phases():
    with pytest.raises(BalanceError, match=r"as Phases\(\{0: recipe\}\)"):
        endless(Phases({0: Equal(8), 20: Equal(8)})).load_state_dict(endless(Equal(8)).state_dict())


@pytest.mark.parametrize("read", [lambda p: balanced_batches(p, Equal(4)), lambda p: eval_batches(p, 4)])
def test_a_state_fits_a_copy_of_its_records_and_no_others_with_the_same_counts(tmp_path, read):
    saved = without_beam(tmp_path / "saved", sorted_records({0: 9, 1: 9}))
    stopped = read(saved.pattern())
    ids(stopped, 2)
    state = stopped.state_dict()
    resumed = read(f"{shutil.copytree(saved.root, tmp_path / 'copy')}/Split-train/*")
    resumed.load_state_dict(state)
    assert ids(resumed, 2) == ids(read(saved.pattern()), 4)[2:]
    for name, first_id, seed in (("other ids", 20, 0), ("other order", 0, 3)):
        other = without_beam(tmp_path / name, sorted_records({0: 9, 1: 9}, first_id), seed=seed)
        with pytest.raises(BalanceError, match="other data"):
            read(other.pattern()).load_state_dict(state)


def test_lists_of_patterns_may_be_nested(tmp_path):
    a, b = (without_beam(tmp_path / str(i), sorted_records({0: 3, 1: 3}, i)).pattern() for i in (0, 10))
    assert ClassSummary.load([a, b]).counts == {0: 6, 1: 6}
    assert ids(eval_batches((a, b[0]), 4)) == ids(eval_batches(a + b, 4))
    for wrong, message in (([a, 3], "of type int"), ([None], "of type NoneType"), ([[], []], "is empty")):
        with pytest.raises(BalanceError, match=message):
            ClassSummary.load(wrong)


def test_a_folder_of_parquet_files_is_refused(tmp_path):
    split_files(pa.table({"id": range(60), "label": [0, 1] * 30}), str(tmp_path / "out"), "label", False)
    for read in (ClassSummary.load, lambda p: eval_batches(p, 4), lambda p: balanced_batches(p, Equal(4))):
        with pytest.raises(BalanceError, match=r"written by `tfx-balance split`.*train\.parquet"):
            read(f"{tmp_path}/out/Split-train/*")


@pytest.mark.parametrize("done", [0, 7, 46])
def test_a_state_of_a_pass_gives_its_rest_once(done):
    whole, stopped, resumed = ids(one_pass()), one_pass(), one_pass()
    assert (len(whole), ids(stopped, done)) == (46, whole[:done])
    resumed.load_state_dict(stopped.state_dict())
    assert resumed.state_dict() == stopped.state_dict()
    assert (ids(resumed), ids(resumed)) == (whole[done:], whole)
    assert resumed.state_dict() == one_pass().state_dict()


def test_a_copy_in_a_spawned_process_goes_on_where_the_original_stood():
    readers = [
        endless(),
        endless(start_step=lambda: 3),
        endless(pattern=f"{FORMAT_1}/Split-train"),
        one_pass(),
    ]
    for reader in readers:
        ids(reader, 2)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        there = list(process.map(functools.partial(ids, steps=4), readers))
    assert there == [
        ids(endless(start_step=2), 4),
        ids(endless(start_step=5), 4),
        *(ids(r, 4) for r in readers[2:]),
    ]
    assert len(pickle.dumps(readers[0])) < 20_000


FORKING = """
import os, sys
from tfx_balance import ClassSummary, Equal, balanced_batches, eval_batches
pattern = sys.argv[1]
batches = balanced_batches(pattern, Equal(10), memory_budget=1)
print(ClassSummary.load(pattern).num_outputs, len(next(batches)[1]), len(list(eval_batches(pattern, 300))), flush=True)
child = os.fork()
if child:
    os.waitpid(child, 0)
print([next(batches)[0]["id"].sum() for _ in range(5000)][-1], flush=True)
if not child:
    os._exit(0)
print({"tensorflow", "keras", "tfx", "apache_beam"} & set(sys.modules))
"""


def test_the_readers_import_no_framework_and_go_on_after_a_fork():
    output = subprocess.check_output([sys.executable, "-c", FORKING, TRAIN], text=True, timeout=120)
    counts, in_child, in_parent, imported = output.splitlines()
    assert (counts, in_child, imported) == ("4 10 2", in_parent, "set()")


@pytest.mark.parametrize("shared", [endless, lambda: iter(endless()), lambda: iter(one_pass(1))])
def test_threads_get_each_batch_once(shared):
    batches, interval = shared(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            taken = list(threads.map(ids, [batches] * 4, [100] * 4))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(itertools.chain(*taken)) == sorted(ids(shared(), 400))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_drop_remainder_gives_all_workers_as_many_full_batches(workers):
    for worker in range(workers):
        whole, full = (
            ids(one_pass(19, worker=worker, workers=workers, drop_remainder=d)) for d in (False, True)
        )
        assert full == whole[: 459 // workers // 19]
        assert set(map(len, full)) == {19}
