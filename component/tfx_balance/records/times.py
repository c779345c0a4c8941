"""Times that are written as text."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg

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
