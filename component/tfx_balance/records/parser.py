"""Finds the features in serialised tf.Examples and SequenceExamples, in all records at once.

Parsing takes most of a reader's time, and protobuf libraries build every message. This only follows lengths, and
says where the values lie. Each field is a tag, a length n and a body:

    0A n (                                       the features, or a SequenceExample's context, in any order
        0A n ( 0A n "age"                        one entry: the feature's name,
               12 n ( 1A n ( 0A n 27 ) ) )       and an Int64List (1A), whose values are packed in one field
        ... )
    12 n (                                       a SequenceExample's feature lists
        0A n ( 0A n "words"
               12 n ( 0A n ( 1A n ( ... ) )      one feature for each step
                      ... ) ) )

Both outer fields may come several times. Any other layout raises `wire.IrregularError`.
"""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, Counts, Indices, Mask, ceil_div, owners
from tfx_balance.records import wire
from tfx_balance.records.slices import PADDING_BYTES, Slices, at_every_byte
from tfx_balance.records.values import ValueType, check_feature_count
from tfx_balance.records.wire import FIRST, SECOND, THIRD, body_of, require

_TYPE_OF_TAG: dict[int, ValueType] = {FIRST: "string", SECOND: "float32", THIRD: "int64"}
_TAG_OF_TYPE = {value_type: tag for tag, value_type in _TYPE_OF_TAG.items()}

# The arrays for this many entries stay in the processor's cache.
_ENTRIES_AT_ONCE = 1 << 14


class WrongTypeError(wire.IrregularError):
    """A feature has another type than was asked for, or than it had before."""

    def __init__(self, name: bytes, expected: ValueType, found: ValueType) -> None:
        super().__init__()
        self.name, self.expected, self.found = name.decode(errors="replace"), expected, found


@dataclasses.dataclass(frozen=True)
class FeatureEntries:
    """One entry for each feature that a record has, in the order of the records.

    Attributes:
        record, feature: By entry, the numbers of its record and of its name.
        steps: By entry, if they are feature lists, the number of its steps.
        values: By entry, or by step of a feature list, the bytes of the values.
        has_kind: In the same way, whether the feature holds a list at all, be it an empty one.
    """

    record: Indices
    feature: Indices
    steps: Counts | None
    values: Slices
    has_kind: Mask


