"""A feature spec as JSON, so that readers need no schema library."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_balance.errors import BalanceError

FeatureSpec = dict[str, Any]
StoredFeatures = dict[str, dict[str, Any]]

_KINDS = ("FixedLenFeature", "VarLenFeature", "SparseFeature", "RaggedFeature")
_PARTITIONS = ("RowSplits", "RowLengths", "RowStarts", "RowLimits", "ValueRowIds", "UniformRowLength")
_TYPES = {name: getattr(tf.io, name) for name in _KINDS}
_TYPES |= {name: getattr(tf.io.RaggedFeature, name) for name in _PARTITIONS}


def _encode(value: Any) -> Any:
    if type(value).__name__ in _TYPES:
        return {"kind": type(value).__name__, **{k: _encode(v) for k, v in value._asdict().items()}}
    if isinstance(value, tf.DType):
        return {"kind": "DType", "name": value.name}
    if isinstance(value, bytes):
        return {"kind": "bytes", "hex": value.hex()}
    if isinstance(value, np.ndarray | np.generic):
        return _encode(value.tolist())
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value["kind"] == "DType":
        return tf.as_dtype(value["name"])
    if value["kind"] == "bytes":
        return bytes.fromhex(value["hex"])
    return _TYPES[value["kind"]](**{k: _decode(v) for k, v in value.items() if k != "kind"})


def store(spec: Mapping[str, Any]) -> StoredFeatures:
    return {name: _encode(feature) for name, feature in sorted(spec.items())}


def restore(artifacts: Sequence[StoredFeatures]) -> FeatureSpec:
    """The spec that parses all these artifacts. A feature is dense only if it is the same in each."""
    spec = {}
    for name in sorted(set().union(*artifacts)):
        forms = [_decode(stored[name]) for stored in artifacts if name in stored]
        plain = all(isinstance(form, tf.io.FixedLenFeature | tf.io.VarLenFeature) for form in forms)
        if all(form == forms[0] for form in forms) and (len(forms) == len(artifacts) or not plain):
            spec[name] = forms[0]
        elif plain and all(form.dtype == forms[0].dtype for form in forms):
            spec[name] = tf.io.VarLenFeature(forms[0].dtype)
        else:
            raise BalanceError(
                f"Feature {name!r} differs between the artifacts: {forms}. Give all spans one schema, "
                "or pass a feature_spec that leaves it out."
            )
    return spec
