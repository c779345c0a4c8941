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

Both outer fields may come several times. Numbers are packed end to end in one body, and each string is a field of
its own. Any other layout that protobuf allows raises `IrregularError`.
"""

import array
import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from tfx_balance import randomness
from tfx_balance.arrays import Array, Counts, Indices, Mask, ceil_div, owners, starts
from tfx_balance.records.slices import PADDING_BYTES, Lists, Slices, at_every_byte
from tfx_balance.records.values import ValueType, check_feature_count

# The tags of a message's fields 1, 2 and 3.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A

_LONGEST_LENGTH = 5
_LONGEST_INTEGER = 10

# With fewer messages than this, a loop in Python is quicker than NumPy.
_FEW_MESSAGES = 16

# The arrays for the integers in this many bytes stay in the processor's cache.
_BYTES_AT_ONCE = 1 << 17

_TYPE_OF_TAG: dict[int, ValueType] = {_FIRST: "string", _SECOND: "float32", _THIRD: "int64"}
_TAG_OF_TYPE = {value_type: tag for tag, value_type in _TYPE_OF_TAG.items()}

# The arrays for this many entries stay in the processor's cache.
_ENTRIES_AT_ONCE = 1 << 14

# In an entry of up to this many bytes, each length takes one. Its prefix is then its name and at most 10 bytes.
_SHORT_ENTRY_BYTES = 129
_NAME_LENGTH_AT = 3
_AROUND_NAME_BYTES = 10

# Up to this many, the entry's own length takes two, and so may the three lengths after its name.
_CACHED_ENTRY_BYTES = (1 << 14) + 2

# With this many buckets for each name, few prefixes push each other out.
_BUCKETS_BY_NAME = 32
_LEAST_BUCKETS = 1 << 14
_MOST_BUCKETS = 1 << 18
_HASH_FACTORS = randomness.derive(0, np.arange(PADDING_BYTES // 8)) | np.uint64(1)


class IrregularError(Exception):
    """Some message is malformed, or is not laid out as protobuf's own writers do it."""


def require(holds: Mask) -> None:
    if np.count_nonzero(holds) < len(holds):
        raise IrregularError


def _body_of(data: Array, at: Indices) -> tuple[Indices, Indices]:
    """Where the body of the field at each of these offsets begins and ends."""
    byte, body = data[1:].take(at, mode="clip"), at + 2
    # This asks whether all bytes are below 128, and takes a tenth of the time of NumPy's `max`.
    if byte.tobytes().isascii():
        return body, body + byte
    # A length has 7 bits in each byte, the lowest first. The eighth says that another byte follows.
    length, going = (byte & 127).astype(np.int64), byte >> 7
    for shift in range(7, 7 * _LONGEST_LENGTH, 7):
        byte = data.take(body, mode="clip") * going
        length |= (byte & 127).astype(np.int64) << shift
        body += going
        if not np.count_nonzero(going := byte >> 7):
            return body, body + length
    raise IrregularError


def _fields_of(messages: Slices) -> tuple[Counts, Slices]:
    """How many fields each message has, and all those fields in order, each from its tag on.

    Only a field's length says where the next begins, so step n finds field n of every message that has one.
    """
    data, counts = messages.data, np.zeros(len(messages), np.int64)
    owner = (messages.begin < messages.end).nonzero()[0]
    at, stop = messages.begin.take(owner), messages.end.take(owner)
    # Each entry has some messages, a number n, and where their fields n, n + 1, ... begin.
    found: list[tuple[Indices, int, Array]] = []
    depth = 0
    while len(owner) >= _FEW_MESSAGES:
        steps = [at]
        while np.count_nonzero(going := (at := _body_of(data, at)[1]) < stop) == len(at):
            steps.append(at)
        require(at <= stop)
        found.append((owner, depth, np.array(steps)))
        counts[owner] = depth = depth + len(steps)
        owner, at, stop = owner[going], at[going], stop[going]
    for one, first, last in zip(owner.tolist(), at.tolist(), stop.tolist(), strict=True):
        rest = _fields_of_one(data.data, first, last)
        found.append((np.array([one]), depth, rest[:, None]))
        counts[one] = depth + len(rest)

    first_field = starts(counts)
    if len(found) == 1:
        begin = found[0][2].T.ravel()
    else:
        begin = np.empty(counts.sum(), np.int64)
        for owner, depth, offsets in found:
            begin[first_field.take(owner) + np.arange(depth, depth + len(offsets))[:, None]] = offsets
    end, filled = np.empty_like(begin), counts.nonzero()[0]
    end[:-1] = begin[1:]
    end[(first_field + counts - 1).take(filled)] = messages.end.take(filled)
    return counts, Slices(data, begin, end)


