"""Randomness computed from a key and a position.

Nothing here has state or uses NumPy's generators, whose streams may change between releases. Stored
artifacts and resumed runs depend on these exact values.
"""

import numpy as np

from tfx_balance.arrays import Array, owners, ranges, starts

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)

# With sides of 4 or more, two indices stay related with a chance of at most 4 ** -(rounds / 2).
_FEISTEL_ROUNDS = 8
_SMALLEST_SIDE = 4


def derive(key: Array | int, *parts: Array | int) -> Array:
    """Hashes the parts, in order, into uint64 keys. Arrays broadcast. The mixer is SplitMix64's."""
    result = np.atleast_1d(key).astype(np.uint64, copy=False)
    for part in parts:
        # This is result + (part + 1) * GOLDEN, in one pass less where there is one key for many parts.
        result = np.atleast_1d(part).astype(np.uint64, copy=False) * GOLDEN + (result + GOLDEN)
        shifted = result >> np.uint64(30)
        result ^= shifted
        result *= np.uint64(0xBF58476D1CE4E5B9)
        result ^= np.right_shift(result, np.uint64(27), out=shifted)
        result *= np.uint64(0x94D049BB133111EB)
        result ^= np.right_shift(result, np.uint64(31), out=shifted)
    return result


def seed_key(seed: int, *parts: Array | int) -> Array:
    return derive(0, seed, *parts)


def below(keys: Array, bounds: Array | int) -> Array:
    """Turns keys into numbers from 0 to `bounds - 1`, for bounds under 2**32."""
    return ((keys >> _HALF) * np.asarray(bounds).astype(np.uint64) >> _HALF).view(np.int64)


def fractions(keys: Array) -> Array:
    """Turns keys into floats in [0, 1)."""
    return (keys >> _HALF) / 2.0**32


def permute(index: Array, sizes: Array, keys: Array) -> Array:
    """Where `index[i]` goes in the permutation of `range(sizes[i])` that `keys[i]` names.

    The cost does not depend on the sizes. This is a Feistel network on a square, walked until it lands
    inside the range (Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002).
    """
    result = index.astype(np.int64)
    todo = np.flatnonzero(sizes > 1)
    while len(todo):
        size, key = sizes[todo], keys[todo]
        side = np.maximum(np.ceil(np.sqrt(size)).astype(np.int64), _SMALLEST_SIDE)
        left, right = np.divmod(result[todo], side)
        for turn in range(_FEISTEL_ROUNDS):
            left += below(derive(key, right * _FEISTEL_ROUNDS + turn), side)
            left, right = right, left - side * (left >= side)
        result[todo] = landed = left * side + right
        todo = todo[landed >= size]
    return result


def shuffle_runs(sizes: Array, keys: Array) -> Array:
    """Returns indices that shuffle each of the consecutive runs of these sizes, by its own key."""
    # Each step is a bijection on 32 bits, so a run has no ties and any sort gives the same order.
    nth = ranges(0, sizes)
    noise = nth.astype(np.uint32) * np.uint32(0x9E3779B1)
    noise += np.repeat((keys >> _HALF).astype(np.uint32), sizes)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        noise ^= noise >> np.uint32(shift)
        noise *= np.uint32(factor)
    order = owners(sizes) << 32 | noise
    bits = int(sizes.max(initial=0)).bit_length()
    if len(sizes) << bits >= 2**31:
        return np.argsort(order)
    # Sorting values is quicker than sorting indices, so each carries its index in its low bits.
    order = order << bits | nth
    order.sort()
    return (order & (1 << bits) - 1) + np.repeat(starts(sizes), sizes)
