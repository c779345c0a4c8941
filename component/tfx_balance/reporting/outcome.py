"""What the writer hands to the report."""

import dataclasses

from tfx_balance.arrays import Array
from tfx_balance.planning.plan import Plan


@dataclasses.dataclass
class Outcome:
    """The plan, and what carrying it out showed.

    Attributes:
        input_records: The records in each split of the input.
        label_kind: "int64", "float32" or "string".
        shared_records: Entry [a, b] counts the records of split a that are byte-identical to one in split b.
        samples: By split and sample, TFDV's serialised statistics: "natural", and for some classes "kept".
    """

    plan: Plan
    input_records: dict[str, int]
    label_kind: str
    shared_records: Array
    samples: list[dict[int, dict[str, Array]]]
