"""A small table of payments, and what `balance` makes of it."""

import collections

import numpy as np
import pandas as pd

from tests.support.runs import examples_in
from tfx_balance import balance


def payments(rows=800):
    """`row` numbers the rows. float32 cannot tell most of the amounts apart."""
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "row": np.arange(rows),
            "amount": 1e6 + np.arange(rows) / 160 + 1e-3,
            "user": [f"u{each}" for each in random.integers(90, size=rows)],
            "shop": random.choice(["web", "till"], rows),
            "day": random.integers(50, size=rows),
            "stands_for": random.integers(1, 9, rows) / 2,
            "tags": [sorted({"a", *random.choice(list("abcde"), 2).tolist()})[i % 2 :] for i in range(rows)],
            "label": random.choice(3, rows, p=[0.85, 0.1, 0.05]),
        }
    )


def rows_of_balance(data, folder, label_key="label", **arguments):
    """By split, the sorted `row` of each record that `balance` writes. Also returns the opened artifact."""
    result = balance(data, folder, label_key, **arguments)
    opened = examples_in(result.examples)
    return {split: sorted(opened.values("row", split)) for split in result.splits}, opened


def counts(values):
    return dict(collections.Counter(np.asarray(values).tolist()))
