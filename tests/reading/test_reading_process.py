"""What reading does to the process around it."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow  # noqa: F401

from tests.support.records import record, sorted_records
from tests.support.runs import without_beam

START = """
import sys
from tfx_balance import ClassSummary, Equal, balanced_input_fn, eval_input_fn
pattern = sys.argv[1]
"""


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    return without_beam(tmp_path_factory.mktemp("artifact"), sorted_records({0: 900, 1: 100})).pattern()[0]


def output_of(code, pattern):
    command = [sys.executable, "-c", START + code, pattern]
    # The limit is for a hang. Freeing an iterator can take a minute, while tf.data's tuning thread sleeps.
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def test_reading_imports_neither_tfx_nor_beam_and_unpickles_nothing(pattern):
    code = """
loads = []
sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and loads.append(arguments))
ClassSummary.load(pattern).feature_spec
datasets = [balanced_input_fn(pattern, Equal(10), memory_budget=b) for b in (1, 10**9)]
iterators = [iter(dataset) for dataset in (*datasets, eval_input_fn(pattern, 5))]
print([len(next(iterator)[1]) for iterator in iterators], {"tfx", "apache_beam"} & set(sys.modules), loads)
"""
    assert output_of(code, pattern) == "[10, 10, 5] set() []\n"


def test_a_program_ends_while_its_iterators_are_reading_ahead(pattern):
    """The buffers never fill, so a NumPy stage of each kind is at work when Python shuts down."""
    code = """
datasets = [
    balanced_input_fn(pattern, Equal(2**14)).map(lambda features, y: y[0]),
    balanced_input_fn(pattern, Equal(10), memory_budget=1),
    balanced_input_fn(pattern, Equal(10), memory_budget=1).ignore_errors(),
    eval_input_fn(pattern, 1000).repeat(),
]
iterators = [iter(dataset.prefetch(10**5)) for dataset in datasets]
print(len([next(iterator) for iterator in iterators]))
"""
    assert output_of(code, pattern) == "4\n"


def test_a_pass_that_the_exit_cuts_short_is_an_error_and_not_a_shorter_pass(pattern):
    """Exit handlers run last to first, so this one runs once the NumPy stages have stopped."""
    code = """
import atexit
import tensorflow as tf

@atexit.register
def read_late():
    try:
        list(dataset)
    except tf.errors.FailedPreconditionError:
        print("refused")

dataset = eval_input_fn(pattern, 5000)
print(len(list(dataset)))
"""
    assert output_of(code, pattern) == "1\nrefused\n"


GROWTH = """
import itertools
from tfx_balance import Tempered

def megabytes(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name)) / 1000

def drain(batches, steps):
    for _ in itertools.islice(batches, steps):
        pass

small, *patterns = pattern.split(",")
drain(balanced_input_fn(small, Equal(10)), 10)
for pattern, recipe, budget in zip(patterns, [Equal(64), Tempered(64, 1)], [100, 150]):
    open("/proc/self/clear_refs", "w").write("5")
    before = megabytes("VmRSS")
    drain(balanced_input_fn(pattern, recipe, memory_budget=budget * 10**6), 300)
    print((megabytes("VmHWM") - before) / budget)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's peak size from /proc.")
def test_the_budget_holds_for_the_process_when_a_rare_class_is_large_and_while_loading(pattern, tmp_path):
    noise = np.random.default_rng(0).bytes
    uneven = [record(label=int(i < 20), blob=noise(100_000 if i < 20 else 10)) for i in range(10_020)]
    just_fitting = [record(label=i % 2, blob=noise(10_000)) for i in range(8_500)]
    patterns = [
        without_beam(tmp_path / str(i), records, per_class=None).pattern()[0]
        for i, records in enumerate([uneven, just_fitting])
    ]
    shares = list(map(float, output_of(GROWTH, ",".join([pattern, *patterns])).split()))
    assert len(shares) == 2
    assert max(shares) < 1
