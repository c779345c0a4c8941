"""From labels in memory, in the forms that people have them in, to strata."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from tfx_balance import frozen
from tfx_balance import labels as label_rules
from tfx_balance.arrays import Array, Counts, Indices, owners
from tfx_balance.batching.population import LabelPairs, Population
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_CLASSES
from tfx_balance.strata import Strata, Task, each_once, is_0_or_1, rarest

# The code of a missing value, and the stratum of a row without a label.
MISSING = -1


@dataclasses.dataclass(frozen=True)
class Labelled:
    """The strata of some rows, and the stratum of each row, or `MISSING`."""

    population: Population
    stratum: Indices
    pairs: LabelPairs | None = None


@dataclasses.dataclass(frozen=True)
class _CodedColumn:
    """The sorted distinct values, and for each row the position of its value, or `MISSING`."""

    values: list[Label]
    codes: Indices


class _Classes:
    """Says which labels are classes, and what their y is, from the arguments `classes` and `ignore_labels`."""

    def __init__(self, classes: Iterable[Label] | None, ignore_labels: Iterable[Label]) -> None:
        self._given = None if classes is None else _label_list("classes", classes)
        self._ignored = set(map(str, _label_list("ignore_labels", ignore_labels)))
        if both := [label for label in self._given or () if str(label) in self._ignored]:
            raise BalanceError(
                f"Both classes and ignore_labels name {label_rules.listed(both)}. Leave each in one of them."
            )

    def of(self, label_key: str, task: Task, column: _CodedColumn) -> tuple[Strata, Indices]:
        """A stratum for each class, and for each entry of the column its class's position, or `MISSING`."""
        classes = [label for label in column.values if str(label) not in self._ignored]
        if not classes:
            raise BalanceError("No row has a label. Pass whole numbers or strings.")
        if self._given is None:
            label_rules.refuse_negative_beside_0(label_key, classes)
            y = label_rules.own_y(classes)
        else:
            classes = label_rules.given_classes(label_key, classes, self._given)
            y = [*range(len(classes))]
        strata = Strata.by_class(label_key, task, classes, y)
        if classes == column.values:
            return strata, column.codes
        position = {label: i for i, label in enumerate(classes)}
        # The last entry is that of the code `MISSING`.
        new_codes = [*(position.get(label, MISSING) for label in column.values), MISSING]
        return strata, np.array(new_codes, np.int64)[column.codes]


def _label_list(argument: str, given: Any) -> list[Label]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise BalanceError(f"{argument} must be a list of labels, not {given!r}.")
    if argument == "classes" and isinstance(given, set | frozenset):
        raise BalanceError("classes is a set, but its order gives each class its y. Pass a list.")
    return label_rules.distinct(argument, given)


def read(
    labels: Any,
    multi_label: bool = False,
    classes: Iterable[Label] | None = None,
    ignore_labels: Iterable[Label] = (),
) -> Labelled:
    """Takes the forms of `labels` that `BalancedSampler` lists."""
    chosen = _Classes(classes, ignore_labels)
    if hasattr(labels, "toarray"):
        labels = labels.toarray()
    if isinstance(labels, str | bytes | Set) or not (
        hasattr(labels, "__len__") or hasattr(labels, "__array__")
    ):
        raise BalanceError(
            f"labels must be a list or an array with the label of each row, not {type(labels).__name__}."
        )
    if not multi_label and (columns := _as_columns(labels)):
        return _with_attributes(columns, chosen)
    rows = _as_rows(labels)
    if not len(rows):
        raise BalanceError("labels is empty. Pass the label of each row.")
    if not isinstance(rows, np.ndarray) and any(map(_is_collection, _one_of_each_type(rows))):
        if isinstance(rows[0], tuple) and not multi_label:
            return _with_attributes(_unzipped(rows), chosen)
        lengths = {len(row) if _is_collection(row) and not isinstance(row, Set) else 0 for row in rows}
        table = np.array(rows) if len(lengths) == 1 and 0 not in lengths else None
        if table is None or (table.shape[1] > 1 and not _is_hot(table)):
            if not multi_label:
                raise _several_numbers()
            return _from_lists(rows, chosen)
        rows = table if table.shape[1] > 1 else [row[0] for row in rows]
    if isinstance(rows, np.ndarray) and rows.ndim > 1:
        if rows.ndim == 2 and _is_hot(rows):
            return _from_hot(rows, multi_label, chosen)
        if rows.ndim > 2 or not multi_label:
            raise _several_numbers()
        return _from_lists(rows.tolist(), chosen)
    return _from_lists(list(rows), chosen) if multi_label else _with_attributes({"labels": rows}, chosen)


