"""`tfx-balance split`: a table in, and one Parquet file out for each split."""

import concurrent.futures
import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from tfx_balance.artifact import layout
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables.arrow_types import table_bytes
from tfx_balance.reporting import outputs
from tfx_balance.reporting.report import Report
from tfx_balance.standalone import output_folder
from tfx_balance.standalone.call import Call, folder_path
from tfx_balance.standalone.progress import Progress, reporting
from tfx_balance.standalone.split_rows import SplitRows
from tfx_balance.storage import files
from tfx_balance.writing.describe import describe
from tfx_balance.writing.scratch import Scratch

# The rows of all splits that wait in memory to fill their row groups.
_WAITING_BYTES = 24 << 20

_LOG = logging.getLogger(__name__)


def split_files(
    data: Any, output: str, label_key: str | Sequence[str], progress: bool | Progress = True, **options: Any
) -> Report:
    """Writes what `split_table` returns, and the report. A run that fails leaves nothing behind.

    The folder also gets a manifest and the ledgers, as an artifact without records, so that it can be `previous`.
    """
    output = folder_path("output", output)
    if not files.is_local(output):
        raise BalanceError(
            f"Parquet files are written a piece at a time, which needs a disk. Set {arg('output')} to a local "
            f"folder, and copy that to {output}."
        )
    call = Call.of(data, label_key, **options)
    call.check_apart(output)
    splits = call.settings.new_splits or list(call.sources.splits)
    names = [*map(layout.table_name, splits), "class_report", layout.own_folder("").lstrip("/")]
    with output_folder.writing(output, names) as places, reporting(progress) as report_progress:
        *paths, report_folder, _ = places
        root = output_folder.work_folder(output)
        with Scratch.beside(root) as scratch:
            cut = SplitRows.cut(call, scratch, report_progress)
            _write_parquet(cut, dict(zip(splits, paths, strict=True)), report_progress)
            manifest, report = describe(cut.run, cut.assigned, root), cut.report()
        outputs.write_report(report, report_folder, root)
        files.write(layout.manifest_path(root), manifest.with_report(root).encode())
    return report


def _write_parquet(cut: SplitRows, paths: dict[str, str], progress: Progress | None) -> None:
    """One thread encodes a row group while this one gathers the next."""
    done, total = 0, int(cut.assigned.plan.written.sum())
    _LOG.info(f"Writing {total:,} rows.")
    waiting: dict[str, list[pa.Table]] = {name: [] for name in paths}
    sizes, pending = dict.fromkeys(paths, 0), list[concurrent.futures.Future[None]]()
    with contextlib.ExitStack() as stack:
        writers = {name: stack.enter_context(_writer(path, cut.schema)) for name, path in paths.items()}
        thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))

        def flush(name: str) -> None:
            while pending:
                pending.pop().result()
            pending.append(thread.submit(writers[name].write_table, pa.concat_tables(waiting[name])))
            waiting[name], sizes[name] = [], 0

        for name, piece in cut.pieces():
            waiting[name].append(piece)
            sizes[name] += table_bytes(piece)
            if sum(sizes.values()) >= _WAITING_BYTES:
                flush(max(sizes, key=sizes.__getitem__))
            if progress:
                progress("Writing the splits", done := done + piece.num_rows, total)
        for name in [name for name in paths if waiting[name]]:
            flush(name)
        pending.pop().result()


def _writer(path: str, schema: pa.Schema) -> parquet.ParquetWriter:
    # Floats seldom repeat, and looking each up in a dictionary would take most of the time.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    try:
        return parquet.ParquetWriter(path, schema, version="2.6", use_dictionary=repeating)
    except pa.ArrowNotImplementedError as error:
        raise BalanceError(
            f"Arrow {pa.__version__} cannot write one of the columns as Parquet: {error}. "
            f"Name it in {arg('exclude_columns')}."
        ) from None
