"""The arguments that `ClassBalancer` and `balance` share, and every check of them that needs no data.

`Options` says what a caller may pass, and `Settings` holds each default and the checked value. Signatures and
execution properties are derived from the two.
"""

import ast
import contextlib
import dataclasses
import difflib
import inspect
import itertools
import json
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from fractions import Fraction
from typing import Any, Generic, TypeVar

from typing_extensions import TypedDict

from tfx_balance import labels, strata
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_CLASSES, MAX_PER_CLASS, MAX_SEED, MAX_SPLITS
from tfx_balance.strata import StratumName
from tfx_balance.weights import to_weight

PerClass = str | int | dict[StratumName, int] | None

NAMED_PER_CLASS = ("auto", "max", "min", "median")

_SPLIT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")

# What may stand in for a value that is known only when a pipeline runs. `balance` passes `Never`.
Late = TypeVar("Late")
Function = TypeVar("Function", bound=Callable[..., Any])


class Options(TypedDict, Generic[Late], total=False):
    """The keyword arguments, as a caller gives them. `ClassBalancer` explains each."""

    per_class: str | int | Mapping[Any, int] | Late | None
    balance_splits: Iterable[str]
    seed: int | Late
    split_ratios: Mapping[str, float] | None
    fold: tuple[int, int] | None
    group_key: str | None
    time_key: str | None
    separate_duplicates: bool
    resplit_transformed: bool
    attributes: Sequence[str]
    bins: int | Iterable[float] | None
    multi_label: bool
    classes: Sequence[Label] | None
    ignore_labels: Iterable[Label]
    one_hot: bool
    feature_statistics: bool


