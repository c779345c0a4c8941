"""TFDV statistics of the natural data: computed on samples, scaled to exact class counts, and compared."""

import dataclasses
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from google.protobuf.message import Message
from tensorflow_data_validation import constants
from tensorflow_data_validation.statistics import stats_impl, stats_options
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from tfx_balance import labels
from tfx_balance.planning.samples import ALL_EXAMPLES
from tfx_balance.reporting.distances import Distance, distances
from tfx_balance.reporting.outcome import Outcome

Dataset: TypeAlias = statistics_pb2.DatasetFeatureStatistics
DatasetList: TypeAlias = statistics_pb2.DatasetFeatureStatisticsList
Feature = statistics_pb2.FeatureNameStatistics

_COUNT_FIELDS = {"num_non_missing", "num_missing", "tot_num_values", "num_zeros", "num_nan"}
_COUNT_FIELDS |= {"sample_count", "frequency", "invalid_utf8_count"}
_TOP_VALUES = 20


@dataclasses.dataclass
class SplitStatistics:
    """The statistics of a split, and by class position what they show.

    Attributes:
        sampled: The records that TFDV saw for `ALL_EXAMPLES` and for each class with a slice.
        from_all: How far each such class is from "All Examples".
        drift: How far the kept records of a class are from the class.
    """

    proto: DatasetList
    sampled: dict[int, int]
    from_all: dict[int, list[Distance]]
    drift: dict[int, list[Distance]]


def describe(batch: pa.RecordBatch, schema: bytes) -> bytes:
    """Runs TFDV on a sample, and returns a serialised `Dataset`."""
    options = stats_options.StatsOptions(schema=schema_pb2.Schema.FromString(schema) if schema else None)
    return bytes(stats_impl.generate_statistics_in_memory(batch, options).datasets[0].SerializeToString())


def split_statistics(outcome: Outcome, split: int, label_key: str) -> SplitStatistics:
    natural = outcome.plan.natural[split]
    samples = {
        number: {name: Dataset.FromString(data.tobytes()) for name, data in described.items()}
        for number, described in outcome.samples[split].items()
    }
    sampled = {number: sample["natural"].num_examples for number, sample in samples.items()}
    everything = samples.pop(ALL_EXAMPLES, {"natural": Dataset()})["natural"]
    from_all = {c: distances(sample["natural"], everything, label_key) for c, sample in samples.items()}
    drift = {c: distances(s["kept"], s["natural"], label_key) for c, s in samples.items() if "kept" in s}

    proto = DatasetList()
    proto.datasets.append(_scaled(everything, "All Examples", int(natural.sum())))
    _set_class_counts(proto.datasets[0], outcome, split, label_key)
    for position, sample in samples.items():
        name = labels.display(f"{label_key}_{outcome.plan.labels[position]}")
        proto.datasets.append(_scaled(sample["natural"], name, int(natural[position])))
    return SplitStatistics(proto, sampled, from_all, drift)


def _scaled(sample: Dataset, name: str, records: int) -> Dataset:
    """Scales the counts of a sample up, so that presence and frequencies agree with `num_examples`."""

    def scale(message: Message, factor: float) -> None:
        for field, value in message.ListFields():
            if field.name in _COUNT_FIELDS:
                setattr(
                    message, field.name, round(value * factor) if isinstance(value, int) else value * factor
                )
            elif field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    scale(part, factor)

    if 0 < sample.num_examples < records:
        scale(sample, records / sample.num_examples)
    sample.name, sample.num_examples = name, records
    return sample


def _set_class_counts(dataset: Dataset, outcome: Outcome, split: int, label_key: str) -> None:
    """Gives the label feature the exact count of every class, which a sample may have missed."""
    natural = outcome.plan.natural[split]
    is_text = outcome.label_kind == "string"
    feature = next((f for f in dataset.features if f.path.step[0] == label_key), None)
    if feature is None:
        kind = {"string": Feature.STRING, "int64": Feature.INT, "float32": Feature.FLOAT}[outcome.label_kind]
        feature = dataset.features.add(type=kind)
        feature.path.step.append(label_key)
        common = (feature.string_stats if is_text else feature.num_stats).common_stats
        common.num_non_missing = common.tot_num_values = natural[:-1].sum()
        common.num_missing = natural[-1]
        common.min_num_values = common.max_num_values = common.avg_num_values = 1

    present = np.argsort(-natural[:-1], kind="stable")[: np.count_nonzero(natural[:-1])]
    counts = {labels.display(outcome.plan.labels[i]): float(natural[i]) for i in present}
    _fill(feature.custom_stats.add(name="class_counts").rank_histogram, counts)
    if is_text:
        # SchemaGen takes a domain from these, so they are spelled as TFDV spells them.
        stats = feature.string_stats
        ignored = {b.label: b.sample_count for b in stats.rank_histogram.buckets}
        counts = {}
        for i in present:
            text = _as_tfdv_spells(str(outcome.plan.labels[i]))
            counts[text] = counts.get(text, 0.0) + float(natural[i])
        counts = dict(sorted((ignored | counts).items(), key=lambda item: -item[1]))
        stats.unique = len(counts)
        _fill(stats.rank_histogram, counts)
        del stats.top_values[:]
        for text in list(counts)[:_TOP_VALUES]:
            stats.top_values.add(value=text, frequency=counts[text])


def _as_tfdv_spells(text: str) -> str:
    return str(constants.NON_UTF8_PLACEHOLDER) if any("\ud800" <= char <= "\udfff" for char in text) else text


def _fill(histogram: statistics_pb2.RankHistogram, counts: dict[str, float]) -> None:
    histogram.Clear()
    for rank, (text, count) in enumerate(counts.items()):
        histogram.buckets.add(low_rank=rank, high_rank=rank, label=text, sample_count=count)
