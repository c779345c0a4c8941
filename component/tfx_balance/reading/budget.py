"""How a reader shares out its `memory_budget`."""

import dataclasses
import math
import numbers

from tfx_balance.errors import BalanceError

DEFAULT_MEMORY_BUDGET = 1 << 30
DEFAULT_EVAL_MEMORY_BUDGET = 1 << 28

# What ordering one row takes, with the arrays that are made on the way.
_ORDERING_BYTES = 200

_MB = 1 << 20

# A smaller segment takes so few rows from each open block that inflating those blocks is most of the work.
LEAST_SEGMENT_MEGABYTES = 8

# What the least shares below come to, with the allocators' part.
_WORKING_BYTES = 40 * _MB


@dataclasses.dataclass(frozen=True)
class Budget:
    """Bytes for each use. They add up to about 0.9 of the budget, and the rest is what allocators hold back.

    Attributes:
        all_rows: All records are kept decoded if they take no more. Otherwise they are streamed.
        segment: When streaming, the decoded records of one segment. One is in use while the next is loaded.
        block_cache: When streaming from an object store, blocks that the next segment will need again.
        prefetch: When streaming from an object store, the new blocks of the segment that is being planned.
        fetch, fetchers: The blocks that one thread fetches together, and the number of threads that fetch ahead.
        decoding: What is in hand while records are decoded.
        gathered: The batches that are gathered together. About five such lots are on their way at a time.
        ordered_rows: The rows that are ordered at a time.
    """

    all_rows: int
    segment: int
    block_cache: int
    prefetch: int
    fetch: int
    fetchers: int
    decoding: int
    gathered: int
    ordered_rows: int

    @classmethod
    def of(cls, memory_budget: float, is_local: bool) -> "Budget":
        if not isinstance(memory_budget, numbers.Real) or not 1 <= memory_budget < math.inf:
            raise BalanceError(
                f"memory_budget must be a number of bytes, such as 2e9, not {memory_budget!r}."
            )

        def share(fraction: float, least: float, most: float) -> int:
            """Below `least` megabytes the work is mostly overhead, and above `most` nothing is gained."""
            return int(min(max(memory_budget * fraction, least * _MB), most * _MB))

        return cls(
            all_rows=int(max(min(memory_budget * 0.6, memory_budget - _WORKING_BYTES), memory_budget * 0.25)),
            segment=share(0.24 if is_local else 0.12, LEAST_SEGMENT_MEGABYTES, math.inf),
            block_cache=0 if is_local else int(memory_budget * 0.25),
            prefetch=0 if is_local else int(memory_budget * 0.08),
            fetch=share(0.04, 2, 8) if is_local else share(0.02, 0.25, 8),
            fetchers=0 if is_local else 4,
            decoding=share(0.08, 8, 96),
            gathered=share(0.015, 1, 4),
            ordered_rows=share(0.1, 5, 50) // _ORDERING_BYTES,
        )
