"""Respells the arguments in a message of `balance` as the command's flags.

    "pass ignore_labels=[-1, 9] or one_hot=True"   becomes   "pass --ignore-labels -1 9 or --one-hot"

What is in quotes, and what is part of a path, is the user's own text, and stays.
"""

import re

from tfx_balance.cli import arguments

_QUOTED = r"""(?<!\w)(?:'[^']*'|"[^"]*")"""
_VALUE = rf"\[(?:{_QUOTED}|[^\]])*\]|\{{[^}}]*\}}|\([^)]*\)|{_QUOTED}|\.\.\.|-?\w+"

# An argument such as `bins` is also a word. It is the argument where a sentence starts with it, and after these.
_BEFORE_AN_ARGUMENT = re.compile(
    r"(^|\. |\b([Ll]eave out|[Ss]et|Give|Check|Both|both|in place of|each to|edges of|split_ratios (or|and)) )$"
)
_ALWAYS_AN_ARGUMENT = {"previous"}

# Phrases that have no word-for-word translation.
_PHRASES = {
    "data={'train': PATH, 'eval': PATH}": "--split train=PATH --split eval=PATH",
    "{'train': 8, 'eval': 2}": "train=8,eval=2",
    "fold must be (i, k), such as (0, 5)": "fold must be I K, such as 0 5",
    "[0, 5, 10] makes": "0,5,10 makes",
    " or None": " or none",
    ", None to": ", none to",
}


def as_flags(message: str) -> str:
    flags = arguments.flags()
    for phrase, respelt in _PHRASES.items():
        message = message.replace(phrase, respelt)
    message = re.sub(
        r"Split first, and balance afterwards:\n.*\n", "Split before Transform. ", message, flags=re.DOTALL
    )

    def respell(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        if name is None:
            return match[0]
        if value is not None:
            return _with_value(name, flags[name], value)
        certain = "_" in name or name in _ALWAYS_AN_ARGUMENT
        return flags[name] if certain or _BEFORE_AN_ARGUMENT.search(message[: match.start()]) else name

    names = "|".join(sorted(flags.keys() - {"split", "verbose"}))
    pattern = rf"{_QUOTED}|(?<![^\s(])(?P<name>{names})(?:=(?P<value>{_VALUE})|(?![\w/=-]|\.\w))"
    return re.sub(pattern, respell, message)


def _with_value(name: str, flag: str, value: str) -> str:
    if value == "True":
        return flag
    if value == "False":
        return flag if flag.startswith("--no-") else f"--no-{flag[2:]}"
    if value == "None":
        return f"{flag} none"
    if value[0] in "[(":
        return f"{flag} " + ("," if name == "bins" else " ").join(
            re.findall(rf"{_QUOTED}|[^,\s]+", value[1:-1])
        )
    return f"{flag} '{value}'" if value[0] == "{" else f"{flag} {value}"
