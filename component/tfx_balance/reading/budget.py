"""How a reader shares out its `memory_budget`."""

import dataclasses
import math
import numbers

from tfx_balance.errors import BalanceError

DEFAULT_MEMORY_BUDGET = 1 << 30
DEFAULT_EVAL_MEMORY_BUDGET = 1 << 28

# Threads that inflate and decode. More would mostly wait for Python's lock.
DECODERS = 2

# What ordering one row takes, with the arrays that are made on the way.
_ORDERING_BYTES = 200

# Below this, work on a buffer is mostly overhead.
_LEAST_BYTES = 1 << 18


@dataclasses.dataclass(frozen=True)
class Budget:
    """Bytes for each use. They add up to about 0.9 of the budget, and the rest is what allocators hold back.

    Attributes:
        whole: A table of all rows is kept if it is no larger. Otherwise the rows are streamed.
        piece: When streaming, the table of one piece. One is in use while the next is loaded.
        frames: When streaming from an object store, blocks that the next piece will need again.
        lot, fetchers: The blocks that one thread fetches together, and the number of such threads.
        decoding: What one decoder may have in hand.
        group: The batches that are gathered together. About five such groups are on their way at a time.
        piece_rows: The rows that are ordered at a time.
    """

    whole: int
    piece: int
    frames: int
    lot: int
    fetchers: int
    decoding: int
    group: int
    piece_rows: int

    @classmethod
    def of(cls, memory_budget: float, is_local: bool) -> "Budget":
        if not isinstance(memory_budget, numbers.Real) or not 1 <= memory_budget < math.inf:
            raise BalanceError(
                f"memory_budget must be a number of bytes, such as 2e9, not {memory_budget!r}."
            )

        def share(fraction: float, most: int) -> int:
            return min(max(int(memory_budget * fraction), _LEAST_BYTES), most)

        return cls(
            whole=int(memory_budget * 0.6),
            piece=int(memory_budget * (0.27 if is_local else 0.12)),
            frames=0 if is_local else int(memory_budget * 0.25),
            lot=share(0.02, 2 << 20 if is_local else 8 << 20),
            fetchers=DECODERS if is_local else 6,
            decoding=share(0.06, 16 << 20),
            group=min(int(memory_budget * 0.015), 4 << 20),
            piece_rows=share(0.1, _ORDERING_BYTES << 18) // _ORDERING_BYTES,
        )
