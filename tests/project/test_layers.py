"""The package's layers, as docs/architecture.md lists them, and the packages that it declares."""

import ast
import importlib.metadata
import re
import sys
from pathlib import Path

import tfx_balance

PACKAGE = Path(tfx_balance.__file__).parent
LAYERS = [
    {"planning", "batching"},
    {"records"},
    {"artifact"},
    {"reading"},
    {"writing"},
    {"reporting"},
    {"inputs"},
    {"engine"},
    {"standalone"},
    {"cli", "components"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def modules():
    for path in PACKAGE.rglob("*.py"):
        if path != PACKAGE / "__init__.py":
            yield path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path


def height(name):
    """The small modules beside the folders are lowest."""
    return next((i for i, layer in enumerate(LAYERS) if name in layer), -1)


def test_no_layer_imports_a_higher_one_or_its_neighbour():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set().union(*LAYERS)
    wrong = [
        (str(path), used[1])
        for own, path in modules()
        for used in imports(path)
        if used[0] == "tfx_balance" and used[1] != own and height(used[1]) >= max(height(own), 0)
    ]
    assert not wrong


def test_the_lowest_layers_need_no_framework():
    used = {used[0] for own, path in modules() if height(own) <= 0 for used in imports(path)}
    assert used - sys.stdlib_module_names <= {"numpy", "scipy", "tfx_balance", "typing_extensions"}


def test_every_imported_package_is_declared():
    def canonical(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    project = (Path(__file__).parent.parent.parent / "pyproject.toml").read_text()
    declared = set(
        map(canonical, re.findall(r'^    "(\w[^"]*)",', project.partition("examples = [")[0], re.M))
    )
    distributions = importlib.metadata.packages_distributions()
    used = (
        {used[0] for _, path in modules() for used in imports(path)}
        - sys.stdlib_module_names
        - {"tfx_balance"}
    )
    assert not {name for name in used if not declared & set(map(canonical, distributions.get(name, [name])))}
