"""The command's TFX pipeline: one component that brings the data in, and ClassBalancer."""

import logging
from pathlib import Path
from typing import Any

from tfx import v1 as tfx
from tfx.types import artifact_utils, standard_artifacts

from tfx_balance.artifact import files, tfrecords
from tfx_balance.artifact.layout import SPLIT_PREFIX
from tfx_balance.cli import csv_examples
from tfx_balance.components.balancer import ClassBalancer
from tfx_balance.components.class_folders import ClassFolderExampleGen
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import folders

_LOCAL_BEAM_ARGS = [
    # Stays in this process. Newer DirectRunners would first download Prism.
    "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
    # Without an image, TFX builds a package of itself for remote workers.
    "--sdk_container_image=unused",
]

_UNSPLIT = "all"
_DEFAULT_RATIOS = {"train": 8, "eval": 2}

_LOG = logging.getLogger(__name__)


def run(
    data: list[Path], text_columns: list[str], arguments: dict[str, Any], beam_args: list[str], work: Path
) -> Path:
    """Returns the folder that holds ClassBalancer's outputs."""
    source, splits = _source([path.absolute() for path in data], arguments["label_key"], text_columns, work)
    if len(splits) == 1 or arguments["group_key"]:
        arguments = {**arguments, "split_ratios": arguments["split_ratios"] or _DEFAULT_RATIOS}
    (examples,) = source.outputs.values()
    balancer = ClassBalancer(examples, **arguments)
    names_runner = any(argument.startswith("--runner") for argument in beam_args)
    pipeline = tfx.dsl.Pipeline(
        pipeline_name="tfx-balance",
        pipeline_root=str(work / "pipeline"),
        components=[source, balancer],
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            str(work / "mlmd.db")
        ),
        beam_pipeline_args=beam_args if names_runner else [*_LOCAL_BEAM_ARGS, *beam_args],
    )
    try:
        tfx.orchestration.LocalDagRunner().run(pipeline)
    except BalanceError as error:
        message = str(error)
        for link in (path for path in work.glob("input/*/*") if path.is_symlink()):
            message = message.replace(str(link), str(link.readlink()))
        raise BalanceError(message) from None
    return work / "pipeline" / balancer.id


def _source(data: list[Path], label_key: str, text_columns: list[str], work: Path) -> tuple[Any, list[str]]:
    """The component that gives the Examples, and their splits."""
    if len(data) == 1 and data[0].is_dir():
        inner, loose = folders.subfolders(str(data[0]))
        if splits := [name.removeprefix(SPLIT_PREFIX) for name in inner if name.startswith(SPLIT_PREFIX)]:
            return _importer(data[0], splits), splits
        if inner:
            _LOG.info("Reading the class folders.")
            return _class_folders(data[0], label_key)
        if not loose:
            raise BalanceError(f"{data[0]} is empty. Give a CSV file, TFRecord files or class folders.")
        data = [data[0] / name for name in loose]

    split = work / "input" / f"{SPLIT_PREFIX}{_UNSPLIT}"
    split.mkdir(parents=True)
    others = [path for path in data if path.is_dir() or folders.holds_records(str(path)) is False]
    if others and len(data) > 1:
        raise BalanceError(
            f"{others[0]} is no TFRecord file. Give TFRecord files only, one CSV file or one folder."
        )
    if others:
        _LOG.info("Reading the CSV file.")
        for number, records in enumerate(csv_examples.read(others[0], label_key, text_columns)):
            files.write(f"{split}/{number:09d}.gz", tfrecords.compress(tfrecords.frame(records)))
    else:
        for number, path in enumerate(sorted(set(data))):
            if not path.stat().st_size and len(data) == 1:
                raise BalanceError(f"{path} is empty. Give a file that holds records.")
            (split / f"{number:09d}{path.suffix}").symlink_to(path)
    return _importer(split.parent, [_UNSPLIT]), [_UNSPLIT]


def _importer(root: Path, splits: list[str]) -> Any:
    properties = {"split_names": artifact_utils.encode_split_names(splits)}
    return tfx.dsl.Importer(str(root), standard_artifacts.Examples, properties=properties).with_id("Importer")


def _class_folders(root: Path, label_key: str) -> tuple[Any, list[str]]:
    patterns = {name.lower(): f"{name}/*" for name in folders.split_folders(str(root))} or {_UNSPLIT: "*"}
    splits = [tfx.proto.Input.Split(name=name, pattern=pattern) for name, pattern in patterns.items()]
    # An empty output_config keeps these splits, where the default would cut a single one by hash.
    configs = {"input_config": tfx.proto.Input(splits=splits), "output_config": tfx.proto.Output()}
    return ClassFolderExampleGen(root, label_key, **configs), list(patterns)
