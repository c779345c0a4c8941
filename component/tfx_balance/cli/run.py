"""`tfx-balance run`: looks after the output folder and the terminal while the pipeline runs."""

import argparse
import contextlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tfx_balance.artifact.layout import REPORT_HTML, REPORT_JSON
from tfx_balance.errors import BalanceError
from tfx_balance.planning.settings import Settings

OUTPUTS = ("balanced_examples", "class_statistics", "anomalies", "class_report")

_LOG = logging.getLogger(__name__)


def silence_frameworks() -> TextIO:
    """Discards standard error, also that of C++ code and worker processes. Returns the real one."""
    terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    return terminal


def run(options: argparse.Namespace, terminal: TextIO) -> None:
    arguments: dict[str, Any] = {
        "label_key": options.label,
        "feature_statistics": not options.no_statistics,
        **{name: getattr(options, name) for name in ("per_class", "balance_splits", "seed", "split_ratios")},
        **{name: getattr(options, name) for name in ("group_key", "classes", "ignore_labels", "one_hot")},
    }
    # Fail before the slow imports. Which splits there are is known only once the data is.
    early: dict[str, Any] = {**arguments, "balance_splits": (), "group_key": None}
    Settings(**early)
    _check_paths(options.data, options.output)

    progress = logging.getLogger("tfx_balance")
    progress.setLevel(logging.INFO)
    progress.addHandler(logging.StreamHandler(terminal))
    # Google's client libraries would otherwise look for a cloud metadata server.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    with _work_folder(options.output) as work, contextlib.redirect_stdout(sys.stderr):
        _LOG.info("Loading TFX.")
        from tfx_balance.cli import pipeline

        made = pipeline.run(options.data, options.text, arguments, options.beam_arg, work)
        _check_paths([], options.output)
        for name in OUTPUTS:
            (folder,) = (made / name).iterdir()
            folder.rename(options.output / name)


def _check_paths(data: list[Path], output: Path) -> None:
    for path in data:
        if not path.exists():
            raise BalanceError(f"{path} does not exist. Give a local file or folder.")
        if output.resolve().is_relative_to(path.resolve()):
            raise BalanceError(f"{output} lies inside the data, {path}. Choose an --output outside it.")
    for name in OUTPUTS:
        if os.path.lexists(output / name):
            raise BalanceError(f"{output / name} already exists. Choose another --output, or move it away.")


@contextlib.contextmanager
def _work_folder(output: Path) -> Iterator[Path]:
    """Holds the pipeline's root and all temporary files. A failed run leaves no folder that it made."""
    new_folders = [folder for folder in (output, *output.parents) if not folder.exists()]
    output.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".tfx-balance-", dir=output.resolve()) as work:
            os.environ["TMPDIR"] = tempfile.tempdir = work
            yield Path(work)
    finally:
        with contextlib.suppress(OSError):
            for folder in new_folders:
                folder.rmdir()


def describe_output(output: Path) -> str:
    findings = json.loads((output / "class_report" / REPORT_JSON).read_bytes())["findings"]
    return "\n".join(
        [
            *(f"Note: {finding['message']}" for finding in findings),
            f"Examples:   {output / 'balanced_examples'}",
            f"Statistics: {output / 'class_statistics'}",
            f"Anomalies:  {output / 'anomalies'}",
            f"Report:     {output / 'class_report' / REPORT_HTML}",
        ]
    )
