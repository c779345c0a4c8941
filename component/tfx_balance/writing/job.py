"""Count, plan, write: the whole of ClassBalancer's work on `balanced_examples`, without TFX."""

import logging
from collections.abc import Callable, Iterable, Iterator

import apache_beam as beam
from tensorflow_metadata.proto.v0 import schema_pb2

from tfx_balance.artifact import blocks, features, files, layout, manifest
from tfx_balance.artifact.pool_files import PoolFile
from tfx_balance.planning.census import Census, Tally
from tfx_balance.planning.plan import Plan, make_plan
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting.outcome import Outcome
from tfx_balance.strata import Strata
from tfx_balance.writing import count, exchange
from tfx_balance.writing.pool_files import PoolFiles
from tfx_balance.writing.samples import Samples
from tfx_balance.writing.scratch import Scratch
from tfx_balance.writing.shards import Shards
from tfx_balance.writing.write import Writer

_LOG = logging.getLogger(__name__)


class Job:
    """The launching process's part. It sees counts and statistics, and never a record."""

    def __init__(self, root: str, settings: Settings, make_pipeline: Callable[[], beam.Pipeline]) -> None:
        self._root, self._settings, self._make_pipeline = root, settings, make_pipeline
        self._scratch = Scratch(layout.scratch_folder(root))

    def run(
        self,
        splits: dict[str, list[str]],
        schema: schema_pb2.Schema | None,
        before_commit: Callable[[Outcome], None],
    ) -> None:
        """Balances the files of the input's splits. The artifact opens only once everything has succeeded."""
        self._settings.check_balance_splits(self._settings.new_splits or list(splits))
        self._remove_earlier_attempt()
        try:
            with self._scratch.raising_refusals():
                self._run(splits, schema, before_commit)
        finally:
            files.remove_tree(self._scratch.folder)

    def _run(
        self,
        splits: dict[str, list[str]],
        schema: schema_pb2.Schema | None,
        before_commit: Callable[[Outcome], None],
    ) -> None:
        settings = self._settings
        paths = list(enumerate(path for paths in splits.values() for path in paths))
        census = Census.add_up(splits, self._count(paths), settings)
        plan, numberings = make_plan(census, settings)
        seen = {name: features.Seen(*found) for name, found in census.features.items()}  # type: ignore[arg-type]
        spec = features.describe(seen, int(plan.natural[:, :-1].sum()), settings.label_key, schema)

        writer = Writer(self._root, settings.feature_statistics)
        writer.hand_over(plan, numberings, schema.SerializeToString() if schema else b"")
        self._write(paths, plan, writer)

        stored = {name: self._index_split(writer, plan, split) for split, name in enumerate(plan.splits)}
        samples = [writer.results(Samples, split) for split in range(len(stored))]
        label_kind = str(census.features[settings.label_key][0])
        before_commit(Outcome(plan, census.records_by_split(), label_kind, writer.shared_records(), samples))
        strata = Strata(settings.label_key, "classes", plan.labels, plan.y, list(range(len(plan.labels))))
        target = manifest.Target(label_kind, settings.one_hot)  # type: ignore[arg-type]
        origin = manifest.Origin(census.records_by_split(), None)
        whole = manifest.Manifest(
            layout.FORMAT_VERSION, strata, target, "example", spec, origin, None, stored
        )
        self._scratch.publish(layout.manifest_path(self._root), whole.encode())

    def _remove_earlier_attempt(self) -> None:
        self._scratch.clear()
        files.remove_tree(layout.own_folder(self._root))
        # On an object store, a folder without files may not exist.
        for name in files.names_in(self._root) if files.gfile.isdir(self._root) else []:
            if name.startswith(layout.SPLIT_PREFIX):
                files.remove_tree(f"{self._root}/{name}")

    def _count(self, paths: list[tuple[int, str]]) -> Iterator[Tally]:
        _LOG.info("Counting the classes.")
        with self._make_pipeline() as pipeline:
            (
                pipeline
                | "ListFiles" >> beam.Create(paths)
                | "CountClasses" >> beam.ParDo(_CountClasses(self._settings, self._scratch))
            )
        return files.in_threads(lambda file: self._scratch.load_fields(f"tally-{file[0]}", Tally), paths)

    def _write(self, paths: list[tuple[int, str]], plan: Plan, writer: Writer) -> None:
        _LOG.info(f"Writing {plan.written.sum():,} records of {len(plan.labels):,} classes.")
        for name in plan.splits:
            files.gfile.makedirs(layout.split_folder(self._root, name))
            files.gfile.makedirs(layout.pools_folder(self._root, name))
        with self._make_pipeline() as pipeline:
            (
                pipeline
                | "ListFiles" >> beam.Create(paths)
                | "RouteRecords" >> beam.ParDo(_RouteRecords(writer, exchange.groups_in_memory(pipeline)))
                | "GroupByTask" >> beam.GroupByKey()
                | "WriteTasks" >> beam.ParDo(_WriteTasks(writer))
            )

    def _index_split(self, writer: Writer, plan: Plan, split: int) -> manifest.StoredSplit:
        name = plan.splits[split]
        pool_files, shards = (writer.results(kind, split) for kind in (PoolFiles, Shards))
        paths = (layout.shard_path(self._root, name, task, len(shards)) for task in shards)
        kept, record_bytes = plan.kept[split, :-1], plan.record_bytes[:-1]
        return manifest.StoredSplit(
            natural=plan.natural[split, :-1].tolist(),
            kept=kept.tolist(),
            written=plan.written[split, :-1].tolist(),
            unlabelled=int(plan.natural[split, -1]),
            record_bytes=record_bytes.tolist(),
            block_rows=blocks.choose_block_rows(kept, record_bytes).tolist(),
            label_totals=plan.natural[split, :-1].tolist(),
            shards=[manifest.StoredFile.of(files.read(path)) for path in paths],
            pools=[PoolFile(*result["stored"].tolist()) for result in pool_files.values()],
            label_pairs=None,
        )


class _CountClasses(beam.DoFn):
    def __init__(self, settings: Settings, scratch: Scratch) -> None:
        self._settings, self._scratch = settings, scratch

    def process(self, file: tuple[int, str]) -> None:
        count.count_file(*file, self._settings, self._scratch)


class _RouteRecords(beam.DoFn):
    def __init__(self, writer: Writer, park: bool) -> None:
        self._writer, self._park = writer, park

    def process(self, file: tuple[int, str]) -> Iterator[tuple[str, exchange.Parcel]]:
        return self._writer.route_file(*file, self._park)


class _WriteTasks(beam.DoFn):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def process(self, task: tuple[str, Iterable[exchange.Parcel]]) -> None:
        self._writer.run_task(*task)
