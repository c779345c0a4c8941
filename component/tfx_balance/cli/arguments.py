"""The command's flags. Each flag of `run` stands for the argument of `balance` that is its `dest`."""

import argparse
import functools
from fractions import Fraction
from importlib import metadata
from typing import Any, NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tfx-balance: {message}\nSee '{self.prog} --help'.\n")


def _ratios(text: str) -> dict[str, Fraction]:
    try:
        pairs = [item.split("=") for item in text.split(",")]
        ratios = {name.strip(): Fraction(ratio) for name, ratio in pairs}
    except (ValueError, ZeroDivisionError):
        ratios = {}
    if not ratios or len(ratios) != text.count("="):
        raise argparse.ArgumentTypeError(f"write each split once, as in train=8,eval=2, not {text!r}")
    return ratios


def _split(text: str) -> tuple[str, str]:
    name, _, pattern = text.partition("=")
    if not name or not pattern:
        raise argparse.ArgumentTypeError(f"write a name and a path, as in train=train.csv, not {text!r}")
    return name, pattern


def _bins(text: str) -> int | list[float]:
    try:
        return [float(edge) for edge in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give a number of bins, or edges as in 0,5,10, not {text!r}"
        ) from None


def _add_run_flags(run: argparse.ArgumentParser) -> list[argparse.Action]:
    actions: list[argparse.Action] = []

    def group(title: str) -> Any:
        add = run.add_argument_group(title).add_argument
        return lambda flag, help, **more: actions.append(add(flag, help=help, **more))

    add = group("data and output")
    add(
        "data",
        "CSV, Parquet or TFRecord files, a folder of them, a folder of class folders, or an Examples artifact",
        metavar="DATA",
        nargs="*",
    )
    add(
        "--split",
        "the data of one split, in place of DATA; repeat it",
        metavar="NAME=PATTERN",
        type=_split,
        action="append",
    )
    add(
        "--label",
        "the column or feature with the class (default: label)",
        dest="label_key",
        metavar="NAME",
        default="label",
    )
    add("--output", "gets the artifacts and the report", metavar="DIR", required=True)

    add = group("splits")
    add(
        "--split-ratios",
        "default: the data's own splits, else train=8,eval=2",
        metavar="RATIOS",
        type=_ratios,
    )
    add("--fold", "hold out fold I of K, counted from 0", metavar=("I", "K"), nargs=2, type=int)
    add("--group-key", "keep rows that share this value in one split", metavar="NAME")
    add("--time-key", "cut by this time, earliest first", metavar="NAME")
    add("--previous", "earlier outputs, whose records stay in their splits", metavar="DIR", nargs="+")
    add("--separate-duplicates", "let equal records go to different splits", action="store_true")
    add("--resplit-transformed", "allow new splits of Transform's output", action="store_true")
    add("--seed", "default: 0", type=int)

    add = group("classes")
    add(
        "--per-class",
        'auto (the default), max, min, median, none, a number, or {"label": number}',
        metavar="COUNT",
    )
    add("--balance-splits", "default: train", metavar="SPLIT", nargs="*")
    add("--attributes", "balance each label with each value of these", metavar="NAME", nargs="+")
    add("--bins", "the label is a number: how many ranges, or their edges, as in 0,5,10", type=_bins)
    add("--multi-label", "a record may have several labels", action="store_true")
    add("--one-hot", "the label is the position of the 1 in a vector", action="store_true")
    add("--classes", "all labels, in order of y", metavar="LABEL", nargs="+")
    add("--ignore-labels", "labels that count as unlabelled", metavar="LABEL", nargs="+")

    add = group("tables")
    add(
        "--columns",
        "all column names, for CSV files with no header",
        dest="column_names",
        metavar="NAME",
        nargs="+",
    )
    add("--encoding", "of CSV files (default: utf-8)", metavar="NAME")
    add("--quoting", "whether quotes enclose cells, or are plain text", action=argparse.BooleanOptionalAction)
    add("--text", "columns to keep as text", dest="text_columns", metavar="COLUMN", nargs="+")
    add(
        "--lists",
        "columns whose cells are lists, such as 4,27",
        dest="list_columns",
        metavar="COLUMN",
        nargs="+",
    )
    add("--list-separator", "what parts the items of a list (default: a comma)", metavar="TEXT")
    add(
        "--rename-label",
        "respell a label; repeat it for more",
        dest="rename_labels",
        metavar=("OLD", "NEW"),
        nargs=2,
        action="append",
    )

    add = group("class folders")
    add("--include", "read only files with such names, as in '*.jpg'", metavar="PATTERN", nargs="+")
    add("--folders-are-classes", "even if they look like splits", action="store_true")

    add = group("running")
    add("--no-statistics", "skip TFDV's feature statistics", dest="feature_statistics", action="store_false")
    add(
        "--beam-arg",
        "run on Beam, as in --beam-arg=--direct_num_workers=2; repeat it for more",
        dest="beam_args",
        metavar="ARG",
        action="append",
    )
    add("--verbose", "show the logs of Beam and TensorFlow, and tracebacks", action="store_true")
    return actions


def parse(arguments: Any) -> dict[str, Any]:
    """`command`, and what was given for it. A flag that was not given is absent, so that `balance` has the defaults."""
    parser = _Parser(prog="tfx-balance", description="Stratified, exactly balanced splits for TensorFlow.")
    parser.add_argument("--version", action="version", version=metadata.version("tfx-balance"))
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="split and balance a data set",
        usage="%(prog)s DATA... --label NAME --output DIR [options]",
        argument_default=argparse.SUPPRESS,
    )
    _add_run_flags(run)
    show = commands.add_parser("show", help="print the class counts of an earlier run")
    show.add_argument(
        "artifact", metavar="ARTIFACT", help="an output DIR, or its balanced_examples or class_report"
    )
    check = commands.add_parser("check", help="read a whole artifact, and find any damage")
    check.add_argument("artifact", metavar="ARTIFACT", help="an output DIR, or a balanced_examples artifact")

    given = vars(parser.parse_args(arguments))
    if given["command"] == "run":
        _to_python(given, run)
    return given


def _to_python(given: dict[str, Any], run: argparse.ArgumentParser) -> None:
    if bool(given.get("data")) == ("split" in given):
        run.error("give either DATA or --split. DATA goes before any option that takes a list")
    if "split" in given:
        given["data"] = {}
        for name, pattern in given.pop("split"):
            given["data"].setdefault(name, []).append(pattern)
    if "rename_labels" in given:
        given["rename_labels"] = dict(given["rename_labels"])
    if len(names := given.get("column_names", ())) == 1:
        given["column_names"] = [name.strip() for name in names[0].split(",")]


@functools.cache
def _run_flags() -> list[argparse.Action]:
    return [action for action in _add_run_flags(argparse.ArgumentParser()) if action.option_strings]


def flags() -> dict[str, str]:
    """The flag for each argument of `balance`."""
    return {action.dest: action.option_strings[0] for action in _run_flags()}


def notes_on(given: dict[str, Any]) -> list[str]:
    """Points out each list that seems to be written with commas. It is not cut, since a name may hold one."""
    return [
        f"{action.option_strings[0]} got the single item {items[0]!r}. Separate several with spaces, not commas."
        for action in _run_flags()
        if action.nargs in ("+", "*") and len(items := given.get(action.dest, ())) == 1 and "," in items[0]
    ]
