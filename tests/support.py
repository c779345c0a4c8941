"""Writes Examples, runs the real executor on them, and reads the results with stock TensorFlow."""

import collections
import dataclasses
import itertools
import json
import os
import socket
from pathlib import Path

import tensorflow as tf
from tfx import v1 as tfx
from tfx.types import Channel, artifact_utils, standard_artifacts

from pipelines.local import BEAM_ARGS
from tfx_balance import ClassBalancer, engine
from tfx_balance.components.executor import Executor
from tfx_balance.inputs import tfrecord_files
from tfx_balance.planning.settings import Settings
from tfx_balance.writing.runners import LocalRunner

TWO_PROCESSES = [*BEAM_ARGS, "--direct_running_mode=multi_processing", "--direct_num_workers=2"]


def record(**features):
    """A serialised tf.Example. None leaves a feature out, and [] makes it empty."""
    example = tf.train.Example()
    for name, values in features.items():
        if values is None:
            continue
        feature = example.features.feature[name]
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str | bytes):
                feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
            else:
                (feature.float_list if isinstance(value, float) else feature.int64_list).value.append(value)
    return example.SerializeToString(deterministic=True)


def value(serialized, name):
    feature = tf.train.Example.FromString(serialized).features.feature[name]
    values = [*feature.int64_list.value, *feature.float_list.value]
    values += [text.decode(errors="surrogateescape") for text in feature.bytes_list.value]
    return values[0] if values else None


def sorted_records(counts, first_id=0, **features):
    """Records in class order, each with an id of its own."""
    labels = [label for label, count in counts.items() for _ in range(count)]
    return [record(label=label, id=i, **features) for i, label in enumerate(labels, first_id)]


def write_tfrecords(path, records, compression="GZIP"):
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for serialized in records:
            writer.write(serialized)


def write_examples(root, splits, files=1):
    for name, records in splits.items():
        edges = [len(records) * i // files for i in range(files + 1)]
        for i, (low, high) in enumerate(itertools.pairwise(edges)):
            write_tfrecords(f"{root}/Split-{name}/data-{i:03d}.gz", records[low:high])
    return examples_at(root, list(splits))


def examples_at(root, splits):
    examples = standard_artifacts.Examples()
    examples.uri = str(root)
    examples.split_names = artifact_utils.encode_split_names(splits)
    return examples


@dataclasses.dataclass
class Balanced:
    outputs: dict

    @property
    def root(self):
        return self.outputs["balanced_examples"].uri

    def pattern(self, split="train"):
        return [f"{self.root}/Split-{split}/*"]

    def records(self, split="train"):
        folder = f"{self.root}/Split-{split}"
        paths = [f"{folder}/{name}" for name in sorted(tf.io.gfile.listdir(folder))]
        batches = tf.data.TFRecordDataset(paths, "GZIP").batch(10_000).as_numpy_iterator()
        return [serialized for batch in batches for serialized in batch]

    def values(self, name, split="train"):
        return [value(serialized, name) for serialized in self.records(split)]

    def counts(self, split="train"):
        return dict(collections.Counter(self.values("label", split)))

    @property
    def report(self):
        with tf.io.gfile.GFile(f"{self.outputs['class_report'].uri}/report.json") as file:
            return json.load(file)


def output_artifacts(root):
    outputs = {name: output.type() for name, output in ClassBalancer.SPEC_CLASS.OUTPUTS.items()}
    for name, artifact in outputs.items():
        artifact.uri = f"{root}/{name}"
    return outputs


def execute(examples, root, label_key="label", beam_args=BEAM_ARGS, schema=None, previous=(), **arguments):
    """Runs the executor with the properties that the component makes of these arguments."""
    arguments.setdefault("feature_statistics", False)
    component = ClassBalancer(tfx_channel(), label_key, **arguments)
    inputs = {"examples": examples if isinstance(examples, list) else [examples]}
    inputs["previous"] = [earlier.outputs["balanced_examples"] for earlier in previous]
    if schema:
        inputs["schema"] = [schema]
    outputs = output_artifacts(root)
    executor = Executor(Executor.Context(beam_pipeline_args=list(beam_args)))
    executor.Do(inputs, {name: [artifact] for name, artifact in outputs.items()}, component.exec_properties)
    return Balanced(outputs)


def without_beam(folder, splits, files=1, label_key="label", previous=(), runner=None, **arguments):
    """As `balance`, but through the engine in threads, for tests that need many runs."""
    splits = splits if isinstance(splits, dict) else {"train": splits}
    write_examples(f"{folder}/input", splits, files)
    parts = {
        name: tfrecord_files.parts(sorted(map(str, Path(folder, "input", f"Split-{name}").iterdir())))
        for name in splits
    }
    outputs = output_artifacts(folder)
    engine.run(
        Settings(label_key, **{"feature_statistics": False, **arguments}),
        parts,
        engine.Outputs(**{name: artifact.uri for name, artifact in outputs.items()}),
        runner or LocalRunner(),
        previous=[earlier.root for earlier in previous],
    )
    return Balanced(outputs)


def contents(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()
    }


def tfx_channel():
    return Channel(type=standard_artifacts.Examples)


def balance(folder, splits, files=1, **arguments):
    """`splits` is a dict of lists of records, or one list for the split "train"."""
    examples = write_examples(
        f"{folder}/input", splits if isinstance(splits, dict) else {"train": splits}, files
    )
    return execute(examples, folder, **arguments)


def take(dataset, steps, feature="id"):
    """The feature and y of the first batches, as two arrays of shape (steps, batch size)."""
    features, y = next(iter(dataset.batch(steps)))
    return features[feature].numpy().reshape(y.shape), y.numpy()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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


def examples_in(folder):
    return Balanced({"balanced_examples": examples_at(folder, [])})


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root
