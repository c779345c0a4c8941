"""A reader's groups as batches of NumPy arrays, in which lists are padded."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_balance import labels
from tfx_balance.arrays import Array, Counts, groups, ranges, starts
from tfx_balance.artifact.features import Feature
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.reading.columns import RECORD
from tfx_balance.reading.decoded_records import BatchedLists
from tfx_balance.reading.reader import BatchGroup
from tfx_balance.records import decoding
from tfx_balance.records.lists import Lists
from tfx_balance.records.slices import as_objects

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
        self.pad_to = {
            name: whole_number(f"pad_to[{name!r}]", width, 1) for name, width in (pad_to or {}).items()
        }
        if unknown := [name for name in self.pad_to if name not in padded]:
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

    def batches(self, group: BatchGroup) -> list[Batch]:
        steps, size = group.y.shape[:2]
        # By name, an array for each step.
        by_name: dict[str, Any] = {}
        for name, column in group.columns.items():
            if name is RECORD:
                by_name |= self._feature_lists(column, size)
            else:
                by_name[name] = column.reshape(steps, size, *column.shape[1:])
        for lists in group.lists:
            by_name |= self._lists(lists)
        features = (dict(zip(by_name, values, strict=True)) for values in zip(*by_name.values(), strict=True))
        return list(zip(features, group.y, *([] if group.weights is None else [group.weights]), strict=True))

    def _lists(self, batched: BatchedLists) -> dict[str, list[Array]]:
        """All that have one width are padded together, whichever step and feature they are of."""
        names, size = list(map(str, batched.names)), batched.counts.shape[2]
        fixed = np.array([self.pad_to.get(name) or self._features[name].length or 0 for name in names])
        most = np.array([self._features[name].most or 0 for name in names])
        widths = np.where(fixed, fixed, _few_widths(batched.counts.max(axis=2), most)).ravel()
        counts = batched.counts.reshape(-1, size)
        first, kept = starts(counts.ravel()).reshape(counts.shape), np.minimum(counts, widths[:, None])
        values = batched.values if isinstance(batched.values, np.ndarray) else as_objects(batched.values)
        padded: dict[int, Array] = {}
        for width, alike in groups(widths):
            lists = Lists.gather(values, first[alike].ravel(), kept[alike].ravel())
            rows = _padded(lists, width, names[alike[0] % len(names)])
            padded.update(zip(alike.tolist(), rows.reshape(-1, size, width), strict=True))
        in_order, by_name = [padded[i] for i in range(len(padded))], {}
        for i, name in enumerate(names):
            by_name[name] = in_order[i :: len(names)]
            if self._lengths:
                by_name[LENGTH.format(name)] = list(kept[i :: len(names)])
        return by_name

    def _feature_lists(self, records: Array, size: int) -> dict[str, list[Array]]:
        """A record that is drawn many times is decoded once, since it may be far longer than what `pad_to` keeps."""
        number = {record: i for i, record in enumerate(dict.fromkeys(records))}
        drawn = np.array([number[record] for record in records]).reshape(-1, size)
        decoded = decoding.decode_values(pa.array(list(number), pa.large_binary()), "The artifact")
        by_name = collections.defaultdict(list)
        for name, value_type in self._sequences.items():
            all_steps, lists = decoding.steps_of(decoded, name, value_type)
            first_step, first_value = starts(all_steps)[drawn], starts(lists.counts)
            for steps, first in zip(all_steps[drawn], first_step, strict=True):
                width = self.pad_to.get(name) or int(_few_widths(steps.max(), 0))
                lengths = np.minimum(steps, width)
                kept = ranges(first, lengths)
                step_lengths = _padded(Lists(lists.counts[kept], lengths), width, name)
                values = Lists.gather(lists.values, first_value[kept], lists.counts[kept]).values
                rows = _padded(Lists(values, step_lengths.ravel()), max(step_lengths.max(), 1), name)
                by_name[name].append(rows.reshape(size, width, -1))
                if self._lengths:
                    by_name[LENGTH.format(name)].append(lengths)
                    by_name[STEP_LENGTH.format(name)].append(step_lengths)
        return by_name


def _few_widths(longest: Counts, most: Counts | int) -> Counts:
    """The next power of two, or the `most` in the data if that is less and not 0. JAX compiles anew for each width."""
    longest = np.maximum(longest, 1)
    power = 1 << np.frexp(longest - 1)[1].astype(np.int64)
    return np.where((longest <= most) & (most < power), most, power)


def _padded(lists: Lists, width: int, name: str) -> Array:
    try:
        return lists.padded(width)
    except MemoryError:
        raise BalanceError(
            f"There is no memory to pad {len(lists.counts):,} lists of {name!r} to {width:,} values each. "
            f"Pass pad_to={{{name!r}: ...}} with a smaller width, which cuts longer lists, or make the batches smaller."
        ) from None
