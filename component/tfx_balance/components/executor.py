"""ClassBalancer's executor: resolves the artifacts, runs the job, and writes the three small outputs."""

import functools
import json
from typing import Any

from absl import logging
from tfx import types
from tfx.dsl.components.base import base_beam_executor
from tfx.types import artifact_utils
from tfx.utils import io_utils

from tfx_balance.artifact import files, layout
from tfx_balance.components import examples
from tfx_balance.errors import BalanceError
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting import findings, page, statistics
from tfx_balance.reporting.outcome import Outcome
from tfx_balance.reporting.report import build_report
from tfx_balance.writing.job import Job


class Executor(base_beam_executor.BaseBeamExecutor):
    def Do(
        self,
        input_dict: dict[str, list[types.Artifact]],
        output_dict: dict[str, list[types.Artifact]],
        exec_properties: dict[str, Any],
    ) -> None:
        self._log_startup(input_dict, output_dict, exec_properties)
        settings = Settings.from_properties(exec_properties)
        if (version := exec_properties.get("format_version", layout.FORMAT_VERSION)) != layout.FORMAT_VERSION:
            raise BalanceError(
                f"The pipeline was defined for format version {version}, and the tfx-balance that runs it writes "
                f"{layout.FORMAT_VERSION}. Install the same release in both places."
            )
        inputs = input_dict["examples"]
        outputs = {name: artifact_utils.get_single_instance(each) for name, each in output_dict.items()}
        root = outputs["balanced_examples"].uri.rstrip("/")
        if any(artifact.uri.rstrip("/") == root for artifact in inputs):
            raise BalanceError(
                f"{root} is both input and output. Give balanced_examples a folder of its own."
            )
        schema = None
        if input_dict.get("schema"):
            path = io_utils.get_only_uri_in_dir(artifact_utils.get_single_uri(input_dict["schema"]))
            schema = io_utils.SchemaReader().read(path)

        examples.carry_properties(inputs, outputs["balanced_examples"])
        job = Job(root, settings, self._make_beam_pipeline)
        job.run(examples.input_files(inputs), schema, functools.partial(_write_reports, settings, outputs))


def _write_reports(settings: Settings, outputs: dict[str, types.Artifact], outcome: Outcome) -> None:
    splits = outcome.plan.splits
    for name in ("balanced_examples", "class_statistics", "anomalies"):
        outputs[name].split_names = artifact_utils.encode_split_names(splits)
        outputs[name].span = outputs["balanced_examples"].span

    described, found = [], []
    for split, name in enumerate(splits):
        described.append(statistics.split_statistics(outcome, split, settings.label_key))
        in_split = findings.find(outcome, split, described[-1])
        found += in_split
        # The names under which StatisticsGen and ExampleValidator write theirs.
        for output, file_name, proto in (
            ("class_statistics", "FeatureStats.pb", described[-1].proto),
            ("anomalies", "SchemaDiff.pb", findings.to_anomalies(in_split, settings.label_key)),
        ):
            files.write(
                f"{layout.split_folder(outputs[output].uri, name)}/{file_name}", proto.SerializeToString()
            )
    for finding in found:
        logging.warning("%s %s", finding.message, finding.advice)

    report = build_report(outcome, settings, described, found)
    for folder in (outputs["class_report"].uri, layout.own_folder(outputs["balanced_examples"].uri)):
        files.write(f"{folder}/{layout.REPORT_JSON}", json.dumps(report).encode())
    files.write(f"{outputs['class_report'].uri}/{layout.REPORT_HTML}", page.render(report).encode())
