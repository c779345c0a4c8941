"""Renders a report as one HTML page of bounded size, with no script and nothing from the network."""

import collections
import dataclasses
import html
from typing import Any

import jinja2
import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Counts, Indices
from tfx_balance.reporting.findings import FEW_RECORDS
from tfx_balance.reporting.names import Names, distinct, from_json, value_text
from tfx_balance.reporting.report import imbalance
from tfx_balance.reporting.table import leading_splits

# With more strata than this, a split gets a chart, and a table of its two ends.
_ROWS = 30
_ENDS = 8
_CHART_BARS = 200

# So many splits are shown in full, and so many more get a line each.
_FULL_SPLITS = 4
_BRIEF_SPLITS = 20

# A grid of label against attribute shows the largest classes and values.
_GRIDS, _GRID_CLASSES, _GRID_VALUES = 4, 8, 12


@dataclasses.dataclass
class _Grid:
    """Each row is an attribute's value, its records, and how many of them are of each class shown."""

    attribute: str
    classes: list[str]
    rows: list[tuple[str, int, list[int]]]
    hidden_classes: int
    hidden_values: int


def framed(page: str) -> str:
    """The page for a notebook, in a frame that keeps its styles to itself."""
    looks = 'title="Class report" width="100%" height="720" frameborder="0"'
    return f'<div><iframe sandbox srcdoc="{html.escape(page)}" {looks}></iframe></div>'


def render(report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    names = Names.in_report(report)
    environment.filters |= {
        "label": labels.display,
        "number": "{:,}".format,
        "stratum": lambda name: names.text(from_json(name)),
    }
    full = leading_splits(report, _FULL_SPLITS)
    others = [name for name in report["splits"] if name not in full]
    return environment.get_template("page.html").render(
        report=report,
        views={name: _view(report, names, split) for name, split in full.items()},
        brief=others[:_BRIEF_SPLITS],
        hidden_splits=len(others[_BRIEF_SPLITS:]),
        few=FEW_RECORDS,
    )


def _view(report: dict[str, Any], names: Names, split: dict[str, Any]) -> dict[str, Any]:
    counts = split["by_stratum"] or split["by_class"]
    natural, written = np.array(counts["natural"]), np.array(counts["written"])
    order = np.arange(len(natural)) if names.edges else np.argsort(-natural, kind="stable")
    top, shown = int(max(natural.max(), written.max(), 1)), _ends(order)
    attributes = report["attributes"][:_GRIDS]
    return {
        "top": top,
        "rows": [
            {"text": names.by_stratum[i], **{key: each[i] for key, each in counts.items()}} for i in shown
        ],
        "hidden": len(order) - len(shown),
        "chart": _chart(natural[order], written[order], top) if len(order) > _ROWS else None,
        "labels": _label_counts(names, np.array(split["label_counts"])) if split["label_counts"] else None,
        "grids": [_grid(names, counts["natural"], i, name) for i, name in enumerate(attributes, 1)],
    }


def _ends(order: Indices) -> list[int]:
    return [int(i) for i in ([*order[:_ENDS], *order[-_ENDS:]] if len(order) > _ROWS else order)]


def _label_counts(names: Names, counts: Counts) -> dict[str, Any]:
    shown = _ends(np.argsort(-counts, kind="stable"))
    return {
        "top": int(max(counts.max(), 1)),
        "imbalance": imbalance(counts),
        "rows": [(names.by_class[i], int(counts[i])) for i in shown],
        "hidden": len(counts) - len(shown),
    }


def _grid(names: Names, natural: list[int], place: int, attribute: str) -> _Grid:
    """`place` is where the attribute's value stands in the name of a stratum."""
    cells, by_label, by_value = (collections.Counter[Any]() for _ in range(3))
    for name, count in zip(names.strata, natural, strict=True):
        assert isinstance(name, tuple)
        cells[name[0], name[place]] += count
        by_label[name[0]] += count
        by_value[name[place]] += count
    largest = {label for label, _ in by_label.most_common(_GRID_CLASSES)}
    shown = [label for label in by_label if label in largest]
    values = [value for value, _ in by_value.most_common(_GRID_VALUES)]
    rows = [
        (text, by_value[value], [cells[label, value] for label in shown])
        for value, text in zip(values, distinct(map(value_text, values)), strict=True)
    ]
    texts = [names.text(label) for label in shown]
    return _Grid(attribute, texts, rows, len(by_label) - len(shown), len(by_value) - len(values))


def _chart(natural: Counts, written: Counts, top: int) -> dict[str, Any]:
    """Heights in per cent, on a log scale. A bar shows the largest of the strata that it covers."""

    def height(count: float) -> float:
        return round(100 * float(np.log1p(count) / np.log1p(top)), 1)

    def bars(counts: Counts) -> list[float]:
        return [height(part.max()) for part in np.array_split(counts, min(len(counts), _CHART_BARS))]

    ticks = [(10**power, height(10**power)) for power in range(len(str(top)))]
    return {"before": bars(natural), "after": bars(written), "ticks": ticks}
