"""Which features an input function gives, from its `feature_spec`."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.artifact import features
from tfx_balance.artifact.features import Feature
from tfx_balance.errors import BalanceError
from tfx_balance.reading.pooled_splits import PooledSplits
from tfx_balance.records.values import NUMPY_TYPES

Choice = Mapping[str, Any] | Iterable[str] | None


def choose(
    splits: PooledSplits, feature_spec: Choice, fill_missing: bool = False
) -> dict[str, Feature | None]:
    """The features by name, never with the label. None stands for a `tf.io` entry that has no `Feature` form."""
    if isinstance(feature_spec, Mapping):
        label_key = splits.population.strata.label_key
        chosen = {
            name: _given(splits, name, entry) for name, entry in feature_spec.items() if name != label_key
        }
    elif feature_spec is None or isinstance(feature_spec, Iterable):
        chosen = dict(splits.features(feature_spec, fill_missing))
    else:
        raise BalanceError(
            f"feature_spec must be a dict of tf.io features or a list of names, not {feature_spec!r}."
        )
    if not chosen:
        raise BalanceError(
            "There is no feature to read besides the label. Pass feature_spec={name: tf.io.FixedLenFeature(...)}."
        )
    return chosen


def is_plain(feature: Feature) -> bool:
    """Whether it is one list of values in the record's context, which a table can hold."""
    return feature.form != "sparse" and not feature.partitions and not feature.in_sequence


def _given(splits: PooledSplits, name: str, entry: Any) -> Feature | None:
    feature = features.from_tensorflow(entry)
    if feature is None:
        return None
    if feature.type not in NUMPY_TYPES:
        raise BalanceError(f"feature_spec has {name!r} as {feature.type}. Use int64, float32 or string.")
    if feature.form == "dense":
        if min(feature.shape, default=0) < 0:
            raise BalanceError(
                f"feature_spec gives {name!r} no whole shape. Use a VarLenFeature or RaggedFeature."
            )
        if feature.default is not None and len(feature.default) != math.prod(feature.shape):
            raise BalanceError(
                f"feature_spec gives {name!r} a default_value of {len(feature.default):,} values, and a shape of "
                f"{math.prod(feature.shape):,}. Make them alike."
            )
        if (
            feature.default is None
            and name not in splits.stored_features
            and not _in_first_record(splits, name)
        ):
            raise BalanceError(
                f"feature_spec needs {name!r} in every record, but the features are "
                f"{labels.listed(list(splits.stored_features), 30)}. Correct the name, or give it a default_value."
            )
    stored = splits.stored_features.get(feature.value_key or name)
    if stored is None or feature.form == "dense":
        return feature
    least, most = (stored.length,) * 2 if stored.form == "dense" else (stored.least, stored.most)
    return dataclasses.replace(feature, least=least, most=most, in_sequence=stored.in_sequence)


def _in_first_record(splits: PooledSplits, name: str) -> bool:
    """Records can have a feature that the schema left out, and so the manifest lacks."""
    span = next(span for span in splits.spans if span.split.pools)
    record = span.split.open_pools(span.root, span.name).read(np.zeros(1, np.int64))[0]
    key = str(name).encode()
    # On the wire, a feature's name follows its length.
    return (bytes([len(key)]) + key if len(key) < 128 else key) in record.as_py()
