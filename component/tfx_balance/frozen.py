"""Frozen: what is as it is only because stored artifacts, or the order of released batches, depend on it.

Nothing here may change, even where a simpler rule would do as well. Users resume training by step number, so
a batch that differs from the released one makes them skip and repeat records without a sign.

These are frozen too, and lie with the code that needs them:

- `artifact/format_1.py` and `artifact/format_2.py`, which read the older formats.
- Every value of `randomness.py`, of `labels.key_of` and of `records/fingerprints.py`.
- The numbers and the random keys in `batching/` that decide an order.
- The text that a saved state is a digest of: `describe` and `as_written` in `batching/`, and `Population.digest`.
"""

import enum
from collections.abc import Iterable

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Indices, Keys, ranges
from tfx_balance.labels import AttributeValue, Label

# Strata go by class, and then by the value of each attribute in turn. A stratum's number decides its random keys
# and its turn in a batch, and the values were released in three orders.


def order_in_artifact(values: Iterable[AttributeValue]) -> list[AttributeValue]:
    """In one artifact: the missing value, numbers, and then text by its characters, as in None, "10", "9"."""
    return sorted(set(values), key=lambda value: (value is not None, isinstance(value, str), value))


def order_when_pooled(values: Iterable[AttributeValue]) -> list[AttributeValue]:
    """In artifacts that are read as one and differ in their strata, the missing value is last: "10", "9", None."""
    return sorted(order_in_artifact(values), key=lambda value: value is None)


def order_in_memory(as_classes: Iterable[Label]) -> list[AttributeValue]:
    """In memory: the missing value, and then the others in the order that they have as classes: None, "9", "10"."""
    return [None, *as_classes]


_NEIGHBOURS = 4


def shuffle_of_many_classes(size: int, key: Keys, low: int, high: int) -> Indices:
    """Positions `low` to `high` of a shuffle of `range(size)`, in which thousands of classes take their turns.

    The last class gets a random position, the others are permuted around it, and then each few neighbours
    are shuffled. One call of `randomness.permute` would shuffle as well.
    """
    firsts = np.arange(low - low % _NEIGHBOURS, high, _NEIGHBOURS)
    lengths = np.minimum(_NEIGHBOURS, size - firsts)
    positions, of_last = ranges(firsts, lengths), randomness.below(key, size)
    others = np.minimum(positions - (positions > of_last), size - 2)
    rows = randomness.permute(others, np.full_like(others, size - 1), key.repeat(len(others)))
    rows[positions == of_last] = size - 1
    rows = rows[randomness.shuffle_runs(lengths, randomness.derive(key, -1, firsts))]
    return rows[low - firsts[0] : high - firsts[0]]


class Purpose(enum.IntEnum):
    """What the writer draws random keys for. Each purpose has keys of its own."""

    COMBINATIONS = 0
    CUT_ORDER = 1
    POOL_ORDER = 2
    SHARD_ORDER = 3
    COPIES = 4
