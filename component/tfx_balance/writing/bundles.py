"""Deals the parts of the input to tasks, and makes sure that both passes read the same records."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from tfx_balance.arrays import pack
from tfx_balance.errors import BalanceError
from tfx_balance.records import tfrecords
from tfx_balance.records.parts import Chunk, Part, RecordChunk
from tfx_balance.writing import shuffle

# Small parts are read together, in about this many bundles, or more where those would be too large.
_FEW_BUNDLES = 16
_SMALLEST_SHARE_OF_A_TASK = 32


class Source(NamedTuple):
    """A part, the number of its split in the input, and its span."""

    part: Part
    split: int
    span: int


class Bundle(NamedTuple):
    """The sources that one task reads."""

    number: int
    sources: list[Source]


def bundle(splits: Mapping[str, list[Part]], spans: Mapping[str, Sequence[int]]) -> list[Bundle]:
    sources = [
        Source(part, split, span)
        for split, (name, parts) in enumerate(splits.items())
        for part, span in zip(parts, spans[name], strict=True)
    ]
    sizes = [source.part.size + 1 for source in sources]
    most = np.clip(
        sum(sizes) // _FEW_BUNDLES, shuffle.TASK_BYTES // _SMALLEST_SHARE_OF_A_TASK, shuffle.TASK_BYTES
    )
    return [Bundle(number, sources[some]) for number, some in enumerate(pack(sizes, most))]


class BundleReader:
    """Yields the chunks of some sources. Small files share a chunk, which costs as much as some hundred records do.

    Attributes:
        checksums: One for each source that has been read. If they differ from `expected`, reading fails.
    """

    def __init__(self, sources: Sequence[Source], expected: Sequence[int] | None = None) -> None:
        self._sources, self._expected = sources, expected
        self.checksums: list[int] = []

    def __iter__(self) -> Iterator[tuple[Chunk, Source]]:
        """Each chunk comes with the source of its last record."""
        for _, alike in itertools.groupby(self._sources, lambda source: (source.split, source.span)):
            waiting: list[RecordChunk] = []
            size, last = 0, self._sources[0]
            for chunk, source in itertools.chain.from_iterable(map(self._read, alike)):
                is_small = (
                    isinstance(chunk, RecordChunk) and chunk.serialised.nbytes < tfrecords.CHUNK_BYTES // 2
                )
                if waiting and (size >= tfrecords.CHUNK_BYTES or not is_small):
                    yield RecordChunk.join(waiting), last
                    waiting, size = [], 0
                if is_small and isinstance(chunk, RecordChunk):
                    waiting.append(chunk)
                    size, last = size + chunk.serialised.nbytes, source
                else:
                    yield chunk, source
            if waiting:
                yield RecordChunk.join(waiting), last

    def _read(self, source: Source) -> Iterator[tuple[Chunk, Source]]:
        checksum = 0
        for chunk in source.part.chunks():
            checksum = xxhash.xxh3_64_intdigest(str(chunk.checksum()).encode(), checksum)
            yield chunk, source
        if self._expected and checksum != self._expected[len(self.checksums)]:
            raise changed(source)
        self.checksums.append(checksum)


def changed(source: Source) -> BalanceError:
    return BalanceError(
        f"{source.part.name} changed while ClassBalancer read it. Run again once it is finished."
    )
