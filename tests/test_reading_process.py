"""What reading does to the process around it."""

import subprocess
import sys

import pytest

from tests.support import balance, sorted_records

START = """
import sys
from tfx_balance import ClassSummary, Equal, balanced_input_fn, eval_input_fn
pattern = sys.argv[1]
"""


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    return balance(tmp_path_factory.mktemp("artifact"), sorted_records({0: 900, 1: 100})).pattern()[0]


def output_of(code, pattern):
    command = [sys.executable, "-c", START + code, pattern]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def test_reading_imports_neither_tfx_nor_beam(pattern):
    code = """
ClassSummary.load(pattern).feature_spec
datasets = [balanced_input_fn(pattern, Equal(10), memory_budget=b) for b in (1, 10**9)]
iterators = [iter(dataset) for dataset in (*datasets, eval_input_fn(pattern, 5))]
print([len(next(iterator)[1]) for iterator in iterators], {"tfx", "apache_beam"} & set(sys.modules))
"""
    assert output_of(code, pattern) == "[10, 10, 5] set()\n"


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
