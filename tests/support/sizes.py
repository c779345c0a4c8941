"""Makes a small input take the routes that only a large one takes at the real sizes."""

from tfx_balance.writing import shuffle
from tfx_balance.writing.cut import bucketing, steps


def shrink(patch, task_bytes, most_packets=512):
    """The input then fills many tasks and files, and the cut many buckets on disk.

    Beyond `most_packets` pool files or buckets, it passes through relays and a second level of buckets.
    """
    patch.setattr(shuffle, "TASK_BYTES", task_bytes)
    patch.setattr(shuffle, "_LARGEST_TASK_FACTOR", 1)
    patch.setattr(shuffle, "MOST_PACKETS", most_packets)
    patch.setattr(steps, "IN_MEMORY_BYTES", task_bytes)
    patch.setattr(bucketing, "PAGE_RECORDS", max(task_bytes // 200, 1))
    patch.setattr(bucketing, "WRITE_BYTES", task_bytes // 400)
    patch.setattr(bucketing, "MOST_FILES", most_packets)
