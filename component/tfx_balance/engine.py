"""The one engine under `ClassBalancer`, `balance` and the command."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tfx_balance.artifact import manifest
from tfx_balance.inputs import examples
from tfx_balance.planning.settings import Settings
from tfx_balance.records.parts import Part
from tfx_balance.records.values import ValueType
from tfx_balance.reporting import outputs as reports
from tfx_balance.reporting.statistics import tasks as statistics_tasks
from tfx_balance.writing import write
from tfx_balance.writing.assign import Input
from tfx_balance.writing.runners import Runner

if TYPE_CHECKING:
    from tensorflow_metadata.proto.v0 import schema_pb2


class Outputs(NamedTuple):
    """The folder of each output."""

    balanced_examples: str
    class_statistics: str
    anomalies: str
    class_report: str


def held_types(previous: Sequence[str]) -> dict[str, ValueType]:
    """The type that each feature had in the input of these artifacts."""
    found = (manifest.load(root).origin.types for root in previous)
    return {name: kind for types in found for name, kind in types.items() if kind}


def run(
    settings: Settings,
    splits: dict[str, list[Part]],
    outputs: Outputs,
    runner: Runner,
    *,
    schema: "schema_pb2.Schema | None" = None,
    previous: Sequence[str] = (),
    transform: str | None = None,
    artifacts: Sequence[str] = (),
    spans: Mapping[str, Sequence[int]] | None = None,
    unheld_groups: bool = False,
) -> dict[str, Any]:
    """Balances the parts of the input's splits, writes all four outputs, and returns the report.

    Args:
        previous: The roots of earlier `balanced_examples` whose placements hold.
        transform: A digest of the Transform graph that encoded the input, if one did.
        artifacts: The roots of the Examples artifacts whose splits these are.
        spans: By split, the span of each part. Of the records with one id, that of the highest span is kept.
        unheld_groups: The input's splits were cut by group, without `previous`.
    """
    root, statistics, anomalies, report = (folder.rstrip("/") for folder in outputs)
    ordered = {name: splits[name] for name in examples.in_order(splits)}
    upstream = [(each, manifest.load(each)) for each in artifacts if manifest.is_artifact(each)]
    given = Input(ordered, spans or {}, transform, schema, upstream, unheld_groups)
    settings = given.with_weights(settings)
    tasks = functools.partial(statistics_tasks, settings=settings, schema=schema)
    with write.writing(root, given, settings, previous, tasks, runner) as outcome:
        return reports.write(outcome, settings, statistics, anomalies, report, root)
