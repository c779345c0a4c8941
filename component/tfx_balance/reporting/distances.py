"""TFDV's drift measures between two sets of statistics."""

from typing import NamedTuple, TypeAlias

import numpy as np
from tensorflow_data_validation.api import validation_api
from tensorflow_metadata.proto.v0 import anomalies_pb2, schema_pb2, statistics_pb2

from tfx_balance.arrays import Array

_Dataset: TypeAlias = statistics_pb2.DatasetFeatureStatistics
_Feature = statistics_pb2.FeatureNameStatistics
_Histogram = statistics_pb2.Histogram

_SCHEMA_TYPES = {_Feature.INT: schema_pb2.INT, _Feature.FLOAT: schema_pb2.FLOAT}


class Distance(NamedTuple):
    """From 0 for alike to 1."""

    feature: str
    measure: str
    value: float


def distances(part: _Dataset, whole: _Dataset, label_key: str) -> list[Distance]:
    """Jensen-Shannon divergence for each number and L-infinity for each category, largest first."""
    schema = schema_pb2.Schema()
    current, previous = (statistics_pb2.DatasetFeatureStatisticsList(datasets=[d]) for d in (part, whole))
    references = {feature.path.step[0]: feature for feature in previous.datasets[0].features}
    for feature in current.datasets[0].features:
        name = feature.path.step[0]
        if name == label_key or name not in references:
            continue
        comparator = schema.feature.add(
            name=name, type=_SCHEMA_TYPES.get(feature.type, schema_pb2.BYTES)
        ).drift_comparator
        if not feature.HasField("num_stats"):
            comparator.infinity_norm.threshold = 1
        elif _share_bins(feature.num_stats, references[name].num_stats):
            comparator.jensen_shannon_divergence.threshold = 1
    compared = validation_api.validate_statistics(current, schema, previous_statistics=previous)
    l_infinity = anomalies_pb2.DriftSkewInfo.Measurement.L_INFTY
    found = [
        Distance(
            info.path.step[0], "L-infinity" if m.type == l_infinity else "Jensen-Shannon", round(m.value, 4)
        )
        for info in compared.drift_skew_info
        for m in info.drift_measurements
        if np.isfinite(m.value)
    ]
    return sorted(found, key=lambda distance: (-distance.value, distance.feature))


def _share_bins(part: statistics_pb2.NumericStatistics, whole: statistics_pb2.NumericStatistics) -> bool:
    """Replaces both histograms by ones over the deciles of the whole. False if either has no numbers.

    TFDV compares ten bins of equal width. One outlier puts nearly everything into one of them, and then a
    feature that is pure noise seems to differ most.
    """
    curves = [_cumulative(part), _cumulative(whole)]
    if not all(len(edges) for edges, _ in curves):
        return False
    cuts = np.unique(curves[1][0])
    for stats, (edges, below) in zip((part, whole), curves, strict=True):
        del stats.histograms[:]
        histogram = stats.histograms.add(type=_Histogram.STANDARD)
        for i, count in enumerate(np.diff([0, *np.interp(cuts, edges, below, left=0), below[-1]])):
            histogram.buckets.add(low_value=i, high_value=i + 1, sample_count=count)
    return True


def _cumulative(stats: statistics_pb2.NumericStatistics) -> tuple[Array, Array]:
    """The edges of the quantiles histogram, and the number of values up to each."""
    buckets = [bucket for h in stats.histograms if h.type == _Histogram.QUANTILES for bucket in h.buckets]
    edges = [bucket.low_value for bucket in buckets[:1]] + [bucket.high_value for bucket in buckets]
    largest = float(np.finfo(np.float32).max)
    return np.clip(edges, -largest, largest), np.cumsum([0, *(bucket.sample_count for bucket in buckets)])
