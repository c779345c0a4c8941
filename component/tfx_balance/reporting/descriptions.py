"""Runs TFDV on a sample. This is the only module that imports it, and with it TensorFlow."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tensorflow_data_validation import types
from tensorflow_data_validation.statistics import stats_impl
from tensorflow_data_validation.statistics.generators import (
    basic_stats_generator,
    top_k_uniques_sketch_stats_generator,
)
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from tfx_balance.reporting import histograms
from tfx_balance.reporting.distances import Distribution, Path

# The sizes that TFDV gives its sketches of frequent and of distinct values.
_FREQUENT_SKETCH, _DISTINCT_SKETCH = 1024, 16384
_TOP_VALUES = 20


@dataclasses.dataclass
class Description:
    dataset: statistics_pb2.DatasetFeatureStatistics
    distributions: dict[Path, Distribution]


class Describer:
    """TFDV's two standard generators, which ask of a schema only which features are categories or bytes.

    Its other generators check sparse, weighted and natural-language features, which is StatisticsGen's job.
    """

    def __init__(self, schema: schema_pb2.Schema | None, ranked_values: int) -> None:
        no_histograms = types.PerFeatureStatsConfig([], types.PerFeatureStatsConfig.INCLUDE)
        self._generators = [
            basic_stats_generator.BasicStatsGenerator(schema=schema, feature_config=no_histograms),
            top_k_uniques_sketch_stats_generator.TopKUniquesSketchStatsGenerator(
                schema=schema,
                num_top_values=_TOP_VALUES,
                num_rank_histogram_buckets=ranked_values,
                num_misragries_buckets=_FREQUENT_SKETCH,
                num_kmv_buckets=_DISTINCT_SKETCH,
                length_counter_sampling_rate=0,
            ),
        ]

    def describe(self, batch: pa.RecordBatch) -> Description:
        partial = [each.add_input(each.create_accumulator(), batch) for each in self._generators]
        dataset = stats_impl.extract_statistics_output(partial, self._generators).datasets[0]
        dataset.num_examples = batch.num_rows
        dataset.features.sort(key=lambda feature: tuple(feature.path.step))
        columns = dict(_leaves(batch))
        distributions = {}
        for feature in dataset.features:
            path = tuple(feature.path.step)
            if path in columns and len(found := _complete(feature, columns[path])):
                distributions[path] = found
        return Description(dataset, distributions)


def paths(batch: pa.RecordBatch) -> list[Path]:
    return [path for path, _ in _leaves(batch)]


def select(batch: pa.RecordBatch, chosen: Sequence[Path]) -> pa.RecordBatch:
    """The batch with only these features."""
    wanted, columns = set(chosen), {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if not pa.types.is_struct(column.type):
            if (name,) in wanted:
                columns[name] = column
        elif fields := {
            f.name: column.field(i) for i, f in enumerate(column.type) if (name, f.name) in wanted
        }:
            columns[name] = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return pa.RecordBatch.from_pydict(columns) if columns else batch


def _leaves(batch: pa.RecordBatch) -> Iterator[tuple[Path, pa.Array]]:
    """The feature lists of SequenceExamples are the fields of one column."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_struct(column.type):
            yield from (((name, field.name), column.field(i)) for i, field in enumerate(column.type))
        else:
            yield (name,), column


def _complete(feature: statistics_pb2.FeatureNameStatistics, column: pa.Array) -> Distribution:
    """Adds the histograms that TFDV was spared, and returns the feature's distribution, which may be empty."""
    stats = getattr(feature, feature.WhichOneof("stats"))
    if not stats.common_stats.num_non_missing:
        return {}
    lengths = pc.list_value_length(column).drop_null().to_numpy()
    values = column.flatten()
    if pa.types.is_large_list(values.type):
        # A feature list. TFDV counts its values by record, over all its steps.
        in_steps = np.concatenate([[0], pc.list_value_length(values).fill_null(0).to_numpy()]).cumsum()
        lengths, values = np.diff(in_steps[lengths.cumsum()], prepend=0), values.flatten()
    histograms.fill_quantiles(stats.common_stats.num_values_histogram, np.sort(lengths))

    if feature.HasField("string_stats"):
        total = stats.common_stats.tot_num_values
        return {bucket.label: bucket.sample_count / total for bucket in stats.rank_histogram.buckets}
    if not feature.HasField("num_stats"):
        return {}
    numbers = values.to_numpy()
    ordered = np.sort(numbers[~np.isnan(numbers)]).astype(np.float64)
    if len(ordered):
        histograms.add_histograms(stats, ordered, len(numbers) - len(ordered))
    return ordered
