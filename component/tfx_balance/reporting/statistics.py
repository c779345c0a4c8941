"""The study of features on samples of each split: our comparisons, and TFDV's statistics if they are asked for.

The samples are bounded, and so is the cost, whatever the data. Each takes the first records of each stratum's random
order, so it is uniform and seeded.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from tfx_balance.arrays import Array, Counts, Floats, Indices, Mask, ceil_div, owners, ranges
from tfx_balance.planning.plan import LABELLED, UNLABELLED, Plan
from tfx_balance.planning.settings import Settings
from tfx_balance.records import decoding
from tfx_balance.records.columns import Decoded, unpack
from tfx_balance.records.values import FeatureProfile
from tfx_balance.reporting import suspects
from tfx_balance.reporting.suspects import Suspects
from tfx_balance.strata import NO_CLASS
from tfx_balance.writing.outcome import Outcome, ReadSample, SampleTask

MOST_FEATURES = 5_000

# A slice, as TFDV calls it, is the sample of one stratum.
MOST_SLICES = 50

# Only the first splits have slices. With more splits than this, the samples shrink: with twice as many, to half.
FULL_SPLITS = 4

# TFDV takes about 3 ms for each feature of each dataset, however few its records. These bound their number over
# all splits.
FEATURES_OF_SPLITS, FEATURES_OF_SLICES = 20_000, 5_000

# A decoded sample has an entry for each record and feature, also where the record lacks the feature. So wide data gets
# fewer records: 10,000 with 100 features. More than the usual entries are allowed only to reach enough records.
_USUAL_ENTRIES, _MOST_ENTRIES = 1_000_000, 10_000_000
_ENOUGH_RECORDS, _LEAST_RECORDS = 1_000, 20

# How many values of a categorical feature are listed with their counts. SchemaGen takes its domains from
# those of "All Examples".
_RANKED_IN_ALL, _RANKED_IN_SLICE = 1_000, 100

# A string feature is compared by this many of its most frequent values. All others count as one.
_FREQUENT_VALUES = 100

# Fewer records than this are far from any others by chance alone.
_LEAST_COMPARED = 10


class Size(NamedTuple):
    """The most records and bytes in the sample of a whole split, and in that of one stratum."""

    records: int
    bytes: int
    slice_records: int
    slice_bytes: int


COMPARED = Size(2_000, 2 << 20, 500, 256 << 10)
EXAMINED = Size(10_000, 4 << 20, 1_000, 512 << 10)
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
    """For our comparisons, by split: the main one, and those that keep only a few records of some stratum."""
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


class Description(NamedTuple):
    """TFDV's serialised statistics of a split, and by stratum those of its slices.

    Attributes:
        features, slice_features: How many "All Examples" and a slice describe.
        features_left_out: How many more the data has.
    """

    sample: Sample
    all_examples: bytes
    slices: dict[int, bytes]
    features: int
    slice_features: int
    features_left_out: int


class SplitStatistics(NamedTuple):
    split: int
    comparison: Comparison | None = None
    description: Description | None = None
    suspects: Suspects | None = None


def suspects_of(outcome: Outcome) -> Suspects | None:
    return next((each.suspects for each in outcome.sampled if each.suspects), None)


@dataclasses.dataclass
class Examination:
    """The search for columns that leak, on the main split. `counts` has its sample's records of each stratum."""

    split: int
    counts: Counts
    classes: Indices
    names: list[str]
    label_key: str
    keys: set[str]

    @classmethod
    def of(cls, outcome: Outcome, settings: Settings) -> "Examination":
        plan, features, keys = outcome.plan, outcome.features, _keys(settings)
        split, skipped = main_split(plan), {*keys, *outcome.label_sources, *outcome.derived}
        counts = _choose(plan, [split], max(len(features), 1), EXAMINED)[split].counts
        counts[UNLABELLED] = 0
        names = sorted(name for name in features.keys() - skipped if not features[name].in_sequence)
        classes = np.repeat(np.array(plan.strata.class_of, np.int64) - NO_CLASS, counts[LABELLED])
        apart = {*keys, *outcome.derived} - set(settings.attributes)
        return cls(split, counts, classes, names[: suspects.MOST_COLUMNS], settings.label_key, apart)

    def __call__(self, read: ReadSample) -> Suspects | None:
        if not (self.names and len(self.classes)):
            return None
        return suspects.find(read(self.counts), self.classes, self.names, self.label_key, self.keys)


