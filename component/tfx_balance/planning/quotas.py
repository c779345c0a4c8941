"""From `per_class` to the quota of each class in a balanced split."""

from collections.abc import Sequence

import numpy as np

from tfx_balance import labels, limits
from tfx_balance.arrays import Array
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.planning.settings import PerClass


def resolve_quotas(per_class: PerClass, natural: Array, class_labels: Sequence[Label], split: str) -> Array:
    """How many records of each class the split gets, with repeats. A class that it lacks gets none."""
    present = natural > 0
    if present.sum() < 2:
        found = [class_labels[i] for i in np.flatnonzero(present)]
        what = f"a single class, {labels.listed(found)}" if found else "no labelled record"
        raise BalanceError(
            f"Split '{split}' has {what}, so there is nothing to balance. Take it out of balance_splits, "
            "or cut stratified splits with split_ratios."
        )
    if per_class is None:
        return natural
    if isinstance(per_class, dict):
        return _by_label(per_class, natural, class_labels, split)
    if isinstance(per_class, int):
        return present * per_class
    named = {"max": natural.max(), "min": natural[present].min(), "median": np.median(natural[present])}
    each, before = int(named[per_class.replace("auto", "max")]), int(natural.sum())
    after = each * int(present.sum())
    if after > limits.MAX_GROWTH * before and after > limits.GROWTH_FROM_RECORDS:
        raise BalanceError(
            f"per_class='{per_class}' would grow split '{split}' from {before:,} to {after:,} records "
            f"({after / before:,.0f} times). Use per_class=None to keep every record once and balance only "
            f"the batches, 'median' for {int(named['median']):,} of each class, 'min' for "
            f"{int(named['min']):,}, or per_class={each} if you do want this size."
        )
    return present * each


def _by_label(totals: dict[Label, int], natural: Array, class_labels: Sequence[Label], split: str) -> Array:
    quotas = natural.copy()
    quotas[labels.positions("per_class", totals, class_labels)] = list(totals.values())
    if lacking := [class_labels[i] for i in np.flatnonzero((quotas > 0) & (natural == 0))]:
        raise BalanceError(
            f"per_class asks for records of {labels.listed(lacking)}, but split '{split}' has none. "
            "Leave the class out of per_class, or cut stratified splits with split_ratios."
        )
    if not quotas.any():
        raise BalanceError(f"per_class drops every class of split '{split}'. Keep at least one.")
    return quotas
