"""What a reader takes from each record, and how much memory that needs."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.arrays import Array, Counts, owners, ranges, starts
from tfx_balance.artifact.features import Feature
from tfx_balance.artifact.manifest import Target
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_OUTPUTS
from tfx_balance.records.decoding import Decoder, SparseLists
from tfx_balance.records.slices import Lists, Slices
from tfx_balance.records.values import NUMPY_TYPES, ValueType
from tfx_balance.strata import Strata, positions_of_ones

# A column is known by its feature's name. This one holds the serialised record itself.
RECORD = None
Key = str | None

# In a batch. A string's own bytes come on top of what Python and a pointer take.
_VALUE_BYTES = {"int64": 8, "float32": 4, "string": 56}
# The least that a value takes in a record, and the least that a feature with a value does.
_STORED_VALUE_BYTES = {"int64": 1, "float32": 4, "string": 2}
_STORED_FEATURE_BYTES = 11
# What says where a list lies, or where the lists of a record do.
_BOUNDS_BYTES = 16
# What the decoder holds for each feature of a record.
_ENTRY_BYTES = 64


class Targets:
    """The y of a numeric or multi-label target, which comes from the record and not from its stratum.

    Attributes:
        stored_type: The type of the label feature.
        held: What the reader holds of a record: the number, or the list of the y of a record's labels.
        shape: Of one record's y, which is float32.
    """

    def __init__(self, strata: Strata, target: Target) -> None:
        self.key, self.stored_type, self._one_hot = strata.label_key, target.type, target.one_hot
        self.shape: tuple[int, ...] = ()
        self.held = Feature("dense", "float32")
        if strata.task == "multi_label":
            self.shape, self.held = (max(strata.y) + 1,), Feature("list", "int64", most=len(strata.y))
            if self.shape[0] > MAX_OUTPUTS:
                raise BalanceError(
                    f"The largest y is {max(strata.y):,}, and a multi-hot y stops at {MAX_OUTPUTS:,} outputs. "
                    "Give ClassBalancer classes=[...], so that y counts from 0."
                )
            self._y = np.array(strata.y, np.int64)
            if target.type == "string":
                self._labels = pa.array([*map(labels.to_bytes, strata.labels)], pa.large_binary())
            else:
                # `classes` may name a label that no integer spells, and that no record therefore has.
                spelt = (labels.WHOLE_NUMBER.fullmatch(str(label)) for label in strata.labels)
                self._labels = pa.array([match and int(match[0]) for match in spelt], pa.int64())

    def hold(self, label: Lists) -> Lists:
        if not self.shape:
            return Lists(label.values.astype(np.float32), label.counts)
        if self._one_hot:
            counts, positions = positions_of_ones(label.counts, label.values)
            label = Lists(positions, counts)
        values = label.values if self.stored_type == "string" else label.values.astype(np.int64)
        found = (
            pc.index_in(pa.array(values, self._labels.type), value_set=self._labels).fill_null(-1).to_numpy()
        )
        return label.keep(found >= 0, self._y[found])

    def multi_hot(self, held: Lists) -> Array:
        y = np.zeros((len(held.counts), *self.shape), np.float32)
        y[owners(held.counts), held.values] = 1
        return y


@dataclasses.dataclass(frozen=True)
class ColumnSet:
    """Features of one type and form. They are decoded, held and gathered together, so that a feature more costs little.

    Attributes:
        held_as: The type of the decoded values. The integers of lists take no more bytes than they need.
        cut_to: For some of the lists, how many of their first values are wanted.
    """

    type: ValueType
    features: dict[Key, Feature]
    held_as: Any
    cut_to: Mapping[Key, int] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def lengths(self) -> Counts:
        """For dense features, the number of values of each."""
        return np.array([math.prod(feature.shape) for feature in self.features.values()])

    def most_lists(self, record_bytes: Counts) -> Counts:
        """For lists, the most that are not empty in a record of this length."""
        return np.minimum(record_bytes // _STORED_FEATURE_BYTES + 1, len(self.features))

    def most_values(self, record_bytes: Counts) -> Counts:
        """For lists, the most values in a record of this length."""
        fitting = record_bytes // _STORED_VALUE_BYTES[self.type] + 1
        return fitting if self._most_values is None else np.minimum(fitting, self._most_values)

    @functools.cached_property
    def _most_values(self) -> int | None:
        most = [
            min((n for n in (feature.most, self.cut_to.get(name)) if n is not None), default=None)
            for name, feature in self.features.items()
        ]
        return None if None in most else sum(filter(None, most))

    def cut(self, found: SparseLists) -> SparseLists:
        """Lists are cut before they are held, since a batch would copy a long one each time that it is drawn."""
        if not self.cut_to:
            return found
        values, counts = found.lists.values, found.lists.counts
        widths = np.array([min(self.cut_to.get(name, len(values)), len(values)) for name in self.features])
        kept = np.minimum(counts, widths[found.column])
        if (kept == counts).all():
            return found
        return SparseLists(found.record, found.column, Lists(values.take(ranges(starts(counts), kept)), kept))

    def matrix(self, found: Lists) -> Array:
        """From one list for each record and dense feature, one row for each record, with defaults filled in."""
        counts, width = found.counts.reshape(-1, len(self.features)), int(self.lengths.sum())
        whole = counts == self.lengths
        if whole.all():
            return found.values.reshape(len(counts), width)
        default_row, has_default = self._defaults
        for record, column in zip(*(~whole & ((counts > 0) | ~has_default)).nonzero(), strict=True):
            raise BalanceError(
                f"Feature {list(self.features)[column]!r} has {counts[record, column]:,} values in a record, and "
                f"the feature spec needs {self.lengths[column]:,}. ClassSummary.spec(fill_missing=True) gives a "
                "spec that fits, and fills in what is missing."
            )
        rows = np.tile(default_row, (len(counts), 1))
        rows[whole.repeat(self.lengths, axis=1)] = found.values
        return rows

    @functools.cached_property
    def _defaults(self) -> tuple[Array, Array]:
        """A row of all defaults, and which features have one."""
        has_default = np.array([feature.default is not None for feature in self.features.values()])
        row = np.zeros(self.lengths.sum(), self.held_as)
        given = [f.default_array().ravel() for f in self.features.values() if f.default is not None]
        row[has_default.repeat(self.lengths)] = np.concatenate([row[:0], *given])
        return row, has_default


class ChosenColumns:
    """Dense features, lists, the label if y comes from it, and the weight and the whole record if they are wanted.

    Args:
        bits: By feature, how many the widest of its integers needs.
        weight: The name and type of the feature with each record's own weight.

    Attributes:
        dense: The sets of features with one length in every record. The label and the record have their own.
        chosen_lists: The sets of the other features.
        lists: Those, and then a set for the weight and one for a list of labels.
    """

    def __init__(
        self,
        features: Mapping[str, Feature],
        targets: Targets | None,
        whole_record: bool,
        bits: Mapping[str, int],
        cut_to: Mapping[str, int],
        weight: tuple[str, ValueType] | None,
    ) -> None:
        self.features, self.targets, self.whole_record = features, targets, whole_record
        self.has_weight = weight is not None
        types: dict[str, ValueType] = dict([weight] if weight else [])
        dense: dict[ValueType, dict[str, Feature]] = collections.defaultdict(dict)
        lists: dict[tuple[ValueType, str, int], dict[str, Feature]] = collections.defaultdict(dict)
        uses = collections.Counter[str]()
        for name, feature in features.items():
            stored = feature.value_key or name
            if types.setdefault(stored, feature.type) != feature.type:
                raise BalanceError(
                    f"feature_spec reads {stored!r} as both {types[stored]} and {feature.type}. Give it one type."
                )
            if feature.form == "dense":
                dense[feature.type][name] = feature
            else:
                # Through `value_key`, several lists can read one stored feature. A set has it only once.
                lists[feature.type, feature.form, uses[stored]][name] = feature
                uses[stored] += 1

        self.dense = [_column_set(each, 64) for each in dense.values()]
        self.chosen_lists = [
            _column_set(each, max(map(bits.__getitem__, each)), cut_to) for each in lists.values()
        ]
        self.lists = list(self.chosen_lists)
        dense_names = [list(each) for each in dense.values()]
        list_names = [[f.value_key or name for name, f in each.items()] for each in lists.values()]
        if weight:
            # It is a list, since the records of a span without `weight_key` have no value.
            self.lists.append(_column_set({weight[0]: Feature("list", weight[1], most=1)}, 64))
            list_names.append([weight[0]])
        if targets:
            types[targets.key] = targets.stored_type
            dense_names.append([targets.key])
            label = _column_set({targets.key: targets.held}, math.prod(targets.shape).bit_length())
            (self.lists if targets.shape else self.dense).append(label)
        if whole_record:
            self.dense.append(ColumnSet("string", {RECORD: Feature("dense", "string")}, object))
        self._decoder = Decoder(types, dense_names, list_names)
        self._dense_bytes = sum(int(each.lengths.sum()) * _VALUE_BYTES[each.type] for each in self.dense)
        self._has_integers = "int64" in types.values()
        self._has_strings = any(feature.type == "string" for feature in features.values())
        self._stored_dense_bytes = sum(
            math.prod(feature.shape) * _STORED_VALUE_BYTES[feature.type]
            for feature in features.values()
            if feature.form == "dense" and feature.default is None
        )

    def beside_dense(self, record_bytes: Counts) -> Counts:
        """The bytes of a record of this length that are left for its lists and strings."""
        return np.maximum(record_bytes - self._stored_dense_bytes, 0)

    def held_bytes(self, record_bytes: Counts) -> Counts:
        """The most memory that a record of this length takes once decoded."""
        rest, total = self.beside_dense(record_bytes), self._dense_and_string_bytes(record_bytes)
        for each in self.lists:
            total += (1 + each.most_lists(rest)) * _BOUNDS_BYTES
            total += each.most_values(rest) * np.dtype(each.held_as).itemsize
        return np.maximum(total, 1)

    def batch_bytes(self, record_bytes: Counts) -> Counts:
        """The most that it takes in a batch, where even an empty list has a length."""
        y = 4 * math.prod(self.targets.shape) if self.targets else 8
        return (
            self._value_bytes(record_bytes)
            + sum(len(each.features) for each in self.lists) * _BOUNDS_BYTES
            + y
        )

    def decoding_bytes(self, record_bytes: Counts) -> Counts:
        """The most that decoding it takes on the way, beside the record itself and what is held."""
        rest, dense = self.beside_dense(record_bytes), sum(len(each.features) for each in self.dense)
        entries = dense + sum(each.most_lists(rest) for each in self.lists)
        # Lists of integers are joined before they are read.
        return (
            entries * _ENTRY_BYTES + record_bytes * 2 * self._has_integers + self._value_bytes(record_bytes)
        )

    def _dense_and_string_bytes(self, record_bytes: Counts) -> Counts:
        strings = self.beside_dense(record_bytes) * self._has_strings + record_bytes * self.whole_record
        return strings + self._dense_bytes

    def _value_bytes(self, record_bytes: Counts) -> Counts:
        rest = self.beside_dense(record_bytes)
        in_lists = (each.most_values(rest) * _VALUE_BYTES[each.type] for each in self.lists)
        return sum(in_lists, self._dense_and_string_bytes(record_bytes))

    def decode(self, records: Slices) -> tuple[list[Array], list[SparseLists]]:
        """A matrix for each of the `dense` sets, with one row for each record, and the lists of the others."""
        dense, lists = self._decoder.decode(records)
        lists = [each.cut(found) for each, found in zip(self.lists, lists, strict=False)]
        if self.targets:
            label = self.targets.hold(dense.pop())
            if self.targets.shape:
                lists.append(SparseLists(np.arange(len(records)), np.zeros(len(records), np.int64), label))
            else:
                dense.append(label)
        if self.whole_record:
            dense.append(Lists(records.to_objects(), np.ones(len(records), np.int64)))
        return [each.matrix(found) for each, found in zip(self.dense, dense, strict=True)], lists


def _column_set(
    features: Mapping[str, Feature], bits: int, cut_to: Mapping[str, int] | None = None
) -> ColumnSet:
    value_type = next(iter(features.values())).type
    narrow = value_type == "int64" and bits <= 32
    held_as = np.min_scalar_type(2**bits - 1) if narrow else NUMPY_TYPES[value_type]
    widths: dict[Key, int] = {name: width for name, width in (cut_to or {}).items() if name in features}
    return ColumnSet(value_type, dict(features.items()), held_as, widths)
