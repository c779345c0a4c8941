"""The manifest: written last, it makes an artifact whole and vouches for every other file."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from tfx_balance.arrays import Array
from tfx_balance.artifact import files, layout
from tfx_balance.artifact.blocks import INDEX_ENTRY
from tfx_balance.artifact.features import StoredFeatures
from tfx_balance.errors import ArtifactError
from tfx_balance.labels import Label


@dataclasses.dataclass(frozen=True)
class StoredSplit:
    """The plan that a split was written by, with a count for each class, and the sizes of its files."""

    natural: list[int]
    kept: list[int]
    written: list[int]
    shard_sizes: list[int]
    pool_sizes: list[int]
    index_sha256: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    label_key: str
    labels: list[Label]
    y: list[int]
    features: StoredFeatures
    splits: dict[str, StoredSplit]

    def encode(self) -> bytes:
        content = {**vars(self), "splits": {name: vars(split) for name, split in self.splits.items()}}
        document = {"format_version": layout.FORMAT_VERSION, "sha256": _digest(content), "content": content}
        return json.dumps(document).encode()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digest(content: Any) -> str:
    return sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def damaged(path: str, fault: str) -> ArtifactError:
    return ArtifactError(
        f"The artifact is damaged: {path} {fault}. Copy the whole artifact again, or rerun ClassBalancer."
    )


def load(root: str) -> Manifest:
    path = layout.manifest_path(root)
    if not files.gfile.exists(path):
        if any(files.gfile.exists(folder(root)) for folder in (layout.own_folder, layout.scratch_folder)):
            raise damaged(path, "is missing, so the run that wrote it may not have finished")
        raise ArtifactError(
            f"{root} was not written by ClassBalancer, or a later component such as Transform rewrote it. "
            "Put ClassBalancer after Transform, and give Trainer "
            "examples=balancer.outputs['balanced_examples']."
        )
    try:
        document = json.loads(files.read(path))
        version = document["format_version"]
        newer = version > layout.FORMAT_VERSION
        if not newer:
            content = document["content"]
            if version != layout.FORMAT_VERSION or document["sha256"] != _digest(content):
                raise ValueError("wrong checksum or version")
            splits = {name: StoredSplit(**split) for name, split in content["splits"].items()}
            return Manifest(**{**content, "splits": splits})
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"cannot be read ({error})") from error
    raise ArtifactError(
        f"{root} has format version {version}, and this tfx-balance reads up to version "
        f"{layout.FORMAT_VERSION}. Please upgrade tfx-balance."
    )


def load_index(root: str, name: str, split: StoredSplit) -> Array:
    """Checks that all files of a split are there at their full size, and returns its block index."""
    shards = len(split.shard_sizes)
    sizes = {layout.shard_path(root, name, i, shards): size for i, size in enumerate(split.shard_sizes)}
    sizes |= {layout.pool_path(root, name, i): size for i, size in enumerate(split.pool_sizes)}
    for (path, size), found in zip(sizes.items(), files.in_threads(files.size, sizes), strict=True):
        if found != size:
            raise damaged(path, "is missing" if found is None else f"has {found:,} bytes, not {size:,}")
    path = layout.index_path(root, name)
    if not files.gfile.exists(path):
        raise damaged(path, "is missing")
    data = files.read(path)
    if sha256(data) != split.index_sha256:
        raise damaged(path, "fails its checksum")
    index: Array = np.frombuffer(data, INDEX_ENTRY)
    if (index["file"] >= len(split.pool_sizes)).any():
        raise damaged(path, "names a pool file that the manifest does not have")
    return index
