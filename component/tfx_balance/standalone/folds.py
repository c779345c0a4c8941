"""`Folds`: the engine's cut as a scikit-learn splitter. It does not need scikit-learn."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Indices, owners, ranges, starts
from tfx_balance.errors import BalanceError, arg, whole_number
from tfx_balance.inputs.tables import arrow_types
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_SPLITS
from tfx_balance.planning.plan import make_plan
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import Folding
from tfx_balance.standalone import xy_table
from tfx_balance.standalone.call import Call
from tfx_balance.strata import Strata
from tfx_balance.writing.count import count
from tfx_balance.writing.cut import steps
from tfx_balance.writing.scratch import MemoryScratch

_FOR_TABLES = ("exclude_columns", "text_columns")

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False, repr=False)
class Folds:
    """Stratified k-fold cross-validation that keeps groups together, and balances only the training side.

    Without `groups`, equal rows of X stay together. The folds follow from the seed and from what the rows hold, so
    the order of the rows does not matter. With a frame as X, fold i is that of `balance(fold=(i, k))`.

    Attributes:
        k: How many folds.
        per_class: How many rows of each class the training side gets, as in `balance`. None gives each row once.
        bins: y is a number. Stratifies by so many ranges of equal width, or by the ranges between these edges.
        multi_label: Each row has a set of labels. A matrix of 0s and 1s, or lists of labels, say so by themselves.
        classes, ignore_labels, separate_duplicates: As in `balance`.
        attributes, exclude_columns, text_columns: As in `balance`, where X is a frame.
    """

    k: int = 5
    _: dataclasses.KW_ONLY
    seed: int = 0
    per_class: str | int | Mapping[Any, int] | None = None
    bins: int | Iterable[float] | None = None
    multi_label: bool = False
    classes: Sequence[Label] | None = None
    ignore_labels: Iterable[Label] = ()
    separate_duplicates: bool = False
    attributes: Sequence[str] = ()
    exclude_columns: Sequence[str] = ()
    text_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.k = whole_number("k", self.k, 2, MAX_SPLITS)
        # Each call of `split` reads the arguments again, which an iterator allows only once.
        vars(self).update({name: [*each] for name, each in vars(self).items() if isinstance(each, Iterator)})
        checked = {name: value for name, value in self._options().items() if name not in _FOR_TABLES}
        # Only y can tell whether there are sets of labels, which alone let `per_class` name None.
        names_none = isinstance(self.per_class, Mapping) and None in self.per_class
        checked["multi_label"] = self.multi_label or names_none
        Settings("y", **checked)

    def _options(self) -> dict[str, Any]:
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return options | {"fold": (0, self.k)}

    @property
    def n_splits(self) -> int:
        return self.k

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.k

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Indices, Indices]]:
        """For each fold, the positions of the training rows and of the held-out rows, both in rising order.

        A row that balancing repeats is listed as often as it is used.

        Args:
            X: A frame, an array of any shape, a sparse matrix, or a list, as of texts.
            y: Classes; numbers, with `bins`; or sets of labels, as lists or a dense or sparse matrix of 0s and 1s.
            groups: A value for each row. Rows that share one are in one fold.
        """
        data, options = xy_table.build(X, y, groups), self._options()
        options["multi_label"] = self.multi_label or arrow_types.is_list(data.label.type)
        if data.label_columns and self.classes is None:
            ignored = set(map(str, self.ignore_labels))
            options["classes"] = [label for label in data.label_columns if str(label) not in ignored]
        elif self.classes is None and self.bins is None:
            options["classes"] = xy_table.signed_classes(data.label, self.ignore_labels)
        if self.exclude_columns and not isinstance(self.exclude_columns, str):
            # A column of X that is also y or groups is no feature anyway, and the cut needs it.
            keys = (data.label_key, data.group_key)
            options["exclude_columns"] = [name for name in self.exclude_columns if name not in keys]
        if data.group_key:
            options |= {"group_key": data.group_key, "separate_duplicates": False}
        return _folds(Call.of(data.table, data.label_key, **options), self.k)

    def get_metadata_routing(self) -> Any:
        """Asks scikit-learn for `groups`, where its routing of metadata is enabled."""
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=type(self).__name__)
        request.split.add_request(param="groups", alias=True)
        return request

    def __repr__(self) -> str:
        given = (
            f", {field.name}={value!r}"
            for field in dataclasses.fields(self)[1:]
            if repr(value := getattr(self, field.name)) != repr(field.default)
        )
        return f"{type(self).__name__}({self.k}{''.join(given)})"


def _check_classes_are_spread(strata: Strata, stratum: Indices, fold: Indices) -> None:
    """The fold that holds all rows of a class is scored by a model that never saw the class."""
    labelled = stratum < len(strata.class_of)
    cells = np.asarray(strata.class_of, np.int64)[stratum[labelled]] * MAX_SPLITS + fold[labelled]
    pairs = np.array(np.divmod(np.unique(cells), MAX_SPLITS))
    classes, first, folds = np.unique(pairs[0], return_index=True, return_counts=True)
    if (confined := folds == 1).any():
        message = (
            f"The rows of class {labels.listed([strata.labels[c] for c in classes[confined]])} are all in one "
            "fold, whose training side therefore lacks the class. It needs rows that differ, in at least two "
            f"groups if there are groups. Add some, or join it to another class."
        )
        if len(classes) - np.bincount(pairs[1, first[confined]]).max() < 2:
            raise BalanceError(message)
        _LOG.warning("%s", message)


def _folds(call: Call, k: int) -> Iterator[tuple[Indices, Indices]]:
    """Cuts once, with all folds in one pool for each stratum. A fold's training rows keep their order in that pool."""
    run = dataclasses.replace(
        call.open(MemoryScratch()), folding=Folding([Fraction(1)] * k, [0] * k, ["train"], True)
    )
    settings, counted = run.settings, count(run)
    combinations, cut = counted.combinations, steps.cut(run, counted)

    places = cut.places.read(0, counted.records)
    stratum, fold = places["pool"], places["fold"]
    totals, total_bytes = (
        combinations.by_stratum(each[:1])[0] for each in (cut.totals.records, cut.totals.bytes)
    )
    if (filled := len(np.unique(fold))) < k:
        units = "groups" if settings.group_key else "different rows"
        way_out = (
            ""
            if settings.group_key
            else f", or {arg('separate_duplicates', True)} if equal rows are separate observations"
        )
        raise BalanceError(
            f"There are too few {units} for {k} folds: only {filled} got any. Use a smaller k{way_out}."
        )
    if combinations.strata.task != "multi_label":
        _check_classes_are_spread(combinations.strata, stratum, fold)
    by_rank = np.empty(len(places), np.int64)
    by_rank[starts(totals)[stratum] + places["rank"]] = np.arange(len(places))

    def sides(number: int) -> tuple[Indices, Indices]:
        held_out, train = np.flatnonzero(fold == number), by_rank[fold[by_rank] != number]
        natural = np.array([np.bincount(stratum[rows], minlength=len(totals)) for rows in (train, held_out)])
        natural_bytes = (natural * (total_bytes / np.maximum(totals, 1))).astype(np.int64)
        # Only the report and the readers use the totals of the labels.
        plan = make_plan(
            settings, combinations.strata, settings.new_splits, natural, natural_bytes, natural[:, :0]
        )
        copies = np.zeros(len(places), np.int64)
        copies[train] = plan.copies(stratum[train], ranges(0, natural[0]))
        return owners(copies), held_out

    return map(sides, range(k))
