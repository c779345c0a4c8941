"""Reads the command line into the name of a command and its arguments in Python."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from tfx_balance.cli import forms
from tfx_balance.cli.flags import FLAGS, SECTIONS

_TABLES = "CSV, JSON Lines or Parquet files, or a folder of them"
_ANY_DATA = "tables or TFRecord files, a folder of them, a folder of class folders, or an Examples artifact"
_NOT_FOR_TABLES = ("include", "folders_are_classes", "feature_statistics", "beam_args")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tfx-balance: {message}\nSee '{self.prog} --help'.\n")


class _Collect(argparse.Action):
    """Keeps every use of a flag, where argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        words = [option_string == self.option_strings[0]] if self.nargs == 0 else values
        vars(namespace).setdefault(self.dest, []).append(words)


class _Version(argparse.Action):
    def __call__(self, parser: Any, *_: Any) -> None:
        # This import would slow down every other command.
        from importlib import metadata

        print(metadata.version("tfx-balance"))
        parser.exit()


def _add_data_command(commands: Any, name: str, help: str, data: str, without: Collection[str] = ()) -> None:
    """A command that takes DATA, and the flags of all arguments but those in `without`."""
    parser = commands.add_parser(
        name,
        help=help,
        usage="%(prog)s DATA... --label NAME --output DIR [options]",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("data", metavar="DATA", nargs="*", help=data)
    for title, flags in SECTIONS.items():
        section = parser.add_argument_group(title)
        for flag in flags:
            if flag.argument not in without:
                section.add_argument(
                    *flag.spellings.split(),
                    action=_Collect,
                    dest=flag.argument,
                    nargs=flag.form.nargs,
                    metavar=flag.words,
                    required=flag.argument == "output",
                    help=flag.help,
                )
    parser.set_defaults(data_parser=parser)


def parse(command_line: Sequence[str] | None) -> dict[str, Any]:
    """`command`, and what was given for it. A flag that was not given is absent, so that `balance` has the defaults."""
    parser = _Parser(prog="tfx-balance", description="Stratified, exactly balanced splits of a data set.")
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_data_command(commands, "run", "split and balance a data set", _ANY_DATA)
    _add_data_command(
        commands, "split", "split and balance a table, into Parquet files", _TABLES, _NOT_FOR_TABLES
    )
    show = commands.add_parser("show", help="print the class counts of an earlier run")
    show.add_argument(
        "artifact", metavar="ARTIFACT", help="an output DIR, or its balanced_examples or class_report"
    )
    check = commands.add_parser("check", help="read a whole artifact, and find any damage")
    check.add_argument("artifact", metavar="ARTIFACT", help="an output DIR, or a balanced_examples artifact")

    given = vars(parser.parse_args(command_line))
    return _in_python(given, given.pop("data_parser")) if "data_parser" in given else given


def _in_python(given: dict[str, Any], parser: argparse.ArgumentParser) -> dict[str, Any]:
    if bool(given.get("data")) == ("split" in given):
        parser.error("give either DATA or --split. DATA goes before any option that takes a list")
    for name, flag in FLAGS.items():
        if name in given:
            try:
                given[name] = flag.form.read(given[name])
            except forms.UsageError as error:
                parser.error(f"{flag.name}: {error}")
    if "split" in given:
        given["data"] = given.pop("split")
    return {"label_key": "label", **given}


def notes_on(given: dict[str, Any]) -> list[str]:
    """Points out each list that seems to be written with commas. It is not cut, since a name may hold one."""
    return [
        f"{flag.name} got the single item {items[0]!r}. Separate several with spaces, not commas."
        for name, flag in FLAGS.items()
        if flag.form in (forms.LIST, forms.LIST_OR_NOTHING) and len(items := given.get(name, ())) == 1
        if "," in items[0]
    ]
