"""TFDV's histograms, made exactly from sorted numbers.

TFDV's own code takes 1,000 quantiles from a sketch and adds them up in Python, which costs about 5 ms for
each feature however few its values. That is nine tenths of its time on a small sample.
"""

import numpy as np
from tensorflow_metadata.proto.v0 import statistics_pb2

from tfx_balance.arrays import Floats

_Histogram = statistics_pb2.Histogram

_BUCKETS = 10
_STEPS = np.arange(_BUCKETS + 1)


def deciles(ordered: Floats) -> Floats:
    """Eleven of the sorted numbers, from the first to the last."""
    return ordered[(len(ordered) - 1) * _STEPS // _BUCKETS]


def add_histograms(stats: statistics_pb2.NumericStatistics, ordered: Floats, nans: int) -> None:
    """Sets the median and both histograms from at least one sorted number, none of which is NaN."""
    middle = float(ordered[(len(ordered) - 1) // 2]), float(ordered[len(ordered) // 2])
    stats.median = sum(middle) / 2
    _fill_equal_widths(stats.histograms.add(num_nan=nans), ordered)
    fill_quantiles(stats.histograms.add(num_nan=nans), ordered)


def fill_quantiles(histogram: statistics_pb2.Histogram, ordered: Floats) -> None:
    """A bucket holds its upper edge. Buckets with the same upper edge share their numbers equally.

    For 1, 1, 1, 5 in three buckets, the edges would be 1, 1, 1, 5 and the counts 1.5, 1.5, 1.
    """
    histogram.type = _Histogram.QUANTILES
    edges = deciles(ordered).tolist()
    highs = edges[1:]
    up_to = dict(zip(highs, ordered.searchsorted(highs, "right").tolist(), strict=True))
    before = dict(zip(up_to, [0, *up_to.values()], strict=False))
    for low, high in zip(edges, highs, strict=False):
        count = (up_to[high] - before[high]) / highs.count(high)
        histogram.buckets.add(low_value=low, high_value=high, sample_count=count)


def _fill_equal_widths(histogram: statistics_pb2.Histogram, ordered: Floats) -> None:
    """The finite numbers get ten buckets, or one if they are all equal. Each infinity gets one of its own."""
    first, end = int(ordered.searchsorted(-np.inf, "right")), int(ordered.searchsorted(np.inf))
    finite = ordered[first:end]
    if first:
        histogram.buckets.add(low_value=-np.inf, high_value=-np.inf, sample_count=first)
    if len(finite):
        edges = np.linspace(finite[0], finite[-1], _BUCKETS + 1 if finite[0] < finite[-1] else 2).tolist()
        up_to = [0, *finite.searchsorted(edges[1:], "right").tolist()]
        for i in range(len(edges) - 1):
            histogram.buckets.add(
                low_value=edges[i], high_value=edges[i + 1], sample_count=up_to[i + 1] - up_to[i]
            )
    if end < len(ordered):
        histogram.buckets.add(low_value=np.inf, high_value=np.inf, sample_count=len(ordered) - end)
