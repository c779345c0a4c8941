"""The arguments of a call to `balance`, checked, with its data found but not yet read."""

import contextlib
import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.class_files import FolderOptions
from tfx_balance.inputs.data import Progress
from tfx_balance.inputs.sources import Sources
from tfx_balance.inputs.tables import frames
from tfx_balance.inputs.tables.options import JOINED_LABEL_KEY
from tfx_balance.planning import arguments
from tfx_balance.planning.settings import CallOptions, Role, Settings, TableOptions, declarations, with_role
from tfx_balance.standalone.result import Balanced, absolute, examples_in
from tfx_balance.storage import files
from tfx_balance.writing.run import Run
from tfx_balance.writing.scratch import Scratch

Path = str | os.PathLike[str]

# Where the defaults of `balance` are not the declared ones.
DEFAULTS = {"feature_statistics": False}


@dataclasses.dataclass(frozen=True)
class Call:
    """`previous` has the roots of the earlier `balanced_examples`."""

    settings: Settings
    sources: Sources
    tables: TableOptions
    previous: list[str]

    @classmethod
    def of(cls, data: Any, label_key: str | Sequence[str], **options: Any) -> "Call":
        """`options` are those of `Settings`, those for tables and class folders, and `previous`."""
        options = DEFAULTS | options
        names = _column_names(data)
        label_key = _as_text(label_key, names)
        naming = with_role(Role.FEATURE, Role.FEATURES, Role.COLUMNS)
        options |= {name: _as_text(options[name], names) for name in naming if name in options}
        previous = _previous(options.pop("previous", None))
        tables = TableOptions(
            **{name: options.pop(name) for name in declarations(TableOptions) if name in options}
        )
        if isinstance(label_key, list | tuple):
            tables.label_columns = _label_columns(label_key, options)
            label_key = JOINED_LABEL_KEY
        arguments.feature_name("label_key", label_key)
        include, are_classes = options.pop("include", None), options.pop("folders_are_classes", False)
        sources = Sources.find(data, FolderOptions(str(label_key), include, are_classes))
        if not sources.has_splits and all(options.get(name) is None for name in with_role(Role.CUT)):
            options["split_ratios"] = arguments.DEFAULT_RATIOS
        settings = Settings.from_options(str(label_key), options, CallOptions)
        settings.check_split_names(settings.new_splits or list(sources.splits))
        return cls(settings, sources, tables, previous)

    def open(self, scratch: Scratch, progress: Progress | None = None) -> Run:
        """A run on threads, for those who need only the count and the cut."""
        return Run.open(
            self.settings,
            self.sources,
            scratch,
            tables=dataclasses.replace(self.tables, only_splits=True),
            previous=self.previous,
            progress=progress,
        )

    def check_apart(self, output: str) -> None:
        """Refuses an output inside the data, which the next run would take for classes."""

        def real(path: str) -> str:
            return files.real(path).rstrip("/") + "/"

        for folder in self.sources.folders:
            if real(output).startswith(real(folder)):
                raise BalanceError(
                    f"{output} lies inside the data, {folder}. Set {arg('output')} to a folder outside it."
                )


def _column_names(data: Any) -> dict[Hashable, str]:
    """The engine knows a column by the text of its name, which in a pandas frame may be a number or a tuple."""
    if isinstance(data, Mapping | list | tuple):
        several = data.values() if isinstance(data, Mapping) else data
        return {name: text for each in several for name, text in _column_names(each).items()}
    return {name: str(name) for name in data.columns} if frames.is_from(data, "pandas", "DataFrame") else {}


def _as_text(given: Any, names: dict[Hashable, str]) -> Any:
    """What names no column is left for the engine to check."""
    with contextlib.suppress(TypeError, KeyError):
        return None if given is None else names[given]
    return [_as_text(each, names) for each in given] if names and isinstance(given, list | tuple) else given


def _label_columns(given: Sequence[str], options: dict[str, Any]) -> tuple[str, ...]:
    """Checks a `label_key` that is a list, and makes its names the `classes` unless those are given."""
    names = arguments.column_list("label_key", given)
    if not options.get("multi_label") or options.get("one_hot"):
        raise BalanceError(
            f"Several columns as {arg('label_key')} each say with 0 or 1 whether a row has that label. For that, "
            f"pass {arg('multi_label', True)} and leave out {arg('one_hot')}. Otherwise, name one column."
        )
    if len(set(names)) < max(len(names), 2):
        raise BalanceError(
            f"As a list, {arg('label_key')} must name at least two columns, each once, not {list(names)}."
        )
    options["ignore_labels"] = ignored = arguments.label_texts(
        "ignore_labels", options.get("ignore_labels", ())
    )
    if options.get("classes") is None:
        options["classes"] = [name for name in names if name not in ignored]
    return names


def folder_path(argument: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise BalanceError(f"{arg(argument)} must be the path of a folder, not {path!r}.")
    return absolute(path)


def _previous(previous: Any) -> list[str]:
    if previous is None or previous is False:
        return []
    given = previous if isinstance(previous, list | tuple) else [previous]
    return [
        each.examples if isinstance(each, Balanced) else examples_in(folder_path("previous", each))
        for each in given
    ]