def _several_numbers() -> BalanceError:
    return BalanceError(
        "labels has several values for each row, and they are not all 0 or 1. For lists of labels, pass "
        "multi_label=True. For a label with attributes, pass a dict of columns, with the label first."
    )


def _is_collection(value: Any) -> bool:
    return isinstance(value, list | tuple | Set) or len(getattr(value, "shape", ())) > 0


def _one_of_each_type(rows: Sequence[Any]) -> list[Any]:
    return list(dict(zip(map(type, rows), rows, strict=True)).values())


def _is_hot(table: Array) -> bool:
    return table.dtype.kind in "biuf" and bool(is_0_or_1(table).all())


def _as_columns(labels: Any) -> dict[str, Any] | None:
    if isinstance(labels, Mapping):
        if not all(map(_is_collection, labels.values())):
            raise BalanceError(
                "A dict of labels must hold columns: the label's first, and then the attributes'."
            )
        return {str(name): column for name, column in labels.items()}
    if hasattr(labels, "columns"):
        names = list(getattr(labels, "column_names", labels.columns))
        if len(names) > 2 and _is_hot(np.asarray(labels)):
            raise BalanceError(
                f"The {len(names)} columns of labels hold only 0 and 1. If each is a label, pass multi_label=True. "
                "If they are a label and its attributes, pass them as a dict of columns."
            )
        return {str(name): labels[name] for name in names}
    if isinstance(labels, tuple) and labels and all(len(getattr(each, "shape", ())) for each in labels):
        return _numbered(labels)
    return None


def _unzipped(rows: Sequence[Any]) -> dict[str, Any]:
    if not all(isinstance(row, tuple) and len(row) == len(rows[0]) > 0 for row in rows):
        raise BalanceError(
            "labels holds tuples of different lengths. A tuple is a label and then the value of each attribute. "
            "If they are sets of labels, pass multi_label=True."
        )
    return _numbered(list(zip(*rows, strict=True)))


def _numbered(columns: Sequence[Any]) -> dict[str, Any]:
    return {f"attribute_{i}" if i else "labels": column for i, column in enumerate(columns)}


def _as_rows(column: Any) -> Array | list[Any]:
    """An array of numbers or of text, or else a list of objects."""
    if not hasattr(column, "__array__"):
        return list(column)
    array = np.asarray(column)
    if array.ndim == 0:
        raise BalanceError(f"labels must have the label of each row, but is the single value {array}.")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    return array if array.dtype.kind in "biufSU" else list(array.tolist())


def _encode(name: str, rows: Array | Sequence[Any]) -> _CodedColumn:
    if isinstance(rows, np.ndarray) and rows.ndim > 1:
        raise BalanceError(f"{name} must have one value for each row, but has the shape {rows.shape}.")
    if (
        isinstance(rows, np.ndarray)
        and rows.dtype.kind in "biu"
        and 0 <= rows.min() <= rows.max() < len(rows)
    ):
        codes = rows.astype(np.int64, copy=False)
        used = np.bincount(codes) > 0
        return _CodedColumn(np.flatnonzero(used).tolist(), (used.cumsum() - 1)[codes])
    if isinstance(rows, np.ndarray):
        distinct, codes = np.unique(rows, return_inverse=True)
        found = distinct.tolist()
    else:
        if any(
            hasattr(value, "shape") and not isinstance(value, np.generic) for value in _one_of_each_type(rows)
        ):
            rows = [value.tolist() if hasattr(value, "shape") else value for value in rows]
        try:
            position = {value: i for i, value in enumerate(dict.fromkeys(rows))}
        except TypeError:
            raise BalanceError(f"{name} must have a whole number or a string for each row.") from None
        found, codes = list(position), np.fromiter(map(position.__getitem__, rows), np.int64, len(rows))
    values, meant = label_rules.classes_in_memory(name, found)
    code: dict[Label | None, int] = {value: i for i, value in enumerate(values)}
    return _CodedColumn(values, np.array([code.get(value, MISSING) for value in meant], np.int64)[codes])


