"""Shares out the batches of each step among the workers."""

import numpy as np

from tfx_balance.arrays import Counts, Indices, Keys, owners, ranges, starts
from tfx_balance.batching.schedules import Draws, Schedule

# Any few consecutive lanes are spread evenly over this order, so each worker's lanes get about equal turns.
_BIT_REVERSED = np.array([int(f"{lane:06b}"[::-1], 2) for lane in range(64)])

_NEVER = np.iinfo(np.int64).max


def share(
    schedule: Schedule,
    key: Keys,
    place: int,
    steps: int,
    worker: int,
    workers: int,
    sizes: Counts,
    hands: Counts,
) -> tuple[Indices, Draws]:
    """The places of one worker's batches in these steps, and their draws.

    A step is `workers` consecutive batches of the stream, and each worker takes one. Within the step, the
    positions of a class are dealt out again by lane. If two workers each draw 3 of positions 0 to 5 from two
    lanes, the first gets 0, 2, 4 and the second 1, 3, 5. So a worker needs the blocks of few lanes, while the
    records of the step, and the classes in each batch, stay as they are.
    """
    first = place + workers * np.arange(steps)
    if workers == 1:
        return first, schedule.draws(key, place, steps)
    rotation = schedule.rotations(first, workers)
    own = (rotation + worker) % workers
    if not len(dealt := np.flatnonzero(hands > 1)):
        return first + own, schedule.picked(key, first + own)

    # By step and dealt class: its draws in the step, those before this worker's batch, and those before its turn.
    so_far = np.zeros((steps * workers + 1, len(dealt)), np.int64)
    np.cumsum(schedule.counts(key, place, steps * workers, dealt), axis=0, out=so_far[1:])
    at_step = so_far[:-1:workers]
    total, in_stream = so_far[workers::workers] - at_step, so_far[first - place + own] - at_step
    in_deal = in_stream + at_step - so_far[first - place + rotation] + total * (own < rotation)[:, None]

    classes, positions, y = schedule.picked(key, first + own)
    column = np.full(len(sizes), len(dealt))
    column[dealt] = np.arange(len(dealt))
    cell = column[classes] + (len(dealt) + 1) * np.arange(steps)[:, None]
    own_first = np.full((steps, len(dealt) + 1), _NEVER)
    np.minimum.at(own_first.ravel(), cell.ravel(), positions.ravel())
    step_first = own_first[:, :-1] - in_stream
    nth = step_first % sizes[dealt]
    # A step that ends a round stays as it is, so that no worker's next round begins early.
    redealt = step, pool = np.nonzero((own_first[:, :-1] < _NEVER) & (nth + total <= sizes[dealt]))
    orders, at = _by_lane(hands[dealt][pool], nth[redealt], total[redealt])
    base, shift = np.full_like(own_first, -1), np.zeros_like(own_first)
    base[redealt], shift[redealt] = step_first[redealt], at + in_deal[redealt] - own_first[redealt]
    if len(step):
        base = base.take(cell)
        positions = np.where(
            base < 0, positions, base + orders.take(positions + shift.take(cell), mode="clip")
        )
    return first + own, Draws(classes, positions, y)


def _by_lane(lanes: Counts, first: Indices, counts: Counts) -> tuple[Indices, Indices]:
    """For each i, `range(counts[i])` sorted by the lane of `first[i]` + that: a table, and where each i begins."""
    kinds = counts << 14 | lanes << 7 | first % lanes
    _, sample, kind = np.unique(kinds, return_index=True, return_inverse=True)
    owner, nth = owners(counts[sample]), ranges(0, counts[sample])
    lane = (first[sample][owner] + nth) % lanes[sample][owner]
    order = np.argsort(owner * len(_BIT_REVERSED) + _BIT_REVERSED[lane], kind="stable")
    return nth[order], starts(counts[sample])[kind]
