"""Which records TFDV sees. Its cost grows with records and slices, so both are bounded."""

import numpy as np

from tfx_balance.arrays import Array, ceil_div
from tfx_balance.planning.plan import Plan

ALL_RECORDS, ALL_BYTES = 50_000, 32 << 20
CLASS_RECORDS, CLASS_BYTES = 2_000, 4 << 20
MOST_SLICES = 50

# The number of the "All Examples" sample. The others are numbered by their class's position.
ALL_EXAMPLES = -1


def sample_sizes(plan: Plan) -> tuple[Array, Array]:
    """By split and class: the records in the "All Examples" sample, and those in the class's own slice.

    A sample is the records of lowest rank, so it is uniform and seeded. The first has the natural mix.
    """
    in_all = np.zeros_like(plan.natural)
    for s, natural in enumerate(plan.natural):
        records = int(natural.sum())
        size = min(records, ALL_RECORDS, ceil_div(ALL_BYTES * records, int(natural @ plan.record_bytes)))
        in_all[s] = np.diff((np.cumsum(natural) * size + records // 2) // records, prepend=0)

    totals = plan.natural[:, :-1].sum(axis=0)
    by_size = np.argsort(totals, kind="stable")[np.count_nonzero(totals == 0) :]
    sliced = np.union1d(by_size[: MOST_SLICES // 2], by_size[-MOST_SLICES // 2 :])
    most = np.zeros_like(plan.record_bytes)
    most[sliced] = np.minimum(CLASS_RECORDS, ceil_div(CLASS_BYTES, plan.record_bytes[sliced]))
    return in_all, np.minimum(plan.natural, most)