def _with_attributes(given: dict[str, Any], chosen: _Classes) -> Labelled:
    rows = {name: _as_rows(column) for name, column in given.items()}
    if len(lengths := {len(column) for column in rows.values()}) > 1 or 0 in lengths:
        found = ", ".join(f"{len(column):,} in {name}" for name, column in rows.items())
        raise BalanceError(f"The columns of labels must have one length above 0, but there are {found}.")
    label_key, *names = rows
    label, *attributes = (_encode(name, column) for name, column in rows.items())
    strata, position = chosen.of(label_key, "classes", label)
    labelled = position != MISSING
    totals = np.bincount(position[labelled], minlength=len(strata))
    stratum, combinations = position, np.arange(len(strata))[:, None]
    for attribute in attributes:
        width = len(attribute.values) + 1
        distinct, inverse = np.unique((stratum * width + attribute.codes + 1)[labelled], return_inverse=True)
        combinations = np.column_stack([combinations[distinct // width], distinct % width])
        stratum = np.full(len(stratum), MISSING)
        stratum[labelled] = inverse
    records, present = int(labelled.sum()), len(combinations) if attributes else np.count_nonzero(totals)
    if len(combinations) > MAX_CLASSES or label_rules.look_like_ids(int(present), records):
        raise BalanceError(
            f"labels has {len(combinations):,} different values in {records:,} rows, too many to be classes. "
            "Pass each row's class, and no id or continuous number."
        )
    if attributes:
        choices = [[None, *attribute.values] for attribute in attributes]
        found_strata = [
            (own_class, tuple(each[i] for each, i in zip(choices, codes, strict=True)))
            for own_class, *codes in combinations.tolist()
        ]
        orders = [frozen.order_in_memory(attribute.values) for attribute in attributes]
        strata, numbers = strata.divided_into(found_strata, names, orders)
        stratum[labelled] = numbers[stratum[labelled]]
    return _counted(strata, stratum, totals)


def _from_hot(table: Array, multi_label: bool, chosen: _Classes) -> Labelled:
    row, place = np.nonzero(table)
    column = _CodedColumn([*range(table.shape[1])], place)
    if multi_label or not np.array_equal(row, np.arange(len(table))):
        return _by_rarest(column, row, len(table), chosen)
    strata, position = chosen.of("labels", "classes", column)
    return _counted(strata, position, np.bincount(position[position != MISSING], minlength=len(strata)))


def _from_lists(rows: Sequence[Any], chosen: _Classes) -> Labelled:
    lists = [row if _is_collection(row) else [row] for row in rows]
    column = _encode("labels", list(itertools.chain.from_iterable(lists)))
    row = owners(np.fromiter(map(len, lists), np.int64, len(lists)))
    return _by_rarest(column, row, len(rows), chosen)


def _by_rarest(column: _CodedColumn, row: Indices, rows: int, chosen: _Classes) -> Labelled:
    """Entry i of the column is a label of row `row[i]`."""
    strata, position = chosen.of("labels", "multi_label", column)
    present, classes = position != MISSING, len(strata.labels)
    row, position = each_once(row[present], position[present], classes)
    totals = np.bincount(position, minlength=classes)
    stratum = rarest(totals, row, position, rows)
    found, counts = np.unique(stratum[row] * classes + position, return_counts=True)
    pairs = LabelPairs(found // classes, found % classes, counts)
    return _counted(strata, stratum, totals, pairs)


def _counted(
    strata: Strata, stratum: Indices, label_totals: Counts, pairs: LabelPairs | None = None
) -> Labelled:
    counts = np.bincount(stratum + 1, minlength=len(strata) + 1)[1:]
    # Rows in memory are fetched one by one, so each is a block.
    kept, block_rows = counts[None], np.ones_like(counts)[None]
    digest = str(zlib.crc32(stratum.astype("<i4").data))
    population = Population(strata, counts, kept, block_rows, label_totals, records_digest=digest)
    return Labelled(population, stratum, pairs)
