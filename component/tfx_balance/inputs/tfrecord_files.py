"""TFRecord files as parts of the input."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from tfx_balance.artifact import record_files
from tfx_balance.errors import BalanceError
from tfx_balance.records.parts import Part, RecordChunk
from tfx_balance.storage import files

# A file that is not compressed is read by one worker for each stretch of this many bytes.
STRETCH_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class TFRecordPart:
    """A whole file, or the records that begin within a stretch of its bytes."""

    name: str
    size: int
    stretch: record_files.Stretch | None = None

    def chunks(self) -> Iterator[RecordChunk]:
        return (RecordChunk(records, self.name) for records in record_files.read(self.name, self.stretch))


def parts(paths: Sequence[str]) -> list[Part]:
    """The files may be plain, GZIP or ZLIB, and hold tf.Example or SequenceExample records."""
    return list(itertools.chain.from_iterable(files.in_threads(_parts_of, paths)))


def _parts_of(path: str) -> list[TFRecordPart]:
    if (size := files.size(path)) is None:
        raise BalanceError(f"{path} is missing, or is a folder. Give TFRecord files.")
    if size < 2 * STRETCH_BYTES or not record_files.is_plain(path):
        return [TFRecordPart(path, size)]
    edges = [*range(0, size - STRETCH_BYTES + 1, STRETCH_BYTES), size]
    return [
        TFRecordPart(path, high - low, record_files.Stretch(low, high, size))
        for low, high in itertools.pairwise(edges)
    ]
