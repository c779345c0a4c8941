"""The record index: about 50 bytes for each record, which is all that the cut needs to know of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfx_balance.arrays import Array, Counts, Indices, Keys
from tfx_balance.planning.splits import NOT_PLACED

# Sorting and joining takes this many times the memory that moving records does, so the cut's tasks are smaller.
OVERHEAD = 4


@dataclasses.dataclass(frozen=True)
class RecordIndex:
    """Columns whose last axis runs over some records, in the order of the input. Others are None, or one value for all.

    A 128-bit hash has the shape (2, records).

    Attributes:
        content: The 128-bit fingerprint of the features, without the label, the id and the weight.
        identity: The 128-bit hash of the id or, without `id_key`, the fingerprint of all features.
        version: 64 bits that tell apart records of one identity.
        older: In the shape (ledgers, 2, records), the fingerprints by which earlier artifacts know the record.
        combination: The key of its combination, and from the cut on that combination's number.
        size: About its bytes.
        split, span: Where in the input it is. Once the cut has decided, `split` is where it goes.
        label: With `bins`, its number.
        time: As `read_times` gives it, and from the cut on as ticks.
        format_2_group: The hash by which format 2 knows its group.
        row, copy: From the cut, its place in its partition, and its number among the records of its identity.
        subset: From the cut, the split or fold that `previous` holds it in, and then the one that it goes to.
        held_by_id, was_known: Whether `previous` holds it by its id, and whether it knew it at all.
    """

    content: Keys
    identity: Keys
    version: Any
    older: Keys
    combination: Array
    size: Counts
    split: Indices
    span: Any = None
    label: Any = None
    time: Any = None
    weight: Any = None
    group: Any = None
    format_2_group: Any = None
    row: Any = None
    copy: Any = None
    held_by_id: Any = False
    was_known: Any = False
    subset: Any = NOT_PLACED

    def __len__(self) -> int:
        return len(self.size)

    @property
    def _columns(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def take(self, rows: Indices) -> "RecordIndex":
        return dataclasses.replace(
            self, **{name: column[..., rows] for name, column in self._columns.items()}
        )

    @classmethod
    def join(cls, pieces: Sequence["RecordIndex"]) -> "RecordIndex":
        if len(pieces) == 1:
            return pieces[0]
        return cls(
            **{name: np.concatenate([getattr(p, name) for p in pieces], -1) for name in pieces[0]._columns}
        )