@dataclasses.dataclass
class Settings:
    """`label_key` and the `Options`. Construction checks them, and turns each into one form."""

    label_key: str
    _: dataclasses.KW_ONLY
    per_class: PerClass = "auto"
    balance_splits: Any = ("train",)  # a sorted list of names
    seed: int = 0
    split_ratios: Any = None  # a dict of name to Fraction, in the order given
    fold: Any = None  # (i, k)
    group_key: str | None = None
    time_key: str | None = None
    separate_duplicates: bool = False
    resplit_transformed: bool = False
    attributes: Any = ()  # a list of names, in the order given
    bins: Any = None  # an int, or a list of rising floats
    multi_label: bool = False
    classes: Any = None  # a list of labels
    ignore_labels: Any = ()  # a sorted list of labels, as text
    one_hot: bool = False
    feature_statistics: bool = True

    def __post_init__(self) -> None:
        check_feature_name("label_key", self.label_key)
        for name in FLAGS:
            setattr(self, name, _flag(name, getattr(self, name)))
        self.seed = whole_number("seed", self.seed, 0, MAX_SEED)
        names = _items("balance_splits", self.balance_splits)
        self.balance_splits = sorted({split_name("balance_splits", name) for name in names})
        self._check_labels()
        self._check_strata()
        self._check_per_class()
        self._check_splits()
        self._check_units()

    @classmethod
    def from_options(cls, label_key: str, options: Mapping[str, Any]) -> "Settings":
        """As the constructor, but says which name was probably meant where one is misspelt."""
        for name in options.keys() - Options.__annotations__:
            near = difflib.get_close_matches(name, ["label_key", *Options.__annotations__], n=1)
            raise TypeError(
                f"There is no argument {name!r}." + (f" Did you mean {near[0]!r}?" if near else "")
            )
        return cls(label_key, **options)

    def _check_labels(self) -> None:
        ignored = _items("ignore_labels", self.ignore_labels)
        self.ignore_labels = sorted({str(labels.to_label("ignore_labels", value)) for value in ignored})
        if self.classes is None:
            return
        if isinstance(self.classes, Set):
            raise BalanceError("classes sets the order of y, which a set does not have. Pass a list.")
        self.classes = labels.distinct("classes", _items("classes", self.classes))
        if len(self.classes) < 2:
            raise BalanceError(f"classes must list at least 2 labels, not {self.classes}.")
        if both := sorted(set(map(str, self.classes)) & set(self.ignore_labels)):
            raise BalanceError(f"Both classes and ignore_labels name {labels.listed(both)}. Choose one.")

    def _check_strata(self) -> None:
        self.attributes = _attributes(self.attributes)
        if self.label_key in self.attributes:
            raise BalanceError(
                f"attributes names the label, {self.label_key!r}, which every stratum has already. Leave it out."
            )
        if self.multi_label and self.attributes:
            raise BalanceError(
                "attributes cannot go with multi_label, where a record's stratum is its rarest label. "
                "Give only one of them."
            )
        if self.bins is None:
            return
        self.bins = _bins(self.bins)
        for name in ("multi_label", "one_hot", "classes", "ignore_labels"):
            if getattr(self, name):
                raise BalanceError(
                    f"bins is for a label that is one number, and {name} for labels that are classes. "
                    "Give only one of them."
                )

    def _check_per_class(self) -> None:
        given = _read_per_class(self.per_class) if isinstance(self.per_class, str) else self.per_class
        # A pandas Series, as `value_counts` gives, serves as a dict.
        if hasattr(given, "items"):
            self.per_class = self._by_stratum(given)
        elif given is None or (isinstance(given, str) and given in NAMED_PER_CLASS):
            self.per_class = given
        else:
            self.per_class = whole_number("per_class", given, 1, MAX_PER_CLASS)

    def _by_stratum(self, given: Any) -> dict[StratumName, int]:
        totals, seen = {}, set()
        for key, total in given.items():
            name = strata.to_name("per_class", key)
            quoted = strata.quoted(name)
            if isinstance(name, tuple) and not self.attributes:
                other = "a bin's number, counted from 0, and not its range" if self.bins else "a label"
                raise BalanceError(f"per_class names the stratum {quoted}. Give attributes too, or {other}.")
            if isinstance(name, tuple) and (len(name) != 1 + len(self.attributes) or name[0] is None):
                form = ", ".join([self.label_key, *self.attributes])
                raise BalanceError(f"per_class names {quoted}, but a stratum is written ({form}).")
            if name is None and not self.multi_label:
                raise BalanceError(
                    "per_class names None, but records without a label are a stratum only with multi_label. "
                    "Leave it out."
                )
            if strata.as_text(name) in seen:
                raise BalanceError(f"per_class names {quoted} more than once. Name each once.")
            seen.add(strata.as_text(name))
            totals[name] = whole_number(f"per_class[{quoted}]", total, 0, MAX_PER_CLASS)
        if both := [name for name in totals if isinstance(name, tuple) and str(name[0]) in seen]:
            raise BalanceError(
                f"per_class names the stratum {strata.quoted(both[0])}, and also its whole class. "
                "Name the class or its strata."
            )
        return totals

    def _check_splits(self) -> None:
        if self.split_ratios is not None and self.fold is not None:
            raise BalanceError("split_ratios and fold both cut new splits. Give only one of them.")
        if self.split_ratios is not None:
            self.split_ratios = _split_ratios(self.split_ratios)
        if self.fold is not None:
            self.fold = _fold(self.fold)
        if self.new_splits:
            self.check_balance_splits(self.new_splits)

    def _check_units(self) -> None:
        for name in ("group_key", "time_key"):
            if (key := getattr(self, name)) is None:
                continue
            check_feature_name(name, key)
            if key == self.label_key:
                raise BalanceError(f"{name} must differ from label_key, or no class could be split.")
            if self.separate_duplicates:
                raise BalanceError(
                    f"separate_duplicates cannot go with {name}: equal records have the same {key!r}, "
                    "which keeps them in one split. Give only one of them."
                )
        if self.group_key in self.attributes:
            raise BalanceError(
                f"{self.group_key!r} is both group_key and an attribute, so no stratum could be split. Choose one."
            )
        if self.time_key is not None and self.split_ratios is None:
            raise BalanceError(
                "time_key cuts by time in the order of split_ratios, earliest first. Give split_ratios, such as "
                f"{{'train': 8, 'eval': 2}}{', in place of fold' if self.fold else ''}."
            )
        for name in ("group_key", "separate_duplicates"):
            if getattr(self, name):
                self.require_new_splits(name)

    @property
    def new_splits(self) -> list[str]:
        """The names of the splits to cut, or none where the input's splits stay."""
        return ["train", "eval"] if self.fold else list(self.split_ratios or ())

    def require_new_splits(self, argument: str) -> None:
        """Refuses an argument, such as `previous`, that would do nothing where the input's splits stay."""
        if not self.new_splits:
            raise BalanceError(f"{argument} applies to new splits only. Give split_ratios or fold too.")

    def check_balance_splits(self, splits: list[str]) -> None:
        if unknown := [name for name in self.balance_splits if name not in splits]:
            raise BalanceError(
                f"balance_splits names {labels.listed(unknown)}, but the splits are {labels.listed(splits)}. "
                "Name some of those."
            )

    def check_transformed(self) -> None:
        """Refuses new splits. Call it when the input is known to be Transform's output."""
        if self.new_splits and not self.resplit_transformed:
            raise BalanceError(
                "The examples come from Transform, which was fitted on records that new splits would move to "
                "eval. Split first, and balance afterwards:\n"
                "    splitter = ClassBalancer(example_gen.outputs['examples'], label_key, per_class=None, "
                f"{'fold' if self.fold else 'split_ratios'}=...)\n"
                "    transform = Transform(examples=splitter.outputs['balanced_examples'], ...)\n"
                "    balancer = ClassBalancer(transform.outputs['transformed_examples'], label_key)\n"
                "If only Transform can make the label, pass resplit_transformed=True."
            )


