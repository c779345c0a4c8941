"""The plan: every count of the output, decided before any record is written."""

import dataclasses

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Counts, Floats
from tfx_balance.errors import BalanceError
from tfx_balance.planning.quotas import resolve_quotas
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import Strata

# Arrays by stratum have one more entry, for the records that have no label. These index it, and all the others.
UNLABELLED = -1
LABELLED = slice(None, -1)


@dataclasses.dataclass
class Plan:
    """Attributes:
    balanced: By split, whether `per_class` applies to it.
    natural: By split and stratum, the records before balancing.
    available: By split and stratum, those of them that `keep` leaves.
    kept: By split and stratum, the records in the pool. Unlabelled records have none.
    written: By split and stratum, the records in `Split-<name>/`, with repeats.
    record_bytes: By stratum, about the mean length of a record. It does not depend on the serialisation.
    label_totals: By split and class, the records that have the label, before balancing.
    natural_weight, label_weights: With `weight_key`, the sums of the weights in `natural` and `label_totals`.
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
        lacking = (
            "different times"
            if settings.time_key
            else "groups"
            if settings.group_key
            else "different records"
        )
        where = "" if settings.time_key else " in each stratum"
        raise BalanceError(
            f"Split {labels.listed(empty)} would be empty: the input has too few {lacking}{where} to be cut "
            f"this way ({natural.sum():,} records in {len(strata):,} strata). Use fewer splits, folds or strata."
            + (
                " If equal records are separate observations, pass separate_duplicates=True."
                * ("records" in lacking)
            )
        )
    balanced = [name in settings.balance_splits for name in splits]
    kept, written = natural.copy(), natural.copy()
    kept[:, UNLABELLED] = 0
    for split in np.flatnonzero(balanced):
        kept[split, LABELLED], written[split, LABELLED] = resolve_quotas(
            settings.per_class,
            strata,
            natural[split, LABELLED],
            natural_bytes[split, LABELLED],
            splits[split],
        )
        written[split, UNLABELLED] = 0
    record_bytes = natural_bytes.sum(axis=0) // np.maximum(natural.sum(axis=0), 1) + 1
    return Plan(
        settings.seed, strata, splits, balanced, natural, natural, kept, written, record_bytes, label_totals
    )
