"""From `per_class` to the quota of each stratum in a balanced split."""

from typing import NamedTuple

import numpy as np

from tfx_balance import limits
from tfx_balance.arrays import Counts
from tfx_balance.errors import BalanceError
from tfx_balance.planning import splits
from tfx_balance.planning.settings import PerClass
from tfx_balance.strata import Strata, StratumName, listed


class Quotas(NamedTuple):
    """By stratum: the records in its pool, and those in `Split-<name>/`, with repeats."""

    kept: Counts
    written: Counts


def resolve_quotas(
    per_class: PerClass, strata: Strata, natural: Counts, natural_bytes: Counts, split: str
) -> Quotas:
    """A stratum that the split lacks gets nothing."""
    present = natural > 0
    if (
        len(found := {strata.class_of[i] for i in np.flatnonzero(present)}) < 2
        and strata.task != "multi_label"
    ):
        what = (
            f"a single class, {listed([strata.labels[c] for c in found])}" if found else "no labelled record"
        )
        raise BalanceError(
            f"Split '{split}' has {what}, so there is nothing to balance. Take it out of balance_splits, "
            "or cut stratified splits, with split_ratios and without time_key."
        )
    if per_class is None or (per_class == "auto" and strata.task == "multi_label"):
        return Quotas(natural, natural)
    if per_class == "auto":
        return Quotas(natural, present * _most_that_fits(natural[present], natural_bytes[present]))
    if isinstance(per_class, dict):
        written = _by_name(per_class, strata, natural, split)
    else:
        written = present * (
            per_class if isinstance(per_class, int) else _named(per_class, natural[present], split)
        )
    return Quotas(np.minimum(natural, written), written)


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
            f"per_class='{per_class}' would grow split '{split}' from {before:,} to {after:,} records "
            f"({after / before:,.0f} times). Use per_class='auto' for as many as fit, None to keep every record "
            f"once and balance only the batches, 'median' for {named['median']:,} of each class, 'min' for "
            f"{named['min']:,}, or per_class={each} if you do want this size."
        )
    return each


def _by_name(totals: dict[StratumName, int], strata: Strata, natural: Counts, split: str) -> Counts:
    """The total of a whole class is shared equally among those of its strata that have records."""
    quotas, lacking = natural.copy(), []
    for (name, total), members in zip(totals.items(), strata.named("per_class", totals), strict=True):
        if total and not natural[members].any():
            lacking.append(name)
        elif len(members) == 1:
            quotas[members] = total
        else:
            quotas[members] = splits.apportion(
                np.array([total]), natural[members][None] > 0, np.zeros(1, np.uint64)
            )[0]
    if lacking:
        raise BalanceError(
            f"per_class asks for records of {listed(lacking)}, but split '{split}' has none. "
            "Leave the class out of per_class, or cut stratified splits with split_ratios."
        )
    if not quotas.any():
        raise BalanceError(f"per_class drops every class of split '{split}'. Keep at least one.")
    return quotas
