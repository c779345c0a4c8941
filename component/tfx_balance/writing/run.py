"""What one run works with. ClassBalancer, `balance`, `split_table`, `Folds` and the command all begin here."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from tfx_balance.artifact import manifest, pooling
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs import data as input_data
from tfx_balance.inputs.data import InputData, Progress
from tfx_balance.inputs.sources import Sources
from tfx_balance.planning.settings import Settings, TableOptions
from tfx_balance.planning.splits import Folding
from tfx_balance.writing import times
from tfx_balance.writing.previous import Previous
from tfx_balance.writing.scratch import Scratch
from tfx_balance.writing.threads import ThreadRunner

if TYPE_CHECKING:
    from tensorflow_metadata.proto.v0 import schema_pb2

    from tfx_balance.writing.bundles import Bundle
    from tfx_balance.writing.count import CountedBundle, CountJob
    from tfx_balance.writing.store import StoreJob

_LOG = logging.getLogger(__name__)


class Runner(Protocol):
    """What makes the two passes over the records: threads, or Beam."""

    @property
    def on_this_machine(self) -> bool:
        """Whether all workers are known to see this machine's disk."""

    @property
    def shuffles_on_disk(self) -> bool:
        """Whether records may go through its own shuffle. Otherwise they lie in scratch files."""

    def count(self, job: "CountJob", bundles: Sequence["Bundle"]) -> None: ...

    def store(self, job: "StoreJob", bundles: Sequence["CountedBundle"]) -> None: ...


@dataclasses.dataclass(frozen=True)
class Run:
    """The arguments and the input, after every check that needs no record.

    Attributes:
        upstream: The root and the manifest of each input that an earlier ClassBalancer wrote. One whose splits
            have other names here has no `units`, since those name the splits.
        schema: Says how the readers parse each feature.
        unheld_groups: The splits were cut by group upstream, without `previous`.
    """

    settings: Settings
    data: InputData
    folding: Folding
    previous: Previous
    upstream: list[tuple[str, Manifest]]
    scratch: Scratch
    runner: Runner
    progress: Progress
    schema: "schema_pb2.Schema | None"
    unheld_groups: bool

    @classmethod
    def open(
        cls,
        settings: Settings,
        sources: Sources,
        scratch: Scratch,
        *,
        tables: TableOptions | None = None,
        previous: Sequence[str] = (),
        runner: Runner | None = None,
        progress: Progress | None = None,
        schema: "schema_pb2.Schema | None" = None,
        unheld_groups: bool = False,
    ) -> "Run":
        """Parses the tables that are text, and logs the notes. `previous` has the roots of `balanced_examples`."""
        progress = progress or (lambda step, done, total: None)
        upstream = _upstream(sources, bool(settings.new_splits) and not previous)
        settings = _with_weights_of(upstream, settings)
        settings.check_split_names(settings.new_splits or list(sources.splits))
        times.check_split_times(settings.split_times)
        if sources.transform:
            settings.check_transformed()
        earlier = Previous.open(previous, settings, sources.transform)
        if not settings.new_splits:
            pooling.check_disjoint([(root, stored) for root, stored in upstream if stored.units])

        data = input_data.read(
            sources, settings, tables, held_types=earlier.types, folder=scratch.rows_folder, progress=progress
        )
        for note in data.notes:
            # As an error, a note still knows which of its words are arguments, so the command can print flags.
            _LOG.warning("%s", BalanceError(note))
        folding, runner = Folding.of(settings, list(data.splits)), runner or ThreadRunner(progress)
        return cls(
            settings, data, folding, earlier, upstream, scratch, runner, progress, schema, unheld_groups
        )


def _upstream(sources: Sources, cuts_anew: bool) -> list[tuple[str, Manifest]]:
    found = []
    for root, paths in sorted(sources.paths_by_root.items()):
        if manifest.is_artifact(root):
            stored = manifest.load(root)
            splits = pooling.check_natural_totals(root, stored, paths)
            if cuts_anew:
                pooling.check_can_be_cut_anew(root, stored, splits)
            found.append(
                (root, stored if root in sources.artifacts else dataclasses.replace(stored, units=None))
            )
    return found


def _with_weights_of(upstream: list[tuple[str, Manifest]], settings: Settings) -> Settings:
    """Takes on the weights of the earlier ClassBalancers, since only those say what the records stand for."""
    for root, earlier in upstream:
        if name := earlier.sample_weight_key or earlier.weight_key:
            if settings.weight_key not in (None, name):
                raise BalanceError(
                    f"Weights of {root} are in {name!r}, and this run has "
                    f"{arg('weight_key', settings.weight_key)}. Give all inputs their weights under one name, "
                    "which this run then finds by itself."
                )
            settings = settings.with_weights_of(name, bool(earlier.sample_weight_key))
    return settings
