"""Assembles a split's file of `class_statistics`, with the exact count of every class."""

import collections
from typing import TypeAlias

import numpy as np
from tensorflow_metadata.proto.v0 import statistics_pb2

from tfx_balance import labels
from tfx_balance.arrays import Counts, Indices
from tfx_balance.planning.plan import LABELLED
from tfx_balance.reporting.names import Names, distinct, has_own_strata, value_text
from tfx_balance.reporting.statistics import Description
from tfx_balance.strata import NO_CLASS, Strata
from tfx_balance.writing.outcome import Outcome

Dataset: TypeAlias = statistics_pb2.DatasetFeatureStatistics
_Feature = statistics_pb2.FeatureNameStatistics

_TYPES = {"string": _Feature.STRING, "int64": _Feature.INT, "float32": _Feature.FLOAT}
_TOP_VALUES = 20

# What TFDV writes for a value that is not UTF-8.
NOT_UTF8 = "__BYTES_VALUE__"


def assemble(
    outcome: Outcome, names: Names, split: int, description: Description | None
) -> statistics_pb2.DatasetFeatureStatisticsList:
    plan = outcome.plan
    result = statistics_pb2.DatasetFeatureStatisticsList()
    all_examples = result.datasets.add()
    all_examples.ParseFromString(description.all_examples if description else b"")
    all_examples.name, all_examples.num_examples = "All Examples", int(plan.natural[split].sum())

    feature, totals = _label_feature(all_examples, outcome, split), plan.label_totals[split]
    _add_counts(feature, "class_counts", names.by_class, totals)
    if has_own_strata(plan.strata):
        _add_counts(feature, "stratum_counts", names.by_stratum, plan.natural[split, LABELLED])
    if outcome.label_type == "string":
        _set_values(feature.string_stats, plan.strata, totals)

    slices = description.slices if description else {}
    titles = distinct(_slice_name(plan.strata, names, stratum) for stratum in slices)
    for title, data in zip(titles, slices.values(), strict=True):
        result.datasets.append(Dataset.FromString(data))
        result.datasets[-1].name = title
    return result


def _slice_name(strata: Strata, names: Names, stratum: int) -> str:
    """As TFDV names a slice by the values of features."""
    key, position = labels.display(strata.label_key), strata.class_of[stratum]
    if strata.task == "multi_label":
        return f"{key}_none" if position == NO_CLASS else f"{key}_rarest_{names.by_class[position]}"
    values = zip(strata.attributes, strata.values[stratum] if strata.attributes else (), strict=True)
    others = "".join(f"_{labels.display(attribute)}_{value_text(value)}" for attribute, value in values)
    return f"{key}_{names.by_class[position]}{others}"


def _label_feature(dataset: Dataset, outcome: Outcome, split: int) -> statistics_pb2.FeatureNameStatistics:
    """The label's entry. If no sample has seen a label, it is made from the counts."""
    plan, key = outcome.plan, outcome.plan.strata.label_key
    feature = next((f for f in dataset.features if f.path.step == [key]), None) or dataset.features.add()
    if (kind := feature.WhichOneof("stats")) and getattr(feature, kind).common_stats.tot_num_values:
        return feature
    feature.Clear()
    feature.type = _TYPES[outcome.label_type]
    feature.path.step.append(key)
    common = (feature.string_stats if outcome.label_type == "string" else feature.num_stats).common_stats
    seen, natural = outcome.features[key], plan.natural[split, LABELLED]
    if seen.least == seen.most > 1 and seen.present == plan.natural[:, LABELLED].sum():
        # Vectors of one length, which every labelled record has.
        present = int(natural.sum())
        values = present * seen.most
    else:
        present = int(natural[np.array(plan.strata.class_of) != NO_CLASS].sum())
        values = int(plan.label_totals[split].sum())
    common.num_non_missing, common.num_missing = present, dataset.num_examples - present
    if present:
        common.min_num_values, common.max_num_values = seen.least, seen.most
        common.tot_num_values, common.avg_num_values = values, values / present
    return feature


def _largest_first(counts: Counts) -> Indices:
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]


def _add_counts(
    feature: statistics_pb2.FeatureNameStatistics, name: str, texts: list[str], counts: Counts
) -> None:
    histogram = feature.custom_stats.add(name=name).rank_histogram
    _fill(histogram, {texts[i]: float(counts[i]) for i in _largest_first(counts).tolist()})


def _set_values(stats: statistics_pb2.StringStatistics, strata: Strata, totals: Counts) -> None:
    """SchemaGen takes a domain from these, so none is missing, and they are spelled as TFDV spells them."""
    exact: dict[str, float] = collections.defaultdict(float)
    for i in _largest_first(totals).tolist():
        text = str(strata.labels[i])
        is_utf8 = text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)
        exact[text if is_utf8 else NOT_UTF8] += float(totals[i])
    # Ignored labels are known only from the sample.
    sampled = {bucket.label: bucket.sample_count for bucket in stats.rank_histogram.buckets}
    counts = dict(sorted((sampled | exact).items(), key=lambda item: -item[1]))
    stats.unique = len(counts)
    _fill(stats.rank_histogram, counts)
    del stats.top_values[:]
    for text in list(counts)[:_TOP_VALUES]:
        stats.top_values.add(value=text, frequency=counts[text])


def _fill(histogram: statistics_pb2.RankHistogram, counts: dict[str, float]) -> None:
    histogram.Clear()
    histogram.SetInParent()
    for rank, (text, count) in enumerate(counts.items()):
        histogram.buckets.add(low_rank=rank, high_rank=rank, label=text, sample_count=count)
