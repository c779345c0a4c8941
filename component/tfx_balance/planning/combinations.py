"""From the combinations that the first pass found to the strata."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfx_balance import frozen, labels, limits, randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, owners, starts
from tfx_balance.errors import BalanceError, arg
from tfx_balance.frozen import Purpose
from tfx_balance.labels import AttributeValue, Label
from tfx_balance.planning import classes
from tfx_balance.planning.classes import NO_LABELS, Census, Combination, too_many_strata
from tfx_balance.planning.settings import Settings
from tfx_balance.strata import Strata, Task, rarest

if TYPE_CHECKING:
    from scipy import sparse


@dataclasses.dataclass
class Combinations:
    """The combinations, numbered. Splits are stratified by combination, and pools by stratum.

    With `multi_label` a combination is a set of labels, and several make a stratum. Otherwise combination i is
    stratum i, and one more combination, the last, holds the unlabelled records.

    Attributes:
        found: The keys under which the first pass counted, in ascending order.
        number: By found key and bin, the combination's number. Without bins it has one column.
        keys: By combination, a random key that depends on the seed and on what it is, and on no other combination.
        stratum: By combination, its stratum, or `len(strata)` for the unlabelled records.
        label_type: The type of the label feature.
        label_sets: With `multi_label`, by combination and class, 1 where the combination has that label.
    """

    strata: Strata
    found: Keys
    number: Indices
    keys: Keys
    stratum: Indices
    label_type: str
    label_sets: "sparse.csr_matrix | None" = None

    def __len__(self) -> int:
        return len(self.keys)

    def numbers(self, keys: Keys, values: Floats | None) -> Indices:
        """Each record's combination, from the key that the first pass gave it and, with bins, its label's value."""
        bins = 0 if values is None else classes.bin_of(values, self.strata.edges, self.label_type)
        return self.number[np.searchsorted(self.found, keys), bins]

    @functools.cached_property
    def class_keys(self) -> Keys:
        return np.array([labels.key_of(label) for label in self.strata.labels], np.uint64)

    def by_stratum(self, by_combination: Counts) -> Counts:
        """Sums counts by split and combination. The last column is the unlabelled records."""
        sums = np.zeros((len(by_combination), len(self.strata) + 1), by_combination.dtype)
        np.add.at(sums.T, self.stratum, by_combination.T)
        return sums

    def label_totals(self, natural: Counts) -> Counts:
        """From the records by split and combination, those by split and class."""
        if self.label_sets is not None:
            return np.asarray(natural @ self.label_sets)
        totals = np.zeros((len(natural), len(self.strata.labels)), natural.dtype)
        np.add.at(totals.T, self.strata.class_of, natural[:, :-1].T)
        return totals


def number_combinations(
    census: Census,
    settings: Settings,
    label_type: str,
    label_lengths: tuple[int, int],
    earlier: Strata | None,
) -> Combinations:
    """`label_lengths` are the fewest and the most values of a label. `earlier` are the strata of `previous`."""
    found, combinations, counts = census.in_key_order()
    keys = randomness.seed_key(settings.seed, Purpose.COMBINATIONS, found)
    by_label: collections.Counter[Label] = collections.Counter()
    for combination, count in zip(combinations, counts.tolist(), strict=True):
        for label in combination.labels:
            by_label[label] += count
    if settings.multi_label:
        if settings.one_hot and not settings.classes:
            # y is as wide as the input's vectors, also where a place is never set.
            by_label.update({i: 0 for i in range(label_lengths[1]) if str(i) not in settings.ignore_labels})
        elif not settings.one_hot and by_label.keys() == {0, 1} and label_lengths[0] == label_lengths[1] > 1:
            raise BalanceError(
                f"Feature {settings.label_key!r} has {label_lengths[1]:,} values on every record, all 0 or 1, so it "
                f"is a multi-hot vector and no list of labels. Pass {arg('one_hot', True)} too."
            )
        return _label_sets(found, combinations, keys, by_label, settings, label_type, earlier)

    edges = (
        classes.bin_edges(settings, census.label_range, earlier.edges if earlier else [])
        if settings.bins
        else []
    )
    bins = max(len(edges) - 1, 1)
    class_labels, y = (
        ([*range(bins)], [*range(bins)]) if edges else classes.resolve_classes(by_label, settings, earlier)
    )
    labelled = np.flatnonzero(found != NO_LABELS)
    _check_attributes([combinations[i] for i in labelled], bins, by_label.total(), settings)

    # A stratum is a class with values of the attributes. Without attributes, every class has one.
    position = {label: i for i, label in enumerate(class_labels)}
    pairs = [
        (position[combinations[i].labels[0]] + b, combinations[i].values)
        for i in labelled
        for b in range(bins)
    ]
    task: Task = "bins" if edges else "classes"
    strata = Strata.by_class(settings.label_key, task, class_labels, y, edges)
    numbers = np.array([of_class for of_class, _ in pairs], np.int64)
    if settings.attributes:
        by_attribute = zip(*(combinations[i].values for i in labelled), strict=True)
        orders = list(map(frozen.order_in_artifact, by_attribute))
        strata, numbers = strata.divided_into(pairs, settings.attributes, orders)

    number = np.full((len(found), bins), len(strata))
    number[labelled] = numbers.reshape(-1, bins)
    combination_keys = np.zeros(len(strata) + 1, np.uint64)
    combination_keys[number] = randomness.derive(keys[:, None], np.arange(bins))
    return Combinations(strata, found, number, combination_keys, np.arange(len(combination_keys)), label_type)


def _check_attributes(
    combinations: Sequence[Combination], bins: int, records: int, settings: Settings
) -> None:
    for i, name in enumerate(settings.attributes):
        values: set[AttributeValue] = {combination.values[i] for combination in combinations} - {None}
        if not values:
            raise BalanceError(f"The attribute {name!r} is missing in every labelled record. Leave it out.")
        if labels.look_like_ids(len(values), records):
            raise BalanceError(
                f"The attribute {name!r} is an id or continuous: {records:,} records have {len(values):,} "
                f"different values. Bucket it upstream or, to keep its records together, pass it as {arg('group_key')}."
            )
        texts = sorted(value for value in values if isinstance(value, str))
        classes.refuse_lookalikes(name, texts, "upstream", "give one of them another name")
    if settings.attributes and (
        len(combinations) * bins > limits.MAX_CLASSES or labels.look_like_ids(len(combinations), records)
    ):
        raise too_many_strata(settings, f"{len(combinations) * bins:,} for {records:,} records")


def _label_sets(
    found: Keys,
    combinations: Sequence[Combination],
    keys: Keys,
    by_label: dict[Label, int],
    settings: Settings,
    label_type: str,
    earlier: Strata | None,
) -> Combinations:
    from scipy import sparse

    class_labels, y = classes.resolve_classes(by_label, settings, earlier)
    position = {label: i for i, label in enumerate(class_labels)}
    order = np.argsort(keys)
    sizes = np.array([len(combinations[i].labels) for i in order])
    members = np.array([position[label] for i in order for label in combinations[i].labels], np.int64)
    matrix = (np.ones_like(members), members, np.append(starts(sizes), len(members)))
    label_sets = sparse.csr_matrix(matrix, shape=(len(combinations), len(class_labels)))

    totals = np.array([by_label.get(label, 0) for label in class_labels])
    stratum = rarest(totals, owners(sizes), members, len(combinations))
    label_sets.sort_indices()
    strata = Strata.by_class(settings.label_key, "multi_label", class_labels, y)
    return Combinations(
        strata, found, np.argsort(order)[:, None], keys[order], stratum, label_type, label_sets
    )
