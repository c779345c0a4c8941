"""Finds the label, the group and the features of a chunk of records."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
import xxhash
from tfx_bsl.coders import example_coder

from tfx_balance import labels, limits
from tfx_balance.arrays import Array, owners
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.planning.census import Features, missing_feature, mixed_kinds
from tfx_balance.planning.classes import not_a_class_label
from tfx_balance.planning.settings import Settings

_KINDS = {pa.int64(): "int64", pa.float32(): "float32", pa.large_binary(): "string"}

# Beyond this, float32 cannot tell neighbouring whole numbers apart.
_LARGEST_FLOAT_LABEL = 2**24


def decode(records: Sequence[bytes], path: str) -> pa.RecordBatch:
    """One column of lists for each feature."""
    try:
        batch = example_coder.ExamplesToRecordBatchDecoder().DecodeBatch(records)
    except (RuntimeError, UnicodeDecodeError) as error:
        if "wrong type" in str(error):
            raise mixed_kinds(f"in {path}, {str(error).partition(': ')[2]}") from None
        raise not_examples(f"{path} holds records that are not tf.Example") from None
    # A SequenceExample parses as an Example, without its sequences.
    if tf.train.SequenceExample.FromString(records[0]).HasField("feature_lists"):
        raise not_examples(f"{path} holds SequenceExample records, not tf.Example")
    return batch


def not_examples(fault: str) -> BalanceError:
    return BalanceError(
        f"{fault}. ClassBalancer reads tf.Example only: convert them in ExampleGen or Transform."
    )


def _column(batch: pa.RecordBatch, name: str) -> tuple[Array, pa.Array]:
    """The number of values in each record, and all the values."""
    if name not in batch.schema.names or pa.types.is_null(batch[name].type):
        return np.zeros(batch.num_rows, np.int64), pa.array([], pa.int64())
    return pc.list_value_length(batch[name]).fill_null(0).to_numpy(), batch[name].flatten()


def describe_features(batch: pa.RecordBatch, labelled: Array) -> Features:
    features: Features = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_null(column.type):
            features[name] = (None, 0, 0, 0)
            continue
        lengths = np.diff(column.offsets.to_numpy())[labelled]
        least, most = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        features[name] = (_KINDS[column.type.value_type], len(lengths), least, most)
    return features


def find_labels(batch: pa.RecordBatch, settings: Settings) -> tuple[list[Label | None], Array]:
    """Returns labels, and the index of each record's label among them. None stands for unlabelled."""
    key = settings.label_key
    lengths, values = _column(batch, key)
    if settings.one_hot:
        lengths, values = _positions_of_ones(key, lengths, values)
    if lengths.max() > 1:
        raise BalanceError(
            f"Feature {key!r} has {lengths.max():,} labels on one record. If it is a one-hot vector of 0s and "
            "a single 1, pass one_hot=True. Otherwise derive one class for each record in Transform."
        )
    encoded = values.dictionary_encode()
    ignored = set(settings.ignore_labels)
    found = [_label(key, value) for value in encoded.dictionary.to_pylist()]
    index = np.full(batch.num_rows, len(found))
    index[lengths == 1] = encoded.indices.to_numpy()
    return [None if str(label) in ignored else label for label in found] + [None], index


def _label(key: str, value: bytes | float | int) -> Label | None:
    if isinstance(value, bytes):
        if len(value) > limits.MAX_LABEL_BYTES:
            raise not_a_class_label(key, f"a value has {len(value):,} bytes, over {limits.MAX_LABEL_BYTES:,}")
        return labels.from_bytes(value) if value.strip() else None
    if isinstance(value, int):
        return value
    if np.isnan(value):
        return None
    if not value.is_integer():
        raise not_a_class_label(key, f"it has fractions, such as {value:g}")
    if abs(value) > _LARGEST_FLOAT_LABEL:
        raise BalanceError(
            f"Feature {key!r} has the float {value:,.0f}, which is too large for float32 to hold exactly. "
            "Write the labels as integers or strings."
        )
    return int(value)


def _positions_of_ones(key: str, lengths: Array, values: pa.Array) -> tuple[Array, pa.Array]:
    if pa.types.is_large_binary(values.type):
        raise BalanceError(f"Feature {key!r} holds strings, so it is not one-hot. Leave out one_hot=True.")
    numbers, record = values.to_numpy(), owners(lengths)
    if len(odd := numbers[(numbers != 0) & (numbers != 1) & ~np.isnan(numbers)]):
        raise BalanceError(
            f"Feature {key!r} is not one-hot: it holds {odd[0]:g}, not just 0 and 1. Leave out one_hot=True for "
            "plain labels, or take the argmax of soft ones in Transform."
        )
    ones = np.flatnonzero(numbers == 1)
    positions = ones - (np.cumsum(lengths) - lengths)[record[ones]]
    return np.bincount(record[ones], minlength=len(lengths)), pa.array(positions)


def find_groups(batch: pa.RecordBatch, group_key: str | None) -> tuple[list[int], Array]:
    """Returns hashes of groups, and the index of each record's among them. A collision only joins two."""
    if group_key is None:
        return [0], np.zeros(batch.num_rows, np.int64)
    if group_key not in batch.schema.names:
        raise missing_feature("group_key", group_key, batch.schema.names)
    lengths, values = _column(batch, group_key)
    encoded = values.dictionary_encode()
    found = encoded.dictionary.to_pylist()
    if (lengths != 1).any() or any(value == b"" or value != value for value in found):
        raise BalanceError(
            f"Every record needs exactly one value of group_key={group_key!r}, but some have none or several. "
            "Fill it in upstream. A record that belongs to no group can have a value of its own."
        )
    return [xxhash.xxh3_64_intdigest(ascii(value).encode()) for value in found], encoded.indices.to_numpy()
