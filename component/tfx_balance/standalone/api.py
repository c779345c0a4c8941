"""The `balance` function."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2
from typing_extensions import Never, Unpack

from tfx_balance import engine, labels
from tfx_balance.artifact import files
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import source_parts
from tfx_balance.inputs.folders.folder_layout import FolderOptions
from tfx_balance.inputs.sources import Sources
from tfx_balance.inputs.tables.table_options import TableOptions
from tfx_balance.planning import settings as planning
from tfx_balance.planning.arguments import feature_name
from tfx_balance.planning.settings import Options, Settings
from tfx_balance.standalone import output_folder
from tfx_balance.standalone.progress import ProgressBar, is_watched
from tfx_balance.standalone.result import Balanced, absolute, examples_in
from tfx_balance.writing.runners import LocalRunner, Runner

Path = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]

_DEFAULT_RATIOS = {"train": 8, "eval": 2}

# Stays in this process. Newer DirectRunners would first download Prism.
_DEFAULT_RUNNER = "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"

_LOG = logging.getLogger(__name__)


@planning.shows_options
def balance(
    data: Any,
    output: Path,
    label_key: str,
    *,
    previous: Balanced | Path | Sequence[Balanced | Path] | None = None,
    schema: schema_pb2.Schema | None = None,
    text_columns: Sequence[str] = (),
    list_columns: Sequence[str] = (),
    list_separator: str | None = None,
    rename_labels: Mapping[Any, Any] | None = None,
    column_names: Sequence[str] | None = None,
    encoding: str = "utf-8",
    quoting: bool | None = None,
    include: Sequence[str] | None = None,
    folders_are_classes: bool = False,
    beam_args: Sequence[str] = (),
    progress: bool | Progress = True,
    **options: Unpack[Options[Never]],
) -> Balanced:
    """Does the work of `ClassBalancer` with no pipeline, and takes its arguments.

    Data without splits of its own is cut 8:2 into "train" and "eval", unless `split_ratios` or `fold` is given.
    A run that fails leaves nothing behind, and none replaces the outputs of another.

    Args:
        data: A DataFrame or an Arrow table; the path of a CSV, Parquet or TFRecord file, or a pattern or a folder
            of such files; a folder of class folders; an Examples artifact; a list of these; or a dict of split
            name to any of these.
        output: The folder that gets `balanced_examples`, `class_statistics`, `anomalies` and `class_report`.
        label_key: The column or feature that holds the label.
        previous: Earlier results, or their folders. No record or group that they placed changes split.
        schema: Says how the readers parse each feature.
        text_columns: Columns of a table to keep as text, although they look like numbers.
        list_columns: Columns whose cells are lists, such as `4,27`. With `multi_label` or `one_hot` the label is one.
        list_separator: What parts the items of such a list. By default it is a comma.
        rename_labels: New names for the labels of a table, as in `{"high.": "high"}` or `{3: 2}`.
        column_names: The names of all columns, for CSV files that have no header.
        encoding: That of the CSV files.
        quoting: Whether CSV files put quotes around cells (True), or a quote is plain text (False). By default
            they do, unless their quotes show otherwise.
        include, folders_are_classes: As for `ClassFolderExampleGen`.
        beam_args: Runs on Beam, with these pipeline arguments. Its workers must reach `data` and `output`.
        progress: Whether long work shows a bar in a terminal or a notebook. A function is called in its place,
            with the name of a step, how much of it is done, and how much there is.
    """
    feature_name("label_key", label_key)
    output, earlier = _folder("output", output), _previous(previous)
    if isinstance(beam_args, str):
        raise BalanceError(f"beam_args must be a list of arguments, not {beam_args!r}.")
    if not isinstance(schema, schema_pb2.Schema | None):
        raise BalanceError(
            f"schema must be a Schema proto, not {type(schema).__name__}. Load a file with tfdv.load_schema_text."
        )
    sources = Sources.find(
        _absolute(data) if beam_args else data, FolderOptions(label_key, include, folders_are_classes)
    )
    has_splits = isinstance(data, Mapping) or len(sources.splits) > 1
    settings = _settings(label_key, dict(options), needs_cut=bool(earlier) or not has_splits)
    settings.check_split_names(settings.new_splits or list(sources.splits))
    if rename_labels and settings.one_hot:
        raise BalanceError(
            "rename_labels cannot go with one_hot, whose labels are places in a vector. Leave it out."
        )
    tables = TableOptions(
        label_key,
        label_is_list=settings.multi_label or settings.one_hot,
        text_columns=text_columns,
        list_columns=list_columns,
        list_separator=list_separator,
        rename_labels=rename_labels or {},
        column_names=column_names,
        encoding=encoding,
        quoting=quoting,
    )
    transform = sources.transform()
    _check_apart(output, sources)

    with output_folder.writing(output) as folders, _reporting(progress) as report_progress:
        parts = source_parts.parts_of(sources, tables, output_folder.work_folder(output), report_progress)
        for note in sources.notes:
            _LOG.warning("%s", note)
        runner = _beam_runner(beam_args) if beam_args else LocalRunner(report_progress)
        report = engine.run(
            settings,
            parts,
            engine.Outputs(*folders),
            runner,
            schema=schema,
            previous=earlier,
            transform=transform,
            artifacts=sources.artifacts(),
        )
    notes = list(sources.notes)
    ignored_none = not any(split["unlabelled"] for split in report["splits"].values())
    if settings.ignore_labels and ignored_none and not settings.multi_label:
        notes.append(f"ignore_labels names {labels.listed(settings.ignore_labels)}, which no record has.")
        _LOG.warning("%s", notes[-1])
    return Balanced(output, report, tuple(notes))


def _settings(label_key: str, options: dict[str, Any], needs_cut: bool) -> Settings:
    needs_cut = needs_cut or any(
        options.get(name) for name in ("group_key", "time_key", "separate_duplicates")
    )
    if needs_cut and options.get("split_ratios") is None and options.get("fold") is None:
        options["split_ratios"] = _DEFAULT_RATIOS
    return Settings.from_options(label_key, options)


def _folder(argument: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise BalanceError(f"{argument} must be the path of a folder, not {path!r}.")
    return absolute(path)


def _previous(previous: Any) -> list[str]:
    given = [] if previous is None else previous if isinstance(previous, list | tuple) else [previous]
    return [
        each.examples if isinstance(each, Balanced) else examples_in(_folder("previous", each))
        for each in given
    ]


def _absolute(data: Any) -> Any:
    """Beam's workers may run in another folder."""
    if isinstance(data, Mapping):
        return {name: _absolute(each) for name, each in data.items()}
    if isinstance(data, list | tuple):
        return [_absolute(each) for each in data]
    return absolute(data) if isinstance(data, str | os.PathLike) else data


def _check_apart(output: str, sources: Sources) -> None:
    """The next run would take the outputs for classes."""

    def real(path: str) -> str:
        return (os.path.realpath(path) if files.is_local(path) else path).rstrip("/") + "/"

    for folder in sources.folders:
        if real(output).startswith(real(folder)):
            raise BalanceError(f"{output} lies inside the data, {folder}. Set output to a folder outside it.")


@contextlib.contextmanager
def _reporting(progress: bool | Progress) -> Iterator[Progress | None]:
    if callable(progress):
        yield progress
    elif progress and is_watched(sys.stderr):
        with contextlib.closing(ProgressBar(sys.stderr)) as bar:
            yield bar
    else:
        yield None


def _beam_runner(arguments: Sequence[str]) -> Runner:
    import apache_beam as beam

    from tfx_balance.writing.runners.beam import BeamRunner

    # Of two values for one option, the last counts.
    return BeamRunner(functools.partial(beam.Pipeline, argv=[_DEFAULT_RUNNER, *arguments]))
