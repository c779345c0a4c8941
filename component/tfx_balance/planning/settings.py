"""Every argument that `ClassBalancer` and `balance` share, and those about tables, each declared once.

A field of `Settings` or `TableOptions` gives an argument's type once it is checked, its default, its check, its roles,
its encoding as an execution property and its flag. The command, the component's spec and the lists by role follow
from those. Editors and type checkers run no code, so `Options`, `CallOptions` and the docstrings of `ClassBalancer`
and `balance` name the arguments again, and tests hold them to the fields.

`tfx-balance --help` loads this module, so it imports nothing slow.
"""

# `_declare` and its kin return a `dataclasses.field`.
# ruff: noqa: RUF009

import dataclasses
import difflib
import enum
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Generic, NamedTuple, TypeVar

from typing_extensions import Never, TypedDict

from tfx_balance import flags, labels
from tfx_balance.errors import BalanceError, arg, whole_number
from tfx_balance.flags import Flag, Section
from tfx_balance.labels import Label, StratumName
from tfx_balance.limits import MAX_PER_CLASS
from tfx_balance.planning import arguments
from tfx_balance.planning.arguments import AS_INTEGER, AS_JSON, AS_TEXT, Encoding, Time

PerClass = str | int | dict[StratumName, int] | None

GIVE_A_CUT = f"{arg('split_ratios')}, {arg('split_times')} or {arg('fold')}"

# What may stand in for a value that is known only when a pipeline runs. `balance` passes `Never`.
Late = TypeVar("Late")
Function = TypeVar("Function", bound=Callable[..., Any])


class Role(enum.Enum):
    """What an argument does, where other code treats all such arguments alike."""

    CUT = "cuts new splits"
    AFTER_CUT = "has no say in which split a record goes to"
    AS_PREVIOUS = "must be as it was in the run that `previous` comes from"
    LATE = "may be given when the pipeline runs, as a number or as text"
    FEATURE = "names a feature that the records must have"
    FEATURES = "names any number of such features"
    FOR_CLASSES = "is for labels that are classes, and not for a number in bins"
    COLUMNS = "names columns that a table must have"
    FOR_CSV = "applies only to CSV files"


class Declaration(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]
    roles: tuple[Role, ...]
    encoding: Encoding
    flag: Flag


def _declare(
    default: Any, check: Callable[[str, Any], Any], *roles: Role, encoding: Encoding = AS_TEXT, flag: Flag
) -> Any:
    declaration = Declaration(default, check, roles, encoding, flag)
    return dataclasses.field(default=default, metadata={"declaration": declaration})


def _switch(section: Section, help: str, *roles: Role) -> Any:
    return _declare(
        False, arguments.boolean, *roles, encoding=AS_INTEGER, flag=Flag(section, flags.SWITCH, "", help)
    )


def _feature(section: Section, help: str, *roles: Role) -> Any:
    return _declare(None, arguments.feature_name, *roles, flag=Flag(section, flags.TEXT, "NAME", help))


def _columns(help: str, spelling: str = "") -> Any:
    flag = Flag(Section.TABLES, flags.LIST, "COLUMN", help, spelling)
    return _declare((), arguments.column_list, Role.COLUMNS, flag=flag)


def declarations(*owners: type) -> dict[str, Declaration]:
    """The arguments of `Settings`, of `TableOptions` or of both, by name."""
    fields = (field for owner in owners for field in dataclasses.fields(owner))
    return {field.name: field.metadata["declaration"] for field in fields if field.metadata}


def with_role(*roles: Role) -> list[str]:
    """The names of the arguments that have these roles, role by role."""
    declared = declarations(Settings, TableOptions)
    return [name for role in roles for name, each in declared.items() if role in each.roles]


def _check_each(given: "Settings | TableOptions") -> None:
    """Replaces each value by what its check returns. None needs no check where it is the default."""
    for name, declared in declarations(type(given)).items():
        if (value := getattr(given, name)) is not None or declared.default is not None:
            setattr(given, name, declared.check(name, value))


