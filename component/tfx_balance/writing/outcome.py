"""What the writer and the report hand to each other."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from tfx_balance.arrays import Counts
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.labels import Label
from tfx_balance.planning.plan import Plan
from tfx_balance.records.values import FeatureProfile

Time = int | float | str
# Takes a count for each stratum of a split, with the unlabelled last. Gives that many of its first records.
ReadSample = Callable[[Counts], pa.LargeBinaryArray]


class SampleTask(NamedTuple):
    """Work on a sample of one split, which the writer runs in its last job. It is pickled, and so is its result.

    Attributes:
        counts: By stratum, with the unlabelled last, the most records that `function` will ask for.
    """

    split: int
    counts: Counts
    function: Callable[[ReadSample], Any]


class Turnover(NamedTuple):
    """How today's units compare with those of `previous`. `kind` is "records", "ids" or "groups".

    Attributes:
        held: Today's units that an earlier run placed.
        new: Today's other units.
        gone: The units of the last run that today's input lacks.
        moved: The records that are in a safer split than `previous` had them in, by id, content or group.
    """

    kind: str
    held: int
    new: int
    gone: int
    moved: int = 0


@dataclasses.dataclass
class Outcome:
    """The plan, and what carrying it out showed.

    Attributes:
        input_records: The records in each split of the input.
        label_type: "int64", "float32" or "string".
        sampled: The result of each `SampleTask`.
        unused_ignore_labels: The entries of `ignore_labels` that no record has.
        label_sets: With `multi_label`, a SciPy matrix by set of labels and class, with a 1 where the set has the
            label, and the records of each set by split and set.
        duplicates: The records that have the same content as an earlier one.
        label_conflicts: The records whose content is also that of a record with another label.
        shared_records: By pair of splits (a, b), the records of a that have the same content as one of b.
        replaced: The records that were left out because another record has their id.
        out_of_range: With `split_times`, the records that were left out because their time is in no range.
        tied_elsewhere: Those that were left out because their time is in the range of one
            split, and their group or `previous` ties them to another.
        units: Where new splits were cut, today's units. Without `previous`, all are new.
        label_sources: If `derive_fn` made the label, the features of the records that it read.
        derived: The features that `derive_fn` made.
        class_names: The name of each label, where a table has them.
        span: In a pipeline, the latest span of the input.
        uncompared: The columns that were left out when given splits were compared, since they differ in those.
        ratios: With `split_ratios` or `fold`, the share that each split should have.
        previous: The manifest of the last run, if there is one.
        time_cuts: Where `time_key` cut by ratios, the time from which each split after the first begins.
        past_cut: In that case, by split, the records whose own time belongs to a later split.
        time_ranges: With `time_key`, the first and the last time of each split.
        overlapping_times: Of given splits, the pairs (a, b) with a < b whose times overlap, or of which the one that
            is trained on comes later.
    """

    plan: Plan
    input_records: dict[str, int]
    label_type: str
    features: dict[str, FeatureProfile]
    sampled: list[Any]
    unused_ignore_labels: list[str] = dataclasses.field(default_factory=list)
    label_sets: tuple[Any, Counts] | None = None
    duplicates: int = 0
    label_conflicts: int = 0
    shared_records: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)
    replaced: int = 0
    out_of_range: int = 0
    tied_elsewhere: int = 0
    units: Turnover | None = None
    label_sources: list[str] = dataclasses.field(default_factory=list)
    derived: set[str] = dataclasses.field(default_factory=set)
    class_names: dict[Label, str] = dataclasses.field(default_factory=dict)
    span: int | None = None
    uncompared: list[str] = dataclasses.field(default_factory=list)
    ratios: list[float] | None = None
    previous: Manifest | None = None
    time_cuts: list[Time] | None = None
    past_cut: Counts | None = None
    time_ranges: list[tuple[Time, Time]] | None = None
    overlapping_times: list[tuple[int, int]] = dataclasses.field(default_factory=list)
