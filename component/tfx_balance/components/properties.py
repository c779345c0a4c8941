"""`Settings` as execution properties: text and integers, which every orchestrator carries."""

import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import json
import logging
import sys
import uuid
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from tfx_balance import strata
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning import arguments
from tfx_balance.planning.settings import FLAGS, PerClass, Settings

_LOG = logging.getLogger(__name__)

_FIELDS = dataclasses.fields(Settings)

# Lists, tuples and dicts travel as JSON.
_AS_JSON = [field.name for field in _FIELDS if field.type is Any]

PROPERTY_TYPES: dict[str, type] = {field.name: int if field.type in (bool, int) else str for field in _FIELDS}


def to_properties(settings: Settings) -> dict[str, str | int]:
    """Equal settings give equal properties, for caching."""
    properties = {**vars(settings), "per_class": _write_per_class(settings.per_class)}
    if settings.split_ratios:
        properties["split_ratios"] = {name: str(ratio) for name, ratio in settings.split_ratios.items()}
    if settings.keep:
        properties["keep"] = {split: _pairs(shares, str) for split, shares in settings.keep.items()}
    if callable(settings.derive_fn):
        properties["derive_fn"] = _import_path(settings.derive_fn)
    properties |= {name: json.dumps(properties[name]) for name in _AS_JSON}
    properties |= {name: int(properties[name]) for name in FLAGS}
    return {name: value for name, value in properties.items() if value is not None}


def from_properties(properties: Mapping[str, Any]) -> Settings:
    values = {name: properties[name] for name in PROPERTY_TYPES if properties.get(name) is not None}
    for name, value in values.items():
        if name in _AS_JSON:
            values[name] = json.loads(value)
        elif isinstance(value, float) and value.is_integer():
            # Kubeflow may hand over an integer as a double.
            values[name] = int(value)
        elif isinstance(value, str) and PROPERTY_TYPES[name] is int:
            # Airflow hands over a runtime parameter as text.
            with contextlib.suppress(ValueError):
                values[name] = int(value)
    if values.get("split_ratios"):
        values["split_ratios"] = {name: Fraction(ratio) for name, ratio in values["split_ratios"].items()}
    for split, pairs in (values.get("keep") or {}).items():
        values["keep"][split] = arguments.from_pairs((name, Fraction(share)) for name, share in pairs)
    return Settings(**values)


def derive_digest(path: str) -> str:
    """Checks the function at an import path, and returns a text that changes with the source of its module.

    A module may exist only where the component runs. Its source is then unknown, so the text is new each time.
    """
    try:
        function = arguments.import_function("derive_fn", path)
    except BalanceError as error:
        if not isinstance(error.__cause__, ModuleNotFoundError):
            raise
        _LOG.warning("%s It is tried again when the component runs, and TFX's cache will not hit.", error)
        return uuid.uuid4().hex
    try:
        inspect.signature(function).bind("rows")
    except TypeError as error:
        raise BalanceError(
            f"{arg('derive_fn', path)} must take one argument, the records' features by name: {error}."
        ) from None
    # The module that the path names may have imported the function from another.
    modules = [importlib.import_module(path.rpartition(".")[0]), inspect.getmodule(function) or function]
    try:
        return hashlib.sha256("".join(map(inspect.getsource, modules)).encode()).hexdigest()
    except (OSError, TypeError):
        return uuid.uuid4().hex


def _write_per_class(per_class: PerClass) -> str:
    return json.dumps(_pairs(per_class, int)) if isinstance(per_class, dict) else str(per_class).lower()


def _pairs(by_stratum: dict[strata.StratumName, Any], write: Callable[[Any], object]) -> list[Any]:
    """As `arguments.from_pairs` reads them."""
    return sorted(((strata.as_text(name), write(value)) for name, value in by_stratum.items()), key=repr)


def _import_path(function: Callable[..., Any]) -> str:
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__qualname__", "")
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not function:
        raise BalanceError(
            f"In a pipeline, {arg('derive_fn')} travels as its import path, and this function has none. Define "
            "it at the top level of a module of its own, and pass it or its path, such as 'labels.derive'."
        )
    return f"{module}.{name}"
