"""Shares out the batches of each step among the workers.

A step is `workers` consecutive batches of the stream, and each worker takes one. Within the step, the positions of
a class are then reassigned, so that those in the same blocks go to the same worker. If two workers each draw 3 of
positions 0 to 5 from a window of two blocks, the first gets 0, 2, 4 and the second 1, 3, 5. So a worker fetches few
blocks, while the records of the step, and the classes in each batch, stay as they are.
"""

import numpy as np

from tfx_balance.arrays import Counts, Indices, Keys, owners, ranges, starts
from tfx_balance.batching.cycles import NEVER
from tfx_balance.batching.schedules import Draws, Schedule

# Any few consecutive block groups are spread evenly over this order, so each worker gets about equal turns.
_BIT_REVERSED = np.array([int(f"{group:06b}"[::-1], 2) for group in range(64)])


def share(
    schedule: Schedule,
    key: Keys,
    batch_index: int,
    steps: int,
    worker: int,
    workers: int,
    sizes: Counts,
    block_groups: Counts,
) -> tuple[Indices, Draws]:
    """The indices of one worker's batches in the steps from `batch_index` on, and their draws.

    Args:
        sizes, block_groups: By class, the rows of its pool, and `Interleaving.block_groups`.
    """
    first = batch_index + workers * np.arange(steps)
    if workers == 1:
        return first, schedule.draws(key, batch_index, steps)
    rotation = schedule.rotations(first, workers)
    own = (rotation + worker) % workers
    classes, positions, y = draws = schedule.picked(key, first + own)
    if not len(grouped := np.flatnonzero(block_groups > 1)):
        return first + own, draws

    # By step and grouped class: its draws in the whole step, those in the batches that come before this
    # worker's in the stream, and those of the workers with lower numbers.
    so_far = np.zeros((steps * workers + 1, len(grouped)), np.int64)
    np.cumsum(schedule.counts(key, batch_index, steps * workers, grouped), axis=0, out=so_far[1:])
    at_step, at_own = so_far[:-1:workers], so_far[first - batch_index + own]
    total, earlier_in_stream = so_far[workers::workers] - at_step, at_own - at_step
    of_lower_workers = at_own - so_far[first - batch_index + rotation] + total * (own < rotation)[:, None]

    # Each draw's entry in tables by step and grouped class. A last column takes the other classes.
    column = np.full(len(sizes), len(grouped))
    column[grouped] = np.arange(len(grouped))
    entry = column[classes] + (len(grouped) + 1) * np.arange(steps)[:, None]
    own_first = np.full((steps, len(grouped) + 1), NEVER)
    np.minimum.at(own_first.ravel(), entry.ravel(), positions.ravel())
    step_first = own_first[:, :-1] - earlier_in_stream
    in_round = step_first % sizes[grouped]

    # A step that ends a round stays as it is, so that no worker's next round begins early.
    moved = step, pool = np.nonzero((own_first[:, :-1] < NEVER) & (in_round + total <= sizes[grouped]))
    if len(step):
        orders, at = _sorted_by_group(block_groups[grouped][pool], in_round[moved], total[moved])
        base, shift = np.full_like(own_first, -1), np.zeros_like(own_first)
        base[moved], shift[moved] = step_first[moved], at + of_lower_workers[moved] - own_first[moved]
        base = base.take(entry)
        in_step = orders.take(positions + shift.take(entry), mode="clip")
        positions = np.where(base < 0, positions, base + in_step)
    return first + own, Draws(classes, positions, y)


def _sorted_by_group(groups: Counts, first: Indices, counts: Counts) -> tuple[Indices, Indices]:
    """For each i, `range(counts[i])` sorted by the block group of the position `first[i]` + that.

    Many of these orders are equal, so the result is a table of the different ones, and where each i's begins.
    """
    kinds = counts << 14 | groups << 7 | first % groups
    _, sample, kind = np.unique(kinds, return_index=True, return_inverse=True)
    owner, nth = owners(counts[sample]), ranges(0, counts[sample])
    group = (first[sample][owner] + nth) % groups[sample][owner]
    order = np.argsort(owner * len(_BIT_REVERSED) + _BIT_REVERSED[group], kind="stable")
    return nth[order], starts(counts[sample])[kind]
