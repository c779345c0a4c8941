"""Flags, as they are read and as messages spell them."""

import ast
import inspect
import re
import shlex
from fractions import Fraction

import pytest

from tests.support.imports import PACKAGE, ROOT
from tfx_balance import balance
from tfx_balance.cli.command_line import FLAGS, notes_on, parse, spell
from tfx_balance.errors import arg, spelt


def parsed(flags):
    given = parse(shlex.split(f"run x --output o {flags}"))
    return {name: value for name, value in given.items() if name not in ("command", "data", "output")}


def test_every_argument_of_balance_that_can_be_typed_has_a_flag():
    parameters = set(inspect.signature(balance).parameters)
    assert parameters - FLAGS.keys() == {"data", "schema", "progress"}
    assert FLAGS.keys() - parameters == {"split", "verbose"}


def test_the_manual_has_every_flag():
    named = set(re.findall(r"--[a-z-]+", (ROOT / "docs/reference/command.md").read_text()))
    assert {spelling for flag in FLAGS.values() for spelling in flag.spellings.split()} <= named


@pytest.mark.parametrize(
    ("name", "value", "typed"),
    [
        ("label_key", "y", "--label y"),
        ("label_key", ["a", "b"], "--label a --label b"),
        ("group_key", "a b", "--group-key 'a b'"),
        ("group_key", ["a", "b"], "--group-key a --group-key b"),
        ("seed", 3, "--seed 3"),
        ("fold", (1, 5), "--fold 1 5"),
        ("bins", 4, "--bins 4"),
        ("bins", [-1, 0, 2.5], "--bins=-1,0,2.5"),
        ("split_ratios", {"train": 8, "eval": 2}, "--split-ratios train=8,eval=2"),
        (
            "split_times",
            {"train": (None, "2024-05-01"), "eval": ("2024-06-01 12:00:00.5", None)},
            "--split-times train=..2024-05-01 'eval=2024-06-01 12:00:00.5..'",
        ),
        ("split_times", {"a": (-1, 2.5), "b": (2**60 + 1, None)}, f"--split-times a=-1..2.5 b={2**60 + 1}.."),
        ("keep", {"train": {"-1": 0.25, "<=50K": 0.5}}, "--keep train -1 0.25 --keep train '<=50K' 0.5"),
        ("keep", {"a": {("0", "F"): 0.5}, "b": {"0": 1}}, "--keep a 0 F 0.5 --keep b 0 1"),
        ("classes", ["a, b", "c"], "--classes 'a, b' c"),
        ("balance_splits", [], "--balance-splits"),
        ("rename_labels", {"a.": "a", "b.": "b"}, "--rename-label a. a --rename-label b. b"),
        ("delimiter", "\t", "--delimiter tab"),
        ("delimiter", ";", "--delimiter ';'"),
        ("one_hot", True, "--one-hot"),
        ("quoting", False, "--no-quoting"),
        ("feature_statistics", True, "--statistics"),
        ("feature_statistics", False, "--no-statistics"),
        ("beam_args", ["--a=1", "--b"], "--beam-arg=--a=1 --beam-arg=--b"),
    ],
)
def test_a_value_is_spelt_as_it_is_read(name, value, typed):
    assert spelt(arg(name, value), spell) == typed
    assert parsed(typed) == {"label_key": "label", name: value}


