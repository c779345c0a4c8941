"""ClassBalancer's executor: turns artifacts into the engine's arguments, and its report into properties."""

from typing import Any

from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx import types
from tfx.components.example_validator import executor as example_validator
from tfx.dsl.components.base import base_beam_executor
from tfx.types import artifact_utils

from tfx_balance import engine
from tfx_balance.artifact import layout
from tfx_balance.components import examples
from tfx_balance.components.properties import from_properties
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import data
from tfx_balance.storage import files
from tfx_balance.writing.runners.beam import BeamRunner


class Executor(base_beam_executor.BaseBeamExecutor):
    def Do(
        self,
        input_dict: dict[str, list[types.Artifact]],
        output_dict: dict[str, list[types.Artifact]],
        exec_properties: dict[str, Any],
    ) -> None:
        self._log_startup(input_dict, output_dict, exec_properties)
        _check_release(exec_properties)
        settings = from_properties(exec_properties)
        inputs, previous = input_dict.get("examples", []), input_dict.get("previous", [])
        outputs = {name: artifact_utils.get_single_instance(each) for name, each in output_dict.items()}
        folders = engine.Outputs(**{name: examples.root_of(output) for name, output in outputs.items()})
        if folders.balanced_examples in map(examples.root_of, [*inputs, *previous]):
            raise BalanceError(
                f"{folders.balanced_examples} is both input and output. "
                "Give balanced_examples a folder of its own."
            )
        earlier = [examples.root_of(artifact) for artifact in previous]
        sources = examples.sources(inputs, settings.label_key)
        found = data.read(sources, settings, held_types=engine.held_types(earlier))
        report = engine.run(
            settings,
            found.splits,
            folders,
            BeamRunner(self._make_beam_pipeline),
            schema=_schema(input_dict.get("schema", [])),
            previous=earlier,
            transform=found.transform,
            artifacts=found.artifacts,
            spans=found.spans,
            unheld_groups=bool(exec_properties.get("unheld_groups")),
        )
        examples.carry_properties(inputs, outputs["balanced_examples"])
        _describe(outputs, report)


def _check_release(exec_properties: dict[str, Any]) -> None:
    version = int(exec_properties.get("format_version", layout.FORMAT_VERSION))
    if version != layout.FORMAT_VERSION:
        raise BalanceError(
            f"The pipeline was defined for format version {version}, and the tfx-balance that runs it writes "
            f"{layout.FORMAT_VERSION}. Install the same release in both places."
        )


def _schema(artifacts: list[types.Artifact]) -> schema_pb2.Schema | None:
    if not artifacts:
        return None
    folder = examples.root_of(artifact_utils.get_single_instance(artifacts))
    if len(names := [entry.name for entry in files.entries(folder) if files.visible(entry.name)]) != 1:
        raise BalanceError(
            f"The schema artifact {folder} holds {len(names)} files. Leave only schema.pbtxt in it."
        )
    return text_format.Parse(files.read(f"{folder}/{names[0]}"), schema_pb2.Schema())


def _describe(outputs: dict[str, types.Artifact], report: dict[str, Any]) -> None:
    for name in ("balanced_examples", "class_statistics", "anomalies"):
        outputs[name].split_names = artifact_utils.encode_split_names(list(report["splits"]))
        outputs[name].span = outputs["balanced_examples"].span
    # As with ExampleValidator, a split is blessed if it has no anomaly.
    blessed = {
        name: example_validator.NOT_BLESSED_VALUE if split["findings"] else example_validator.BLESSED_VALUE
        for name, split in report["splits"].items()
    }
    outputs["anomalies"].set_json_value_custom_property(
        example_validator.ARTIFACT_PROPERTY_BLESSED_KEY, blessed
    )
