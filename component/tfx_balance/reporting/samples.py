"""Which records TFDV sees.

Its cost grows with the values that it reads, and with the descriptions that it writes: one for each feature
of each dataset. Both are bounded here, whatever the number of features, strata and splits.
"""

import dataclasses

import numpy as np

from tfx_balance.arrays import Counts, Indices, ceil_div
from tfx_balance.planning.plan import LABELLED, Plan
from tfx_balance.planning.settings import Settings
from tfx_balance.records.values import Seen

MOST_FEATURES = 5_000

# A split's "All Examples", and one slice.
ALL_RECORDS, ALL_BYTES = 50_000, 32 << 20
SLICE_RECORDS, SLICE_BYTES = 2_000, 4 << 20
MOST_SLICES = 50

# This many splits have slices and full samples. With more splits, all share the records of this many.
FULL_SPLITS = 4

# Over all splits: for "All Examples", and as many again for slices.
MOST_DESCRIPTIONS = FULL_SPLITS * MOST_FEATURES

# A decoded sample has a cell for each record and feature, also where the record lacks the feature. A wide one
# gets fewer records, to keep to the usual number of cells, and more cells only for the sake of enough records.
_USUAL_CELLS, _MOST_CELLS = 1_000_000, 10_000_000
_ENOUGH_RECORDS, _LEAST_RECORDS = 1_000, 20


@dataclasses.dataclass
class Slice:
    """The first `records` of a stratum that has `natural` records in all, of which `kept` are in its pool."""

    stratum: int
    records: int
    natural: int
    kept: int


@dataclasses.dataclass
class Sample:
    """What TFDV sees of a split. A sample is the head of a stratum's random order, so it is uniform and seeded.

    Attributes:
        in_all: By stratum, the records in "All Examples", which has the natural mix.
        slice_features: The most features that a slice describes.
    """

    split: int
    in_all: Counts
    slices: list[Slice]
    slice_features: int


def wanted(plan: Plan, features: dict[str, Seen], settings: Settings) -> Counts:
    """By split and stratum, with the unlabelled last: how many records the writer must set aside."""
    counts = np.zeros_like(plan.natural)
    for sample in choose(plan, features, settings):
        counts[sample.split] = sample.in_all
        for each in sample.slices:
            counts[sample.split, each.stratum] = max(each.records, sample.in_all[each.stratum])
    return counts


def main_split(plan: Plan) -> int:
    """The split that others are compared with."""
    return plan.splits.index("train") if "train" in plan.splits else int(plan.natural.sum(axis=1).argmax())


def choose(plan: Plan, features: dict[str, Seen], settings: Settings) -> list[Sample]:
    """A sample for the main split, and then for as many of the others as the bounds allow, in their order."""
    if not settings.feature_statistics:
        return []
    width, main = max(len(features), 1), main_split(plan)
    splits = [main, *(split for split in range(len(plan.splits)) if split != main)]
    del splits[MOST_DESCRIPTIONS // min(width, MOST_FEATURES) :]
    share = min(1.0, FULL_SPLITS / len(splits))
    by_width = max(_USUAL_CELLS // width, min(_ENOUGH_RECORDS, _MOST_CELLS // width), _LEAST_RECORDS)
    most_records = max(int(min(ALL_RECORDS, by_width) * share), _LEAST_RECORDS)

    sliced = _sliced_strata(plan)
    # The slices of a wide split share the records of two "All Examples".
    in_slice = min(SLICE_RECORDS, by_width, max(2 * by_width // max(len(sliced), 1), _LEAST_RECORDS))
    slices = {split: _slices(plan, split, sliced, in_slice) for split in splits[:FULL_SPLITS]}
    slice_features = min(MOST_DESCRIPTIONS // max(sum(map(len, slices.values())), 1), MOST_FEATURES)
    return [
        Sample(
            split,
            _natural_mix(plan, split, most_records, int(ALL_BYTES * share)),
            slices.get(split, []),
            slice_features,
        )
        for split in splits
    ]


def _natural_mix(plan: Plan, split: int, most_records: int, most_bytes: int) -> Counts:
    natural = plan.natural[split]
    records = int(natural.sum())
    size = min(records, most_records, ceil_div(most_bytes * records, int(natural @ plan.record_bytes)))
    # Rounding the running total gives each stratum its share within one record, and exactly `size` in all.
    return np.diff((np.cumsum(natural) * size + records // 2) // records, prepend=0)


def _sliced_strata(plan: Plan) -> Indices:
    """The largest and the smallest of those that have records."""
    totals = plan.natural[:, LABELLED].sum(axis=0)
    by_size = np.argsort(totals, kind="stable")[np.count_nonzero(totals == 0) :]
    return np.union1d(by_size[: MOST_SLICES // 2], by_size[-MOST_SLICES // 2 :])


def _slices(plan: Plan, split: int, strata: Indices, most_records: int) -> list[Slice]:
    return [
        Slice(
            stratum,
            min(natural, most_records, ceil_div(SLICE_BYTES, int(plan.record_bytes[stratum]))),
            natural,
            int(plan.kept[split, stratum]),
        )
        for stratum in strata.tolist()
        if (natural := int(plan.natural[split, stratum]))
    ]
