"""Runs a command and reports its errors. Nothing slow is imported until the command line is understood."""

import atexit
import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO, TypeVar

from tfx_balance import labels
from tfx_balance.cli import command_line
from tfx_balance.errors import BalanceError, arg, spelt

Result = TypeVar("Result")

_HELD = (
    "{held_units:,} of the {units:,} {unit_kind} were placed by an earlier run. "
    "Earlier {unit_kind} that are gone: {gone_units:,}."
)


def main(words: Sequence[str] | None = None) -> int:
    # While the libraries load, and again at its exit, Python would search them for cycles: a fifth of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        return _main(words)
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python would complain again when it exits.
            _discard(sys.stdout)


def _main(words: Sequence[str] | None) -> int:
    try:
        given = command_line.parse(words)
    except BrokenPipeError:
        # Only the help goes to standard output there.
        return 0
    command, verbose = given.pop("command"), given.pop("verbose", False)
    # A label may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    terminal = sys.stderr if verbose or "data" not in given else _silence_frameworks()
    for note in command_line.notes_on(given):
        print(_as_note(note), file=terminal)
    try:
        result = {"run": _run, "split": _split, "show": _show, "check": _check}[command](given, terminal)
    except KeyboardInterrupt:
        print("tfx-balance: stopped.", file=terminal)
        return 130
    except Exception as error:
        if verbose:
            raise
        print(f"tfx-balance: {labels.display(_describe(error))}", file=terminal)
        return 1
    with contextlib.suppress(BrokenPipeError):
        print(result)
    return 0


# Each command returns what to print.


def _run(given: dict[str, Any], terminal: TextIO) -> str:
    from tfx_balance.standalone.api import balance

    result, notes = _work(balance, given, terminal)
    outputs = {"Examples": "balanced_examples", "Statistics": "class_statistics", "Anomalies": "anomalies"}
    return _summary(result.report, notes, given, list(outputs.items()))


def _split(given: dict[str, Any], terminal: TextIO) -> str:
    from tfx_balance.artifact.layout import table_name
    from tfx_balance.standalone.split_files import split_files

    report, notes = _work(split_files, given, terminal)
    return _summary(report, notes, given, [(name, table_name(name)) for name in report["splits"]])


def _show(given: dict[str, Any], terminal: TextIO) -> str:
    from tfx_balance.reporting import table
    from tfx_balance.standalone import result
    from tfx_balance.storage import files

    report = result.read_report(files.as_path(given["artifact"]).rstrip("/"))
    findings = [_as_note(finding["message"]) for finding in report["findings"]]
    return "\n".join([f"{table.render(report)}\n", *findings]).rstrip()


def _check(given: dict[str, Any], terminal: TextIO) -> str:
    from tfx_balance.artifact import manifest
    from tfx_balance.artifact.check import check
    from tfx_balance.standalone import result
    from tfx_balance.storage import files

    folder = files.as_path(given["artifact"]).rstrip("/")
    root = result.examples_in(folder)
    faults = check(root)
    if not faults and not any(split.shards for split in manifest.load(root).splits.values()):
        raise BalanceError(
            f"{folder} is the output of `tfx-balance split`, whose Parquet files have no checksums to check. "
            f"What {arg('previous')} reads of it is whole."
        )
    for fault in faults:
        print(labels.display(fault), file=terminal)
    if faults:
        raise BalanceError(f"{folder} is damaged. Restore it, or balance the data again.")
    return f"{labels.display(folder)} is whole."


def _summary(
    report: dict[str, Any], notes: list[str], given: dict[str, Any], outputs: list[tuple[str, str]]
) -> str:
    """`outputs` has a title and a path in the output folder for each output but the report."""
    from tfx_balance.artifact.layout import REPORT_HTML
    from tfx_balance.reporting import table
    from tfx_balance.storage import files

    notes = [*notes, *(finding["message"] for finding in report["findings"])]
    if given.get("previous") and report["units"] is not None:
        notes.append(_HELD.format_map(report))
    outputs = [*outputs, ("Report", f"class_report/{REPORT_HTML}")]
    width = max(len(title) for title, _ in outputs) + 2
    folder = files.as_path(given["output"]).removesuffix("/")
    paths = (f"{title}:".ljust(width) + f"{folder}/{path}" for title, path in outputs)
    return "\n".join([f"{table.render(report)}\n", *map(_as_note, notes), *paths])


def _work(
    function: Callable[..., Result], given: dict[str, Any], terminal: TextIO
) -> tuple[Result, list[str]]:
    """Calls the function, and returns its result and what it warned of in the data.

    A terminal gets a progress bar, and a log file a line for each stage.
    """
    from logging.handlers import BufferingHandler

    from tfx_balance.standalone.progress import ProgressBar

    bar = ProgressBar(terminal)
    stages = logging.StreamHandler(terminal)
    stages.addFilter(lambda record: record.levelno == logging.INFO and not terminal.isatty())
    logging.getLogger("tfx_balance").setLevel(logging.INFO)
    logging.getLogger("tfx_balance").addHandler(stages)
    warnings = BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("tfx_balance.writing").addHandler(warnings)
    if "derive_fn" in given:
        sys.path.insert(0, os.getcwd())
    try:
        with contextlib.closing(bar), contextlib.redirect_stdout(sys.stderr):
            result = function(**given, progress=bar if terminal.isatty() else False)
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
            return spelt(warning.message, command_line.spell)
    return record.getMessage()


def _as_note(text: str) -> str:
    return f"Note: {labels.display(text)}"


def _describe(error: Exception) -> str:
    if isinstance(error, BalanceError):
        return spelt(error.message, command_line.spell)
    if isinstance(error, OSError):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line} (--verbose shows the details)"


def _silence_frameworks() -> TextIO:
    """Discards standard error, also that of C++ code and worker processes. Returns the real one."""
    terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    _discard(sys.stderr)
    return terminal


def _discard(stream: TextIO) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
