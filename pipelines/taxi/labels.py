"""The label, in a module of its own so that a change to the model does not make TFX cut the splits again."""

from collections.abc import Mapping

import numpy as np

LABEL = "big_tip"
SHARE_OF_FARE = 0.3


def derive(rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {LABEL: rows["tips"] > SHARE_OF_FARE * rows["fare"]}
