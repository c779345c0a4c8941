"""The plan: every count of the output, decided before any record is written."""

import dataclasses
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from tfx_balance import labels, limits
from tfx_balance.arrays import Array, Counts, Floats, Indices
from tfx_balance.errors import BalanceError, arg
from tfx_balance.labels import StratumName, listed
from tfx_balance.planning.settings import PerClass, Settings
from tfx_balance.planning.splits import apportion
from tfx_balance.strata import Strata

# Arrays by stratum have one more entry, for the records that have no label. These index it, and all the others.
UNLABELLED = -1
LABELLED = slice(None, -1)

_PER_CLASS = arg("per_class")


@dataclasses.dataclass
class Plan:
    """The counts, by split and stratum unless it says otherwise.

    Attributes:
        balanced: By split, whether `per_class` applies to it.
        natural: The records before balancing.
        available: Those of them that `keep` leaves, which are those of lowest rank.
        kept: The records in the pool. Unlabelled records have none.
        written: The records in `Split-<name>/`, with repeats.
        record_bytes: By stratum, about the mean length of a record. It does not depend on the serialisation.
        label_totals: By split and class, the records that have the label, before balancing.
        natural_weight, label_weights: With `weight_key`, the sums of the weights in `natural` and `label_totals`.
        squared_weight: With `weight_key`, the sums of the squares of the weights in `natural`.
    """

    seed: int
    strata: Strata
    splits: list[str]
    balanced: list[bool]
    natural: Counts
    available: Counts
    kept: Counts
    written: Counts
    record_bytes: Counts
    label_totals: Counts
    natural_weight: Floats | None = None
    label_weights: Floats | None = None
    squared_weight: Floats | None = None

    def copies(self, pool: Indices, rank: Counts) -> Counts:
        """How often the record of each rank is written. Pools are numbered split by split."""
        available, written = self.available.ravel()[pool], self.written.ravel()[pool]
        each, left_over = np.divmod(written, np.maximum(available, 1))
        return np.asarray((each + (rank < left_over)) * (rank < available))

    def sample_weights(self, pool: Indices, weight: Array, written_weight: Floats) -> Floats:
        """Scales the weights of written records, so that those of a pool add up to its natural total.

        Args:
            written_weight: By split and stratum, the sum of the weights in `written`.
        """
        natural = (self.natural if self.natural_weight is None else self.natural_weight).ravel()[pool]
        total = written_weight.ravel()[pool]
        # If only records of weight 0 were sampled, they stand for the others alike.
        share = np.where(total > 0, weight / np.where(total > 0, total, 1), 1 / self.written.ravel()[pool])
        return np.asarray(natural * share, np.float32)


def make_plan(
    settings: Settings,
    strata: Strata,
    splits: list[str],
    natural: Counts,
    natural_bytes: Counts,
    label_totals: Counts,
) -> Plan:
    """`natural` and `natural_bytes` are by split and stratum."""
    if empty := [name for name, counts in zip(splits, natural, strict=True) if not counts.any()]:
        raise _empty_splits(empty, settings, f"{natural.sum():,} records in {len(strata):,} strata")
    balanced = [name in settings.balance_splits for name in splits]
    available = np.array(
        [
            _thinned((settings.keep or {}).get(name, {}), strata, counts)
            for name, counts in zip(splits, natural, strict=True)
        ]
    )
    available_bytes = natural_bytes * (available / np.maximum(natural, 1))
    kept, written = available.copy(), available.copy()
    kept[:, UNLABELLED] = 0
    for split in np.flatnonzero(balanced):
        counts, sizes = available[split, LABELLED], available_bytes[split, LABELLED]
        written[split] = np.append(_quotas(settings.per_class, strata, counts, sizes, splits[split]), 0)
        # "auto" may write fewer records than a pool has, but never drops one from it.
        if settings.per_class != "auto":
            kept[split] = np.minimum(kept[split], written[split])
    record_bytes = natural_bytes.sum(axis=0) // np.maximum(natural.sum(axis=0), 1) + 1
    return Plan(
        settings.seed, strata, splits, balanced, natural, available, kept, written, record_bytes, label_totals
    )