def _fields_of_one(data: memoryview, at: int, stop: int) -> Indices:
    found = array.array("q")
    while at < stop:
        found.append(at)
        length = byte = data[at + 1]
        at, shift = at + 2, 7
        while byte > 127:
            if shift == 7 * _LONGEST_LENGTH:
                raise IrregularError
            byte = data[at]
            # The subtraction takes away the bit that said that this byte follows.
            length += (byte - 1) << shift
            at, shift = at + 1, shift + 7
        at += length
    if at > stop:
        raise IrregularError
    return np.frombuffer(found, np.int64)


def repeated(messages: Slices) -> tuple[Counts, Slices]:
    """For messages that hold only a repeated field 1: how many values each has, and their bodies."""
    data, counts, at = messages.data, np.ones(len(messages), np.int64), messages.begin
    begin, end = _body_of(data, at) if (at < messages.end).all() else (at, at - 1)
    if not np.array_equal(end, messages.end):
        counts, fields = _fields_of(messages)
        at = fields.begin
        begin, end = _body_of(data, at)
    require(data.take(at) == _FIRST)
    return counts, Slices(data, begin, end)


def floats(packed: Slices) -> Lists:
    lengths = packed.end - packed.begin
    if np.bitwise_or.reduce(lengths) & 3:
        raise IrregularError
    return Lists(packed.joined().view("<f4"), lengths >> 2)


def integers(packed: Slices) -> Lists:
    """Integers are written as lengths are, so each ends at a byte below 128."""
    lengths = packed.end - packed.begin
    filled = slice(None) if lengths.all() else lengths.nonzero()[0]
    require(packed.data.take(packed.end[filled] - 1) < 128)
    if lengths.max(initial=0) <= _LONGEST_INTEGER:
        values, sizes = _integers_at(packed.data, packed.begin[filled])
        if (sizes == lengths[filled]).all():
            return Lists(values, np.minimum(lengths, 1))

    # A zero in front makes every integer begin after a byte below 128.
    data = np.concatenate([np.zeros(1, np.uint8), packed.joined(), np.zeros(3, np.uint8)])
    opens, ends = data[:-4] < 128, lengths.cumsum()
    values, before, done = np.empty(np.count_nonzero(opens), np.int64), np.zeros(len(ends) + 1, np.int64), 0
    for low in range(0, len(opens), _BYTES_AT_ONCE):
        at = opens[low : low + _BYTES_AT_ONCE].nonzero()[0]
        values[done : done + len(at)] = _integers_at(
            data[low + 1 : low + _BYTES_AT_ONCE + 2 * _LONGEST_INTEGER], at, False
        )[0]
        first, stop = ends.searchsorted([low, low + _BYTES_AT_ONCE], "right")
        before[first + 1 : stop + 1] = done + at.searchsorted(ends[first:stop] - low)
        done += len(at)
    return Lists(values, before[1:] - before[:-1])


def _integers_at(data: Array, at: Indices, sized: bool = True, words: int = 3) -> tuple[Array, Counts]:
    """The integer that begins at each place, and perhaps its bytes. They are read four at a time."""
    words_at = at_every_byte(data, "<u4")
    # `take` first copies the whole view, which pays where most of it is wanted.
    word = words_at.take(at) if len(data) < 4 * len(at) else words_at[at]
    ends = ~word & 0x80808080
    own = ends ^ (ends - 1)
    word &= own
    word = word & 0x007F007F | (word & 0x7F007F00) >> 1
    values = (word & 0x3FFF | (word & 0x3FFF0000) >> 2).astype(np.int64)
    sizes = (own & 0x01010101) * 0x01010101 >> 24 if sized else own
    if not ends.all():
        if words == 1:
            raise IrregularError
        longer = (ends == 0).nonzero()[0]
        high, more = _integers_at(data, at[longer] + 4, True, words - 1)
        require(more <= _LONGEST_INTEGER - 4)
        values[longer] |= high << 28
        sizes[longer] += more
    return values, sizes


