"""Which features an input function gives, from its `feature_spec`."""

import collections
import dataclasses
import difflib
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.artifact import features
from tfx_balance.artifact.features import Feature
from tfx_balance.errors import BalanceError
from tfx_balance.reading.pooled_splits import ArtifactSplit, PooledSplits
from tfx_balance.records import decoding
from tfx_balance.records.values import NUMPY_TYPES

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
