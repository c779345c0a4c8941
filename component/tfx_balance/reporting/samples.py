"""Which records the features are studied on, so that the cost is bounded whatever the data.

A sample takes the first records of each stratum's random order, so it is uniform and seeded.
"""

from typing import NamedTuple

import numpy as np

from tfx_balance.arrays import Counts, Indices, ceil_div
from tfx_balance.planning.plan import LABELLED, Plan

MOST_FEATURES = 5_000
MOST_SLICES = 50

# This many splits have slices and full samples. With more splits, all share the records of this many.
FULL_SPLITS = 4

# TFDV takes about 3 ms for each feature of each dataset, however few its records. These bound their number over
# all splits.
FEATURES_OF_SPLITS, FEATURES_OF_SLICES = 20_000, 5_000

# A decoded sample has an entry for each record and feature, also where the record lacks the feature. A wide one
# gets fewer records, to keep to the usual number of entries, and more entries only for the sake of enough records.
_USUAL_ENTRIES, _MOST_ENTRIES = 1_000_000, 10_000_000
_ENOUGH_RECORDS, _LEAST_RECORDS = 1_000, 20


class Size(NamedTuple):
    """The most records and bytes in the sample of a whole split, and in that of one stratum."""

    records: int
    bytes: int
    slice_records: int
    slice_bytes: int


COMPARED = Size(2_000, 2 << 20, 500, 256 << 10)
DESCRIBED = Size(50_000, 32 << 20, 2_000, 4 << 20)


class Sample(NamedTuple):
    """Records of one split, counted by stratum with the unlabelled last.

    Attributes:
        in_all: Those that stand for the whole split, in its natural mix.
        in_slice: Those that stand for the stratum alone, or 0 if it has no slice.
    """

    in_all: Counts
    in_slice: Counts

    @property
    def counts(self) -> Counts:
        return np.maximum(self.in_all, self.in_slice)

    @property
    def sliced(self) -> Indices:
        return np.flatnonzero(self.in_slice)


def main_of(splits: list[str], records: list[int]) -> int:
    """The split that others are compared with: "train", or else the largest."""
    return splits.index("train") if "train" in splits else int(np.argmax(records))


def main_split(plan: Plan) -> int:
    return main_of(plan.splits, plan.natural.sum(axis=1).tolist())


def to_compare(plan: Plan, width: int) -> dict[int, Sample]:
    """For `comparison`, by split: the main one, and those that keep only a few records of some stratum."""
    few_kept = (plan.kept > 0) & (plan.kept < np.minimum(plan.natural, COMPARED.slice_records))
    splits = dict.fromkeys([main_split(plan), *np.flatnonzero(few_kept.any(axis=1)).tolist()])
    return _choose(plan, list(splits)[:FULL_SPLITS], max(width, 1), COMPARED)


def to_describe(plan: Plan, width: int) -> dict[int, Sample]:
    """For TFDV, by split: the main one, and then as many of the others as the bounds allow."""
    width, splits = max(width, 1), dict.fromkeys([main_split(plan), *range(len(plan.splits))])
    return _choose(plan, list(splits)[: FEATURES_OF_SPLITS // min(width, MOST_FEATURES)], width, DESCRIBED)


def slice_features(described: dict[int, Sample]) -> int:
    """The most features that TFDV describes in each of these samples' slices."""
    return FEATURES_OF_SLICES // max(sum(len(sample.sliced) for sample in described.values()), 1)


def _choose(plan: Plan, splits: list[int], width: int, size: Size) -> dict[int, Sample]:
    by_width = max(_USUAL_ENTRIES // width, min(_ENOUGH_RECORDS, _MOST_ENTRIES // width), _LEAST_RECORDS)
    records, share = min(size.records, by_width), min(1.0, FULL_SPLITS / len(splits))
    sliced = _largest_and_smallest(plan)
    # A split's slices share twice the records of its whole sample.
    each = min(size.slice_records, by_width, max(2 * records // max(len(sliced), 1), _LEAST_RECORDS))
    in_slice = np.zeros_like(plan.record_bytes)
    in_slice[sliced] = np.minimum(each, ceil_div(size.slice_bytes, plan.record_bytes[sliced]))
    return {
        split: Sample(
            _natural_mix(plan, split, max(int(records * share), _LEAST_RECORDS), int(size.bytes * share)),
            np.minimum(plan.natural[split], in_slice if position < FULL_SPLITS else 0),
        )
        for position, split in enumerate(splits)
    }


def _natural_mix(plan: Plan, split: int, most_records: int, most_bytes: int) -> Counts:
    natural = plan.natural[split]
    records = int(natural.sum())
    size = min(records, most_records, ceil_div(most_bytes * records, int(natural @ plan.record_bytes)))
    # Rounding the running total gives each stratum its share within one record, and exactly `size` in all.
    return np.diff((np.cumsum(natural) * size + records // 2) // records, prepend=0)


def _largest_and_smallest(plan: Plan) -> Indices:
    """The strata that get a slice. Empty ones get none."""
    totals = plan.natural[:, LABELLED].sum(axis=0)
    by_size = np.argsort(totals, kind="stable")[np.count_nonzero(totals == 0) :]
    return np.union1d(by_size[: MOST_SLICES // 2], by_size[-MOST_SLICES // 2 :])
