"""The first pass: counts each input file, and notes the cell of each record for the second."""

import numpy as np
import pyarrow as pa

from tfx_balance.arrays import Array
from tfx_balance.artifact import files, tfrecords
from tfx_balance.planning.census import Cells, Features, Tally, merge_features
from tfx_balance.planning.settings import Settings
from tfx_balance.writing import decoding
from tfx_balance.writing.scratch import Scratch

CELL_NUMBER = np.dtype("<u4")

# The decoder is fastest on batches that stay in the CPU's cache.
_DECODE_RECORDS = 512


def count_file(file: int, path: str, settings: Settings, scratch: Scratch) -> None:
    """Holds one chunk of records and the file's cells. Leaves `tally-<file>` and `cells-<file>`."""
    cells = Cells(settings)
    features: Features = {}
    counts, sizes = np.zeros(0, np.int64), np.zeros(0, np.int64)
    attempt = scratch.new_path()
    with scratch.noting_refusals(), files.gfile.GFile(attempt, "wb") as noted:
        noted.write(b"")
        for records in tfrecords.read(path):
            batches = (records[i : i + _DECODE_RECORDS] for i in range(0, len(records), _DECODE_RECORDS))
            # Decoding is most of the work, and it releases the GIL.
            decoded = files.in_threads(lambda batch: decoding.decode(batch, path), batches)
            cell = np.concatenate([_cells_of(batch, settings, cells, features) for batch in decoded])
            noted.write(cell.astype(CELL_NUMBER).tobytes())
            counts, sizes = (
                np.pad(column, (0, len(cells.numbers) - len(column))) for column in (counts, sizes)
            )
            np.add.at(counts, cell, 1)
            np.add.at(sizes, cell, np.fromiter(map(len, records), np.int64, len(records)))
    files.gfile.rename(attempt, scratch.path(f"cells-{file}"), overwrite=True)
    scratch.save_fields(f"tally-{file}", Tally(list(cells.numbers), counts, sizes, features))


def _cells_of(batch: pa.RecordBatch, settings: Settings, cells: Cells, features: Features) -> Array:
    """Returns the cell number of each record, and adds what it sees to `cells` and `features`."""
    labels, label_index = decoding.find_labels(batch, settings)
    groups, group_index = decoding.find_groups(batch, settings.group_key)
    labelled = np.array([label is not None for label in labels])[label_index]
    merge_features(features, decoding.describe_features(batch, labelled))
    pairs, pair_index = np.unique(label_index * len(groups) + group_index, return_inverse=True)
    found = ((labels[pair // len(groups)], groups[pair % len(groups)]) for pair in pairs.tolist())
    return cells.number(found)[pair_index]
