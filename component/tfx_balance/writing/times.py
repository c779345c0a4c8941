"""Reads times, as numbers or as text, and turns them into ticks that keep their order."""

import contextlib
import dataclasses
import datetime
import itertools
import math
import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels, structs
from tfx_balance.arrays import Array, Keys
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.arguments import Time
from tfx_balance.planning.time_ranges import NO_TIME, TimeRanges
from tfx_balance.structs import Entries

TimeKind = Literal["integer", "float", "date", "month_first", "day_first"]

SplitTimes = Mapping[str, tuple[Time | None, Time | None]]

# The ways to read all times of an input, in order of preference, and the readings of a chunk that each can use.
_USES: dict[TimeKind, tuple[TimeKind, ...]] = {
    "integer": ("integer",),
    "float": ("float", "integer"),
    "date": ("date",),
    "month_first": ("month_first", "date"),
    "day_first": ("day_first", "date"),
}

_YEAR_LAST = re.compile(r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b")
_AS_YEAR_FIRST: dict[TimeKind, str] = {"month_first": r"\3-\1-\2", "day_first": r"\3-\2-\1"}

# A bound that counts back from the latest time, such as "-2d".
_RELATIVE = re.compile(r"-(\d+\.?\d*)([wdhms])")
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}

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


def _read_dates(texts: pa.Array, time_key: str) -> dict[TimeKind, Array]:
    """As microseconds, since nanoseconds would overflow at 9999-12-31. A time without a zone counts as UTC."""
    try:
        return {"date": _parse_iso(texts)}
    except pa.ArrowInvalid:
        distinct = texts.cast(pa.large_binary()).dictionary_encode()
    written = list(map(labels.from_bytes, distinct.dictionary.to_pylist()))
    orders: dict[TimeKind, str] = _AS_YEAR_FIRST if any(map(_YEAR_LAST.match, written)) else {"date": ""}
    readings, refusals = {}, []
    for kind, order in orders.items():
        try:
            numbers = [_parse(_YEAR_LAST.sub(order, text), text, time_key) for text in written]
            readings[kind] = np.array(numbers, np.int64)[distinct.indices.to_numpy()]
        except BalanceError as error:
            refusals.append(error)
    if not readings:
        raise refusals[0]
    return readings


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


def _parse(text: str, as_written: str, time_key: str) -> int:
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
        f"{arg('time_key', time_key)} holds {labels.quoted(as_written[:60])}, which {fault}. Write times as numbers "
        f"or as calendar dates of ISO 8601, such as 2024-03-31 or 2024-03-31T14:05:00Z, or make them with "
        f"{arg('derive_fn')}."
    )


class _UnknownZoneError(Exception):
    pass


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    """Without this, dateutil would take a name such as "CST" for the zone of this machine, or pass over it."""
    if name and offset is None:
        raise _UnknownZoneError
    return None if offset is None else datetime.timezone(datetime.timedelta(seconds=offset))


