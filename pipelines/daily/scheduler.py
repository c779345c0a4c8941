"""Plays the scheduler for three days of made-up payments, and kills one day's training as a preempted machine would.

Nothing here belongs in a pipeline of your own.
"""

import functools
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipelines import local
from pipelines.daily import checks, payments

DAYS = 3
KILLED_DAY = 2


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


def run_day(root: Path, day: int, config: dict[str, Any]) -> None:
    from pipelines.daily.pipeline import components

    local.run(components(root / "data", root, config), root, run_id=f"day-{day}")


def main() -> None:
    parser = local.parser(__doc__, "daily")
    parser.add_argument("--payments", type=int, default=20_000, help="how many there are on each day")
    parser.add_argument(
        "--seed", type=int, default=0, help="decides the splits, the order and the first weights"
    )
    options = parser.parse_args()
    with local.new_run(options.output) as root:
        # This loads TFX, whose messages now go to the log.
        from pipelines.daily.pipeline import CONFIG

        config = {**CONFIG, "seed": options.seed}
        for day in range(1, DAYS + 1):
            print(f"\nDay {day}")
            payments.write_day(root / "data", day, options.payments)
            if day == KILLED_DAY:
                kill_at_first_backup(functools.partial(run_day, root, day, config), root / "backups")
                print("Killed during training. The same run starts again.")
            run_day(root, day, config)
            checks.print_splitter(root)
            checks.print_day(root, config)
        checks.print_leaks(root, config)
        checks.print_serving(root, config, payments.generate(DAYS + 1, 50_000))


if __name__ == "__main__":
    main()
