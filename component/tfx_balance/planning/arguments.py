"""Single arguments: the check that turns each into its one form, and its encoding as an execution property.

A check takes the argument's name and the value that was given. `tfx-balance --help` loads this module, so NumPy is
imported only where it is used.
"""

import ast
import contextlib
import datetime
import importlib
import io
import itertools
import json
import math
import numbers
import re
import reprlib
import string
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from fractions import Fraction
from typing import Any, NamedTuple

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg, to_weight, whole_number
from tfx_balance.limits import MAX_CLASSES, MAX_PER_CLASS, MAX_SEED, MAX_SPLITS

DEFAULT_RATIOS = {"train": 8, "eval": 2}

_NAMED_PER_CLASS = ("auto", "max", "min", "median")
_DELIMITERS = {*string.punctuation, " ", "\t", "\x01", "\x1f"} - {'"'}
_SPLIT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_IMPORT_PATH = re.compile(r"\w+(\.\w+)+")

Time = int | float | str


def feature_name(argument: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise BalanceError(
            f"{arg(argument)} must be the name of a feature, not {reprlib.repr(value)}. For a table, give the name of "
            "the column, and not its values."
        )
    return str(value)


def _feature_names(argument: str, value: Any) -> list[str]:
    names = [feature_name(argument, name) for name in items(argument, value)]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise BalanceError(f"{arg(argument)} names {labels.listed(twice)} more than once. Name each once.")
    return names


def items(argument: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise BalanceError(
            f"{arg(argument)} must be a list or tuple, not {value!r}. For one item, write [item]."
        )
    return list(value)


def boolean(argument: str, value: Any) -> bool:
    if isinstance(value, Iterable) or value not in (True, False):
        raise BalanceError(f"{arg(argument)} must be True or False, not {value!r}.")
    return bool(value)


def seed(argument: str, value: Any) -> int:
    return whole_number(arg(argument), value, 0, MAX_SEED)


def group_key(argument: str, value: Any) -> str | list[str] | None:
    """One name, or a sorted list of several."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return feature_name(argument, value)
    names = sorted(_feature_names(argument, value))
    return names[0] if len(names) == 1 else names or None


def attributes(argument: str, value: Any) -> list[str]:
    if isinstance(value, Set):
        raise BalanceError(f"{argument} sets the order in a stratum's name, which a set lacks. Pass a list.")
    return _feature_names(argument, value)


def classes(argument: str, value: Any) -> list[labels.Label]:
    if isinstance(value, Set):
        raise BalanceError(f"{arg(argument)} sets the order of y, which a set does not have. Pass a list.")
    if len(listed := labels.distinct(arg(argument), items(argument, value))) < 2:
        raise BalanceError(f"{arg(argument)} must list at least 2 labels, not {listed}.")
    return listed


def label_texts(argument: str, value: Any) -> list[str]:
    return sorted({str(labels.to_label(arg(argument), each)) for each in items(argument, value)})


def split_names(argument: str, value: Any) -> list[str]:
    return sorted({split_name(argument, name) for name in items(argument, value)})


def split_name(argument: str, name: object) -> str:
    if not isinstance(name, str) or not _SPLIT_NAME.fullmatch(name):
        raise BalanceError(
            f"{arg(argument)} holds {name!r}, but TFX names a split by letters, digits, '-' and '_'."
        )
    return name


def _by_split(argument: str, value: Any, example: object) -> dict[str, Any]:
    names = list(value) if isinstance(value, Mapping) else []
    if not 1 <= len(names) <= MAX_SPLITS or not all(isinstance(name, str) for name in names):
        raise BalanceError(
            f"{arg(argument)} must be a dict of 1 to {MAX_SPLITS:,} splits, as in {arg(argument, example)}."
        )
    return {split_name(argument, name): each for name, each in value.items()}


def split_ratios(argument: str, value: Any) -> dict[str, Fraction]:
    given = _by_split(argument, value, DEFAULT_RATIOS)
    exact = {name: to_weight(f"The ratio of {name!r}", ratio) for name, ratio in given.items()}
    if empty := [name for name, ratio in exact.items() if not ratio]:
        raise BalanceError(
            f"{arg('split_ratios')} gives {labels.listed(empty)} a ratio of 0. Leave such a split out."
        )
    return exact


def split_times(argument: str, value: Any) -> dict[str, tuple[Time | None, Time | None]]:
    """Only the form is checked here. `writing/times.py` reads the times."""
    example, ranges = {"train": (None, "2024-05-01"), "eval": ("2024-06-01", None)}, {}
    for name, pair in _by_split(argument, value, example).items():
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BalanceError(
                f"{arg('split_times')} gives {name!r} {pair!r}, but a range is a start and an end, "
                f"as in {arg('split_times', example)}."
            )
        ranges[name] = _time(pair[0]), _time(pair[1])
    return ranges


def _time(value: Any) -> Time | None:
    import numpy as np

    if value is None:
        return None
    if isinstance(value, datetime.timedelta | np.timedelta64):
        seconds = (
            value.total_seconds() if isinstance(value, datetime.timedelta) else value / np.timedelta64(1, "s")
        )
        if not seconds < 0:
            raise BalanceError(
                f"{arg('split_times')} holds {value!r}, but such a bound counts back from the latest time in the data. "
                "Make it negative, or give None for an open end."
            )
        # It travels as the command line writes it.
        return (
            f"{seconds // 86_400:.0f}d"
            if seconds % 86_400 == 0
            else f"{np.format_float_positional(seconds, trim='-')}s"
        )
    if isinstance(value, str | datetime.date | np.datetime64):
        return str(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise BalanceError(
        f"{arg('split_times')} holds {value!r}. Give a time, a number, a negative timedelta, or None for an open end."
    )


def keep(argument: str, value: Any) -> dict[str, Any]:
    """`Settings` checks the strata, which depend on other arguments, and their shares."""
    example = {"train": {0: 0.02}}
    by_split = dict(sorted(_by_split(argument, value, example).items()))
    for split, shares in by_split.items():
        if not hasattr(shares, "items"):
            raise BalanceError(
                f"{arg(argument)} gives {split!r} {shares!r}, but a share belongs to a class, "
                f"as in {arg(argument, example)}."
            )
    return by_split


def share(name: str, value: Any) -> Fraction:
    if not 0 < (exact := to_weight(name, value)) <= 1:
        raise BalanceError(
            f"{name} must be above 0 and at most 1, not {value!r}. For 2%, write 0.02. "
            f"For a number of records, use {arg('per_class')}."
        )
    return exact


def fold(argument: str, value: Any) -> tuple[int, int]:
    pair = items(argument, value) if isinstance(value, Iterable) else [value]
    if len(pair) != 2:
        raise BalanceError(
            f"{arg('fold')} must be (i, k), as in {arg('fold', (0, 5))} for the first of 5, not {value!r}."
        )
    folds = whole_number(f"{arg('fold')}'s k", pair[1], 2, MAX_SPLITS)
    return whole_number(f"{arg('fold')}'s i", pair[0], 0, folds - 1), folds


def bins(argument: str, value: Any) -> int | list[float]:
    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        return whole_number(f"{arg('bins')}, unless it is a list of edges,", value, 2, MAX_CLASSES)
    edges = list(value)
    if not 3 <= len(edges) <= MAX_CLASSES + 1:
        raise BalanceError(
            f"{arg('bins')} has {len(edges):,} edges, but needs 3 to {MAX_CLASSES + 1:,}. "
            f"Give the outer edges too: {arg('bins', [0, 5, 10])} makes two bins."
        )
    for edge in edges:
        if isinstance(edge, bool) or not isinstance(edge, numbers.Real) or not math.isfinite(edge):
            raise BalanceError(
                f"{arg('bins')} holds {edge!r}, but an edge is a finite number. "
                "The outer edges need not cover the data, since a value outside them goes to the nearest bin."
            )
    edges = [float(edge) for edge in edges]
    for lower, upper in itertools.pairwise(edges):
        if upper <= lower:
            raise BalanceError(
                f"The edges of {arg('bins')} must rise, but {upper!r} follows {lower!r}. "
                "Sort them, and drop repeats."
            )
    return edges


def per_class(argument: str, value: Any) -> Any:
    """`Settings` checks the entries of a dict, whose strata depend on other arguments."""
    given = _per_class_text(value) if isinstance(value, str) else value
    # A pandas Series, as `value_counts` gives, serves as a dict.
    if given is None or hasattr(given, "items") or (isinstance(given, str) and given in _NAMED_PER_CLASS):
        return given
    return whole_number(arg(argument), given, 1, MAX_PER_CLASS)


def _per_class_text(text: str) -> Any:
    """Reads the text of a RuntimeParameter or a command line.

    That is a name, 'none', '500', a dict in JSON or Python such as '{(1, "Female"): 500}', or pairs in JSON.
    """
    if text in _NAMED_PER_CLASS:
        return text
    if text.lower() == "none":
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            return _from_pairs(value) if isinstance(value, list) else value
    raise BalanceError(
        f"{arg('per_class')} must be 'auto', 'max', 'min', 'median', a number, a dict of label to number, or None, "
        f"not {text!r}."
    )


def function_or_path(argument: str, value: Any) -> Any:
    if not callable(value) and not (isinstance(value, str) and _IMPORT_PATH.fullmatch(value)):
        raise BalanceError(
            f"{arg(argument)} must be a function, or its import path as in {arg(argument, 'labels.derive')}, "
            f"not {value!r}."
        )
    return value


def import_function(argument: str, path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(".")
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise BalanceError(
            f"{arg(argument, path)} cannot be imported: {error!r}. Check the name, and that the module is on "
            "Python's path wherever the run has workers."
        ) from error
    return function_or_path(argument, function)


# The checks of the arguments that are about tables.


def column_list(argument: str, names: object) -> tuple[str, ...]:
    if (
        isinstance(names, str)
        or not isinstance(names, Collection)
        or not all(isinstance(name, str) for name in names)
    ):
        raise BalanceError(f"{arg(argument)} must be a list of names, not {names!r}.")
    return tuple(names)


def list_separator(argument: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise BalanceError(f"{arg(argument)} must be some text, such as '|', not {value!r}.")
    return value


def rename_labels(argument: str, value: Any) -> dict[str, str] | None:
    if not isinstance(value, Mapping):
        raise BalanceError(f"{arg(argument)} must be a dict of old label to new, not {value!r}.")
    new = (str(labels.to_label(arg(argument), label)) for label in value.values())
    return dict(zip(map(str, labels.distinct(arg(argument), value)), new, strict=True)) or None


def skip_rows(argument: str, value: Any) -> int:
    return whole_number(arg(argument), value, 0)


def delimiter(argument: str, value: Any) -> str:
    if not isinstance(value, str) or value not in _DELIMITERS:
        raise BalanceError(f"{arg(argument)} must be a tab, a space or one punctuation mark, not {value!r}.")
    return value


def quoting(argument: str, value: Any) -> Any:
    if value not in (True, False, '"', "'"):
        raise BalanceError(
            f"{arg(argument)} must be True, False, a single or double quote, or None, not {value!r}."
        )
    return value


def text_encoding(argument: str, value: Any) -> Any:
    try:
        io.TextIOWrapper(io.BytesIO(), value)
    except (LookupError, TypeError):
        raise BalanceError(
            f"{arg(argument, value)} is unknown. Give a name such as 'cp1252' or 'utf-16'."
        ) from None
    return value


class Encoding(NamedTuple):
    """How a checked value travels as an execution property, and what the check is given at the other end.

    A property is text or an integer, which every orchestrator carries. Equal values give equal properties, since
    those are part of TFX's cache key.
    """

    kind: type
    write: Callable[[Any], Any] = lambda value: value
    read: Callable[[Any], Any] = lambda value: value


def _read_double(value: Any) -> Any:
    """Kubeflow may hand over an integer as a double."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_integer(value: Any) -> Any:
    """Airflow hands over a runtime parameter as text."""
    with contextlib.suppress(ValueError):
        return int(value) if isinstance(value, str) else _read_double(value)
    return value


def _to_pairs(by_stratum: dict[Any, Any], write: Callable[[Any], object]) -> list[Any]:
    """A dict by stratum travels as pairs, since a key in JSON cannot be a tuple or None."""
    return sorted(((labels.as_text(name), write(value)) for name, value in by_stratum.items()), key=repr)


def _from_pairs(pairs: Iterable[Any], read: Callable[[Any], Any] = lambda value: value) -> dict[Any, Any]:
    return {tuple(name) if isinstance(name, list) else name: read(value) for name, value in pairs}


def _write_per_class(value: Any) -> str:
    return json.dumps(_to_pairs(value, int)) if isinstance(value, dict) else str(value).lower()


def _json_by_split(write: Callable[[Any], Any], read: Callable[[Any], Any]) -> Encoding:
    """For None, or a dict by split whose values JSON cannot hold as they are."""

    def each(convert: Callable[[Any], Any], by_split: dict[str, Any] | None) -> dict[str, Any] | None:
        return by_split and {split: convert(value) for split, value in by_split.items()}

    return Encoding(
        str, lambda value: json.dumps(each(write, value)), lambda text: each(read, json.loads(text))
    )


def _import_path(function: Callable[..., Any]) -> str:
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__qualname__", "")
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not function:
        raise BalanceError(
            f"In a pipeline, {arg('derive_fn')} travels as its import path, and this function has none. Define "
            "it at the top level of a module of its own, and pass it or its path, such as 'labels.derive'."
        )
    return f"{module}.{name}"


AS_TEXT = Encoding(str)
AS_INTEGER = Encoding(int, int, _read_integer)
AS_JSON = Encoding(str, json.dumps, json.loads)
AS_RATIOS = _json_by_split(str, Fraction)
AS_SHARES = _json_by_split(lambda shares: _to_pairs(shares, str), lambda pairs: _from_pairs(pairs, Fraction))
AS_COUNTS = Encoding(str, _write_per_class, _read_double)
AS_IMPORT_PATH = Encoding(str, lambda value: _import_path(value) if callable(value) else value)
