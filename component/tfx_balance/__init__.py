"""Exactly balanced, stratified splits and batches for TFX and TensorFlow.

Names load on first use, so recipes need only NumPy, and the reading side imports neither TFX nor Beam.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfx_balance.batching.recipes import (
        ClassBlocks,
        Classes,
        ClassRuns,
        Episodes,
        Equal,
        Phases,
        Progressive,
        Ratios,
        Recipe,
        RepeatFactors,
        SingleClass,
        Tempered,
    )
    from tfx_balance.batching.sampler import BalancedSampler
    from tfx_balance.batching.schedules import Draws, Runs, Schedule, Turns
    from tfx_balance.batching.shares import Shares
    from tfx_balance.components.balancer import ClassBalancer
    from tfx_balance.components.class_folders import ClassFolderExampleGen
    from tfx_balance.components.class_report import ClassReport
    from tfx_balance.errors import ArtifactError, BalanceError
    from tfx_balance.reading.numpy.numpy_batches import balanced_batches, eval_batches
    from tfx_balance.reading.summary import ClassSummary
    from tfx_balance.reading.tensorflow.array_dataset import balanced_dataset
    from tfx_balance.reading.tensorflow.input_fn import balanced_input_fn, eval_input_fn
    from tfx_balance.standalone.api import balance
    from tfx_balance.standalone.result import Balanced

__all__ = [
    "ArtifactError",
    "BalanceError",
    "Balanced",
    "BalancedSampler",
    "ClassBalancer",
    "ClassBlocks",
    "ClassFolderExampleGen",
    "ClassReport",
    "ClassRuns",
    "ClassSummary",
    "Classes",
    "Draws",
    "Episodes",
    "Equal",
    "Phases",
    "Progressive",
    "Ratios",
    "Recipe",
    "RepeatFactors",
    "Runs",
    "Schedule",
    "Shares",
    "SingleClass",
    "Tempered",
    "Turns",
    "balance",
    "balanced_batches",
    "balanced_dataset",
    "balanced_input_fn",
    "eval_batches",
    "eval_input_fn",
]

_NAMES_BY_MODULE = {
    "batching.recipes": (
        "ClassBlocks ClassRuns Episodes Equal Phases Progressive Ratios Recipe RepeatFactors "
        "SingleClass Tempered Classes"
    ),
    "batching.schedules": "Draws Runs Schedule Turns",
    "batching.shares": "Shares",
    "batching.sampler": "BalancedSampler",
    "components.balancer": "ClassBalancer",
    "components.class_folders": "ClassFolderExampleGen",
    "components.class_report": "ClassReport",
    "errors": "ArtifactError BalanceError",
    "reading.tensorflow.array_dataset": "balanced_dataset",
    "reading.tensorflow.input_fn": "balanced_input_fn eval_input_fn",
    "reading.numpy.numpy_batches": "balanced_batches eval_batches",
    "reading.summary": "ClassSummary",
    "standalone.api": "balance",
    "standalone.result": "Balanced",
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            try:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
            except AttributeError as error:
                # Python would take this for a missing name, and hide a broken dependency.
                raise ImportError(f"{name} failed to load: {error}") from error
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
