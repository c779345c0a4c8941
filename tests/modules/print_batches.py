"""One of two training hosts. Prints the ids in its first batches. Usage: print_batches.py PATTERN WORKER STEPS"""

import itertools
import json
import sys

from tfx_balance import Equal, balanced_batches

if __name__ == "__main__":
    pattern, worker, steps = sys.argv[1:]
    batches = balanced_batches(pattern, Equal(30), worker=int(worker), workers=2, memory_budget=1e6)
    print(json.dumps([x["id"].ravel().tolist() for x, _ in itertools.islice(batches, int(steps))]))
