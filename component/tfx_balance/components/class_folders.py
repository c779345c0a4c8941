"""The ClassFolderExampleGen component."""

import dataclasses
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

import apache_beam as beam
import tensorflow as tf
from absl import logging
from google.protobuf import json_format, wrappers_pb2
from tfx import types
from tfx.components.example_gen import base_example_gen_executor, component, driver, input_processor
from tfx.dsl.components.base import executor_spec
from tfx.proto import example_gen_pb2, range_config_pb2

from tfx_balance.errors import BalanceError, spelt
from tfx_balance.inputs import class_files
from tfx_balance.inputs.class_files import ClassFolders, FolderOptions, Tree
from tfx_balance.planning.arguments import feature_name
from tfx_balance.storage import files

_MOST_PATHS_IN_PROPERTY = 100


def _parent_of(pattern: str) -> str:
    """The folder that holds the class folders: "train" for "train/*", and "" for "*"."""
    parent = re.sub(r"(/\*+)*/*$", "", f"/{pattern}").lstrip("/")
    if "*" in parent:
        raise BalanceError(f"The pattern {pattern!r} must name a folder of class folders, as 'train/*' does.")
    return parent


def _tree(input_base: str, parent: str) -> Tree:
    return Tree.of(posixpath.join(input_base, parent) if parent else input_base)


def _options(exec_properties: dict[str, Any]) -> FolderOptions:
    text = wrappers_pb2.StringValue()
    config = json_format.Parse(exec_properties["custom_config"], example_gen_pb2.CustomConfig())
    config.custom_config.Unpack(text)
    return FolderOptions(**json.loads(text.value))


def _list_class(folder: str, input_base: str, options: FolderOptions) -> list[class_files.ClassFile]:
    path = f"{input_base}/{folder}"
    entries = [
        dataclasses.replace(entry, name=f"{folder}/{entry.name}")
        for entry in class_files.listed(path)
        if not entry.is_folder
    ]
    examples = class_files.examples_among(entries, path, options)
    return class_files.files_of_class(input_base, posixpath.basename(folder), examples)


@beam.ptransform_fn
def ReadClassFolders(
    pipeline: beam.Pipeline, exec_properties: dict[str, Any], pattern: str
) -> beam.PCollection:
    input_base, options, parent = (
        exec_properties["input_base"].rstrip("/"),
        _options(exec_properties),
        _parent_of(pattern),
    )
    entries = files.entries(posixpath.join(input_base, parent))
    classes = [posixpath.join(parent, e.name) for e in entries if e.is_folder and files.visible(e.name)]
    records = (
        pipeline
        | "ListClasses" >> beam.Create(classes)
        | "ListFiles" >> beam.FlatMap(_list_class, input_base, options)
        | "SpreadFiles" >> beam.Reshuffle()
        | "ReadFiles" >> beam.FlatMap(class_files.read_file, input_base, options.label_key)
    )
    output = json_format.Parse(exec_properties["output_config"], example_gen_pb2.Output())
    if output.split_config.HasField("partition_feature_name"):
        # ExampleGen looks for that feature only in a parsed record.
        return records | "Parse" >> beam.Map(_parse)
    return records


def _parse(record: bytes) -> tf.train.Example:
    return tf.train.Example.FromString(record)


class Executor(base_example_gen_executor.BaseExampleGenExecutor):
    def GetInputSourceToExamplePTransform(self) -> beam.PTransform:
        return ReadClassFolders

    def Do(
        self,
        input_dict: dict[str, list[types.Artifact]],
        output_dict: dict[str, list[types.Artifact]],
        exec_properties: dict[str, Any],
    ) -> None:
        empty: list[str] = []
        skipped: list[str] = []
        for split in json_format.Parse(exec_properties["input_config"], example_gen_pb2.Input()).splits:
            parent = _parent_of(split.pattern)
            pattern = posixpath.join(parent, "{}/*")
            found = ClassFolders.of(
                _tree(exec_properties["input_base"], parent),
                _options(exec_properties),
                name_splits=f"Give input_config a split for each, with a pattern such as '{pattern}'.",
            )
            empty += [posixpath.join(parent, name) for name in found.empty]
            skipped += [posixpath.join(parent, name) for name in found.skipped]
            for note in found.notes(parent):
                logging.warning("%s", spelt(note))
        for name, paths in (("empty_folders", empty), ("skipped_files", skipped)):
            output_dict["examples"][0].set_string_custom_property(
                name, json.dumps(paths[:_MOST_PATHS_IN_PROPERTY])
            )
        super().Do(input_dict, output_dict, exec_properties)


class _InputProcessor(input_processor.FileBasedInputProcessor):
    def resolve_span_and_version(self) -> tuple[int, int | None]:
        with files.utf8_names(self._input_base_uri):
            return super().resolve_span_and_version()

    def get_input_fingerprint(self, span: int, version: int | None) -> str:
        """Covers every file's path, size and time. TFX's own stops at the class folders themselves."""
        digest = hashlib.sha256()
        for split in self._splits:
            parent = _parent_of(self.get_pattern_for_span_version(split.pattern, span, version))
            for entries in _tree(self._input_base_uri, parent).inner.values():
                for entry in entries:
                    digest.update(
                        json.dumps([split.name, parent, entry.name, entry.size, entry.modified]).encode()
                    )
        return digest.hexdigest()


class Driver(driver.FileBasedDriver):
    def get_input_processor(
        self,
        splits: Iterable[example_gen_pb2.Input.Split],
        range_config: range_config_pb2.RangeConfig | None = None,
        input_base_uri: str | None = None,
    ) -> input_processor.InputProcessor:
        return _InputProcessor(input_base_uri, splits, range_config)


class ClassFolderExampleGen(component.FileBasedExampleGen):
    """An ExampleGen for data kept as one folder per class. The label is the folder's name, as a string.

    A folder holds either TFRecord files of tf.Example, compressed or not, or one file for each example. Such a
    file becomes the features `content` (its bytes) and `path` (relative to `input_base`).

    Args:
        input_base: The folder that holds the class folders.
        label_key: The feature that gets the label.
        include: Patterns such as "*.jpg" for the names of the files to read. By default all are read but
            annotation files that lie beside images, sound or video.
        folders_are_classes: Takes the folders for classes even if they look like splits.
        input_config: Existing splits, with patterns such as "train/*" for `train/<class>/`.
        output_config, range_config: As for any ExampleGen.
    """

    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        input_base: str | os.PathLike[str],
        label_key: str = "label",
        *,
        include: Sequence[str] | None = None,
        folders_are_classes: bool = False,
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: range_config_pb2.RangeConfig | None = None,
    ) -> None:
        feature_name("label_key", label_key)
        options = FolderOptions(label_key, include, bool(folders_are_classes))
        config = example_gen_pb2.CustomConfig()
        config.custom_config.Pack(wrappers_pb2.StringValue(value=json.dumps(vars(options), default=sorted)))
        super().__init__(
            input_base=os.fspath(input_base) if isinstance(input_base, os.PathLike) else input_base,
            input_config=input_config,
            output_config=output_config,
            custom_config=config,
            range_config=range_config,
        )
