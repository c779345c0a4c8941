"""The y of numeric and multi-label targets, which comes from the record and not from its stratum."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.arrays import Array, owners
from tfx_balance.artifact.features import Feature
from tfx_balance.artifact.manifest import Target
from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_OUTPUTS
from tfx_balance.records.lists import Lists
from tfx_balance.strata import Strata


class Targets:
    """Turns the label feature into what the reader holds, and that into y.

    Attributes:
        stored_type: The type of the label feature.
        held: What the reader holds: a bin's number, or the list of the y of a record's labels.
        shape: Of one record's y, which is float32.
    """

    def __init__(self, strata: Strata, target: Target) -> None:
        self.key, self.stored_type, self._one_hot = strata.label_key, target.type, target.one_hot
        self.shape: tuple[int, ...] = ()
        self.held = Feature("dense", "float32")
        if strata.task == "multi_label":
            self.shape, self.held = (max(strata.y) + 1,), Feature("list", "int64", most=len(strata.y))
            if self.shape[0] > MAX_OUTPUTS:
                raise BalanceError(
                    f"The largest y is {max(strata.y):,}, and a multi-hot y stops at {MAX_OUTPUTS:,} outputs. "
                    "Give ClassBalancer classes=[...], so that y counts from 0."
                )
            self._y = np.array(strata.y, np.int64)
            if target.type == "string":
                self._labels = pa.array([*map(labels.to_bytes, strata.labels)], pa.large_binary())
            else:
                # `classes` may name a label that no integer spells, and that no record therefore has.
                spelt = (labels.WHOLE_NUMBER.fullmatch(str(label)) for label in strata.labels)
                self._labels = pa.array([match and int(match[0]) for match in spelt], pa.int64())

    def hold(self, label: Lists) -> Lists:
        if not self.shape:
            return Lists(label.values.astype(np.float32), label.counts)
        if self._one_hot:
            counts, positions = labels.positions_of_ones(label.counts, label.values)
            label = Lists(positions, counts)
        values = label.values if self.stored_type == "string" else label.values.astype(np.int64)
        found = (
            pc.index_in(pa.array(values, self._labels.type), value_set=self._labels).fill_null(-1).to_numpy()
        )
        return label.keep(found >= 0, self._y[found])

    def multi_hot(self, held: Lists) -> Array:
        y = np.zeros((len(held.counts), *self.shape), np.float32)
        y[owners(held.counts), held.values] = 1
        return y