FLAGS = [field.name for field in dataclasses.fields(Settings) if field.type is bool]


def shows_options(function: Function) -> Function:
    """Makes `help` list each option, with its type and default, in place of `**options: Unpack[Options]`."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=given)
        for name, given in Options.__annotations__.items()
        if name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return function


def check_feature_name(argument: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise BalanceError(f"{argument} must be the name of a feature, not {value!r}.")


def _items(argument: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise BalanceError(f"{argument} must be a list or tuple, not {value!r}. For one item, write [item].")
    return list(value)


def _flag(argument: str, value: Any) -> bool:
    if isinstance(value, Iterable) or value not in (True, False):
        raise BalanceError(f"{argument} must be True or False, not {value!r}.")
    return bool(value)


def split_name(argument: str, name: object) -> str:
    if not isinstance(name, str) or not _SPLIT_NAME.fullmatch(name):
        raise BalanceError(
            f"{argument} holds {name!r}, but TFX names a split by letters, digits, '-' and '_'."
        )
    return name


def _split_ratios(ratios: Any) -> dict[str, Fraction]:
    if not isinstance(ratios, Mapping) or not 1 <= len(ratios) <= MAX_SPLITS:
        raise BalanceError(
            f"split_ratios must be a dict of 1 to {MAX_SPLITS:,} splits, such as {{'train': 8, 'eval': 2}}."
        )
    exact = {split_name("split_ratios", k): to_weight(f"The ratio of {k!r}", v) for k, v in ratios.items()}
    if empty := [name for name, ratio in exact.items() if not ratio]:
        raise BalanceError(f"split_ratios gives {labels.listed(empty)} a ratio of 0. Leave such a split out.")
    return exact


def _fold(fold: Any) -> tuple[int, int]:
    pair = _items("fold", fold) if isinstance(fold, Iterable) else [fold]
    if len(pair) != 2:
        raise BalanceError(f"fold must be (i, k), such as (0, 5) for the first of 5, not {fold!r}.")
    folds = whole_number("fold's k", pair[1], 2, MAX_SPLITS)
    return whole_number("fold's i", pair[0], 0, folds - 1), folds


def _attributes(attributes: Any) -> list[str]:
    if isinstance(attributes, Set):
        raise BalanceError("attributes sets the order in a stratum's name, which a set lacks. Pass a list.")
    names = _items("attributes", attributes)
    for name in names:
        check_feature_name("Each of attributes", name)
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise BalanceError(f"attributes names {labels.listed(twice)} more than once. Name each once.")
    return [str(name) for name in names]


def _bins(bins: Any) -> int | list[float]:
    if isinstance(bins, str | bytes | Mapping | Set) or not isinstance(bins, Iterable):
        return whole_number("bins, unless it is a list of edges,", bins, 2, MAX_CLASSES)
    edges = list(bins)
    if not 3 <= len(edges) <= MAX_CLASSES + 1:
        raise BalanceError(
            f"bins has {len(edges):,} edges, but needs 3 to {MAX_CLASSES + 1:,}. "
            "Give the outer edges too: [0, 5, 10] makes two bins."
        )
    for edge in edges:
        if isinstance(edge, bool) or not isinstance(edge, numbers.Real) or not math.isfinite(edge):
            raise BalanceError(
                f"bins holds {edge!r}, but an edge is a finite number. "
                "The outer edges need not cover the data, since a value outside them goes to the nearest bin."
            )
    edges = [float(edge) for edge in edges]
    for lower, upper in itertools.pairwise(edges):
        if upper <= lower:
            raise BalanceError(
                f"The edges of bins must rise, but {upper!r} follows {lower!r}. Sort them, and drop repeats."
            )
    return edges


def _read_per_class(text: str) -> Any:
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
            if isinstance(value, list):
                return {tuple(name) if isinstance(name, list) else name: total for name, total in value}
            return value
    raise BalanceError(
        "per_class must be 'auto', 'max', 'min', 'median', a number, a dict of label to number, or None, "
        f"not {text!r}."
    )
