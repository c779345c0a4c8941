"""The workloads' input, and the executors that run on it."""

import csv
import itertools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from isal import igzip
from tfx import types
from tfx.types import standard_artifacts

from pipelines.local import BEAM_ARGS
from pipelines.shuttle.pipeline import DATA
from tfx_balance import ClassBalancer
from tfx_balance.components.executor import Executor
from tfx_balance.records import tfrecords


def shuttle() -> list[bytes]:
    """Nine integer features, and the class's number as `label`."""
    with (DATA / "shuttle.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["Class"] for row in rows})
    records = []
    for row in rows:
        example = tf.train.Example()
        for name, value in {"label": names.index(row.pop("Class")), **row}.items():
            example.features.feature[name].int64_list.value.append(int(value))
        records.append(example.SerializeToString(deterministic=True))
    return records


def images(counts: Sequence[int], size: int) -> Iterator[bytes]:
    """Records in random class order, with `size` bytes in `image` that compress to about half."""
    rng, noise_size = np.random.default_rng(0), size // 2
    stand_in = b"?" * noise_size
    example = tf.train.Example()
    example.features.feature["image"].bytes_list.value.append(stand_in.ljust(size, b"\0"))
    around_noise = []
    for number in range(len(counts)):
        example.features.feature["label"].int64_list.value[:] = [number]
        around_noise.append(example.SerializeToString(deterministic=True).split(stand_in))
    numbers = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    for some in np.array_split(numbers, len(numbers) // 1000 + 1):
        noises = np.frombuffer(rng.bytes(len(some) * noise_size), f"V{noise_size}").tolist()
        yield from (noise.join(around_noise[n]) for n, noise in zip(some.tolist(), noises, strict=True))


def write_examples(root: Path, records: Iterable[bytes], records_per_file: int) -> Path:
    folder = root / "Split-train"
    folder.mkdir(parents=True)
    records = iter(records)
    for number in itertools.count():
        if not (some := list(itertools.islice(records, records_per_file))):
            break
        # Our own writer would only store the images, where ExampleGen's deflates those of a JPEG file.
        with igzip.open(folder / f"data-{number:05d}.gz", "wb", compresslevel=2) as file:
            for piece in tfrecords.framed(some):
                file.write(piece.data)
    return root


def artifact(root: Path, kind: type[types.Artifact] = standard_artifacts.Examples) -> list[types.Artifact]:
    made = kind()
    made.uri = str(root)
    if kind is standard_artifacts.Examples:
        made.split_names = '["train"]'
    return [made]


def execute(
    executor: Any, inputs: dict[str, Any], outputs: dict[str, Any], properties: dict[str, Any]
) -> None:
    for (output,) in outputs.values():
        shutil.rmtree(output.uri, ignore_errors=True)
    executor(executor.Context(beam_pipeline_args=list(BEAM_ARGS))).Do(inputs, outputs, properties)


def balance(root: Path, output: Path | None = None, **arguments: Any) -> Path:
    """Runs ClassBalancer's executor on the Examples at `root`, and returns its `balanced_examples`."""
    channel = types.Channel(type=standard_artifacts.Examples)
    component = ClassBalancer(channel, "label", **{"feature_statistics": False, **arguments})
    output = output or root
    outputs = {name: artifact(output / name, each.type) for name, each in component.outputs.items()}
    execute(Executor, {"examples": artifact(root)}, outputs, component.exec_properties)
    return output / "balanced_examples"


def pattern_of(root: Path) -> str:
    """Writes the pools of the Examples at `root`, and returns their file pattern."""
    return f"{balance(root, per_class=None)}/Split-train/*"


def split_files(root: Path) -> list[str]:
    return sorted(str(path) for path in (root / "Split-train").iterdir())


def labels_of(records: tf.Tensor) -> tf.Tensor:
    return tf.io.parse_example(records, {"label": tf.io.FixedLenFeature([], tf.int64)})["label"]


def class_counts(root: Path) -> list[int]:
    batches = tf.data.TFRecordDataset(split_files(root), "GZIP").batch(10_000).map(labels_of)
    return list(np.bincount(np.concatenate(list(batches.as_numpy_iterator()))).tolist())
