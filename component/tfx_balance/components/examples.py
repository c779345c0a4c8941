"""What ClassBalancer takes from its input Examples: their records and their properties."""

from collections.abc import Sequence

from tfx import types
from tfx.components.experimental.data_view import constants as data_view
from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils

from tfx_balance.artifact import manifest
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import examples as folders
from tfx_balance.inputs.sources import Artifact, Sources
from tfx_balance.storage import files

_FILE_FORMAT = "tfrecords_gzip"
_SEQUENCES = "FORMAT_TF_SEQUENCE_EXAMPLE"
_PAYLOADS = ("FORMAT_TF_EXAMPLE", _SEQUENCES, "FORMAT_PARQUET")


def sources(inputs: Sequence[types.Artifact], label_key: str) -> Sources:
    """The artifacts' files. Each gets the rank of its span and version as its span."""
    if not inputs:
        raise BalanceError("The channel of examples holds no artifact. Check the resolver that fills it.")
    ranks = {age: rank for rank, age in enumerate(sorted(set(map(_span_and_version, inputs))))}
    found = []
    for root, examples in sorted({root_of(examples): examples for examples in inputs}.items()):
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


def root_of(artifact: types.Artifact) -> str:
    return str(artifact.uri).rstrip("/")


def _split_files(examples: types.Artifact, split: str) -> list[str]:
    if examples.has_custom_property(examples_utils.CUSTOM_SPLIT_PATTERN_PROPERTY_NAME):
        (pattern,) = examples_utils.get_split_file_patterns([examples], split)
        return files.glob(pattern)
    return folders.split_files(artifact_utils.get_split_uri([examples], split))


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


def carry_properties(inputs: Sequence[types.Artifact], output: types.Artifact) -> None:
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
    sequences = manifest.load(root_of(output)).record_kind == "sequence_example"
    payload = _SEQUENCES if sequences or _payload(latest) == _SEQUENCES else _PAYLOADS[0]
    examples_utils.set_payload_format(output, example_gen_pb2.PayloadFormat.Value(payload))
    examples_utils.set_file_format(output, _FILE_FORMAT)
