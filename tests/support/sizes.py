"""Makes a small input take the routes that only a large one takes at the real sizes."""

from tfx_balance.writing.runners import shuffle


def shrink(patch, task_bytes, most_packets=512):
    """The input then fills many tasks and files. Beyond `most_packets` pool files, it passes through relays."""
    patch.setattr(shuffle, "TASK_BYTES", task_bytes)
    patch.setattr(shuffle, "_LARGEST_TASK_FACTOR", 1)
    patch.setattr(shuffle, "MOST_PACKETS", most_packets)
