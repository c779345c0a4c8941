"""Runs the real executor, and real pipelines. It loads TFX."""

from pathlib import Path

from tfx import v1 as tfx
from tfx.types import Channel, artifact_utils, standard_artifacts

from pipelines.local import BEAM_ARGS
from tests.support.records import write_splits
from tests.support.runs import Balanced
from tfx_balance import ClassBalancer
from tfx_balance.components.executor import Executor

TWO_PROCESSES = [*BEAM_ARGS, "--direct_running_mode=multi_processing", "--direct_num_workers=2"]


def write_examples(root, splits, files=1):
    write_splits(root, splits, files)
    return examples_at(root, list(splits))


def examples_at(root, splits):
    examples = standard_artifacts.Examples()
    examples.uri = str(root)
    examples.split_names = artifact_utils.encode_split_names(splits)
    return examples


def output_artifacts(root):
    outputs = {name: output.type() for name, output in ClassBalancer.SPEC_CLASS.OUTPUTS.items()}
    for name, artifact in outputs.items():
        artifact.uri = f"{root}/{name}"
    return outputs


def execute(
    examples,
    root,
    label_key="label",
    beam_args=BEAM_ARGS,
    schema=None,
    previous=(),
    channel=None,
    **arguments,
):
    """Runs the executor with the properties that the component makes of these arguments."""
    arguments.setdefault("feature_statistics", False)
    component = ClassBalancer(channel or tfx_channel(), label_key, **arguments)
    inputs = {"examples": examples if isinstance(examples, list) else [examples]}
    inputs["previous"] = [examples_at(earlier.root, []) for earlier in previous]
    if schema:
        inputs["schema"] = [schema]
    outputs = output_artifacts(root)
    executor = Executor(Executor.Context(beam_pipeline_args=list(beam_args)))
    executor.Do(inputs, {name: [artifact] for name, artifact in outputs.items()}, component.exec_properties)
    return Balanced(outputs)


def tfx_channel():
    return Channel(type=standard_artifacts.Examples)


def balance(folder, splits, files=1, **arguments):
    """`splits` is a dict of lists of records, or one list for the split "train"."""
    examples = write_examples(
        f"{folder}/input", splits if isinstance(splits, dict) else {"train": splits}, files
    )
    return execute(examples, folder, **arguments)


def pipeline(components, root, **arguments):
    """Pipelines under one root share their metadata."""
    return tfx.dsl.Pipeline(
        pipeline_name="test",
        pipeline_root=str(root),
        components=components,
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            f"{root}/metadata.db"
        ),
        beam_pipeline_args=list(BEAM_ARGS),
        **arguments,
    )


def run_pipeline(components, root, **arguments):
    tfx.orchestration.LocalDagRunner().run(pipeline(components, root, **arguments))


def outputs_in(root, component="ClassBalancer", name="balanced_examples"):
    """A component's outputs under a pipeline root, oldest first. A cache hit adds none."""
    return sorted(Path(root, component, name).iterdir(), key=lambda folder: int(folder.name))
