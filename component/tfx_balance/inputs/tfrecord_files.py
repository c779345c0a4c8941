"""TFRecord files as parts of the input."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from tfx_balance.arrays import pack
from tfx_balance.artifact import files, record_files
from tfx_balance.errors import BalanceError
from tfx_balance.records import decoding, tfrecords
from tfx_balance.records.parts import Part
from tfx_balance.records.slices import bytes_of, concatenate, offsets_of
from tfx_balance.writing import count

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

    def exact(self) -> dict[str, pa.Array]:
        return {}

    def records(self) -> pa.LargeBinaryArray:
        return self.serialised


@dataclasses.dataclass(frozen=True)
class TFRecordPart:
    """A whole file, or the records that begin within a stretch of its bytes."""

    name: str
    size: int
    stretch: record_files.Stretch | None = None

    def chunks(self) -> Iterator[RecordChunk]:
        return (RecordChunk(records, self.name) for records in record_files.read(self.name, self.stretch))


@dataclasses.dataclass(frozen=True)
class _JoinedChunk(RecordChunk):
    pieces: list[RecordChunk]

    @classmethod
    def of(cls, pieces: list[RecordChunk], source: str) -> "_JoinedChunk":
        return cls(concatenate([piece.serialised for piece in pieces]), source, pieces)

    def columns(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from super().columns()
        except BalanceError:
            # One at a time, so that the error names the file.
            for piece in self.pieces:
                yield from piece.columns()


@dataclasses.dataclass(frozen=True)
class _SmallFiles:
    """Their records share chunks, since a chunk costs as much as some hundred records do."""

    members: list[TFRecordPart]

    @property
    def name(self) -> str:
        return (
            f"One of the {len(self.members):,} files from {self.members[0].name} to {self.members[-1].name}"
        )

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)

    def chunks(self) -> Iterator[RecordChunk]:
        waiting, size = [], 0
        for chunk in itertools.chain.from_iterable(member.chunks() for member in self.members):
            waiting.append(chunk)
            if (size := size + chunk.serialised.nbytes) >= tfrecords.CHUNK_BYTES:
                yield _JoinedChunk.of(waiting, self.name)
                waiting, size = [], 0
        if waiting:
            yield _JoinedChunk.of(waiting, self.name)


def parts(paths: Sequence[str]) -> list[Part]:
    """The files may be plain, GZIP or ZLIB, and hold tf.Example or SequenceExample records."""
    found = list(itertools.chain.from_iterable(files.in_threads(_parts_of, paths)))
    most, joined = count.least_bundle_bytes(), list[Part]()
    for is_small, run in itertools.groupby(found, lambda part: not part.stretch and part.size < most // 2):
        members = list(run)
        lots = (members[some] for some in pack([part.size + 1 for part in members], most if is_small else 1))
        joined += [_SmallFiles(lot) if len(lot) > 1 else lot[0] for lot in lots]
    return joined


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
