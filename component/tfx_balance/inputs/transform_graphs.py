"""A digest of what a Transform graph computes, which leaves out how one run happened to name and store it.

Two runs of one `preprocessing_fn` write different bytes: function names hold counters, and tables and assets
hold temporary paths. So each node is known here by its operation, its attributes and the digests of its
inputs, as in a Merkle tree, and an asset by its content. Equal digests mean equal encodings. The converse
can fail, as when a mean differs in its last bit, and then artifacts are merely not pooled.
"""

import graphlib
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from tfx_balance.storage import files

# Besides those that start with "_", these attributes say where and how a node runs, and not what it gives.
_INCIDENTAL = ("shared_name", "container", "config_proto", "executor_type")


def digest(transform_graph: str) -> str | None:
    """The digest of a `transform_graph` artifact, or None if the folder holds no whole graph that has one."""
    folder = f"{transform_graph}/transform_fn"
    try:
        saved = files.read(f"{folder}/saved_model.pb")
        # The message's class cannot be imported without TensorFlow.
        from tensorflow.core.protobuf import saved_model_pb2

        meta_graphs = saved_model_pb2.SavedModel.FromString(saved).meta_graphs
        return _meta_graph(meta_graphs[0], folder) if meta_graphs else None
    # Only the loops of TensorFlow 1 make cycles.
    except (FileNotFoundError, DecodeError, graphlib.CycleError):
        return None


def _meta_graph(meta_graph: Any, folder: str) -> str:
    assets = {
        _node_name(asset.tensor_info.name): _file(f"{folder}/assets/{asset.filename}")
        for asset in _assets(meta_graph)
    }
    graph = meta_graph.graph_def
    nodes = _Hasher(graph.library.function).nodes(graph.node, assets)
    signatures = sorted(
        (name, side, feature, _tensors(info, nodes))
        for name, signature in meta_graph.signature_def.items()
        for side in ("inputs", "outputs")
        for feature, info in getattr(signature, side).items()
    )
    # TensorFlow 2 names the raw features only here.
    functions = meta_graph.object_graph_def.concrete_functions.values()
    raw_features = sorted({_bytes(function.canonicalized_input_signature) for function in functions})
    stored = files.entries(f"{folder}/variables") if files.is_folder(f"{folder}/variables") else []
    variables = [_file(f"{folder}/variables/{entry.name}") for entry in stored if files.visible(entry.name)]
    return _hash(sorted(nodes.values()), signatures, raw_features, variables)


def _assets(meta_graph: Any) -> list[Any]:
    """With `force_tf_compat_v1` they are in a collection."""
    from tensorflow.core.protobuf import meta_graph_pb2

    packed = meta_graph.collection_def["saved_model_assets"].any_list.value
    return [*meta_graph.asset_file_def, *(meta_graph_pb2.AssetFileDef.FromString(a.value) for a in packed)]


def _tensors(info: Any, nodes: Mapping[str, str]) -> list[str]:
    """The digests of a dense, sparse or ragged tensor's parts."""
    sparse = info.coo_sparse
    names = [info.name, sparse.values_tensor_name, sparse.indices_tensor_name, sparse.dense_shape_tensor_name]
    names += [component.name for component in info.composite_tensor.components]
    return [_edge(name, nodes) for name in names if name]


class _Hasher:
    def __init__(self, library: Iterable[Any]) -> None:
        self._library = {function.signature.name: function for function in library}
        self._functions: dict[str, str] = {}

    def nodes(self, nodes: Iterable[Any], given: Mapping[str, str]) -> dict[str, str]:
        """The digest of each node by name. Those of a function's arguments and of assets are given."""
        by_name = {node.name: node for node in nodes}
        needs = {name: [_node_name(edge) for edge in node.input] for name, node in by_name.items()}
        digests = dict(given)
        for name in graphlib.TopologicalSorter(needs).static_order():
            if name not in digests:
                digests[name] = self._node(by_name[name], digests)
        return digests

    def _node(self, node: Any, digests: Mapping[str, str]) -> str:
        attributes = sorted(
            (name, self._attribute(value))
            for name, value in node.attr.items()
            if not name.startswith("_") and name not in _INCIDENTAL
        )
        inputs = [_edge(edge, digests) for edge in node.input if not edge.startswith("^")]
        waits_for = sorted(_edge(edge, digests) for edge in node.input if edge.startswith("^"))
        # Only its name tells one table or placeholder from another.
        name = node.name if not inputs and node.op not in ("Const", "NoOp") else None
        operation = self._function(node.op) if node.op in self._library else node.op
        return _hash(operation, name, attributes, inputs, waits_for)

    def _attribute(self, value: Any) -> object:
        called = [value.func] if value.HasField("func") else value.list.func
        return [self._function(function.name) for function in called] or _bytes(value)

    def _function(self, name: str) -> str:
        if name not in self._functions:
            function = self._library[name]
            arguments = {arg.name: _hash(i, arg.type) for i, arg in enumerate(function.signature.input_arg)}
            nodes = self.nodes(function.node_def, arguments)
            results = [_edge(function.ret[arg.name], nodes) for arg in function.signature.output_arg]
            self._functions[name] = _hash(sorted(nodes.values()), results)
        return self._functions[name]


def _node_name(edge: str) -> str:
    """An edge is "node", "node:1", "node:output:1" or, where only the order matters, "^node"."""
    return edge.removeprefix("^").partition(":")[0]


def _edge(edge: str, digests: Mapping[str, str]) -> str:
    return f"{digests[_node_name(edge)]}:{edge.partition(':')[2]}"


def _bytes(message: Any) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _file(path: str) -> str:
    content = hashlib.sha256()
    with files.open_read(path) as stream:
        while piece := stream.read(1 << 22):
            content.update(piece)
    return content.hexdigest()
