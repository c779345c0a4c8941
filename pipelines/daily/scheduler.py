"""Does to a run what a preempted machine would. Nothing here belongs in a pipeline of your own."""

import multiprocessing
from collections.abc import Callable
from pathlib import Path


def kill_at_first_backup(run: Callable[[], None], backups: Path) -> None:
    """Starts the run in a process of its own, and kills that process once training has saved an epoch."""
    process = multiprocessing.get_context("spawn").Process(target=run)
    process.start()
    try:
        while not _has_backup(backups):
            process.join(timeout=0.01)
            if process.exitcode is not None:
                raise RuntimeError(f"The run ended with code {process.exitcode} before it could be killed.")
    finally:
        process.kill()
        process.join()


def _has_backup(backups: Path) -> bool:
    """Keras writes this file after the weights."""
    return any(path.stat().st_size for path in backups.glob("*/training_metadata.json"))
