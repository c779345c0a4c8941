"""Functions for Dask's processes, which import them from here without TensorFlow."""

import contextlib
import logging.handlers
import os
import signal

_LOG = logging.handlers.BufferingHandler(10**6)


def note_steps():
    log = logging.getLogger("tfx_balance.writing.beam_runner")
    log.setLevel(logging.DEBUG)
    log.addHandler(_LOG)


def noted_steps():
    return [record.args[0] for record in _LOG.buffer]


def derive_weight(rows):
    return {"weight": 1 + rows["id"] % 7 / 3}


def kill_scheduler(rows):
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(rows["scheduler"][0]), signal.SIGKILL)
    return {}


async def give_up_on_worker(pid, dask_scheduler):
    (address,) = (address for address, worker in dask_scheduler.workers.items() if worker.pid == pid)
    await dask_scheduler.remove_worker(address, stimulus_id="frozen")
