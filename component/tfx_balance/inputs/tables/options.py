"""The rules for each column of a table, as they follow from the `TableOptions`."""

import ast
import dataclasses
import functools
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables.chunks import FLOAT, INTEGER, TEXT, without_nan
from tfx_balance.planning.settings import Role, Settings, TableOptions, with_role
from tfx_balance.records.columns import nested

# The feature that takes the place of several 0/1 columns.
JOINED_LABEL_KEY = "labels"


_HELD_TYPES = {"int64": INTEGER, "float32": FLOAT, "string": TEXT}
_IS_ONE = {0: False, b"0": False, b"false": False, 1: True, b"1": True, b"true": True}


@dataclasses.dataclass(frozen=True)
class ColumnRules:
    """What becomes of each column, whatever kind of table holds it.

    Attributes:
        label_is_list: The label's column holds lists, as for multi-label and one-hot data.
        keys: The columns of ids, groups and times, whose values the writer needs exactly.
        named: The columns that some argument names. An index is a feature only if it is among them.
        derives: The writer derives features. It then needs all floats exactly, and the excluded columns too,
            and the table may lack the label.
        has_classes: Each value of the label is a class, where with `bins` it is a measurement.
        held: The types that an earlier run gave, which stay where the values fit.
    """

    label_key: str
    options: TableOptions = dataclasses.field(default_factory=TableOptions)
    label_is_list: bool = False
    id_key: str | None = None
    time_key: str | None = None
    keys: frozenset[str] = frozenset()
    named: frozenset[str] = frozenset()
    derives: bool = False
    has_classes: bool = True
    held: Mapping[str, pa.DataType] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings, options: TableOptions, held_types: Mapping[str, str]) -> "ColumnRules":
        keys = frozenset(filter(None, [settings.id_key, settings.time_key, *settings.group_keys]))
        label = options.label_columns or [settings.label_key]
        needed = keys.union(label, settings.attributes, filter(None, [settings.weight_key]))
        if both := sorted(needed.intersection(options.exclude_columns)):
            raise BalanceError(
                f"{arg('exclude_columns')} names {labels.listed(both)}, which another argument needs, so it must "
                "stay in the records. Take it out of the list, and leave it out of the model's features instead."
            )
        if options.rename_labels and (settings.one_hot or options.label_columns):
            other = arg("one_hot") if settings.one_hot else f"a list of columns as {arg('label_key')}"
            raise BalanceError(
                f"{arg('rename_labels')} cannot go with {other}, since the table then holds no labels to rename. "
                "Leave it out."
            )
        # The earlier type of a renamed label is that of the new names, and says nothing about its column.
        renamed = settings.label_key if options.rename_labels else None
        return cls(
            settings.label_key,
            options,
            label_is_list=(settings.multi_label or settings.one_hot) and not options.label_columns,
            id_key=settings.id_key,
            time_key=settings.time_key,
            keys=keys,
            named=needed.union(options.text_columns, options.list_columns),
            derives=settings.derive_fn is not None,
            has_classes=settings.bins is None,
            held={name: _HELD_TYPES[kind] for name, kind in held_types.items() if name != renamed and kind},
        )

    @property
    def label_column(self) -> str:
        """The column that holds the label, or a part of it."""
        return self.options.label_columns[0] if self.options.label_columns else self.label_key

    def check_columns(self, names: Collection[str], source: str) -> None:
        """Refuses an option that names a column which is not there."""
        for option in ("label_columns", *with_role(Role.COLUMNS)):
            if unknown := sorted(set(getattr(self.options, option)).difference(names)):
                argument = arg("label_key" if option == "label_columns" else option)
                raise BalanceError(
                    f"{argument} names {labels.listed(unknown)}, which {source} does not have. Check the name."
                )
        others = set(names).difference(self.options.label_columns, self.options.exclude_columns)
        if self.options.label_columns and self.label_key in others:
            raise BalanceError(
                f"The columns of {arg('label_key')} become the feature {self.label_key!r}, but {source} has a "
                f"column of that name. Rename it, or name it in {arg('exclude_columns')}."
            )

    def preferred_type(self, name: str) -> pa.DataType | None:
        """The type that a column gets if its values fit it."""
        if name in self.options.text_columns:
            return TEXT
        held = self.held.get(name)
        return None if name == self.id_key and held is FLOAT else held

    def is_only_content(self, name: str) -> bool:
        """Whether a column only tells rows apart, because no record is written and no argument names it."""
        return self.options.only_splits and name not in self.named

    def holds_lists(self, name: str) -> bool:
        is_listed = name in self.options.list_columns and name not in self.options.exclude_columns
        return is_listed or (self.label_is_list and name == self.label_key)

    def is_renamed(self, name: str) -> bool:
        return name == self.label_key and bool(self.options.rename_labels)

    @functools.cached_property
    def _old_labels(self) -> dict[str, str]:
        """Each label to rename, by its spellings. pandas writes 3.0 for 3 in a column that has a gap."""
        given = self.options.rename_labels or {}
        floats = {f"{old}.0": old for old in given if labels.WHOLE_NUMBER.fullmatch(old)}
        return floats | {old: old for old in given}

    def renamed(self, name: str, values: pa.Array) -> pa.Array:
        """The values of a column, with `rename_labels` applied if it is the label.

        Labels match by their text. Numbers stay numbers if all new labels are.
        """
        if not self.is_renamed(name):
            return values
        new = [(self.options.rename_labels or {})[old] for old in self._old_labels.values()]
        kind = values.type
        if kind in (INTEGER, FLOAT) and not all(map(labels.WHOLE_NUMBER.fullmatch, new)):
            kind = TEXT
        texts, which = self._match(values)
        return pc.coalesce(pa.array(new, texts.type).take(which), texts).cast(kind)

    def old_labels_in(self, values: pa.Array) -> set[str]:
        """The keys of `rename_labels` that are among these labels."""
        old = list(self._old_labels.values())
        return {old[i] for i in self._match(values)[1].drop_null().unique().to_pylist()}

    def _match(self, values: pa.Array) -> tuple[pa.Array, pa.Array]:
        texts = without_nan(values).cast(pa.string()) if values.type in (INTEGER, FLOAT) else values
        return texts, pc.index_in(texts, value_set=pa.array(list(self._old_labels), texts.type))

    def split(self, cells: pa.Array) -> pa.Array:
        """Lists of text from cells such as `4,27`, `[4, 27]` or `['a', 'b']`. An empty cell is an empty list."""
        separator = self.options.list_separator or ","
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
        if pc.any(pc.match_substring_regex(cells, r"""^[\[(]\s*['"]""")).as_py():
            distinct = cells.dictionary_encode()
            parsed = [_items(cell, separator) for cell in distinct.dictionary.to_pylist()]
            return pa.array(parsed, pa.large_list(pa.string())).take(distinct.indices)
        cells = pc.replace_substring_regex(cells, r"(?s)^\[(.*)\]$|^\((.*)\)$", r"\1\2")
        cells = pc.utf8_trim_whitespace(cells)
        pieces = pc.utf8_split_whitespace(cells) if separator == " " else pc.split_pattern(cells, separator)
        items = pc.utf8_trim_whitespace(pieces.flatten())
        # A separator at the end of a cell opens no further item, and an empty cell has none.
        lengths = pc.list_value_length(pieces).to_numpy()
        last = np.cumsum(lengths) - 1
        unused = pc.binary_length(items).to_numpy()[last] == 0
        keep = np.ones(len(items), bool)
        keep[last[unused]] = False
        return nested(lengths - unused, items.filter(pa.array(keep)))

    def check_separator(self, name: str, most_items: int) -> None:
        """A wrong separator would make each whole cell one label."""
        if most_items == 1 and self.options.list_separator is None:
            raise BalanceError(
                f"Column {name!r} should hold lists, but no cell of it has two items with a comma between them. "
                f"Say what separates the items, as in {arg('list_separator', '|')}."
            )

    def with_joined_label(self, features: dict[str, pa.Array], source: str) -> dict[str, pa.Array]:
        """Replaces the 0/1 columns of the label by one list of the names of those that hold 1."""
        if not (names := self.options.label_columns):
            return features
        ones = np.column_stack([_ones(name, features, source) for name in names])
        label = nested(ones.sum(axis=1), pa.array(names, TEXT).take(np.nonzero(ones)[1]))
        return {name: each for name, each in features.items() if name not in names} | {self.label_key: label}


