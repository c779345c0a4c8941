"""Follows a pipeline's channels, to see what no single component can see when it runs.

That is what lies upstream of a ClassBalancer, whether an Evaluator goes around its cut, whether an earlier model may
have seen what it holds out, and the channel through which it finds its own output of an earlier run.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tfx import components, types
from tfx.dsl.components.base.base_node import BaseNode
from tfx.dsl.components.common.importer import SOURCE_URI_KEY, Importer
from tfx.dsl.components.common.resolver import (
    RESOLVER_CONFIG,
    RESOLVER_STRATEGY_CLASS,
    Resolver,
    ResolverStrategy,
)
from tfx.dsl.placeholder.placeholder import Placeholder
from tfx.orchestration.pipeline import Pipeline
from tfx.proto import range_config_pb2
from tfx.types import channel, standard_artifacts

from tfx_balance import labels
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.examples import TRANSFORMED
from tfx_balance.planning.settings import Role, Settings, with_role

BALANCED = "balanced_examples"

# The inputs through which a model learns from records.
_LEARNED_FROM = (standard_artifacts.Examples, standard_artifacts.Model, standard_artifacts.HyperParameters)

# These lead into a sub-pipeline and out of it, and stand for the channel that they wrap.
_WRAPPERS = (channel.PipelineInputChannel, channel.PipelineOutputChannel)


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
    def loses_natural_totals(self) -> bool:
        """Whether a balancer's `per_class` drops a class, or repeats or samples records without writing weights."""
        given = {name: value for name, value in self.properties.items() if isinstance(value, str | int)}
        # What is known only at run time may be any count.
        settings = Settings.from_properties({"per_class": "max"} | given)
        per_class = settings.per_class
        if not settings.balance_splits or per_class is None or (per_class == "auto" and settings.multi_label):
            return False
        return not settings.sample_weight_key or (isinstance(per_class, dict) and 0 in per_class.values())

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
                waiting += node.components if isinstance(node, Pipeline) else []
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
        if parts := _parts(given):
            return [output for each in parts for output in self._outputs(each)]
        if isinstance(given, channel.OutputChannel):
            return [Output(given.producer_component, given.producer_component_id, given.output_key)]
        # Any other channel is a query, which finds what each matching component made in this run or an earlier one.
        is_plain = isinstance(given, types.Channel)
        node_id, key = (given.producer_component_id, given.output_key) if is_plain else (None, None)
        ids = {node_id} - {None}
        # A resolver function over a sub-pipeline's input has no answer until that pipeline is made.
        with contextlib.suppress(ValueError):
            ids = ids if is_plain else given.get_data_dependent_node_ids()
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


def _parts(given: types.BaseChannel) -> list[types.BaseChannel]:
    """The channels that this one only hands on, if it is of that kind."""
    if isinstance(given, _WRAPPERS):
        return [given.wrapped]
    return list(given.channels) if isinstance(given, channel.UnionChannel) else []


