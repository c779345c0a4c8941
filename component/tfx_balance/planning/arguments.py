"""Checks single arguments, and turns each into its one form."""

import ast
import contextlib
import datetime
import importlib
import itertools
import json
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from fractions import Fraction
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg, to_weight, whole_number
from tfx_balance.limits import MAX_CLASSES, MAX_SPLITS

NAMED_PER_CLASS = ("auto", "max", "min", "median")
EXAMPLE_RATIOS = {"train": 8, "eval": 2}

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


def feature_names(argument: str, value: Any) -> list[str]:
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


def flag(argument: str, value: Any) -> bool:
    if isinstance(value, Iterable) or value not in (True, False):
        raise BalanceError(f"{arg(argument)} must be True or False, not {value!r}.")
    return bool(value)


def split_name(argument: str, name: object) -> str:
    if not isinstance(name, str) or not _SPLIT_NAME.fullmatch(name):
        raise BalanceError(
            f"{arg(argument)} holds {name!r}, but TFX names a split by letters, digits, '-' and '_'."
        )
    return name


def by_split(argument: str, value: Any, example: object) -> dict[str, Any]:
    names = list(value) if isinstance(value, Mapping) else []
    if not 1 <= len(names) <= MAX_SPLITS or not all(isinstance(name, str) for name in names):
        raise BalanceError(
            f"{arg(argument)} must be a dict of 1 to {MAX_SPLITS:,} splits, as in {arg(argument, example)}."
        )
    return {split_name(argument, name): each for name, each in value.items()}


def split_ratios(value: Any) -> dict[str, Fraction]:
    given = by_split("split_ratios", value, EXAMPLE_RATIOS)
    exact = {name: to_weight(f"The ratio of {name!r}", ratio) for name, ratio in given.items()}
    if empty := [name for name, ratio in exact.items() if not ratio]:
        raise BalanceError(
            f"{arg('split_ratios')} gives {labels.listed(empty)} a ratio of 0. Leave such a split out."
        )
    return exact


def split_times(value: Any) -> dict[str, tuple[Time | None, Time | None]]:
    """Only the form is checked here. `TimeRanges` reads the times."""
    example, ranges = {"train": (None, "2024-05-01"), "eval": ("2024-06-01", None)}, {}
    for name, pair in by_split("split_times", value, example).items():
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BalanceError(
                f"{arg('split_times')} gives {name!r} {pair!r}, but a range is a start and an end, "
                f"as in {arg('split_times', example)}."
            )
        ranges[name] = _time(pair[0]), _time(pair[1])
    return ranges


def _time(value: Any) -> Time | None:
    if value is None:
        return None
    if isinstance(value, str | datetime.date | np.datetime64):
        return str(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise BalanceError(
        f"{arg('split_times')} holds {value!r}. Give a time, a number, or None for an open end."
    )


def share(name: str, value: Any) -> Fraction:
    if not 0 < (exact := to_weight(name, value)) <= 1:
        raise BalanceError(
            f"{name} must be above 0 and at most 1, not {value!r}. For 2%, write 0.02. "
            f"For a number of records, use {arg('per_class')}."
        )
    return exact


def fold(value: Any) -> tuple[int, int]:
    pair = items("fold", value) if isinstance(value, Iterable) else [value]
    if len(pair) != 2:
        raise BalanceError(
            f"{arg('fold')} must be (i, k), as in {arg('fold', (0, 5))} for the first of 5, not {value!r}."
        )
    folds = whole_number(f"{arg('fold')}'s k", pair[1], 2, MAX_SPLITS)
    return whole_number(f"{arg('fold')}'s i", pair[0], 0, folds - 1), folds


def bins(value: Any) -> int | list[float]:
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


def per_class_text(text: str) -> Any:
    """Reads the text of a RuntimeParameter or a command line.

    That is a name, 'none', '500', a dict in JSON or Python such as '{(1, "Female"): 500}', or pairs in JSON.
    """
    if text in NAMED_PER_CLASS:
        return text
    if text.lower() == "none":
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            return from_pairs(value) if isinstance(value, list) else value
    raise BalanceError(
        f"{arg('per_class')} must be 'auto', 'max', 'min', 'median', a number, a dict of label to number, or None, "
        f"not {text!r}."
    )


def from_pairs(pairs: Iterable[Any]) -> dict[Any, Any]:
    """A dict by stratum travels as pairs, since a key in JSON cannot be a tuple or None."""
    return {tuple(name) if isinstance(name, list) else name: value for name, value in pairs}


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
