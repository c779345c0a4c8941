import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tfx_balance import randomness


def whole_permutations(size, count, method):
    keys = randomness.seed_key(7, np.arange(count))
    if method == "sort":
        return randomness.shuffle_runs(np.full(count, size), keys).reshape(count, size) % size
    index = np.tile(np.arange(size), count)
    return randomness.permute(index, np.full(len(index), size), np.repeat(keys, size)).reshape(count, size)


def pairs_look_uniform(permutations):
    size = permutations.shape[1]
    seen = np.bincount(permutations[:, 0] * size + permutations[:, 1], minlength=size * size)
    return stats.chisquare(seen[~np.eye(size, dtype=bool).ravel()]).pvalue > 1e-3


@pytest.mark.parametrize("method", ["feistel", "sort"])
@given(size=st.integers(1, 70) | st.sampled_from([255, 256, 257, 1023, 1024, 1025]))
def test_every_size_gives_a_permutation(method, size):
    assert (np.sort(whole_permutations(size, 3, method)) == np.arange(size)).all()


@pytest.mark.parametrize("method", ["feistel", "sort"])
@pytest.mark.parametrize("size", [2, 3, 5, 16, 17, 33])
def test_neighbours_land_independently(method, size):
    assert pairs_look_uniform(whole_permutations(size, 20_000, method))


def test_the_check_rejects_a_random_rotation():
    first = whole_permutations(5, 20_000, "sort")[:, :1]
    assert not pairs_look_uniform((first + np.arange(5)) % 5)


def test_huge_ranges_need_no_table():
    size = 10**15 + 1
    landed = randomness.permute(np.arange(1000), np.full(1000, size), randomness.seed_key(0).repeat(1000))
    assert len(set(landed)) == 1000
    assert stats.kstest(landed / size, "uniform").pvalue > 1e-3


def test_keys_are_hashes_and_not_sums():
    a, b = np.divmod(np.arange(10_000), 100)
    assert len(np.unique(randomness.derive(0, a, b))) == 10_000