def _producers(given: types.BaseChannel) -> list[BaseNode]:
    if parts := _parts(given):
        return [producer for each in parts for producer in _producers(each)]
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

    @property
    def imported(self) -> list[str]:
        """The folders that Importers bring in before Transform, so that the executor does not see them."""
        seen = [
            flow.source
            for flow in self._flows(lambda output: output.is_balanced or output.key == TRANSFORMED)
        ]
        behind = self._nearest(lambda output: output.is_balanced or isinstance(output.node, Importer))
        uris = [
            each.node.exec_properties.get(SOURCE_URI_KEY)
            for each in behind
            if each not in seen and isinstance(each.node, Importer)
        ]
        return sorted({uri.rstrip("/") for uri in uris if isinstance(uri, str)})

    def check_natural_totals(self) -> None:
        for each in self._nearest(lambda output: output.is_balanced):
            if each.loses_natural_totals:
                raise BalanceError(
                    f"These examples come from {each}, whose {arg('per_class')} repeats, samples or drops records, "
                    f"so this ClassBalancer would get the natural counts wrong. Give {each.node_id} "
                    f"{arg('per_class', None)}, and balance only in the last one. {arg('keep')} can thin a class "
                    "early, since its weights keep the counts."
                )

    def weights(self, given: str | None) -> tuple[str, bool] | None:
        """The feature in which the nearest ClassBalancer leaves its weights, and whether it wrote them.

        If a name is `given`, no other counts, since a Transform may have renamed the feature. But that balancer's
        own `weight_key` gives way to its sample weights, which alone make up for what it left out.
        """
        nearest = [each.properties for each in self._nearest(lambda output: output.is_balanced)]
        given = None if given in (each.get("weight_key") for each in nearest) else given
        names = {each.get("sample_weight_key") or each.get("weight_key") for each in nearest}
        if len(found := sorted(name for name in names if name and given in (None, name))) > 1:
            raise BalanceError(
                f"The ClassBalancers upstream leave their weights in different features, {labels.listed(found)}. "
                f"Give them all the same {arg('sample_weight_key')}."
            )
        return (found[0], any(each.get("sample_weight_key") for each in nearest)) if found else None

    def check_later_edges(
        self, balancer_id: str, given: str | None, weights: tuple[str, bool] | None
    ) -> None:
        """A resolver may get its upstream edge after the balancer was made, and only that shows what lies behind it.

        Without a Transform between them, the executor finds an earlier balancer by its files.
        """
        if self.is_transformed:
            self.check_natural_totals()
            if self.weights(given) != weights:
                raise BalanceError(
                    f"{balancer_id} was made before the wiring showed that its examples have weights from an earlier "
                    "ClassBalancer, so it would get the natural counts wrong. Call the resolver's add_upstream_node "
                    f"before you make {balancer_id}."
                )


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


def check_earlier_models(balancer: BaseNode) -> None:
    """Refuses a cut that is made anew on every run, where its records meet a model of an earlier one."""
    cut = Output(balancer, balancer.id, BALANCED)
    if not cut.has_new_splits or "previous" in cut.inputs:
        return
    # Under a cut by time, what an earlier run trained on is older than what this one holds out.
    if cut.properties.get("time_key") and not json.loads(cut.properties["group_key"]):
        return
    wiring = Wiring([balancer])
    for node, name in itertools.product(wiring.nodes, ("baseline_model", "base_model")):
        model, examples = node.inputs.get(name), node.inputs.get("examples")
        if model is None or examples is None or not _is_earlier(model):
            continue
        if any(flow.source == cut for flow in wiring.flows(examples, lambda output: output.has_new_splits)):
            raise BalanceError(
                f"The {name} of {node.id} comes from outside this run, and {balancer.id} cuts its splits anew on "
                "every run, so that model may have trained on records that are now held out. Add "
                f"previous = ClassBalancer.previous_splits() to the pipeline, and give {balancer.id} "
                "previous=previous.outputs['examples']. On Kubeflow v2, import the last balanced_examples instead. "
                f"If the model has seen none of these records, pass {arg('previous', False)}."
            )


def _is_earlier(model: types.BaseChannel) -> bool:
    """Whether a model may have learnt before this run: it is found by a query, imported, or made from such a one."""
    for source in _sources(model):
        inputs = (
            source.producer_component.inputs.values() if isinstance(source, channel.OutputChannel) else ()
        )
        learned_from = [each for each in inputs if each.type in _LEARNED_FROM]
        if not learned_from or any(
            _is_earlier(each) for each in learned_from if each.type is standard_artifacts.Model
        ):
            return True
    return False


def _cut_of(output: Output) -> tuple[Any, ...]:
    """Two balancers cut the same splits if this is equal."""
    properties = {
        # Comparing two placeholders would make a third, and give no answer.
        name: id(value) if isinstance(value, Placeholder) else value
        for name, value in output.properties.items()
        # `imported` follows from the examples, and is not there until a compiler has asked that balancer.
        if name not in (*with_role(Role.AFTER_CUT), "imported")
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
            if isinstance(previous, _WRAPPERS):
                raise BalanceError(
                    "previous_splits finds only the outputs of its own pipeline. Put it into the same sub-pipeline "
                    "as its ClassBalancer."
                )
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
    """The channels behind unions, resolvers and the borders of sub-pipelines."""
    producer = getattr(given, "producer_component", None)
    if isinstance(producer, Resolver):
        return _sources(producer.raw_inputs[given.output_key])
    return [source for each in _parts(given) for source in _sources(each)] or [given]
