"""Exactly balanced, stratified splits and batches for TFX and TensorFlow.

Names load on first use, so recipes need only NumPy, and the reading side imports neither TFX nor Beam.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfx_balance.batching.recipes import (
        ClassBlocks,
        ClassRuns,
        Episodes,
        Equal,
        Ratios,
        Recipe,
        SingleClass,
        Tempered,
    )
    from tfx_balance.components.balancer import ClassBalancer
    from tfx_balance.components.class_folders import ClassFolderExampleGen
    from tfx_balance.components.class_report import ClassReport
    from tfx_balance.errors import ArtifactError, BalanceError
    from tfx_balance.reading.input_fn import balanced_input_fn, eval_input_fn
    from tfx_balance.reading.summary import ClassSummary

__all__ = [
    "ArtifactError",
    "BalanceError",
    "ClassBalancer",
    "ClassBlocks",
    "ClassFolderExampleGen",
    "ClassReport",
    "ClassRuns",
    "ClassSummary",
    "Episodes",
    "Equal",
    "Ratios",
    "Recipe",
    "SingleClass",
    "Tempered",
    "balanced_input_fn",
    "eval_input_fn",
]

_NAMES_BY_MODULE = {
    "batching.recipes": "ClassBlocks ClassRuns Episodes Equal Ratios Recipe SingleClass Tempered",
    "components.balancer": "ClassBalancer",
    "components.class_folders": "ClassFolderExampleGen",
    "components.class_report": "ClassReport",
    "errors": "ArtifactError BalanceError",
    "reading.input_fn": "balanced_input_fn eval_input_fn",
    "reading.summary": "ClassSummary",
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
