"""Protobuf's fields: a tag, a length and a body."""

import numpy as np

from tfx_balance.arrays import Array, Indices, Mask
from tfx_balance.records.slices import Slices

FIRST, SECOND = 0x0A, 0x12

# A step over all records costs about as much as a library takes for this many bytes.
_BYTES_A_STEP = 2000
_FREE_STEPS = 256


class IrregularError(Exception):
    """Some record has another layout, a wrong type, or too many strings for this way to be quick."""


def require(holds: Mask) -> None:
    if not holds.all():
        raise IrregularError


def most_steps(slices: Slices) -> int:
    return _FREE_STEPS + len(slices.data) // _BYTES_A_STEP


def body_of(data: Array, at: Indices) -> tuple[Indices, Indices]:
    """Where the body of the field at each of these places begins and ends."""
    byte, body = data[1:].take(at), at + 2
    if byte.max(initial=0) < 128:
        return body, body + byte
    # A length has 7 bits in each byte, the lowest first. The eighth says that another byte follows.
    length, going = (byte & 127).astype(np.int64), byte >> 7
    for shift in (7, 14, 21, 28):
        byte = data.take(body) * going
        length |= (byte & 127).astype(np.int64) << shift
        body += going
        if not (going := byte >> 7).any():
            break
    return body, body + length
