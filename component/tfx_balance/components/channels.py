"""The channel through which a ClassBalancer finds its own output of an earlier run."""

from tfx import types
from tfx.dsl.components.base import base_node
from tfx.dsl.components.common import resolver
from tfx.types import channel, standard_artifacts

from tfx_balance.components.wiring import BALANCED
from tfx_balance.errors import BalanceError


def previous_splits() -> resolver.Resolver:
    """A plain Resolver, since the launcher knows resolvers by their exact class."""
    return resolver.Resolver(LatestIfAnyStrategy, examples=_EarlierOutputs()).with_id("PreviousSplits")


class LatestIfAnyStrategy(resolver.ResolverStrategy):
    """The latest artifact, or none.

    TFX's LatestArtifactStrategy counts an empty channel as a failure, and on Kubeflow v2 it ignores which
    component made an artifact. That runner refuses to compile this one.
    """

    def resolve_artifacts(
        self, store: object, input_dict: dict[str, list[types.Artifact]]
    ) -> dict[str, list[types.Artifact]]:
        return {key: sorted(found, key=lambda each: each.id)[-1:] for key, found in input_dict.items()}


class _EarlierOutputs(types.Channel):
    """All outputs of one balancer. Its id is read late, since `with_id` comes after the constructor."""

    def __init__(self) -> None:
        super().__init__(type=standard_artifacts.Examples, output_key=BALANCED)
        self.balancer: base_node.BaseNode | None = None

    @property
    def producer_component_id(self) -> str | None:
        return self.balancer and self.balancer.id


def look_back_at(balancer: base_node.BaseNode, previous: types.BaseChannel) -> None:
    """If `previous` comes from `previous_splits`, points that resolver at the balancer."""
    for source in _sources(previous):
        if isinstance(source, _EarlierOutputs):
            if source.balancer is not None:
                raise BalanceError(
                    "This resolver already serves another ClassBalancer. Make one for each, "
                    "and tell them apart with with_id."
                )
            source.balancer = balancer


def check_previous_runs(balancer: base_node.BaseNode) -> None:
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
    if isinstance(producer, resolver.Resolver):
        return _sources(producer.raw_inputs[given.output_key])
    if isinstance(given, channel.UnionChannel):
        return [source for each in given.channels for source in _sources(each)]
    return [given]