@pytest.mark.parametrize(
    ("message", "typed"),
    [
        (f"Check {arg('label_key')} and {arg('data')}.", "Check --label and DATA."),
        (arg("classes", ...), "--classes ..."),
        (arg("per_class", None), "--per-class none"),
        (arg("per_class", {"cat": 5}), "--per-class " + shlex.quote("{'cat': 5}")),
        (arg("time_key", None), "no --time-key"),
        (arg("one_hot", False), "no --one-hot"),
        (arg("data", {"train": "a", "eval": "b"}), "--split train=a --split eval=b"),
        (arg("keep", 3), "--keep 3"),
        (arg("seed", Fraction(1, 2)), "--seed Fraction(1, 2)"),
        (arg("schema"), "schema"),
        ("'per_class' in per_class.csv", "'per_class' in per_class.csv"),
    ],
)
def test_only_arguments_are_respelt(message, typed):
    assert spelt(message, spell) == typed


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--previous a b --previous c", "previous", ["a", "b", "c"]),
        ("--exclude-columns a --exclude-columns b", "exclude_columns", ["a", "b"]),
        ("--columns 'a, b'", "column_names", ["a", "b"]),
        ("--split-times a=..1 --split-times b=1..", "split_times", {"a": (None, 1), "b": (1, None)}),
        ("--keep a 0 1/3", "keep", {"a": {"0": Fraction(1, 3)}}),
    ],
)
def test_lists_add_up(flags, name, value):
    assert parsed(flags)[name] == value


@pytest.mark.parametrize("argument", FLAGS)
def test_no_flag_drops_its_first_use(argument):
    flag = FLAGS[argument]

    def use(n):
        special = {
            "keep": f"a {n} 1",
            "split_times": f"s{n}=..",
            "split": f"s{n}=a",
            "split_ratios": f"s={n}",
        }
        return f"{flag.name} " + special.get(argument, f"{n} " * {0: 0, 2: 2}.get(flag.form.nargs, 1))

    data = "" if argument == "split" else "x"
    output = "" if argument == "output" else "--output o"
    last = parse(f"run {data} {output} {use(2)}".split())
    try:
        assert parse(f"run {data} {output} {use(1)} {use(2)}".split()) != last
    except SystemExit as refusal:
        assert refusal.code == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1 --seed 2", "--seed: give it only once"),
        ("--quoting --no-quoting", "--quoting: give it only once"),
        ("--skip-rows few", "--skip-rows: give a whole number, not 'few'"),
        ("--rename-label a b --rename-label a c", "names 'a' more than once"),
        ("--split-ratios a=1,a=2", "names 'a' more than once"),
        ("--split-ratios 8:2", "as in train=8,eval=2"),
        ("--split-times a=..1 a=1..", "names 'a' more than once"),
        ("--split-times train=2024-05-01", "write SPLIT=START..END"),
        ("--split-times a=1...5", "write SPLIT=START..END"),
        ("--keep a 0 0.1 --keep a 0 0.2", "names '0' more than once"),
        ("--keep train 0.02", "as in --keep train 0 0.02"),
        ("--keep train 0 2%", "as in --keep train 0 0.02"),
        ("--split a=b", "either DATA or --split"),
    ],
)
def test_wrong_usage_is_refused(capsys, flags, message):
    with pytest.raises(SystemExit) as refusal:
        parsed(flags)
    assert refusal.value.code == 2
    assert message in capsys.readouterr().err


def test_only_a_list_that_was_left_uncut_gets_a_note():
    (note,) = notes_on(parsed("--columns x,label --classes a,b c --ignore-labels u,v"))
    assert note.startswith("--ignore-labels got the single item 'u,v'")


def prose(tree):
    """The strings of a module that hold several words, but for docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and " " in node.value and node not in docstrings:
            yield node


def test_no_message_names_an_argument_in_plain_text():
    """The command could not print it as a flag. A name that is also a word, such as `bins`, counts before "="."""
    names = [name if "_" in name else f"{name}(?==)" for name in inspect.signature(balance).parameters]
    plain = re.compile(rf"(?<![\w.])({'|'.join(names)})\b")
    # The command never shows the messages of these, or writes them itself.
    unseen = ("batching/", "cli/", "components/", "reading/", "reporting/page.py")
    assert not [
        f"{path.relative_to(PACKAGE)}:{node.lineno}: {name}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if not str(path.relative_to(PACKAGE)).startswith(unseen)
        for node in prose(ast.parse(path.read_text()))
        for name in plain.findall(node.value)
    ]
