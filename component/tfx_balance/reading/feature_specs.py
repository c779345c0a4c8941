"""Which features a reader gives, from its `feature_spec`, and the stored features as a `tf.io` feature spec."""

import collections
import dataclasses
import difflib
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfx_balance import extras, labels
from tfx_balance.artifact import features
from tfx_balance.artifact.features import PARTITIONS, Feature, Features
from tfx_balance.errors import BalanceError
from tfx_balance.reading.pooled_splits import ArtifactSplit, PooledSplits
from tfx_balance.records import decoding
from tfx_balance.records.values import NUMPY_TYPES

FeatureSpec = dict[str, Any]

# What a user passes as `feature_spec`: a `tf.io` spec, names, or nothing for all.
Choice = Mapping[str, Any] | Iterable[str] | None

# With more features, TensorFlow would take seconds to build the graph that parses them.
_MOST_PARSED = 256


def choose(
    splits: PooledSplits, feature_spec: Choice, fill_missing: bool = False
) -> dict[str, Feature | None]:
    """The features by name, never with the label. None stands for a `tf.io` entry that has no `Feature` form."""
    if isinstance(feature_spec, Mapping):
        label_key = splits.population.strata.label_key
        chosen = {
            name: _given(splits, name, entry) for name, entry in feature_spec.items() if name != label_key
        }
        _check_names(splits, chosen)
    elif feature_spec is None or isinstance(feature_spec, Iterable):
        chosen = dict(stored_forms(splits, feature_spec, fill_missing))
    else:
        raise BalanceError(
            f"feature_spec must be a dict of tf.io features or a list of names, not {feature_spec!r}."
        )
    if not chosen:
        raise BalanceError(
            "There is no feature to read besides the label. Pass feature_spec={name: tf.io.FixedLenFeature(...)}."
        )
    return chosen


def stored_forms(
    splits: PooledSplits, names: Iterable[str] | None = None, fill_missing: bool = False
) -> Features:
    """The chosen features, never with the label. By default, all that can be read from every span.

    Ids and weights are read only if they are named.
    """
    if names is None:
        hidden = set().union(*(span.manifest.hidden_features for span in splits.spans))
        found = {name: feature for name, feature in splits.stored_features.items() if name not in hidden}
        names = [name for name, feature in found.items() if feature]
        if differing := [name for name, feature in found.items() if not feature]:
            message = f"{labels.listed(differing)} cannot be read, since the artifacts differ in the type."
            warnings.warn(f"{message} The other features are read.", stacklevel=4)
    elif isinstance(names, str):
        names = [names]
    chosen = {name: splits.feature(name) for name in names if name != splits.population.strata.label_key}
    return {name: filled(name, f) for name, f in chosen.items()} if fill_missing else chosen


def stored_spec(
    splits: PooledSplits, names: Iterable[str] | None = None, fill_missing: bool = False
) -> FeatureSpec:
    """The same as a `tf.io` feature spec."""
    return {name: to_tensorflow(f) for name, f in stored_forms(splits, names, fill_missing).items()}


def is_plain(feature: Feature) -> bool:
    """Whether it is one list of values in the record's context, which the reader decodes itself."""
    return feature.form != "sparse" and not feature.partitions and not feature.in_sequence


def parsed_if_streamed(splits: PooledSplits, chosen: Mapping[str, Feature | None]) -> tuple[str, ...]:
    """The plain features that are left to TensorFlow's parser when records are streamed, and so used about once.

    It runs on all cores, and overtakes the reader's unless all features are dense numbers. It gets only features
    for which both give the same: those that every record fits, and whose values the spec reads just once.
    It also misreads some layouts that protobuf allows.
    """
    if not all(span.manifest.usual_layout for span in splits.spans):
        return ()
    uses = collections.Counter(itertools.chain(*itertools.starmap(stored_names, chosen.items())))

    def fits(key: str, feature: Feature) -> bool:
        stored = splits.stored_features.get(key)
        if stored is None or stored.type != feature.type or uses[key] > 1:
            return False
        is_always_whole = (
            stored.form == "dense" and stored.default is None and stored.length == feature.length
        )
        return feature.form != "dense" or is_always_whole

    fitting = {name: f for name, f in chosen.items() if f and is_plain(f) and fits(f.value_key or name, f)}
    is_quicker = any(feature.form != "dense" or feature.type == "string" for feature in fitting.values())
    return tuple(fitting) if is_quicker and len(fitting) <= _MOST_PARSED else ()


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
    stored = splits.stored_features.get(feature.value_key or name)
    if stored is None or feature.form == "dense":
        return feature
    least, most = (stored.length,) * 2 if stored.form == "dense" else (stored.least, stored.most)
    return dataclasses.replace(feature, least=least, most=most, in_sequence=stored.in_sequence)


