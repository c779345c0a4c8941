"""ClassBalancer's executor: turns artifacts into the engine's arguments, and its report into properties."""

import json
from collections.abc import Sequence
from typing import Any

from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx import types
from tfx.components.example_validator import executor as example_validator
from tfx.components.experimental.data_view import constants as data_view
from tfx.components.util import examples_utils
from tfx.dsl.components.base import base_beam_executor
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils

from tfx_balance import engine
from tfx_balance.artifact import layout, manifest, pooling
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import examples as examples_folders
from tfx_balance.inputs.sources import Artifact, Sources
from tfx_balance.planning.settings import Settings
from tfx_balance.storage import files
from tfx_balance.writing.beam_runner import BeamRunner

_FILE_FORMAT = "tfrecords_gzip"
_SEQUENCES = "FORMAT_TF_SEQUENCE_EXAMPLE"
_PAYLOADS = ("FORMAT_TF_EXAMPLE", _SEQUENCES, "FORMAT_PARQUET")


class Executor(base_beam_executor.BaseBeamExecutor):
    def Do(
        self,
        input_dict: dict[str, list[types.Artifact]],
        output_dict: dict[str, list[types.Artifact]],
        exec_properties: dict[str, Any],
    ) -> None:
        self._log_startup(input_dict, output_dict, exec_properties)
        _check_release(exec_properties)
        settings = Settings.from_properties(exec_properties)
        for root in json.loads(exec_properties.get("imported") or "[]"):
            settings = _after_imported(root, settings)
        inputs, previous = input_dict.get("examples", []), input_dict.get("previous", [])
        outputs = {name: artifact_utils.get_single_instance(each) for name, each in output_dict.items()}
        folders = engine.Outputs(**{name: _root_of(output) for name, output in outputs.items()})
        if folders.balanced_examples in map(_root_of, [*inputs, *previous]):
            raise BalanceError(
                f"{folders.balanced_examples} is both input and output. "
                "Give balanced_examples a folder of its own."
            )
        report, _ = engine.run(
            settings,
            _sources(inputs, settings.label_key),
            folders,
            previous=[_root_of(artifact) for artifact in previous],
            span=max((_number(each, "span") for each in inputs), default=0) or None,
            runner=BeamRunner(self._make_beam_pipeline),
            schema=_schema(input_dict.get("schema", [])),
            unheld_groups=bool(exec_properties.get("unheld_groups")),
        )
        _carry_properties(inputs, outputs["balanced_examples"])
        _describe(outputs, report)


def _check_release(exec_properties: dict[str, Any]) -> None:
    version = int(exec_properties.get("format_version", layout.FORMAT_VERSION))
    if version != layout.FORMAT_VERSION:
        raise BalanceError(
            f"The pipeline was defined for format version {version}, and the tfx-balance that runs it writes "
            f"{layout.FORMAT_VERSION}. Install the same release in both places."
        )


def _after_imported(root: str, settings: Settings) -> Settings:
    """Takes on the weights of a ClassBalancer's output that came in through an Importer and then Transform."""
    if not manifest.is_artifact(root):
        return settings
    stored = manifest.load(root)
    pooling.check_natural_totals(root, stored)
    name = stored.sample_weight_key or stored.weight_key
    # Another `weight_key` stands, since Transform may have renamed the feature.
    if name and settings.weight_key in (None, name, stored.weight_key):
        return settings.with_weights_of(name, bool(stored.sample_weight_key))
    return settings


def _schema(artifacts: list[types.Artifact]) -> schema_pb2.Schema | None:
    if not artifacts:
        return None
    folder = _root_of(artifact_utils.get_single_instance(artifacts))
    if len(names := [entry.name for entry in files.entries(folder) if files.visible(entry.name)]) != 1:
        raise BalanceError(
            f"The schema artifact {folder} holds {len(names)} files. Leave only schema.pbtxt in it."
        )
    return text_format.Parse(files.read(f"{folder}/{names[0]}"), schema_pb2.Schema())


