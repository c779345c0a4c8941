"""The `balance` function."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Unpack

from tfx_balance import engine, extras
from tfx_balance.errors import BalanceError, arg, spelt
from tfx_balance.planning.settings import CallOptions, shows_options
from tfx_balance.standalone import output_folder
from tfx_balance.standalone.call import DEFAULTS, Call, Path, folder_path
from tfx_balance.standalone.progress import Progress, reporting
from tfx_balance.standalone.result import Balanced, absolute
from tfx_balance.writing.run import Runner

if TYPE_CHECKING:
    from tensorflow_metadata.proto.v0 import schema_pb2

# Stays in this process. Newer DirectRunners would first download Prism.
_DEFAULT_RUNNER = "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"


@shows_options(CallOptions, **DEFAULTS)
def balance(
    data: Any,
    output: Path,
    label_key: str | Sequence[str],
    *,
    previous: Balanced | Path | Sequence[Balanced | Path] | Literal[False] | None = None,
    schema: "schema_pb2.Schema | None" = None,
    include: Sequence[str] | None = None,
    folders_are_classes: bool = False,
    beam_args: Sequence[str] = (),
    progress: bool | Progress = True,
    **options: Unpack[CallOptions],
) -> Balanced:
    """Does the work of `ClassBalancer` with no pipeline, and takes its arguments.

    Data without splits of its own is cut 8:2 into "train" and "eval", unless `split_ratios`, `split_times` or
    `fold` is given. A run that fails leaves nothing behind, and none replaces the outputs of another.

    Args:
        data: A pandas or Polars frame, a Hugging Face `Dataset`, or an Arrow table or stream; the path of a CSV,
            JSON Lines, Parquet, Arrow or TFRecord file, or a pattern or a folder of such files; a folder of class
            folders; an Examples artifact; a list of these; or a dict of split name to any of these. `{SPAN}` in a
            pattern matches a span's number.
        output: The folder that gets `balanced_examples`, `class_statistics`, `anomalies` and `class_report`.
        label_key: The column or feature that holds the label. With `multi_label`, it may be a list of 0/1 columns.
        previous: Earlier results, or their folders. No record or group that they placed changes split.
        schema: Says how the readers parse each feature.
        exclude_columns: Columns of a table to leave out.
        text_columns: Columns of a table to keep as text, although they look like numbers.
        list_columns: Columns whose cells are lists, such as `4,27`. With `multi_label` or `one_hot` the label is one.
        list_separator: What separates the items of such a list. By default it is a comma.
        rename_labels: New names for the labels of a table, as in `{"high.": "high"}` or `{3: 2}`.
        column_names: The names of all columns, for CSV files that have no header.
        skip_rows: How many lines at the top of each CSV file to skip.
        delimiter: What separates the cells of CSV files. By default their header shows it.
        encoding: That of the CSV and JSON Lines files.
        quoting: Whether CSV files put quotes around cells (True), or a quote is plain text (False). By default
            they do, unless their quotes show otherwise. "'" reads single quotes.
        include, folders_are_classes: As for `ClassFolderExampleGen`.
        beam_args: Runs on Beam, with these pipeline arguments. Its workers must reach `data` and `output`.
        feature_statistics: Whether TFDV makes `class_statistics`. It needs the extra "tfx", and some seconds.
        progress: Whether long work shows a bar in a terminal or a notebook. A function is called in its place,
            with the name of a step, how much of it is done, and how much there is.
    """
    output = folder_path("output", output)
    _check_extras(schema, beam_args, bool(options.get("feature_statistics")))
    call = Call.of(
        _absolute(data) if beam_args else data,
        label_key,
        previous=previous,
        include=include,
        folders_are_classes=folders_are_classes,
        **options,
    )
    call.check_apart(output)
    with output_folder.writing(output) as folders, reporting(progress) as report_progress:
        report, notes = engine.run(
            call.settings,
            call.sources,
            engine.Outputs(*folders),
            tables=call.tables,
            previous=call.previous,
            runner=_beam_runner(beam_args) if beam_args else None,
            progress=report_progress,
            schema=schema,
        )
    return Balanced(output, report, tuple(map(spelt, notes)))


def _check_extras(schema: object, beam_args: Sequence[str], feature_statistics: bool) -> None:
    if feature_statistics:
        extras.require("tfx", arg("feature_statistics", True))
    if isinstance(beam_args, str):
        raise BalanceError(f"{arg('beam_args')} must be a list of arguments, not {beam_args!r}.")
    if beam_args:
        extras.require("tfx", arg("beam_args"), only="apache_beam")
    if schema is not None:
        from tensorflow_metadata.proto.v0 import schema_pb2

        if not isinstance(schema, schema_pb2.Schema):
            raise BalanceError(
                f"{arg('schema')} must be a Schema proto, not {type(schema).__name__}. "
                "Load a file with tfdv.load_schema_text."
            )
        extras.require("tfx", arg("schema"))


def _absolute(data: Any) -> Any:
    """Beam's workers may run in another folder."""
    if isinstance(data, Mapping):
        return {name: _absolute(each) for name, each in data.items()}
    if isinstance(data, list | tuple):
        return [_absolute(each) for each in data]
    return absolute(data) if isinstance(data, str | os.PathLike) else data


def _beam_runner(arguments: Sequence[str]) -> Runner:
    import apache_beam as beam

    from tfx_balance.writing.beam_runner import BeamRunner

    # Of two values for one option, the last counts.
    return BeamRunner(functools.partial(beam.Pipeline, argv=[_DEFAULT_RUNNER, *arguments]))
