"""What the order of records depends on: the strata, their counts, and how their pools are stored."""

import dataclasses
import functools

import numpy as np

from tfx_balance.arrays import Counts, Indices
from tfx_balance.strata import NO_CLASS, Strata


@dataclasses.dataclass(frozen=True)
class LabelPairs:
    """For multi-label data: `counts[i]` natural records of `strata[i]` have the label of `classes[i]`.

    A pair may be there more than once, and its counts then add up.
    """

    strata: Indices
    classes: Indices
    counts: Counts


@dataclasses.dataclass(frozen=True)
class Population:
    """One or more splits that are read as one. Each is called a span here.

    A stratum's pool is its pools in all spans, laid end to end in the order of the spans.

    Attributes:
        natural: By stratum, its records before balancing, in all spans.
        kept: Of shape (spans, strata), the rows of each stored pool.
        block_rows: Of the same shape, the rows in each of its blocks.
        label_totals: By class, the natural records that have the label.
    """

    strata: Strata
    natural: Counts
    kept: Counts
    block_rows: Counts
    label_totals: Counts

    @functools.cached_property
    def sizes(self) -> Counts:
        """By stratum, the rows of its pool."""
        return self.kept.sum(axis=0)

    @functools.cached_property
    def y(self) -> Indices:
        """By stratum, the y of its class, or `NO_CLASS`."""
        return np.array([*self.strata.y, NO_CLASS], np.int64)[self.strata.class_of]
