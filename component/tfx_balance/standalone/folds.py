"""`Folds`: the engine's cut as a scikit-learn splitter. It does not need scikit-learn."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Indices, Mask
from tfx_balance.errors import BalanceError, arg, whole_number
from tfx_balance.inputs.tables import arrow_types
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_SPLITS
from tfx_balance.planning.settings import Settings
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
    """Stratified k-fold cross-validation that keeps groups together. Both sides have the natural mix.

    Without `groups`, equal rows of X stay together. The folds follow from the seed and from what the rows hold, so
    the order of the rows does not matter. With a frame as X, fold i is that of `balance(fold=(i, k))`.

    Attributes:
        k: How many folds.
        bins: y is a number. Stratifies by so many ranges of equal width, or by the ranges between these edges.
        multi_label: Each row has a set of labels. A matrix of 0s and 1s, or lists of labels, say so by themselves.
        classes, ignore_labels: As in `balance`.
        separate_duplicates: Whether equal rows of X may be in different folds. It must be given, either way, where
            most rows repeat an earlier one and there are no groups.
        attributes, exclude_columns, text_columns: As in `balance`, where X is a frame.
    """

    k: int = 5
    _: dataclasses.KW_ONLY
    seed: int = 0
    bins: int | Iterable[float] | None = None
    multi_label: bool = False
    classes: Sequence[Label] | None = None
    ignore_labels: Iterable[Label] = ()
    separate_duplicates: bool | None = None
    attributes: Sequence[str] = ()
    exclude_columns: Sequence[str] = ()
    text_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.k = whole_number("k", self.k, 2, MAX_SPLITS)
        # Each call of `split` reads the arguments again, which an iterator allows only once.
        vars(self).update({name: [*each] for name, each in vars(self).items() if isinstance(each, Iterator)})
        Settings("y", **{name: value for name, value in self._options().items() if name not in _FOR_TABLES})

    def _options(self) -> dict[str, Any]:
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        if self.separate_duplicates is None:
            del options["separate_duplicates"]
        return options | {"fold": (0, self.k)}

    @property
    def n_splits(self) -> int:
        return self.k

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.k

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Indices, Indices]]:
        """For each fold, the positions of the training rows and of the held-out rows, both in rising order.

        A row whose label is missing or ignored is held out once, and never trained on.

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
        if self.exclude_columns and not isinstance(self.exclude_columns, str):
            # A column of X that is also y or groups is no feature anyway, and the cut needs it.
            keys = (data.label_key, data.group_key)
            options["exclude_columns"] = [name for name in self.exclude_columns if name not in keys]
        if data.group_key:
            options |= {"group_key": data.group_key, "separate_duplicates": False}
        fold, labelled = self._cut(Call.of(data.table, data.label_key, **options))
        return ((np.flatnonzero(labelled & (fold != i)), np.flatnonzero(fold == i)) for i in range(self.k))

    def _cut(self, call: Call) -> tuple[Indices, Mask]:
        """Each row's fold, and whether it has a label."""
        run = call.open(MemoryScratch())
        counted, grouped = count(run), bool(run.settings.group_key)
        cut = steps.cut(run, counted)
        if self.separate_duplicates is None and not grouped:
            _check_most_rows_differ(cut.summary.contents.duplicates, counted.records)
        places, strata = cut.places.read(0, counted.records), counted.combinations.strata
        # Each split has a pool for each stratum, and a last one for the rows without a label.
        stratum, fold = places["pool"] % (len(strata) + 1), places["fold"]
        labelled = stratum < len(strata)
        _check_folds_are_filled(fold, self.k, grouped)
        if strata.task != "multi_label":
            _check_classes_are_spread(strata, stratum[labelled], fold[labelled])
        return fold, labelled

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


def _check_most_rows_differ(repeats: int, rows: int) -> None:
    """Feature selectors and encoders hand over a few columns, in which different rows look alike."""
    if 2 * repeats > rows:
        raise BalanceError(
            f"{repeats:,} of the {rows:,} rows of X repeat an earlier one. If they are separate observations, as "
            f"when X is only a few of the columns, pass {arg('separate_duplicates', True)}. If they are copies, "
            f"which must stay in one fold, pass {arg('separate_duplicates', False)}."
        )


def _check_folds_are_filled(fold: Indices, k: int, grouped: bool) -> None:
    if (filled := len(np.unique(fold))) < k:
        units = "groups" if grouped else "different rows"
        way_out = (
            ""
            if grouped
            else f", or {arg('separate_duplicates', True)} if equal rows are separate observations"
        )
        raise BalanceError(
            f"There are too few {units} for {k} folds: only {filled} got any. Use a smaller k{way_out}."
        )


def _check_classes_are_spread(strata: Strata, stratum: Indices, fold: Indices) -> None:
    """The fold that holds all rows of a class is scored by a model that never saw the class."""
    cells = np.asarray(strata.class_of, np.int64)[stratum] * MAX_SPLITS + fold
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
