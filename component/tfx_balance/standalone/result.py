"""What `balance` returns."""

import dataclasses
import json
import os
from typing import Any

from tfx_balance import labels
from tfx_balance.artifact import layout
from tfx_balance.errors import BalanceError
from tfx_balance.reporting import table
from tfx_balance.storage import files


@dataclasses.dataclass(frozen=True, repr=False)
class Balanced:
    """The outputs of a run. Printing it gives the class counts, and a notebook shows its report.

    Attributes:
        output: The folder that holds the four outputs.
        report: The content of `report.json`.
        notes: What was skipped, pooled or not found when the data was read. A loaded result has none.
    """

    output: str
    report: dict[str, Any]
    notes: tuple[str, ...] = ()

    @classmethod
    def load(cls, output: str | os.PathLike[str]) -> "Balanced":
        """The result of an earlier run, from its output folder."""
        folder = absolute(output)
        if not files.is_folder(f"{folder}/balanced_examples"):
            raise BalanceError(f"{folder} holds no balanced_examples. Give the output folder of a run.")
        return cls(folder, read_report(folder))

    @property
    def examples(self) -> str:
        """The folder of the `balanced_examples` artifact."""
        return f"{self.output}/balanced_examples"

    @property
    def splits(self) -> list[str]:
        return list(self.report["splits"])

    def files(self, split: str = "train") -> list[str]:
        """The `file_pattern` of a split, as the readers take it."""
        if split not in self.splits:
            raise BalanceError(f"There is no split {split!r}. The splits are {labels.listed(self.splits)}.")
        return [f"{layout.split_folder(self.examples, split)}/*"]

    def __repr__(self) -> str:
        return table.render(self.report)

    def _repr_html_(self) -> str:
        from tfx_balance.reporting import page

        return page.framed(page.render(self.report))


def absolute(path: str | os.PathLike[str]) -> str:
    """The same place for every process, wherever it runs from."""
    text = os.fspath(path).removeprefix("file://")
    return files.absolute(os.path.expanduser(text)) if files.is_local(text) else text.rstrip("/")


def _possible_roots(folder: str) -> tuple[str, str]:
    return f"{folder}/balanced_examples", folder


def examples_in(folder: str) -> str:
    """The `balanced_examples` artifact, given either it or the output folder of a run."""
    for root in _possible_roots(folder):
        if files.is_folder(layout.own_folder(root)):
            return root
    fault = "holds no output of ClassBalancer" if files.exists(folder) else "does not exist"
    raise BalanceError(f"{folder} {fault}. Give the output folder of a run, or the balanced_examples in it.")


def read_report(folder: str) -> dict[str, Any]:
    """`folder` is the output of a run, or a `balanced_examples` or `class_report` artifact."""
    for place in (folder, f"{folder}/class_report", *map(layout.own_folder, _possible_roots(folder))):
        if files.size(path := f"{place}/{layout.REPORT_JSON}") is not None:
            try:
                report: dict[str, Any] = json.loads(files.read(path))
                table.render(report)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise BalanceError(
                    f"{path} is damaged, or is no class report. Balance the data again."
                ) from error
            return report
    raise BalanceError(
        f"{folder} holds no class report. Give the output folder of a run, or a ClassBalancer artifact."
    )
