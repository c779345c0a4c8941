"""`Settings` as execution properties: text and integers, which every orchestrator carries."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from tfx_balance import strata
from tfx_balance.planning.settings import FLAGS, PerClass, Settings

_FIELDS = dataclasses.fields(Settings)

# Lists, tuples and dicts travel as JSON.
_AS_JSON = [field.name for field in _FIELDS if field.type is Any]

PROPERTY_TYPES: dict[str, type] = {field.name: int if field.type in (bool, int) else str for field in _FIELDS}


def to_properties(settings: Settings) -> dict[str, str | int]:
    """Equal settings give equal properties, for caching."""
    properties = {**vars(settings), "per_class": _write_per_class(settings.per_class)}
    if settings.split_ratios:
        properties["split_ratios"] = [[name, str(ratio)] for name, ratio in settings.split_ratios.items()]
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
        values["split_ratios"] = {name: Fraction(ratio) for name, ratio in values["split_ratios"]}
    return Settings(**values)


def _write_per_class(per_class: PerClass) -> str:
    """A dict travels as pairs, since a key in JSON cannot be a tuple or None."""
    if not isinstance(per_class, dict):
        return str(per_class).lower()
    pairs = [(strata.as_text(name), total) for name, total in per_class.items()]
    return json.dumps(sorted(pairs, key=repr))