def _empty_splits(names: list[str], settings: Settings, found: str) -> BalanceError:
    fault = f"Split {labels.listed(names)} would be empty"
    if settings.split_times:
        return BalanceError(
            f"{fault}: no record that may go there has a time in its range. Check {arg('split_times')}. "
            f"With {arg('previous')}, a record that was in an earlier split cannot go there."
        )
    way_out = f"to be cut this way ({found}). Use fewer splits, folds or strata."
    if settings.time_key:
        return BalanceError(
            f"{fault}: either the latest records are missing, and {arg('previous')} holds all others in earlier "
            f"splits, or the input has too few different times {way_out}"
        )
    if settings.group_key:
        return BalanceError(f"{fault}: the input has too few groups in each stratum {way_out}")
    return BalanceError(
        f"{fault}: the input has too few different records in each stratum {way_out} Records that differ only in "
        "their label, id or weight, or beyond the precision of float32, count as equal, and a table's index is no "
        f"feature until reset_index() makes it one. If equal records are separate observations, pass "
        f"{arg('separate_duplicates', True)}."
    )


def _thinned(shares: Mapping[StratumName, Fraction], strata: Strata, natural: Counts) -> Counts:
    """Each stratum of a class keeps the class's share, to the nearest record, and at least one."""
    left = natural.copy()
    for share, members in zip(shares.values(), strata.named(arg("keep"), shares), strict=True):
        left[members] = [
            min(count, max(int(count * share + Fraction(1, 2)), 1)) for count in natural[members].tolist()
        ]
    return left


def _quotas(
    per_class: PerClass, strata: Strata, natural: Counts, natural_bytes: Floats, split: str
) -> Counts:
    """By stratum, the records in a balanced split. A stratum that the split lacks gets nothing."""
    present = natural > 0
    if (
        len(found := {strata.class_of[i] for i in np.flatnonzero(present)}) < 2
        and strata.task != "multi_label"
    ):
        what = (
            f"a single class, {listed([strata.labels[c] for c in found])}" if found else "no labelled record"
        )
        raise BalanceError(
            f"Split '{split}' has {what}, so there is nothing to balance. Take it out of {arg('balance_splits')}, "
            f"or cut stratified splits, with {arg('split_ratios')} and without {arg('time_key')}."
        )
    if per_class is None or (per_class == "auto" and strata.task == "multi_label"):
        return natural
    if per_class == "auto":
        return present * _most_that_fits(natural[present], natural_bytes[present])
    if isinstance(per_class, dict):
        return _by_name(per_class, strata, natural, split)
    return present * (per_class if isinstance(per_class, int) else _named(per_class, natural[present], split))


def _most_that_fits(natural: Counts, natural_bytes: Counts) -> int:
    """The count of the largest stratum, or the largest below it that keeps the split's growth in bounds."""
    one_of_each = float((natural_bytes / natural).sum())
    in_proportion = limits.MAX_GROWTH * min(natural.mean(), natural_bytes.sum() / one_of_each)
    small = min(limits.GROWTH_FROM_RECORDS / len(natural), limits.GROWTH_FROM_BYTES / one_of_each)
    return int(min(natural.max(), max(in_proportion, small) + 1e-6))


def _named(per_class: str, natural: Counts, split: str) -> int:
    named = {"max": int(natural.max()), "min": int(natural.min()), "median": int(np.median(natural))}
    each, before = named[per_class], int(natural.sum())
    after = each * len(natural)
    if after > limits.MAX_GROWTH * before and after > limits.GROWTH_FROM_RECORDS:
        raise BalanceError(
            f"{arg('per_class', per_class)} would grow split '{split}' from {before:,} to {after:,} records "
            f"({after / before:,.0f} times). Use {arg('per_class', 'auto')} for as many as fit, "
            f"{arg('per_class', None)} to keep every record once and balance only the batches, 'median' for "
            f"{named['median']:,} of each class, 'min' for {named['min']:,}, or {arg('per_class', each)} if you do "
            "want this size."
        )
    return each


def _by_name(totals: dict[StratumName, int], strata: Strata, natural: Counts, split: str) -> Counts:
    """The total of a whole class is shared equally among those of its strata that have records."""
    quotas, lacking = natural.copy(), []
    for (name, total), members in zip(totals.items(), strata.named(_PER_CLASS, totals), strict=True):
        if total and not natural[members].any():
            lacking.append(name)
        elif len(members) == 1:
            quotas[members] = total
        else:
            quotas[members] = apportion(
                np.array([total]), natural[members][None] > 0, np.zeros(1, np.uint64)
            )[0]
    if lacking:
        raise BalanceError(
            f"{_PER_CLASS} asks for records of {listed(lacking)}, but split '{split}' has none. "
            f"Leave the class out of {_PER_CLASS}, or cut stratified splits with {arg('split_ratios')}."
        )
    if not quotas.any():
        raise BalanceError(f"{_PER_CLASS} drops every class of split '{split}'. Keep at least one.")
    return quotas
