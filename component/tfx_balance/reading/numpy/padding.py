"""A reader's groups as batches of NumPy arrays, in which lists are padded."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array, Counts, owners, ranges
from tfx_balance.artifact.features import Feature
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.reading.columns import RECORD
from tfx_balance.reading.reader import Group
from tfx_balance.records.decoder import SequenceDecoder
from tfx_balance.records.lists import Lists

Batch = tuple[Any, ...]

LENGTH = "{}_length"
STEP_LENGTH = "{}_step_length"


class Padding:
    """Makes batches of these features: dense ones, lists, and feature lists of SequenceExamples."""

    def __init__(
        self, features: Mapping[str, Feature], pad_to: Mapping[str, int] | None, lengths: bool
    ) -> None:
        self._features, self._lengths = features, lengths
        padded = [name for name, feature in features.items() if feature.form != "dense"]
        if not isinstance(pad_to, Mapping | None):
            raise BalanceError(f"pad_to must be a dict of feature name to width, not {pad_to!r}.")
        self._pad_to = {
            name: whole_number(f"pad_to[{name!r}]", width, 1) for name, width in (pad_to or {}).items()
        }
        if unknown := [name for name in self._pad_to if name not in padded]:
            raise BalanceError(
                f"pad_to names {labels.listed(unknown)}, but the features of varying length are {padded}."
            )
        added = (form.format(name) for name in padded for form in (LENGTH, STEP_LENGTH))
        if lengths and (taken := [name for name in added if name in features]):
            raise BalanceError(
                f"{labels.listed(taken)} is a feature, and also the name for the lengths of another. "
                "Leave it out of feature_spec, or pass lengths=False."
            )
        self._sequences = {name: f.type for name, f in features.items() if f.in_sequence}

    def batches(self, group: Group) -> list[Batch]:
        steps, size = group.y.shape[:2]
        by_name: dict[str, Any] = {}
        for name, column in group.columns.items():
            if isinstance(column, Lists):
                padded = [self._list(str(name), part) for part in _split(column, size)]
                by_name[str(name)], lengths = zip(*padded, strict=True)
                by_name |= {LENGTH.format(name): lengths} if self._lengths else {}
            elif name is RECORD:
                each = [self._feature_lists(records) for records in column.reshape(steps, size).tolist()]
                by_name |= {key: [batch[key] for batch in each] for key in each[0]}
            else:
                by_name[name] = column.reshape(steps, size, *column.shape[1:])
        features = (dict(zip(by_name, values, strict=True)) for values in zip(*by_name.values(), strict=True))
        return list(zip(features, group.y, *([] if group.weights is None else [group.weights]), strict=True))

    def _list(self, name: str, lists: Lists) -> tuple[Array, Counts]:
        feature = self._features[name]
        width = self._pad_to.get(name) or feature.length or _few_widths(lists.counts, feature.most)
        if lists.counts.max() > width:
            lists = lists.keep(ranges(0, lists.counts) < width, lists.values)
        return lists.padded(width), lists.counts

    def _feature_lists(self, records: list[bytes]) -> dict[str, Array]:
        batch = {}
        for name, (steps, lists) in SequenceDecoder(self._sequences).decode(records).items():
            width = self._pad_to.get(name) or _few_widths(steps, None)
            nth = ranges(0, steps)
            kept = nth < width
            lists = Lists(lists.values[np.repeat(kept, lists.counts)], lists.counts[kept])
            step_lengths = np.zeros((len(records), width), np.int64)
            step_lengths[owners(steps)[kept], nth[kept]] = lists.counts
            padded = Lists(lists.values, step_lengths.ravel()).padded(max(step_lengths.max(), 1))
            batch[name] = padded.reshape(len(records), width, -1)
            if self._lengths:
                batch |= {
                    LENGTH.format(name): np.minimum(steps, width),
                    STEP_LENGTH.format(name): step_lengths,
                }
        return batch


def _few_widths(counts: Counts, most: int | None) -> int:
    """The next power of two, or the longest length in the data if that is less. JAX compiles anew for each width."""
    longest = max(int(counts.max()), 1)
    width = 1 << (longest - 1).bit_length()
    return max(min(width, most or width), longest)


def _split(lists: Lists, size: int) -> Iterator[Lists]:
    counts = lists.counts.reshape(-1, size)
    edges = itertools.pairwise([0, *counts.sum(axis=1).cumsum().tolist()])
    return (Lists(lists.values[first:end], each) for (first, end), each in zip(edges, counts, strict=True))
