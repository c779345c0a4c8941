"""TFDV's statistics of a sample. This is the only module that imports TFDV, and with it TensorFlow."""

from collections.abc import Sequence

import pyarrow as pa
import tensorflow_data_validation as tfdv
from google.protobuf.message import Message
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from tfx_balance.records import decoding
from tfx_balance.records.values import SEQUENCES

_COUNT_FIELDS = {"num_non_missing", "num_missing", "tot_num_values", "num_zeros", "num_nan"}
_COUNT_FIELDS |= {"sample_count", "frequency", "invalid_utf8_count"}


def describe(
    batch: pa.RecordBatch, features: Sequence[str], schema: bytes, *, records: int, ranked_values: int
) -> bytes:
    """A serialised DatasetFeatureStatistics of these features.

    Args:
        records: How many records the batch is a sample of. Its counts are scaled up to them.
        ranked_values: How many values of a categorical feature are listed with their counts.
    """
    wanted = set(features)
    chosen = [each for each in decoding.columns_of(batch) if each[0] in wanted]
    dataset = statistics_pb2.DatasetFeatureStatistics()
    if chosen:
        # TFDV's one public way to work in memory takes a data frame, where feature lists cannot be nested.
        frame = pa.table({name: column for name, column, _ in chosen}).to_pandas(ignore_metadata=True)
        options = tfdv.StatsOptions(
            schema=_plain_features(schema),
            num_rank_histogram_buckets=ranked_values,
            use_sketch_based_topk_uniques=True,
        )
        dataset = tfdv.generate_statistics_from_dataframe(frame, options).datasets[0]
    _restore_strings(dataset, {name for name, column, _ in chosen if _holds_strings(column.type)})
    if in_sequence := {name for name, _, is_feature_list in chosen if is_feature_list}:
        _nest(dataset, in_sequence)
    dataset.features.sort(key=lambda feature: tuple(feature.path.step))
    if batch.num_rows < records:
        _scale(dataset, records / batch.num_rows)
    dataset.num_examples = records
    return bytes(dataset.SerializeToString())


def _plain_features(serialized: bytes) -> schema_pb2.Schema:
    """The part of a schema that says which features are categorical or bytes.

    Checking sparse, weighted and natural-language features is StatisticsGen's job.
    """
    schema = schema_pb2.Schema()
    for feature in schema_pb2.Schema.FromString(serialized).feature:
        schema.feature.extend(feature.struct_domain.feature if feature.name == SEQUENCES else [feature])
    for feature in schema.feature:
        if feature.HasField("natural_language_domain"):
            feature.ClearField("natural_language_domain")
            if feature.type == schema_pb2.INT:
                feature.int_domain.is_categorical = True
    return schema


def _holds_strings(column: pa.DataType) -> bool:
    return (
        _holds_strings(column.value_type) if pa.types.is_large_list(column) else column == pa.large_binary()
    )


def _restore_strings(dataset: statistics_pb2.DatasetFeatureStatistics, strings: set[str]) -> None:
    """In a data frame, lists of strings that are all empty lose their type, and TFDV takes them for floats."""
    for feature in dataset.features:
        if feature.path.step[0] in strings and feature.HasField("num_stats"):
            common = feature.num_stats.common_stats.SerializeToString()
            feature.type = statistics_pb2.FeatureNameStatistics.STRING
            feature.string_stats.common_stats.ParseFromString(common)


def _nest(dataset: statistics_pb2.DatasetFeatureStatistics, feature_lists: set[str]) -> None:
    """Puts the feature lists of SequenceExamples under one struct, as StatisticsGen does."""
    for feature in dataset.features:
        if feature.path.step[0] in feature_lists:
            feature.path.step.insert(0, SEQUENCES)
    struct = dataset.features.add(
        type=statistics_pb2.FeatureNameStatistics.STRUCT, path={"step": [SEQUENCES]}
    )
    common = struct.struct_stats.common_stats
    common.num_non_missing = common.tot_num_values = dataset.num_examples
    common.min_num_values = common.max_num_values = common.avg_num_values = 1


def _scale(message: Message, factor: float) -> None:
    for field, value in message.ListFields():
        if field.name in _COUNT_FIELDS:
            scaled = value * factor
            setattr(message, field.name, round(scaled) if isinstance(value, int) else scaled)
        elif field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                _scale(part, factor)
