"""What the writer draws random keys for. Each purpose has keys of its own, and its number never changes."""

import enum


class Purpose(enum.IntEnum):
    COMBINATIONS = 0
    CUT_ORDER = 1
    POOL_ORDER = 2
    SHARD_ORDER = 3
    COPIES = 4
