"""TFRecord files as parts of the input."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from tfx_balance.artifact import files, tfrecords
from tfx_balance.artifact.slices import bytes_of, offsets_of
from tfx_balance.errors import BalanceError
from tfx_balance.writing import decoding
from tfx_balance.writing.parts import Part

# A file that is not compressed is read by one worker for each stretch of this many bytes.
STRETCH_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class RecordChunk:
    """Serialised records. `source` names them in a message."""

    serialised: pa.LargeBinaryArray
    source: str

    def checksum(self) -> int:
        lengths = xxhash.xxh3_64_intdigest(np.diff(offsets_of(self.serialised)).data)
        return xxhash.xxh3_64_intdigest(bytes_of(self.serialised).data, lengths)

    def columns(self) -> Iterator[pa.RecordBatch]:
        yield decoding.decode_values(self.serialised, self.source)

    def records(self) -> pa.LargeBinaryArray:
        return self.serialised


@dataclasses.dataclass(frozen=True)
class TFRecordPart:
    """A whole file, or the records that begin within a stretch of its bytes."""

    name: str
    size: int
    stretch: tfrecords.Stretch | None = None

    def chunks(self) -> Iterator[RecordChunk]:
        return (RecordChunk(records, self.name) for records in tfrecords.read(self.name, self.stretch))


def parts(paths: Sequence[str]) -> list[Part]:
    """The files may be plain, GZIP or ZLIB, and hold tf.Example or SequenceExample records."""
    return list(itertools.chain.from_iterable(files.in_threads(_parts_of, paths)))


def _parts_of(path: str) -> list[TFRecordPart]:
    if (size := files.size(path)) is None:
        raise BalanceError(f"{path} is missing, or is a folder. Give TFRecord files.")
    if size < 2 * STRETCH_BYTES or not tfrecords.is_plain(path):
        return [TFRecordPart(path, size)]
    edges = [*range(0, size - STRETCH_BYTES + 1, STRETCH_BYTES), size]
    return [
        TFRecordPart(path, high - low, tfrecords.Stretch(low, high, size))
        for low, high in itertools.pairwise(edges)
    ]
