"""Finds each record's combination: its labels and its values of the attributes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance import labels, randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, owners
from tfx_balance.errors import BalanceError, arg
from tfx_balance.labels import Label, StoredValue
from tfx_balance.planning.classes import ANY_BIN, NO_LABELS, Census, Combination, Range, covering
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import each_once, is_0_or_1, positions_of_ones
from tfx_balance.writing.derived import Columns


@dataclasses.dataclass
class _Column:
    """The labels or attribute values of a batch. Record `owner[i]` has `distinct[index[i]]`, and owners ascend."""

    distinct: list[Any]
    keys: Keys
    owner: Indices
    index: Indices

    def summed_keys(self, records: int) -> Keys:
        sums = np.zeros(records, np.uint64)
        np.add.at(sums, self.owner, self.keys[self.index])
        return sums

    def of_records(self, records: Indices) -> list[list[Label]]:
        bounds = (np.searchsorted(self.owner, records + end).tolist() for end in (0, 1))
        return [
            [self.distinct[i] for i in self.index[low:high].tolist()]
            for low, high in zip(*bounds, strict=True)
        ]


class Labeller:
    """Counts batches into a census."""

    def __init__(self, settings: Settings) -> None:
        self.census = Census()
        self._settings, self._ignored = settings, set(settings.ignore_labels)
        # Each different value is looked at once, since a label recurs in batch after batch.
        self._label = _remembered(self._to_label)
        self._attributes = {
            name: _remembered(functools.partial(labels.attribute_in_record, name))
            for name in settings.attributes
        }

    def count(self, batch: Columns) -> tuple[Keys, Floats | None]:
        """Returns the key of each record's combination and, with bins, the value of its label."""
        label_column, numbers = self._numbers(batch) if self._settings.bins else (self._labels(batch), None)
        attribute_columns = [self._attribute(batch, name) for name in self._attributes]
        keys = label_column.summed_keys(batch.num_rows)
        labelled = keys != NO_LABELS
        for place, column in enumerate(attribute_columns):
            keys += randomness.derive(column.summed_keys(batch.num_rows), place) * labelled

        found, first, counts = np.unique(keys, return_index=True, return_counts=True)
        new = first[[key not in self.census.combinations for key in found.tolist()]]
        described = (column.of_records(new) for column in (label_column, *attribute_columns))
        for key, own, *values in zip(keys[new].tolist(), *described, strict=True):
            self.census.combinations[key] = Combination(
                tuple(own), tuple(each[0] if each else None for each in values if own)
            )
        self.census.count(found.tolist(), counts.tolist(), self._settings)
        return keys, numbers

    def _labels(self, batch: Columns) -> _Column:
        key = self._settings.label_key
        lengths, values = batch.values(key)
        if self._settings.one_hot:
            lengths, values = _positions_of_ones(key, lengths, values)
        if lengths.max() > 1 and not self._settings.multi_label:
            raise BalanceError(
                f"Feature {key!r} has {lengths.max():,} labels on one record. If it is a one-hot vector of 0s and "
                f"a single 1, pass {arg('one_hot', True)}. "
                f"If a record can have several labels, pass {arg('multi_label', True)}."
            )
        column = _column(lengths, values, self._label)
        if self._settings.multi_label:
            _, first, number = np.unique(column.keys, return_index=True, return_inverse=True)
            column.owner, once = each_once(column.owner, number[column.index], len(first))
            column.index = first[once]
        return column

    def _to_label(self, value: StoredValue) -> Label | None:
        label = labels.in_record(self._settings.label_key, value)
        if label is None or str(label) not in self._ignored:
            return label
        self.census.ignored.add(str(label))
        return None

    def _numbers(self, batch: Columns) -> tuple[_Column, Floats]:
        key = self._settings.label_key
        lengths, values = batch.values(key)
        if lengths.max() > 1 or (len(values) and pa.types.is_large_binary(values.type)):
            found = "several values on one record" if lengths.max() > 1 else "text"
            raise BalanceError(
                f"{arg('bins')} needs one number on each record, but {key!r} has {found}. Leave out {arg('bins')}."
            )
        numbers = np.full(batch.num_rows, np.nan)
        numbers[lengths == 1] = values.to_numpy(zero_copy_only=False)
        finite = np.flatnonzero(np.isfinite(numbers))
        if len(finite):
            found_range = Range(float(numbers[finite].min()), float(numbers[finite].max()))
            self.census.label_range = covering(found_range, self.census.label_range)
        any_bin = np.array([labels.key_of(ANY_BIN)], np.uint64)
        return _Column([ANY_BIN], any_bin, finite, np.zeros_like(finite)), numbers

    def _attribute(self, batch: Columns, name: str) -> _Column:
        lengths, values = batch.values(name)
        if lengths.max() > 1:
            raise BalanceError(
                f"The attribute {name!r} has {lengths.max():,} values on one record. Derive a single one upstream."
            )
        return _column(lengths, values, self._attributes[name])


def _remembered(
    convert: Callable[[StoredValue], Label | None],
) -> Callable[[StoredValue], tuple[Label | None, int]]:
    @functools.cache
    def with_key(value: StoredValue) -> tuple[Label | None, int]:
        label = convert(value)
        return label, NO_LABELS if label is None else labels.key_of(label)

    return with_key


def _column(
    lengths: Counts, values: pa.Array, convert: Callable[[StoredValue], tuple[Label | None, int]]
) -> _Column:
    """Leaves out the values that stand for nothing."""
    encoded = values.dictionary_encode()
    converted = list(map(convert, encoded.dictionary.to_numpy(zero_copy_only=False).tolist()))
    keys, index = np.array([key for _, key in converted], np.uint64), encoded.indices.to_numpy()
    real = keys[index] != NO_LABELS
    return _Column([label for label, _ in converted], keys, owners(lengths)[real], index[real])


def _positions_of_ones(key: str, lengths: Counts, values: pa.Array) -> tuple[Counts, pa.Array]:
    if len(values) and pa.types.is_large_binary(values.type):
        raise BalanceError(
            f"Feature {key!r} holds strings, so it is not one-hot. Leave out {arg('one_hot', True)}."
        )
    numbers = values.to_numpy(zero_copy_only=False)
    if len(odd := numbers[~is_0_or_1(numbers) & (numbers == numbers)]):
        raise BalanceError(
            f"Feature {key!r} is not one-hot: it holds {odd[0]:g}, not just 0 and 1. "
            f"Leave out {arg('one_hot', True)} for "
            "plain labels, or take the argmax of soft ones in Transform."
        )
    lengths, positions = positions_of_ones(lengths, numbers)
    return lengths, pa.array(positions)