class WrongTypeError(IrregularError):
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
        record, entries = _entries(records, _FIRST)
        feature, has_kind = np.empty(len(entries), np.int32), np.empty(len(entries), bool)
        # Few lookups are enough to fill an empty cache.
        edges = [
            0,
            *range(
                _ENTRIES_AT_ONCE // (16 if self._prefixes.is_empty else 1), len(entries), _ENTRIES_AT_ONCE
            ),
        ]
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
        record, entries = _entries(records, _SECOND)
        feature, bodies = self._named(entries)
        steps, each = repeated(bodies)
        first, has_kind = self._lists(feature.repeat(steps), each)
        return FeatureEntries(record, feature, steps, Slices(records.data, first, each.end), has_kind)

    def _named(self, entries: Slices) -> tuple[Indices, Slices]:
        """The number of each entry's name, and the body of its value."""
        data, key = entries.data, _body_of(entries.data, entries.begin)[0]
        name, name_end = _body_of(data, key)
        value, value_end = _body_of(data, name_end)
        require(value_end == entries.end)
        require((data[entries.begin] == _FIRST) & (data[key] == _FIRST) & (data[name_end] == _SECOND))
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
        tag, (begin, list_end) = data[at], _body_of(data, at)
        require((list_end == end) & ((tag == _FIRST) | (tag == _SECOND) | (tag == _THIRD)))

        untyped = self._tags[feature] == 0
        self._tags[feature[untyped]] = tag[untyped]
        for i in ((tag != self._tags[feature]) & (self._takes_all | (begin < end))).nonzero()[0]:
            expected, found = _TYPE_OF_TAG[self._tags[feature[i]]], _TYPE_OF_TAG[tag[i]]
            raise WrongTypeError(list(self.numbers)[feature[i]], expected, found)

        numeric = ((begin < end) & (tag != _FIRST)).nonzero()[0]
        require(data[begin[numeric]] == _FIRST)
        begin[numeric], packed_end = _body_of(data, begin[numeric])
        require(packed_end == end[numeric])
        first[some] = begin
        return first, has_kind


def _entries(records: Slices, tag: int) -> tuple[Indices, Slices]:
    """The entries in the records' outer fields with this tag, and the record of each."""
    counts, fields = _fields_of(records)
    tags = records.data.take(fields.begin)
    require((tags == _FIRST) | (tags == _SECOND))
    own = (tags == tag).nonzero()[0]
    sizes, entries = _fields_of(Slices(records.data, *_body_of(records.data, fields.begin.take(own))))
    return owners(counts).take(own).repeat(sizes), entries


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

    @property
    def is_empty(self) -> bool:
        return len(self._words) < _LEAST_BUCKETS

    def find(self, entries: Slices) -> tuple[Indices, Indices, Mask, Indices]:
        """Each entry's feature, where its values begin, and whether it has a kind. Then the unknown entries."""
        words, buckets = self._hashed(entries)
        differs = words != self._words.take(buckets, axis=0)
        unknown = functools.reduce(np.logical_or, differs.T).nonzero()[0] if differs.any() else buckets[:0]
        first = entries.begin + self._length.take(buckets)
        return self._feature.take(buckets), first, self._has_kind.take(buckets), unknown

    def add(self, entries: Slices, feature: Indices, first: Indices, has_kind: Mask, names: int) -> None:
        compared, length = _compared_bytes(entries), first - entries.begin
        is_short = (entries.end - entries.begin <= _CACHED_ENTRY_BYTES) & (compared <= PADDING_BYTES)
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
    sizes = entries.end - entries.begin
    is_long = sizes > _SHORT_ENTRY_BYTES if sizes.max(initial=0) > _SHORT_ENTRY_BYTES else np.False_
    name_bytes = entries.data[_NAME_LENGTH_AT:].take(entries.begin + is_long)
    compared: Counts = np.add(name_bytes, _AROUND_NAME_BYTES + 4 * is_long, dtype=np.int64)
    return np.minimum(compared, sizes, out=compared)


@functools.cache
def _masks(words: int) -> Array:
    """Row n keeps the first n bytes of a row of words."""
    return (np.tri(8 * words + 1, 8 * words, -1, np.uint8) * np.uint8(255)).view(np.uint64)
