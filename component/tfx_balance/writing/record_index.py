"""The record index: about 50 bytes for each record, which is all that the cut needs to know of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import Self

from tfx_balance.arrays import Array, Counts, Floats, Indices, Keys


def _for_all(value: Any) -> Any:
    """The default of a column that only some runs have: one value, which stands for every record."""
    return dataclasses.field(default_factory=lambda: np.asarray(value))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Columns:
    """Arrays whose last axis runs over some records, in the order of the input.

    Attributes:
        content: The 128-bit fingerprint of the features without the label, the id and the weight, as (2, records).
        identity: The 128-bit hash of the id or, without `id_key`, the fingerprint of all features.
        version: 64 bits that tell apart records of one identity.
        older: As (ledgers, 2, records), the fingerprints by which artifacts with other keys know the record.
        size: About its bytes.
        given_split, span: Where in the input it is.
        group, format_2_group: The hash of its group, and the one by which format 2 knows that group.
    """

    content: Keys
    identity: Keys
    version: Keys
    older: Keys
    size: Counts
    given_split: Indices
    span: Counts = _for_all(0)
    weight: Floats = _for_all(np.float32(1))
    group: Keys = _for_all(np.uint64(0))
    format_2_group: Keys = _for_all(np.uint64(0))

    def __len__(self) -> int:
        return len(self.size)

    @property
    def _arrays(self) -> dict[str, Array]:
        return {name: column for name, column in vars(self).items() if column.ndim}

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._arrays.values())

    def take(self, rows: Indices | slice) -> Self:
        return dataclasses.replace(self, **{name: each[..., rows] for name, each in self._arrays.items()})

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        if len(pieces) == 1:
            return pieces[0]
        names = pieces[0]._arrays
        return dataclasses.replace(
            pieces[0],
            **{name: np.concatenate([getattr(each, name) for each in pieces], -1) for name in names},
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexedRecords(_Columns):
    """Records as a worker indexes them, before the classes, the bins and the kind of time are known.

    Attributes:
        combination_key: The hash of its labels and attribute values.
        label: With `bins`, its number.
        time: As `read_times` gives it.
    """

    combination_key: Keys
    label: Floats = _for_all(0.0)
    time: Array = _for_all(0)

    def for_the_cut(self, combination: Indices, ticks: Keys) -> "Records":
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(_Columns)}
        return Records(**shared, combination=combination.astype(np.int32), ticks=ticks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Records(_Columns):
    """Records as the cut sees them.

    Attributes:
        combination: The number of its combination of labels and attribute values.
        ticks: With `time_key`, its time.
        copy: Its number among the records of its identity, from 0.
        address: Where it is in the index. A result finds its way back by that.
    """

    combination: Indices
    ticks: Keys
    copy: Counts = _for_all(0)
    address: Indices = _for_all(0)