def _keys(settings: Settings) -> set[str]:
    """The features that an argument names. A model does not learn from keys, which would hide what matters."""
    return {name for _, name in [*settings.named_features, ("", settings.sample_weight_key)] if name}


def tasks(outcome: Outcome, settings: Settings, schema: schema_pb2.Schema | None) -> list[SampleTask]:
    """One for each split that has a sample. Each gives a `SplitStatistics`."""
    plan, features, keys = outcome.plan, outcome.features, _keys(settings)
    compared = to_compare(plan, len(features))
    described = to_describe(plan, len(features)) if settings.feature_statistics else {}
    by_presence = sorted(features, key=lambda name: (-features[name].present, name))
    ranked = list(dict.fromkeys([settings.label_key, *settings.attributes, *by_presence]))
    chosen = ranked[:MOST_FEATURES]
    study = functools.partial(
        _Study,
        compared_features={name: features[name] for name in chosen if name not in keys},
        described_features=chosen,
        slice_features=chosen[: slice_features(described)],
        features_left_out=len(ranked) - len(chosen),
        schema=schema.SerializeToString() if schema else b"",
    )
    work = [
        study(
            s, f"split '{plan.splits[s]}'", plan.natural[s], plan.kept[s], compared.get(s), described.get(s)
        )
        for s in compared | described
    ]
    # The main split comes first.
    work[0].examination = Examination.of(outcome, settings)
    return [SampleTask(each.split, each.counts, each) for each in work]


@dataclasses.dataclass
class _Study:
    """The work on one split's samples, which is sent to a worker."""

    split: int
    source: str
    natural: Counts
    kept: Counts
    compared: Sample | None
    described: Sample | None
    compared_features: dict[str, FeatureProfile]
    described_features: list[str]
    slice_features: list[str]
    features_left_out: int
    schema: bytes
    examination: Examination | None = None

    @property
    def counts(self) -> Counts:
        samples = (self.compared, self.described, self.examination)
        return np.max([sample.counts for sample in samples if sample], axis=0)

    def __call__(self, read: ReadSample) -> SplitStatistics:
        comparison = None
        if self.compared:
            batch = decoding.decode_values(read(self.compared.counts), self.source)
            comparison = _compare(batch, self.compared, self.kept, self.compared_features)
        description = self._describe(self.described, read) if self.described else None
        return SplitStatistics(
            self.split, comparison, description, self.examination(read) if self.examination else None
        )

    def _describe(self, sample: Sample, read: ReadSample) -> Description:
        # TFDV is optional, and importing it takes seconds.
        from tfx_balance.reporting import feature_statistics

        def describe(counts: Counts, features: list[str], records: int, ranked_values: int) -> bytes:
            batch = decoding.decode(read(counts).to_pylist(), self.source)
            return feature_statistics.describe(
                batch, features, self.schema, records=records, ranked_values=ranked_values
            )

        features, in_slice = self.described_features, self.slice_features
        all_examples = describe(sample.in_all, features, int(self.natural.sum()), _RANKED_IN_ALL)
        slices = {}
        for stratum in sample.sliced.tolist():
            counts = np.where(np.arange(len(self.natural)) == stratum, sample.in_slice, 0)
            slices[stratum] = describe(counts, in_slice, int(self.natural[stratum]), _RANKED_IN_SLICE)
        return Description(
            sample,
            all_examples,
            slices,
            len(features),
            len(in_slice) if slices else 0,
            self.features_left_out,
        )


def _compare(
    batch: Decoded, sample: Sample, kept: Counts, features: Mapping[str, FeatureProfile]
) -> Comparison:
    """How far each feature of a stratum is from that of all records, and that of its pool from the stratum's.

    The measures are the two that TFDV uses for drift. Both go from 0, for alike, to 1. `batch` holds the sample,
    stratum after stratum. A pool is the first `kept` records of the same order.
    """
    sliced, stratum, rank = sample.sliced, owners(sample.counts), ranges(0, sample.counts)
    in_all, in_slice = rank < sample.in_all[stratum], rank < sample.in_slice[stratum]
    in_pool, slice_of = in_slice & (rank < kept[stratum]), sliced.searchsorted(stratum)
    result = Comparison(
        {int(s): [] for s in sliced if sample.in_slice[s] >= _LEAST_COMPARED},
        {int(s): [] for s in sliced if 0 < kept[s] < sample.in_slice[s]},
    )
    for name, profile in features.items():
        rows, bins, is_number = _binned(*batch.values(name, profile.in_sequence))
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
