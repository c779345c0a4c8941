"""Renders a report as one HTML page, with no script and nothing from the network."""

from typing import Any

import jinja2
import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array

# With more classes than this, a split gets a chart by rank, and a table of its two ends.
_ROWS = 30
_ENDS = 8
_CHART_BARS = 200


def render(report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"label": labels.display, "number": "{:,}".format}
    views = {name: _view(report["classes"], split["by_class"]) for name, split in report["splits"].items()}
    return environment.get_template("page.html").render(report=report, views=views)


def _view(classes: list[labels.Label], by_class: dict[str, list[int]]) -> dict[str, Any]:
    natural, written = np.array(by_class["natural"]), np.array(by_class["written"])
    order = np.argsort(-natural, kind="stable")
    top = int(max(natural.max(), written.max(), 1))
    many = len(order) > _ROWS
    shown = [*order[:_ENDS], *order[-_ENDS:]] if many else order
    return {
        "top": top,
        "rows": [
            {"label": classes[i], **{name: counts[i] for name, counts in by_class.items()}} for i in shown
        ],
        "hidden": len(order) - len(shown),
        "chart": _chart(natural[order], written[order], top) if many else None,
    }


def _chart(natural: Array, written: Array, top: int) -> dict[str, Any]:
    """Heights in per cent, on a log scale. A bar shows the largest of the classes that it covers."""

    def height(count: float) -> float:
        return round(100 * float(np.log1p(count) / np.log1p(top)), 1)

    def bars(counts: Array) -> list[float]:
        return [height(part.max()) for part in np.array_split(counts, min(len(counts), _CHART_BARS))]

    ticks = [(10**power, height(10**power)) for power in range(len(str(top)))]
    return {"before": bars(natural), "after": bars(written), "ticks": ticks}
