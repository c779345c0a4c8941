"""The types of value that a record can hold, and what some records hold under one name."""

import dataclasses
from typing import Any, Literal

import numpy as np

from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_FEATURES

ValueType = Literal["int64", "float32", "string"]

NUMPY_TYPES: dict[str, Any] = {"int64": np.int64, "float32": np.float32, "string": object}

# The struct column in which TFDV expects the feature lists of SequenceExamples.
SEQUENCES = "##SEQUENCE##"

# The features of a file from a class folder, beside its label.
CONTENT_KEY, PATH_KEY = "content", "path"


@dataclasses.dataclass(frozen=True)
class Seen:
    """What the labelled records hold under one name.

    Attributes:
        type: None if no record has a value.
        present: The records with at least one value.
        least, most: The number of values, over those records.
        in_sequence: It is a feature list of SequenceExamples.
        bits: For integers, how many bits the widest needs. A negative one needs 64.
    """

    type: ValueType | None
    present: int
    least: int
    most: int
    in_sequence: bool = False
    bits: int = 64


def mixed_types(detail: str) -> BalanceError:
    return BalanceError(f"The records disagree on a type: {detail}. Write each feature with one type.")


def check_feature_count(names: int) -> None:
    if names > MAX_FEATURES:
        raise BalanceError(
            f"The records have more than {MAX_FEATURES:,} different feature names, which is the limit. Where names "
            "are data, such as words or ids, store them as the values of one feature, and their numbers in another."
        )
