"""Parses the command line and reports errors. TensorFlow loads only once a run is under way."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from fractions import Fraction
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from tfx_balance import labels
from tfx_balance.artifact import layout
from tfx_balance.cli import run
from tfx_balance.errors import BalanceError
from tfx_balance.reporting import table


def _ratios(text: str) -> dict[str, Fraction]:
    try:
        pairs = [item.split("=") for item in text.split(",")]
        ratios = {name.strip(): Fraction(ratio) for name, ratio in pairs}
    except (ValueError, ZeroDivisionError):
        ratios = {}
    if not ratios or len(ratios) != text.count("="):
        raise argparse.ArgumentTypeError(f"write each split once, as in train=8,eval=2, not {text!r}")
    return ratios


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tfx-balance: {message}\nSee '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tfx-balance", description="Stratified, exactly balanced splits for TensorFlow.")
    parser.add_argument("--version", action="version", version=metadata.version("tfx-balance"))
    commands = parser.add_subparsers(dest="command", required=True)

    balance = commands.add_parser("run", help="balance a data set with a local TFX pipeline")
    add = balance.add_argument
    add(
        "data",
        metavar="DATA",
        type=Path,
        nargs="+",
        help="a CSV file, TFRecord files or a folder of them, or a folder of class folders",
    )
    add(
        "--label",
        metavar="NAME",
        default="label",
        help="the column or feature with the class (default: label)",
    )
    add("--output", metavar="DIR", type=Path, required=True, help="gets the artifacts and the report")
    add(
        "--per-class",
        default="max",
        help='max (the default), min, median, none, a number, or {"label": number}',
    )
    add(
        "--split-ratios",
        metavar="RATIOS",
        type=_ratios,
        help="default: the data's own splits, else train=8,eval=2",
    )
    add("--balance-splits", metavar="SPLIT", nargs="*", default=["train"], help="default: train")
    add("--group-key", metavar="NAME", help="keep rows that share this value in one split")
    add("--classes", metavar="LABEL", nargs="+", help="all labels, in order of y")
    add("--ignore-labels", metavar="LABEL", nargs="+", default=[], help="labels that count as unlabelled")
    add("--one-hot", action="store_true", help="the label is the position of the 1 in a vector")
    add("--text", metavar="COLUMN", nargs="+", default=[], help="CSV columns to keep as text")
    add("--seed", type=int, default=0, help="default: 0")
    add("--no-statistics", action="store_true", help="skip TFDV's feature statistics")
    add(
        "--beam-arg",
        metavar="ARG",
        action="append",
        default=[],
        help="as in --beam-arg=--direct_num_workers=2; repeat it for more",
    )
    add("--verbose", action="store_true", help="show the logs of TFX, Beam and TensorFlow, and tracebacks")

    show = commands.add_parser("show", help="print the class counts of an earlier run")
    show.add_argument(
        "artifact",
        metavar="ARTIFACT",
        type=Path,
        help="an output DIR, or its balanced_examples or class_report",
    )
    return parser


def _table_of(folder: Path) -> str:
    places = [folder, folder / "class_report", Path(layout.own_folder(str(folder)))]
    for path in (place / layout.REPORT_JSON for place in places):
        if path.is_file():
            try:
                return table.render(json.loads(path.read_bytes()))
            except (ValueError, LookupError, TypeError) as error:
                raise BalanceError(
                    f"{path} is damaged, or is no class report. Run ClassBalancer again."
                ) from error
    raise BalanceError(
        f"{folder} holds no class report. Give the --output of a run, or a ClassBalancer artifact."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    verbose = getattr(options, "verbose", False)
    # A label may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    terminal = sys.stderr if verbose or options.command == "show" else run.silence_frameworks()
    try:
        if options.command == "show":
            print(_table_of(options.artifact))
        else:
            run.run(options, terminal)
            print(_table_of(options.output), run.describe_output(options.output), sep="\n\n")
    except KeyboardInterrupt:
        print("tfx-balance: stopped.", file=terminal)
        return 130
    except Exception as error:
        if verbose:
            raise
        message = str(error)
        if not isinstance(error, BalanceError | OSError):
            last_line = message.strip().rpartition("\n")[2]
            message = f"{type(error).__name__}: {last_line} (--verbose shows the details)"
        print(f"tfx-balance: {labels.display(message)}", file=terminal)
        return 1
    return 0
