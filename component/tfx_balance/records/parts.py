"""What the writer asks of its input. `tfx_balance.inputs` has a part for each kind of file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import pyarrow as pa


class Chunk(Protocol):
    """Some megabytes of records. The first pass asks only for `columns`, and the second only for `records`."""

    def checksum(self) -> int:
        """64 bits that change whenever the records or their order do."""

    def columns(self) -> Iterable[pa.RecordBatch]:
        """The records as tfx_bsl decodes them, in one batch or several.

        A feature is a column of large lists of int64, float32 or large_binary, or a column of type null.
        """

    def exact(self) -> Mapping[str, pa.Array]:
        """Columns as a table has them, where the records hold less: one value or null for each record.

        Each is of int64, float64 or large_binary. A key that is not here is taken from `columns`.
        """

    def records(self) -> pa.LargeBinaryArray:
        """The serialised records, in the same order."""


class Part(Protocol):
    """A stretch of the input that one worker reads. It is pickled, and gives the same chunks each time."""

    @property
    def name(self) -> str:
        """The path, or whatever else names the part in a message."""

    @property
    def size(self) -> int:
        """Roughly its bytes, by which small parts are bundled."""

    def chunks(self) -> Iterator[Chunk]:
        """No chunk is empty. Raises `BalanceError` for a fault in the data."""
