"""A Dask scheduler and its workers, as processes that a test may kill or freeze."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

import distributed

from scripts.hosts import Host
from scripts.processes import ROOT, free_ports, wait_for_port


@dataclasses.dataclass(frozen=True)
class Worker:
    host: Host
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    options: Sequence[str] = ()


class DaskCluster(contextlib.ExitStack):
    """Each worker has one thread and no nanny, so it is one process, and stays dead when it is killed."""

    def __init__(self, scheduler: Host, workers: Sequence[Worker]) -> None:
        super().__init__()
        self._host, self._workers = scheduler, workers
        (self._port,) = free_ports(1)
        self.address = f"tcp://{scheduler.address}:{self._port}"
        self.scheduler: subprocess.Popen[bytes] | None = None
        self.workers: dict[int, subprocess.Popen[bytes]] = {}

    @property
    def beam_args(self) -> list[str]:
        return [
            "--runner=apache_beam.runners.dask.dask_runner.DaskRunner",
            f"--dask_client_address={self.address}",
            "--sdk_container_image=unused",
        ]

    def start(self) -> "DaskCluster":
        """Starts every process that is not running, and waits until all workers have joined."""
        if self.scheduler is None or self.scheduler.poll() is not None:
            for worker in self.workers.values():
                worker.kill()
                worker.wait()
            self.scheduler = self._start(self._host, ["scheduler", f"--port={self._port}"], {})
            wait_for_port(self.scheduler, self._host.address, self._port, self._host.log("scheduler"))
        for number, each in enumerate(self._workers):
            if number not in self.workers or self.workers[number].poll() is not None:
                options = [
                    "--nthreads=1",
                    "--no-nanny",
                    "--memory-limit=0",
                    "--local-directory=.",
                    *each.options,
                ]
                self.workers[number] = self._start(
                    each.host, ["worker", self.address, *options], each.environment
                )
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(len(self._workers), timeout=180)
        return self

    def _start(
        self, host: Host, arguments: Sequence[str], environment: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        addresses = [f"--host={host.address}", "--no-dashboard", f"--dashboard-address={host.address}:0"]
        command = [sys.executable, "-m", "dask", *arguments, *addresses]
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        return self.enter_context(host.running(arguments[0], command, {"PYTHONPATH": paths, **environment}))
