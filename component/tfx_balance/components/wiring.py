"""Follows a pipeline's channels, to see what no single component can see when it runs.

That is what lies upstream of a ClassBalancer, whether an Evaluator goes around its cut, and the channel through which
it finds its own output of an earlier run.
"""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tfx import components, types
from tfx.dsl.components.base.base_node import BaseNode
from tfx.dsl.components.common.resolver import (
    RESOLVER_CONFIG,
    RESOLVER_STRATEGY_CLASS,
    Resolver,
    ResolverStrategy,
)
from tfx.dsl.placeholder.placeholder import Placeholder
from tfx.proto import range_config_pb2
from tfx.types import channel, standard_artifacts

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.examples import TRANSFORMED
from tfx_balance.planning.settings import Role, with_role

BALANCED = "balanced_examples"

# The inputs through which a model learns from records.
_LEARNED_FROM = (standard_artifacts.Examples, standard_artifacts.Model, standard_artifacts.HyperParameters)


class Output(NamedTuple):
    """One output of a component. `node` is None where a channel names a producer that is not in sight."""

    node: BaseNode | None
    node_id: str | None
    key: str | None

    def __str__(self) -> str:
        return f"{self.node_id}.outputs[{self.key!r}]" if self.node else "a channel of earlier artifacts"

    @property
    def is_balanced(self) -> bool:
        return self.node is not None and self.key == BALANCED and "label_key" in self.properties

    @property
    def has_new_splits(self) -> bool:
        return self.is_balanced and any(json.loads(self.properties[name]) for name in with_role(Role.CUT))

    @property
    def inputs(self) -> Mapping[str, types.BaseChannel]:
        return self.node.inputs if self.node else {}

    @property
    def properties(self) -> dict[str, Any]:
        """From the spec, since asking a ClassBalancer itself starts these checks."""
        spec = getattr(self.node, "spec", None)
        return dict(spec.exec_properties) if spec else {}


@dataclasses.dataclass(frozen=True)
class Flow:
    """Records that go from an output to some channel downstream.

    Attributes:
        spans: The first and last span that the resolvers on the way let through.
        filtered: A component of the user's is on the way, which may hold any records back.
    """

    source: Output
    spans: tuple[float, float] = (-math.inf, math.inf)
    filtered: bool = False

    def meets(self, other: "Flow") -> bool:
        """Whether both carry some of the same records. Two filters are trusted to have chosen different ones."""
        overlap = self.spans[0] <= other.spans[1] and other.spans[0] <= self.spans[1]
        return self.source == other.source and overlap and not (self.filtered and other.filtered)


class Wiring:
    """The components that are joined to those of `start`, by the pipeline's edges or by their input channels."""

    def __init__(self, start: list[BaseNode]) -> None:
        found, waiting = set(), list(start)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                given = node.raw_inputs if isinstance(node, Resolver) else node.inputs
                waiting += [*node.upstream_nodes, *node.downstream_nodes]
                waiting += [producer for each in given.values() for producer in _producers(each)]
        self.nodes: list[BaseNode] = sorted(found, key=lambda node: node.id)

    def flows(
        self, given: types.BaseChannel, stop_at: Callable[[Output], bool] = lambda _: False
    ) -> list[Flow]:
        """Every output upstream whose records reach the channel, nearest first, and none behind `stop_at`."""
        found = [Flow(output) for output in self._outputs(given)]
        for flow in found:
            if not stop_at(flow.source):
                found += [each for each in self._step_back(flow) if each not in found]
        return found

    def _outputs(self, given: types.BaseChannel) -> list[Output]:
        if isinstance(given, channel.UnionChannel):
            return [output for each in given.channels for output in self._outputs(each)]
        if isinstance(given, channel.OutputChannel):
            return [Output(given.producer_component, given.producer_component_id, given.output_key)]
        # Any other channel is a query, which finds what each matching component made in this run or an earlier one.
        is_plain = isinstance(given, types.Channel)
        node_id, key = (given.producer_component_id, given.output_key) if is_plain else (None, None)
        ids = {node_id} - {None} if is_plain else given.get_data_dependent_node_ids()
        matching = [
            Output(node, node.id, name)
            for node in self.nodes
            if node.id in ids or (is_plain and not ids and not isinstance(node, Resolver))
            for name, output in node.outputs.items()
            if output.type is given.type and key in (None, name)
        ]
        return matching or [Output(None, node_id, key)] * is_plain

    def _step_back(self, flow: Flow) -> Iterator[Flow]:
        if (node := flow.source.node) is None:
            return
        spans = flow.spans
        if isinstance(node, Resolver):
            inputs, chosen = [node.raw_inputs[flow.source.key]], _spans_of(node)
            is_filter = chosen is None
            spans = (max(spans[0], chosen[0]), min(spans[1], chosen[1])) if chosen else spans
        elif flow.source.is_balanced or isinstance(node, components.Transform):
            inputs, is_filter = [node.inputs["examples"]], False
        else:
            makes_examples = node.outputs[flow.source.key].type is standard_artifacts.Examples
            kinds = (standard_artifacts.Examples,) if makes_examples else _LEARNED_FROM
            inputs, is_filter = [each for each in node.inputs.values() if each.type in kinds], makes_examples
        for given in inputs:
            yield from (Flow(output, spans, flow.filtered or is_filter) for output in self._outputs(given))


