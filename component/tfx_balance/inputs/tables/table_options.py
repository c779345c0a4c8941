"""What a user may say about tables, and the two edits that follow from it: lists in cells, and renamed labels."""

import ast
import dataclasses
import io
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.errors import BalanceError
from tfx_balance.inputs.tables.table_chunks import FLOAT, INTEGER, TEXT, lists, without_nan


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """See `balance` for the meaning of each field. `label_is_list` holds for multi-label and one-hot data."""

    label_key: str | None = None
    label_is_list: bool = False
    text_columns: Sequence[str] = ()
    list_columns: Sequence[str] = ()
    list_separator: str | None = None
    rename_labels: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    column_names: Sequence[str] | None = None
    encoding: str = "utf-8"
    quoting: bool | None = None

    def __post_init__(self) -> None:
        for argument in ("text_columns", "list_columns", "column_names"):
            names = getattr(self, argument)
            if (names is not None or argument != "column_names") and (
                isinstance(names, str)
                or not isinstance(names, Collection)
                or not all(isinstance(name, str) for name in names)
            ):
                raise BalanceError(f"{argument} must be a list of names, not {names!r}.")
        if self.list_separator is not None and not (
            isinstance(self.list_separator, str) and self.list_separator
        ):
            raise BalanceError(f"list_separator must be some text, such as '|', not {self.list_separator!r}.")
        if not isinstance(self.rename_labels, Mapping):
            raise BalanceError(
                f"rename_labels must be a dict of old label to new, not {self.rename_labels!r}."
            )
        old = labels.distinct("rename_labels", self.rename_labels)
        new = (labels.to_label("rename_labels", label) for label in self.rename_labels.values())
        object.__setattr__(self, "rename_labels", dict(zip(map(str, old), map(str, new), strict=True)))
        if self.quoting not in (None, True, False):
            raise BalanceError(f"quoting must be True, False or None, not {self.quoting!r}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, TypeError):
            raise BalanceError(
                f"encoding={self.encoding!r} is unknown. Give a name such as 'cp1252' or 'utf-16'."
            ) from None

    def check_names(self, names: Collection[str], source: str) -> None:
        for argument in ("text_columns", "list_columns"):
            if unknown := sorted(set(getattr(self, argument)) - set(names)):
                raise BalanceError(
                    f"{argument} names {labels.listed(unknown)}, which {source} does not have. Check the name."
                )

    def holds_lists(self, name: str) -> bool:
        return name in self.list_columns or (self.label_is_list and name == self.label_key)

    def renamed(self, name: str, values: pa.Array) -> pa.Array:
        """The values of a column, with `rename_labels` applied if it is the label. Labels match by their text.

        Numbers stay numbers if all new labels are.
        """
        if name != self.label_key or not self.rename_labels:
            return values
        # pandas writes 3.0 for 3 in a column that has a gap.
        names = {
            f"{old}.0": new for old, new in self.rename_labels.items() if labels.WHOLE_NUMBER.fullmatch(old)
        }
        names |= self.rename_labels
        kind = values.type
        if kind in (INTEGER, FLOAT):
            values = without_nan(values).cast(pa.string())
            kind = kind if all(map(labels.WHOLE_NUMBER.fullmatch, names.values())) else TEXT
        old, new = (pa.array(side, values.type) for side in zip(*names.items(), strict=True))
        return pc.coalesce(new.take(pc.index_in(values, value_set=old)), values).cast(kind)

    def split(self, cells: pa.Array) -> pa.Array:
        """Lists of text from cells such as `4,27`, `[4, 27]` or `['a', 'b']`. An empty cell is an empty list."""
        separator = self.list_separator or ","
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
        return lists(lengths - unused, items.filter(pa.array(keep)))

    def check_separator(self, name: str, most_items: int) -> None:
        """A wrong separator would make each whole cell one label."""
        if most_items == 1 and self.list_separator is None:
            raise BalanceError(
                f"Column {name!r} should hold lists, but no cell of it has two items with a comma between them. "
                "Say what parts the items, as in list_separator='|'."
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
