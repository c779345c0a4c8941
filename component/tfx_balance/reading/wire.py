"""Finds features in serialised tf.Examples, in all records at once.

Parsing takes most of a reader's time, and protobuf libraries build every message. This only follows lengths,
one feature of every record in each step, and then copies out the values. It knows the one layout that
protobuf's own writers give, and leaves everything else to `decoding`. Each field is a tag, a length and a body:

    0A n (                                       the features
        0A n ( 0A n "age"                        one feature: its name,
               12 n ( 1A n ( 0A n 27 ) ) )       and an Int64List (1A), whose values are packed in one field
        ... )
    12 n ( ... )                                 in a SequenceExample, the feature lists
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance.arrays import Array, Counts, Indices, Mask, starts
from tfx_balance.artifact.features import ValueType
from tfx_balance.artifact.slices import Slices, at_every_byte
from tfx_balance.reading.lists import Lists

_FIRST, _SECOND = 0x0A, 0x12
_LIST_TAGS: dict[ValueType, int] = {"string": 0x0A, "float32": 0x12, "int64": 0x1A}

# A step over all records costs about as much as a library takes for this many bytes.
_BYTES_A_STEP = 2000
_FREE_STEPS = 256


class IrregularError(Exception):
    """Some record has another layout, a wrong type, or too many strings for this way to be quick."""


@dataclasses.dataclass(frozen=True)
class _Head:
    """The bytes of a feature up to its values. Where they are alike, so is all that follows from them."""

    text: bytes
    feature: int
    value_bytes: int


class Parser:
    """Reads the features with these names and types. Several threads may use it at once.

    With `whole`, a record is irregular if it holds anything else, or is not well formed throughout.
    """

    def __init__(self, types: Mapping[str, ValueType], whole: bool = False) -> None:
        self._whole = whole
        self._names = sorted(types, key=types.__getitem__)
        self._types = [types[name] for name in self._names]
        self._keys = pa.array([name.encode() for name in self._names], pa.large_binary())
        # One more row of every table takes the features that nobody asked for.
        self._tags = np.array([*(_LIST_TAGS[each] for each in self._types), 0])
        self._heads: dict[int, _Head] = {}

    def parse(self, records: Slices) -> dict[str, Lists]:
        try:
            begin, end = self._find(records)
        except IndexError:
            raise IrregularError from None
        parsed = {}
        for value_type, read in (("float32", _floats), ("int64", _integers), ("string", _strings)):
            if chosen := [i for i, each in enumerate(self._types) if each == value_type]:
                rows = slice(chosen[0], chosen[-1] + 1)
                values = Slices(records.data, begin[rows].ravel(), end[rows].ravel())
                if self._whole:
                    _require(_well_formed(values, value_type))
                found = read(values)
                counts = found.counts.reshape(len(chosen), len(records))
                edges = [0, *counts.sum(axis=1).cumsum().tolist()]
                for i, name in enumerate(self._names[rows]):
                    parsed[name] = Lists(found.values[edges[i] : edges[i + 1]], counts[i])
        return parsed

    def _find(self, records: Slices) -> tuple[Indices, Indices]:
        """By feature and record, where the values begin and end."""
        data = records.data
        tag, at, stop = _field(data, records.begin)
        _require(tag == _FIRST)
        if len(longer := np.flatnonzero(stop != records.end)):
            tag, _, last = _field(data, stop[longer])
            _require((tag == _SECOND) & (last == records.end[longer]) & (not self._whole))
        begin, end = np.zeros((2, len(self._tags), len(records)), np.int64)
        active: Indices | slice = slice(None)
        for step in range(_most_steps(records)):
            if not (going := at < stop).all():
                _require(at <= stop)
                active, at, stop = np.arange(len(records))[active][going], at[going], stop[going]
            if not len(at):
                return begin, end
            head = self._heads.get(step)
            if head and _all_have(data, at, head.text):
                begin[head.feature, active] = at = at + len(head.text)
                end[head.feature, active] = at = at + head.value_bytes
            else:
                feature, first, after = self._features_at(data, at)
                self._heads[step] = _Head(data[at[0] : first[0]].tobytes(), feature[0], after[0] - first[0])
                place = feature, np.arange(len(records))[active]
                begin[place], end[place], at = first, after, after
        raise IrregularError

    def _features_at(self, data: Array, at: Indices) -> tuple[Indices, Indices, Indices]:
        """Which feature lies at each of these places, and where its values begin and end."""
        tag, body, end = _field(data, at)
        name_tag, name, name_end = _field(data, body)
        value_tag, value, value_end = _field(data, name_end)
        _require((tag == _FIRST) & (name_tag == _FIRST) & (value_tag == _SECOND) & (value_end == end))
        found = pc.index_in(Slices(data, name, name_end).to_arrow(), value_set=self._keys)
        if self._whole and found.null_count:
            raise IrregularError
        feature = found.fill_null(len(self._names)).to_numpy()

        list_tag, first, list_end = _field(data, value)
        _require((list_end == end) | (value == end))
        first = np.minimum(first, end)
        wanted = (first < end) & (feature < len(self._names))
        _require((list_tag == self._tags[feature]) | ~(value < end if self._whole else wanted))
        numeric = np.flatnonzero(wanted & (list_tag != _LIST_TAGS["string"]))
        packed_tag, first[numeric], packed_end = _field(data, first[numeric])
        _require((packed_tag == _FIRST) & (packed_end == end[numeric]))
        return feature, first, end


def _require(holds: Mask) -> None:
    if not holds.all():
        raise IrregularError


def _well_formed(values: Slices, value_type: str) -> Mask:
    """Whether each list of numbers ends with a whole one. Strings are checked as they are read."""
    if value_type == "int64":
        return np.asarray((values.data[values.end - 1] < 128) | (values.begin == values.end))
    return np.asarray(((values.end - values.begin) & 3 == 0) | (value_type == "string"))


def _most_steps(slices: Slices) -> int:
    return _FREE_STEPS + len(slices.data) // _BYTES_A_STEP


def _all_have(data: Array, at: Indices, text: bytes) -> bool:
    if at.max() + len(text) > len(data):
        return False
    return at_every_byte(data, f"V{len(text)}")[at].tobytes() == text * len(at)


def _field(data: Array, at: Indices) -> tuple[Array, Indices, Indices]:
    """The tag of the field at each of these places, and where its body begins and ends."""
    tag, length, body = data[at], data[at + 1].astype(np.int64), at + 2
    # A length has 7 bits in each byte, the lowest first. The eighth says that another byte follows.
    going = np.flatnonzero(length > 127)
    length &= 127
    for shift in (7, 14, 21, 28):
        if not len(going):
            break
        byte = data[body[going]].astype(np.int64)
        length[going] |= (byte & 127) << shift
        body[going] += 1
        going = going[byte > 127]
    return tag, body, body + length


def _floats(packed: Slices) -> Lists:
    return Lists(packed.joined().view("<f4"), (packed.end - packed.begin) >> 2)


def _integers(packed: Slices) -> Lists:
    """Integers are written as lengths are, so each ends at a byte below 128."""
    data, lengths = packed.joined(), packed.end - packed.begin
    last = np.flatnonzero(data < 128)
    if len(last) == len(data):
        return Lists(data.astype(np.int64), lengths)
    counts: Counts = np.diff(np.searchsorted(last, lengths.cumsum()), prepend=0)
    # Three bytes are read for all, without asking how many there are. Before the first value, an index
    # wraps round to the very last byte, which is below 128.
    values, going = data[last].astype(np.uint32), np.ones(len(last), bool)
    for _ in range(2):
        last -= 1
        byte = data[last]
        going &= byte > 127
        values <<= going.view(np.uint8) * np.uint8(7)
        values |= byte & going.view(np.uint8) * np.uint8(127)
    whole, longer = values.astype(np.int64), np.flatnonzero(going)
    at = last[longer] - 1
    while len(longer):
        going = data[at] > 127
        longer, at = longer[going], at[going]
        whole[longer] = whole[longer] << 7 | data[at] & 127
        at -= 1
    return Lists(whole, counts)


def _strings(lists: Slices) -> Lists:
    """Each string is a field of its own, so step n finds string n of every list that has one."""
    counts = np.zeros(len(lists), np.int64)
    owner = np.flatnonzero(lists.begin < lists.end)
    at, steps = lists.begin[owner], []
    while len(owner):
        tag, body, end = _field(lists.data, at)
        _require((tag == _FIRST) & (end <= lists.end[owner]))
        steps.append((owner, body, end))
        if len(steps) > _most_steps(lists):
            raise IrregularError
        counts[owner] += 1
        going = end < lists.end[owner]
        owner, at = owner[going], end[going]
    first, (begins, ends) = starts(counts), np.empty((2, counts.sum()), np.int64)
    for n, (owner, body, end) in enumerate(steps):
        begins[first[owner] + n], ends[first[owner] + n] = body, end
    return Lists(Slices(lists.data, begins, ends).to_objects(), counts)
