"""How an argument is typed in a shell: its flag, and the form of the words that follow it."""

import ast
import contextlib
import enum
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

# What followed a flag, for each time that it was given.
Uses = list[list[Any]]


class UsageError(Exception):
    """A flag's words have the wrong form. The parser puts the flag's name in front."""


class Form(NamedTuple):
    """`nargs` is as in argparse. `read` gives the Python value, and `write` is its inverse."""

    nargs: int | str
    read: Callable[[Uses], Any]
    write: Callable[[Any], Uses] = lambda value: [_items(value)]


class Section(enum.Enum):
    """The headings of `--help`, in order."""

    DATA = "data and output"
    SPLITS = "splits"
    CLASSES = "classes"
    WEIGHTS = "weights"
    TABLES = "tables"
    FOLDERS = "class folders"
    RUNNING = "running"


class Flag(NamedTuple):
    """An argument on the command line.

    Attributes:
        words: What `--help` calls the words that follow it.
        spellings: The flag, and for a switch perhaps its opposite. By default `id_key` is `--id-key`.
        run_only: `tfx-balance run` takes it, and `tfx-balance split` does not.
        before: The argument that follows it in `--help`, where that is not the next one to be declared.
    """

    section: Section
    form: Form
    words: str | tuple[str, str]
    help: str
    spellings: str = ""
    run_only: bool = False
    before: str | None = None

    @property
    def name(self) -> str:
        return self.spellings.split()[0]

    def with_value(self, text: str) -> str:
        """What one would type for the value that Python spells as `text`: "--fold 0 5" for "(0, 5)"."""
        if text == "False" and self.form in (SWITCH, SWITCH_OR_TEXT):
            return self.spellings.partition(" ")[2] or f"no {self.name}"
        if text == "None":
            return f"{self.name} none" if self.form is TEXT_OR_NONE else f"no {self.name}"
        # A placeholder such as `...`, or a value of the wrong type, is shown as it is.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, AttributeError):
            if (value := ast.literal_eval(text)) is not ...:
                return " ".join(self._typed([str(word) for word in use]) for use in self.form.write(value))
        return f"{self.name} {text}"

    def _typed(self, words: list[str]) -> str:
        if self.form.nargs == 1 and words[0].startswith("-"):
            return f"{self.name}={shlex.quote(words[0])}"
        return shlex.join([self.name, *words])


def _only(uses: Uses) -> list[Any]:
    if len(uses) > 1:
        raise UsageError("give it only once")
    return uses[0]


def _all(uses: Uses) -> list[Any]:
    return [word for use in uses for word in use]


def _dict(pairs: Iterable[Any]) -> dict[Any, Any]:
    pairs = list(pairs)
    if twice := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
        raise UsageError(f"it names {twice[0]!r} more than once")
    return dict(pairs)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _word(read: Callable[[str], Any], write: Callable[[Any], Any] = lambda value: value) -> Form:
    return Form(1, lambda uses: read(_only(uses)[0]), lambda value: [[write(value)]])


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"give a whole number, not {text!r}") from None


def _share(text: str) -> float | Fraction:
    return Fraction(text) if "/" in text else float(text)


def _ratios(text: str) -> dict[str, Fraction]:
    try:
        pairs = [item.split("=") for item in text.split(",")]
        return _dict((name.strip(), Fraction(ratio)) for name, ratio in pairs)
    except (ValueError, ZeroDivisionError):
        raise UsageError(f"write each split's ratio, as in train=8,eval=2, not {text!r}") from None


def _bins(text: str) -> int | list[float]:
    try:
        return [float(edge) for edge in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise UsageError(f"give a number of bins, or edges as in 0,5,10, not {text!r}") from None


def _names(uses: Uses) -> str | list[str]:
    names = _all(uses)
    return names[0] if len(names) == 1 else names


def _header(uses: Uses) -> list[str]:
    """A single word is a header row, since no table has only one column."""
    names = _all(uses)
    return [name.strip() for name in names[0].split(",")] if len(names) == 1 else names


def _split_data(uses: Uses) -> dict[str, list[str]]:
    data: dict[str, list[str]] = {}
    for text in _all(uses):
        name, _, pattern = text.partition("=")
        if not name or not pattern:
            raise UsageError(f"write a name and a path, as in train=train.csv, not {text!r}")
        data.setdefault(name, []).append(pattern)
    return data


def _time(text: str) -> int | float | str | None:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text or None


def _time_range(text: str) -> tuple[str, tuple[Any, ...]]:
    name, _, times = text.partition("=")
    if len(ends := times.split("..")) != 2 or "..." in times:
        raise UsageError(f"write SPLIT=START..END, as in train=..2024-05-01 eval=2024-06-01.., not {text!r}")
    return name, tuple(map(_time, ends))


def _write_time_ranges(ranges: Mapping[str, Any]) -> Uses:
    def written(ends: Any) -> str:
        return "..".join("" if end is None else str(end) for end in ends)

    return [[f"{name}={written(ends)}" for name, ends in ranges.items()]]


def _shares(uses: Uses) -> dict[str, dict[Any, Any]]:
    by_split: dict[str, list[tuple[Any, Any]]] = {}
    for use in uses:
        try:
            split, label, *values, share = use
            by_split.setdefault(split, []).append(((label, *values) if values else label, _share(share)))
        except (ValueError, ZeroDivisionError):
            raise UsageError(
                f"give a split, a label and a share, as in --keep train 0 0.02, not {' '.join(use)!r}"
            ) from None
    return {split: _dict(shares) for split, shares in by_split.items()}


def _write_shares(keep: Mapping[str, Mapping[Any, Any]]) -> Uses:
    return [[split, *_items(name), share] for split, shares in keep.items() for name, share in shares.items()]


# The parser hands a switch the word True, or False for its `--no-` spelling.
SWITCH = Form(0, lambda uses: _only(uses)[0], lambda value: [[]])
SWITCH_OR_TEXT = Form("?", SWITCH.read, lambda value: [[value] if isinstance(value, str) else []])
TEXT = _word(str)
# The argument's own check reads the word "none" as None.
TEXT_OR_NONE = _word(str)
INTEGER = _word(_integer)
# A tab is hard to type in a shell.
CHARACTER = _word(
    lambda text: "\t" if text in ("tab", r"\t") else text, lambda text: text.replace("\t", "tab")
)
RATIOS = _word(_ratios, lambda ratios: ",".join(f"{name}={ratio}" for name, ratio in ratios.items()))
BINS = _word(_bins, lambda bins: ",".join(map(str, _items(bins))))
FOLD = Form(2, lambda uses: tuple(map(_integer, _only(uses))))

LIST = Form("+", _all)
LIST_OR_NOTHING = Form("*", _all)
HEADER = Form("+", _header)
TIME_RANGES = Form("+", lambda uses: _dict(map(_time_range, _all(uses))), _write_time_ranges)

# These take the flag again for each item.
REPEATED = Form(1, _all, lambda value: [[item] for item in _items(value)])
NAME_OR_NAMES = REPEATED._replace(read=_names)
PAIRS = Form(2, _dict, lambda pairs: [list(pair) for pair in pairs.items()])
SHARES = Form("+", _shares, _write_shares)
SPLIT_DATA = Form(1, _split_data, lambda data: [[f"{name}={path}"] for name, path in data.items()])
