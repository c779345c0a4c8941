"""Exactly balanced, stratified splits and batches, for TFX or any framework.

Names load on first use, so recipes need only NumPy, and the reading side imports neither TFX nor Beam.
The components need the extra `tfx`, and the tf.data readers need TensorFlow. Where that is missing, such a
name says so when it is used, and `dir`, `help` and `import *` leave it out.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfx_balance import extras

if TYPE_CHECKING:
    from tfx_balance.batching.recipes import ClassBlocks as ClassBlocks
    from tfx_balance.batching.recipes import Classes as Classes
    from tfx_balance.batching.recipes import ClassRuns as ClassRuns
    from tfx_balance.batching.recipes import Episodes as Episodes
    from tfx_balance.batching.recipes import Equal as Equal
    from tfx_balance.batching.recipes import Phases as Phases
    from tfx_balance.batching.recipes import Progressive as Progressive
    from tfx_balance.batching.recipes import Ratios as Ratios
    from tfx_balance.batching.recipes import Recipe as Recipe
    from tfx_balance.batching.recipes import RepeatFactors as RepeatFactors
    from tfx_balance.batching.recipes import SingleClass as SingleClass
    from tfx_balance.batching.recipes import Tempered as Tempered
    from tfx_balance.batching.sampler import BalancedSampler as BalancedSampler
    from tfx_balance.batching.schedules import Draws as Draws
    from tfx_balance.batching.schedules import Runs as Runs
    from tfx_balance.batching.schedules import Schedule as Schedule
    from tfx_balance.batching.schedules import Turns as Turns
    from tfx_balance.batching.shares import Shares as Shares
    from tfx_balance.components.balancer import ClassBalancer as ClassBalancer
    from tfx_balance.components.balancer import ClassReport as ClassReport
    from tfx_balance.components.class_folders import ClassFolderExampleGen as ClassFolderExampleGen
    from tfx_balance.components.gate import evaluator_config as evaluator_config
    from tfx_balance.errors import ArtifactError as ArtifactError
    from tfx_balance.errors import BalanceError as BalanceError
    from tfx_balance.evaluation.thresholds import Threshold as Threshold
    from tfx_balance.evaluation.thresholds import choose_threshold as choose_threshold
    from tfx_balance.reading.numpy_batches import balanced_batches as balanced_batches
    from tfx_balance.reading.numpy_batches import eval_batches as eval_batches
    from tfx_balance.reading.summary import ClassSummary as ClassSummary
    from tfx_balance.reading.tensorflow.array_dataset import balanced_dataset as balanced_dataset
    from tfx_balance.reading.tensorflow.input_fn import balanced_input_fn as balanced_input_fn
    from tfx_balance.reading.tensorflow.input_fn import eval_input_fn as eval_input_fn
    from tfx_balance.standalone.api import balance as balance
    from tfx_balance.standalone.folds import Folds as Folds
    from tfx_balance.standalone.result import Balanced as Balanced
    from tfx_balance.standalone.split_table import SplitTables as SplitTables
    from tfx_balance.standalone.split_table import split_table as split_table

_NAMES_BY_MODULE = {
    "batching.recipes": (
        "ClassBlocks ClassRuns Episodes Equal Phases Progressive Ratios Recipe RepeatFactors "
        "SingleClass Tempered Classes"
    ),
    "batching.schedules": "Draws Runs Schedule Turns",
    "batching.shares": "Shares",
    "batching.sampler": "BalancedSampler",
    "components.balancer": "ClassBalancer ClassReport",
    "components.class_folders": "ClassFolderExampleGen",
    "components.gate": "evaluator_config",
    "errors": "ArtifactError BalanceError",
    "evaluation.thresholds": "Threshold choose_threshold",
    "reading.tensorflow.array_dataset": "balanced_dataset",
    "reading.tensorflow.input_fn": "balanced_input_fn eval_input_fn",
    "reading.numpy_batches": "balanced_batches eval_batches",
    "reading.summary": "ClassSummary",
    "standalone.api": "balance",
    "standalone.folds": "Folds",
    "standalone.result": "Balanced",
    "standalone.split_table": "SplitTables split_table",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

# The framework that the modules of a folder import.
_FRAMEWORKS = {"components": "tfx", "reading.tensorflow": "tensorflow"}


def _framework(name: str) -> str | None:
    return _FRAMEWORKS.get(_MODULES[name].rpartition(".")[0])


def _usable_names() -> list[str]:
    return sorted(
        name for name in _MODULES if not (needed := _framework(name)) or not extras.missing("tfx", needed)
    )


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return _usable_names()
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if needed := _framework(name):
        extras.require("tfx", name, only=needed)
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except AttributeError as error:
        # Python would take this for a missing name, and hide a broken dependency.
        raise ImportError(f"{name} failed to load: {error}") from error


def __dir__() -> list[str]:
    return sorted({*globals(), *_usable_names()})
