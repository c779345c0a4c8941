"""Ids, groups, times and weights, as numbers that are the same however a source spells or types them."""

import dataclasses
import decimal
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tfx_balance import labels
from tfx_balance.arrays import Array, Floats, Keys, Mask
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.arguments import Time
from tfx_balance.planning.times import NO_TIME, TimeRanges
from tfx_balance.records import times

TimeKind = Literal["integer", "float", "date"]

_SIGN = 1 << 63
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,3})?")
_EXACT = decimal.Context(prec=decimal.MAX_PREC)


def usable(values: pa.Array) -> Mask:
    """Whether each value is there, and neither blank, NaN nor infinite."""
    if values.type == pa.large_binary():
        is_there = pc.match_substring_regex(values, r"\S")
    else:
        is_there = pc.is_finite(values) if pa.types.is_floating(values.type) else values.is_valid()
    return np.asarray(is_there.fill_null(False).to_numpy(zero_copy_only=False))


def id_hashes(values: pa.Array, id_key: str) -> Keys:
    """128 bits for each id, in the shape (2, ids). 7, 7.0 and "7" are one id, and any other text is taken as it is."""
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        if (largest := np.abs(numbers).max(initial=0)) > 2 ** (np.finfo(numbers.dtype).nmant + 1):
            raise BalanceError(
                f"{arg('id_key', id_key)} holds floats as large as {largest:,.0f}, where {numbers.dtype} cannot tell "
                "neighbouring ids apart. Write the ids as integers or text."
            )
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


def read_times(values: pa.Array, time_key: str) -> tuple[TimeKind, Array]:
    """Integers, float64 or, for dates, microseconds."""
    if values.type == pa.large_binary():
        try:
            texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
            is_whole = pc.all(pc.match_substring_regex(texts, r"^-?[0-9]+$")).as_py()
            values = texts.cast(pa.int64() if is_whole else pa.float64())
        except pa.ArrowInvalid:
            return "date", times.microseconds(values, time_key)
    if values.type == pa.int64():
        return "integer", values.to_numpy()
    if not np.isfinite(numbers := values.cast(pa.float64()).to_numpy()).all():
        raise BalanceError(
            f"{arg('time_key', time_key)} holds {numbers[~np.isfinite(numbers)][0]}, which is no time."
        )
    return "float", numbers


@dataclasses.dataclass(frozen=True)
class Clock:
    """Turns the times of one input into ticks: uint64 numbers in the same order."""

    time_key: str
    kind: TimeKind

    @classmethod
    def of(cls, time_key: str, kinds: Iterable[TimeKind]) -> "Clock":
        found = sorted(set(kinds))
        if found[0] == "date" and len(found) > 1:
            raise BalanceError(
                f"{arg('time_key', time_key)} holds both dates and numbers. Write all times alike."
            )
        return cls(time_key, found[0])

    def ticks(self, numbers: Array) -> Keys:
        if self.kind == "float":
            # The bits of a float rise with its size, and the sign bit stands apart.
            sizes = np.abs(numbers.astype(np.float64)).view(np.int64)
            numbers = np.where(numbers < 0, -sizes, sizes)
        return np.minimum(numbers.astype(np.int64).view(np.uint64) ^ np.uint64(_SIGN), np.uint64(NO_TIME - 1))

    def time_at(self, tick: int) -> Time:
        """As a person would read it."""
        number = tick - _SIGN
        if self.kind == "date":
            return str(np.datetime_as_string(np.datetime64(number, "us"), "auto"))
        return (
            math.copysign(np.int64(abs(number)).view(np.float64), number) if self.kind == "float" else number
        )

    def ranges(self, split_times: Mapping[str, tuple[Time | None, Time | None]]) -> TimeRanges:
        def tick(time: Time | None, open_end: int) -> int:
            if time is None:
                return open_end
            kind, numbers = _read_bound(time)
            if (kind == "date") != (self.kind == "date"):
                raise BalanceError(
                    f"{arg('split_times')} holds {time!r}, but {arg('time_key', self.time_key)} holds "
                    f"{'dates' if self.kind == 'date' else 'numbers'}. Write the ranges as the feature has its times."
                )
            return int(
                self.ticks(
                    np.ceil(numbers).clip(-(2.0**63), 2.0**63 - 1024)
                    if (kind, self.kind) == ("float", "integer")
                    else numbers
                )[0]
            )

        ticks = [(tick(start, 0), tick(end, NO_TIME)) for start, end in split_times.values()]
        return TimeRanges(*np.array(ticks, np.uint64).T)


def _read_bound(time: Time) -> tuple[TimeKind, Array]:
    try:
        return read_times(pa.array([str(time)], pa.large_binary()), "")
    except BalanceError:
        raise BalanceError(
            f"{arg('split_times')} holds {time!r}, which is no time. Write it as in 2024-03-31T14:05:00Z."
        ) from None


def check_split_times(split_times: Mapping[str, tuple[Time | None, Time | None]] | None) -> None:
    """Refuses ranges that are empty or that overlap. It needs no data."""
    read = {
        time: _read_bound(time) for pair in (split_times or {}).values() for time in pair if time is not None
    }
    if len({kind == "date" for kind, _ in read.values()}) > 1:
        raise BalanceError(f"{arg('split_times')} holds both dates and numbers. Write all times alike.")
    ranges = sorted(
        (
            -math.inf if start is None else read[start][1].item(),
            math.inf if end is None else read[end][1].item(),
            name,
        )
        for name, (start, end) in (split_times or {}).items()
    )
    if empty := [name for start, end, name in ranges if start >= end]:
        raise BalanceError(
            f"In {arg('split_times')}, {labels.listed(empty)} does not end after it starts. A range is (start, end)."
        )
    for (_, end, one), (start, _, other) in itertools.pairwise(ranges):
        if start < end:
            raise BalanceError(
                f"In {arg('split_times')}, the ranges of {one!r} and {other!r} overlap, so a record could be in both. "
                "A range includes its start and not its end, so one may end where the next starts."
            )
