"""What a file imports, and the rule for which code belongs to the core."""

import ast
from pathlib import Path

import tfx_balance

ROOT = Path(__file__).parent.parent.parent
PACKAGE = Path(tfx_balance.__file__).parent

FRAMEWORKS = {
    "absl",
    "apache_beam",
    "dask",
    "distributed",
    "jax",
    "keras",
    "tensorflow",
    "tensorflow_data_validation",
    "tensorflow_model_analysis",
    "tensorflow_transform",
    "tfx",
    "tfx_bsl",
}

# The only parts of the package that load a framework when they are imported.
SHELL = {
    "tfx_balance.artifact.schemas",
    "tfx_balance.storage.gfile",
    "tfx_balance.components",
    "tfx_balance.reading.tensorflow",
    "tfx_balance.reporting.feature_statistics",
    "tfx_balance.writing.beam_runner",
}

_OUTSIDE_THE_CORE = {
    *FRAMEWORKS,
    *SHELL,
    *(f"tfx_balance.{name}" for name in tfx_balance._MODULES if tfx_balance._framework(name)),
    "experiments",
    "nbclient",
    "pipelines",
    "tests.support.components",
    "tests.support.keras_cases",
    "tests.support.kubeflow",
}


def imports(path, anywhere=True):
    """The dotted names that a file imports, anywhere or at its top level only."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree) if anywhere else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, modules):
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def needs_tfx(test_file):
    """Whether a test file's own top-level imports name something outside the core.

    Imports are not followed. So when the package or a shared helper comes to need a framework, the core's
    tests fail, and are not skipped.
    """
    return any(within(name, _OUTSIDE_THE_CORE) for name in imports(test_file, anywhere=False))
