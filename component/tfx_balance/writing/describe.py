"""Makes the manifest of a run, and writes the small files that it vouches for: the ledgers and the sketch."""

import dataclasses

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts
from tfx_balance.artifact import layout, manifest
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.artifact.ledgers import Ledger, Units
from tfx_balance.artifact.manifest import Manifest, StoredSplit
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.plan import LABELLED, UNLABELLED, Plan
from tfx_balance.writing.assign import Assignment
from tfx_balance.writing.cut.bucketing import Spool
from tfx_balance.writing.cut.history import NewLedger
from tfx_balance.writing.previous import has_derived_in_keys
from tfx_balance.writing.run import Run


def describe(run: Run, assigned: Assignment, root: str) -> Manifest:
    """That of an artifact without records, which can already serve as `previous`. `store` adds the records' files."""
    settings, counted, summary = run.settings, assigned.counted, assigned.cut.summary
    units = _units(run, summary.ledgers, root) or (
        None if settings.new_splits else _inherited_units(run, root)
    )
    found, types = (
        counted.tally.all_features,
        {name: each.type for name, each in sorted(counted.tally.features.items())},
    )
    hidden = {name for _, each in run.upstream for name in each.hidden_features}
    return Manifest(
        layout.FORMAT_VERSION,
        assigned.plan.strata,
        manifest.Target(found[settings.label_key].type or "int64", settings.one_hot),
        "sequence_example" if any(each.in_sequence for each in found.values()) else "example",
        assigned.features,
        manifest.Origin(counted.records_by_split, run.data.transform, types),
        units,
        {name: _split(root, assigned, split) for split, name in enumerate(assigned.plan.splits)},
        {name: each.bits for name, each in found.items() if each.type == "int64" and each.bits < 64},
        sketch=StoredFile.write(layout.sketch_path(root), summary.sketch.tobytes()),
        usual_layout=counted.tally.usual_layout,
        unchecked_groups=run.unheld_groups and not (units and units.group_key),
        id_key=settings.id_key,
        weight_key=settings.weight_key,
        sample_weight_key=settings.sample_weight_key,
        hidden_upstream=sorted(hidden.union(assigned.outcome.label_sources)) or None,
        source_types=counted.source_types,
        derived_in_keys=has_derived_in_keys(settings),
    )


def _split(root: str, assigned: Assignment, split: int) -> StoredSplit:
    plan, pairs_path = assigned.plan, layout.label_pairs_path(root, assigned.plan.splits[split])
    by_stratum = {
        "natural": plan.natural,
        "kept": plan.kept,
        "written": plan.written,
        "natural_weight": plan.natural_weight,
        "squared_weight": plan.squared_weight,
        "kept_weight": assigned.kept_weight,
    }
    return StoredSplit(
        **{name: each[split, LABELLED].tolist() for name, each in by_stratum.items() if each is not None},
        unlabelled=int(plan.natural[split, UNLABELLED]),
        label_totals=plan.label_totals[split].tolist(),
        label_weights=None if plan.label_weights is None else plan.label_weights[split].tolist(),
        thinned=_is_thinned(plan, split),
        label_pairs=_write_pairs(
            pairs_path, assigned.counted.combinations, assigned.cut.totals.records[split]
        ),
        shards=[],
        pools=[],
        block_rows=[0] * len(plan.strata),
        record_bytes=[0] * len(plan.strata),
    )


def _is_thinned(plan: Plan, split: int) -> bool:
    """By this run, or upstream, which only the weights show."""
    weights = [each[split] for each in (plan.natural_weight, plan.squared_weight) if each is not None]
    natural = plan.natural[split]
    return bool((plan.available[split] < natural).any()) or not all(
        np.allclose(each, natural) for each in weights
    )


def _write_pairs(path: str, combinations: Combinations, natural: Counts) -> StoredFile | None:
    """For multi-label data, how many records of each stratum have each label."""
    if combinations.label_sets is None:
        return None
    members = combinations.label_sets.tocoo()
    columns = {
        "stratum": combinations.stratum[members.row],
        "class": members.col,
        "count": natural[members.row],
    }
    pairs = structs.make(manifest.LABEL_PAIR, members.nnz, **columns)
    return StoredFile.write(path, structs.totals(pairs[pairs["count"] > 0], ["stratum", "class"]).tobytes())


def _units(run: Run, new_ledgers: list[NewLedger], root: str) -> Units | None:
    settings, written = run.settings, (_write_ledger(each, root) for each in new_ledgers)
    if not (ledgers := [ledger for ledger in written if any(file.size for file in ledger.files)]):
        return None
    keys = settings.id_key if settings.new_splits else None, settings.group_key, settings.time_key
    split_by_fold = [run.folding.splits[split] for split in run.folding.split]
    units = Units(
        *keys, settings.separate_duplicates, settings.fold, split_by_fold, ledgers, run.previous.ancestors
    )
    return dataclasses.replace(units, digest=manifest.digest(units))


def _write_ledger(ledger: NewLedger, root: str) -> Ledger:
    """An empty file is described, but not written."""
    written = [
        StoredFile.write(layout.ledger_path(root, ledger.described.name, number), units.tobytes())
        if len(units)
        else StoredFile.of(b"")
        for number, units in enumerate(ledger.units)
    ]
    return dataclasses.replace(ledger.described, files=written)


def _inherited_units(run: Run, root: str) -> Units | None:
    """If just one input was cut by group, its ledger of groups is passed on, so that pooling can still check it."""
    by_group = [(source, each.units) for source, each in run.upstream if each.units and each.units.group_key]
    if len(by_group) != 1:
        return None
    ((source, units),) = by_group
    (ledger,) = (each for each in units.ledgers if each.kind == "groups")
    copy = NewLedger(dataclasses.replace(ledger, name="groups"), Spool(None, [ledger.read(source, 0)]))
    return dataclasses.replace(units, id_key=None, ledgers=[_write_ledger(copy, root)])
