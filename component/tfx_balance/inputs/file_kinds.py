"""The kind of a file, which its first bytes tell."""

import enum
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from isal import isal_zlib

from tfx_balance.artifact import record_files
from tfx_balance.storage import files

Result = TypeVar("Result")

TFRECORD_NAME = re.compile(r"[._]tfrec(ords?)?(-\d+(-of-\d+)?)?(\.(gz|z|zz|zlib))?$", re.IGNORECASE)
PARQUET_MAGIC = b"PAR1"

_START_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"
_DAMAGED_GZIP: Any = isal_zlib.error
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_JSON_NAME = re.compile(r"\.(jsonl|ndjson)(\.gz)?$", re.IGNORECASE)


class Kind(enum.Enum):
    CSV = "CSV"
    JSON_LINES = "JSON Lines"
    PARQUET = "Parquet"
    TFRECORD = "TFRecord"


def each_file(function: Callable[[str], Result], paths: Sequence[str]) -> dict[str, Result]:
    """The result for each path. Threads hide the wait for a store, but only slow down small reads from a disk."""
    results = map(function, paths) if all(map(files.is_local, paths)) else files.in_threads(function, paths)
    return dict(zip(paths, results, strict=True))


def kind_of(path: str) -> Kind | None:
    """None for an empty file. One with a faulty start counts by its name, so that the right reader refuses it."""
    with files.open_read(path) as file:
        start = file.read(_START_BYTES)
    if may_hold_records(path, start) and (of_records := holds_records(path)) is not False:
        return Kind.TFRECORD if of_records else None
    if start.startswith(PARQUET_MAGIC):
        return Kind.PARQUET
    if start.startswith(_GZIP_MAGIC):
        try:
            start = isal_zlib.decompressobj(16 + isal_zlib.MAX_WBITS).decompress(start, _START_BYTES)
        except _DAMAGED_GZIP:
            # The reader of text names the damage.
            return Kind.CSV
    return Kind.JSON_LINES if _JSON.match(start) or _JSON_NAME.search(path) else Kind.CSV


def may_hold_records(path: str, start: bytes) -> bool:
    """Whether `holds_records` is worth a second request: the file starts like GZIP, ZLIB or a record's length."""
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2], "big") % 31 == 0
    is_plain = not start or start[4:8] == bytes(4)
    return is_zlib or is_plain or start.startswith(_GZIP_MAGIC) or bool(TFRECORD_NAME.search(path))


def holds_records(path: str) -> bool | None:
    """None for an empty file. A damaged TFRecord file counts by its name, so that reading it fails."""
    starts = record_files.starts_like_tfrecords(path)
    return True if starts is False and TFRECORD_NAME.search(path) else starts
