"""Feature statistics of the natural data: computed on samples, scaled to the exact counts, and compared."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from google.protobuf.message import Message
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from tfx_balance.arrays import Counts
from tfx_balance.planning.plan import Plan
from tfx_balance.planning.settings import Settings
from tfx_balance.records import decoding
from tfx_balance.records.values import Seen
from tfx_balance.reporting import samples
from tfx_balance.reporting.distances import Distance, Distribution, Path, distances
from tfx_balance.reporting.samples import Sample
from tfx_balance.writing.outcome import ReadSample, SampleTask

Dataset: TypeAlias = statistics_pb2.DatasetFeatureStatistics

_COUNT_FIELDS = {"num_non_missing", "num_missing", "tot_num_values", "num_zeros", "num_nan"}
_COUNT_FIELDS |= {"sample_count", "frequency", "invalid_utf8_count"}

# The values of a category that are listed with their counts. SchemaGen takes domains from "All Examples".
_RANKED_IN_ALL, _RANKED_IN_SLICE = 1_000, 100


@dataclasses.dataclass
class SplitStatistics:
    """Datasets are serialised, and the dicts are by stratum.

    Attributes:
        features: How many "All Examples" describes.
        features_left_out: How many more its records have.
        from_all: In the main split, how far each slice is from "All Examples".
        drift: For a stratum whose pool is smaller than its slice, the feature in which they differ most.
    """

    sample: Sample
    all_examples: bytes
    features: int
    features_left_out: int
    slices: dict[int, bytes] = dataclasses.field(default_factory=dict)
    from_all: dict[int, list[Distance]] = dataclasses.field(default_factory=dict)
    drift: dict[int, Distance] = dataclasses.field(default_factory=dict)


def tasks(
    plan: Plan, features: dict[str, Seen], settings: Settings, schema: schema_pb2.Schema | None
) -> list[SampleTask]:
    """One for each split that has a sample."""
    keys = [plan.strata.label_key, *plan.strata.attributes]
    by_presence = sorted(features, key=lambda name: (-features[name].present, name))
    task = _DescribeSplit(
        plan.splits,
        plan.natural.sum(axis=1),
        samples.main_split(plan),
        keys,
        list(dict.fromkeys([*keys, *by_presence]))[: samples.MOST_FEATURES],
        schema.SerializeToString() if schema else None,
    )
    wanted = samples.wanted(plan, features, settings)
    return [
        SampleTask(sample.split, wanted[sample.split], functools.partial(task, sample))
        for sample in samples.choose(plan, features, settings)
    ]


@dataclasses.dataclass
class _DescribeSplit:
    """Holds one dataset's records at a time.

    Attributes:
        records: By split, all its records.
        keys: The features that make the strata, which therefore differ between them.
        preferred: Where not all features fit, these come first, so that all datasets describe the same ones.
    """

    splits: list[str]
    records: Counts
    main: int
    keys: list[str]
    preferred: list[str]
    schema: bytes | None

    def __call__(self, sample: Sample, read: ReadSample) -> SplitStatistics:
        # Importing TFDV takes seconds, which a run without feature statistics must not spend.
        from tfx_balance.reporting import descriptions

        schema = None if self.schema is None else schema_pb2.Schema.FromString(self.schema)
        rank = {name: i for i, name in enumerate(self.preferred)}

        def narrowed(batch: pa.RecordBatch, most: int) -> pa.RecordBatch:
            paths = sorted(descriptions.paths(batch), key=lambda path: (rank.get(path[-1], len(rank)), path))
            return descriptions.select(batch, paths[:most])

        batch = self._read(read, sample.split, sample.in_all)
        width = len(descriptions.paths(batch))
        whole = descriptions.Describer(schema, _RANKED_IN_ALL).describe(
            narrowed(batch, samples.MOST_FEATURES)
        )
        features = min(width, samples.MOST_FEATURES)
        all_examples = _scaled(whole.dataset, int(self.records[sample.split]))
        result = SplitStatistics(sample, all_examples, features, width - features)

        describer = descriptions.Describer(schema, _RANKED_IN_SLICE)
        for each in sample.slices:
            counts = np.zeros_like(sample.in_all)
            counts[each.stratum] = each.records
            batch = narrowed(self._read(read, sample.split, counts), sample.slice_features)
            part = describer.describe(batch)
            result.slices[each.stratum] = _scaled(part.dataset, each.natural)
            if sample.split == self.main:
                result.from_all[each.stratum] = self._distances(part.distributions, whole.distributions)
            # A pool is a head of the same order. One that is as large as the slice cannot differ from it.
            if 0 < each.kept < each.records:
                pool = describer.describe(batch.slice(0, each.kept))
                if found := self._distances(pool.distributions, part.distributions):
                    result.drift[each.stratum] = found[0]
        return result

    def _read(self, read: ReadSample, split: int, counts: Counts) -> pa.RecordBatch:
        return decoding.decode(read(counts).to_pylist(), f"split '{self.splits[split]}'")

    def _distances(
        self, part: Mapping[Path, Distribution], whole: Mapping[Path, Distribution]
    ) -> list[Distance]:
        return distances({path: each for path, each in part.items() if path[0] not in self.keys}, whole)


def _scaled(sample: Dataset, records: int) -> bytes:
    """Scales the counts of a sample up, so that presence and frequencies agree with `num_examples`."""

    def scale(message: Message, factor: float) -> None:
        for field, value in message.ListFields():
            if field.name in _COUNT_FIELDS:
                scaled = value * factor
                setattr(message, field.name, round(scaled) if isinstance(value, int) else scaled)
            elif field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    scale(part, factor)

    if sample.num_examples < records:
        scale(sample, records / sample.num_examples)
    sample.num_examples = records
    return bytes(sample.SerializeToString())
