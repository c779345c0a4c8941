"""The tables of a report, with the splits side by side. The page shows them, and `render` prints them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Floats
from tfx_balance.reporting.names import Names, distinct, percent, points
from tfx_balance.reporting.report import Report, main_split_name, upgraded

_SPLITS = 4
_PRINTED_ROWS = 30
_PRINTED_LABEL_WIDTH = 40


class Column(NamedTuple):
    """`group` is the name of a split, or "last run". `values` has one for each class or stratum."""

    group: str
    title: str
    values: Sequence[Any]
    format: Callable[[Any], str] = "{:,}".format
    total: str = ""
    unlabelled: str = ""


@dataclasses.dataclass
class Table:
    """`order` lists the rows: the largest first, or bins in their own order."""

    title: str
    names: list[str]
    columns: list[Column]
    order: list[int]

    def ends(self, most: int) -> tuple[list[int], int]:
        """The rows at the two ends, and how many are left out of the middle."""
        hidden = max(len(self.order) - most, 0)
        return self.order[: most // 2] + self.order[most // 2 + hidden :], hidden

    def cells(self, row: int) -> list[str]:
        return [column.format(column.values[row]) for column in self.columns]

    @property
    def opens_group(self) -> list[bool]:
        """By column, whether it is the first of its group."""
        return [True, *(a.group != b.group for a, b in itertools.pairwise(self.columns))]

    @property
    def footer(self) -> list[list[str]]:
        unlabelled = ["(unlabelled)", *(column.unlabelled for column in self.columns)]
        return [unlabelled] * any(unlabelled[1:]) + [["(total)", *(column.total for column in self.columns)]]


def leading_splits(report: Report) -> dict[str, Any]:
    """The splits that the tables have room for: the main one, then balanced ones, and then the others."""
    splits, main = report["splits"], main_split_name(report)
    ordered = sorted(splits, key=lambda name: (name != main, not splits[name]["balanced"]))
    return {name: splits[name] for name in ordered[:_SPLITS]}


def class_table(report: Report, names: Names) -> Table:
    columns = [column for each in leading_splits(report).items() for column in _class_columns(*each)]
    if report["previous"]:
        columns.append(Column("last run", "share", report["previous"]["shares"], percent))
    return _table(report, report["label_key"], names.by_class, columns)


def stratum_table(report: Report, names: Names) -> Table | None:
    """None where it would say nothing that the table of classes does not."""
    splits = {name: split for name, split in leading_splits(report).items() if split["by_stratum"]}
    columns = [c for name, split in splits.items() for c in _count_columns(name, split, split["by_stratum"])]
    if report["attributes"]:
        return _table(
            report, ", ".join([report["label_key"], *report["attributes"]]), names.by_stratum, columns
        )
    if len(columns) > len(splits):
        return _table(report, f"rarest of {report['label_key']}", names.by_stratum, columns)
    return None


def _table(report: Report, title: str, names: list[str], columns: list[Column]) -> Table:
    by_size = np.argsort(-np.array(columns[0].values), kind="stable").tolist()
    return Table(labels.display(title), names, columns, sorted(by_size) if report["edges"] else by_size)


def _count_columns(name: str, split: Report, counts: Report) -> Iterator[Column]:
    """The records before balancing, and then only what differs from them."""
    unlabelled = f"{split['unlabelled']:,}" if split["unlabelled"] else ""
    yield Column(name, "records", counts["natural"], total=f"{split['records']:,}", unlabelled=unlabelled)
    if counts["kept"] not in (counts["natural"], counts["written"]):
        yield Column(name, "kept", counts["kept"], total=f"{split['kept']:,}")
    if counts["written"] != counts["natural"]:
        still_there = unlabelled if split["written"] > sum(counts["written"]) else ""
        yield Column(
            name, "written", counts["written"], total=f"{split['written']:,}", unlabelled=still_there
        )


def _class_columns(name: str, split: Report) -> Iterator[Column]:
    records, *changes = _count_columns(
        name, split, split["by_stratum" if split["label_counts"] else "by_class"]
    )
    yield records._replace(values=split["label_counts"] or records.values)
    yield Column(name, "share", _class_shares(split).tolist(), percent)
    # Balancing counts a record with several labels for its rarest alone, so that is left to the table of strata.
    yield from () if split["label_counts"] else changes
    if split["recall_margins"]:
        yield Column(name, "margin", split["recall_margins"], points)


def _class_shares(split: Report) -> Floats:
    """Of the labelled records before balancing, by weight if they have one."""
    amounts = split["class_weights"] or split["label_counts"] or split["by_class"]["natural"]
    return np.array(amounts) / (split["weight"] or split["records"] - split["unlabelled"] or 1)


def render(report: Report) -> str:
    """For the terminal. Of many classes, it has only the two ends."""
    report = upgraded(report)
    names, splits = Names.in_report(report), leading_splits(report)
    lines = [
        "\n\n".join(map(_printed, filter(None, [class_table(report, names), stratum_table(report, names)])))
    ]
    if any(split["recall_margins"] for split in splits.values()):
        lines.append("The margin is how many points a recall could be off, at 95% confidence.")
    if report["weight_key"]:
        lines.append(f"Shares go by the weights in {labels.quoted(report['weight_key'])}.")
    if hidden := len(report["splits"]) - len(splits):
        lines.append(f"The report has {hidden:,} more splits.")
    return "\n".join(lines)


def _printed(table: Table) -> str:
    shown, hidden = table.ends(_PRINTED_ROWS)
    # A split's name stands for its records, and the columns that follow belong to it.
    titles = [
        c.group if opens else c.title for c, opens in zip(table.columns, table.opens_group, strict=True)
    ]
    rows = [[_shortened(table.title), *titles]]
    for row, name in zip(shown, distinct(_shortened(table.names[row]) for row in shown), strict=True):
        rows.append([name, *table.cells(row)])
    if hidden:
        rows.insert(1 + _PRINTED_ROWS // 2, [f"({hidden:,} more)", *("..." for _ in titles)])
    rows += table.footer
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _shortened(text: str) -> str:
    return text if len(text) <= _PRINTED_LABEL_WIDTH else f"{text[: _PRINTED_LABEL_WIDTH - 3]}..."
