"""Generated recipes with pools that suit them, and the contract that all batches must keep."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from tfx_balance import ClassBlocks, ClassRuns, Episodes, Equal, Ratios, SingleClass, Tempered

SIZES = st.integers(1, 14) | st.sampled_from([15, 16, 17, 31, 32, 33, 63, 64, 65, 200])


@st.composite
def recipes_for(draw, sizes):
    """A recipe that can be drawn from pools of these sizes, whose labels are 0, 1, 2 and so on."""
    count, batch_size, few = len(sizes), st.integers(1, 70), st.integers(1, 6)
    weights = st.lists(st.sampled_from([0, 0.05, 0.1, 0.3, 1, 1 / 3, 7]), min_size=count, max_size=count)
    choices = [
        st.builds(Equal, batch_size),
        st.builds(Ratios, batch_size, weights.filter(any).map(lambda each: dict(enumerate(each)))),
        st.builds(Tempered, batch_size, st.sampled_from([0, 0.25, 0.5, 1])),
        st.builds(ClassBlocks, st.integers(1, count), few),
        st.builds(SingleClass, batch_size),
        st.builds(ClassRuns, batch_size, few),
    ]
    if min(sizes) > 1:
        shots = draw(st.integers(1, min(sizes) - 1))
        choices.append(
            st.builds(Episodes, st.integers(1, count), st.just(shots), st.integers(1, min(sizes) - shots))
        )
    return draw(st.one_of(choices))


def ideal_shares(recipe, sizes):
    """Worked out from the documentation, for the recipes that promise shares in every batch."""
    if isinstance(recipe, Equal):
        weights = [1] * len(sizes)
    elif isinstance(recipe, Ratios):
        weights = [Fraction(str(recipe.weights.get(c, 0))) for c in range(len(sizes))]
    elif isinstance(recipe, Tempered):
        weights = [size**recipe.power for size in sizes]
    else:
        return None
    return np.array([float(weight / sum(weights)) for weight in weights])


def counts_by_step(classes, num_classes):
    return np.array([np.bincount(batch, minlength=num_classes) for batch in classes])


def check_shares(recipe, sizes, classes):
    counts = counts_by_step(classes, len(sizes))
    if (shares := ideal_shares(recipe, sizes)) is not None:
        ideal = shares * recipe.batch_size
        assert (counts >= np.floor(ideal + 1e-9)).all()
        assert (counts <= np.ceil(ideal - 1e-9)).all()
        drift = np.abs(counts.cumsum(axis=0) - np.outer(np.arange(1, len(counts) + 1), ideal)).max()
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
