"""Writes an artifact, in three jobs: count, cut and store. The launching process sees counts, and never a record."""

import contextlib
import dataclasses
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, ceil_div
from tfx_balance.artifact import layout, manifest, pooling
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.artifact.ledgers import Units
from tfx_balance.artifact.manifest import Manifest, StoredSplit
from tfx_balance.errors import BalanceError
from tfx_balance.planning.combinations import Combinations
from tfx_balance.planning.plan import LABELLED, UNLABELLED, Plan
from tfx_balance.planning.settings import Settings
from tfx_balance.records.values import FeatureProfile
from tfx_balance.storage import files
from tfx_balance.writing import assign
from tfx_balance.writing.assign import Assignment, Input
from tfx_balance.writing.outcome import Outcome, SampleTask
from tfx_balance.writing.previous import PREVIOUS, Previous
from tfx_balance.writing.runners.job import Runner
from tfx_balance.writing.runners.scratch import Scratch
from tfx_balance.writing.store import stages
from tfx_balance.writing.store.stages import Stored

_LOG = logging.getLogger(__name__)


@contextlib.contextmanager
def writing(
    root: str,
    given: Input,
    settings: Settings,
    previous_roots: Sequence[str],
    sample_tasks: Callable[[Plan, dict[str, FeatureProfile]], list[SampleTask]],
    runner: Runner,
) -> Iterator[Outcome]:
    """The manifest follows only if the block succeeds, so the artifact opens only once everything has.

    Args:
        previous_roots: The roots of earlier artifacts.
    """
    if root in (each.rstrip("/") for each in previous_roots):
        raise BalanceError(f"{root} is both {PREVIOUS} and the output. Give the output a folder of its own.")
    previous = assign.open_previous(previous_roots, given, settings)
    pooling.check_disjoint([] if settings.new_splits else [each for each in given.upstream if each[1].units])
    _clear(root)
    # By this folder, a reader tells a run that did not finish from the output of another component.
    files.make_folder(layout.own_folder(root))
    try:
        with _scratch(root, runner) as scratch:
            assigned = assign.assign(given, settings, previous, root, scratch, runner)
            plan = assigned.plan
            _LOG.info(f"Writing {plan.written.sum():,} records of {len(plan.strata.labels):,} classes.")
            stored = stages.store(
                assigned, settings, sample_tasks(plan, assigned.counted.features), root, scratch, runner
            )
            whole = describe(root, given, previous, assigned, stored)
            yield dataclasses.replace(assigned.outcome, sampled=stored.sampled)
            files.publish(
                layout.manifest_path(root), whole.with_report(root).encode(), layout.scratch_folder(root)
            )
    except BalanceError:
        _clear(root)
        raise


def _clear(root: str) -> None:
    """Removes what an earlier attempt left, beginning with the folder of the manifest."""
    files.remove_tree(layout.own_folder(root))
    files.remove_tree(layout.scratch_folder(root))
    with contextlib.suppress(FileNotFoundError):
        for entry in files.entries(root):
            if entry.name.startswith(layout.SPLIT_PREFIX):
                files.remove_tree(f"{root}/{entry.name}")


@contextlib.contextmanager
def _scratch(root: str, runner: Runner) -> Iterator[Scratch]:
    """It lies in the artifact, which every worker reaches, unless that is remote and the workers are not."""
    with contextlib.ExitStack() as stack:
        stack.callback(files.remove_tree, layout.scratch_folder(root))
        if not files.is_local(root) and runner.on_this_machine:
            yield Scratch(stack.enter_context(tempfile.TemporaryDirectory(prefix="tfx-balance-")))
        else:
            # A name of its own keeps out whatever a worker of an earlier attempt may still write.
            yield Scratch(f"{layout.scratch_folder(root)}/{uuid.uuid4().hex}")


def describe(root: str, given: Input, previous: Previous, assigned: Assignment, stored: Stored) -> Manifest:
    """Writes the small files that the manifest vouches for, and returns it."""
    settings = previous.settings
    units = _units(assigned, settings, previous) or (
        None if settings.new_splits else _inherited_units(given, root)
    )
    counted, seen = assigned.counted, assigned.counted.features
    types = {name: each.type for name, each in sorted(counted.tally.features.items())}
    return Manifest(
        layout.FORMAT_VERSION,
        assigned.plan.strata,
        manifest.Target(seen[settings.label_key].type or "int64", settings.one_hot),
        "sequence_example" if any(each.in_sequence for each in seen.values()) else "example",
        assigned.features,
        manifest.Origin(counted.records_by_split, given.transform, types),
        units,
        {name: _split(root, assigned, stored, split) for split, name in enumerate(assigned.plan.splits)},
        {name: each.bits for name, each in seen.items() if each.type == "int64" and each.bits < 64},
        sketch=StoredFile.write(layout.sketch_path(root), assigned.cut.sketch.tobytes()),
        usual_layout=counted.tally.usual_layout,
        unchecked_groups=given.unheld_groups and not (units and units.group_key),
        id_key=settings.id_key,
        weight_key=settings.weight_key,
        sample_weight_key=settings.sample_weight_key,
        hidden_upstream=sorted({name for _, each in given.upstream for name in each.hidden_features}) or None,
    )


def _split(root: str, assigned: Assignment, stored: Stored, split: int) -> StoredSplit:
    plan, natural = assigned.plan, assigned.cut.totals.records[split]
    by_stratum = {
        "natural": plan.natural,
        "kept": plan.kept,
        "written": plan.written,
        "block_rows": stored.block_rows,
    }
    by_stratum["record_bytes"] = ceil_div(stored.pool_bytes, np.maximum(plan.kept, 1))
    weights = {
        "natural_weight": plan.natural_weight,
        "squared_weight": plan.squared_weight,
        "kept_weight": stored.kept_weight,
    }
    return StoredSplit(
        **{
            name: each[split, LABELLED].tolist()
            for name, each in (by_stratum | weights).items()
            if each is not None
        },
        unlabelled=int(plan.natural[split, UNLABELLED]),
        label_totals=plan.label_totals[split].tolist(),
        label_weights=None if plan.label_weights is None else plan.label_weights[split].tolist(),
        thinned=_is_thinned(plan, split),
        shards=stored.shards[split],
        pools=stored.pool_files[split],
        label_pairs=_write_pairs(
            layout.label_pairs_path(root, plan.splits[split]), assigned.combinations, natural
        ),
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


def _units(assigned: Assignment, settings: Settings, previous: Previous) -> Units | None:
    if not (ledgers := assigned.cut.ledgers):
        return None
    keys = settings.id_key if settings.new_splits else None, settings.group_key, settings.time_key
    subsets = [assigned.plan.splits[split] for split in assigned.subsets.split]
    units = Units(*keys, settings.separate_duplicates, settings.fold, subsets, ledgers, previous.ancestors)
    return dataclasses.replace(units, digest=manifest.digest(units))


def _inherited_units(given: Input, root: str) -> Units | None:
    """If just one input was cut by group, its ledger of groups is passed on, so that pooling can still check it."""
    by_group = [
        (source, each.units) for source, each in given.upstream if each.units and each.units.group_key
    ]
    if len(by_group) != 1:
        return None
    ((source, units),) = by_group
    (ledger,) = (each for each in units.ledgers if each.kind == "groups")
    copied = StoredFile.write(layout.ledger_path(root, "groups", 0), ledger.read(source, 0).tobytes())
    return dataclasses.replace(
        units, id_key=None, ledgers=[dataclasses.replace(ledger, name="groups", files=[copied])]
    )
