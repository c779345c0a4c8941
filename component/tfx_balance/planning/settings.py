"""The arguments that `ClassBalancer` and `balance` share, and every check of them that needs no data.

`Options` says what a caller may pass, and `Settings` holds each default and the checked value. Signatures and
execution properties are derived from the two.
"""

import dataclasses
import difflib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar

from typing_extensions import TypedDict

from tfx_balance import labels, strata
from tfx_balance.errors import BalanceError, arg, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_PER_CLASS, MAX_SEED
from tfx_balance.planning import arguments
from tfx_balance.strata import StratumName

PerClass = str | int | dict[StratumName, int] | None

CUTS = ("split_ratios", "split_times", "fold")
GIVE_A_CUT = f"{arg('split_ratios')}, {arg('split_times')} or {arg('fold')}"

# What may stand in for a value that is known only when a pipeline runs. `balance` passes `Never`.
Late = TypeVar("Late")
Function = TypeVar("Function", bound=Callable[..., Any])


class Options(TypedDict, Generic[Late], total=False):
    """The keyword arguments, as a caller gives them. `ClassBalancer` explains each."""

    per_class: str | int | Mapping[Any, int] | Late | None
    balance_splits: Iterable[str]
    seed: int | Late
    split_ratios: Mapping[str, float] | None
    split_times: Mapping[str, tuple[Any, Any]] | None
    fold: tuple[int, int] | None
    id_key: str | None
    group_key: str | Sequence[str] | None
    time_key: str | None
    records_never_change: bool
    separate_duplicates: bool
    resplit_transformed: bool
    derive_fn: Callable[[Any], Mapping[str, Any]] | str | None
    keep: Mapping[str, Mapping[Any, float]] | None
    weight_key: str | None
    sample_weight_key: str | None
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
    split_times: Any = None  # a dict of name to (start, end), in the order given
    fold: Any = None  # (i, k)
    id_key: str | None = None
    group_key: Any = None  # a name, or a sorted list of several
    time_key: str | None = None
    records_never_change: bool = False
    separate_duplicates: bool = False
    resplit_transformed: bool = False
    derive_fn: Callable[[Any], Mapping[str, Any]] | str | None = None
    keep: Any = None  # a dict of split to a dict of stratum to Fraction
    weight_key: str | None = None
    sample_weight_key: str | None = None
    attributes: Any = ()  # a list of names, in the order given
    bins: Any = None  # an int, or a list of rising floats
    multi_label: bool = False
    classes: Any = None  # a list of labels
    ignore_labels: Any = ()  # a sorted list of labels, as text
    one_hot: bool = False
    feature_statistics: bool = True

    def __post_init__(self) -> None:
        arguments.feature_name("label_key", self.label_key)
        for name in FLAGS:
            setattr(self, name, arguments.flag(name, getattr(self, name)))
        self.seed = whole_number(arg("seed"), self.seed, 0, MAX_SEED)
        names = arguments.items("balance_splits", self.balance_splits)
        self.balance_splits = sorted({arguments.split_name("balance_splits", name) for name in names})
        if self.derive_fn is not None:
            arguments.function_or_path("derive_fn", self.derive_fn)
        self._check_labels()
        self._check_strata()
        self._check_amounts()
        self._check_keys()
        self._check_splits()

    @classmethod
    def from_options(cls, label_key: str, options: Mapping[str, Any], known: type = Options) -> "Settings":
        """As the constructor, but says which of the `known` names was probably meant where one is misspelt."""
        for name in options.keys() - Options.__annotations__:
            near = difflib.get_close_matches(name, ["label_key", *known.__annotations__], n=1)
            raise TypeError(
                f"There is no argument {name!r}." + (f" Did you mean {near[0]!r}?" if near else "")
            )
        return cls(label_key, **options)

    @property
    def new_splits(self) -> list[str]:
        """The names of the splits to cut, or none where the input's splits stay."""
        return ["train", "eval"] if self.fold else list(self.split_ratios or self.split_times or ())

    @property
    def group_keys(self) -> list[str]:
        return [self.group_key] if isinstance(self.group_key, str) else list(self.group_key or ())

    @property
    def named_features(self) -> list[tuple[str, str]]:
        """Each feature that an argument names, as (argument, feature)."""
        single = [(name, getattr(self, name)) for name in ("label_key", "id_key", "time_key", "weight_key")]
        several = [("group_key", self.group_keys), ("attributes", self.attributes)]
        named = [*single, *((argument, name) for argument, names in several for name in names)]
        return [(argument, name) for argument, name in named if name is not None]

    def with_weights_of(self, name: str, are_sample_weights: bool) -> "Settings":
        """Takes over the weights of a ClassBalancer upstream. Its sample weights would be wrong after repeats."""
        rewritten = self.sample_weight_key or (name if are_sample_weights else None)
        return dataclasses.replace(self, weight_key=name, sample_weight_key=rewritten)

    def _check_labels(self) -> None:
        ignored = arguments.items("ignore_labels", self.ignore_labels)
        self.ignore_labels = sorted({str(labels.to_label(arg("ignore_labels"), value)) for value in ignored})
        if self.classes is None:
            return
        classes = arg("classes")
        if isinstance(self.classes, Set):
            raise BalanceError(f"{classes} sets the order of y, which a set does not have. Pass a list.")
        self.classes = labels.distinct(classes, arguments.items("classes", self.classes))
        if len(self.classes) < 2:
            raise BalanceError(f"{classes} must list at least 2 labels, not {self.classes}.")
        if both := sorted(set(map(str, self.classes)) & set(self.ignore_labels)):
            raise BalanceError(
                f"Both {classes} and {arg('ignore_labels')} name {labels.listed(both)}. Choose one."
            )

    def _check_strata(self) -> None:
        if isinstance(self.attributes, Set):
            raise BalanceError(
                "attributes sets the order in a stratum's name, which a set lacks. Pass a list."
            )
        self.attributes = arguments.feature_names("attributes", self.attributes)
        if self.label_key in self.attributes:
            raise BalanceError(
                f"{arg('attributes')} names the label, {self.label_key!r}, which every stratum has already. "
                "Leave it out."
            )
        if self.multi_label and self.attributes:
            raise BalanceError(
                f"{arg('attributes')} cannot go with {arg('multi_label')}, where a record's stratum is its rarest "
                "label. Give only one of them."
            )
        if self.bins is None:
            return
        self.bins = arguments.bins(self.bins)
        for name in ("multi_label", "one_hot", "classes", "ignore_labels"):
            if getattr(self, name):
                raise BalanceError(
                    f"{arg('bins')} is for a label that is one number, and {arg(name)} for labels that are classes. "
                    "Give only one of them."
                )

    def _check_amounts(self) -> None:
        def total(name: str, value: Any) -> int:
            return whole_number(name, value, 0, MAX_PER_CLASS)

        given = (
            arguments.per_class_text(self.per_class) if isinstance(self.per_class, str) else self.per_class
        )
        # A pandas Series, as `value_counts` gives, serves as a dict.
        if hasattr(given, "items"):
            self.per_class = self._by_stratum(arg("per_class"), given, total)
        elif given is None or (isinstance(given, str) and given in arguments.NAMED_PER_CLASS):
            self.per_class = given
        else:
            self.per_class = whole_number(arg("per_class"), given, 1, MAX_PER_CLASS)

        if self.keep is None:
            return
        example = {"train": {0: 0.02}}
        by_split, self.keep = arguments.by_split("keep", self.keep, example), {}
        for split, shares in sorted(by_split.items()):
            if not hasattr(shares, "items"):
                raise BalanceError(
                    f"{arg('keep')} gives {split!r} {shares!r}, but a share belongs to a class, "
                    f"as in {arg('keep', example)}."
                )
            self.keep[split] = self._by_stratum(arg("keep"), shares, arguments.share)
        if self.sample_weight_key is None:
            self.sample_weight_key = "sample_weight"

    def _by_stratum(
        self, argument: str, given: Any, read: Callable[[str, Any], Any]
    ) -> dict[StratumName, Any]:
        values, seen = {}, set()
        for key, value in given.items():
            name = strata.to_name(argument, key)
            quoted = strata.quoted(name)
            if isinstance(name, tuple) and not self.attributes:
                other = "a bin's number, counted from 0, and not its range" if self.bins else "a label"
                raise BalanceError(
                    f"{argument} names the stratum {quoted}. Give {arg('attributes')} too, or {other}."
                )
            if isinstance(name, tuple) and (len(name) != 1 + len(self.attributes) or name[0] is None):
                form = ", ".join([self.label_key, *self.attributes])
                raise BalanceError(f"{argument} names {quoted}, but a stratum is written ({form}).")
            if name is None and not self.multi_label:
                raise BalanceError(
                    f"{argument} names None, but records without a label are a stratum only with "
                    f"{arg('multi_label')}. Leave it out."
                )
            if strata.as_text(name) in seen:
                raise BalanceError(f"{argument} names {quoted} more than once. Name each once.")
            seen.add(strata.as_text(name))
            values[name] = read(f"{argument}[{quoted}]", value)
        if both := [name for name in values if isinstance(name, tuple) and str(name[0]) in seen]:
            raise BalanceError(
                f"{argument} names the stratum {strata.quoted(both[0])}, and also its whole class. "
                "Name the class or its strata."
            )
        return values

    def _check_keys(self) -> None:
        for name in ("id_key", "time_key", "weight_key", "sample_weight_key"):
            if getattr(self, name) is not None:
                arguments.feature_name(name, getattr(self, name))
        if isinstance(self.group_key, Iterable) and not isinstance(self.group_key, str | bytes):
            names = sorted(arguments.feature_names("group_key", self.group_key))
            self.group_key = names[0] if len(names) == 1 else names or None
        elif self.group_key is not None:
            arguments.feature_name("group_key", self.group_key)

        for (one, name), (other, other_name) in itertools.combinations(self.named_features, 2):
            # A time may well serve as a second key too, and so may one of several parts of a group's name.
            may_share = "time_key" in (one, other) or (one == "group_key" and len(self.group_keys) > 1)
            if name == other_name and (one == "label_key" or not may_share):
                raise BalanceError(
                    f"{name!r} is both {arg(one)} and {arg(other)}. They must differ, so choose one."
                )
        for name in ("group_key", "time_key"):
            if self.separate_duplicates and (key := getattr(self, name)):
                raise BalanceError(
                    f"{arg('separate_duplicates')} cannot go with {arg(name)}: equal records have the same {key!r}, "
                    "which keeps them in one split. Give only one of them."
                )

    def _check_splits(self) -> None:
        if len(cuts := [name for name in CUTS if getattr(self, name) is not None]) > 1:
            raise BalanceError(
                f"{arg(cuts[0])} and {arg(cuts[1])} both cut new splits. Give only one of them."
            )
        for name in cuts:
            setattr(self, name, getattr(arguments, name)(getattr(self, name)))
            self.check_split_names(self.new_splits)
        if self.time_key and self.fold:
            raise BalanceError(
                f"{arg('time_key')} cuts by time, earliest first, and folds have no order. Give "
                f"{arg('split_ratios', arguments.EXAMPLE_RATIOS)} or {arg('split_times')} in place of {arg('fold')}."
            )
        if self.split_times and not self.time_key:
            raise BalanceError(
                f"{arg('split_times')} needs {arg('time_key')}, the feature that holds the time."
            )
        if self.separate_duplicates and not cuts:
            raise BalanceError(
                f"{arg('separate_duplicates')} applies to new splits only. Give {GIVE_A_CUT} too."
            )

    def check_split_names(self, splits: list[str]) -> None:
        for argument in ("balance_splits", "keep"):
            if unknown := [name for name in getattr(self, argument) or () if name not in splits]:
                raise BalanceError(
                    f"{arg(argument)} names {labels.listed(unknown)}, but the splits are {labels.listed(splits)}. "
                    "Name some of those."
                )

    def check_transformed(self) -> None:
        """Refuses new splits. Call it when the input is known to be Transform's output."""
        if self.new_splits and not self.resplit_transformed:
            raise BalanceError(
                "The examples come from Transform, which was fitted on records that new splits would move to "
                f"eval. Split first: put a ClassBalancer with {arg('per_class', None)} and the new splits before "
                f"Transform, and one that only balances after it. {arg('derive_fn')} can make a label that the "
                f"input lacks. If only Transform can make it, pass {arg('resplit_transformed', True)}."
            )


FLAGS = [field.name for field in dataclasses.fields(Settings) if field.type is bool]


def shows_options(options: type = Options, **own_defaults: object) -> Callable[[Function], Function]:
    """Makes `help` list each option in place of `**options`, with its own default or else that of `Settings`."""
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)} | own_defaults

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        shown = {
            name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD
        }
        for name, given in options.__annotations__.items():
            keyword = inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=given
            )
            shown.setdefault(name, keyword)
        function.__signature__ = signature.replace(parameters=[*shown.values()])  # type: ignore[attr-defined]
        return function

    return decorate
