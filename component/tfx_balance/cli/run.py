"""`tfx-balance run` and `split`, and the care of the terminal while they work through data."""

import contextlib
import logging
import logging.handlers
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO, TypeVar

from tfx_balance import labels
from tfx_balance.artifact.layout import REPORT_HTML
from tfx_balance.cli import flags
from tfx_balance.errors import BalanceError, spelt
from tfx_balance.reporting import table
from tfx_balance.reporting.report import Report
from tfx_balance.standalone.progress import ProgressBar

Result = TypeVar("Result")

_HELD = (
    "{held_units:,} of the {units:,} {unit_kind} were placed by an earlier run, and kept their split. "
    "Earlier {unit_kind} that are gone: {gone_units:,}."
)


def run(arguments: dict[str, Any], terminal: TextIO) -> str:
    """Returns what to print."""
    from tfx_balance.standalone.api import balance

    result, notes = _work(balance, arguments, terminal)
    outputs = {"Examples": "balanced_examples", "Statistics": "class_statistics", "Anomalies": "anomalies"}
    return _summary(result.report, notes, arguments, list(outputs.items()))


def split(arguments: dict[str, Any], terminal: TextIO) -> str:
    """Returns what to print."""
    from tfx_balance.standalone.split_files import file_name, split_files

    report, notes = _work(split_files, arguments, terminal)
    return _summary(report, notes, arguments, [(name, file_name(name)) for name in report["splits"]])


def _summary(
    report: Report, notes: list[str], arguments: dict[str, Any], outputs: list[tuple[str, str]]
) -> str:
    """`outputs` has a title and a path in the output folder for each output but the report."""
    notes = [*notes, *(finding["message"] for finding in report["findings"])]
    if arguments.get("previous") and report["units"] is not None:
        notes.append(_HELD.format_map(report))
    outputs = [*outputs, ("Report", f"class_report/{REPORT_HTML}")]
    width = max(len(title) for title, _ in outputs) + 2
    paths = (f"{title}:".ljust(width) + os.path.join(arguments["output"], path) for title, path in outputs)
    return "\n".join([f"{table.render(report)}\n", *map(_as_note, notes), *paths])


def _work(
    function: Callable[..., Result], arguments: dict[str, Any], terminal: TextIO
) -> tuple[Result, list[str]]:
    """Calls the function, and returns its result and what it warned of in the data.

    A terminal gets a progress bar, and a log file a line for each stage.
    """
    bar = ProgressBar(terminal)
    stages = logging.StreamHandler(terminal)
    stages.addFilter(lambda record: record.levelno == logging.INFO and not terminal.isatty())
    logging.getLogger("tfx_balance").setLevel(logging.INFO)
    logging.getLogger("tfx_balance").addHandler(stages)
    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("tfx_balance.standalone").addHandler(warnings)
    # Google's client libraries would otherwise look for a cloud metadata server.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    if "derive_fn" in arguments:
        sys.path.insert(0, os.getcwd())
    try:
        with contextlib.closing(bar), contextlib.redirect_stdout(sys.stderr):
            result = function(**arguments, progress=bar if terminal.isatty() else False)
    except BalanceError:
        # What was skipped may be the cause.
        for record in warnings.buffer:
            print(_as_note(_with_flags(record)), file=terminal)
        raise
    return result, list(map(_with_flags, warnings.buffer))


def _with_flags(record: logging.LogRecord) -> str:
    """A warning that names arguments is logged as a `BalanceError`, which knows where they are."""
    match record.args:
        case [BalanceError() as warning]:
            return spelt(warning.message, flags.spell)
    return record.getMessage()


def _as_note(text: str) -> str:
    return f"Note: {labels.display(text)}"
