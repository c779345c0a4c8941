"""The features of an artifact, described without TensorFlow so that every reader can use them."""

import dataclasses
import math
from collections.abc import Container, Mapping
from typing import Any, Literal

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array
from tfx_balance.records.values import NUMPY_TYPES, FeatureProfile, ValueType

# How a ragged feature's values are divided, and by the values of which feature or by which fixed length.
Partition = tuple[str, str | int]

# By their names in `tf.io.RaggedFeature`.
PARTITIONS = {
    "RowSplits": "row_splits",
    "RowLengths": "row_lengths",
    "RowStarts": "row_starts",
    "RowLimits": "row_limits",
    "ValueRowIds": "value_row_ids",
    "UniformRowLength": "uniform_row_length",
}


@dataclasses.dataclass(frozen=True)
class Feature:
    """How one feature is read.

    Attributes:
        form: "dense" has one `shape` in every record, and "list" any number of values. "ragged" is a list
            that `partitions` may divide further. "sparse" has values at indices, within `shape`.
        default: For "dense", the flat values that stand in for a missing feature.
        least, most: For "list", the number of values in records that have any. None where that is unknown.
        value_key, index_keys: The stored features that a "ragged" or "sparse" one is made of.
        in_sequence: It is a feature list of SequenceExamples, so it has a dimension more, for the steps.
    """

    form: Literal["dense", "list", "ragged", "sparse"]
    type: ValueType
    shape: tuple[int, ...] = ()
    default: tuple[int | float | str, ...] | None = None
    least: int | None = None
    most: int | None = None
    value_key: str | None = None
    index_keys: tuple[str, ...] = ()
    sorted: bool = False
    partitions: tuple[Partition, ...] = ()
    in_sequence: bool = False

    @classmethod
    def decode(cls, fields: Mapping[str, Any]) -> "Feature":
        return cls(**{name: _tuples(value) for name, value in fields.items()})

    @property
    def length(self) -> int | None:
        """The number of values in every record that has the feature, if there is one such number."""
        if self.form == "dense":
            return math.prod(self.shape)
        return self.most if self.least == self.most else None

    def default_array(self) -> Array:
        """The `default` in the feature's shape, with strings as bytes."""
        values = [
            v.encode("utf-8", "surrogateescape") if isinstance(v, str) else v for v in self.default or ()
        ]
        return np.array(values, NUMPY_TYPES[self.type]).reshape(self.shape)

    def __str__(self) -> str:
        return (
            f"{self.type} of shape {list(self.shape)}" if self.form == "dense" else f"{self.type} {self.form}"
        )


Features = dict[str, Feature]


def describe(
    profiles: Mapping[str, FeatureProfile],
    labelled: int,
    label_key: str,
    schema: Any,
    beside_schema: Container[str] = (),
) -> Features:
    """The manifest's `features`: all but the label, dense wherever every labelled record has one length.

    With a `Schema` proto, they are those that it has, and those `beside_schema`.

    Raises:
        BalanceError: The schema contradicts the records.
    """
    inferred = {name: _infer(found, found.type, labelled) for name, found in profiles.items() if found.type}
    if schema is not None:
        # This imports TensorFlow and Transform, which takes seconds, and most runs have no schema.
        from tfx_balance.artifact import schemas

        own = {name: feature for name, feature in inferred.items() if name in beside_schema}
        inferred = own | schemas.features_of(schema, label_key, inferred)
    return {name: inferred[name] for name in sorted(inferred) if name != label_key}


def _infer(profile: FeatureProfile, value_type: ValueType, labelled: int) -> Feature:
    if profile.in_sequence:
        return Feature("ragged", value_type, in_sequence=True)
    if profile.present == labelled and 0 < profile.least == profile.most:
        return Feature("dense", value_type, shape=(int(profile.most),))
    return Feature("list", value_type, least=int(profile.least), most=int(profile.most))


def from_tensorflow(entry: Any) -> Feature | None:
    """The feature that an entry of a `tf.io` feature spec stands for, or None if there is no such form."""
    if not hasattr(entry, "_asdict"):
        return None
    fields = entry._asdict()
    dtype = fields.get("dtype")
    fields["dtype"] = getattr(dtype, "name", dtype)
    fields["partitions"] = [(type(part).__name__, part[0]) for part in fields.get("partitions", ())]
    return from_fields(type(entry).__name__, fields)


def from_fields(kind: str, fields: Mapping[str, Any]) -> Feature | None:
    """The same, from the name of the entry's class and its fields."""
    value_type = fields["dtype"]
    match kind:
        case "FixedLenFeature":
            shape, default = _dimensions(fields["shape"]), fields["default_value"]
            return Feature("dense", value_type, shape, None if default is None else _flat(default))
        case "VarLenFeature":
            return Feature("list", value_type)
        case "RaggedFeature":
            partitions = tuple((PARTITIONS[name], by) for name, by in fields["partitions"])
            return Feature("ragged", value_type, value_key=fields["value_key"], partitions=partitions)
        case "SparseFeature":
            keys = fields["index_key"]
            return Feature(
                "sparse",
                value_type,
                _dimensions(fields["size"]),
                value_key=fields["value_key"],
                index_keys=(keys,) if isinstance(keys, str) else tuple(keys),
                sorted=bool(fields["already_sorted"]),
            )
    return None


def _dimensions(shape: Any) -> tuple[int, ...]:
    sizes = shape if hasattr(shape, "__iter__") else [shape]
    return tuple(-1 if size is None else int(size) for size in sizes)


def _flat(default: Any) -> tuple[int | float | str, ...]:
    values = np.asarray(default, object).ravel()
    plain = (value.item() if isinstance(value, np.generic) else value for value in values)
    return tuple(labels.from_bytes(value) if isinstance(value, bytes) else value for value in plain)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
