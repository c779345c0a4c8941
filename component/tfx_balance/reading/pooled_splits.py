"""From Trainer's file patterns to checked splits that are read as one, with their strata and features joined."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array, Counts, Indices
from tfx_balance.artifact import layout, manifest, pooling
from tfx_balance.artifact.damage import check_size
from tfx_balance.artifact.features import Feature
from tfx_balance.artifact.manifest import Manifest, StoredSplit
from tfx_balance.batching.population import LabelPairs, Population
from tfx_balance.errors import ArtifactError, BalanceError
from tfx_balance.storage import files
from tfx_balance.strata import Strata, merged

FilePattern = str | os.PathLike[str] | Sequence["FilePattern"]

# An artifact's root, and the name of one of its splits.
Address = tuple[str, str]

_SPLIT = re.compile(rf"(?:(.*)/)?{layout.SPLIT_PREFIX}([\w-]+)/?(?:/\*)?", re.DOTALL)
_WHAT_TO_PASS = (
    "Pass fn_args.train_files as it is, result.files('train') for a result of balance, "
    "or a pattern such as '<artifact>/Split-train/*'."
)
_WILDCARD = re.compile(r"[*?[]")


@dataclasses.dataclass(frozen=True)
class ArtifactSplit:
    """One split of one artifact."""

    root: str
    name: str
    manifest: Manifest

    @property
    def split(self) -> StoredSplit:
        return self.manifest.splits[self.name]

    @functools.cached_property
    def digest(self) -> str:
        """It follows from the split's records, and not from where they lie."""
        return manifest.digest([(file.rows, file.table_crc32c) for file in self.split.pools])


@dataclasses.dataclass(frozen=True)
class PooledSplits:
    """Splits that are read as one.

    Attributes:
        population: Their merged strata, with the counts.
        strata_of: For each span, the number of each of its own strata among the merged ones.
    """

    spans: list[ArtifactSplit]
    population: Population
    strata_of: list[Indices]

    @classmethod
    def open(cls, file_pattern: FilePattern) -> "PooledSplits":
        patterns = [] if file_pattern is None else _flattened(file_pattern)
        if not patterns:
            raise BalanceError("file_pattern is empty. Pass fn_args.train_files or fn_args.eval_files.")
        return cls.at(address for pattern in patterns for address in _addresses(pattern))

    @classmethod
    def at(cls, addresses: Iterable[Address]) -> "PooledSplits":
        spans = list(files.in_threads(_open, sorted(set(addresses))))
        if len(spans) > 1:
            # Ordered by content, so batches depend neither on the patterns' order nor on where artifacts lie.
            spans.sort(key=lambda span: span.digest)
            pooling.check(list({span.root: span.manifest for span in spans}.items()))
        strata, strata_of = merged([s.root for s in spans], [s.manifest.strata for s in spans])
        population = _population(spans, strata, strata_of)
        if not population.kept.any():
            folder = layout.split_folder(spans[0].root, spans[0].name)
            raise BalanceError(f"{folder} has no labelled record. Read a split that has labels.")
        return cls(spans, population, strata_of)

    def total(self, counts_of: Callable[[StoredSplit], list[int]]) -> Counts:
        """By merged stratum, the sum over the spans of one of their lists of counts."""
        each = [counts_of(span.split) for span in self.spans]
        return _by_span(each, self.strata_of, len(self.population.strata)).sum(axis=0)

    @property
    def addresses(self) -> list[Address]:
        return [(span.root, span.name) for span in self.spans]

    def label_pairs(self) -> LabelPairs:
        """For multi-label data. A pair comes once for each span that has it."""

        def read(i: int) -> Array:
            span = self.spans[i]
            if span.split.label_pairs is None:
                return np.empty(0, manifest.LABEL_PAIR)
            data = span.split.label_pairs.read(layout.label_pairs_path(span.root, span.name))
            pairs = np.frombuffer(data, manifest.LABEL_PAIR).copy()
            pairs["stratum"] = self.strata_of[i][pairs["stratum"]]
            pairs["class"] = np.searchsorted(self.population.strata.y, span.manifest.strata.y)[pairs["class"]]
            return pairs

        stored = np.concatenate(list(files.in_threads(read, range(len(self.spans)))))
        return LabelPairs(*(stored[name].astype(np.int64) for name in ("stratum", "class", "count")))

    @functools.cached_property
    def stored_features(self) -> dict[str, Feature | None]:
        """Every feature but the label, by sorted name. None where no one form reads it from all spans."""
        each = [span.manifest.features for span in self.spans]
        return {name: _merged_feature([f.get(name) for f in each]) for name in sorted(set().union(*each))}

    @property
    def weight_key(self) -> str | None:
        """The feature with each record's own weight. A span that was written without one must lack it."""
        key = next(filter(None, (span.manifest.weight_key for span in self.spans)), None)
        if key is None:
            return None
        for span in self.spans:
            if span.manifest.weight_key != key and (
                span.manifest.weight_key or key in span.manifest.features
            ):
                raise BalanceError(
                    f"Some of these artifacts are weighted by {key!r}, but {span.root} is not. Give ClassBalancer "
                    "the same weight_key for every span."
                )
        return key

    def refuse_sample_weight(self, name: str) -> None:
        """For a name that the pools lack. Users who have seen it in `Split-*/` have not misspelt it."""
        if any(span.manifest.sample_weight_key == name for span in self.spans if name):
            raise BalanceError(
                f"{name!r} is the sample_weight_key, which only the records in Split-*/ have. The readers work out "
                "the weights for their own batches: leave it out of the features, and pass weights='natural' to "
                "get (features, y, weight)."
            )

    def feature(self, name: str) -> Feature:
        if name not in self.stored_features:
            self.refuse_sample_weight(name)
            raise BalanceError(
                f"There is no feature {name!r}. The features are {labels.listed(list(self.stored_features), 30)}."
            )
        if feature := self.stored_features[name]:
            return feature
        forms = {str(s.manifest.features[name]): s.root for s in self.spans if name in s.manifest.features}
        raise BalanceError(
            f"Feature {name!r} differs between the artifacts: it is "
            f"{' and '.join(f'{form} in {root}' for form, root in forms.items())}. Give all spans one schema, "
            "or choose features without it."
        )


