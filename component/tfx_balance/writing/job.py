"""Count, place, shuffle, write: the launching process's part. It sees counts, and never a record."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfx_balance import structs
from tfx_balance.arrays import Counts, ceil_div
from tfx_balance.artifact import features, files, layout, manifest
from tfx_balance.artifact.manifest import StoredFile
from tfx_balance.errors import BalanceError
from tfx_balance.planning.cells import Cells, number_cells
from tfx_balance.planning.census import NO_LABELS
from tfx_balance.planning.plan import LABELLED, UNLABELLED, Plan, make_plan
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import Portions
from tfx_balance.records.parts import Part
from tfx_balance.records.values import Seen
from tfx_balance.writing import count, cut_keys, exchange, placing, pools, shards
from tfx_balance.writing.copies import Notes
from tfx_balance.writing.heads import Heads
from tfx_balance.writing.outcome import Outcome, SampleTask, Turnover
from tfx_balance.writing.pool_layout import PoolLayout
from tfx_balance.writing.previous import Previous
from tfx_balance.writing.respelling import Artifact
from tfx_balance.writing.runners import Runner
from tfx_balance.writing.scratch import Scratch

if TYPE_CHECKING:
    from tensorflow_metadata.proto.v0 import schema_pb2

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Request:
    """What to write at `root`.

    Attributes:
        previous: The roots of earlier artifacts whose placements hold.
        transform: A digest of the Transform graph that encoded the input, if one did.
        cut_by: The root of an artifact that cut the input's splits by group. Its placements are passed on.
        sampled: Says by split and stratum how many records of lowest rank `Outcome.heads` must have.
    """

    root: str
    settings: Settings
    splits: dict[str, list[Part]]
    schema: "schema_pb2.Schema | None"
    previous: Sequence[str]
    transform: str | None
    cut_by: str | None
    sampled: Callable[[Plan, dict[str, Seen]], list[SampleTask]]


@contextlib.contextmanager
def writing(request: Request, runner: Runner) -> Iterator[tuple[Outcome, Runner]]:
    """Writes the artifact, and yields the outcome with a runner for more work on it.

    The manifest follows only if the block succeeds, so the artifact opens only once everything has.
    """
    root, settings = request.root, request.settings
    settings.check_split_names(settings.new_splits or list(request.splits))
    if request.transform:
        settings.check_transformed()
    if root in (each.rstrip("/") for each in request.previous):
        raise BalanceError(f"{root} is both previous and the output. Give the output a folder of its own.")
    earlier = Previous.open(request.previous, settings)
    _clear(root)
    # By this folder, a reader tells a run that did not finish from the output of another component.
    files.make_folder(layout.own_folder(root))
    try:
        with _scratch(root, runner) as scratch:
            runner = runner.using(scratch)
            outcome, whole = _write(request, earlier, scratch, runner)
            yield outcome, runner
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


def _write(
    request: Request, earlier: Previous, scratch: Scratch, runner: Runner
) -> tuple[Outcome, manifest.Manifest]:
    root, settings = request.root, request.settings
    _LOG.info("Counting the classes.")
    counted = count.count_input(request.splits, settings, scratch, runner)
    seen, census = counted.features, counted.census
    label = seen[settings.label_key]
    cells = number_cells(
        census, settings, str(label.type), (label.least, label.most), earlier.edges(settings.label_key)
    )
    labelled = counted.records - (0 if settings.multi_label else census.records.get(NO_LABELS, 0))
    described = features.describe(seen, labelled, settings.label_key, request.schema)

    notes, splits = Notes.of(counted, cells, settings, scratch), settings.new_splits or list(request.splits)
    entries = counted.records + sum(file.units for file in earlier.files)
    is_small = entries * notes.dtype.itemsize <= exchange.TASK_BYTES // 2
    placed = placing.place(
        notes, len(splits), earlier, census.time_span, root, runner.for_small_jobs() if is_small else runner
    )
    natural, natural_bytes = (cells.by_stratum(each) for each in (placed.natural, placed.natural_bytes))
    plan = make_plan(
        settings, cells.strata, splits, natural, natural_bytes, cells.label_totals(placed.natural)
    )

    _LOG.info(f"Writing {plan.written.sum():,} records of {len(plan.strata.labels):,} classes.")
    tasks, wanted = request.sampled(plan, seen), np.zeros_like(plan.natural)
    for task in tasks:
        wanted[task.split] = np.maximum(wanted[task.split], task.counts)
    pool_layout = PoolLayout.of(plan, wanted)
    heads, record_bytes = pools.write_pools(counted, placed.files, pool_layout, root, scratch, runner)
    shard_files = shards.write_shards(plan, heads, root, runner)

    stored_splits = {
        name: _stored_split(
            plan,
            heads,
            split,
            record_bytes[split],
            shard_files[split],
            _write_pairs(root, name, cells, placed.natural[split]),
        )
        for split, name in enumerate(splits)
    }
    whole = manifest.Manifest(
        layout.FORMAT_VERSION,
        plan.strata,
        manifest.Target(label.type or "int64", settings.one_hot),
        "sequence_example" if any(each.in_sequence for each in seen.values()) else "example",
        described,
        manifest.Origin(counted.records_by_split, request.transform),
        _units(settings, placed, earlier) if settings.new_splits else _copy_units(request.cut_by, root),
        stored_splits,
        {name: each.bits for name, each in sorted(seen.items()) if each.type == "int64" and each.bits < 64},
    )
    if not settings.group_key:
        earlier.check_found(Artifact(root, whole), placed.present, placed.held, runner)
    sampled = runner.map("Statistics", functools.partial(_run_sample, heads), tasks)
    return _outcome(plan, counted, placed, sampled, settings), whole


def _run_sample(heads: Heads, task: SampleTask) -> object:
    return task.function(functools.partial(heads.read, task.split))


def _stored_split(
    plan: Plan,
    heads: Heads,
    split: int,
    pool_bytes: Counts,
    shard_files: list[StoredFile],
    pairs: StoredFile | None,
) -> manifest.StoredSplit:
    return manifest.StoredSplit(
        natural=plan.natural[split, LABELLED].tolist(),
        kept=plan.kept[split, LABELLED].tolist(),
        written=plan.written[split, LABELLED].tolist(),
        unlabelled=int(plan.natural[split, UNLABELLED]),
        record_bytes=ceil_div(pool_bytes, np.maximum(plan.kept[split], 1))[LABELLED].tolist(),
        block_rows=heads.layout.block_rows[split, LABELLED].tolist(),
        label_totals=plan.label_totals[split].tolist(),
        shards=shard_files,
        pools=[
            each for file, each in zip(heads.layout.files, heads.files, strict=True) if file.section == split
        ],
        label_pairs=pairs,
    )


def _write_pairs(root: str, split: str, cells: Cells, natural: Counts) -> StoredFile | None:
    """For multi-label data, how many records of each stratum have each label."""
    if cells.label_sets is None:
        return None
    members = cells.label_sets.tocoo()
    columns = {"stratum": cells.stratum[members.row], "class": members.col, "count": natural[members.row]}
    pairs = structs.make(manifest.LABEL_PAIR, members.nnz, **columns)
    data = structs.totals(pairs[pairs["count"] > 0], ["stratum", "class"]).tobytes()
    files.write(layout.label_pairs_path(root, split), data)
    return StoredFile.of(data)


def _units(settings: Settings, placed: placing.Placed, earlier: Previous) -> manifest.Units:
    return manifest.Units(
        settings.group_key,
        settings.time_key,
        settings.separate_duplicates,
        settings.fold,
        [settings.new_splits[split] for split in Portions.of(settings).split],
        [written.file for written in placed.units],
        earlier.ancestors,
    )


def _copy_units(source: str | None, root: str) -> manifest.Units | None:
    units = manifest.load(source, ()).units if source else None
    for number, file in enumerate(units.files if units else ()):
        files.write(
            layout.units_path(root, number), manifest.read_file(layout.units_path(str(source), number), file)
        )
    return units


def _outcome(
    plan: Plan, counted: count.Counted, placed: placing.Placed, sampled: list[object], settings: Settings
) -> Outcome:
    time_cuts = None
    if placed.time_cuts is not None:
        time_type = counted.features[str(settings.time_key)].type
        time_cuts = [cut_keys.time_at(tick, time_type) for tick in placed.time_cuts.tolist()]
    return Outcome(
        plan=plan,
        input_records=counted.records_by_split,
        label_type=str(counted.features[settings.label_key].type),
        features=dict(sorted(counted.features.items())),
        duplicates=placed.duplicates,
        shared_records=placed.shared_records,
        units=Turnover("records", placed.held, placed.present - placed.held, 0)
        if settings.new_splits
        else None,
        time_cuts=time_cuts,
        past_cut=placed.past_cut,
        sampled=sampled,
    )
