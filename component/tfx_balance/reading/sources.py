"""From Trainer's file patterns to checked splits that agree on their classes."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array
from tfx_balance.artifact import files, layout, manifest
from tfx_balance.artifact.manifest import Manifest, StoredSplit
from tfx_balance.batching.recipes import Classes
from tfx_balance.errors import ArtifactError, BalanceError
from tfx_balance.labels import Label
from tfx_balance.reading import specs

FilePattern = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SPLIT = re.compile(rf"(?:(.*)/)?{layout.SPLIT_PREFIX}([\w-]+)/?(?:/\*)?", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Source:
    """One split of one artifact."""

    root: str
    name: str
    manifest: Manifest

    @property
    def split(self) -> StoredSplit:
        return self.manifest.splits[self.name]


@dataclasses.dataclass(frozen=True)
class Sources:
    """Splits that are read as one, and their classes in order of `y`."""

    splits: list[Source]
    classes: Classes
    y: Array

    @classmethod
    def open(cls, file_pattern: FilePattern) -> "Sources":
        patterns = [file_pattern] if isinstance(file_pattern, str | os.PathLike) else list(file_pattern or [])
        if not patterns:
            raise BalanceError("file_pattern is empty. Pass fn_args.train_files or fn_args.eval_files.")
        places = {place for pattern in patterns for place in _places(os.fspath(pattern))}
        # Ordered by content, so batches depend neither on the patterns' order nor on where artifacts lie.
        splits = sorted((_open(*place) for place in places), key=lambda source: manifest.digest(source.split))
        label_by_y = _agree_on_y(splits)
        y = np.array(sorted(label_by_y), np.int64)
        natural, kept = np.zeros_like(y), np.zeros_like(y)
        for source in splits:
            positions = np.searchsorted(y, source.manifest.strata.y)
            natural[positions] += source.split.natural
            kept[positions] += source.split.kept
        if not kept.any():
            raise BalanceError(f"{patterns[0]} has no labelled record. Read a split that has labels.")
        return cls(splits, Classes([label_by_y[number] for number in y.tolist()], natural, kept), y)

    def feature_spec(self) -> dict[str, Any]:
        return {name: specs.to_tensorflow(f) for name, f in self.splits[0].manifest.features.items()}


def _places(pattern: str) -> list[tuple[str, str]]:
    """The (artifact, split name) pairs of a pattern. A path that exists is never read as a glob."""
    match = _SPLIT.fullmatch(pattern)
    if not match:
        raise ArtifactError(
            f"{pattern!r} is not a split of a ClassBalancer artifact. Pass fn_args.train_files as it is, "
            "or a pattern such as '<artifact>/Split-train/*'."
        )
    root = match[1] or "."
    roots = [root] if files.gfile.exists(root) else files.gfile.glob(root)
    if not roots:
        raise ArtifactError(f"{root} does not exist. Check the path of the balanced_examples artifact.")
    return [(root if "://" in root else os.path.abspath(root), match[2]) for root in roots]


def _open(root: str, name: str) -> Source:
    stored = manifest.load(root, [name])
    if name not in stored.splits:
        raise ArtifactError(f"{root} has no split '{name}'. Use one of {labels.listed(list(stored.splits))}.")
    return Source(root, name, stored)


def _agree_on_y(splits: Sequence[Source]) -> dict[int, Label]:
    label_by_y: dict[int, Label] = {}
    y_by_label: dict[Label, int] = {}
    for source in splits:
        if source.manifest.strata.label_key != splits[0].manifest.strata.label_key:
            raise BalanceError(
                f"{source.root} is balanced by {source.manifest.strata.label_key!r}, and {splits[0].root} by "
                f"{splits[0].manifest.strata.label_key!r}. Read only artifacts with one label_key together."
            )
        for label, y in zip(source.manifest.strata.labels, source.manifest.strata.y, strict=True):
            if label_by_y.setdefault(y, label) != label or y_by_label.setdefault(label, y) != y:
                other = label if label_by_y[y] == label else label_by_y[y]
                raise BalanceError(
                    f"The artifacts disagree on y: class {labels.quoted(label)} is {y} in {source.root}, but "
                    f"{labels.quoted(other)} is {y_by_label[other]} in another. Give ClassBalancer the same "
                    "classes=[...] for every span."
                )
    return label_by_y