def _producers(given: types.BaseChannel) -> list[BaseNode]:
    if isinstance(given, channel.UnionChannel):
        return [producer for each in given.channels for producer in _producers(each)]
    return [given.producer_component] if isinstance(given, channel.OutputChannel) else []


def _spans_of(resolver: Resolver) -> tuple[float, float] | None:
    """The first and last span that it may choose, or None if that is up to the user's code or a runtime value."""
    strategy = resolver.exec_properties.get(RESOLVER_STRATEGY_CLASS)
    config = resolver.exec_properties.get(RESOLVER_CONFIG, {})
    chosen = config.get("range_config", range_config_pb2.RangeConfig())
    is_stock = strategy is None or strategy.__module__.startswith("tfx.")
    if not is_stock or not isinstance(chosen, range_config_pb2.RangeConfig):
        return None
    if chosen.HasField("static_range"):
        return chosen.static_range.start_span_number, chosen.static_range.end_span_number
    return chosen.rolling_range.start_span_number, math.inf


class Upstream:
    """What the wiring shows of the examples that a ClassBalancer is given."""

    def __init__(self, examples: types.BaseChannel) -> None:
        self._flows = functools.partial(Wiring(_producers(examples)).flows, examples)

    def _nearest(self, is_wanted: Callable[[Output], bool]) -> list[Output]:
        return [flow.source for flow in self._flows(is_wanted) if is_wanted(flow.source)]

    @property
    def is_transformed(self) -> bool:
        """Through an Importer this does not show, and the executor looks at the files."""
        return any(flow.source.key == TRANSFORMED and not flow.filtered for flow in self._flows())

    @property
    def has_unheld_groups(self) -> bool:
        """Whether the splits come from a ClassBalancer that cuts groups anew on every run, having no `previous`."""
        return any(
            json.loads(cut.properties["group_key"]) and "previous" not in cut.inputs
            for cut in self._nearest(lambda output: output.has_new_splits)
        )

    def weights(self, given: str | None) -> tuple[str, bool] | None:
        """The feature in which the nearest ClassBalancer leaves its weights, and whether it wrote them.

        If a name is `given`, no other counts, since a Transform may have renamed the feature.
        """
        nearest = [each.properties for each in self._nearest(lambda output: output.is_balanced)]
        names = {each.get("sample_weight_key") or each.get("weight_key") for each in nearest}
        if len(found := sorted(name for name in names if name and given in (None, name))) > 1:
            raise BalanceError(
                f"The ClassBalancers upstream leave their weights in different features, {labels.listed(found)}. "
                f"Give them all the same {arg('sample_weight_key')}."
            )
        return (found[0], any(each.get("sample_weight_key") for each in nearest)) if found else None


