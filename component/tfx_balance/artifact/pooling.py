"""Refuses to read artifacts, as one or as a later run's input, where that would give wrong counts or a leak."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfx_balance import labels, structs
from tfx_balance.arrays import Indices, Keys, owners
from tfx_balance.artifact import layout, manifest
from tfx_balance.artifact.ledgers import SKETCH, SketchKind, Units
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.errors import BalanceError, arg
from tfx_balance.storage import files
from tfx_balance.structs import Entries

_ALIKE = "Give ClassBalancer the same {} for every span."

# What all artifacts must agree on: its name in a message, how to get it, and the way out.
_SHARED: list[tuple[str, Callable[[Manifest], object], str]] = [
    (arg("label_key"), lambda m: m.strata.label_key, "Read only artifacts with one label together."),
    ("kind of target", lambda m: m.strata.task, _ALIKE.format(f"{arg('bins')} and {arg('multi_label')}")),
    ("attributes", lambda m: m.strata.attributes, _ALIKE.format("attributes")),
    ("bin edges", lambda m: m.strata.edges, _ALIKE.format(f"list of edges as {arg('bins')}")),
    ("kind of record", lambda m: m.record_kind, "Read each kind with an input function of its own."),
    (
        "form of label",
        lambda m: None if m.strata.task == "classes" else m.target,
        "Store the label with one type in every span.",
    ),
]

# The digests of sets of artifacts that were found to agree. A Trainer opens the same ones several times.
_agreeing: set[str] = set()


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
    _check_transforms({m.origin.transform: root for root, m in artifacts if m.origin.is_known})
    check_disjoint(artifacts)
    if len(unchecked := [root for root, m in artifacts if m.unchecked_groups]) > 1:
        raise BalanceError(
            f"{unchecked[0]} and {unchecked[1]} were each cut by group, and after Transform nothing shows whether a "
            f"group is in different splits of them. Give the ClassBalancer that cuts {arg('previous')}, or pass the "
            f"group's feature through Transform and give the one after it {arg('group_key')} too."
        )


def _check_transforms(root_by_digest: dict[str | None, str]) -> None:
    if len(root_by_digest) > 1:
        one, other = list(root_by_digest.values())[:2]
        raise BalanceError(
            f"{one} and {other} were not encoded by the same Transform graph, so one number can stand for "
            "different things in them. Pool the spans before Transform: give the resolver's examples to one "
            "Transform, and its transformed_examples to ClassBalancer."
        )


def check_natural_totals(root: str, stored: Manifest, paths: Sequence[str] | None = None) -> list[str]:
    """Refuses files of an artifact from which a later run could not count what the first one counted.

    A split may be given or left out, but only as a whole. Without `paths`, all are given. Returns those that are.
    """
    given, whole = {tuple(path.split("/")[-2:]) for path in paths or ()}, []
    for name, split in stored.splits.items():
        count, where = len(split.shards), f"Split {labels.quoted(name)} of {root}"
        own = [layout.shard_path(root, name, i, count) for i in range(count)]
        shards = {tuple(path.split("/")[-2:]) for path in own or [f"{root}/{layout.table_name(name)}"]}
        if paths is not None and not shards <= given:
            if not shards & given:
                continue
            raise BalanceError(
                f"{where} has {count:,} files, and the input has only {len(shards & given):,} of them, so the "
                f"natural counts would be wrong. Give them all. To use fewer records, pass {arg('keep')}."
            )
        natural, written = np.array(split.natural), np.array(split.written)
        as_it_was = f"Use the examples that went into it, or give that first run {arg('per_class', None)}"
        if (written > split.kept).any():
            raise BalanceError(
                f"{where} is already balanced, and its repeats would count as records of their own. {as_it_was}."
            )
        if dropped := int(natural[written == 0].sum()):
            raise BalanceError(
                f"{where} lacks {dropped:,} records that {arg('per_class')} dropped with their whole class or "
                f"stratum, so the natural counts would be wrong. {as_it_was} and drop them in this one."
            )
        if (written < natural).any() and not stored.sample_weight_key:
            raise BalanceError(
                f"{where} is a sample of {written.sum():,} of {natural.sum():,} records, and no weights say what "
                f"they stand for, so the natural counts would be wrong. {as_it_was} or "
                f"{arg('sample_weight_key', 'sample_weight')}."
            )
        whole.append(name)
    return whole


def check_can_be_cut_anew(root: str, stored: Manifest, splits: Sequence[str]) -> None:
    """A new cut follows the same order as the last, so a split would get the records of one rate of sampling."""
    sampled = [name for name in splits if sum(stored.splits[name].written) < sum(stored.splits[name].natural)]
    if sampled and len(splits) > 1 and stored.units:
        raise BalanceError(
            f"{root} was cut into splits before {labels.listed(sampled)} was thinned or sampled, so new splits of them "
            f"together would not have the natural mix. Cut the data that went into it, keep its splits, or pass it as "
            f"{arg('previous')}."
        )


def check_disjoint(artifacts: Sequence[tuple[str, Manifest]]) -> None:
    """Refuses artifacts that have a group or a record in different splits."""
    contents = [(stored.sketch, list(stored.splits), stored.units) for _, stored in artifacts]
    if len(artifacts) < 2 or (digest := manifest.digest(contents)) in _agreeing:
        return
    by_group_key: dict[str, list[tuple[str, Units]]] = {}
    for root, stored in artifacts:
        if stored.units and stored.units.group_key:
            by_group_key.setdefault(repr(stored.units.group_key), []).append((root, stored.units))
    for group_key, alike in by_group_key.items():
        latest = _without_ancestors(alike)
        if len(latest) > 1 and (found := _first_clash(list(files.in_threads(_groups, latest)))):
            raise _leak(f"{found.keys:,} groups of {group_key}", found, [root for root, _ in latest], "")

    sketched = [(root, stored) for root, stored in artifacts if stored.sketch]
    sketches = dict(
        zip(dict(sketched), files.in_threads(lambda each: Sketch.of(*each), sketched), strict=True)
    )
    # Copies under different ids are one unit too, unless `previous` holds those ids apart.
    cuts = [
        (root, m.units)
        for root, m in sketched
        if m.units and m.units.id_key and not m.units.separate_duplicates
    ]
    unrelated = [root for root, _ in _without_ancestors(cuts)]
    if found := clash([sketches[root]._replace(id_key=None) for root in unrelated]):
        raise _leak(f"Copies of at least {found.keys:,} records", found, unrelated, "")
    if found := clash(list(sketches.values())):
        by_id = f" If equal records are different ones, give every ClassBalancer the same {arg('id_key')}."
        raise _leak(f"At least {found.keys:,} records", found, [root for root, _ in sketched], by_id)
    _agreeing.add(digest)


class Sketch(NamedTuple):
    """The lowest keys of an artifact's records, as `units.SKETCH` entries."""

    entries: Entries
    splits: list[str]
    id_key: str | None

    @classmethod
    def of(cls, root: str, stored: Manifest) -> "Sketch":
        data = stored.sketch.read(layout.sketch_path(root)) if stored.sketch else b""
        return cls(np.frombuffer(data, SKETCH), list(stored.splits), stored.id_key)