def _describe(outputs: dict[str, types.Artifact], report: dict[str, Any]) -> None:
    for name in ("balanced_examples", "class_statistics", "anomalies"):
        outputs[name].split_names = artifact_utils.encode_split_names(list(report["splits"]))
        outputs[name].span = outputs["balanced_examples"].span
    # The property that ExampleValidator sets. The report says which findings cost a split its blessing.
    blessed = {
        name: example_validator.BLESSED_VALUE if split["blessed"] else example_validator.NOT_BLESSED_VALUE
        for name, split in report["splits"].items()
    }
    outputs["anomalies"].set_json_value_custom_property(
        example_validator.ARTIFACT_PROPERTY_BLESSED_KEY, blessed
    )


def _sources(inputs: Sequence[types.Artifact], label_key: str) -> Sources:
    """The artifacts' files. Each gets the rank of its span and version as its span."""
    if not inputs:
        raise BalanceError("The channel of examples holds no artifact. Check the resolver that fills it.")
    ranks = {age: rank for rank, age in enumerate(sorted(set(map(_span_and_version, inputs))))}
    found = []
    for root, examples in sorted({_root_of(examples): examples for examples in inputs}.items()):
        if (payload := _payload(examples)) not in _PAYLOADS:
            raise BalanceError(
                f"{root} holds {payload} records, but ClassBalancer reads tf.Example, SequenceExample and "
                "Parquet. Put a Transform before it, which writes tf.Example."
            )
        names = artifact_utils.decode_split_names(examples.split_names)
        if not names:
            raise BalanceError(f"{root} names no split. Set split_names on the artifact or its Importer.")
        paths = {name: _split_files(examples, name) for name in names}
        found.append(Artifact(root, paths, ranks[_span_and_version(examples)]))
    return Sources.of_artifacts(found, label_key)


def _root_of(artifact: types.Artifact) -> str:
    return str(artifact.uri).rstrip("/")


def _split_files(examples: types.Artifact, split: str) -> list[str]:
    if examples.has_custom_property(examples_utils.CUSTOM_SPLIT_PATTERN_PROPERTY_NAME):
        (pattern,) = examples_utils.get_split_file_patterns([examples], split)
        return files.glob(pattern)
    return examples_folders.split_files(artifact_utils.get_split_uri([examples], split))


def _payload(examples: types.Artifact) -> str:
    """Transform's output has no such property, and is always tf.Example."""
    return str(examples.get_string_custom_property("payload_format") or _PAYLOADS[0])


def _number(examples: types.Artifact, name: str) -> int:
    """ExampleGen sets the custom property, and other code the typed one."""
    return int(
        examples.get_int_custom_property(name)
        if examples.has_custom_property(name)
        else getattr(examples, name)
    )


def _span_and_version(examples: types.Artifact) -> tuple[int, int]:
    return _number(examples, "span"), _number(examples, "version")


def _carry_properties(inputs: Sequence[types.Artifact], output: types.Artifact) -> None:
    """An output inherits nothing, and a span resolver silently skips an artifact without a custom span."""
    latest = max(inputs, key=_span_and_version)
    output.span = _number(latest, "span")
    output.set_int_custom_property("span", output.span)
    if latest.has_custom_property("version") or latest.version:
        output.version = _number(latest, "version")
        output.set_int_custom_property("version", output.version)
    for name in (data_view.DATA_VIEW_URI_PROPERTY_KEY, data_view.DATA_VIEW_CREATE_TIME_KEY):
        if latest.has_custom_property(name):
            output.mlmd_artifact.custom_properties[name].CopyFrom(
                latest.mlmd_artifact.custom_properties[name]
            )
    # A SequenceExample without feature lists has the bytes of a tf.Example, so the input's word counts too.
    sequences = manifest.load(_root_of(output)).record_kind == "sequence_example"
    payload = _SEQUENCES if sequences or _payload(latest) == _SEQUENCES else _PAYLOADS[0]
    examples_utils.set_payload_format(output, example_gen_pb2.PayloadFormat.Value(payload))
    examples_utils.set_file_format(output, _FILE_FORMAT)
