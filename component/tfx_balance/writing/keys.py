"""Ids, groups and weights, as numbers that are the same however a source spells or types them."""

import decimal
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tfx_balance import labels
from tfx_balance.arrays import Floats, Keys, Mask
from tfx_balance.errors import BalanceError, arg

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,3})?")
_EXACT = decimal.Context(prec=decimal.MAX_PREC)


def usable(values: pa.Array) -> Mask:
    """Whether each value is there, and neither blank, NaN nor infinite."""
    if values.type == pa.large_binary():
        is_there = pc.match_substring_regex(values, r"\S")
    else:
        is_there = pc.is_finite(values) if pa.types.is_floating(values.type) else values.is_valid()
    return np.asarray(is_there.fill_null(False).to_numpy(zero_copy_only=False))


def check_exact(values: pa.Array, argument: str, name: str, was_float32: bool) -> None:
    """Refuses ids or groups that a float has rounded. A table hands a float32 column over as float64."""
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy().astype(np.float32) if was_float32 else values.to_numpy()
        if (largest := np.abs(numbers).max(initial=0)) > 2 ** (np.finfo(numbers.dtype).nmant + 1):
            what = "ids" if argument == "id_key" else "groups"
            raise BalanceError(
                f"{arg(argument, name)} holds floats as large as {largest:,.0f}, where {numbers.dtype} cannot tell "
                f"neighbouring {what} apart. Write the {what} as integers or text."
            )


def id_hashes(values: pa.Array) -> Keys:
    """128 bits for each id, in the shape (2, ids). 7, 7.0 and "7" are one id, and any other text is taken as it is."""
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        values = pa.array(
            [np.format_float_positional(number + 0) + "0" * number.is_integer() for number in numbers]
        )
    if values.type == pa.int64():
        values = values.cast(pa.large_string())
    elif pc.any(pc.ends_with(values, "0")).as_py():
        values = pc.replace_substring_regex(values, r"^(-?[0-9]+)\.0+$", r"\1")
    digests = b"".join(
        map(xxhash.xxh3_128_digest, values.cast(pa.large_binary()).to_numpy(zero_copy_only=False))
    )
    return np.frombuffer(digests, "<u8").reshape(-1, 2).T


def group_hashes(values: pa.Array) -> Keys:
    """64 bits for each group. A collision only joins two groups."""
    encoded = values.dictionary_encode()
    if values.type == pa.int64():
        names = encoded.dictionary.cast(pa.string()).cast(pa.binary()).to_numpy(zero_copy_only=False)
    else:
        names = map(_group_name, encoded.dictionary.to_numpy(zero_copy_only=False))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64)[encoded.indices.to_numpy()]


def _group_name(value: Any) -> bytes:
    """Letter case, outer spaces and the spelling of a number make no difference: " U1" is "u1", and 7.0 is "007"."""
    text = labels.from_bytes(value).strip().casefold() if isinstance(value, bytes) else str(value)
    if text.isascii() and text.isdigit():
        text = text.lstrip("0") or "0"
    elif _NUMBER.fullmatch(text):
        text = format(_EXACT.normalize(_EXACT.plus(decimal.Decimal(text))), "f")
    return text.encode("utf-8", "surrogateescape")


def weights_of(values: pa.Array, weight_key: str) -> Floats:
    """As float32, which is what a reader finds in the record."""
    if values.type == pa.large_binary():
        raise BalanceError(f"{arg('weight_key', weight_key)} holds text. Name a feature that holds numbers.")
    weights = values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    if (negative := weights[weights < 0]).size:
        raise BalanceError(
            f"{arg('weight_key', weight_key)} holds {negative[0]:g}, but a weight says how many real records one "
            "stands for, so it cannot be negative. Mend it upstream."
        )
    return np.asarray(weights)
