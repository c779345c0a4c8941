"""Steps for a Dask worker, which imports them from here without TensorFlow."""

import os
import signal
import time

from tfx_balance.writing.runners import Result, Send


def send_to_many(task, received):
    return [Send(receiver, task) for receiver in range(20)]


def name_process(task, received):
    time.sleep(0.1)
    return [Result(os.getpid())]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
