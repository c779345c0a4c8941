"""Times that are written as text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.errors import BalanceError

_PAST_MICROSECONDS = r"(\.\d{6})\d+"
_HAS_ZONE = r"[T ].*[Z+-]"


def microseconds(texts: pa.Array, time_key: str) -> np.ndarray:
    """A time without a zone counts as UTC. Nanoseconds would overflow at a date such as 9999-12-31."""
    try:
        return _parse(texts)
    except pa.ArrowInvalid:
        while len(texts) > 1:
            texts = (
                texts[len(texts) // 2 :] if _parses(texts[: len(texts) // 2]) else texts[: len(texts) // 2]
            )
    raise BalanceError(
        f"time_key={time_key!r} holds {labels.quoted(labels.from_bytes(texts[0].as_py()[:60]))}, which is no time. "
        "Write times as numbers, or in ISO 8601, as in 2024-03-31 or 2024-03-31T14:05:00Z."
    )


def _parse(texts: pa.Array) -> np.ndarray:
    texts = pc.replace_substring_regex(texts.cast(pa.large_string()), _PAST_MICROSECONDS, r"\1")
    has_zone = pc.match_substring_regex(texts, _HAS_ZONE).to_numpy(zero_copy_only=False)
    numbers = np.empty(len(texts), np.int64)
    for chosen, zone in ((has_zone, "UTC"), (~has_zone, None)):
        numbers[chosen] = (
            texts.filter(pa.array(chosen)).cast(pa.timestamp("us", zone)).view(pa.int64()).to_numpy()
        )
    return numbers


def _parses(texts: pa.Array) -> bool:
    try:
        _parse(texts)
    except pa.ArrowInvalid:
        return False
    return True
