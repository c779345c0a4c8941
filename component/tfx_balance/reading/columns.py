"""What a reader takes from each record, and how much memory that needs."""

import math
from collections.abc import Mapping

import numpy as np

from tfx_balance.arrays import Array, Counts
from tfx_balance.artifact.features import Feature
from tfx_balance.errors import BalanceError
from tfx_balance.reading.targets import Targets
from tfx_balance.records.decoder import Decoder
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import Slices
from tfx_balance.records.values import NUMPY_TYPES, ValueType

# A column is known by its feature's name. This one holds the serialised record itself.
RECORD = None
Key = str | None

# In memory. A string's own bytes come on top of what Python and a pointer take.
_VALUE_BYTES = {"int64": 8, "float32": 4, "string": 56}
# The least that a value takes in a record.
_STORED_BYTES = {"int64": 1, "float32": 4, "string": 2}
# Where a list begins and ends.
_LIST_BYTES = 16
# What the parser holds for each feature of a record.
_FINDING_BYTES = 32


class Columns:
    """Dense features, lists, the label if y comes from it, and the whole record if that is wanted.

    Attributes:
        dense: By type, the columns of one length. They are held side by side, so a row is gathered at once.
        lists: The other columns.
        list_types: By type, how a table holds the values of lists. Integers take no more bytes than they need.
    """

    def __init__(
        self,
        features: Mapping[str, Feature],
        targets: Targets | None,
        whole_record: bool,
        bits: Mapping[str, int],
    ) -> None:
        """`bits` says, by feature, how many the widest of its integers needs."""
        self.targets, self._whole_record = targets, whole_record
        self._stored = {name: feature.value_key or name for name, feature in features.items()}
        types: dict[str, ValueType] = {}
        for stored, feature in zip(self._stored.values(), features.values(), strict=True):
            if types.setdefault(stored, feature.type) != feature.type:
                raise BalanceError(
                    f"feature_spec reads {stored!r} as both {types[stored]} and {feature.type}. Give it one type."
                )
        held: dict[Key, Feature] = dict(features.items())
        if targets:
            types[targets.key], held[targets.key] = targets.stored_type, targets.held
            bits = {**bits, targets.key: math.prod(targets.shape).bit_length()}
        if whole_record:
            held[RECORD] = Feature("dense", "string")
        self._decoder = Decoder(types)
        self.lists = {key: feature for key, feature in held.items() if feature.form != "dense"}
        self.dense: dict[ValueType, dict[Key, Feature]] = {}
        for key, feature in held.items():
            if feature.form == "dense":
                self.dense.setdefault(feature.type, {})[key] = feature
        widest = max(
            (bits.get(str(key), 64) for key, feature in self.lists.items() if feature.type == "int64"),
            default=64,
        )
        self.list_types = {
            **NUMPY_TYPES,
            "int64": np.min_scalar_type(2**widest - 1) if widest <= 32 else np.int64,
        }
        self._has_integers = "int64" in types.values()
        self._has_strings = any(feature.type == "string" for feature in features.values())

    def width(self, value_type: ValueType) -> int:
        return sum(math.prod(feature.shape) for feature in self.dense[value_type].values())

    def list_values(self, value_type: ValueType, record_bytes: Counts) -> Counts:
        """The most values of this type that the lists of a record of this length can have."""
        most = [feature.most for feature in self.lists.values() if feature.type == value_type]
        fitting = record_bytes // _STORED_BYTES[value_type] + 1
        return fitting if None in most else np.minimum(fitting, sum(filter(None, most)))

    def row_bytes(self, record_bytes: Counts, in_table: bool = False) -> Counts:
        """The most memory that the columns of a record of this length take."""
        total = record_bytes * (self._has_strings + self._whole_record) + _LIST_BYTES * len(self.lists)
        for value_type in self.dense:
            total += self.width(value_type) * _VALUE_BYTES[value_type]
        for value_type in {feature.type for feature in self.lists.values()}:
            narrow = in_table and value_type == "int64"
            each = np.dtype(self.list_types[value_type]).itemsize if narrow else _VALUE_BYTES[value_type]
            total += self.list_values(value_type, record_bytes) * each
        return np.maximum(total, 1)

    def decoding_bytes(self, record_bytes: Counts) -> Counts:
        """The most memory that decoding a record of this length takes on the way, beside the record itself."""
        numbers = self.row_bytes(record_bytes) - record_bytes * (self._has_strings + self._whole_record)
        return numbers + record_bytes * (3 if self._has_integers else 1) + _FINDING_BYTES * len(self._stored)

    def decode(self, records: Slices) -> tuple[dict[Key, Array], dict[Key, Lists]]:
        """The dense columns, with one row for each record, and the lists."""
        stored = self._decoder.decode(records)
        found: dict[Key, Lists] = {name: stored[key] for name, key in self._stored.items()}
        if self.targets:
            found[self.targets.key] = self.targets.hold(stored[self.targets.key])
        if self._whole_record:
            found[RECORD] = Lists(records.to_objects(), np.ones(len(records), np.int64))
        dense = {
            key: _dense(key, f, found[key]) for features in self.dense.values() for key, f in features.items()
        }
        return dense, {key: found[key] for key in self.lists}


def _dense(name: Key, feature: Feature, found: Lists) -> Array:
    length = math.prod(feature.shape)
    whole = found.counts == length
    if whole.all():
        return found.values.reshape(len(whole), length)
    wrong = ~whole & ((found.counts > 0) | (feature.default is None))
    if wrong.any():
        raise BalanceError(
            f"Feature {name!r} has {found.counts[wrong][0]:,} values in a record, and the feature spec needs "
            f"{length:,}. ClassSummary.spec(fill_missing=True) gives a spec that fits, and fills in what is missing."
        )
    rows = np.empty((len(whole), length), NUMPY_TYPES[feature.type])
    rows[:] = feature.default_array().ravel()
    rows[whole] = found.values.reshape(-1, length)
    return rows
