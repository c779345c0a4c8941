"""Functions for Dask's processes, which import them from here without TensorFlow."""

import os
import signal
import time


def name_process(task):
    time.sleep(0.1)
    return os.getpid()


def derive_weight(rows):
    return {"weight": 1 + rows["id"] % 7 / 3}


def kill(pid):
    os.kill(pid, signal.SIGKILL)


async def give_up_on_worker(pid, dask_scheduler):
    (address,) = (address for address, worker in dask_scheduler.workers.items() if worker.pid == pid)
    await dask_scheduler.remove_worker(address, stimulus_id="frozen")
