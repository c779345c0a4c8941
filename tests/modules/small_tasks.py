"""Makes a few megabytes take many tasks and the relays. A Dask worker loads this with --preload."""

import logging

from tfx_balance.writing import shuffle

SIZES = {"TASK_BYTES": 256 << 10, "MOST_PACKETS": 8}


def dask_setup(worker):
    vars(shuffle).update(SIZES)
    log = logging.getLogger("tfx_balance.writing.beam_runner")
    log.setLevel(logging.DEBUG)
    log.addHandler(logging.StreamHandler())
