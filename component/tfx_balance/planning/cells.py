"""From the cells that the first pass found to the strata."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfx_balance import labels, limits, randomness
from tfx_balance.arrays import Counts, Floats, Indices, Keys, starts
from tfx_balance.errors import BalanceError
from tfx_balance.labels import Label
from tfx_balance.planning import classes
from tfx_balance.planning.census import NO_LABELS, Cell, Census, Span
from tfx_balance.planning.purposes import Purpose
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import Portions
from tfx_balance.strata import NO_CLASS, AttributeValue, Strata

if TYPE_CHECKING:
    from scipy import sparse


@dataclasses.dataclass
class Cells:
    """The cells, numbered. Splits are stratified by cell, and pools by stratum.

    With `multi_label` a cell is a set of labels, and several make a stratum. Otherwise cell i is stratum i, and
    one more cell, the last, holds the unlabelled records.

    Attributes:
        found: The keys under which the first pass counted, in ascending order.
        number: By found key and bin, the cell's number. Without bins it has one column.
        keys: By cell, a random key that depends on the seed and on what the cell is, and on no other cell.
        stratum: By cell, its stratum, or `len(strata)` for the unlabelled records.
        label_sets: With `multi_label`, by cell and class, 1 where the cell has that label.
    """

    strata: Strata
    found: Keys
    number: Indices
    keys: Keys
    stratum: Indices
    inner_edges: Floats = dataclasses.field(default_factory=lambda: np.zeros(0))
    label_sets: "sparse.csr_matrix | None" = None

    def __len__(self) -> int:
        return len(self.keys)

    def numbers(self, keys: Keys, values: Floats | None) -> Indices:
        """The cell of each record, from the key that the first pass gave it and, with bins, its label's value."""
        bins = 0 if values is None else np.searchsorted(self.inner_edges, values, side="right")
        return self.number[np.searchsorted(self.found, keys), bins]

    @functools.cached_property
    def class_keys(self) -> Keys:
        return np.array([labels.key_of(label) for label in self.strata.labels], np.uint64)

    def targets(self, portions: Portions, free: Counts, placed: Counts) -> Counts:
        """By cell and portion, the records that it should get, with those that it has already."""
        if self.label_sets is None:
            return portions.targets(free + placed.sum(axis=1), self.keys)
        from scipy import sparse

        from tfx_balance.planning.label_sets import cut_label_sets

        cut = cut_label_sets(self.label_sets, free, sparse.csr_matrix(placed), portions.ratios, self.keys)
        return np.asarray(placed + cut.toarray())

    def by_stratum(self, by_cell: Counts) -> Counts:
        """Sums counts by split and cell. The last column is the unlabelled records."""
        sums = np.zeros((len(by_cell), len(self.strata) + 1), np.int64)
        np.add.at(sums.T, self.stratum, by_cell.T)
        return sums

    def label_totals(self, natural: Counts) -> Counts:
        """From the records by split and cell, those by split and class."""
        if self.label_sets is not None:
            return np.asarray(natural @ self.label_sets)
        totals = np.zeros((len(natural), len(self.strata.labels)), np.int64)
        np.add.at(totals.T, self.strata.class_of, natural[:, :-1].T)
        return totals


