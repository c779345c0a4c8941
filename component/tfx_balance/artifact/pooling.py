"""Refuses to read artifacts as one where that would give wrong batches or leak between splits."""

from collections.abc import Callable, Sequence

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array, owners
from tfx_balance.artifact import files, layout, manifest
from tfx_balance.artifact.manifest import Manifest, Units
from tfx_balance.errors import BalanceError

_ALIKE = "Give ClassBalancer the same {} for every span."

# What all artifacts must agree on: its name in a message, how to get it, and the way out.
_SHARED: list[tuple[str, Callable[[Manifest], object], str]] = [
    ("label_key", lambda m: m.strata.label_key, "Read only artifacts with one label_key together."),
    ("kind of target", lambda m: m.strata.task, _ALIKE.format("bins and multi_label")),
    ("attributes", lambda m: m.strata.attributes, _ALIKE.format("attributes")),
    ("bin edges", lambda m: m.strata.edges, _ALIKE.format("list of edges as bins=[...]")),
    ("kind of record", lambda m: m.record_kind, "Read each kind with an input function of its own."),
    (
        "form of label",
        lambda m: None if m.strata.task == "classes" else m.target,
        "Store the label with one type in every span.",
    ),
]

# The digests of sets of artifacts that were found to agree. A Trainer opens the same ones several times.
_agreeing: set[frozenset[str]] = set()


def check(artifacts: Sequence[tuple[str, Manifest]]) -> None:
    """Raises BalanceError unless these (root, manifest) pairs can be pooled."""
    for root, other in artifacts[1:]:
        first_root, first = artifacts[0]
        for what, value_of, way_out in _SHARED:
            if value_of(first) != value_of(other):
                raise BalanceError(
                    f"The artifacts differ in their {what}: {value_of(first)!r} in {first_root}, and "
                    f"{value_of(other)!r} in {root}. {way_out}"
                )
    # Format 1 does not say what encoded its records.
    _check_transforms({m.origin.transform: root for root, m in artifacts if m.version > 1})
    by_key: dict[str, list[tuple[str, Units]]] = {}
    for root, stored in artifacts:
        if stored.units and stored.units.group_key:
            by_key.setdefault(stored.units.group_key, []).append((root, stored.units))
    for group_key, cuts in by_key.items():
        _check_groups(group_key, _unrelated(cuts))


def _check_transforms(root_by_digest: dict[str | None, str]) -> None:
    if len(root_by_digest) > 1:
        one, other = list(root_by_digest.values())[:2]
        raise BalanceError(
            f"{one} and {other} were not encoded by the same Transform graph, so one number can stand for "
            "different things in them. Pool the spans before Transform: give the resolver's examples to one "
            "Transform, and its transformed_examples to ClassBalancer."
        )


def _unrelated(cuts: list[tuple[str, Units]]) -> list[tuple[str, Units]]:
    """Leaves out each cut whose placements a later one repeats."""
    repeated = {(digest, *units.portions) for _, units in cuts for digest in units.ancestors}
    distinct = {(units.digest, *units.portions): (root, units) for root, units in cuts}
    return [cut for key, cut in distinct.items() if key not in repeated]


def _check_groups(group_key: str, cuts: list[tuple[str, Units]]) -> None:
    digests = frozenset(units.digest for _, units in cuts)
    if len(cuts) < 2 or digests in _agreeing:
        return
    names = sorted({name for _, units in cuts for name in units.portions})
    placed = [_groups(root, units, names) for root, units in cuts]
    group, split = (np.concatenate(column) for column in zip(*placed, strict=True))
    order = np.argsort(group)
    group, split = group[order], split[order]
    clashes = np.flatnonzero((group[1:] == group[:-1]) & (split[1:] != split[:-1]))
    if len(clashes):
        cut_of = owners(np.array([len(each) for each, _ in placed]))
        one, other = (
            f"{labels.quoted(names[split[i]])} of {cuts[cut_of[order[i]]][0]}"
            for i in (clashes[0], clashes[0] + 1)
        )
        raise BalanceError(
            f"{len(np.unique(group[clashes])):,} groups of {group_key!r} are in different splits of these "
            f"artifacts, so pooling them would leak between the splits. One is in {one} and in {other}. Give "
            "ClassBalancer its earlier balanced_examples as previous=, from a resolver, or give all the spans "
            "to one ClassBalancer."
        )
    _agreeing.add(digests)


def _groups(root: str, units: Units, names: list[str]) -> tuple[Array, Array]:
    """The hash of each group, and the place of its split in `names`."""

    def read(number: int) -> bytes:
        return manifest.read_file(layout.units_path(root, number), units.files[number])

    entries = np.frombuffer(b"".join(files.in_threads(read, range(len(units.files)))), manifest.UNIT)
    split_of_portion = np.array([names.index(name) for name in units.portions], np.uint16)
    return entries["high"].copy(), split_of_portion[entries["portion"]]
