"""Shares out the batches of each step among the workers."""

import numpy as np

from tfx_balance.arrays import Counts, Indices, Keys, owners, ranges, starts
from tfx_balance.batching.schedules import Draws, Schedule

# Any few consecutive lanes are spread evenly over this order, so each worker's lanes get about equal turns.
_BIT_REVERSED = np.array([int(f"{lane:06b}"[::-1], 2) for lane in range(64)])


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
    everyone = schedule.draws(key, place, steps * workers)
    if workers == 1:
        return first, everyone
    batch_of_worker = (schedule.rotations(first, workers)[:, None] + np.arange(workers)) % workers
    own = first - place + batch_of_worker[:, worker]
    classes, positions = everyone.classes[own], everyone.positions[own]
    if len(dealt := np.flatnonzero(hands > 1)):
        column = np.full(len(sizes), len(dealt))
        column[dealt] = np.arange(len(dealt))
        width = len(dealt) + 1
        cells = column[everyone.classes] + width * np.arange(steps * workers)[:, None]
        counts = np.bincount(cells.ravel(), minlength=steps * workers * width).reshape(steps, workers, width)
        cell = column[classes] + width * np.arange(steps)[:, None]
        own_first = np.full(steps * width, np.iinfo(np.int64).max)
        np.minimum.at(own_first, cell.ravel(), positions.ravel())

        step = np.arange(steps)
        in_stream = (counts.cumsum(axis=1) - counts)[step, batch_of_worker[:, worker]].ravel()
        in_deal = counts[step[:, None], batch_of_worker[:, :worker]].sum(axis=1).ravel()
        step_first, total = own_first - in_stream, counts.sum(axis=1).ravel()
        size, hand = (np.tile(np.append(each[dealt], 1), steps) for each in (sizes, hands))
        nth = step_first % size
        # A step that ends a round stays as it is, so that no worker's next round begins early.
        redealt = (hand > 1) & (own_first < np.iinfo(np.int64).max) & (nth + total <= size)
        orders, at = _by_lane(hand[redealt], nth[redealt], total[redealt])
        shift = np.zeros_like(own_first)
        shift[redealt] = at + (in_deal - own_first)[redealt]
        chosen = redealt[cell]
        cell = cell[chosen]
        positions[chosen] = step_first[cell] + orders[positions[chosen] + shift[cell]]
    return place + own, Draws(classes, positions, None if everyone.y is None else everyone.y[own])


def _by_lane(lanes: Counts, first: Indices, counts: Counts) -> tuple[Indices, Indices]:
    """For each i, `range(counts[i])` sorted by the lane of `first[i]` + that: a table, and where each i begins."""
    kinds = counts << 14 | lanes << 7 | first % lanes
    _, sample, kind = np.unique(kinds, return_index=True, return_inverse=True)
    owner, nth = owners(counts[sample]), ranges(0, counts[sample])
    lane = (first[sample][owner] + nth) % lanes[sample][owner]
    order = np.argsort(owner * len(_BIT_REVERSED) + _BIT_REVERSED[lane], kind="stable")
    return nth[order], starts(counts[sample])[kind]
