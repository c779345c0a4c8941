"""Finds records' attribute values among the known ones, in NumPy or inside a TensorFlow graph."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array, Floats
from tfx_balance.errors import BalanceError
from tfx_balance.labels import AttributeValue

Combination = tuple[AttributeValue, ...]

# The codes of what is not one of an attribute's known values.
_MISSING = -1
_UNSEEN = -2


def look_up(table: Floats, names: Sequence[str], known: Sequence[Combination], features: Any) -> Any:
    """For each record, the row of `table` for its combination of values, or the last row if that is not known.

    The result is a tensor if a feature is one, and has no batch dimension if all features are single values.
    Where no stratum has the value 0 or "", that counts as missing, since `fill_missing` gives it.
    """
    if not isinstance(features, Mapping) or any(name not in features for name in names):
        raise BalanceError(
            f"attributes must be a dict that has {labels.listed(names)}, such as a batch of features."
        )
    columns = [features[name] for name in names]
    tf = sys.modules.get("tensorflow")
    in_graph = tf is not None and any(map(tf.is_tensor, columns))
    # Each attribute in turn narrows down the record's combination: a transition table for each.
    state: Any = 0
    states = np.zeros(len(known), np.int64)
    for i, (name, column) in enumerate(zip(names, columns, strict=True)):
        values = list(dict.fromkeys(each[i] for each in known if each[i] is not None))
        code = {value: number for number, value in enumerate(values)}
        width = len(values) - _UNSEEN
        own = np.array([code.get(each[i], _MISSING) - _UNSEEN for each in known])
        steps, states = np.unique(states * width + own, return_inverse=True)
        codes = _tensor_codes(column, values) if in_graph else _codes(name, column, values)
        state = _find(steps, state * width + codes - _UNSEEN, tf if in_graph else None)
    ordered = np.vstack([table[np.argsort(states)], table[-1:]])
    return tf.gather(ordered, state) if tf and in_graph else ordered[state]


def _find(ascending: Array, wanted: Any, tf: Any) -> Any:
    """The position of each wanted number, or `len(ascending)` if it is not there."""
    padded = np.append(ascending, -1)
    if tf is None:
        at = np.searchsorted(ascending, wanted)
        return np.where(padded[at] == wanted, at, len(ascending))
    at = tf.searchsorted(ascending, tf.reshape(wanted, [-1]), out_type=tf.int64)
    at = tf.reshape(at, tf.shape(wanted))
    return tf.where(tf.gather(padded, at) == wanted, at, len(ascending))


def _codes(name: str, column: Any, values: Sequence[Any]) -> Array:
    code = {"": _MISSING, "0": _MISSING if isinstance([*values, 0][0], int) else _UNSEEN}
    code |= {str(value): number for number, value in enumerate(values)}
    given = np.asarray(column, object)
    if given.ndim > 1 and given.size != len(given):
        raise BalanceError(
            f"The attribute {name!r} needs one value a record, but has the shape {given.shape}."
        )
    found = (labels.in_memory(name, value) for value in given.ravel())
    codes = [_MISSING if value is None else code.get(str(value), _UNSEEN) for value in found]
    return np.array(codes, np.int64).reshape(given.shape[:1])


def _tensor_codes(column: Any, values: Sequence[Any]) -> Any:
    """Compares with constants, since a lookup table would have to be attached to the model to be saved."""
    import tensorflow as tf

    if isinstance(column, tf.SparseTensor):
        column = tf.RaggedTensor.from_sparse(column)
    missing: Any = False
    if isinstance(column, tf.RaggedTensor):
        missing = column.row_lengths() == 0
        column = column.to_tensor(shape=[None, 1])
    column = tf.convert_to_tensor(column)
    column = tf.reshape(column, tf.shape(column)[:1])
    if column.dtype.is_floating:
        missing |= tf.math.is_nan(column)
        column = tf.where(missing, tf.zeros_like(column), column)
    if column.dtype != tf.string:
        column = tf.strings.as_string(tf.cast(column, tf.int64))
    # The filler comes last, so that a stratum's own 0 or "" is found first.
    texts = [*map(labels.to_bytes, values)]
    texts += [b"", b"0"] if isinstance([*values, 0][0], int) else [b""]
    matches = column[..., None] == tf.constant(texts)
    first = tf.reduce_min(tf.where(matches, np.arange(len(texts)), len(texts)), axis=-1)
    codes = np.array([*range(len(values)), *[_MISSING] * (len(texts) - len(values)), _UNSEEN])
    return tf.where(missing, tf.constant(_MISSING, tf.int64), tf.gather(codes, first))