def read_times(values: pa.Array, time_key: str) -> Entries:
    """Each record's time, in a field for every `TimeKind` that all these values can be read as.

    "20240101" may be a number or a date, and "01/02/2024" either of two dates. Only the whole input can tell which.
    """
    readings: dict[TimeKind, Array] = {}
    if values.type == pa.large_binary():
        try:
            texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
            is_whole = pc.all(pc.match_substring_regex(texts, r"^-?[0-9]+$")).as_py()
            values = texts.cast(pa.int64() if is_whole else pa.float64())
        except pa.ArrowInvalid:
            readings = _read_dates(values, time_key)
        else:
            with contextlib.suppress(pa.ArrowInvalid):
                readings["date"] = _parse_iso(
                    pc.replace_substring_regex(texts, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
                )
    if values.type == pa.int64():
        readings["integer"] = values.to_numpy()
    elif values.type != pa.large_binary():
        readings["float"] = numbers = values.cast(pa.float64()).to_numpy()
        if not np.isfinite(numbers).all():
            raise BalanceError(
                f"{arg('time_key', time_key)} holds {numbers[~np.isfinite(numbers)][0]}, which is no time."
            )
    dtype = np.dtype([(kind, numbers.dtype) for kind, numbers in readings.items()])
    return structs.make(dtype, len(values), **{str(kind): numbers for kind, numbers in readings.items()})


def latest(*times: Entries) -> Entries:
    """One entry with the latest time under each reading. All must have the same readings."""
    whole = np.concatenate(times)
    return structs.make(whole.dtype, 1, **{kind: each.max() for kind, each in structs.columns(whole).items()})


@dataclasses.dataclass(frozen=True)
class Clock:
    """Turns the times of one input into ticks: uint64 numbers in the same order."""

    time_key: str
    kind: TimeKind
    last_tick: int = 0

    @classmethod
    def of(cls, time_key: str, found: Collection[Entries]) -> "Clock":
        """`found` has the `latest` of the input's times for each set of readings that some chunk has."""
        kinds = [
            kind
            for kind, uses in _USES.items()
            if all(set(uses) & set(each.dtype.names or ()) for each in found)
        ]
        if not kinds:
            raise BalanceError(
                f"{arg('time_key', time_key)} holds both dates and numbers, or dates both with the day and with the "
                "month first. Write all times alike."
            )
        if kinds == list(_AS_YEAR_FIRST):
            raise BalanceError(
                f"{arg('time_key', time_key)} holds dates such as 01/02/2024, and none shows whether the day or the "
                f"month comes first. Write them as in 2024-03-31, or make them with {arg('derive_fn')}."
            )
        clock = cls(time_key, kinds[0])
        return dataclasses.replace(clock, last_tick=max(int(clock.ticks(each)[0]) for each in found))

    @property
    def has_dates(self) -> bool:
        return self.kind not in ("integer", "float")

    def ticks(self, times: Entries) -> Keys:
        return self._ticks(
            next(times[kind] for kind in _USES[self.kind] if kind in (times.dtype.names or ()))
        )

    def _ticks(self, numbers: Array) -> Keys:
        if self.kind == "float":
            # The bits of a float rise with its size, and the sign bit stands apart.
            sizes = np.abs(numbers.astype(np.float64)).view(np.int64)
            numbers = np.where(numbers < 0, -sizes, sizes)
        return np.minimum(numbers.astype(np.int64).view(np.uint64) ^ np.uint64(_SIGN), np.uint64(NO_TIME - 1))

    def _number_at(self, tick: int) -> int | float:
        number = tick - _SIGN
        return (
            math.copysign(np.int64(abs(number)).view(np.float64), number) if self.kind == "float" else number
        )

    def time_at(self, tick: int) -> Time:
        """As a person would read it."""
        number = self._number_at(tick)
        return (
            str(np.datetime_as_string(np.datetime64(int(number), "us"), "auto")) if self.has_dates else number
        )

    def ranges(self, split_times: SplitTimes) -> TimeRanges:
        def tick(time: Time | None, open_end: int) -> int:
            if time is None:
                return open_end
            kind, number = _read_bound(time)
            if kind == "relative":
                number = Fraction(self._number_at(self.last_tick)) + number * (10**6 if self.has_dates else 1)
            elif (kind == "date") != self.has_dates:
                raise BalanceError(
                    f"{arg('split_times')} holds {time!r}, but {arg('time_key', self.time_key)} holds "
                    f"{'dates' if self.has_dates else 'numbers'}. Write the ranges as the feature has its times."
                )
            exact = float(number) if self.kind == "float" else min(max(math.ceil(number), -_SIGN), _SIGN - 1)
            return int(self._ticks(np.array([exact]))[0])

        ticks = {name: (tick(start, 0), tick(end, NO_TIME)) for name, (start, end) in split_times.items()}
        _check_ranges(ticks)
        return TimeRanges(*np.array([*ticks.values()], np.uint64).T)


def _read_bound(time: Time) -> tuple[Literal["relative", "date", "number"], Fraction]:
    """Seconds from the latest time, microseconds, or the number itself."""
    if relative := _RELATIVE.fullmatch(str(time)):
        return "relative", -Fraction(relative[1]) * _SECONDS[relative[2]]
    with contextlib.suppress(BalanceError):
        readings = structs.columns(read_times(pa.array([str(time)], pa.large_binary()), ""))
        for kind in ("integer", "float", "date"):
            if kind in readings:
                return "date" if kind == "date" else "number", Fraction(readings[kind].item())
    raise BalanceError(
        f"{arg('split_times')} holds {time!r}, which is no time. Write it as in 2024-03-31T14:05:00Z, or as in -2d "
        "for two days before the latest."
    )


def check_split_times(split_times: SplitTimes | None) -> None:
    """Refuses what it can without data. Where fixed and relative bounds are mixed, their order has to wait for that."""
    read = {
        time: _read_bound(time) for pair in (split_times or {}).values() for time in pair if time is not None
    }
    if {"date", "number"} <= (kinds := {kind for kind, _ in read.values()}):
        raise BalanceError(f"{arg('split_times')} holds both dates and numbers. Write all times alike.")
    if split_times and len(kinds) <= 1:
        _check_ranges(
            {
                name: (
                    -math.inf if start is None else read[start][1],
                    math.inf if end is None else read[end][1],
                )
                for name, (start, end) in split_times.items()
            }
        )


def _check_ranges(ranges: Mapping[str, tuple[Any, Any]]) -> None:
    if empty := [name for name, (start, end) in ranges.items() if start >= end]:
        raise BalanceError(
            f"In {arg('split_times')}, {labels.listed(empty)} does not end after it starts. A range is (start, end)."
        )
    for one, other in itertools.pairwise(sorted(ranges, key=ranges.__getitem__)):
        if ranges[other][0] < ranges[one][1]:
            raise BalanceError(
                f"In {arg('split_times')}, the ranges of {one!r} and {other!r} overlap, so a record could be in both. "
                "A range includes its start and not its end, so one may end where the next starts."
            )
