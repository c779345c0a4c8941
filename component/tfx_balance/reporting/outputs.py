"""Makes the report, and writes the three small outputs: `class_statistics`, `anomalies` and `class_report`."""

import collections
import json
import logging
from collections.abc import Iterator

from tfx_balance.artifact import layout
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting import class_statistics, findings, page
from tfx_balance.reporting.findings import Finding
from tfx_balance.reporting.names import Names
from tfx_balance.reporting.report import Report, build_report
from tfx_balance.storage import files
from tfx_balance.writing.outcome import Outcome

_LOG = logging.getLogger(__name__)

# The names under which StatisticsGen and ExampleValidator write theirs.
_STATISTICS_FILE = "FeatureStats.pb"
_ANOMALIES_FILE = "SchemaDiff.pb"


def make_report(outcome: Outcome, settings: Settings) -> tuple[Report, list[Finding]]:
    """The report, and all findings, of which it lists only the first of each kind. Those are also logged."""
    comparisons = {each.split: each.comparison for each in outcome.sampled if each.comparison}
    descriptions = {each.split: each.description for each in outcome.sampled if each.description}
    found = findings.find(outcome, Names.of(outcome.plan.strata), comparisons)
    report = build_report(outcome, settings, comparisons, descriptions, found)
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
    descriptions = {each.split: each.description for each in outcome.sampled if each.description}
    (report, found), by_split = make_report(outcome, settings), collections.defaultdict(list)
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
    write_report(report, report_folder, artifact_root)
    return report