@dataclasses.dataclass
class Settings:
    """`label_key` and the `Options`. Construction checks them, and turns each into one form."""

    # fmt: off
    label_key: str = _declare(
        dataclasses.MISSING, arguments.feature_name, Role.FEATURE,
        flag=Flag(Section.DATA, flags.NAME_OR_NAMES, "NAME", "the column or feature with the class "
                  "(default: label); with --multi-label, repeat it for 0/1 columns", "--label"))
    _: dataclasses.KW_ONLY
    derive_fn: Callable[[Any], Mapping[str, Any]] | str | None = _declare(
        None, arguments.function_or_path, encoding=arguments.AS_IMPORT_PATH,
        flag=Flag(Section.DATA, flags.TEXT, "MODULE.FUNCTION", "makes features that the data lacks, such as the label"))

    split_ratios: dict[str, Fraction] | None = _declare(
        None, arguments.split_ratios, Role.CUT, encoding=arguments.AS_RATIOS,
        flag=Flag(Section.SPLITS, flags.RATIOS, "RATIOS", "default: the data's own splits, else train=8,eval=2"))
    split_times: dict[str, tuple[Time | None, Time | None]] | None = _declare(
        None, arguments.split_times, Role.CUT, encoding=AS_JSON,
        flag=Flag(Section.SPLITS, flags.TIME_RANGES, "SPLIT=START..END",
                  "cut by --time-key at these times, as in train=..2024-05-01 eval=2024-06-01.., or counted back "
                  "from the latest, as in train=..-3d eval=-2d.."))
    fold: tuple[int, int] | None = _declare(
        None, arguments.fold, Role.CUT, Role.AS_PREVIOUS, encoding=AS_JSON,
        flag=Flag(Section.SPLITS, flags.FOLD, ("I", "K"), "hold out fold I of K, counted from 0"))
    id_key: str | None = _feature(Section.SPLITS, "identifies a record, however its values change", Role.FEATURE)
    group_key: str | list[str] | None = _declare(
        None, arguments.group_key, Role.FEATURES, Role.AS_PREVIOUS, encoding=AS_JSON,
        flag=Flag(Section.SPLITS, flags.NAME_OR_NAMES, "NAME",
                  "keep rows that share this value in one split; repeat it for a key of several parts"))
    time_key: str | None = _feature(Section.SPLITS, "cut by this time, earliest first", Role.FEATURE, Role.AS_PREVIOUS)
    records_never_change: bool = _switch(Section.SPLITS, "with --previous: records come and go, but none is corrected")
    separate_duplicates: bool = _switch(Section.SPLITS, "let equal records go to different splits", Role.AS_PREVIOUS)
    resplit_transformed: bool = _switch(Section.SPLITS, "allow new splits of Transform's output")
    seed: int = _declare(
        0, arguments.seed, Role.LATE, encoding=AS_INTEGER,
        flag=Flag(Section.SPLITS, flags.INTEGER, "SEED", "default: 0"))

    per_class: PerClass = _declare(
        "auto", arguments.per_class, Role.LATE, Role.AFTER_CUT, encoding=arguments.AS_COUNTS,
        flag=Flag(Section.CLASSES, flags.TEXT_OR_NONE, "COUNT",
                  'auto (the default), max, min, median, none, a number, or {"label": number}'))
    balance_splits: list[str] = _declare(
        ("train",), arguments.split_names, Role.AFTER_CUT, encoding=AS_JSON,
        flag=Flag(Section.CLASSES, flags.LIST_OR_NOTHING, "SPLIT", "default: train"))
    attributes: list[str] = _declare(
        (), arguments.attributes, Role.FEATURES, encoding=AS_JSON,
        flag=Flag(Section.CLASSES, flags.LIST, "NAME", "balance each label with each value of these"))
    bins: int | list[float] | None = _declare(
        None, arguments.bins, encoding=AS_JSON,
        flag=Flag(Section.CLASSES, flags.BINS, "BINS",
                  "the label is a number: how many ranges, or their edges, as in 0,5,10"))
    multi_label: bool = _switch(Section.CLASSES, "a record may have several labels", Role.FOR_CLASSES)
    one_hot: bool = _switch(Section.CLASSES, "the label is the position of the 1 in a vector", Role.FOR_CLASSES)
    classes: list[Label] | None = _declare(
        None, arguments.classes, Role.FOR_CLASSES, encoding=AS_JSON,
        flag=Flag(Section.CLASSES, flags.LIST, "LABEL", "all labels, in order of y"))
    ignore_labels: list[str] = _declare(
        (), arguments.label_texts, Role.FOR_CLASSES, encoding=AS_JSON,
        flag=Flag(Section.CLASSES, flags.LIST, "LABEL", "labels that count as unlabelled"))

    keep: dict[str, dict[StratumName, Fraction]] | None = _declare(
        None, arguments.keep, Role.AFTER_CUT, encoding=arguments.AS_SHARES,
        flag=Flag(Section.WEIGHTS, flags.SHARES, ("SPLIT LABEL", "VALUE"),
                  "keep only a share of a class, as in --keep train 0 0.02; repeat it for more. The last VALUE is "
                  "the share, and any before it are those of --attributes"))
    weight_key: str | None = _feature(Section.WEIGHTS, "how many real records each one stands for", Role.FEATURE)
    sample_weight_key: str | None = _feature(
        Section.WEIGHTS, "add this feature, a weight that undoes the balancing (default with --keep: sample_weight)",
        Role.AFTER_CUT)

    feature_statistics: bool = _declare(
        True, arguments.boolean, Role.AFTER_CUT, encoding=AS_INTEGER,
        flag=Flag(Section.RUNNING, flags.SWITCH, "", "have TFDV describe each class's features (default: no); "
                  "needs the extra tfx", "--statistics --no-statistics", run_only=True))
    # fmt: on

    def __post_init__(self) -> None:
        _check_each(self)
        self._check_strata()
        self._check_amounts()
        self._check_keys()
        self._check_splits()

    @classmethod
    def from_options(cls, label_key: str, options: Mapping[str, Any], known: type) -> "Settings":
        """As the constructor, but says which of the `known` names was probably meant where one is misspelt."""
        for name in options.keys() - Options.__annotations__:
            near = difflib.get_close_matches(name, ["label_key", *known.__annotations__], n=1)
            raise TypeError(
                f"There is no argument {name!r}." + (f" Did you mean {near[0]!r}?" if near else "")
            )
        return cls(label_key, **options)

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any]) -> "Settings":
        given = {name: each for name, each in declarations(cls).items() if properties.get(name) is not None}
        return cls(**{name: each.encoding.read(properties[name]) for name, each in given.items()})

    def to_properties(self) -> dict[str, str | int]:
        written = {
            name: each.encoding.write(getattr(self, name)) for name, each in declarations(Settings).items()
        }
        return {name: value for name, value in written.items() if value is not None}

    @property
    def new_splits(self) -> list[str]:
        """The names of the splits to cut, or none where the input's splits stay."""
        return ["train", "eval"] if self.fold else list(self.split_ratios or self.split_times or ())

    @property
    def group_keys(self) -> list[str]:
        return _as_list(self.group_key)

    @property
    def named_features(self) -> list[tuple[str, str]]:
        """Each feature that an argument names, as (argument, feature)."""
        naming = with_role(Role.FEATURE, Role.FEATURES)
        return [(argument, name) for argument in naming for name in _as_list(getattr(self, argument))]

    def with_weights_of(self, name: str, are_sample_weights: bool) -> "Settings":
        """Takes over the weights of a ClassBalancer upstream. Its sample weights would be wrong after repeats."""
        rewritten = self.sample_weight_key or (name if are_sample_weights else None)
        return dataclasses.replace(self, weight_key=name, sample_weight_key=rewritten)

    def _check_strata(self) -> None:
        if both := sorted(set(map(str, self.classes or ())) & set(self.ignore_labels)):
            raise BalanceError(
                f"Both {arg('classes')} and {arg('ignore_labels')} name {labels.listed(both)}. Choose one."
            )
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
        for name in with_role(Role.FOR_CLASSES):
            if self.bins and getattr(self, name):
                raise BalanceError(
                    f"{arg('bins')} is for a label that is one number, and {arg(name)} for labels that are classes. "
                    "Give only one of them."
                )

    def _check_amounts(self) -> None:
        def total(name: str, value: Any) -> int:
            return whole_number(name, value, 0, MAX_PER_CLASS)

        if hasattr(self.per_class, "items"):
            self.per_class = self._by_stratum(arg("per_class"), self.per_class, total)
        if self.keep:
            self.keep = {
                split: self._by_stratum(arg("keep"), shares, arguments.share)
                for split, shares in self.keep.items()
            }
            self.sample_weight_key = self.sample_weight_key or "sample_weight"

    def _by_stratum(
        self, argument: str, given: Any, read: Callable[[str, Any], Any]
    ) -> dict[StratumName, Any]:
        values, seen = {}, set()
        for key, value in given.items():
            name = labels.to_name(argument, key)
            quoted = labels.quoted(name)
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
            if labels.as_text(name) in seen:
                raise BalanceError(f"{argument} names {quoted} more than once. Name each once.")
            seen.add(labels.as_text(name))
            values[name] = read(f"{argument}[{quoted}]", value)
        if both := [name for name in values if isinstance(name, tuple) and str(name[0]) in seen]:
            raise BalanceError(
                f"{argument} names the stratum {labels.quoted(both[0])}, and also its whole class. "
                "Name the class or its strata."
            )
        return values

    def _check_keys(self) -> None:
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
        if len(cuts := [name for name in with_role(Role.CUT) if getattr(self, name) is not None]) > 1:
            raise BalanceError(
                f"{arg(cuts[0])} and {arg(cuts[1])} both cut new splits. Give only one of them."
            )
        if cuts:
            self.check_split_names(self.new_splits)
        if self.time_key and self.fold:
            raise BalanceError(
                f"{arg('time_key')} cuts by time, earliest first, and folds have no order. Give "
                f"{arg('split_ratios', arguments.DEFAULT_RATIOS)} or {arg('split_times')} in place of {arg('fold')}."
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


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@dataclasses.dataclass
class TableOptions:
    """The arguments of `balance` that are about tables.

    Attributes:
        label_columns: A `label_key` that was a list.
        only_splits: The table's own rows are handed back, and no record is written.
    """

    label_columns: Sequence[str] = ()
    only_splits: bool = False
    # fmt: off
    exclude_columns: Sequence[str] = _columns("columns to leave out")
    column_names: Sequence[str] | None = _declare(
        None, arguments.column_list, Role.FOR_CSV,
        flag=Flag(Section.TABLES, flags.HEADER, "NAME", "all column names, for CSV files with no header", "--columns"))
    skip_rows: int | None = _declare(
        None, arguments.skip_rows, Role.FOR_CSV,
        flag=Flag(Section.TABLES, flags.INTEGER, "COUNT", "how many rows to skip at the top of each CSV file"))
    delimiter: str | None = _declare(
        None, arguments.delimiter, Role.FOR_CSV,
        flag=Flag(Section.TABLES, flags.CHARACTER, "CHARACTER", "what parts the cells of CSV files; tab for a tab"))
    encoding: str = _declare(
        "utf-8", arguments.text_encoding,
        flag=Flag(Section.TABLES, flags.TEXT, "NAME", "of CSV files (default: utf-8)"))
    quoting: bool | str | None = _declare(
        None, arguments.quoting, Role.FOR_CSV,
        flag=Flag(Section.TABLES, flags.SWITCH_OR_TEXT, "QUOTE", "whether quotes enclose cells, and which ones",
                  "--quoting --no-quoting"))
    text_columns: Sequence[str] = _columns("columns to keep as text", "--text")
    list_columns: Sequence[str] = _columns("columns whose cells are lists, such as 4,27", "--lists")
    list_separator: str | None = _declare(
        None, arguments.list_separator,
        flag=Flag(Section.TABLES, flags.TEXT, "TEXT", "what parts the items of a list (default: a comma)"))
    rename_labels: Mapping[Any, Any] | None = _declare(
        None, arguments.rename_labels,
        flag=Flag(Section.TABLES, flags.PAIRS, ("OLD", "NEW"), "respell a label; repeat it for more", "--rename-label"))
    # fmt: on

    def __post_init__(self) -> None:
        _check_each(self)

    def given(self) -> list[str]:
        """The names of the options that do not have their defaults."""
        defaults = vars(TableOptions(only_splits=self.only_splits))
        return [name for name, default in defaults.items() if getattr(self, name) != default]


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


class CallOptions(Options[Never], total=False):
    """The keyword arguments that `balance` and `split_table` share."""

    exclude_columns: Sequence[str]
    text_columns: Sequence[str]
    list_columns: Sequence[str]
    list_separator: str | None
    rename_labels: Mapping[Any, Any] | None
    column_names: Sequence[str] | None
    skip_rows: int | None
    delimiter: str | None
    encoding: str
    quoting: bool | str | None


def shows_options(options: type = Options, **own_defaults: object) -> Callable[[Function], Function]:
    """Makes `help` list each option in place of `**options`, with its own default or else the declared one."""
    defaults = {
        name: each.default for name, each in declarations(Settings, TableOptions).items()
    } | own_defaults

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