def number_cells(
    census: Census,
    settings: Settings,
    label_type: str,
    label_lengths: tuple[int, int],
    earlier_edges: Sequence[float],
) -> Cells:
    """`label_lengths` are the fewest and the most values of a label. `earlier_edges` are those of `previous`."""
    found, cells, counts = census.in_key_order()
    keys = randomness.seed_key(settings.seed, Purpose.CELLS, found)
    by_label: collections.Counter[Label] = collections.Counter()
    for cell, count in zip(cells, counts.tolist(), strict=True):
        for label in cell.labels:
            by_label[label] += count
    if settings.multi_label:
        if settings.one_hot and not settings.classes:
            # y is as wide as the input's vectors, also where a place is never set.
            by_label.update({i: 0 for i in range(label_lengths[1]) if str(i) not in settings.ignore_labels})
        elif not settings.one_hot and by_label.keys() == {0, 1} and label_lengths[0] == label_lengths[1] > 1:
            raise BalanceError(
                f"Feature {settings.label_key!r} has {label_lengths[1]:,} values on every record, all 0 or 1, so it "
                "is a multi-hot vector and no list of labels. Pass one_hot=True too."
            )
        return _label_sets(found, cells, keys, by_label, settings)

    edges = _edges(settings, census.label_span, earlier_edges) if settings.bins else []
    bins = max(len(edges) - 1, 1)
    class_labels, y = (
        ([*range(bins)], [*range(bins)]) if edges else classes.resolve_classes(by_label, settings)
    )
    labelled = np.flatnonzero(found != NO_LABELS)
    _check_attributes([cells[i] for i in labelled], bins, by_label.total(), settings)

    # A stratum is a class with values of the attributes. Without attributes, every class has one.
    position = {label: i for i, label in enumerate(class_labels)}
    pairs = [(position[cells[i].labels[0]] + b, cells[i].values) for i in labelled for b in range(bins)]
    if settings.attributes:
        ordered = sorted(pairs, key=lambda pair: (pair[0], [(value is not None, value) for value in pair[1]]))
    else:
        ordered = [(c, ()) for c in range(len(class_labels))]
    class_of, values = [c for c, _ in ordered], [each for _, each in ordered if each]
    task = "bins" if edges else "classes"
    strata = Strata(settings.label_key, task, class_labels, y, class_of, settings.attributes, values, edges)  # type: ignore[arg-type]

    stratum_of = {pair: stratum for stratum, pair in enumerate(ordered)}
    number = np.full((len(found), bins), len(strata))
    number[labelled] = np.reshape([stratum_of[pair] for pair in pairs], (-1, bins))
    cell_keys = np.zeros(len(strata) + 1, np.uint64)
    cell_keys[number] = randomness.derive(keys[:, None], np.arange(bins))
    # A value that is typed like an edge is on it, though float32 holds neither exactly.
    inner_edges = np.array(edges[1:-1], np.float32 if label_type == "float32" else float).astype(float)
    return Cells(strata, found, number, cell_keys, np.arange(len(cell_keys)), inner_edges)


def _edges(settings: Settings, span: Span | None, earlier: Sequence[float]) -> list[float]:
    if not span or span.least == span.most:
        found = f"the single value {span.least:g}" if span else "no finite value"
        raise BalanceError(
            f"Feature {settings.label_key!r} has {found}, so it cannot be binned. Check label_key."
        )
    if not isinstance(settings.bins, int):
        return list(settings.bins)
    if len(earlier) == settings.bins + 1:
        return list(earlier)
    return list(np.linspace(span.least, span.most, settings.bins + 1).tolist())


def _check_attributes(cells: Sequence[Cell], bins: int, records: int, settings: Settings) -> None:
    for i, name in enumerate(settings.attributes):
        values: set[AttributeValue] = {cell.values[i] for cell in cells} - {None}
        if not values:
            raise BalanceError(f"The attribute {name!r} is missing in every labelled record. Leave it out.")
        if labels.look_like_ids(len(values), records):
            raise BalanceError(
                f"The attribute {name!r} is an id or continuous: {records:,} records have {len(values):,} "
                "different values. Bucket it upstream or, to keep its records together, pass it as group_key."
            )
        texts = sorted(value for value in values if isinstance(value, str))
        classes.refuse_lookalikes(name, texts, "upstream", "give one of them another name")
    if settings.attributes and (
        len(cells) * bins > limits.MAX_CLASSES or labels.look_like_ids(len(cells), records)
    ):
        raise classes.too_many_strata(settings, f"{len(cells) * bins:,} for {records:,} records")


def _label_sets(
    found: Keys, cells: Sequence[Cell], keys: Keys, by_label: dict[Label, int], settings: Settings
) -> Cells:
    from scipy import sparse

    class_labels, y = classes.resolve_classes(by_label, settings)
    position = {label: i for i, label in enumerate(class_labels)}
    order = np.argsort(keys)
    sizes = np.array([len(cells[i].labels) for i in order])
    members = np.array([position[label] for i in order for label in cells[i].labels])
    matrix = (np.ones_like(members), members, np.append(starts(sizes), len(members)))
    label_sets = sparse.csr_matrix(matrix, shape=(len(cells), len(class_labels)))

    by_rarity = np.argsort([by_label.get(label, 0) for label in class_labels], kind="stable")
    rarest = np.minimum.reduceat(np.argsort(by_rarity)[members], starts(sizes)[sizes > 0])
    stratum = np.full(len(cells), len(class_labels))
    stratum[sizes > 0] = by_rarity[rarest]
    label_sets.sort_indices()
    strata = Strata(settings.label_key, "multi_label", class_labels, y, [*range(len(class_labels)), NO_CLASS])
    return Cells(strata, found, np.argsort(order)[:, None], keys[order], stratum, label_sets=label_sets)
