"""Renders a report as a table for the terminal. Reports that were written with format 1 lack some fields."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tfx_balance import labels
from tfx_balance.reporting.names import NO_LABEL, Names, distinct

_ROWS = 30
_SPLITS = 6
_LABEL_WIDTH = 40


class _Column(NamedTuple):
    title: str
    counts: list[int]
    unlabelled: int
    total: int


def render(report: dict[str, Any]) -> str:
    """Counts before and after, largest first. With many classes, only the two ends."""
    names, splits = Names.in_report(report), leading_splits(report, _SPLITS)
    title = labels.display(", ".join([report["label_key"], *report.get("attributes", [])]))
    columns = [column for name, split in splits.items() for column in _stratum_columns(name, split)]
    if report.get("task") != "multi_label":
        tables = [_table(title, names.by_stratum, columns, in_order=bool(names.edges))]
    else:
        by_label = [_label_column(name, split) for name, split in splits.items()]
        tables = [_table(title, [*names.by_class, NO_LABEL], by_label)]
        if any(split["by_stratum"]["natural"] != split["by_stratum"]["written"] for split in splits.values()):
            tables.append(_table(f"rarest of {title}", names.by_stratum, columns))
    if hidden := len(report["splits"]) - len(splits):
        tables.append(f"The report has {hidden:,} more splits.")
    return "\n\n".join(tables)


def leading_splits(report: dict[str, Any], most: int) -> dict[str, Any]:
    """The splits to show in full, in their own order: balanced ones, and then the first of the others."""
    splits = report["splits"]
    chosen = sorted(splits, key=lambda name: not splits[name]["balanced"])[:most]
    return {name: split for name, split in splits.items() if name in chosen}


def _stratum_columns(name: str, split: dict[str, Any]) -> Iterator[_Column]:
    counts = split.get("by_stratum") or split["by_class"]
    title = f"{name} before" if split["balanced"] else name
    yield _Column(title, counts["natural"], split["unlabelled"], split["records"])
    if split["balanced"]:
        yield _Column(f"{name} after", counts["written"], 0, split["written"])


def _label_column(name: str, split: dict[str, Any]) -> _Column:
    without = split["records"] - split["unlabelled"] - sum(split["by_class"]["natural"])
    return _Column(name, [*split["label_counts"], without], split["unlabelled"], split["records"])


def _table(title: str, texts: list[str], columns: list[_Column], in_order: bool = False) -> str:
    order = [i for i, text in enumerate(texts) if text != NO_LABEL or any(c.counts[i] for c in columns)]
    if not in_order:
        order.sort(key=lambda i: -columns[0].counts[i])
    hidden = max(len(order) - _ROWS, 0)
    del order[_ROWS // 2 : _ROWS // 2 + hidden]

    rows = [[_shortened(title), *(column.title for column in columns)]]
    for i, text in zip(order, distinct(_shortened(texts[i]) for i in order), strict=True):
        rows.append([text, *(f"{column.counts[i]:,}" for column in columns)])
    if hidden:
        rows.insert(1 + _ROWS // 2, [f"({hidden:,} more)", *("..." for _ in columns)])
    if any(column.unlabelled for column in columns):
        rows.append(["(unlabelled)", *(f"{column.unlabelled:,}" for column in columns)])
    rows.append(["(total)", *(f"{column.total:,}" for column in columns)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _LABEL_WIDTH else f"{text[: _LABEL_WIDTH - 3]}..."
