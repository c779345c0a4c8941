"""ClassBalancer's arguments: checked once, and carried through every orchestrator as text and integers."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from typing import Any

from tfx_balance import labels
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_PER_CLASS, MAX_SEED, MAX_SPLITS
from tfx_balance.weights import to_weight

PerClass = str | int | dict[Label, int] | None

NAMED_PER_CLASS = ("max", "min", "median")

_SPLIT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_AS_JSON = ("balance_splits", "split_ratios", "fold", "classes", "ignore_labels")


@dataclasses.dataclass
class Settings:
    """See `ClassBalancer` for the meaning of each field. Construction checks and normalises them."""

    label_key: str
    per_class: PerClass = "max"
    balance_splits: Any = ("train",)
    seed: int = 0
    split_ratios: Any = None
    fold: Any = None
    group_key: str | None = None
    classes: Any = None
    ignore_labels: Any = ()
    one_hot: bool = False
    feature_statistics: bool = True

    def __post_init__(self) -> None:
        check_feature_name("label_key", self.label_key)
        self.per_class = _per_class(self.per_class)
        self.seed = whole_number("seed", self.seed, 0, MAX_SEED)
        names = _items("balance_splits", self.balance_splits)
        self.balance_splits = sorted({_split_name("balance_splits", name) for name in names})
        for name in ("one_hot", "feature_statistics"):
            if getattr(self, name) not in (True, False):
                raise BalanceError(f"{name} must be True or False, not {getattr(self, name)!r}.")
            setattr(self, name, bool(getattr(self, name)))
        self._check_labels()
        self._check_splitting()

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

    def _check_splitting(self) -> None:
        if self.split_ratios is not None and self.fold is not None:
            raise BalanceError("split_ratios and fold both cut new splits. Give only one of them.")
        if self.split_ratios is not None:
            self.split_ratios = _split_ratios(self.split_ratios)
        if self.fold is not None:
            pair = _items("fold", self.fold)
            if len(pair) != 2:
                raise BalanceError(
                    f"fold must be (i, k), such as (0, 5) for the first of 5, not {self.fold!r}."
                )
            folds = whole_number("fold's k", pair[1], 2, MAX_SPLITS)
            self.fold = (whole_number("fold's i", pair[0], 0, folds - 1), folds)
        if self.group_key is not None:
            check_feature_name("group_key", self.group_key)
            if self.group_key == self.label_key:
                raise BalanceError("group_key must differ from label_key, or no class could be split.")
            if not self.new_splits:
                raise BalanceError("group_key applies to new splits only. Give split_ratios or fold too.")
        if self.new_splits:
            self.check_balance_splits(self.new_splits)

    @property
    def new_splits(self) -> list[str]:
        """The names of the splits to cut, or none where the input's splits stay."""
        return ["train", "eval"] if self.fold else list(self.split_ratios or ())

    def check_balance_splits(self, splits: list[str]) -> None:
        if unknown := [name for name in self.balance_splits if name not in splits]:
            raise BalanceError(
                f"balance_splits names {labels.listed(unknown)}, but the splits are {labels.listed(splits)}. "
                "Name some of those."
            )

    def to_properties(self) -> dict[str, str | int]:
        """The execution properties. They are equal whenever the settings are, so that caching hits."""
        properties = {**vars(self), "one_hot": int(self.one_hot)}
        properties["feature_statistics"] = int(self.feature_statistics)
        if self.split_ratios:
            properties["split_ratios"] = [[name, str(ratio)] for name, ratio in self.split_ratios.items()]
        properties |= {name: json.dumps(properties[name]) for name in _AS_JSON}
        if isinstance(self.per_class, dict):
            properties["per_class"] = json.dumps(
                {str(k): v for k, v in self.per_class.items()}, sort_keys=True
            )
        else:
            properties["per_class"] = str(self.per_class).lower()
        return {name: value for name, value in properties.items() if value is not None}

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any]) -> "Settings":
        names = [field.name for field in dataclasses.fields(cls) if properties.get(field.name) is not None]
        values = {
            name: json.loads(properties[name]) if name in _AS_JSON else properties[name] for name in names
        }
        for name, value in values.items():
            # Kubeflow may hand over an integer as a double.
            if isinstance(value, float) and value.is_integer():
                values[name] = int(value)
        if values.get("split_ratios"):
            values["split_ratios"] = {name: Fraction(ratio) for name, ratio in values["split_ratios"]}
        return cls(**values)


def _items(argument: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise BalanceError(f"{argument} must be a list or tuple, not {value!r}. For one item, write [item].")
    return list(value)


def check_feature_name(argument: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise BalanceError(f"{argument} must be the name of a feature, not {value!r}.")


def _split_name(argument: str, name: object) -> str:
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
    exact = {_split_name("split_ratios", k): to_weight(f"The ratio of {k!r}", v) for k, v in ratios.items()}
    if empty := [name for name, ratio in exact.items() if not ratio]:
        raise BalanceError(f"split_ratios gives {labels.listed(empty)} a ratio of 0. Leave such a split out.")
    return exact


def _per_class(value: Any) -> PerClass:
    """Also reads the text of a RuntimeParameter or a command line: 'none', '500' or '{"cat": 500}'."""
    if isinstance(value, str) and value not in NAMED_PER_CLASS:
        try:
            value = None if value.lower() == "none" else json.loads(value)
        except ValueError:
            raise BalanceError(
                f"per_class must be 'max', 'min', 'median', a number, a dict of label to number, or None, "
                f"not {value!r}."
            ) from None
    if value is None or (isinstance(value, str) and value in NAMED_PER_CLASS):
        return value
    if isinstance(value, Mapping):
        return {
            label: whole_number(f"per_class[{labels.quoted(label)}]", total, 0, MAX_PER_CLASS)
            for label, total in labels.by_label("per_class", value).items()
        }
    return whole_number("per_class", value, 1, MAX_PER_CLASS)
