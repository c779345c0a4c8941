"""The plan: every count of the output, decided before anything is written.

The records of one class in one *stratum* are numbered in input order. A seeded permutation of those numbers
gives each record a rank, and the rank decides the rest: the split, whether the record is kept, and its row
in the pool. A stratum is an output split where that is known beforehand, and otherwise the whole input.
"""

import dataclasses

import numpy as np

from tfx_balance import labels, randomness
from tfx_balance.arrays import Array, take_numbers
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.planning import splits
from tfx_balance.planning.census import Census
from tfx_balance.planning.classes import resolve_classes
from tfx_balance.planning.groups import assign_groups
from tfx_balance.planning.quotas import resolve_quotas
from tfx_balance.planning.settings import Settings


@dataclasses.dataclass
class Plan:
    """Arrays by class have one more entry, the last, for unlabelled records.

    Attributes:
        natural: By split and class, the records before balancing.
        written: By split and class, the records in `Split-<name>/`, with repeats.
        record_bytes: By class, the mean length of a record.
        cut_by_rank: Whether the input is one stratum, cut into splits by rank.
        first_rank: By class, the rank at which the first split begins. Folds differ only in this.
    """

    seed: int
    labels: list[Label]
    y: list[int]
    splits: list[str]
    natural: Array
    written: Array
    record_bytes: Array
    cut_by_rank: bool
    first_rank: Array

    def __post_init__(self) -> None:
        self.kept = np.minimum(self.natural, self.written)
        self._ends = np.cumsum(self.natural, axis=0)

    def place(self, stratum: Array, position: Array, number: Array) -> tuple[Array, Array]:
        """Returns the split of each record, and its rank among the records of its class there."""
        size = self._ends[-1, position] if self.cut_by_rank else self.natural[stratum, position]
        rank = randomness.permute(number, size, randomness.seed_key(self.seed, 0, stratum, position))
        if not self.cut_by_rank:
            return stratum, rank
        rank = (rank - self.first_rank[position]) % size
        split = np.zeros_like(rank)
        for ends in self._ends[:-1]:
            split += rank >= ends[position]
        return split, rank - self._ends[split, position] + self.natural[split, position]


@dataclasses.dataclass
class Numbering:
    """For each cell of one or more files: its stratum, its class, its records and the first one's number."""

    stratum: Array
    position: Array
    counts: Array
    first: Array


def make_plan(census: Census, settings: Settings) -> tuple[Plan, list[Numbering]]:
    """Returns the plan, and the numbering of each input file."""
    class_labels, y = resolve_classes(census.records_by_label(), settings)
    position_of: dict[Label | None, int] = {label: i for i, label in enumerate([*class_labels, None])}
    position = np.array([position_of[label] for label, _ in census.cells])[census.cell]
    width = len(position_of)

    names = settings.new_splits or census.input_splits
    cut_by_rank = bool(settings.new_splits) and settings.group_key is None
    if cut_by_rank:
        stratum = np.zeros_like(position)
    elif settings.group_key:
        stratum = _split_by_group(census, position, settings)
    else:
        stratum = census.split_of_file[census.file]
    natural = np.zeros((len(names), width), np.int64)
    first = take_numbers(natural.reshape(-1), stratum * width + position, census.counts)

    totals, first_rank = natural.sum(axis=0), np.zeros(width, np.int64)
    if cut_by_rank and settings.fold:
        held_out, first_rank = splits.cut_fold(totals, *settings.fold)
        natural = np.stack([totals - held_out, held_out])
    elif cut_by_rank:
        natural = splits.cut_by_ratios(totals, list(settings.split_ratios.values()))
    if empty := [name for name, counts in zip(names, natural, strict=True) if not counts.any()]:
        raise BalanceError(
            f"Split {labels.listed(empty)} would be empty: the input has too few records in a class, or too "
            f"few groups, to be cut this way ({totals.sum():,} records in all). Use fewer splits or folds."
        )

    written = natural.copy()
    for name in settings.balance_splits:
        s = names.index(name)
        written[s] = [*resolve_quotas(settings.per_class, natural[s, :-1], class_labels, name), 0]

    record_bytes = np.bincount(position, census.bytes, width).astype(np.int64) // np.maximum(totals, 1) + 1
    plan = Plan(
        settings.seed, class_labels, y, names, natural, written, record_bytes, cut_by_rank, first_rank
    )
    edges = np.searchsorted(census.file, np.arange(1, len(census.split_of_file)))
    columns = (np.split(column, edges) for column in (stratum, position, census.counts, first))
    return plan, [Numbering(*entries) for entries in zip(*columns, strict=True)]


def _split_by_group(census: Census, position: Array, settings: Settings) -> Array:
    hashes = np.array([group for _, group in census.cells], np.uint64)
    group = np.unique(hashes, return_inverse=True)[1][census.cell]
    weights = np.array(
        [1] * settings.fold[1] if settings.fold else list(settings.split_ratios.values()), float
    )
    key = randomness.seed_key(settings.seed, 1)
    part = assign_groups(group, position, census.counts, weights / weights.sum(), key)[group]
    return (part == settings.fold[0]).astype(np.int64) if settings.fold else part
