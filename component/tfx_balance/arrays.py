"""Vectorised work on consecutive runs of an integer array."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

# Orders and keys are computed in NumPy's default integer, where 32 bits would overflow without a word.
if np.dtype(int).itemsize < 8:
    raise ImportError(
        f"tfx-balance needs 64-bit integers, and those of NumPy {np.__version__} have 32 bits here. "
        "Use a 64-bit Python, and on Windows NumPy 2 or later."
    )

Array = npt.NDArray[Any]

# What an array holds. NumPy's stubs lose the element type in most arithmetic, so these inform only the reader.
Counts = Array  # int64: how many
Indices = Array  # int64: which, counted from 0
Keys = Array  # uint64: hashes and random keys
Mask = Array  # bool
Floats = Array


def starts(sizes: Array) -> Array:
    """Where each run begins when runs of these sizes are laid end to end."""
    return np.cumsum(sizes, dtype=np.int64) - sizes


def ranges(first: Array | int, sizes: Array) -> Array:
    """Concatenates `range(first[i], first[i] + sizes[i])` over all i."""
    return np.arange(sizes.sum(), dtype=np.int64) + np.repeat(first - starts(sizes), sizes)


def owners(sizes: Array) -> Array:
    """For each element of runs of these sizes, the number of its run."""
    return np.repeat(np.arange(len(sizes)), sizes)


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Yields each distinct key, in ascending order, with the ascending positions that hold it."""
    order = np.argsort(keys, kind="stable")
    if len(order):
        for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[members[0]]), members


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def pack(sizes: Any, most: int) -> list[slice]:
    """Cuts items into consecutive stretches of about `most` in size: [3, 3, 3, 9, 1] by 6 gives 3 3 | 3 9 | 1."""
    stretch = starts(np.asarray(sizes, np.int64)) // max(most, 1)
    edges = [*np.flatnonzero(np.diff(stretch, prepend=-1)).tolist(), len(stretch)]
    return [slice(low, high) for low, high in itertools.pairwise(edges)]
