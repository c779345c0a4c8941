"""Makes the report, and writes the three small outputs: `class_statistics`, `anomalies` and `class_report`."""

import collections
import json
import logging
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from tensorflow_metadata.proto.v0 import anomalies_pb2, statistics_pb2

from tfx_balance import labels
from tfx_balance.arrays import Counts, Indices
from tfx_balance.artifact import layout
from tfx_balance.planning.plan import LABELLED
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting import findings, page
from tfx_balance.reporting.findings import Finding
from tfx_balance.reporting.names import Names, distinct, has_own_strata, value_text
from tfx_balance.reporting.report import Report, build_report
from tfx_balance.reporting.statistics import Description
from tfx_balance.storage import files
from tfx_balance.strata import NO_CLASS, Strata
from tfx_balance.writing.outcome import Outcome

_LOG = logging.getLogger(__name__)

# The names under which StatisticsGen and ExampleValidator write theirs.
_STATISTICS_FILE = "FeatureStats.pb"
_ANOMALIES_FILE = "SchemaDiff.pb"

_Dataset: TypeAlias = statistics_pb2.DatasetFeatureStatistics
_Feature = statistics_pb2.FeatureNameStatistics

_TYPES = {"string": _Feature.STRING, "int64": _Feature.INT, "float32": _Feature.FLOAT}
_TOP_VALUES = 20

# What TFDV writes for a value that is not UTF-8.
NOT_UTF8 = "__BYTES_VALUE__"


def make_report(outcome: Outcome, settings: Settings) -> tuple[Report, list[Finding]]:
    """The report, and all findings, of which it lists only the first of each kind. Those are also logged."""
    found = findings.find(outcome, settings)
    report = build_report(outcome, settings, found)
    for listed in report["findings"]:
        _LOG.warning("%s %s", listed["message"], listed["advice"])
    if left_out := sum(report["findings_left_out"].values()):
        _LOG.warning("There are %s more findings of these kinds, in other splits.", f"{left_out:,}")
    return report, found


def write_report(report: Report, report_folder: str, artifact_root: str) -> None:
    """Also leaves a copy of report.json in the artifact."""
    text = json.dumps(report).encode()
    for folder in (report_folder, layout.own_folder(artifact_root)):
        files.write(f"{folder}/{layout.REPORT_JSON}", text)
    files.write(f"{report_folder}/{layout.REPORT_HTML}", page.render(report).encode())


def write(
    outcome: Outcome,
    settings: Settings,
    statistics_folder: str,
    anomalies_folder: str,
    report_folder: str,
    artifact_root: str,
) -> Report:
    """Writes all three outputs, and returns the report."""
    plan, names = outcome.plan, Names.of(outcome.plan.strata)
    descriptions = {each.split: each.description for each in outcome.sampled}
    report, found = make_report(outcome, settings)

    def protos() -> Iterator[tuple[str, bytes]]:
        for split, name in enumerate(plan.splits):
            path = f"{layout.split_folder(statistics_folder, name)}/{_STATISTICS_FILE}"
            yield path, _class_statistics(outcome, names, split, descriptions.get(split)).SerializeToString()
            own = [finding for finding in found if finding.split == name]
            path = f"{layout.split_folder(anomalies_folder, name)}/{_ANOMALIES_FILE}"
            yield path, _anomalies(own, plan.strata.label_key).SerializeToString()

    for _ in files.in_threads(lambda file: files.write(*file), protos()):
        pass
    write_report(report, report_folder, artifact_root)
    return report


def _anomalies(found: list[Finding], label_key: str) -> anomalies_pb2.Anomalies:
    """TFDV keeps one entry for a feature, so each finding is one reason under the label's name."""
    anomalies = anomalies_pb2.Anomalies(anomaly_name_format=anomalies_pb2.Anomalies.SERIALIZED_PATH)
    if found := [finding for finding in found if findings.KINDS[finding.kind].costs_blessing]:
        info = anomalies.anomaly_info[label_key]
        info.path.step.append(label_key)
        info.severity = anomalies_pb2.AnomalyInfo.WARNING
        for finding in found:
            info.reason.add(
                type=findings.KINDS[finding.kind].nearest_anomaly,
                short_description=finding.title,
                description=f"{finding.message} {finding.advice}",
            )
        info.short_description = "; ".join(finding.title for finding in found)
        info.description = " ".join(reason.description for reason in info.reason)
    return anomalies


def _class_statistics(
    outcome: Outcome, names: Names, split: int, description: Description | None
) -> statistics_pb2.DatasetFeatureStatisticsList:
    """A split's file of `class_statistics`, with the exact count of every class."""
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
        result.datasets.append(_Dataset.FromString(data))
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


def _label_feature(dataset: _Dataset, outcome: Outcome, split: int) -> statistics_pb2.FeatureNameStatistics:
    """The label's entry. If no sampled record has a label, it is made from the counts."""
    plan, key = outcome.plan, outcome.plan.strata.label_key
    feature = next((f for f in dataset.features if f.path.step == [key]), None) or dataset.features.add()
    if (kind := feature.WhichOneof("stats")) and getattr(feature, kind).common_stats.tot_num_values:
        return feature
    feature.Clear()
    feature.type = _TYPES[outcome.label_type]
    feature.path.step.append(key)
    common = (feature.string_stats if outcome.label_type == "string" else feature.num_stats).common_stats
    profile, natural = outcome.features[key], plan.natural[split, LABELLED]
    if profile.least == profile.most > 1 and profile.present == plan.natural[:, LABELLED].sum():
        # Vectors of one length, which every labelled record has.
        present = int(natural.sum())
        values = present * profile.most
    else:
        present = int(natural[np.array(plan.strata.class_of) != NO_CLASS].sum())
        values = int(plan.label_totals[split].sum())
    common.num_non_missing, common.num_missing = present, dataset.num_examples - present
    if present:
        common.min_num_values, common.max_num_values = profile.least, profile.most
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
