"""Runs jobs in threads, which spares a script or a notebook Beam's seconds of start-up."""

import collections
import concurrent.futures
import os
from collections.abc import Callable

from tfx_balance.writing.runners.job import Job, Message, Runner, Send

# Each thread holds a task's records a few times over.
_MOST_THREADS = 8


class LocalRunner(Runner):
    """Calls `progress(step, tasks done, tasks in all)` as it goes."""

    def __init__(self, progress: Callable[[str, int, int], None] | None = None) -> None:
        self._progress = progress or (lambda step, done, total: None)

    @property
    def on_this_machine(self) -> bool:
        return True

    def for_small_jobs(self) -> Runner:
        return self

    def execute(self, job: Job) -> None:
        messages: dict[int, list[Message]] = {task: [] for task in range(job.steps[0].results.tasks)}
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
            for number in range(len(job.steps)):
                messages = self._run_step(job, number, messages, threads)

    def _run_step(
        self, job: Job, number: int, messages: dict[int, list[Message]], threads: concurrent.futures.Executor
    ) -> dict[int, list[Message]]:
        name, sent, stopped = job.steps[number].name, collections.defaultdict(list), False

        def run_task(task: int) -> list[Send]:
            sends = []
            for output in () if stopped else job.run_task(number, task, messages[task]):
                if stopped:
                    break
                if isinstance(output, Send):
                    sends.append(output)
            return sends

        self._progress(name, 0, len(messages))
        try:
            for done, sends in enumerate(threads.map(run_task, sorted(messages)), 1):
                self._progress(name, done, len(messages))
                for task, message in sends:
                    sent[task].append(message)
        finally:
            # After an error or Ctrl-C, the other tasks end at their next output.
            stopped = True
        return sent