class Clash(NamedTuple):
    """How many keys are in different splits of different artifacts, and (artifact, split) twice for one of them."""

    keys: int
    one: tuple[int, str]
    other: tuple[int, str]


def clash(sketches: Sequence[Sketch]) -> Clash | None:
    """Records are compared by their ids if all artifacts have them, and otherwise by their content."""
    kind = SketchKind.IDS if all(sketch.id_key for sketch in sketches) else SketchKind.RECORDS
    chosen = [(sketch.entries[sketch.entries["kind"] == kind], sketch.splits) for sketch in sketches]
    return (
        _first_clash([(entries["key"], entries["split"], splits) for entries, splits in chosen])
        if chosen
        else None
    )


def _first_clash(placed: Sequence[tuple[Keys, Indices, list[str]]]) -> Clash | None:
    """Takes each artifact's keys, with the place of each key's split in a list of names."""
    names = sorted({name for _, _, own in placed for name in own})
    key = np.concatenate([keys for keys, _, _ in placed])
    split = np.concatenate([np.searchsorted(names, own)[numbers] for _, numbers, own in placed])
    order = np.argsort(key)
    split, artifact = split[order], owners(np.array([len(keys) for keys, _, _ in placed]))[order]
    opens = structs.opens_run(key[order])
    if not (clashing := structs.differ_in_run(split, opens) & structs.differ_in_run(artifact, opens)).any():
        return None
    members = np.flatnonzero(key[order] == key[order][clashing.argmax()])
    places = sorted({(int(artifact[i]), names[split[i]]) for i in members})
    pair = next((a, b) for a in places for b in places if a[0] != b[0] and a[1] != b[1])
    return Clash(int((clashing & opens).sum()), *pair)


def _leak(what: str, found: Clash, roots: list[str], more: str) -> BalanceError:
    one, other = (
        f"{labels.quoted(split)} of {roots[artifact]}" for artifact, split in (found.one, found.other)
    )
    return BalanceError(
        f"{what} are in different splits of these artifacts, so pooling them would leak between the splits. One is "
        f"in {one} and in {other}. Give ClassBalancer its earlier balanced_examples as {arg('previous')}, from a "
        f"resolver, or give all the spans to one ClassBalancer.{more}"
    )


def _without_ancestors(cuts: list[tuple[str, Units]]) -> list[tuple[str, Units]]:
    """Leaves out each cut whose placements a later one repeats."""
    repeated = {(digest, *units.subsets) for _, units in cuts for digest in units.ancestors}
    distinct = {(units.digest, *units.subsets): (root, units) for root, units in cuts}
    return [cut for key, cut in distinct.items() if key not in repeated]


def _groups(cut: tuple[str, Units]) -> tuple[Keys, Indices, list[str]]:
    root, units = cut
    entries = next(ledger for ledger in units.ledgers if ledger.kind == "groups").read(root, 0)
    entries = entries[entries["fold"] >= 0]
    return entries["high"], entries["fold"], units.subsets
