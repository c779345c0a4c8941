"""A folder laid out as TFX's Examples artifacts are, with a `Split-<name>/` for each split. Needs no TFX."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence

from tfx_balance import labels
from tfx_balance.artifact import layout, manifest
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs import transform_graphs
from tfx_balance.storage import files

_BEAM_ATTEMPT = "beam-temp-"
_SHARD = re.compile(r".*-\d{5,}-of-(\d{5,})(\..*)?")

# Transform gives this name to its output of Examples, and starts the name of each file in it the same way.
TRANSFORMED = "transformed_examples"
_GRAPH = "transform_graph"
_NO_GRAPH = "no-graph-"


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


def refuse_repeats(root: str) -> None:
    if not manifest.is_artifact(root):
        return
    for split in manifest.load(root).splits.values():
        if any(written > kept for written, kept in zip(split.written, split.kept, strict=True)):
            raise BalanceError(
                f"{root} is already balanced, and its repeats would count as records of their own. "
                f"Use the examples that went into it, or give that first run {arg('per_class', None)}."
            )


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
        if found := transform_graphs.digest(graph):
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
    """The `transform_digest` that all these artifacts have. Refuses any other mix, and those that hold repeats."""
    for root in paths_by_root:
        refuse_repeats(root)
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
