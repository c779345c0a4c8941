"""An experiment's table and plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from experiments.runs import Results

_MARKERS = "osD^vP*X<>"


def table(results: Results, columns: Mapping[str, str], by_seed: str) -> str:
    """Markdown with the mean over seeds of each measure, in its number format. One is also given by seed."""
    headings = ["training"]
    for measure in columns:
        headings += [measure, "by seed"] if measure == by_seed else [measure]
    lines = [[heading[0].upper() + heading[1:] for heading in headings]]
    for row, scores in results.items():
        cells = [row]
        for measure, form in columns.items():
            cells.append(" ".join(format(mean, form) for mean in np.ravel(scores[measure].mean(axis=0))))
            if measure == by_seed:
                cells.append(", ".join(format(each, form) for each in scores[measure]))
        lines.append(cells)
    written = [f"| {' | '.join(cells)} |" for cells in lines]
    return "\n".join([written[0], "|---" * len(headings) + "|", *written[1:]])


def plot(
    panels: Mapping[str, Results], measure: str, ticks: Sequence[str], x_label: str, y_label: str, path: Path
) -> None:
    """A panel for each title, with a line for each row. Its band runs from the lowest seed to the highest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 + 4 * len(panels), 4.5), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    places = np.arange(len(ticks))
    # A row looks the same in every panel.
    rows = list(dict.fromkeys(row for results in panels.values() for row in results))
    for axes, (title, results) in zip(all_axes, panels.items(), strict=True):
        for row, scores in results.items():
            values, style = scores[measure], rows.index(row) % len(_MARKERS)
            color = f"C{style}"
            axes.plot(
                places, values.mean(axis=0), color=color, marker=_MARKERS[style], markersize=4, label=row
            )
            axes.fill_between(places, values.min(axis=0), values.max(axis=0), color=color, alpha=0.1)
        axes.set_xticks(places, ticks, fontsize=8, rotation=90 if len(ticks) > 12 else 0)
        axes.set(title=title, xlabel=x_label)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    all_axes[0].set_ylabel(y_label)
    figure.savefig(path, dpi=100)
    print(f"\nplot: {path}")
