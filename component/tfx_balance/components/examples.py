"""What ClassBalancer takes from its input Examples: their files and their properties."""

from collections.abc import Sequence

from tfx import types
from tfx.components.experimental.data_view import constants as data_view
from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils

from tfx_balance.artifact import files, layout, manifest
from tfx_balance.errors import BalanceError
from tfx_balance.writing.decoding import not_examples

_FILE_FORMAT = "tfrecords_gzip"


def input_files(inputs: Sequence[types.Artifact]) -> dict[str, list[str]]:
    """The files of each split, in a fixed order. Splits of one name in several artifacts are pooled."""
    splits: dict[str, list[str]] = {}
    for examples in sorted(inputs, key=lambda examples: (span_of(examples), examples.uri)):
        _check(examples)
        for name in artifact_utils.decode_split_names(examples.split_names):
            splits.setdefault(name, []).extend(_split_files(examples, name))
    if not splits:
        raise BalanceError(
            "The input Examples name no split. Set split_names on the artifact or its Importer."
        )
    # Transform lists its splits in an order that changes from run to run.
    return {name: splits[name] for name in sorted(splits, key=lambda name: (name != "train", name))}


def _split_files(examples: types.Artifact, split: str) -> list[str]:
    if examples.has_custom_property(examples_utils.CUSTOM_SPLIT_PATTERN_PROPERTY_NAME):
        return sorted(files.gfile.glob(examples_utils.get_split_file_patterns([examples], split)))
    folder = artifact_utils.get_split_uri([examples], split)
    if not files.gfile.isdir(folder):
        raise BalanceError(
            f"The input names the split '{split}', but {folder} is missing. Restore or rerun it."
        )
    return [f"{folder}/{name}" for name in files.visible_names_in(folder)]


def _check(examples: types.Artifact) -> None:
    # Transform's output has no such property, and is always tf.Example.
    if examples.has_custom_property("payload_format"):
        payload = examples_utils.get_payload_format_string(examples)
        if payload != "FORMAT_TF_EXAMPLE":
            raise not_examples(f"{examples.uri} holds {payload} records, not tf.Example")
    if files.gfile.exists(layout.manifest_path(examples.uri)) and any(
        split.written != split.kept for split in manifest.load(examples.uri).splits.values()
    ):
        raise BalanceError(
            f"{examples.uri} is already balanced, and its repeats would count as records of their own. "
            "Give this ClassBalancer the examples that went into that one."
        )


def _number(examples: types.Artifact, name: str) -> int:
    """ExampleGen sets the custom property, and other code the typed one."""
    return int(
        examples.get_int_custom_property(name)
        if examples.has_custom_property(name)
        else getattr(examples, name)
    )


def span_of(examples: types.Artifact) -> int:
    return _number(examples, "span")


def carry_properties(inputs: Sequence[types.Artifact], output: types.Artifact) -> None:
    """An output inherits nothing, and a span resolver silently skips an artifact without a custom span."""
    latest = max(inputs, key=lambda examples: (span_of(examples), _number(examples, "version")))
    output.span = span_of(latest)
    output.set_int_custom_property("span", output.span)
    if latest.has_custom_property("version") or latest.version:
        output.version = _number(latest, "version")
        output.set_int_custom_property("version", output.version)
    for name in (data_view.DATA_VIEW_URI_PROPERTY_KEY, data_view.DATA_VIEW_CREATE_TIME_KEY):
        if latest.has_custom_property(name):
            output.mlmd_artifact.custom_properties[name].CopyFrom(
                latest.mlmd_artifact.custom_properties[name]
            )
    examples_utils.set_payload_format(output, example_gen_pb2.FORMAT_TF_EXAMPLE)
    examples_utils.set_file_format(output, _FILE_FORMAT)