def check_evaluators(balancer: BaseNode) -> None:
    """Refuses an Evaluator unless its examples and its model's are on the same side of the balancer's cut."""
    if not (cut := Output(balancer, balancer.id, BALANCED)).has_new_splits:
        return
    wiring = Wiring([balancer])

    def is_cut(output: Output) -> bool:
        return output.is_balanced and _cut_of(output) == _cut_of(cut)

    pooled = wiring.flows(balancer.inputs["examples"], is_cut)

    def side(given: types.BaseChannel) -> tuple[bool, Output | None]:
        """Whether records reach the channel through the cut, and the output from which some go around it."""
        flows = wiring.flows(given, is_cut)
        around = (
            a.source for a, b in itertools.product(flows, pooled) if a.meets(b) and not is_cut(a.source)
        )
        return any(is_cut(flow.source) for flow in flows), next(around, None)

    for evaluator in (node for node in wiring.nodes if isinstance(node, components.Evaluator)):
        if evaluator.inputs.get("model") is None:
            continue
        (trained_after, trained_before), (scored_after, scored_before) = (
            side(evaluator.inputs[name]) for name in ("model", "examples")
        )
        if trained_after and scored_before:
            raise BalanceError(
                f"{balancer.id} cuts new splits and the model learns from them, but {evaluator.id} scores it on "
                f"records that come from {scored_before} without passing that cut. Many of those are now in the "
                f"train split. Give {evaluator.id} examples={cut}, or a later output that is made from it. "
                "Records that are held out need an ExampleGen of their own."
            )
        if scored_after and trained_before:
            raise BalanceError(
                f"{balancer.id} cuts new splits and {evaluator.id} scores the model on them, but the model learns "
                f"from records that come from {trained_before} without passing that cut. Many of those are now in "
                f"the eval split. Give Trainer and Tuner, or the Transform before them, examples={cut}."
            )


def _cut_of(output: Output) -> tuple[Any, ...]:
    """Two balancers cut the same splits if this is equal."""
    properties = {
        # Comparing two placeholders would make a third, and give no answer.
        name: id(value) if isinstance(value, Placeholder) else value
        for name, value in output.properties.items()
        if name not in with_role(Role.AFTER_CUT)
    }
    return output.inputs["examples"], "previous" in output.inputs, properties


class LatestIfAnyStrategy(ResolverStrategy):
    """The latest artifact, or none.

    TFX's LatestArtifactStrategy counts an empty channel as a failure, and on Kubeflow v2 it ignores which
    component made an artifact. That runner refuses to compile this one.
    """

    def resolve_artifacts(
        self, store: object, input_dict: dict[str, list[types.Artifact]]
    ) -> dict[str, list[types.Artifact]]:
        return {key: sorted(found, key=lambda each: each.id)[-1:] for key, found in input_dict.items()}


class EarlierOutputs(types.Channel):
    """All outputs of one balancer. Its id is read late, since `with_id` comes after the constructor."""

    def __init__(self) -> None:
        super().__init__(type=standard_artifacts.Examples, output_key=BALANCED)
        self.balancer: BaseNode | None = None

    @property
    def producer_component_id(self) -> str | None:
        return self.balancer and self.balancer.id


def look_back_at(balancer: BaseNode, previous: types.BaseChannel) -> None:
    """If `previous` comes from `previous_splits`, points that resolver at the balancer."""
    for source in _sources(previous):
        if isinstance(source, EarlierOutputs):
            if source.balancer is not None:
                raise BalanceError(
                    "This resolver already serves another ClassBalancer. Make one for each, "
                    "and tell them apart with with_id."
                )
            source.balancer = balancer


def check_previous_runs(balancer: BaseNode) -> None:
    """TFX takes an optional input whose producer is not in the pipeline for an empty one, on every day."""
    producer = getattr(balancer.inputs.get("previous"), "producer_component", None)
    # A notebook runs components one by one, and gives them no upstream nodes at all.
    if (
        producer
        and balancer.upstream_nodes
        and producer.id not in {node.id for node in balancer.upstream_nodes}
    ):
        raise BalanceError(
            f"{balancer.id} takes previous from {producer.id}, which is not in the pipeline, so its splits "
            "would not hold. Add it to the pipeline's components."
        )


def _sources(given: types.BaseChannel) -> list[types.BaseChannel]:
    """The channels behind unions and resolvers."""
    producer = getattr(given, "producer_component", None)
    if isinstance(producer, Resolver):
        return _sources(producer.raw_inputs[given.output_key])
    if isinstance(given, channel.UnionChannel):
        return [source for each in given.channels for source in _sources(each)]
    return [given]
