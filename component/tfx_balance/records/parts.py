"""What the writer asks of its input. `tfx_balance.inputs` has a part for each kind of file."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import xxhash

from tfx_balance.errors import BalanceError
from tfx_balance.records import decoding
from tfx_balance.records.columns import Decoded
from tfx_balance.records.slices import bytes_of, concatenate, offsets_of


class Chunk(Protocol):
    """Some megabytes of records. The first pass asks only for `columns`, and the second only for `records`."""

    def checksum(self) -> int:
        """64 bits that change whenever the records or their order do."""

    def columns(self) -> Decoded:
        """The features of the records."""

    def exact(self) -> Mapping[str, pa.Array]:
        """Columns as a table has them, where the records hold less: one value or null for each record.

        Each is of int64, float64 or large_binary. A key that is not here is taken from `columns`.
        """

    def records(self) -> Iterator[pa.LargeBinaryArray]:
        """The serialised records, in the same order, some megabytes at a time."""


class Part(Protocol):
    """A piece of the input that one worker reads. It is pickled, and gives the same chunks each time."""

    @property
    def name(self) -> str:
        """The path, or whatever else names the part in a message."""

    @property
    def size(self) -> int:
        """Roughly its bytes, by which small parts are bundled."""

    def chunks(self) -> Iterator[Chunk]:
        """No chunk is empty. Raises `BalanceError` for a fault in the data."""


@dataclasses.dataclass(frozen=True)
class RecordChunk:
    """Serialised records. `source` names them in a message."""

    serialised: pa.LargeBinaryArray
    source: str
    pieces: Sequence["RecordChunk"] = ()

    @classmethod
    def join(cls, pieces: Sequence["RecordChunk"]) -> "RecordChunk":
        if len(pieces) == 1:
            return pieces[0]
        source = f"the files from {pieces[0].source} to {pieces[-1].source}"
        return cls(concatenate([piece.serialised for piece in pieces]), source, pieces)

    def checksum(self) -> int:
        lengths = xxhash.xxh3_64_intdigest(np.diff(offsets_of(self.serialised)).data)
        return xxhash.xxh3_64_intdigest(bytes_of(self.serialised).data, lengths)

    def columns(self) -> Decoded:
        try:
            return decoding.decode_values(self.serialised, self.source)
        except BalanceError:
            # If one file is at fault, the error should name it.
            for piece in self.pieces:
                decoding.decode_values(piece.serialised, piece.source)
            raise

    def exact(self) -> dict[str, pa.Array]:
        return {}

    def records(self) -> Iterator[pa.LargeBinaryArray]:
        yield self.serialised
