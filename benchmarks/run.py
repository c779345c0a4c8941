"""Prints each ratio beside its target, and exits with 1 if one is missed. See docs/benchmarks.md."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from pipelines import quiet

PARTS = ["reading", "writing"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    results = []
    with (
        tempfile.TemporaryDirectory(prefix="tfx-balance-bench-") as folder,
        quiet.log_to(Path("build/bench.log")),
    ):
        for part in [only] if only else PARTS:
            for result in importlib.import_module(f"benchmarks.{part}").run(Path(folder) / part):
                print(result, flush=True)
                results.append(result)
    missed = [result for result in results if not result.met]
    print(f"\n{len(results) - len(missed)} of {len(results)} targets met.", *missed, sep="\n")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
