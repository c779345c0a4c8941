"""Walks through the features of all records, and notes where the values of the wanted ones lie."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance.arrays import Array, Indices, groups
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices
from tfx_balance.records.values import ValueType
from tfx_balance.records.wire import values
from tfx_balance.records.wire.fields import FIRST, SECOND, IrregularError, body_of, most_steps, require
from tfx_balance.records.wire.heads import Heads

_STRINGS, _FLOATS, _INTEGERS = 0x0A, 0x12, 0x1A
_TAGS: dict[ValueType | None, int] = {"string": _STRINGS, "float32": _FLOATS, "int64": _INTEGERS, None: -1}

# The arrays for this many features stay in the processor's cache.
_FEATURES_AT_ONCE = 1 << 14


class Parser:
    """Reads the features with these names and types. Several threads may use it at once.

    With `whole`, a record is irregular if it holds anything else, or is not well formed throughout. A feature
    whose type is None must then hold no list at all, not even an empty one.
    """

    def __init__(
        self,
        types: Mapping[str, ValueType | None],
        whole: bool = False,
        copy_strings: Callable[[Slices], Any] = Slices.to_objects,
    ) -> None:
        self._whole, self._names = whole, sorted(types, key=lambda name: _TAGS[types[name]])
        self._keys = pa.array([name.encode() for name in self._names], pa.large_binary())
        # One more row of every table takes the features that nobody asked for.
        self._tags = np.array([*(_TAGS[types[name]] for name in self._names), 0])
        self._heads = Heads.empty()
        self._readers: dict[int, Callable[[Slices], Lists]] = {
            _STRINGS: functools.partial(values.strings, copy=copy_strings),
            _FLOATS: values.floats,
            _INTEGERS: values.integers,
            _TAGS[None]: values.floats,
        }

    def parse(self, records: Slices) -> dict[str, Lists]:
        """The records' buffer must be padded, as `Slices.padded` does."""
        try:
            return dict(self._read(records.data, *self._find(records)))
        except IndexError:
            raise IrregularError from None

    def _read(self, data: Array, begin: Indices, end: Indices) -> Iterator[tuple[str, Lists]]:
        """Features of one type are read together, but the short ones apart, since most hold a single value."""
        is_long = (end - begin).max(axis=1) > values.LONGEST_INTEGER
        for kind, members in groups((2 * self._tags + is_long)[:-1]):
            low, high = members[0], members[-1] + 1
            rows = slice(low, high) if high - low == len(members) else members
            found = self._readers[kind // 2](Slices(data, begin[rows].ravel(), end[rows].ravel()))
            counts = found.counts.reshape(len(members), -1)
            edges = [0, *counts.sum(axis=1).cumsum().tolist()]
            for i, feature in enumerate(members.tolist()):
                yield self._names[feature], Lists(found.values[edges[i] : edges[i + 1]], counts[i])

    def _find(self, records: Slices) -> tuple[Indices, Indices]:
        """By feature and record, where the values begin and end."""
        data = records.data
        begin, end = np.zeros((2, len(self._tags) * len(records)), np.int64)
        for record, at, after in self._walk(records):
            feature, first, new = self._heads.find(data, at, after)
            if len(new):
                feature[new], first[new] = found = self._take_apart(data, at[new], after[new])
                self._heads = self._heads.with_more(data, at[new], after[new], *found)
            place = feature * len(records) + record
            begin[place], end[place] = first, after
        return begin.reshape(-1, len(records)), end.reshape(-1, len(records))

    def _walk(self, records: Slices) -> Iterator[list[Indices]]:
        """Many features at a time: the record of each, and where it begins and ends."""
        data = records.data
        at, stop = body_of(data, records.begin)
        require(data.take(records.begin) == FIRST)
        if len(longer := (stop != records.end).nonzero()[0]):
            ends_there = body_of(data, stop[longer])[1] == records.end[longer]
            require((data[stop[longer]] == SECOND) & ends_there & (not self._whole))
        steps: list[tuple[Indices, Indices, Indices]] = []
        record, waiting = np.arange(len(records)), 0
        for _ in range(most_steps(records)):
            if not (going := at < stop).all():
                require(at <= stop)
                record, at, stop = record[going], at[going], stop[going]
            if waiting >= _FEATURES_AT_ONCE or (waiting and not len(at)):
                yield list(map(np.concatenate, zip(*steps, strict=True)))
                steps, waiting = [], 0
            if not len(at):
                return
            steps.append((record, at, at := body_of(data, at)[1]))
            waiting += len(at)
        raise IrregularError

    def _take_apart(self, data: Array, at: Indices, end: Indices) -> tuple[Indices, Indices]:
        """Which feature lies at each of these places, and where its values begin."""
        body = body_of(data, at)[0]
        name, name_end = body_of(data, body)
        value, value_end = body_of(data, name_end)
        require((data[at] == FIRST) & (data[body] == FIRST) & (data[name_end] == SECOND) & (value_end == end))
        found = pc.index_in(Slices(data, name, name_end).to_arrow(), value_set=self._keys)
        if self._whole and found.null_count:
            raise IrregularError
        feature = found.fill_null(len(self._names)).to_numpy()

        tag, (first, list_end) = data[value], body_of(data, value)
        require((list_end == end) | (value == end))
        first = np.minimum(first, end)
        wanted = (first < end) & (feature < len(self._names))
        require((tag == self._tags[feature]) | ~(value < end if self._whole else wanted))
        if len(numeric := (wanted & (tag != _STRINGS)).nonzero()[0]):
            require(data[first[numeric]] == FIRST)
            first[numeric], packed_end = body_of(data, first[numeric])
            require(packed_end == end[numeric])
        return feature, first
