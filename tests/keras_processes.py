"""The newest Keras on JAX, on one process and on two. `make test-keras` runs this in an environment of its own."""

import os
import subprocess
import sys

from scripts.processes import free_ports
from tests.support.fixtures import FORMAT_2


def start(module, *arguments):
    command = [sys.executable, "-m", f"tests.support.{module}", *map(str, arguments)]
    environment = {**os.environ, "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "NO_GCE_CHECK": "true"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def last_lines(processes):
    try:
        return [(each.communicate(timeout=600)[0].splitlines()[-1:], each.returncode) for each in processes]
    finally:
        for process in processes:
            process.kill()


def test_one_process_goes_on_exactly(tmp_path):
    assert last_lines([start("keras_cases", f"{FORMAT_2}/classes/Split-train/*", tmp_path)]) == [
        (["jax 16"], 0)
    ]


def test_two_processes_go_on_exactly_and_are_refused_what_keras_would_break(tmp_path):
    (port,) = free_ports(1)
    processes = [start("jax_process", number, port, tmp_path / str(number)) for number in range(2)]
    assert last_lines(processes) == [(["resumed on 2 processes"], 0)] * 2
