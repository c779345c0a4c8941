"""What the writer hands to the report."""

import dataclasses

from tfx_balance.arrays import Counts
from tfx_balance.artifact.features import Seen
from tfx_balance.planning.plan import Plan
from tfx_balance.writing.heads import Heads


@dataclasses.dataclass
class Outcome:
    """The plan, and what carrying it out showed.

    Attributes:
        input_records: The records in each split of the input.
        label_type: "int64", "float32" or "string".
        duplicates: The records that have the same content as an earlier one.
        shared_records: Where the input's splits stayed, by pair of splits (a, b): the records of a that have
            the same content as one of b.
        units: How many units were cut into new splits.
        held_units: How many of them `previous` had placed.
        time_cuts: With `time_key`, the time from which each split after the first begins.
        past_cut: With `time_key`, by split: the records whose own time belongs to a later split.
    """

    plan: Plan
    input_records: dict[str, int]
    label_type: str
    features: dict[str, Seen]
    duplicates: int
    shared_records: dict[tuple[int, int], int]
    units: int | None
    held_units: int
    time_cuts: list[int | float | str] | None
    past_cut: Counts | None
    heads: Heads
