"""The work on samples that the writer runs for the report: our comparisons, and TFDV's statistics if asked."""

import dataclasses
from typing import NamedTuple

import numpy as np
from tensorflow_metadata.proto.v0 import schema_pb2

from tfx_balance.arrays import Counts
from tfx_balance.planning.plan import Plan
from tfx_balance.planning.settings import Settings
from tfx_balance.records import decoding
from tfx_balance.records.values import FeatureProfile
from tfx_balance.reporting import comparison, samples
from tfx_balance.reporting.comparison import Comparison
from tfx_balance.reporting.samples import Sample
from tfx_balance.writing.outcome import ReadSample, SampleTask

# The values of a category that are listed with their counts. SchemaGen takes domains from "All Examples".
_RANKED_IN_ALL, _RANKED_IN_SLICE = 1_000, 100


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
    comparison: Comparison | None
    description: Description | None


def tasks(
    plan: Plan, features: dict[str, FeatureProfile], settings: Settings, schema: schema_pb2.Schema | None
) -> list[SampleTask]:
    """One for each split that has a sample. Each gives a `SplitStatistics`."""
    compared = samples.to_compare(plan, len(features))
    described = samples.to_describe(plan, len(features)) if settings.feature_statistics else {}
    by_presence = sorted(features, key=lambda name: (-features[name].present, name))
    ranked = list(dict.fromkeys([settings.label_key, *settings.attributes, *by_presence]))
    chosen = ranked[: samples.MOST_FEATURES]
    # A model does not learn from keys, which would only hide the features that matter.
    keys = {settings.sample_weight_key, *(name for _, name in settings.named_features)}
    not_keys = {name: features[name] for name in chosen if name not in keys}
    serialized_schema = schema.SerializeToString() if schema else b""
    in_slice = samples.slice_features(described)
    work = [
        _StudySplit(
            split=split,
            source=f"split '{plan.splits[split]}'",
            natural=plan.natural[split],
            kept=plan.kept[split],
            compared=compared.get(split),
            compared_features=not_keys,
            described=described.get(split),
            described_features=chosen,
            slice_features=in_slice,
            features_left_out=len(ranked) - len(chosen),
            schema=serialized_schema,
        )
        for split in compared | described
    ]
    return [SampleTask(each.split, each.counts, each) for each in work]


@dataclasses.dataclass
class _StudySplit:
    """It is sent to a worker. `described_features` has those first that a slice keeps if not all fit."""

    split: int
    source: str
    natural: Counts
    kept: Counts
    compared: Sample | None
    compared_features: dict[str, FeatureProfile]
    described: Sample | None
    described_features: list[str]
    slice_features: int
    features_left_out: int
    schema: bytes

    @property
    def counts(self) -> Counts:
        return np.max([sample.counts for sample in (self.compared, self.described) if sample], axis=0)

    def __call__(self, read: ReadSample) -> SplitStatistics:
        return SplitStatistics(
            self.split,
            self._compare(self.compared, read) if self.compared else None,
            self._describe(self.described, read) if self.described else None,
        )

    def _compare(self, sample: Sample, read: ReadSample) -> Comparison:
        batch = decoding.decode_values(read(sample.counts), self.source)
        return comparison.compare(batch, sample, self.kept, self.compared_features)

    def _describe(self, sample: Sample, read: ReadSample) -> Description:
        # TFDV is optional, and importing it takes seconds.
        from tfx_balance.reporting import feature_statistics

        def describe(counts: Counts, features: list[str], records: int, ranked_values: int) -> bytes:
            batch = decoding.decode(read(counts).to_pylist(), self.source)
            return feature_statistics.describe(
                batch, features, self.schema, records=records, ranked_values=ranked_values
            )

        features, in_slice = self.described_features, self.described_features[: self.slice_features]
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
