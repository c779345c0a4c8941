"""`balanced_input_fn` and `eval_input_fn` on real artifacts."""

import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recipe_cases import check_cycles, check_rounds, check_shares, counts_by_step, recipes_for
from tests.support import balance, examples_at, execute, record, sorted_records, take, write_examples
from tfx_balance import (
    ArtifactError,
    BalanceError,
    ClassBlocks,
    ClassRuns,
    ClassSummary,
    Episodes,
    Equal,
    Ratios,
    SingleClass,
    balanced_input_fn,
    eval_input_fn,
)
from tfx_balance.artifact import files, tfrecords
from tfx_balance.reading import datasets
from tfx_balance.reading.pools import Pools
from tfx_balance.writing import destinations

SIZES = [700, 256, 129, 100, 64, 33, 20, 13, 7, 5]
CLASS_OF_ID = np.repeat(np.arange(10), SIZES)


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    """Ten classes in many blocks and several files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(destinations, "TASK_BYTES", 100_000)
        records = sorted_records(dict(enumerate(SIZES)), padding=bytes(400))
        return balance(tmp_path_factory.mktemp("ten"), records).pattern()


def artifact(folder, counts, first_id=0, **arguments):
    return balance(folder, sorted_records(counts, first_id), **{"per_class": None, **arguments}).pattern()


@settings(max_examples=25)
@given(recipes_for(SIZES), st.integers(0, 2), st.integers(1, 59), st.sampled_from([1, 50_000, 400_000]))
def test_the_contract_holds_in_memory_streamed_and_resumed(ten, recipe, seed, step, budget):
    ids, y = take(balanced_input_fn(ten, recipe, seed=seed), 60)
    check_shares(recipe, SIZES, CLASS_OF_ID[ids])
    check_cycles(SIZES, CLASS_OF_ID[ids], ids)
    assert isinstance(recipe, Episodes) or (y == CLASS_OF_ID[ids]).all()
    resumed = take(
        balanced_input_fn(ten, recipe, seed=seed, start_step=step, memory_budget=budget), 60 - step
    )
    assert (np.array(resumed) == [ids[step:], y[step:]]).all()


def test_equal_batches_of_640_past_many_chunks(ten):
    ids, y = take(balanced_input_fn(ten, Equal(640)), 250)
    assert (counts_by_step(y, 10) == 64).all()
    check_cycles(SIZES, y, ids)
    assert (take(balanced_input_fn(ten, Equal(640), memory_budget=10**6), 250)[0] == ids).all()


def test_the_extras_of_128_take_turns(ten):
    counts = counts_by_step(take(balanced_input_fn(ten, Equal(128)), 200)[1], 10)
    assert set(counts.ravel()) == {12, 13}
    assert (counts.reshape(-1, 5, 10).sum(axis=1) == 64).all()


@pytest.mark.parametrize(
    ("batch_size", "weights", "possible"),
    [
        (100, [0.6, 0.1, 0.2, 0.1], {(60, 10, 20, 10)}),
        (100, np.array([0.6, 0.1, 0.2, 0.1], np.float32), {(60, 10, 20, 10)}),
        (10, [0.7, 0.3], {(7, 3)}),
        (64, [0.1, 0, 0, 0, 0.9], {(6, 0, 0, 0, 58), (7, 0, 0, 0, 57)}),
        (64, np.array([0.5, 0, 0, 0, 0.4]), {(35, 0, 0, 0, 29), (36, 0, 0, 0, 28)}),
        (64, [0, 0, 1], {(0, 0, 64)}),
    ],
)
def test_ratios(ten, batch_size, weights, possible):
    ids, y = take(
        balanced_input_fn(ten, Ratios(batch_size, dict(zip(np.arange(10), weights, strict=False)))), 300
    )
    assert set(map(tuple, counts_by_step(y, len(weights)))) == possible
    check_cycles(SIZES, y, ids)


def test_single_class_batches_of_a_thousand_classes(tmp_path):
    pattern = artifact(tmp_path, {c: 2 + c % 70 for c in range(1000)})
    ids, y = take(balanced_input_fn(pattern, SingleClass(64)), 3100)
    check_shares(SingleClass(64), range(1000), y)
    assert (np.repeat(np.arange(1000), 2 + np.arange(1000) % 70)[ids] == y).all()


def test_five_different_classes_of_eleven(tmp_path):
    sizes = [1, 2, 3, 4, 5, 7, 10, 20, 30, 45, 60]
    ids, y = take(balanced_input_fn(artifact(tmp_path, dict(enumerate(sizes))), ClassBlocks(5, 3)), 300)
    assert (np.sort(counts_by_step(y, 11)) == [0] * 6 + [3] * 5).all()
    check_shares(ClassBlocks(5, 3), sizes, y)
    check_cycles(sizes, y, ids)


def test_runs_carry_on_across_batches(tmp_path):
    _, y = take(balanced_input_fn(artifact(tmp_path, {1: 4, 2: 9, 3: 2, 4: 30, 5: 7}), ClassRuns(14, 3)), 90)
    assert ["".join(map(str, batch)) for batch in y[:2]] == ["11122233344455", "51112223334445"]
    assert (y.reshape(-1, 15) == np.repeat([1, 2, 3, 4, 5], 3)).all()


def test_episodes(ten):
    episodes = Episodes(ways=5, shots=1, queries=4)
    ids, y = take(balanced_input_fn(ten, episodes), 400)
    assert (y == [0, 1, 2, 3, 4, *np.repeat(range(5), 4)]).all()
    assert all(len(set(episode)) == 25 for episode in ids)
    support, query = episodes.split({"id": ids.T})
    smallest = set(np.flatnonzero(CLASS_OF_ID >= 7))
    assert smallest <= set(support["id"].ravel()) & set(query["id"].ravel())
    with pytest.raises(BalanceError, match=r"needs 8 records of a class.* down to 5: 8, 9"):
        balanced_input_fn(ten, Episodes(5, 4, 4))


def test_batches_come_from_the_pool_and_never_from_its_repeats(tmp_path):
    result = balance(tmp_path, sorted_records({"a": 100, "b": 7}), per_class=30)
    ids, y = take(balanced_input_fn(result.pattern(), Equal(6)), 70)
    assert set(ids.ravel()) == set(result.values("id"))
    check_cycles([30, 7], y, ids)


def test_a_step_counter_and_a_float_budget_are_taken_as_they_are(ten):
    resumed = balanced_input_fn(ten, Equal(10), start_step=tf.constant(3), memory_budget=1e5)
    assert (take(resumed, 2)[0] == take(balanced_input_fn(ten, Equal(10)), 5)[0][3:]).all()


def test_each_worker_has_its_own_stream(ten):
    contexts = [tf.distribute.InputContext(3, worker, 6) for worker in range(3)]
    streams = [take(balanced_input_fn(ten, Equal(20), input_context=context), 50) for context in contexts]
    assert len({ids.tobytes() for ids, _ in streams}) == 3
    for ids, y in streams:
        assert (counts_by_step(y, 10) == 2).all()
        check_cycles(SIZES, y, ids)


def test_a_late_start_reads_only_what_it_needs(ten, monkeypatch):
    sizes, read = [], Pools.read

    def measured(pools, rows):
        records = read(pools, rows)
        sizes.append(sum(map(len, records)))
        return records

    monkeypatch.setattr(Pools, "read", measured)
    streamed = take(balanced_input_fn(ten, Equal(20), start_step=10**9, memory_budget=100_000), 30)
    assert 2 < len(sizes) < 30
    assert max(sizes) <= 100_000 / 4
    assert np.array_equal(streamed, take(balanced_input_fn(ten, Equal(20), start_step=10**9), 30))


def test_streaming_100_000_classes_keeps_one_file_open(tmp_path, monkeypatch):
    monkeypatch.setattr(destinations, "TASK_BYTES", 50_000)
    template = record(label="000000", id="ABCDEF")
    records = [
        template.replace(b"000000", b"%06d" % (i // 2)).replace(b"ABCDEF", b"%06d" % i)
        for i in range(200_000)
    ]
    files.write(f"{tmp_path}/Split-train/data.gz", tfrecords.compress(tfrecords.frame(records)))
    result = execute(examples_at(tmp_path, ["train"]), tmp_path / "out")
    assert len(os.listdir(f"{result.root}/balance/pools-train")) > 64

    open_now, most_open = set(), []

    class Counted(tf.io.gfile.GFile):
        def __enter__(self):
            open_now.add(self)
            most_open.append(len(open_now))
            return self

        def __exit__(self, *error):
            open_now.remove(self)
            self.close()

    monkeypatch.setattr(files.gfile, "GFile", Counted)
    ids, y = take(balanced_input_fn(result.pattern(), ClassBlocks(32, 2), memory_budget=10**6), 100)
    assert (ids.astype(int) // 2 == y).all()
    check_rounds(y[:, ::2].ravel(), 100_000)
    assert len(most_open) > 64
    assert max(most_open) == 1


@pytest.mark.parametrize("batch_size", [1, 100, 1327, 5000])
def test_eval_is_one_mixed_pass(ten, monkeypatch, batch_size):
    monkeypatch.setattr(datasets, "_PASS_PART_BYTES", 50_000)
    dataset = eval_input_fn(ten, batch_size)
    batches = list(dataset.as_numpy_iterator())
    assert len(batches) == len(dataset) == -(-1327 // batch_size)
    assert all(len(y) == batch_size for _, y in batches[:-1])
    ids, y = np.concatenate([[features["id"][:, 0], y] for features, y in batches], axis=1)
    assert sorted(ids) == list(range(1327))
    assert (CLASS_OF_ID[ids] == y).all()
    assert np.abs(np.bincount(y[:300], minlength=10) - np.array(SIZES) * 300 / 1327).max() < 3


def test_spans_are_pooled_in_any_order(tmp_path):
    first = artifact(tmp_path / "span-1", {0: 300, 1: 4})
    second = artifact(tmp_path / "span-2", {0: 20, 1: 5, 3: 2}, 1000)
    assert ClassSummary.load(first + second).counts == {0: 320, 1: 9, 3: 2}
    ids, y = take(balanced_input_fn(first + second, Equal(6)), 400)
    assert len(set(ids.ravel())) == 331
    check_cycles([320, 9], y, ids)
    for same in (second + first + first, f"{tmp_path}/span-*/balanced_examples/Split-train/*"):
        assert (take(balanced_input_fn(same, Equal(6), memory_budget=3000), 400)[0] == ids).all()


def test_spans_that_disagree_on_y_are_refused(tmp_path):
    first, second = artifact(tmp_path / "1", {"b": 2, "c": 2}), artifact(tmp_path / "2", {"a": 2, "b": 2})
    with pytest.raises(BalanceError, match=r"disagree on y.* same classes=\[\.\.\.\]"):
        balanced_input_fn(first + second, Equal(2))


def test_an_artifact_can_be_moved(ten, tmp_path, monkeypatch):
    shutil.copytree(ten[0].removesuffix("/Split-train/*"), tmp_path / "moved [1]")
    monkeypatch.chdir(tmp_path)
    for moved in ("moved [1]/Split-train/*", tmp_path / "moved [1]" / "Split-train"):
        assert np.array_equal(
            take(balanced_input_fn(moved, Equal(10)), 5), take(balanced_input_fn(ten, Equal(10)), 5)
        )


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{other}/Split-train/*", r"not written by ClassBalancer.* after Transform.*\['balanced_examples'\]"),
        ("{root}/Split-test/*", "no split 'test'. Use one of 'train'"),
        ("{root}/Split-train/data_tfrecord-00000*", "Pass fn_args.train_files as it is"),
        ("{root}-gone/Split-train/*", "does not exist"),
    ],
)
def test_wrong_patterns_are_refused(ten, tmp_path, pattern, message):
    write_examples(tmp_path, {"train": sorted_records({0: 1, 1: 1})})
    with pytest.raises(ArtifactError, match=message):
        balanced_input_fn(
            [pattern.format(root=ten[0].removesuffix("/Split-train/*"), other=tmp_path)], Equal(2)
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {"seed": -1},
        {"start_step": -1},
        {"start_step": 10**12 + 1},
        {"memory_budget": 0},
        {"feature_spec": {}},
    ],
)
def test_wrong_arguments_are_refused(ten, arguments):
    with pytest.raises(BalanceError, match=next(iter(arguments))):
        balanced_input_fn(ten, Equal(10), **arguments)