def _population(spans: list[ArtifactSplit], strata: Strata, strata_of: list[Indices]) -> Population:
    splits = [span.split for span in spans]

    def by_stratum(each: list[Any]) -> Array:
        return _by_span(each, strata_of, len(strata))

    natural = by_stratum([split.natural_weight or split.natural for split in splits])
    classes_of = [np.searchsorted(strata.y, span.manifest.strata.y) for span in spans]
    totals = [split.label_weights or split.label_totals for split in splits]
    return Population(
        strata,
        natural.sum(axis=0),
        by_stratum([split.kept for split in splits]),
        np.maximum(by_stratum([split.block_rows for split in splits]), 1),
        _by_span(totals, classes_of, len(strata.labels)).sum(axis=0),
        natural,
        by_stratum([split.kept_weight or split.kept for split in splits]),
        " ".join(span.digest for span in spans),
    )


def _merged_feature(each: Sequence[Feature | None]) -> Feature | None:
    """The form that reads a feature from all artifacts, or None if there is none.

    It is dense only if it is the same in each. An artifact that lacks the feature is given as None.
    """
    found = [feature for feature in each if feature is not None]
    first = found[0]
    if all(feature == first for feature in found) and (len(found) == len(each) or first.form != "dense"):
        return first
    if any(feature.form not in ("dense", "list") or feature.type != first.type for feature in found):
        return None
    least = [feature.length if feature.form == "dense" else feature.least for feature in found]
    most = [feature.length if feature.form == "dense" else feature.most for feature in found]
    return Feature(
        "list",
        first.type,
        least=None if None in least else min(filter(None, least), default=0),
        most=None if None in most else max(filter(None, most), default=0),
    )


def _by_span(each: list[Any], columns: list[Indices], width: int) -> Array:
    """A table with a row for each span, which has its own numbers in these columns and 0 in the others."""
    rows = list(map(np.asarray, each))
    table = np.zeros((len(rows), width), np.result_type(*{row.dtype for row in rows}))
    for row, numbers, own in zip(table, rows, columns, strict=True):
        row[own] = numbers
    return table


def _flattened(file_pattern: FilePattern) -> list[str]:
    """Lists may be nested, as in `[monday.files("train"), tuesday.files("train")]`."""
    if isinstance(file_pattern, str | os.PathLike):
        return [files.as_path(file_pattern)]
    if isinstance(file_pattern, bytes) or not isinstance(file_pattern, Iterable):
        raise BalanceError(f"A file_pattern is of type {type(file_pattern).__name__}. {_WHAT_TO_PASS}")
    return [pattern for each in file_pattern for pattern in _flattened(each)]


def _addresses(pattern: str) -> list[Address]:
    """A path that exists is never read as a glob."""
    match = _SPLIT.fullmatch(pattern)
    if not match:
        raise ArtifactError(f"{pattern!r} is not a split of a ClassBalancer artifact. {_WHAT_TO_PASS}")
    root = match[1] or "."
    roots = files.glob(root) if _WILDCARD.search(root) and not files.exists(root) else []
    return [(files.absolute(each), match[2]) for each in roots or [root]]


def _open(address: Address) -> ArtifactSplit:
    """Checks that all files of the split are there at their full size."""
    root, name = address
    stored = manifest.load(root)
    if name not in stored.splits:
        raise ArtifactError(f"{root} has no split '{name}'. Use one of {labels.listed(list(stored.splits))}.")
    shards, pools = stored.splits[name].shards, stored.splits[name].pools
    if not pools and any(stored.splits[name].kept):
        raise ArtifactError(
            f"{root} was written by `tfx-balance split`, so it has Parquet files and nothing for these readers. "
            f"Read {name}.parquet as a table, with BalancedSampler for batches, or write an artifact with balance."
        )
    sizes = {layout.shard_path(root, name, i, len(shards)): file.size for i, file in enumerate(shards)}
    sizes |= {layout.pool_path(root, name, i): file.size for i, file in enumerate(pools)}
    folders = (layout.split_folder(root, name), layout.pools_folder(root, name))
    found = {path: size for listing in files.in_threads(_sizes_in, folders) for path, size in listing.items()}
    for path, size in sizes.items():
        check_size(path, found.get(path), size)
    return ArtifactSplit(root, name, stored)


def _sizes_in(folder: str) -> dict[str, int]:
    try:
        return {f"{folder}/{entry.name}": entry.size for entry in files.entries(folder)}
    except FileNotFoundError:
        return {}
