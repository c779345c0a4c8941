"""Renders a report as a table for the terminal."""

from typing import Any

from tfx_balance import labels

_ROWS = 30
_LABEL_WIDTH = 40


def render(report: dict[str, Any]) -> str:
    """Class counts before and after, largest class first. With many classes, only the two ends."""
    columns = []
    for name, split in report["splits"].items():
        counts = split["by_class"]
        if split["balanced"]:
            columns.append((f"{name} before", counts["natural"], split["unlabelled"]))
            columns.append((f"{name} after", counts["written"], 0))
        else:
            columns.append((name, counts["natural"], split["unlabelled"]))
    order = sorted(range(len(report["classes"])), key=lambda i: -columns[0][1][i])
    hidden = max(len(order) - _ROWS, 0)
    del order[_ROWS // 2 : _ROWS // 2 + hidden]

    rows = [[report["label_key"], *(title for title, _, _ in columns)]]
    rows += [[report["classes"][i], *(f"{counts[i]:,}" for _, counts, _ in columns)] for i in order]
    if hidden:
        rows.insert(1 + _ROWS // 2, [f"({hidden:,} more)", *("..." for _ in columns)])
    if any(unlabelled for _, _, unlabelled in columns):
        rows.append(["(unlabelled)", *(f"{unlabelled:,}" for _, _, unlabelled in columns)])
    rows.append(["(total)", *(f"{sum(counts) + unlabelled:,}" for _, counts, unlabelled in columns)])
    for row in rows:
        text = labels.display(row[0])
        row[0] = text if len(text) <= _LABEL_WIDTH else f"{text[: _LABEL_WIDTH - 3]}..."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