class ExampleParser:
    """Finds either the features or the feature lists of records. Only one thread at a time may use it.

    Args:
        types: The names to look for, which are numbered in this order. All other names share the next number.
            With None, names are numbered as they are met, and each must keep to one type.
    """

    def __init__(self, types: Mapping[str, ValueType] | None) -> None:
        self._takes_all = types is None
        self.numbers = {name.encode(): number for number, name in enumerate(types or {})}
        # By feature, the tag of its lists, or 0 while that is unknown.
        self._tags = np.array([*(_TAG_OF_TYPE[each] for each in (types or {}).values()), 0], np.uint8)
        self._prefixes = _PrefixCache()

    def types(self) -> list[ValueType | None]:
        """By feature. None if it has had no kind so far."""
        return [_TYPE_OF_TAG.get(tag) for tag in self._tags[: len(self.numbers)].tolist()]

    def features(self, records: Slices) -> FeatureEntries:
        """The records' buffer must be padded, as `Slices.padded` does."""
        record, entries = _entries(records, FIRST)
        feature, has_kind = np.empty(len(entries), np.int32), np.empty(len(entries), bool)
        # The first lookups are few, since they may find the cache empty.
        edges = [0, *range(min(_ENTRIES_AT_ONCE // 16, len(entries)), len(entries), _ENTRIES_AT_ONCE)]
        for low, high in zip(edges, [*edges[1:], len(entries)], strict=True):
            some = entries.take(slice(low, high))
            numbers, first, kinds, unknown = self._prefixes.find(some)
            if len(unknown):
                new = some.take(unknown)
                numbers[unknown], bodies = self._named(new)
                first[unknown], kinds[unknown] = self._lists(numbers[unknown], bodies)
                self._prefixes.add(new, numbers[unknown], first[unknown], kinds[unknown], len(self.numbers))
            # From here on, these entries begin at their values.
            feature[low:high], some.begin[:], has_kind[low:high] = numbers, first, kinds
        return FeatureEntries(record, feature, None, entries, has_kind)

    def feature_lists(self, records: Slices) -> FeatureEntries:
        record, entries = _entries(records, SECOND)
        feature, bodies = self._named(entries)
        steps, each = wire.repeated(bodies)
        first, has_kind = self._lists(feature.repeat(steps), each)
        return FeatureEntries(record, feature, steps, Slices(records.data, first, each.end), has_kind)

    def _named(self, entries: Slices) -> tuple[Indices, Slices]:
        """The number of each entry's name, and the body of its value."""
        data, key = entries.data, body_of(entries.data, entries.begin)[0]
        name, name_end = body_of(data, key)
        value, value_end = body_of(data, name_end)
        require(value_end == entries.end)
        require((data[entries.begin] == FIRST) & (data[key] == FIRST) & (data[name_end] == SECOND))
        names = Slices(data, name, name_end).to_arrow().dictionary_encode()
        distinct, numbers = names.dictionary.to_numpy(zero_copy_only=False), self.numbers
        if self._takes_all:
            found = [numbers.setdefault(each, len(numbers)) for each in distinct]
            check_feature_count(len(numbers))
            self._tags = np.append(self._tags, np.zeros(len(numbers) + 1 - len(self._tags), np.uint8))
        else:
            found = [numbers.get(each, len(numbers)) for each in distinct]
        return np.array(found, np.int64).take(names.indices.to_numpy()), Slices(data, value, value_end)

    def _lists(self, feature: Indices, bodies: Slices) -> tuple[Indices, Mask]:
        """Where the values of each tf.train.Feature begin, and whether it has a kind."""
        data, first, has_kind = bodies.data, bodies.end.copy(), bodies.begin < bodies.end
        some = (has_kind & (feature < len(self.numbers))).nonzero()[0]
        feature, at, end = feature[some], bodies.begin[some], bodies.end[some]
        tag, (begin, list_end) = data[at], body_of(data, at)
        require((list_end == end) & ((tag == FIRST) | (tag == SECOND) | (tag == THIRD)))

        untyped = self._tags[feature] == 0
        self._tags[feature[untyped]] = tag[untyped]
        for i in ((tag != self._tags[feature]) & (self._takes_all | (begin < end))).nonzero()[0]:
            expected, found = _TYPE_OF_TAG[self._tags[feature[i]]], _TYPE_OF_TAG[tag[i]]
            raise WrongTypeError(list(self.numbers)[feature[i]], expected, found)

        numeric = ((begin < end) & (tag != FIRST)).nonzero()[0]
        require(data[begin[numeric]] == FIRST)
        begin[numeric], packed_end = body_of(data, begin[numeric])
        require(packed_end == end[numeric])
        first[some] = begin
        return first, has_kind


def _entries(records: Slices, tag: int) -> tuple[Indices, Slices]:
    """The entries in the records' outer fields with this tag, and the record of each."""
    counts, fields = wire.fields_of(records)
    tags = records.data.take(fields.begin)
    require((tags == FIRST) | (tags == SECOND))
    own = (tags == tag).nonzero()[0]
    sizes, entries = wire.fields_of(Slices(records.data, *body_of(records.data, fields.begin.take(own))))
    return owners(counts).take(own).repeat(sizes), entries


# In an entry of up to this many bytes, each length takes one. Its prefix is then its name and at most 10 bytes.
_SHORT_ENTRY_BYTES = 129
_NAME_LENGTH_AT = 3
_AROUND_NAME_BYTES = 10

# With this many buckets for each name, few prefixes push each other out.
_BUCKETS_BY_NAME = 32
_LEAST_BUCKETS = 1 << 14
_MOST_BUCKETS = 1 << 18
_HASH_FACTORS = randomness.derive(0, np.arange(PADDING_BYTES // 8)) | np.uint64(1)


class _PrefixCache:
    """An entry's prefix is its bytes up to its values. Few different ones occur, so each is taken apart only once.

    This is a hash table of short entries' prefixes, as 64-bit words, in which a new one pushes out an old one.
    """

    def __init__(self) -> None:
        self._clear(1, 2)

    def _clear(self, words: int, buckets: int) -> None:
        # No entry begins with two zeros and goes on with a one, so this matches none.
        self._words = np.full((buckets, words), 1 << 16, np.uint64)
        self._feature, self._length = np.zeros(buckets, np.int32), np.zeros(buckets, np.int64)
        self._has_kind = np.zeros(buckets, bool)

    def find(self, entries: Slices) -> tuple[Indices, Indices, Mask, Indices]:
        """Each entry's feature, where its values begin, and whether it has a kind. Then the unknown entries."""
        words, buckets = self._hashed(entries)
        differs = words != self._words.take(buckets, axis=0)
        unknown = functools.reduce(np.logical_or, differs.T).nonzero()[0] if differs.any() else buckets[:0]
        first = entries.begin + self._length.take(buckets)
        return self._feature.take(buckets), first, self._has_kind.take(buckets), unknown

    def add(self, entries: Slices, feature: Indices, first: Indices, has_kind: Mask, names: int) -> None:
        compared, length = _compared_bytes(entries), first - entries.begin
        is_short = (entries.end - entries.begin <= _SHORT_ENTRY_BYTES) & (compared <= PADDING_BYTES)
        # All of a prefix must be compared, unless nobody asked for the feature, whose number is then `names`.
        new = (is_short & ((length <= compared) | (feature == names))).nonzero()[0]
        if not len(new):
            return
        size = 1 << (min(max(names * _BUCKETS_BY_NAME, _LEAST_BUCKETS), _MOST_BUCKETS) - 1).bit_length()
        width = max(ceil_div(int(compared[new].max()), 8), self._words.shape[1])
        if (size, width) != self._words.shape:
            self._clear(width, size)
        words, buckets = self._hashed(entries.take(new))
        # Where several want one bucket, the last is written, alike in all four arrays.
        self._words[buckets], self._feature[buckets] = words, feature[new]
        self._length[buckets], self._has_kind[buckets] = length[new], has_kind[new]

    def _hashed(self, entries: Slices) -> tuple[Array, Indices]:
        size, width = self._words.shape
        words = at_every_byte(entries.data, f"V{8 * width}")[entries.begin].view(np.uint64).reshape(-1, width)
        words &= _masks(width).take(_compared_bytes(entries), axis=0, mode="clip")
        buckets = words[:, 0] * _HASH_FACTORS[0]
        for column in range(1, width):
            buckets += words[:, column] * _HASH_FACTORS[column]
        buckets >>= np.uint64(65 - size.bit_length())
        return words, buckets.view(np.int64)


def _compared_bytes(entries: Slices) -> Counts:
    """Those of a whole prefix, or fewer where the list is empty."""
    name_bytes = entries.data[_NAME_LENGTH_AT:].take(entries.begin)
    compared: Counts = np.add(name_bytes, _AROUND_NAME_BYTES, dtype=np.int64)
    return np.minimum(compared, entries.end - entries.begin, out=compared)


@functools.cache
def _masks(words: int) -> Array:
    """Row n keeps the first n bytes of a row of words."""
    return (np.tri(8 * words + 1, 8 * words, -1, np.uint8) * np.uint8(255)).view(np.uint64)
