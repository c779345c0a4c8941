"""Renders a report as one HTML page of bounded size, with no script and nothing from the network."""

import collections
import functools
import html
from typing import Any, NamedTuple

import jinja2
import numpy as np

from tfx_balance import labels
from tfx_balance.reporting import table
from tfx_balance.reporting.findings import FEW_IN_COMBINATION
from tfx_balance.reporting.names import Names, distinct, from_json, percent, points, value_text
from tfx_balance.reporting.report import Report, main_split_name, upgraded

# With more strata than this, a chart takes the place of the bars in the table's rows.
_ROWS_WITH_BARS = 30
_CHART_STEPS = 200
_MOST_ROWS = 5_000
_MOST_SPLITS = 24
_UNIX_TIMES = (631_152_000, 4_102_444_800)

# A grid of label against attribute shows the largest classes and values.
_GRIDS, _GRID_CLASSES, _GRID_VALUES = 4, 8, 12


class _Margins(NamedTuple):
    """How far the recall of a split's classes could be off: the worst of them, the median, and how many have none."""

    split: str
    worst_class: str
    worst: float
    median: float
    classes: int
    missing: int


class _Chart(NamedTuple):
    """Polygons, and ticks as (count, height). Heights are in per cent, on a log scale."""

    natural: str
    written: str
    distinct: str
    ticks: list[tuple[int, float]]


class _Grid(NamedTuple):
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


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "label": labels.display,
        "number": "{:,.0f}".format,
        "percent": percent,
        "points": points,
        "time": _time,
    }
    return environment.get_template("page.html")


def render(report: Report) -> str:
    report = upgraded(report)
    names, splits = Names.in_report(report), table.leading_splits(report)
    drawn = main_split_name(report)
    split = splits[drawn]
    classes, strata = table.class_table(report, names), table.stratum_table(report, names)
    by_class = _drawn_counts(split["by_class"], split["label_counts"])
    by_stratum = _drawn_counts(split["by_stratum"], None) if strata else None
    return _template().render(
        stratum_text=lambda name: names.text(from_json(name)),
        report=report,
        drawn=drawn,
        margins=[
            _margins(name, names, each) for name, each in splits.items() if any(each["recall_margins"] or ())
        ],
        tables=[
            (each, counts, _chart(counts, each.order) if len(each.order) > _ROWS_WITH_BARS else None)
            for each, counts in ((classes, by_class), (strata, by_stratum))
            if each and counts
        ],
        grids=[
            _grid(names, split["by_stratum"]["natural"], position, attribute)
            for position, attribute in enumerate(report["attributes"][:_GRIDS], 1)
        ],
        amounts=_amounts(list(report["splits"].values())),
        most_rows=_MOST_ROWS,
        most_splits=_MOST_SPLITS,
        few=FEW_IN_COMBINATION,
    )


def _time(time: float | str) -> str:
    """A number that would be a Unix time from 1990 to 2100, in seconds or a finer unit, also gets its date."""
    for unit in (1, 10**3, 10**6, 10**9):
        if not isinstance(time, str) and _UNIX_TIMES[0] <= time / unit < _UNIX_TIMES[1]:
            return f"{time} ({str(np.datetime64(int(time // unit), 's')).replace('T', ' ')} UTC)"
    return str(time)


def _drawn_counts(counts: Report, label_counts: list[int] | None) -> dict[str, list[int]]:
    """The records before balancing, those written, and how many of those are distinct."""
    natural, written = label_counts or counts["natural"], label_counts or counts["written"]
    once = label_counts or np.minimum(counts["kept"], written).tolist()
    return {"natural": natural, "written": written, "distinct": once}


def _amounts(splits: list[Report]) -> dict[str, list[float]]:
    """By title, a number for each split. What is 0 in all of them is left out."""
    records, written = ([split[key] for split in splits] for key in ("records", "written"))
    changes = {
        "unlabelled": [split["unlabelled"] for split in splits],
        "left out by keep": [split["thinned"] for split in splits],
        "left out by per_class": [split["not_sampled"] - split["thinned"] for split in splits],
        "in pool only": [split["pool_only"] for split in splits],
        "repeats": [split["repeats"] for split in splits],
        "written": written if written != records else [],
        "past the cut": [split["past_cut"] for split in splits],
        "weight": [split["weight"] for split in splits],
    }
    return {"records": records} | {title: values for title, values in changes.items() if any(values)}


def _margins(name: str, names: Names, split: Report) -> _Margins:
    margins = np.array(split["recall_margins"], float)
    worst, missing = int(np.nanargmax(margins)), int(np.isnan(margins).sum())
    return _Margins(
        name, names.by_class[worst], margins[worst], np.nanmedian(margins), len(margins) - missing, missing
    )


def _chart(counts: dict[str, list[int]], order: list[int]) -> _Chart:
    """With more rows than steps, a step shows the first of the rows that it covers."""
    steps = min(len(order), _CHART_STEPS)
    rows, top = (
        [order[len(order) * i // steps] for i in range(steps)],
        max(*counts["natural"], *counts["written"], 1),
    )

    def height(count: int) -> float:
        return round(100 * float(np.log1p(count) / np.log1p(top)), 1)

    def polygon(values: list[int]) -> str:
        path = (f"V{100 - height(values[row]):.1f}H{100 * (i + 1) / steps:.1f}" for i, row in enumerate(rows))
        return f"M0 100{''.join(path)}V100Z"

    ticks = [(10**power, height(10**power)) for power in range(len(str(top)))]
    return _Chart(polygon(counts["natural"]), polygon(counts["written"]), polygon(counts["distinct"]), ticks)


def _grid(names: Names, natural: list[int], position: int, attribute: str) -> _Grid:
    """`position` is where the attribute's value stands in the name of a stratum."""
    cells, by_label, by_value = (collections.Counter[Any]() for _ in range(3))
    for name, count in zip(names.strata, natural, strict=True):
        assert isinstance(name, tuple)
        cells[name[0], name[position]] += count
        by_label[name[0]] += count
        by_value[name[position]] += count
    largest = {label for label, _ in by_label.most_common(_GRID_CLASSES)}
    shown = [label for label in by_label if label in largest]
    values = [value for value, _ in by_value.most_common(_GRID_VALUES)]
    rows = [
        (text, by_value[value], [cells[label, value] for label in shown])
        for value, text in zip(values, distinct(map(value_text, values)), strict=True)
    ]
    texts = [names.text(label) for label in shown]
    return _Grid(attribute, texts, rows, len(by_label) - len(shown), len(by_value) - len(values))
