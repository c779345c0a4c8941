"""Writes the three small outputs: `class_statistics`, `anomalies` and `class_report`."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from tfx_balance.artifact import files, layout
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting import class_statistics, page
from tfx_balance.reporting.findings import Finder, to_anomalies
from tfx_balance.reporting.names import Names
from tfx_balance.reporting.report import ListedFindings, build_report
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
    described = {each.sample.split: each for each in outcome.sampled}
    finder, findings = Finder(outcome, names, described), ListedFindings()

    def contents() -> Iterator[tuple[str, bytes]]:
        for split, name in enumerate(plan.splits):
            datasets = class_statistics.assemble(outcome, names, split, described.get(split))
            yield (
                f"{layout.split_folder(statistics_folder, name)}/{_STATISTICS_FILE}",
                datasets.SerializeToString(),
            )
            found = finder.find(split)
            for finding in found:
                findings.add(finding)
            anomalies = to_anomalies(found, plan.strata.label_key)
            yield (
                f"{layout.split_folder(anomalies_folder, name)}/{_ANOMALIES_FILE}",
                anomalies.SerializeToString(),
            )

    for _ in files.in_threads(lambda file: files.write(*file), contents()):
        pass
    for finding in findings.listed:
        _LOG.warning("%s %s", finding.message, finding.advice)
    if left_out := sum(findings.left_out.values()):
        _LOG.warning("The anomalies hold %s more findings of these kinds, in other splits.", f"{left_out:,}")

    report = build_report(outcome, settings, described, findings)
    text = json.dumps(report).encode()
    for folder in (report_folder, layout.own_folder(artifact_root)):
        files.write(f"{folder}/{layout.REPORT_JSON}", text)
    files.write(f"{report_folder}/{layout.REPORT_HTML}", page.render(report).encode())
    return report
