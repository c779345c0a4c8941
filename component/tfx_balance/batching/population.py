"""What the order of records depends on: the strata, their counts, and how their pools are stored."""

import dataclasses
import functools
import hashlib

import numpy as np

from tfx_balance.arrays import Counts, Floats, Indices, Mask, starts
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
        natural: By stratum, the real records that it stands for in all spans: their number before balancing
            or, with `weight_key`, the sum of their weights.
        kept: Of shape (spans, strata), the rows of each stored pool.
        block_rows: Of the same shape, the rows in each of its blocks.
        label_totals: By class, the real records that have its label, counted as in `natural`.
        span_natural, kept_weight: Of shape (spans, strata), each span's part of `natural`, and the sum of the
            weights in its pool, where a record without one weighs 1. By default, both are `kept`.
        records_digest: Tells these records from others that have the same counts.
    """

    strata: Strata
    natural: Counts | Floats
    kept: Counts
    block_rows: Counts
    label_totals: Counts | Floats
    span_natural: Floats | None = None
    kept_weight: Floats | None = None
    records_digest: str = ""

    @functools.cached_property
    def sizes(self) -> Counts:
        """By stratum, the rows of its pool."""
        return self.kept.sum(axis=0)

    @functools.cached_property
    def y(self) -> Indices:
        """By stratum, the y of its class, or `NO_CLASS`."""
        return np.array([*self.strata.y, NO_CLASS], np.int64)[self.strata.class_of]

    def label_shares(self) -> Floats:
        """By class, the share of all natural records that have its label."""
        return self.label_totals / self.natural.sum()

    @functools.cached_property
    def digest(self) -> str:
        """Of the records, and of all the numbers that their order depends on."""
        counts = (self.kept, self.block_rows, self.natural)
        numbers = b"".join(each.astype("<f8").tobytes() for each in counts)
        return hashlib.sha256(numbers + self.records_digest.encode()).hexdigest()


class RowWeights:
    """How many real records each row of some strata's pools stands for, for each unit of its own weight.

    Each span's rows make up for that span's own sampling, and a stratum's rows together for its natural total. If
    a span kept only records of weight 0, they stand for the others alike, as in `Plan.sample_weights`.
    """

    def __init__(self, population: Population, strata: Indices) -> None:
        kept = population.kept[:, strata]
        natural, weight = (
            kept if each is None else each[:, strata]
            for each in (population.span_natural, population.kept_weight)
        )
        self._weightless = (weight == 0).T.ravel()
        weight = np.where(weight == 0, kept, weight)
        # A span that kept nothing of a stratum is stood for by the other spans.
        represented = natural * (weight > 0)
        factors = divided(represented, weight) * divided(population.natural[strata], represented.sum(axis=0))
        self._factors, self._first_row = factors.T.ravel(), starts(kept.T.ravel())

    def __call__(self, rows: Indices) -> Floats:
        """Rows count over the strata's pools, laid end to end."""
        return self._factors[self._pool_of(rows)]

    def weightless(self, rows: Indices) -> Mask:
        """Whether each row is of a pool that weighs 0, so that its own weight counts as 1."""
        return self._weightless[self._pool_of(rows)]

    def _pool_of(self, rows: Indices) -> Indices:
        return np.searchsorted(self._first_row, rows, side="right") - 1


def divided(dividend: Floats, divisor: Floats) -> Floats:
    """The quotient, or 0 where the divisor is 0."""
    return dividend / np.where(divisor > 0, divisor, np.inf)
