"""Runs a command and reports its errors. Nothing slow is imported until the command line is understood."""

import atexit
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from tfx_balance import labels
from tfx_balance.cli import arguments, flags
from tfx_balance.errors import BalanceError, arg, spelt


def main(command_line: Sequence[str] | None = None) -> int:
    # At its exit, Python would search all that the libraries loaded for cycles, which is a tenth of a short run.
    atexit.register(gc.freeze)
    try:
        return _main(command_line)
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python would complain again when it exits.
            _discard(sys.stdout)


def _main(command_line: Sequence[str] | None) -> int:
    try:
        given = arguments.parse(command_line)
    except BrokenPipeError:
        # Only the help goes to standard output there.
        return 0
    command, verbose = given.pop("command"), given.pop("verbose", False)
    # A label may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    terminal = sys.stderr if verbose or "data" not in given else _silence_frameworks()
    for note in arguments.notes_on(given):
        print(f"Note: {labels.display(note)}", file=terminal)
    try:
        result = _execute(command, given, terminal)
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


def _execute(command: str, given: dict[str, Any], terminal: TextIO) -> str:
    if "data" in given:
        from tfx_balance.cli import run

        return (run.run if command == "run" else run.split)(given, terminal)
    from tfx_balance.standalone import result

    folder = given["artifact"].rstrip("/")
    if command == "show":
        from tfx_balance.reporting import table

        report = result.read_report(folder)
        findings = [f"Note: {labels.display(finding['message'])}" for finding in report["findings"]]
        return "\n".join([f"{table.render(report)}\n", *findings]).rstrip()
    from tfx_balance.artifact import manifest
    from tfx_balance.artifact.check import check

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


def _describe(error: Exception) -> str:
    if isinstance(error, BalanceError):
        return spelt(error.message, flags.spell)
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
