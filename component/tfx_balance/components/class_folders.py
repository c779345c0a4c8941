"""The ClassFolderExampleGen component."""

import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from absl import logging
from google.protobuf import json_format, wrappers_pb2
from tfx import types
from tfx.components.example_gen import base_example_gen_executor, component, driver, input_processor
from tfx.dsl.components.base import executor_spec
from tfx.proto import example_gen_pb2, range_config_pb2

from tfx_balance import labels
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import folders
from tfx_balance.planning.settings import check_feature_name


@beam.ptransform_fn
def ReadClassFolders(
    pipeline: beam.Pipeline, exec_properties: dict[str, Any], pattern: str
) -> beam.PCollection:
    label_key = wrappers_pb2.StringValue()
    config = json_format.Parse(exec_properties["custom_config"], example_gen_pb2.CustomConfig())
    config.custom_config.Unpack(label_key)
    input_base = exec_properties["input_base"]
    return (
        pipeline
        | "ListClasses" >> beam.Create(folders.class_folders(input_base, pattern)[0])
        | "ListFiles" >> beam.FlatMap(folders.list_class, input_base)
        | "SpreadFiles" >> beam.Reshuffle()
        | "ReadFiles" >> beam.FlatMap(folders.read_file, input_base, label_key.value)
    )


class Executor(base_example_gen_executor.BaseExampleGenExecutor):
    def GetInputSourceToExamplePTransform(self) -> beam.PTransform:
        return ReadClassFolders

    def Do(
        self,
        input_dict: dict[str, list[types.Artifact]],
        output_dict: dict[str, list[types.Artifact]],
        exec_properties: dict[str, Any],
    ) -> None:
        base = exec_properties["input_base"]
        empty: list[str] = []
        skipped: list[str] = []
        for split in json_format.Parse(exec_properties["input_config"], example_gen_pb2.Input()).splits:
            found, loose = folders.class_folders(base, split.pattern)
            without_files = [folder for folder in found if not any(folders.walk(base, folder))]
            if without_files == found:
                raise BalanceError(
                    f"All class folders of '{split.pattern}' in {base} are empty. Check input_base."
                )
            empty += without_files
            skipped += loose
        for name, paths, message in (
            ("empty_folders", empty, "These class folders are empty, so they give no class: %s."),
            ("skipped_files", skipped, "These files are in no class folder, and were skipped: %s."),
        ):
            output_dict["examples"][0].set_string_custom_property(name, json.dumps(paths[:100]))
            if paths:
                logging.warning(message, labels.listed(paths))
        super().Do(input_dict, output_dict, exec_properties)


class _InputProcessor(input_processor.FileBasedInputProcessor):
    def resolve_span_and_version(self) -> tuple[int, int | None]:
        with files.utf8_names(self._input_base_uri):
            return super().resolve_span_and_version()

    def get_input_fingerprint(self, span: int, version: int | None) -> str:
        """Covers every file's path, size and time. TFX's own stops at the class folders themselves."""
        base, digest = self._input_base_uri, hashlib.sha256()
        for split in self._splits:
            pattern = self.get_pattern_for_span_version(split.pattern, span, version)
            paths = [
                p for folder in folders.class_folders(base, pattern)[0] for p in folders.walk(base, folder)
            ]
            stats = files.in_threads(files.gfile.stat, (f"{base}/{path}" for path in paths))
            for path, stat in zip(paths, stats, strict=True):
                digest.update(json.dumps([split.name, path, stat.length, stat.mtime_nsec]).encode())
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

    A folder holds either TFRecord files of tf.Example, plain or GZIP, or one file for each example. Such a
    file becomes the features `content` (its bytes) and `path` (relative to `input_base`).

    Args:
        input_base: The folder that holds the class folders.
        label_key: The feature that gets the label.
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
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: range_config_pb2.RangeConfig | None = None,
    ) -> None:
        check_feature_name("label_key", label_key)
        config = example_gen_pb2.CustomConfig()
        config.custom_config.Pack(wrappers_pb2.StringValue(value=label_key))
        super().__init__(
            input_base=os.fspath(input_base) if isinstance(input_base, os.PathLike) else input_base,
            input_config=input_config,
            output_config=output_config,
            custom_config=config,
            range_config=range_config,
        )
