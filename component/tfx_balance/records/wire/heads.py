"""A feature's head is its bytes up to its values. Few different heads occur, so each is taken apart only once."""

import dataclasses

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, Counts, Indices, ceil_div
from tfx_balance.records.slices import PADDING_BYTES, at_every_byte

# Only features whose lengths take one byte each are remembered. A head is then its name and at most 10 bytes.
_SHORT_FEATURE_BYTES = 129
_NAME_LENGTH_AT = 3
_AROUND_NAME_BYTES = 10

_SLOT_BITS = 12
_FACTORS = randomness.derive(0, np.arange(PADDING_BYTES // 8)) | np.uint64(1)


@dataclasses.dataclass(frozen=True)
class Heads:
    """A hash table in which a new head pushes out an old one. It never changes, so threads can share it.

    Attributes:
        words, feature, length: By slot, the head's bytes with zeros after them, its feature, and its length.
        masks: Row n keeps the first n bytes of a row of words.
    """

    words: Array
    feature: Indices
    length: Counts
    masks: Array

    @classmethod
    def empty(cls, words: int = 1) -> "Heads":
        masks = (np.tri(_SHORT_FEATURE_BYTES + 1, 8 * words, -1, np.uint8) * np.uint8(255)).view(np.uint64)
        feature, length = np.zeros((2, 1 << _SLOT_BITS), int)
        return cls(~np.zeros((1 << _SLOT_BITS, words), np.uint64), feature, length, masks)

    def find(self, data: Array, at: Indices, end: Indices) -> tuple[Indices, Indices, Indices]:
        """For the features that lie here: which each is, where its values begin, and those that are not known."""
        words, slots = self._hashed(data, at, end)
        differs = words != self.words.take(slots, axis=0)
        unknown = np.zeros(len(at), bool)
        unknown[differs.ravel().nonzero()[0] // words.shape[1]] = True
        return self.feature.take(slots), at + self.length.take(slots), unknown.nonzero()[0]

    def with_more(self, data: Array, at: Indices, end: Indices, feature: Indices, first: Indices) -> "Heads":
        """This table with the heads of these features, whose values begin at `first`."""
        covered = _covered(data, at, end)
        new = np.flatnonzero(
            (end - at <= _SHORT_FEATURE_BYTES) & (first - at <= covered) & (covered <= PADDING_BYTES)
        )
        if not len(new):
            return self
        if (width := ceil_div(int(covered[new].max()), 8)) > self.words.shape[1]:
            more = Heads.empty(width)
        else:
            more = Heads(self.words.copy(), self.feature.copy(), self.length.copy(), self.masks)
        words, slots = more._hashed(data, at[new], end[new])
        slots, one = np.unique(slots, return_index=True)
        more.words[slots], more.feature[slots] = words[one], feature[new[one]]
        more.length[slots] = (first - at)[new[one]]
        return more

    def _hashed(self, data: Array, at: Indices, end: Indices) -> tuple[Array, Indices]:
        width = self.words.shape[1]
        words = at_every_byte(data, f"V{8 * width}")[at].view(np.uint64).reshape(-1, width)
        words &= self.masks.take(_covered(data, at, end), axis=0, mode="clip")
        slots = words[:, 0] * _FACTORS[0]
        for column in range(1, width):
            slots += words[:, column] * _FACTORS[column]
        slots >>= np.uint64(64 - _SLOT_BITS)
        return words, slots.view(np.int64)


def _covered(data: Array, at: Indices, end: Indices) -> Counts:
    """How many bytes of each feature are compared. An empty list has fewer than a whole head."""
    covered: Counts = np.add(data[_NAME_LENGTH_AT:].take(at), _AROUND_NAME_BYTES, dtype=np.int64)
    return np.minimum(covered, end - at, out=covered)
