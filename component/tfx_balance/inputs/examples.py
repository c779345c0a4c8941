"""Examples artifacts, read without TFX: the files of their splits, and whether Transform encoded them alike.

Records may be pooled only if a number means the same in all of them, so each artifact gets a digest of what its
Transform graph computes.
"""

import graphlib
import hashlib
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from tfx_balance import extras, labels
from tfx_balance.artifact import layout, manifest
from tfx_balance.errors import BalanceError
from tfx_balance.storage import files

_BEAM_ATTEMPT = "beam-temp-"
_SHARD = re.compile(r".*-\d{5,}-of-(\d{5,})(\..*)?")

# Transform gives this name to its output of Examples, and starts the name of each file in it the same way.
TRANSFORMED = "transformed_examples"
_GRAPH = "transform_graph"
_NO_GRAPH = "no-graph-"

# Besides those that start with "_", these attributes say where and how a node runs, and not what it gives.
_INCIDENTAL = ("shared_name", "container", "config_proto", "executor_type")


def split_names(root: str) -> list[str]:
    """The splits that have a folder, in the order of `in_order`."""
    folders = [entry.name for entry in files.entries(root) if entry.is_folder]
    prefix = layout.SPLIT_PREFIX
    return in_order(name.removeprefix(prefix) for name in folders if name.startswith(prefix))


def in_order(splits: Iterable[str]) -> list[str]:
    """Puts "train" first and sorts the rest. Transform lists its splits in an order that changes."""
    return sorted(splits, key=lambda name: (name != "train", name))


def split_files(folder: str) -> list[str]:
    """The files of a split, without litter and without what a failed attempt at writing it left behind."""
    try:
        found = [entry for entry in files.entries(folder) if files.visible(entry.name)]
    except FileNotFoundError:
        raise BalanceError(
            f"The input names a split, but {folder} is missing. Restore or rerun it."
        ) from None
    names = [entry.name for entry in found if not entry.is_folder]
    for inner in (entry.name for entry in found if entry.is_folder):
        if not inner.startswith(_BEAM_ATTEMPT):
            raise BalanceError(
                f"{folder} holds the folder {labels.quoted(inner)}, but a split holds only files. "
                "Move its files up into the split, or move it away."
            )
        if not _all_shards(names):
            raise BalanceError(
                f"{folder} holds Beam's temporary folder {labels.quoted(inner)} and lacks some of its shards, "
                "so the run that wrote it did not finish. Run that component again."
            )
    return [f"{folder}/{name}" for name in names]


def _all_shards(names: Sequence[str]) -> bool:
    totals = [int(match[1]) for match in map(_SHARD.fullmatch, names) if match]
    return bool(names) and all(total <= len(totals) for total in totals)


def transform_digest(root: str, paths: Sequence[str] | None = None) -> str | None:
    """Names the encoding of records that came through Transform, and is None for all others.

    Equal digests mean equal encodings. Where the graph cannot be found, the digest stands for these very
    files, so that they are pooled with no others.

    Args:
        paths: The files that hold the records, if they are not those of the `Split-<name>/` folders.
    """
    root = root.rstrip("/")
    if manifest.is_artifact(root):
        return manifest.load(root).origin.transform
    if paths is None:
        paths = [path for name in split_names(root) for path in split_files(layout.split_folder(root, name))]
    folders = {folder for folder, name in map(posixpath.split, paths) if name.startswith(f"{TRANSFORMED}-")}
    if not folders:
        return None
    for graph in _graph_folders(root):
        if found := _graph_digest(graph):
            return found
    return _NO_GRAPH + manifest.digest({folder: files.entries(folder) for folder in folders})


def _graph_folders(root: str) -> list[str]:
    """Where the run that wrote the examples left its graph.

    Kubeflow v2 writes `<task>/<output>`, and the other orchestrators `<component>/<output>/<execution>`. Given
    several inputs, Transform adds a numbered folder of examples for each.
    """
    match = re.fullmatch(rf"(.*/|){TRANSFORMED}(/\d+)?(/\d+)?", root, re.DOTALL)
    if match is None:
        return []
    graphs = f"{match[1]}{_GRAPH}"
    return [graphs + match[2], graphs] if match[2] else [graphs]


def common_transform(paths_by_root: Mapping[str, Sequence[str]]) -> str | None:
    """The `transform_digest` that all these artifacts have. Refuses any other mix."""
    digests = {root: transform_digest(root, paths) for root, paths in paths_by_root.items()}
    root_of = {digest: root for root, digest in digests.items()}
    if len(root_of) <= 1:
        return next(iter(root_of), None)
    (digest, root), (other_digest, other) = list(root_of.items())[:2]
    if digest is None or other_digest is None:
        cause = f"Transform encoded only {other if digest is None else root}"
    elif digest.startswith(_NO_GRAPH) or other_digest.startswith(_NO_GRAPH):
        cause = f"the {_GRAPH} beside {root if digest.startswith(_NO_GRAPH) else other} cannot be read"
    else:
        cause = "different Transform graphs encoded them"
    raise BalanceError(
        f"{root} and {other} cannot be pooled: {cause}, so one number may mean two things. Resolve the spans "
        "before Transform, so that one run of it encodes them all, and give ClassBalancer that run's output."
    )


def _graph_digest(transform_graph: str) -> str | None:
    """The digest of a `transform_graph` artifact, or None if the folder holds no whole graph that has one.

    Two runs of one `preprocessing_fn` write different bytes: function names hold counters, and tables and assets
    hold temporary paths. So each node is known here by its operation, its attributes and the digests of its
    inputs, as in a Merkle tree, and an asset by its content. Equal digests mean equal encodings. The converse
    can fail, as when a mean differs in its last bit, and then artifacts are merely not pooled.
    """
    folder = f"{transform_graph}/transform_fn"
    try:
        saved = files.read(f"{folder}/saved_model.pb")
        # The message's class cannot be imported without TensorFlow.
        extras.require("tfx", f"Reading Transform's output, whose graph is in {folder},", only="tensorflow")
        from tensorflow.core.protobuf import saved_model_pb2

        meta_graphs = saved_model_pb2.SavedModel.FromString(saved).meta_graphs
        return _meta_graph_digest(meta_graphs[0], folder) if meta_graphs else None
    # Only the loops of TensorFlow 1 make cycles.
    except (FileNotFoundError, DecodeError, graphlib.CycleError):
        return None


def _meta_graph_digest(meta_graph: Any, folder: str) -> str:
    assets = {
        _node_name(asset.tensor_info.name): _file_digest(f"{folder}/assets/{asset.filename}")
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
    raw_features = sorted({_message_digest(function.canonicalized_input_signature) for function in functions})
    stored = files.entries(f"{folder}/variables") if files.is_folder(f"{folder}/variables") else []
    variables = [
        _file_digest(f"{folder}/variables/{entry.name}") for entry in stored if files.visible(entry.name)
    ]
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
        return [self._function(function.name) for function in called] or _message_digest(value)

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


def _message_digest(message: Any) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _file_digest(path: str) -> str:
    content = hashlib.sha256()
    with files.open_read(path) as stream:
        while piece := stream.read(1 << 22):
            content.update(piece)
    return content.hexdigest()
