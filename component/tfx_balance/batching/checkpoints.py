"""The `state_dict` of a sampler or a reader: a batch index, and a digest of what decides the batches before it."""

import hashlib
from collections.abc import Mapping
from typing import Any, Protocol

from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.limits import MAX_START_STEP


class Described(Protocol):
    def describe(self, batches: int) -> str:
        """Text that differs wherever the first so many batches may. It is the same on all workers."""


def save(order: Described, batch_index: int) -> dict[str, Any]:
    digest = hashlib.sha256(order.describe(batch_index).encode()).hexdigest()
    return {"batch_index": batch_index, "digest": digest[:16]}


def restore(order: Described, state: Any) -> int:
    """The state's batch index, if this order has the same batches up to there."""
    if not isinstance(state, Mapping) or not state.keys() >= {"batch_index", "digest"}:
        raise BalanceError(f"load_state_dict takes what state_dict returned, not {state!r}.")
    batch_index = whole_number("The state's batch_index", state["batch_index"], 0, MAX_START_STEP)
    if state["digest"] != save(order, batch_index)["digest"]:
        raise BalanceError(
            f"This state was saved after {batch_index:,} batches of other data, another seed or another recipe, "
            "so going on from it would skip and repeat records. Use the same data and arguments, or leave this "
            "state out to start anew. A run can gain later phases only if it began as Phases, so begin one whose "
            "recipe may change as Phases({0: recipe})."
        )
    return batch_index
