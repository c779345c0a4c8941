"""Reads the command line into a command and its arguments in Python, and spells an argument as its flag."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from tfx_balance import flags
from tfx_balance.errors import Argument
from tfx_balance.flags import Flag, Section
from tfx_balance.planning.settings import Settings, TableOptions, declarations

_TABLES = "CSV, JSON Lines or Parquet files, or a folder of them"
_ANY_DATA = "tables or TFRecord files, a folder of them, a folder of class folders, or an Examples artifact"

# The flags of the arguments that are neither in `Settings` nor in `TableOptions`.
# fmt: off
_OWN_FLAGS = {
    "split": Flag(Section.DATA, flags.SPLIT_DATA, "NAME=PATTERN", "the data of one split, in place of DATA; repeat it",
                  before="label_key"),
    "output": Flag(Section.DATA, flags.TEXT, "DIR", "gets the results and the report", before="derive_fn"),
    "previous": Flag(Section.SPLITS, flags.LIST, "DIR", "earlier outputs, whose records stay in their splits",
                     before="records_never_change"),
    "include": Flag(Section.FOLDERS, flags.LIST, "PATTERN", "read only files with such names, as in '*.jpg'",
                    run_only=True),
    "folders_are_classes": Flag(Section.FOLDERS, flags.SWITCH, "", "even if they look like splits", run_only=True),
    "beam_args": Flag(Section.RUNNING, flags.REPEATED, "ARG", "run on Beam, as in --beam-arg=--direct_num_workers=2; "
                      "repeat it for more", "--beam-arg", run_only=True),
    "verbose": Flag(Section.RUNNING, flags.SWITCH, "", "show the logs of Beam and TensorFlow, and tracebacks"),
}
# fmt: on


def _all_flags() -> dict[str, Flag]:
    """By argument, each with its spelling, in the order that they have within a section of `--help`."""
    found = [(name, each.flag) for name, each in declarations(Settings, TableOptions).items()]
    for name, flag in _OWN_FLAGS.items():
        place = list(dict(found)).index(flag.before) if flag.before else len(found)
        found.insert(place, (name, flag))
    return {
        name: flag._replace(spellings=flag.spellings or f"--{name.replace('_', '-')}") for name, flag in found
    }


FLAGS = _all_flags()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tfx-balance: {message}\nSee '{self.prog} --help'.\n")


class _Collect(argparse.Action):
    """Keeps every use of a flag, where argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        words = [option_string == self.option_strings[0]] if self.nargs in (0, "?") and not values else values
        vars(namespace).setdefault(self.dest, []).append([words] if isinstance(words, str) else words)


class _Version(argparse.Action):
    def __call__(self, parser: Any, *_: Any) -> None:
        # This import would slow down every other command.
        from importlib import metadata

        print(metadata.version("tfx-balance"))
        parser.exit()


def _add_data_command(commands: Any, name: str, help: str, data: str) -> None:
    parser = commands.add_parser(
        name,
        help=help,
        usage="%(prog)s DATA... --label NAME --output DIR [options]",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("data", metavar="DATA", nargs="*", help=data)
    sections = {section: parser.add_argument_group(section.value) for section in Section}
    for argument, flag in FLAGS.items():
        if name == "run" or not flag.run_only:
            sections[flag.section].add_argument(
                *flag.spellings.split(),
                action=_Collect,
                dest=argument,
                nargs=flag.form.nargs,
                metavar=flag.words,
                required=argument == "output",
                help=flag.help,
            )
    parser.set_defaults(data_parser=parser)


def parse(words: Sequence[str] | None) -> dict[str, Any]:
    """`command`, and what was given for it. A flag that was not given is absent, so that `balance` has the defaults."""
    parser = _Parser(prog="tfx-balance", description="Stratified, exactly balanced splits of a data set.")
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_data_command(commands, "run", "split and balance a data set", _ANY_DATA)
    _add_data_command(commands, "split", "split and balance a table, into Parquet files", _TABLES)
    show = commands.add_parser("show", help="print the class counts of an earlier run")
    show.add_argument(
        "artifact", metavar="ARTIFACT", help="an output DIR, or its balanced_examples or class_report"
    )
    check = commands.add_parser("check", help="read a whole artifact, and find any damage")
    check.add_argument("artifact", metavar="ARTIFACT", help="an output DIR, or a balanced_examples artifact")

    given = vars(parser.parse_args(words))
    return _in_python(given, given.pop("data_parser")) if "data_parser" in given else given


def _in_python(given: dict[str, Any], parser: argparse.ArgumentParser) -> dict[str, Any]:
    if bool(given.get("data")) == ("split" in given):
        parser.error("give either DATA or --split. DATA goes before any option that takes a list")
    for name, flag in FLAGS.items():
        if name in given:
            try:
                given[name] = flag.form.read(given[name])
            except flags.UsageError as error:
                parser.error(f"{flag.name}: {error}")
    if "split" in given:
        given["data"] = given.pop("split")
    return {"label_key": "label", **given}


def notes_on(given: dict[str, Any]) -> list[str]:
    """Points out each list that seems to be written with commas. It is not cut, since a name may hold one."""
    return [
        f"{flag.name} got the single item {items[0]!r}. Separate several with spaces, not commas."
        for name, flag in FLAGS.items()
        if flag.form in (flags.LIST, flags.LIST_OR_NOTHING) and len(items := given.get(name, ())) == 1
        if "," in items[0]
    ]


def spell(argument: Argument) -> str:
    """The argument as one would type it in a shell."""
    if argument == ("data", None):
        return "DATA"
    flag = FLAGS.get("split" if argument.name == "data" else argument.name)
    if flag is None:
        return str(argument)
    return flag.name if argument.value is None else flag.with_value(argument.value)