def stored_names(name: str, feature: Feature | None) -> list[str]:
    """The features of a record from which this one is made: its values, and then any that say where they lie."""
    if feature is None:
        return [name]
    partition_keys = (by for _, by in feature.partitions if isinstance(by, str))
    return [feature.value_key or name, *feature.index_keys, *partition_keys]


def _check_names(splits: PooledSplits, chosen: Mapping[str, Feature | None]) -> None:
    """A misspelt name would be read as missing in every record, and the model would train on its default."""
    known = {splits.population.strata.label_key}
    for manifest in (span.manifest for span in splits.spans):
        known.update(manifest.unlisted or (), *itertools.starmap(stored_names, manifest.features.items()))
    # Formats 1 and 2 do not list what a schema left out, so their first record has to show it.
    older = [span for span in splits.spans if span.manifest.unlisted is None and span.split.pools]
    for name, feature in chosen.items():
        for key in stored_names(name, feature):
            if key not in known and older:
                known.update(_names_in_first_record(older[0]))
            if key in known:
                continue
            splits.refuse_sample_weight(key)
            nearest = labels.listed(difflib.get_close_matches(str(key), sorted(known), n=3, cutoff=0))
            fault = f"feature_spec reads {key!r}, which is not among the features. The nearest names are {nearest}."
            if not older or (feature and feature.form == "dense" and feature.default is None):
                raise BalanceError(
                    f"{fault} Correct the name, or leave it out. A feature that no record has yet is read if it "
                    "has a default_value or is a list, and ClassBalancer's schema names it."
                )
            warnings.warn(f"{fault} It is read as missing wherever a record lacks it.", stacklevel=5)


def _names_in_first_record(span: ArtifactSplit) -> list[str]:
    first = span.split.open_pools(span.root, span.name).read(np.zeros(1, np.int64))
    return [name for name, _ in decoding.decode_values(first, span.root).by_name]


def filled(name: str, feature: Feature) -> Feature:
    """A list that has one length wherever it is present becomes dense, with 0 or "" for what is missing."""
    if feature.form != "list":
        return feature
    if feature.most is None:
        raise BalanceError(
            f"fill_missing needs the length of feature {name!r}, which an artifact of format 1 does not store. "
            "Run ClassBalancer again, or give the feature a tf.io.FixedLenFeature with a default_value."
        )
    if not feature.length:
        return feature
    return Feature(
        "dense", feature.type, (feature.length,), ("" if feature.type == "string" else 0,) * feature.length
    )


def to_tensorflow(feature: Feature) -> Any:
    extras.require("tfx", "A feature spec", only="tensorflow")
    # Imported here, so that `ClassSummary` serves training code that has no TensorFlow.
    import tensorflow as tf

    dtype = tf.as_dtype(feature.type)
    match feature.form:
        case "dense":
            default = None if feature.default is None else feature.default_array().tolist()
            return tf.io.FixedLenFeature(list(feature.shape), dtype, default)
        case "list":
            return tf.io.VarLenFeature(dtype)
        case "sparse":
            keys, size = list(feature.index_keys), list(feature.shape)
            return tf.io.SparseFeature(keys, feature.value_key, dtype, size, feature.sorted)
    classes = {kind: getattr(tf.io.RaggedFeature, name) for name, kind in PARTITIONS.items()}
    partitions = [classes[kind](by) for kind, by in feature.partitions]
    return tf.io.RaggedFeature(dtype, feature.value_key, partitions or (), row_splits_dtype=tf.int64)
