"""The types of value that a record can hold, and what some records hold under one name."""

from typing import Any, Literal, NamedTuple

import numpy as np

from tfx_balance.errors import BalanceError
from tfx_balance.limits import MAX_FEATURES

ValueType = Literal["int64", "float32", "string"]

NUMPY_TYPES: dict[str, Any] = {"int64": np.int64, "float32": np.float32, "string": object}

# The struct column in which TFDV expects the feature lists of SequenceExamples.
SEQUENCES = "##SEQUENCE##"

# The features of a file from a class folder, beside its label.
CONTENT_KEY, PATH_KEY = "content", "path"


class FeatureProfile(NamedTuple):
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


def add_profile(features: dict[str, FeatureProfile], name: str, new: FeatureProfile) -> None:
    old = features.setdefault(name, new)
    if old is new:
        check_feature_count(len(features))
        return
    if old.in_sequence != new.in_sequence:
        raise BalanceError(
            f"{name!r} is both a feature of the context and a feature list. Rename one of them."
        )
    if old.type and new.type and old.type != new.type:
        raise mixed_types(f"feature {name!r} holds {old.type} in some and {new.type} in others")
    least = min(old.least, new.least) if old.present and new.present else old.least + new.least
    most, bits = max(old.most, new.most), max(old.bits, new.bits)
    features[name] = FeatureProfile(
        old.type or new.type, old.present + new.present, least, most, old.in_sequence, bits
    )


def mixed_types(detail: str) -> BalanceError:
    return BalanceError(f"The records disagree on a type: {detail}. Write each feature with one type.")


def check_feature_count(names: int) -> None:
    if names > MAX_FEATURES:
        raise BalanceError(
            f"The records have more than {MAX_FEATURES:,} different feature names, which is the limit. Where names "
            "are data, such as words or ids, store them as the values of one feature, and their numbers in another."
        )
