"""How far each feature of a stratum is from that of all records, and that of its pool from the stratum's.

The measures are the two that TFDV uses for drift. Both go from 0, for alike, to 1.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array, Counts, Floats, Indices, Mask, owners, ranges
from tfx_balance.records.columns import Decoded, unpack
from tfx_balance.records.values import FeatureProfile
from tfx_balance.reporting.samples import Sample

# A category is compared by so many of its most frequent values. All others count as one.
_FREQUENT_VALUES = 100

# Fewer records than this are far from any others by chance alone.
_LEAST_RECORDS = 10


class Distance(NamedTuple):
    feature: str
    measure: str
    value: float


class Comparison(NamedTuple):
    """By stratum, a distance for each feature.

    Attributes:
        from_all: Between the stratum and all records of the split.
        of_pool: Between its kept records and all its records, where it keeps fewer than its slice has.
    """

    from_all: dict[int, list[Distance]]
    of_pool: dict[int, list[Distance]]


def compare(
    batch: Decoded, sample: Sample, kept: Counts, features: Mapping[str, FeatureProfile]
) -> Comparison:
    """`batch` holds the sample, stratum after stratum. A pool is the first `kept` records of the same order."""
    sliced, stratum, rank = sample.sliced, owners(sample.counts), ranges(0, sample.counts)
    in_all, in_slice = rank < sample.in_all[stratum], rank < sample.in_slice[stratum]
    in_pool, slice_of = in_slice & (rank < kept[stratum]), sliced.searchsorted(stratum)
    result = Comparison(
        {int(s): [] for s in sliced if sample.in_slice[s] >= _LEAST_RECORDS},
        {int(s): [] for s in sliced if 0 < kept[s] < sample.in_slice[s]},
    )
    for name, seen in features.items():
        rows, bins, is_number = _binned(*batch.values(name, seen.in_sequence))
        measure, distance = ("Jensen-Shannon", _jensen_shannon) if is_number else ("L-infinity", _l_infinity)
        whole = _shares(bins, in_all[rows], np.zeros_like(rows), 1)
        slices, pools = (
            _shares(bins, each[rows], slice_of[rows], len(sliced)) for each in (in_slice, in_pool)
        )
        for found, values in zip(result, (distance(slices, whole), distance(pools, slices)), strict=True):
            for each, value in zip(sliced.tolist(), values.round(4).tolist(), strict=True):
                if each in found:
                    found[each].append(Distance(name, measure, value))
    return result


def _binned(lengths: Counts, values: pa.Array) -> tuple[Indices, Indices, bool]:
    """Each value's record and bin, and whether they are numbers. A record without a value counts in bin 0."""
    records, rows = len(lengths), owners(lengths)
    # A feature list is a list of lists.
    if pa.types.is_large_list(values.type) or pa.types.is_null(values.type):
        lengths, values = unpack(values)
        rows = np.repeat(rows, lengths)
    is_number = values.type != pa.large_binary()
    bins = _by_decile(values.to_numpy()) if is_number else _by_frequency(values.to_pylist())
    lacking = np.flatnonzero(np.bincount(rows, minlength=records) == 0)
    return np.append(rows, lacking), np.append(bins, np.zeros_like(lacking)), is_number


def _by_decile(numbers: Array) -> Indices:
    """TFDV's bins have equal widths. One outlier puts nearly everything into one of those, so ours are deciles."""
    known = ~np.isnan(numbers)
    ordered = np.sort(numbers[known])
    cuts = ordered[len(ordered) * np.arange(1, 10) // 10] if len(ordered) else ordered
    # With both searches, a number that is frequent enough to be a decile has a bin of its own.
    return known * (1 + cuts.searchsorted(numbers) + cuts.searchsorted(numbers, "right"))


def _by_frequency(values: list[bytes]) -> Indices:
    """Values that occur once share a bin, so that paths and images do not seem to set records apart."""
    frequent = collections.Counter(values).most_common(_FREQUENT_VALUES)
    bins = {value: number for number, (value, count) in enumerate(frequent, 2) if count > 1}
    return np.array([bins.get(value, 1) for value in values], np.int64)


def _shares(bins: Indices, chosen: Mask, group: Indices, groups: int) -> Floats:
    """By group and bin, the share of the group's chosen values."""
    width = int(bins.max()) + 1
    counts = np.bincount((group * width + bins)[chosen], minlength=groups * width).reshape(groups, width)
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def _l_infinity(a: Floats, b: Floats) -> Floats:
    return np.abs(a - b).max(axis=1)


def _jensen_shannon(a: Floats, b: Floats) -> Floats:
    """In bits."""
    both = np.stack(np.broadcast_arrays(a, b))
    ratios = np.divide(both, both.mean(axis=0), out=np.ones_like(both), where=both > 0)
    return np.maximum((both * np.log2(ratios)).sum(axis=(0, 2)) / 2, 0)
