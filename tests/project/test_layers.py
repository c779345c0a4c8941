"""The package's layers, as docs/architecture.md lists them, and the packages that it declares."""

import re
import sys

import pytest
from packaging.requirements import Requirement

from tests.support.imports import FRAMEWORKS, PACKAGE, ROOT, SHELL, imports, needs_tfx, within
from tfx_balance import extras

try:
    import tomllib
except ImportError:
    import tomli as tomllib

# What each layer builds on. It may import those layers, all that they may, and the small top-level modules.
BUILDS_ON = {
    "planning": [],
    "batching": [],
    "evaluation": [],
    "records": ["planning"],
    "storage": [],
    "artifact": ["records", "storage"],
    "reading": ["artifact", "batching"],
    "writing": ["inputs"],
    "inputs": ["artifact"],
    "reporting": ["artifact"],
    "engine": ["inputs", "reporting", "writing"],
    "standalone": ["engine", "reading"],
    "cli": ["standalone"],
    "components": ["evaluation", "standalone"],
}
# A report is made from the writer's outcome.
EXCEPTIONS = {"reporting": {"tfx_balance.writing.outcome"}}

# The modules that import the libraries of the extra `stores`.
STORES = {f"tfx_balance.storage.{name}" for name in ("buckets", "objects")}

MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def layer(module):
    return module.split(".")[1]


def below(name):
    return {each for lower in BUILDS_ON.get(name, ()) for each in (lower, *below(lower))}


def declared(extra=None):
    """The distributions that the core or one of its extras names."""
    lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    needs = [Requirement(line) for line in lines]
    return {need.name for need in needs}.union(*(declared(each) for need in needs for each in need.extras))


def distributions(names):
    """Those that give the imported names."""
    outside = (name for name in names if not within(name, {*sys.stdlib_module_names, "tfx_balance"}))
    tops = {re.match(r"(google\.)?\w+", name)[0] for name in outside}
    other = {"absl": "absl-py", "dateutil": "python-dateutil", "google.protobuf": "protobuf"}
    return {other.get(top, re.sub("[._]", "-", top).lower()) for top in tops}


def test_a_layer_imports_only_what_it_builds_on():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= BUILDS_ON.keys()
    assert not [
        (module, used)
        for module, path in MODULES.items()
        for used in imports(path)
        if used.startswith("tfx_balance.")
        and layer(used) in BUILDS_ON.keys() - {layer(module), *below(layer(module))}
        and not within(used, EXCEPTIONS.get(layer(module), ()))
    ]


def test_the_lowest_layers_need_only_numpy_and_scipy():
    lowest = [
        path for module, path in MODULES.items() if not below(layer(module)) and layer(module) != "storage"
    ]
    assert distributions(used for path in lowest for used in imports(path)) <= {
        "numpy",
        "scipy",
        "typing-extensions",
    }


def test_the_core_loads_no_framework():
    assert all(any(within(module, [part]) for module in MODULES) for part in SHELL | STORES)
    assert not declared() & distributions(FRAMEWORKS)
    assert not [
        (module, used)
        for module, path in MODULES.items()
        if not within(module, SHELL)
        for used in imports(path, anywhere=False)
        if within(used, FRAMEWORKS)
    ]


@pytest.mark.parametrize("optional", [SHELL, STORES], ids=["tfx", "stores"])
def test_the_core_loads_an_optional_part_only_when_it_is_needed(optional):
    assert not [
        (module, used)
        for module, path in MODULES.items()
        if not within(module, optional)
        for used in imports(path, anywhere=False)
        if within(used, optional)
    ]


def test_every_package_that_a_module_loads_is_declared():
    def allowed(module):
        needed = ["tfx", "dask"] if within(module, SHELL) else ["stores"] if within(module, STORES) else []
        return declared().union(*map(declared, needed))

    undeclared = {
        module: distributions(imports(path, anywhere=within(module, SHELL | STORES))) - allowed(module)
        for module, path in MODULES.items()
    }
    assert not {module: names for module, names in undeclared.items() if names}


def test_each_extra_installs_the_modules_that_show_it():
    for extra, modules in extras.MODULES.items():
        assert distributions(modules) <= declared(extra)


def test_no_test_file_imports_another():
    assert not [
        (path.name, used)
        for path in (ROOT / "tests").rglob("*.py")
        for used in imports(path)
        if used.startswith("tests.") and not within(used, ["tests.support", "tests.modules"])
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import tensorflow as tf", True),
        ("from tfx_balance import ClassBalancer, balance", True),
        ("from tests.support import components", True),
        ("from tfx_balance import balance", False),
        ("from tensorflow_metadata.proto.v0 import schema_pb2", False),
        ("def test():\n    import tensorflow", False),
    ],
)
def test_only_its_own_imports_take_a_test_file_out_of_the_core(tmp_path, text, expected):
    (tmp_path / "test_it.py").write_text(text)
    assert needs_tfx(tmp_path / "test_it.py") == expected
