"""A whole run, from top to bottom. It is the one engine under `ClassBalancer`, `balance` and the command."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfx_balance.artifact import layout
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import examples
from tfx_balance.inputs.sources import Sources
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting import outputs as reports
from tfx_balance.reporting import statistics
from tfx_balance.reporting.report import Report
from tfx_balance.storage import files
from tfx_balance.writing.assign import assign
from tfx_balance.writing.describe import describe
from tfx_balance.writing.previous import PREVIOUS
from tfx_balance.writing.run import Run, Runner
from tfx_balance.writing.scratch import Scratch
from tfx_balance.writing.store import store

_LOG = logging.getLogger(__name__)


class Outputs(NamedTuple):
    """The folder of each output."""

    balanced_examples: str
    class_statistics: str
    anomalies: str
    class_report: str


def run(
    settings: Settings,
    sources: Sources,
    outputs: Outputs,
    *,
    previous: Sequence[str] = (),
    runner: Runner | None = None,
    span: int | None = None,
    **more: Any,
) -> tuple[Report, list[str]]:
    """Writes all four outputs, and returns the report and the notes on the data. `Run.open` has the arguments."""
    outputs = Outputs(*(folder.rstrip("/") for folder in outputs))
    root = outputs.balanced_examples
    if root in (each.rstrip("/") for each in previous):
        raise BalanceError(f"{root} is both {PREVIOUS} and the output. Give the output a folder of its own.")
    sources = dataclasses.replace(
        sources, splits={name: sources.splits[name] for name in examples.in_order(sources.splits)}
    )
    _clear(root)
    # By this folder, a reader tells a run that did not finish from the output of another component.
    files.make_folder(layout.own_folder(root))
    try:
        with Scratch.beside(
            root, files.is_local(root) or runner is None or runner.on_this_machine
        ) as scratch:
            opened = Run.open(settings, sources, scratch, previous=previous, runner=runner, **more)
            return _write(opened, outputs, span), opened.data.notes
    except BalanceError:
        _clear(root)
        raise


def _write(run: Run, outputs: Outputs, span: int | None) -> Report:
    root, assigned = outputs.balanced_examples, assign(run)
    plan, outcome = assigned.plan, assigned.outcome
    outcome.span = span
    _LOG.info(f"Writing {plan.written.sum():,} records of {len(plan.strata.labels):,} classes.")
    samples = statistics.tasks(outcome, run.settings, run.schema)
    manifest, outcome.sampled = store(run, assigned, describe(run, assigned, root), samples, root)
    report = reports.write(outcome, run.settings, *outputs[1:], root)
    # The manifest comes last, so the artifact opens only once everything has succeeded.
    files.publish(
        layout.manifest_path(root), manifest.with_report(root).encode(), layout.scratch_folder(root)
    )
    return report


def _clear(root: str) -> None:
    """Removes what an earlier attempt left, beginning with the folder of the manifest."""
    files.remove_tree(layout.own_folder(root))
    files.remove_tree(layout.scratch_folder(root))
    with contextlib.suppress(FileNotFoundError):
        for entry in files.entries(root):
            if entry.name.startswith(layout.SPLIT_PREFIX):
                files.remove_tree(f"{root}/{entry.name}")
