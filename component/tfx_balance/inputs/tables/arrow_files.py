"""Arrow and Feather files, which is also how Hugging Face saves a dataset."""

from collections.abc import Iterator

import pyarrow as pa

from tfx_balance.inputs.tables import arrow_types, opening
from tfx_balance.inputs.tables.rows import SpilledRows, spill

# Those of a file, and of a stream.
MAGICS = (b"ARROW1", b"\xff\xff\xff\xff")


def rows(path: str, folder: str | None) -> list[SpilledRows]:
    return list(spill(_tables(path), path, folder))


def _tables(path: str) -> Iterator[pa.Table]:
    with opening.for_arrow(path) as source:
        is_file = source.read(len(MAGICS[0])) == MAGICS[0]
        source.seek(0)
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)
        arrow_types.check_names(pa.struct(reader.schema))
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            # Arrow trusts a file's offsets, and would read beyond its buffers where they are damaged.
            batch.validate(full=True)
            yield pa.Table.from_batches([batch])
