"""The experiment's table and plot."""

from pathlib import Path
from typing import Any

import numpy as np

Runs = list[dict[str, Any]]

_NETWORKS = {True: "with the 2-wide layer", False: "without it"}


def recalls(runs: Runs, sampling: str, narrow: bool) -> np.ndarray:
    """By seed and class. The test set is balanced, so a row's mean is the accuracy."""
    return np.array(
        [run["recalls"] for run in runs if (run["sampling"], run["narrow"]) == (sampling, narrow)]
    )


def table(runs: Runs) -> str:
    lines = [
        "| Network | Sampling | Steps | Accuracy | By seed | Recall, largest class first |",
        "|---" * 6 + "|",
    ]
    for narrow, sampling, steps in dict.fromkeys(
        (run["narrow"], run["sampling"], run["steps"]) for run in runs
    ):
        found = 100 * recalls(runs, sampling, narrow)
        alike = [run for run in runs if (run["sampling"], run["narrow"]) == (sampling, narrow)]
        by_seed = ", ".join(
            f"{row.mean():.1f}{' (diverged)' * run['diverged']}"
            for row, run in zip(found, alike, strict=True)
        )
        by_class = " ".join(f"{recall:.0f}" for recall in found.mean(axis=0))
        lines.append(
            f"| {_NETWORKS[narrow]} | {sampling} | {steps:,} | {found.mean():.1f} | {by_seed} | {by_class} |"
        )
    return "\n".join(lines)


def plot(runs: Runs, counts: list[int], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (narrow, title) in zip(panels, _NETWORKS.items(), strict=True):
        for sampling, marker in zip(dict.fromkeys(run["sampling"] for run in runs), "osD^v", strict=True):
            found = 100 * recalls(runs, sampling, narrow)
            axes.plot(
                found.mean(axis=0), marker=marker, markersize=4, label=f"{sampling}: {found.mean():.1f}%"
            )
        axes.set_xticks(range(len(counts)), [str(count) for count in counts])
        axes.set(title=f"LeNet {title}", xlabel="training images in the class", ylim=(-3, 103))
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, loc="lower left")
    panels[0].set_ylabel("test recall, %")
    figure.savefig(path, dpi=100)
