"""The flag that stands for each argument of `balance`, on the command line and in messages."""

import ast
import contextlib
import shlex
from typing import NamedTuple

from tfx_balance.cli import forms
from tfx_balance.cli.forms import Form
from tfx_balance.errors import Argument


class Flag(NamedTuple):
    """`spellings` is the flag, and for a switch perhaps its opposite. `words` names what follows it."""

    spellings: str
    form: Form
    words: str | tuple[str, str]
    help: str
    other_name: str | None = None

    @property
    def name(self) -> str:
        return self.spellings.split()[0]

    @property
    def argument(self) -> str:
        return self.other_name or self.name.removeprefix("--").replace("-", "_")


def _switch(spellings: str, help: str, other_name: str | None = None) -> Flag:
    return Flag(spellings, forms.SWITCH, "", help, other_name)


# fmt: off
SECTIONS = {
    "data and output": [
        Flag("--split", forms.SPLIT_DATA, "NAME=PATTERN", "the data of one split, in place of DATA; repeat it"),
        Flag("--label", forms.NAME_OR_NAMES, "NAME",
             "the column or feature with the class (default: label); with --multi-label, repeat it for 0/1 columns",
             "label_key"),
        Flag("--output", forms.TEXT, "DIR", "gets the results and the report"),
        Flag("--derive-fn", forms.TEXT, "MODULE.FUNCTION", "makes features that the data lacks, such as the label"),
    ],
    "splits": [
        Flag("--split-ratios", forms.RATIOS, "RATIOS", "default: the data's own splits, else train=8,eval=2"),
        Flag("--split-times", forms.TIME_RANGES, "SPLIT=START..END",
             "cut by --time-key at these times, as in train=..2024-05-01 eval=2024-06-01.."),
        Flag("--fold", forms.FOLD, ("I", "K"), "hold out fold I of K, counted from 0"),
        Flag("--id-key", forms.TEXT, "NAME", "identifies a record, however its values change"),
        Flag("--group-key", forms.NAME_OR_NAMES, "NAME",
             "keep rows that share this value in one split; repeat it for a key of several parts"),
        Flag("--time-key", forms.TEXT, "NAME", "cut by this time, earliest first"),
        Flag("--previous", forms.LIST, "DIR", "earlier outputs, whose records stay in their splits"),
        _switch("--records-never-change", "with --previous: records come and go, but none is corrected"),
        _switch("--separate-duplicates", "let equal records go to different splits"),
        _switch("--resplit-transformed", "allow new splits of Transform's output"),
        Flag("--seed", forms.INTEGER, "SEED", "default: 0"),
    ],
    "classes": [
        Flag("--per-class", forms.TEXT, "COUNT",
             'auto (the default), max, min, median, none, a number, or {"label": number}'),
        Flag("--balance-splits", forms.LIST_OR_NOTHING, "SPLIT", "default: train"),
        Flag("--attributes", forms.LIST, "NAME", "balance each label with each value of these"),
        Flag("--bins", forms.BINS, "BINS", "the label is a number: how many ranges, or their edges, as in 0,5,10"),
        _switch("--multi-label", "a record may have several labels"),
        _switch("--one-hot", "the label is the position of the 1 in a vector"),
        Flag("--classes", forms.LIST, "LABEL", "all labels, in order of y"),
        Flag("--ignore-labels", forms.LIST, "LABEL", "labels that count as unlabelled"),
    ],
    "weights": [
        Flag("--keep", forms.SHARES, ("SPLIT LABEL", "VALUE"),
             "keep only a share of a class, as in --keep train 0 0.02; repeat it for more. The last VALUE is the "
             "share, and any before it are those of --attributes"),
        Flag("--weight-key", forms.TEXT, "NAME", "how many real records each one stands for"),
        Flag("--sample-weight-key", forms.TEXT, "NAME",
             "add this feature, a weight that undoes the balancing (default with --keep: sample_weight)"),
    ],
    "tables": [
        Flag("--exclude-columns", forms.LIST, "COLUMN", "columns to leave out"),
        Flag("--columns", forms.HEADER, "NAME", "all column names, for CSV files with no header", "column_names"),
        Flag("--skip-rows", forms.INTEGER, "COUNT", "how many rows to skip at the top of each CSV file"),
        Flag("--delimiter", forms.CHARACTER, "CHARACTER", "what parts the cells of CSV files; tab for a tab"),
        Flag("--encoding", forms.TEXT, "NAME", "of CSV files (default: utf-8)"),
        _switch("--quoting --no-quoting", "whether quotes enclose cells, or are plain text"),
        Flag("--text", forms.LIST, "COLUMN", "columns to keep as text", "text_columns"),
        Flag("--lists", forms.LIST, "COLUMN", "columns whose cells are lists, such as 4,27", "list_columns"),
        Flag("--list-separator", forms.TEXT, "TEXT", "what parts the items of a list (default: a comma)"),
        Flag("--rename-label", forms.PAIRS, ("OLD", "NEW"), "respell a label; repeat it for more",
             "rename_labels"),
    ],
    "class folders": [
        Flag("--include", forms.LIST, "PATTERN", "read only files with such names, as in '*.jpg'"),
        _switch("--folders-are-classes", "even if they look like splits"),
    ],
    "running": [
        _switch("--statistics --no-statistics",
                "have TFDV describe each class's features (default: no); needs the extra tfx", "feature_statistics"),
        Flag("--beam-arg", forms.REPEATED, "ARG",
             "run on Beam, as in --beam-arg=--direct_num_workers=2; repeat it for more", "beam_args"),
        _switch("--verbose", "show the logs of Beam and TensorFlow, and tracebacks"),
    ],
}
# fmt: on

FLAGS = {flag.argument: flag for section in SECTIONS.values() for flag in section}


def spell(argument: Argument) -> str:
    """The argument as one would type it in a shell."""
    if argument == ("data", None):
        return "DATA"
    flag = FLAGS.get("split" if argument.name == "data" else argument.name)
    if flag is None:
        return str(argument)
    if argument.value is None:
        return flag.name
    if argument.value == "False" and flag.form is forms.SWITCH:
        return flag.spellings.partition(" ")[2] or f"no {flag.name}"
    if argument.value == "None":
        return f"{flag.name} none" if argument.name == "per_class" else f"no {flag.name}"
    # A placeholder such as `...`, or a value of the wrong type, is shown as it is.
    with contextlib.suppress(ValueError, SyntaxError, TypeError, AttributeError):
        if (value := ast.literal_eval(argument.value)) is not ...:
            return " ".join(_typed(flag, [str(word) for word in use]) for use in flag.form.write(value))
    return f"{flag.name} {argument.value}"


def _typed(flag: Flag, words: list[str]) -> str:
    if flag.form.nargs == 1 and words[0].startswith("-"):
        return f"{flag.name}={shlex.quote(words[0])}"
    return shlex.join([flag.name, *words])
