"""Writes the three small outputs: `class_statistics`, `anomalies` and `class_report`."""

import collections
import json
import logging
from collections.abc import Iterator
from typing import Any

from tfx_balance.artifact import files, layout
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting import class_statistics, findings, page
from tfx_balance.reporting.names import Names
from tfx_balance.reporting.report import build_report
from tfx_balance.writing.outcome import Outcome

_LOG = logging.getLogger(__name__)

# The names under which StatisticsGen and ExampleValidator write theirs.
_STATISTICS_FILE = "FeatureStats.pb"
_ANOMALIES_FILE = "SchemaDiff.pb"


def write(
    outcome: Outcome,
    settings: Settings,
    statistics_folder: str,
    anomalies_folder: str,
    report_folder: str,
    artifact_root: str,
) -> dict[str, Any]:
    """Also logs the findings, and leaves a copy of report.json in the artifact. Returns the report."""
    plan, names = outcome.plan, Names.of(outcome.plan.strata)
    comparisons = {each.split: each.comparison for each in outcome.sampled if each.comparison}
    descriptions = {each.split: each.description for each in outcome.sampled if each.description}
    found, by_split = findings.find(outcome, names, comparisons), collections.defaultdict(list)
    for finding in found:
        by_split[finding.split].append(finding)

    def protos() -> Iterator[tuple[str, bytes]]:
        for split, name in enumerate(plan.splits):
            datasets = class_statistics.assemble(outcome, names, split, descriptions.get(split))
            yield (
                f"{layout.split_folder(statistics_folder, name)}/{_STATISTICS_FILE}",
                datasets.SerializeToString(),
            )
            anomalies = findings.to_anomalies(by_split[name], plan.strata.label_key)
            yield (
                f"{layout.split_folder(anomalies_folder, name)}/{_ANOMALIES_FILE}",
                anomalies.SerializeToString(),
            )

    for _ in files.in_threads(lambda file: files.write(*file), protos()):
        pass
    report = build_report(outcome, settings, comparisons, descriptions, found)
    text = json.dumps(report).encode()
    for folder in (report_folder, layout.own_folder(artifact_root)):
        files.write(f"{folder}/{layout.REPORT_JSON}", text)
    files.write(f"{report_folder}/{layout.REPORT_HTML}", page.render(report).encode())

    for listed in report["findings"]:
        _LOG.warning("%s %s", listed["message"], listed["advice"])
    if left_out := sum(report["findings_left_out"].values()):
        _LOG.warning("The anomalies hold %s more findings of these kinds, in other splits.", f"{left_out:,}")
    return report
