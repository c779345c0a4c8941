"""Reads times, as numbers or as text, and turns them into ticks that keep their order."""

import dataclasses
import datetime
import itertools
import math
import re
from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.arrays import Array, Keys
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.arguments import Time
from tfx_balance.planning.classes import Range
from tfx_balance.planning.time_ranges import NO_TIME, TimeRanges

TimeKind = Literal["integer", "float", "date"]

_SIGN = 1 << 63

_PAST_MICROSECONDS = r"(\.\d{6})\d+"
_HAS_ZONE = r"[T ].*[Z+-]"

# BigQuery writes " UTC" and Snowflake " -0800", where ISO 8601 has "Z" and "-0800".
_ZONE_AFTER_SPACE = ((r"(:\d\d(?:\.\d+)?) UTC$", r"\1Z"), (r"(:\d\d(?:\.\d+)?) ([+-][\d:]+)$", r"\1\2"))

# "UTC+3" is east of Greenwich to most people, and west of it to POSIX. Of two dates, as in the weeks that pandas
# prints, dateutil would read the second as a time of day and a zone.
_AMBIGUOUS = re.compile(r"(UTC|GMT)[+-]|(\d{4}[-/]\d\d?[-/]\d.*){2}")

_EPOCH = datetime.datetime(1970, 1, 1)
_MOST_CHARACTERS = 100


def microseconds(texts: pa.Array, time_key: str) -> np.ndarray:
    """A time without a zone counts as UTC. Nanoseconds would overflow at a date such as 9999-12-31."""
    try:
        return _parse_iso(texts)
    except pa.ArrowInvalid:
        distinct = texts.cast(pa.large_binary()).dictionary_encode()
    numbers = [_parse(labels.from_bytes(text), time_key) for text in distinct.dictionary.to_pylist()]
    return np.array(numbers, np.int64)[distinct.indices.to_numpy()]


def _parse_iso(texts: pa.Array) -> np.ndarray:
    """Arrow knows only ISO 8601, but is a hundred times as fast as dateutil."""
    texts = texts.cast(pa.large_string())
    for pattern, replacement in ((_PAST_MICROSECONDS, r"\1"), *_ZONE_AFTER_SPACE):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    has_zone = pc.match_substring_regex(texts, _HAS_ZONE).to_numpy(zero_copy_only=False)
    numbers = np.empty(len(texts), np.int64)
    for chosen, zone in ((has_zone, "UTC"), (~has_zone, None)):
        numbers[chosen] = (
            texts.filter(pa.array(chosen)).cast(pa.timestamp("us", zone)).view(pa.int64()).to_numpy()
        )
    return numbers


def _parse(text: str, time_key: str) -> int:
    """Takes a time that can mean only one thing: its year has four digits, and its month follows that or is a word."""
    from dateutil import parser

    fault = "is no time"
    try:
        time = parser.parse(text[:_MOST_CHARACTERS], default=_EPOCH, tzinfos=_zone)
        year, month = f"{time.year:04}", parser.parserinfo.MONTHS[time.month - 1][0].lower()
        is_plain = text.lstrip().startswith(year) or (year in text and month in text.lower())
        if is_plain and len(text) <= _MOST_CHARACTERS and not _AMBIGUOUS.search(text):
            since = time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or datetime.timedelta())
            return since // datetime.timedelta(microseconds=1)
        fault = "could mean more than one time"
    except _UnknownZoneError:
        fault = "names a zone that could have more than one offset"
    except (ValueError, ArithmeticError):
        pass
    raise BalanceError(
        f"{arg('time_key', time_key)} holds {labels.quoted(text[:60])}, which {fault}. Write times as numbers, or "
        f"as calendar dates of ISO 8601, such as 2024-03-31 or 2024-03-31T14:05:00Z, or make them with "
        f"{arg('derive_fn')}."
    )


class _UnknownZoneError(Exception):
    pass


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    """Without this, dateutil would take a name such as "CST" for the zone of this machine, or pass over it."""
    if name and offset is None:
        raise _UnknownZoneError
    return None if offset is None else datetime.timezone(datetime.timedelta(seconds=offset))


def read_times(values: pa.Array, time_key: str) -> tuple[TimeKind, Array]:
    """Integers, float64 or, for dates, microseconds."""
    if values.type == pa.large_binary():
        try:
            texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
            is_whole = pc.all(pc.match_substring_regex(texts, r"^-?[0-9]+$")).as_py()
            values = texts.cast(pa.int64() if is_whole else pa.float64())
        except pa.ArrowInvalid:
            return "date", microseconds(values, time_key)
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
    last_tick: int = 0

    @classmethod
    def of(cls, time_key: str, found: Mapping[TimeKind, Range]) -> "Clock":
        """`found` has the range of the input's times of each kind."""
        if "date" in found and len(found) > 1:
            raise BalanceError(
                f"{arg('time_key', time_key)} holds both dates and numbers. Write all times alike."
            )
        clock = cls(time_key, "float" if "float" in found else next(iter(found)))
        last = max(int(clock.ticks(np.array([each.most]))[0]) for each in found.values())
        return dataclasses.replace(clock, last_tick=last)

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
