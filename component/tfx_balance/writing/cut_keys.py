"""The values of `group_key` and `time_key`, as 64-bit numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tfx_balance.arrays import Keys, Mask
from tfx_balance.records import decoding, times

_SIGN = np.uint64(1 << 63)


def _single_values(batch: pa.RecordBatch, name: str) -> tuple[Mask, pa.Array]:
    """Which records have exactly one value that is not blank or NaN, and those values."""
    lengths, values = decoding.values_of(batch, name)
    if pa.types.is_large_binary(values.type):
        usable = pc.binary_length(values).to_numpy() > 0
    else:
        usable = np.isfinite(values.to_numpy())
    usable &= np.repeat(lengths == 1, lengths)
    has_one = np.zeros(batch.num_rows, bool)
    has_one[np.repeat(np.arange(batch.num_rows), lengths)[usable]] = True
    return has_one, values.filter(pa.array(usable))


def groups_of(batch: pa.RecordBatch, group_key: str) -> tuple[Mask, Keys]:
    """Which records have a group, and a hash of each such. A collision only joins two groups.

    7, 7.0, "7" and "007" are one group, since the type of a CSV column can change from one day to the next.
    """
    has_one, values = _single_values(batch, group_key)
    encoded = values.dictionary_encode()
    texts = map(_as_text, encoded.dictionary.to_numpy(zero_copy_only=False).tolist())
    return has_one, np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)[encoded.indices.to_numpy()]


def _as_text(value: bytes | float | int) -> bytes:
    if isinstance(value, bytes):
        return (value.lstrip(b"0") or b"0") if value.isdigit() else value
    return str(int(value) if value == int(value) else value).encode()


def ticks_of(batch: pa.RecordBatch, time_key: str) -> tuple[Mask, Keys]:
    """Which records have a time, and for each such a number that rises with it."""
    has_one, values = _single_values(batch, time_key)
    if pa.types.is_large_binary(values.type):
        numbers = times.microseconds(values, time_key)
    elif pa.types.is_floating(values.type):
        # The bits of a float rise with its size, and the sign bit stands apart.
        sizes = np.abs(values.to_numpy()).view(np.int32).astype(np.int64)
        numbers = np.where(values.to_numpy() < 0, -sizes, sizes)
    else:
        numbers = values.to_numpy()
    return has_one, numbers.view(np.uint64) ^ _SIGN


def time_at(tick: int, value_type: str | None) -> int | float | str:
    """The time that a tick stands for, as a person would read it."""
    number = tick - int(_SIGN)
    if value_type == "string":
        return str(np.datetime_as_string(np.datetime64(number, "us"), "auto"))
    if value_type == "float32":
        return float(np.sign(number) * np.int32(abs(number)).view(np.float32))
    return number
