"""Finds byte-identical records in different splits, by their 64-bit fingerprints."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xxhash

from tfx_balance.arrays import Array, groups
from tfx_balance.planning.plan import Plan
from tfx_balance.writing.destinations import RECORD_OVERHEAD, task_count


class Overlaps:
    """Each task receives one range of fingerprints from all splits."""

    def __init__(self, plan: Plan) -> None:
        self._splits = len(plan.splits)
        self.task_count = task_count(int(plan.natural.sum()) * RECORD_OVERHEAD) if self._splits > 1 else 0

    def route(self, records: list[bytes], split: Array) -> Iterator[tuple[int, pa.Table]]:
        if self.task_count:
            fingerprint = np.fromiter(map(xxhash.xxh3_64_intdigest, records), np.uint64, len(records))
            for task, chosen in groups(fingerprint % np.uint64(self.task_count)):
                yield task, pa.table({"fingerprint": fingerprint[chosen], "split": split[chosen]})

    def count(self, table: pa.Table) -> Array:
        """Entry [a, b] is the number of records in split a that are also in split b."""
        _, distinct = np.unique(table["fingerprint"].to_numpy(), return_inverse=True)
        split = table["split"].to_numpy()
        shared = np.zeros((self._splits, self._splits), np.int64)
        for other, members in groups(split):
            is_there = np.zeros(len(table), bool)
            is_there[distinct[members]] = True
            shared[:, other] = np.bincount(
                split[is_there[distinct] & (split != other)], minlength=self._splits
            )
        return shared
