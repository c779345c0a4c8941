"""Prints each ratio beside its target, and exits with 1 if one is missed. See docs/evidence/benchmarks.md."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from pipelines import quiet

# By name, the module and the function that yields a part's results.
PARTS = {
    "reading": ("reading", "run"),
    "memory": ("memory", "run"),
    "writing": ("writing", "run"),
    "tables": ("tables", "run"),
    "frames": ("frames", "run"),
    "sampler": ("writing", "against_the_sampler"),
    "loaders": ("loaders", "run"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parts = parser.parse_args().parts
    results = []
    with (
        tempfile.TemporaryDirectory(prefix="tfx-balance-bench-") as folder,
        quiet.log_to(Path("build/bench.log")),
    ):
        for part in parts:
            module, function = PARTS[part]
            for result in getattr(importlib.import_module(f"benchmarks.{module}"), function)(
                Path(folder) / part
            ):
                print(result, flush=True)
                results.append(result)
    missed = [result for result in results if not result.met]
    print(f"\n{len(results) - len(missed)} of {len(results)} targets met.", *missed, sep="\n")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
