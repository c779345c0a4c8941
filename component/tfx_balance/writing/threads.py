"""Makes the two passes on threads, which spares a script or a notebook Beam's seconds of start-up.

`beam_runner.py` has the same steps as Beam transforms.
"""

import collections
import concurrent.futures
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from tfx_balance.inputs.data import Progress

if TYPE_CHECKING:
    from tfx_balance.writing.bundles import Bundle
    from tfx_balance.writing.count import CountedBundle, CountJob
    from tfx_balance.writing.store import StoreJob

Element = TypeVar("Element")
Output = TypeVar("Output")

# Each thread holds a task's records a few times over.
_MOST_THREADS = 8


@dataclasses.dataclass(frozen=True)
class ThreadRunner:
    """Calls `progress(step, tasks done, tasks in all)` as it goes."""

    progress: Progress
    on_this_machine = True
    shuffles_on_disk = False

    def count(self, job: "CountJob", bundles: Sequence["Bundle"]) -> None:
        if job.settings.derive_fn is not None:
            job.merge_features(self._flat_map("FindFeatures", job.find_features, bundles))
        self._flat_map("IndexRecords", job.index_records, bundles)

    def store(self, job: "StoreJob", bundles: Sequence["CountedBundle"]) -> None:
        packets = self._flat_map("Route", job.route, bundles)
        if job.shuffle.has_relays:
            packets = self._flat_map("Relay", job.shuffle.relay, _group_by_key(packets))
        job.list_pools(self._flat_map("WritePools", job.write_pool_file, _group_by_key(packets)))
        self._flat_map("WriteSplits", job.write_shard, job.shards)
        self._flat_map("Statistics", job.study_sample, range(len(job.samples)))

    def _flat_map(
        self, step: str, function: Callable[[Element], Iterable[Output]], elements: Sequence[Element]
    ) -> list[Output]:
        outputs, stopped = list[Output](), False

        def work(element: Element) -> list[Output]:
            return [] if stopped else list(itertools.takewhile(lambda _: not stopped, function(element)))

        self.progress(step, 0, len(elements))
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
            try:
                for done, some in enumerate(threads.map(work, elements), 1):
                    outputs += some
                    self.progress(step, done, len(elements))
            finally:
                # After an error or Ctrl-C, the other tasks end at their next output.
                stopped = True
        return outputs


def _group_by_key(pairs: Iterable[tuple[int, Output]]) -> list[tuple[int, list[Output]]]:
    groups = collections.defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return sorted(groups.items())
