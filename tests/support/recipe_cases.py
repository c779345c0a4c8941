"""Generated recipes with pools that suit them, and the contract that all batches must keep."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from tfx_balance import (
    ClassBlocks,
    ClassRuns,
    Episodes,
    Equal,
    Phases,
    Progressive,
    Ratios,
    RepeatFactors,
    SingleClass,
    Tempered,
)
from tfx_balance.batching.population import Population
from tfx_balance.batching.stream import Stream
from tfx_balance.strata import Strata

SIZES = st.integers(1, 14) | st.sampled_from([15, 16, 17, 31, 32, 33, 63, 64, 65, 200])


def contents(kept, block_rows=4, strata=None, label_totals=None):
    """Pools of these sizes, by stratum or by span and stratum. By default the labels are 0, 1, 2 and so on."""
    kept = np.atleast_2d(kept)
    natural, numbers = kept.sum(axis=0), list(range(kept.shape[1]))
    strata = strata or Strata("label", "classes", numbers, numbers, numbers)
    if label_totals is None:
        label_totals = np.bincount(strata.class_of, natural).astype(int)
    return Population(strata, natural, kept, np.full_like(kept, block_rows), np.array(label_totals))


def classes_and_rows(pools, recipe, place, steps, **options):
    """The class and the pool row of every example of one worker, as arrays of shape (steps, batch size)."""
    stream = Stream(pools, recipe, **options)
    found = stream.batches(place, steps)
    sizes = np.where(np.isin(np.arange(len(pools.sizes)), stream.drawn), pools.sizes, 0)
    return found.strata, found.rows - (sizes.cumsum() - sizes)[found.strata]


@st.composite
def recipes_for(draw, sizes, batch_size=None):
    """A recipe that can be drawn from pools of these sizes, whose labels are 0, 1, 2 and so on."""
    count, few, is_phase = len(sizes), st.integers(1, 6), batch_size is not None
    batch_size = st.just(batch_size) if is_phase else st.integers(1, 70)
    weights = st.lists(st.sampled_from([0, 0.05, 0.1, 0.3, 1, 1 / 3, 7]), min_size=count, max_size=count)
    choices = [
        st.builds(Equal, batch_size),
        st.builds(Ratios, batch_size, weights.filter(any).map(lambda each: dict(enumerate(each)))),
        st.builds(Tempered, batch_size, st.sampled_from([0, 0.25, 0.5, 1])),
        st.builds(RepeatFactors, batch_size, st.sampled_from([0, 0.05, 0.3, 1])),
        st.builds(Progressive, batch_size, st.integers(1, 150)),
        st.builds(SingleClass, batch_size),
        st.builds(ClassRuns, batch_size, few),
    ]
    if is_phase:
        return draw(st.one_of(choices))
    phase = recipes_for(sizes, draw(batch_size))
    later = st.dictionaries(st.integers(1, 90), phase, max_size=3)
    choices.append(st.builds(lambda first, rest: Phases({0: first, **rest}), phase, later))
    choices.append(st.builds(ClassBlocks, st.integers(1, count), few))
    if min(sizes) > 1:
        shots = draw(st.integers(1, min(sizes) - 1))
        choices.append(
            st.builds(Episodes, st.integers(1, count), st.just(shots), st.integers(1, min(sizes) - shots))
        )
    return draw(st.one_of(choices))


def ideal_shares(recipe, sizes, step=0):
    """Worked out from the documentation, for the recipes that promise shares in every batch."""
    if isinstance(recipe, Equal):
        weights = [1] * len(sizes)
    elif isinstance(recipe, Ratios):
        weights = [Fraction(str(recipe.weights.get(c, 0))) for c in range(len(sizes))]
    elif isinstance(recipe, Tempered):
        weights = [size**recipe.power for size in sizes]
    elif isinstance(recipe, RepeatFactors):
        weights = [size * max(1, (recipe.threshold / (size / sum(sizes))) ** 0.5) for size in sizes]
    elif isinstance(recipe, Progressive):
        done = min(step / recipe.steps, 1)
        weights = (1 - done) * np.array(sizes) / sum(sizes) + done / len(sizes)
    else:
        return None
    return np.array(weights, float) / float(sum(weights))


def counts_by_step(classes, num_classes):
    return np.array([np.bincount(batch, minlength=num_classes) for batch in classes])


def check_shares(recipe, sizes, classes):
    counts = counts_by_step(classes, len(sizes))
    if isinstance(recipe, Phases):
        for (first, each), end in zip(recipe.recipes.items(), [*list(recipe.recipes)[1:], None], strict=True):
            if first < len(classes):
                check_shares(each, sizes, classes[first:end])
    elif ideal_shares(recipe, sizes) is not None:
        steps = range(len(counts)) if isinstance(recipe, Progressive) else [0]
        ideal = np.array([ideal_shares(recipe, sizes, step) for step in steps]) * recipe.batch_size
        assert (counts >= np.floor(ideal + 1e-9)).all()
        assert (counts <= np.ceil(ideal - 1e-9)).all()
        drift = np.abs((counts - ideal).cumsum(axis=0)).max()
        assert drift < (1 if isinstance(recipe, Equal) else 3)
    elif isinstance(recipe, ClassRuns):
        assert (classes.ravel() == np.arange(classes.size) // recipe.run_length % len(sizes)).all()
    else:
        check_turns(recipe, len(sizes), classes)


def check_turns(recipe, num_classes, classes):
    if isinstance(recipe, Episodes):
        support, query = (half.T for half in recipe.split(classes.T))
        picks = support[:, :: recipe.shots]
        assert (support == picks.repeat(recipe.shots, axis=1)).all()
        assert (query == picks.repeat(recipe.queries, axis=1)).all()
    else:
        run = recipe.batch_size if isinstance(recipe, SingleClass) else recipe.examples_per_class
        picks = classes[:, ::run]
        assert (classes == picks.repeat(run, axis=1)).all()
    assert all(len(set(batch)) == len(batch) for batch in picks)
    if isinstance(recipe, SingleClass):
        assert (np.diff(picks.ravel()) != 0).all()
    check_rounds(picks.ravel(), num_classes)


def check_rounds(sequence, size):
    for start in range(0, len(sequence), size):
        this_round = sequence[start : start + size]
        assert len(set(this_round)) == len(this_round)


def check_cycles(sizes, classes, records):
    for c, size in enumerate(sizes):
        check_rounds(records[classes == c], size)
        for batch_classes, batch in zip(classes, records, strict=True):
            drawn = batch[batch_classes == c]
            assert len(drawn) > size or len(set(drawn)) == len(drawn)


def check_steps(sizes, classes, records):
    """The promises for all workers together. The arrays have the shape (steps, workers, batch size)."""
    for c, size in enumerate(sizes):
        seen = np.zeros(size, int)
        for step_classes, step in zip(classes, records, strict=True):
            drawn = np.bincount(step[step_classes == c], minlength=size)
            seen += drawn
            assert seen.max() - seen.min() <= 1
            assert drawn.sum() >= size or drawn.max() <= 1
