"""`tfx-balance run`: looks after the terminal while `balance` works."""

import contextlib
import logging
import logging.handlers
import os
import sys
from typing import Any, TextIO

from tfx_balance import labels
from tfx_balance.artifact.layout import REPORT_HTML
from tfx_balance.cli.spelling import as_flags
from tfx_balance.errors import BalanceError
from tfx_balance.standalone.api import balance
from tfx_balance.standalone.progress import ProgressBar


def _note(text: str) -> str:
    return f"Note: {labels.display(as_flags(text))}"


def run(arguments: dict[str, Any], terminal: TextIO) -> str:
    """Returns what to print. A terminal gets a progress bar, and a log file a line for each stage."""
    bar = ProgressBar(terminal)
    log = logging.getLogger("tfx_balance")
    stages = logging.StreamHandler(terminal)
    # The warnings are printed with the result.
    stages.addFilter(lambda record: record.levelno == logging.INFO and not terminal.isatty())
    log.setLevel(logging.INFO)
    log.addHandler(stages)
    skipped = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger(balance.__module__).addHandler(skipped)
    # Google's client libraries would otherwise look for a cloud metadata server.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    with contextlib.closing(bar), contextlib.redirect_stdout(sys.stderr):
        try:
            result = balance(**arguments, progress=bar if terminal.isatty() else False)
        except BalanceError:
            # What was skipped may be the cause.
            bar.close()
            for record in skipped.buffer:
                print(_note(record.getMessage()), file=terminal)
            raise

    notes = [*result.notes, *(finding["message"] for finding in result.report["findings"])]
    if arguments.get("previous"):
        held, units = result.report["held_units"], result.report["units"]
        notes.append(f"{held:,} of the {units:,} units were placed by an earlier run, and kept their split.")
    output = os.path.join(arguments["output"], "")
    return "\n".join(
        [
            f"{result}\n",
            *map(_note, notes),
            f"Examples:   {output}balanced_examples",
            f"Statistics: {output}class_statistics",
            f"Anomalies:  {output}anomalies",
            f"Report:     {output}class_report/{REPORT_HTML}",
        ]
    )
