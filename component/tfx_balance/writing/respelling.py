"""Notices old records that `previous` no longer knows, because they are written differently now.

Records that are not found again may simply have left the data. To tell, samples of the earlier and the new
pools are compared without the features that are written differently. If many then agree, they are the same.
"""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfx_balance import labels
from tfx_balance.arrays import Keys, Mask, ceil_div, ranges, starts
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.errors import BalanceError
from tfx_balance.records import decoding, fingerprints
from tfx_balance.writing.runners import Runner

_SAMPLE_RECORDS = 10_000
_SAMPLE_BYTES = 32 << 20
_READ_AT_ONCE = 1000

# Fewer agreeing records than this prove nothing, and neither does their absence where few could be expected.
_LEAST_AGREEING = 3
_LEAST_EXPECTED = 20

# Text is free text, and not a date, a code or a category, if its patterns are many and seldom recur.
_FEW_PATTERNS = 3
_VALUES_A_PATTERN = 20
_PATTERN_BYTES = 64
_TO_PATTERN = bytes.maketrans(
    bytes([*range(48, 58), *range(65, 91), *range(97, 123)]), b"9" * 10 + b"A" * 26 + b"a" * 26
)
_RUN = re.compile(rb"(.)\1+", re.DOTALL)


class Artifact(NamedTuple):
    root: str
    manifest: Manifest


def check(earlier: Artifact, today: Artifact, held: int, units: int, runner: Runner) -> None:
    """Refuses a run that may be cutting old records anew. `held` of at most `units` were found again."""
    if cause := _cause(earlier, today, 2 * held < units, runner):
        raise BalanceError(
            f"{cause} changed since previous, and only {held:,} of {units:,} units are found again. A record is "
            "known by its content, so old records would change split. Write the features and the labels as before, "
            "or leave out previous and score no earlier model on this run. To allow for such changes from then on, "
            "pass the records' id as group_key."
        )


def _cause(earlier: Artifact, today: Artifact, few: bool, runner: Runner) -> str | None:
    """What hides the old records, if anything does. `few` says that under half of the units were found."""
    then, now = earlier.manifest, today.manifest
    if few and then.origin.transform != now.origin.transform:
        return "The Transform graph"
    gone = _classes_only_in(then, now)
    if not (few or gone.any()):
        return None
    new = _classes_only_in(now, then)
    comparison = _Comparison(
        _Side(earlier, gone | few), _Side(today, new | (few or not new.any())), bool(gone.any())
    )
    (changed,) = runner.map("CompareWithPrevious", _Comparison.changed, [comparison])
    if changed is None and few:
        changed = sorted({name for name, _ in _types(then).items() ^ _types(now).items()})
    return f"The writing of {labels.listed(changed)}" if changed else None


def _types(stored: Manifest) -> dict[str, str]:
    types = {name: feature.type for name, feature in stored.features.items()}
    return {**types, stored.strata.label_key: stored.target.type}


def _classes_only_in(one: Manifest, other: Manifest) -> Mask:
    """By stratum of `one`, whether `other` has no record of its class."""
    totals = np.sum([split.label_totals for split in other.splits.values()], axis=0)
    there = {str(label) for label, total in zip(other.strata.labels, totals, strict=True) if total}
    # The last entry is for the stratum that has no class.
    lacking = np.array([*(str(label) not in there for label in one.strata.labels), False])
    filled = np.any([split.natural for split in one.splits.values()], axis=0)
    only: Mask = lacking[one.strata.class_of] & filled
    return only


@dataclasses.dataclass(frozen=True)
class _Side:
    artifact: Artifact
    strata: Mask

    def sample(self) -> tuple[pa.RecordBatch, int]:
        """The same share of each of the strata, as far as the pools have it, and how many records they have."""
        root, splits = self.artifact.root, self.artifact.manifest.splits
        natural = np.array([split.natural for split in splits.values()]) * self.strata
        total = int(natural.sum())
        size = (natural * [split.record_bytes for split in splits.values()]).sum(dtype=float)
        wanted = int(min(total, _SAMPLE_RECORDS, _SAMPLE_BYTES * total / max(size, 1) + 1))
        counts = np.diff(natural.cumsum() * wanted // total, prepend=0).reshape(natural.shape)
        records = []
        for (name, split), own in zip(splits.items(), counts, strict=True):
            kept, pools = np.array(split.kept), split.open_pools(root, name)
            rows = ranges(starts(kept), np.minimum(own, kept))
            for some in np.array_split(rows, ceil_div(len(rows), _READ_AT_ONCE) or 1):
                records += pools.read(some).to_pylist()
        return decoding.decode(records, root), total


@dataclasses.dataclass(frozen=True)
class _Comparison:
    old: _Side
    new: _Side
    lost_a_class: bool

    def changed(self) -> list[str] | None:
        """The features in which old records came back changed. None if the samples cannot tell."""
        (old, old_total), (new, new_total) = self.old.sample(), self.new.sample()
        key = self.new.artifact.manifest.strata.label_key
        then, now = _forms(old), _forms(new)
        changed = {name for name in then | now if not then.get(name, set()) & now.get(name, set())}
        changed |= {key} if self.lost_a_class else set()
        if not (changed and old.num_rows and new.num_rows):
            return None

        (old_whole, old_rest), (new_whole, new_rest) = (_hashes(each, key, changed) for each in (old, new))
        ours, theirs = old_rest[~np.isin(old_whole, new_whole)], new_rest[~np.isin(new_whole, old_whole)]
        agreeing, pairs = np.isin(ours, theirs).sum(), len(ours) * len(theirs)
        # Different records agree by chance as often between the samples as within them.
        within = _equal_pairs(ours) + _equal_pairs(theirs)
        by_chance = pairs * within / max(_pairs(len(ours)) + _pairs(len(theirs)), 1)
        if_all_came_back = pairs / max(old_total, new_total)
        if agreeing >= 2 * by_chance + max(if_all_came_back / 2, _LEAST_AGREEING):
            return sorted(changed)
        return [] if if_all_came_back >= max(_LEAST_EXPECTED, 4 * by_chance) else None


def _forms(batch: pa.RecordBatch) -> dict[str, set[object]]:
    """How each feature is written: its type or, for text, its patterns. That of 1/31/2024 is 9/9/9."""
    forms: dict[str, set[object]] = {}
    for name, column, _ in decoding.columns_of(batch):
        if len(values := decoding.unpack(column)[1]):
            forms[name] = {values.type}
            if pa.types.is_large_binary(values.type):
                texts = (text[:_PATTERN_BYTES] for text in values.unique().to_pylist())
                patterns = {_RUN.sub(rb"\1", text.translate(_TO_PATTERN)) for text in texts}
                is_free = len(patterns) > max(_FEW_PATTERNS, len(values) // _VALUES_A_PATTERN)
                forms[name] = {*patterns, *["free text"] * is_free}
    return forms


def _hashes(batch: pa.RecordBatch, label_key: str, changed: set[str]) -> tuple[Keys, Keys]:
    """For each different record, a hash of its content, and one of its features that have not changed."""
    whole, first = np.unique(fingerprints.terms_of(batch, label_key, False, ()).rest[0], return_index=True)
    return whole, fingerprints.terms_of(batch, label_key, False, changed).rest[0, first]


def _pairs(count: int) -> int:
    return count * (count - 1) // 2


def _equal_pairs(keys: Keys) -> int:
    return sum(map(_pairs, np.unique(keys, return_counts=True)[1].tolist()))