def _ones(name: str, features: Mapping[str, pa.Array], source: str) -> np.ndarray:
    """Which rows of a 0/1 column hold 1. True and false count as well."""
    column, wrong = features.get(name), None
    if column is not None and not column.null_count and not pa.types.is_nested(column.type):
        distinct = column.dictionary_encode()
        found = [
            each.lower() if isinstance(each, bytes) else each for each in distinct.dictionary.to_pylist()
        ]
        if (wrong := next((each for each in found if each not in _IS_ONE), None)) is None:
            return np.array([_IS_ONE[each] for each in found], bool)[distinct.indices.to_numpy()]
    shown = labels.quoted(labels.from_bytes(wrong[:60])) if isinstance(wrong, bytes) else wrong
    raise BalanceError(
        f"{source}: column {name!r} of {arg('label_key')} must hold 0 or 1 in every row, but one has "
        f"{'no single value' if wrong is None else shown}. Correct that row, or remove it."
    )


def _items(cell: str, separator: str) -> list[str]:
    """The items of a list as Python or JSON writes it. NumPy writes no commas."""
    try:
        items = ast.literal_eval(
            cell if "," in cell else cell.replace("' '", "', '").replace("'\n '", "', '")
        )
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        items = None
    if not isinstance(items, list | tuple):
        items = [item.strip() for item in cell.split(separator) if item.strip()]
    return [str(item) for item in items]
